"""`mircaps verify`: every file against the manifest."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from mircaps_core.columns import is_in, texts
from mircaps_core.folder.commit import commit, open_folder, writing
from mircaps_core.folder.files import as_json, sha256_of
from mircaps_core.folder.layout import checksum_of
from mircaps_core.folder.locks import Busy
from mircaps_core.folder.manifest import StoredFile
from mircaps_core.folder.readme import README, readme_is_current
from mircaps_core.folder.store import Folder, Root, locked_for_edits
from mircaps_core.parallel import in_parallel
from mircaps_core.printable import Printable, counted

_DERIVED_TABLES = ("crops", "layout", "leaking")
_SHOWN = 10
_REPAIR = "Run `mircaps verify --repair`."
REMEDIES = {
    "image": "Delete the damaged file, then add or fetch its source again.",
    "table": "Restore it from a backup, or run `mircaps remove` and bring its source in again.",
    "generated results or edits": "Restore the file from a backup.",
    "shard": _REPAIR,
    "crop": _REPAIR,
    "index": _REPAIR,
    "label or CSV": f"These are written from the tables, so changes have no effect: use `mircaps edit`. "
    f"{_REPAIR} It keeps them in edited/.",
}


@dataclass(frozen=True)
class Problem:
    kind: str
    source: str
    path: Path
    missing: bool


@dataclass(frozen=True)
class FolderCheck(Printable):
    files_checked: int
    problems: list[Problem]
    repaired: list[Problem]

    def lines(self) -> list[str]:
        lines = [f"Repaired {counted(len(self.repaired), 'file')}. No row changed."] * bool(self.repaired)
        for kind, remedy in REMEDIES.items():
            if own := [problem for problem in self.problems if problem.kind == kind]:
                lines += [f"{kind} {'missing' if each.missing else 'changed'}: {each.path}" for each in own[:_SHOWN]]
                lines.append(f"  and {len(own) - _SHOWN:,} more. {remedy}" if len(own) > _SHOWN else f"  {remedy}")
        return lines + [f"All {self.files_checked:,} files match the manifest."] * (not self.problems)


def verify(root: Root = None, *, repair: bool = False) -> FolderCheck:
    """Hash every image, table, shard, crop, label and CSV, and hold them against the manifest.

    Args:
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        repair: Make the damaged shards, crops, labels and CSVs anew.
    """
    if not repair:
        check = _FileChecker(folder := open_folder(root)).run()
        if check.problems:
            _refuse_if_written_to(folder)
        return check
    with writing(root) as folder, folder.committing():
        found = _FileChecker(folder).run().problems
        for source in folder.manifest.sources:
            _forget_damaged(folder, source, [problem for problem in found if problem.source == source])
        commit(folder, restore_layout=True)
        left = _FileChecker(folder).run()
    return FolderCheck(left.files_checked, left.problems, [each for each in found if each not in left.problems])


def _refuse_if_written_to(folder: Folder) -> None:
    """A commit rewrites the README, labels and CSVs in place, which would pass for damage."""
    if os.access(folder.root, os.W_OK):
        with locked_for_edits(folder.root, 0) as current:
            if as_json(current.manifest) != as_json(folder.manifest):
                raise Busy(f"Another mircaps command changed {folder.root} during the check. Run this one again.")


class _FileChecker:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._checked = 0

    def run(self) -> FolderCheck:
        problems = [problem for source in self._folder.manifest.sources for problem in self._source(source)]
        problems += self._stored("generated results or edits", "", self._folder.manifest.lasting_files)
        # A moved folder that is read-only cannot have its paths repaired, and is whole all the same.
        root = self._folder.root
        if self._folder.manifest.root == str(root) and not readme_is_current(self._folder):
            problems.append(Problem("index", "", root / README, missing=not (root / README).exists()))
        return FolderCheck(self._checked, problems, [])

    def _source(self, source: str) -> Iterator[Problem]:
        folder, entry = self._folder, self._folder.source(source)
        yield from self._stored("shard", source, [shard.file for own in entry.shards.values() for shard in own])
        listings: dict[str, tuple[str, Path, list[str], Callable[[str], Any]]] = {
            "images": ("image", folder.images_dir(source), ["file_name", "sha256"], _sha256_or_none),
            "crops": ("crop", folder.crops_dir(source), ["name", "checksum"], checksum_of),
            "layout": ("label or CSV", folder.layout_dir(source), ["name", "checksum"], checksum_of),
        }
        for name, stored in entry.tables.items():
            damaged = self._stored("index" if name in _DERIVED_TABLES else "table", source, [stored])
            yield from damaged
            if name in listings and not damaged:
                kind, directory, columns, hash_of = listings[name]
                yield from self._files(kind, source, directory, folder.read(stored, columns), hash_of)

    def _stored(self, kind: str, source: str, files: list[StoredFile]) -> list[Problem]:
        listing = pa.table([texts([file.path for file in files]), texts([file.sha256 for file in files])], ["a", "b"])
        return list(self._files(kind, source, self._folder.root, listing, _sha256_or_none))

    def _files(
        self, kind: str, source: str, directory: Path, listing: pa.Table, hash_of: Callable[[str], Any]
    ) -> Iterator[Problem]:
        """`listing` has two columns: names and expected hashes."""
        self._checked += len(listing)
        for batch in listing.to_batches(200_000):
            names, expected = batch[0].to_pylist(), batch[1].to_pylist()
            hashes = in_parallel(lambda name: hash_of(f"{directory}/{name}"), names, f"{source}: checking")
            for name, wanted, found in zip(names, expected, hashes, strict=True):
                if found != wanted:
                    yield Problem(kind, source, directory / name, missing=found is None)


def _sha256_or_none(path: str) -> str | None:
    try:
        return sha256_of(path)
    except FileNotFoundError:
        return None


def _forget_damaged(folder: Folder, source: str, problems: list[Problem]) -> None:
    """Strike damaged derived files from the manifest, so that the next commit makes them again."""
    entry, damaged = folder.source(source), {problem.path for problem in problems}
    if not damaged:
        return
    for problem in problems:
        if problem.kind == "shard":  # its link in `data/` holds the same damaged bytes
            (folder.root / "data" / problem.path.parent.name / problem.path.name).unlink(missing_ok=True)
    # Packing finds out which crops are needed, so a damaged one means packing anew.
    recrop = any(problem.kind in ("crop", "index") for problem in problems)
    entry.packed = folder.manifest.leaks_from = ""
    entry.shards = {
        key: shards
        for key, shards in entry.shards.items()
        if not recrop and not any(folder.root / shard.file.path in damaged for shard in shards)
    }
    for name in _DERIVED_TABLES:
        if name in entry.tables and folder.root / entry.tables[name].path in damaged:
            del entry.tables[name]
    crops, directory = folder.table(source, "crops"), folder.crops_dir(source)
    names = [problem.path.relative_to(directory).as_posix() for problem in problems if problem.kind == "crop"]
    folder.set_table(source, "crops", crops.filter(~is_in(crops["name"], texts(names))))
