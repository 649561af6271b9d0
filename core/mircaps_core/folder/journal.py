"""Files that grow a JSON line at a time, and per-file work that picks up from one where a killed run stopped."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from mircaps_core.parallel import in_parallel

Result = TypeVar("Result")


def whole_lines(path: Path, kind: Any) -> Iterator[Any]:
    """Each line that can be decoded as `kind`: a kill or a full disk may have torn the last."""
    decoder = msgspec.json.Decoder(kind)
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                yield decoder.decode(line)


@contextmanager
def appending(path: Path) -> Iterator[BinaryIO]:
    """The file at the start of a new line, so that a torn one does not take the next with it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab+") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                file.write(b"\n")
        yield file


def resumable(
    journal: Path,
    keys: Sequence[str],
    work: Callable[[int], Result],
    kind: type[Result],
    description: str,
    still_good: Callable[[int, Result], bool] = lambda _position, _result: True,
) -> list[Result]:
    """`work(position)` for each key, in parallel, except where the journal holds a result that is `still_good`."""
    known: dict[str, Result] = dict(whole_lines(journal, tuple[str, kind]))  # type: ignore[valid-type]
    waiting = [at for at, key in enumerate(keys) if key not in known or not still_good(at, known[key])]
    if waiting:
        with appending(journal) as file:
            for at, result in zip(waiting, in_parallel(work, waiting, description), strict=True):
                if known.get(keys[at]) != result:
                    known[keys[at]] = result
                    file.write(msgspec.json.encode((keys[at], result)) + b"\n")
    return [known[key] for key in keys]
