"""The folder that an export goes into: empty, or an export of ours."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec

from mircaps_core.errors import MircapsError
from mircaps_core.folder.files import PARTIAL, drafted, is_vacant, names_in, replace_small, write_small
from mircaps_core.folder.locks import OUTPUT_LOCK, locked_output
from mircaps_core.outputs import EXPORT_MARK

# Where an export that replaces another is made, and where in there the other goes.
_NEXT, _REPLACED = ".mircaps-next", ".replaced"


class _Mark(msgspec.Struct):
    format: str
    request: str
    finished: bool = False
    # The names at the top of the folder that are ours.
    entries: list[str] = []


@contextmanager
def destination(path: Path, dataset: Path, format: str, request: str, *, overwrite: bool) -> Iterator["Destination"]:
    """Locked while the block writes, and finished after it. A former export stays whole until then."""
    if path.is_relative_to(dataset):
        raise MircapsError(f"{path} is inside the dataset folder. Export to a folder outside it.")
    with locked_output(path):
        new = _Mark(format, request)
        former = new if is_vacant(path, EXPORT_MARK + PARTIAL, OUTPUT_LOCK) else _read_mark(path)
        if former is None:
            raise MircapsError(
                f"{path} is neither empty nor a mircaps export, so it was left alone. Choose another folder."
            )
        if former.request == request:
            yield (out := Destination(path, path, former))
            out.finish()
        elif overwrite:
            begun = _read_mark(path / _NEXT)
            if not (begun and begun.request == request):
                _delete(path / _NEXT)
                begun = new
            try:
                yield (out := Destination(path, path / _NEXT, begun, former.entries))
            except MircapsError:
                _delete(path / _NEXT)
                raise
            out.finish()
            _swap_in(path, former, begun)
        else:
            raise MircapsError(
                f"{path} holds a {former.format} export of other rows or with other options. "
                "Give --overwrite to replace it, with any edits to it, or choose another folder."
            )
        _delete(path / _NEXT)


class Destination:
    """The same export again only adds what is missing, so it resumes, and never undoes a user's edit.

    Files are written under `work`, and end up under `path`, where they take the place of `replaced`.
    """

    def __init__(self, path: Path, work: Path, mark: _Mark, replaced: Collection[str] = ()) -> None:
        self.path, self._work, self._mark, self._replaced = path, work, mark, replaced

    def place(self, name: str) -> str:
        """Where a name within the export is written."""
        top = name.partition("/")[0]
        if top not in self._mark.entries:
            if top not in self._replaced and os.path.lexists(self.path / top):
                raise MircapsError(f"{self.path / top} is not part of the export, and is in its way. Move it.")
            self._mark.entries.append(top)
            _save_mark(self._work, self._mark)
        return f"{self._work}/{name}"

    def directory(self, name: str) -> str:
        os.makedirs(path := self.place(name), exist_ok=True)
        return path

    def has(self, name: str) -> bool:
        return os.path.exists(self.place(name))

    def write_label(self, path: str, data: bytes) -> None:
        """One of very many small files. A kill can leave half of one, so an unfinished export writes it again."""
        if not self._mark.finished:
            write_small(path, data)
        elif not os.path.lexists(path):
            replace_small(path, data)

    def write(self, name: str, data: bytes) -> None:
        with self.open(name) as file:
            file.write(data)

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """A file that appears once it is whole."""
        path = Path(self.place(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        with drafted(path.with_name(f".{path.name}{PARTIAL}")) as partial:
            with partial.open("wb") as file:
                yield file
            if not path.exists():
                partial.replace(path)

    def finish(self) -> None:
        self._mark.finished = True
        _save_mark(self._work, self._mark)


def _swap_in(path: Path, former: _Mark, new: _Mark) -> None:
    """Renames only. Meanwhile the mark owns the names of both and matches no request, so a rerun can finish."""
    _delete(trash := path / _NEXT / _REPLACED)
    trash.mkdir()
    ours = sorted({*former.entries, *new.entries})
    _save_mark(path, _Mark(former.format, "", entries=ours))
    for name in names_in(path).intersection(ours):
        (path / name).rename(trash / name)
    for name in names_in(path / _NEXT).intersection(new.entries):
        (path / _NEXT / name).rename(path / name)
    (path / _NEXT / EXPORT_MARK).replace(path / EXPORT_MARK)


def _save_mark(directory: Path, mark: _Mark) -> None:
    # Not flushed to disk, as nothing else in an export is: that would wait for every link made so far.
    if _read_mark(directory) != mark:
        replace_small(str(directory / EXPORT_MARK), msgspec.json.encode(mark) + b"\n")


def _read_mark(directory: Path) -> _Mark | None:
    try:
        return msgspec.json.decode((directory / EXPORT_MARK).read_bytes(), type=_Mark)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _delete(directory: Path) -> None:
    if directory.exists():
        shutil.rmtree(directory)
