"""One writer at a time. Each lock dies with its process."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from mircaps_core.errors import MircapsError
from mircaps_core.folder.files import replace_file

OUTPUT_LOCK = ".mircaps.lock"


class Busy(MircapsError):
    """Another command holds the lock."""


def locked(lock_file: Path, doing: str) -> AbstractContextManager[None]:
    """Refuses if another command holds it, and says that that one is `doing` so."""
    return holding(FileLock(lock_file), doing, 0)


@contextmanager
def holding(lock: BaseFileLock, doing: str, wait: float) -> Iterator[None]:
    """As `locked`, but waits this many seconds first; with -1, for as long as it takes."""
    try:
        acquired = lock.acquire(timeout=wait, poll_interval=0.005)
    except Timeout:
        raise Busy(f"Another mircaps command is {doing}. Run this one again when it ends.") from None
    with acquired:
        yield


@contextmanager
def locked_output(target: Path, *, is_file: bool = False) -> Iterator[None]:
    """For a folder or file of the user's, where no lock file may stay, nor a folder that was made only to hold it."""
    lock_file = target.with_name(f".{target.name}{OUTPUT_LOCK}") if is_file else target / OUTPUT_LOCK
    if not is_file and target.is_file():
        raise MircapsError(f"{target} is a file, so it was left alone. Give a new or empty folder.")
    is_new = not lock_file.parent.exists()
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(lock_file.parent, os.W_OK):  # a finished result may still be read
        yield
        return
    with locked(lock_file, f"writing to {target}"):
        try:
            yield
        finally:
            with suppress(OSError):
                lock_file.unlink()
                if is_new:
                    lock_file.parent.rmdir()


def replace_output(path: Path, parts: Iterable[bytes]) -> None:
    """`replace_file`, for a file that no other lock covers."""
    with locked_output(path, is_file=True):
        replace_file(path, parts)
