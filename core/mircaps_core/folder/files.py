"""Files and directories, written so that a kill never leaves half of one in use."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

PARTIAL = ".partial"

_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)


def replace_file(path: Path, parts: Iterable[bytes]) -> None:
    """Give the file this content in one step. A file that has it already is left untouched."""
    with drafted(path.with_name(path.name + PARTIAL)) as partial:
        if path.is_file() and path.stat().st_size < 1 << 20:
            parts = [b"".join(parts)]
            if parts[0] == path.read_bytes():
                return
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.writelines(parts)
        move_into_place(partial, path)


@contextmanager
def drafted(partial: Path) -> Iterator[Path]:
    """Whatever is left at this path afterwards is deleted, so that a write that filled the disk gives its room back."""
    try:
        yield partial
    finally:
        if partial.exists():
            partial.unlink()


def move_into_place(partial: Path, path: Path) -> None:
    """Move a finished file into place, unless the same bytes are there."""
    if path.is_file() and path.stat().st_size == partial.stat().st_size and sha256_of(path) == sha256_of(partial):
        partial.unlink()
        return
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def write_small(path: str, data: bytes, flags: int = _WRITE_FLAGS) -> None:
    """Write one of very many files. Each system call hands the GIL over, so there are as few as can be."""
    try:
        descriptor = os.open(path, flags, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, flags, 0o666)
    try:
        written = 0
        while written < len(data):
            written += os.write(descriptor, data[written:])
    finally:
        os.close(descriptor)


def replace_small(path: str, data: bytes) -> None:
    """As `write_small`, in one step. Unlike `replace_file`, it does not wait for the disk."""
    write_small(path + PARTIAL, data)
    os.replace(path + PARTIAL, path)


def put_small(path: str, data: bytes) -> None:
    """As quick as `write_small` for a new file. One that is there may be in use, and is replaced in one step."""
    try:
        write_small(path, data, _WRITE_FLAGS | os.O_EXCL)
    except FileExistsError:
        replace_small(path, data)


def read_small(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def sha256_of(path: Path | str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def names_in(directory: Path) -> set[str]:
    return set(os.listdir(directory)) if directory.is_dir() else set()


def is_vacant(path: Path, *ours: str) -> bool:
    """Whether there is nothing at `path` but a directory with the names `ours` and what the system puts there."""
    return not path.is_file() and names_in(path) <= {*ours, ".DS_Store", "lost+found"}


def files_under(directory: Path) -> Iterator[str]:
    for parent, _, names in os.walk(directory):
        yield from (os.path.join(parent, name) for name in names)


def prune_empty_directories(top: Path) -> None:
    for parent, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            os.rmdir(parent)


def as_json(content: object) -> bytes:
    """JSON for a file that people may open."""
    return msgspec.json.format(msgspec.json.encode(content), indent=1) + b"\n"
