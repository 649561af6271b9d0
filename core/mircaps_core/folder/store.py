"""Finding, opening and locking a dataset folder, and the tables in it."""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock
from xxhash import xxh3_64_hexdigest

from mircaps_core.columns import conformed
from mircaps_core.errors import MircapsError
from mircaps_core.folder.files import PARTIAL, as_json, drafted, is_vacant, move_into_place, replace_file, sha256_of
from mircaps_core.folder.locks import Busy, holding, locked
from mircaps_core.folder.manifest import (
    FORMAT_VERSION,
    CaptionSet,
    Manifest,
    Shard,
    SourceEntry,
    StoredFile,
    adopt_edits,
    manifest_from,
)
from mircaps_core.parallel import ahead
from mircaps_core.schemas import LASTING_TABLES, ROWS, TABLES

Root = str | os.PathLike[str] | None
Files = TypeVar("Files")
Made = TypeVar("Made")

MANIFEST, HISTORY = "manifest.json", "history"
# Small enough that one chunk of a table is read without much of the others.
ROWS_PER_TABLE_GROUP = 8192
# As `Folder.store` names its files. Any other Parquet file is the user's.
STORED_NAME = re.compile(r"-[0-9a-f]{16}\.parquet$")
_LOCK = ".lock"


class Folder:
    """A dataset folder as its manifest described it when it was opened."""

    def __init__(self, root: Path, manifest: Manifest, saved: bytes = b"") -> None:
        self.root, self.manifest = root, manifest
        # In a dry run: the directory that takes whatever would be written.
        self.scratch: str | None = None
        # Logs whose results are in parts by now. The next commit deletes them.
        self.spent_logs: list[Path] = []
        # Once this is set, work that can be done again later gives up the lock.
        self.wanted_elsewhere = threading.Event()
        self._saved = saved
        self._commit_lock = FileLock(root / HISTORY / _LOCK, thread_local=False)
        self._remembered: dict[tuple[object, str], Any] = {}
        self._reads: dict[tuple[object, ...], Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A stream takes its folder into DataLoader workers, where neither the lock nor what was read belongs."""
        return Folder, (self.root, self.manifest, self._saved)

    def remembered(self, make: Callable[["Folder", Files], Made], files: Files) -> Made:
        """`make(self, files)`, made once. Stored files never change, so what is made from them alone stays true."""
        key = make, digest(files)
        if key not in self._remembered:
            self._remembered[key] = make(self, files)
        made: Made = self._remembered[key]
        return made

    def give_way(self) -> None:
        if self.wanted_elsewhere.is_set():
            raise Busy(f"Another change to {self.root} came first.")

    def source(self, name: str) -> SourceEntry:
        if name not in self.manifest.sources:
            existing = ", ".join(sorted(self.manifest.sources)) or "none"
            raise MircapsError(f"{self.root} has no source named {name!r}. Its sources: {existing}.")
        return self.manifest.sources[name]

    def caption_set(self, name: str) -> CaptionSet:
        if name not in self.manifest.caption_sets:
            existing = ", ".join(self.manifest.caption_sets) or "none; `mircaps caption` writes one"
            raise MircapsError(f"{self.root} has no caption set named {name!r}. Its sets: {existing}.")
        return self.manifest.caption_sets[name]

    def layout_dir(self, source: str) -> Path:
        return self.root / "datasets" / self.manifest.folders[source]

    def images_dir(self, source: str) -> Path:
        return self.layout_dir(source) / "images"

    def crops_dir(self, source: str) -> Path:
        return self.root / "crops" / source

    def work_dir(self, source: str) -> Path:
        """What an interrupted command resumes from. Nothing in it is part of the dataset."""
        return self.root / (self.scratch or "work") / source

    def stored(self, source: str, name: str) -> StoredFile | None:
        if name in LASTING_TABLES:
            return self.manifest.lasting.get(source, {}).get(name)
        return self.manifest.sources.get(source, SourceEntry()).tables.get(name)

    def table(self, source: str, name: str, columns: Sequence[str] | None = None) -> pa.Table:
        """One of the source's tables (see `schemas.TABLES`), empty if it has none yet.

        `images`, `boxes` and `captions` hold what was imported. For what the rows show, see `in_use`.
        """
        stored = self.stored(source, name)
        return conformed(self.read(stored, columns) if stored else pa.table({}), TABLES[name], columns)

    def of_all_sources(self, name: str, columns: Sequence[str] | None = None) -> pa.Table:
        """Every source's `table` of this name, one after another."""
        tables = [self.table(source, name, columns) for source in self.manifest.sources]
        return pa.concat_tables(tables) if tables else conformed(pa.table({}), TABLES[name], columns)

    def row_groups(self, source: str, name: str, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """The table a part at a time."""
        if stored := self.stored(source, name):
            with self.parquet(stored) as file:
                for group in range(file.num_row_groups):
                    yield conformed(file.read_row_group(group, columns), TABLES[name], columns)

    def table_slice(self, source: str, name: str, start: int, end: int, columns: list[str] | None = None) -> pa.Table:
        if not (stored := self.stored(source, name)) or start == end:
            return conformed(pa.table({}), TABLES[name], columns)
        metadata, bounds = self.remembered(Folder._row_groups, stored)
        groups = [at for at, (first, stop) in enumerate(pairwise(bounds)) if first < end and start < stop]

        def read() -> pa.Table:
            with self.parquet(stored, metadata) as file:
                return file.read_row_groups(groups, columns)

        rows = self.kept((stored.path, *groups, *(columns or ())), read)
        return conformed(rows.slice(start - bounds[groups[0]], end - start), TABLES[name], columns)

    def _row_groups(self, stored: StoredFile) -> tuple[pq.FileMetaData, list[int]]:
        with self.parquet(stored) as file:
            sizes = (file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
            return file.metadata, list(accumulate(sizes, initial=0))

    def every_version(self, source: str, name: str) -> Iterator[pa.Table]:
        """The current table and the superseded ones that `clean` has not yet deleted."""
        for path in sorted((self.root / "tables" / source).glob(f"{name}-*.parquet")):
            with pq.ParquetFile(path) as file:
                yield file.read()

    def rows(self, shard: Shard, columns: Sequence[str] | None = None) -> pa.Table:
        """A shard's rows, with today's columns whichever format version wrote it."""
        return conformed(self.read(shard.file, columns), ROWS[shard.config], columns)

    def keep_reads(self, keep: bool) -> None:
        """Whether what is read is kept from now on, for a short task that reads a few files several times."""
        self._reads = (self._reads or {}) if keep else None

    def read(self, stored: StoredFile, columns: Sequence[str] | None = None) -> pa.Table:
        return self.kept((stored.path, *(columns or ())), lambda: self._read(stored, columns))

    def kept(self, key: tuple[object, ...], read: Callable[[], Made]) -> Made:
        """`read()`, which under `keep_reads` is called once for each key."""
        if (reads := self._reads) is None:
            return read()
        if key not in reads:
            reads[key] = read()
        made: Made = reads[key]
        return made

    def _read(self, stored: StoredFile, columns: Sequence[str] | None) -> pa.Table:
        with self.parquet(stored) as file:
            if file.num_row_groups < 2 or stored.rows < 100_000:
                return file.read(columns)
            # Read in one go, a large table briefly takes half as much again.
            return pa.concat_tables(file.read_row_group(group, columns) for group in range(file.num_row_groups))

    @contextmanager
    def parquet(self, stored: StoredFile, metadata: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
        try:
            file = pq.ParquetFile(self.root / stored.path, metadata=metadata, page_checksum_verification=True)
        except (FileNotFoundError, pa.ArrowInvalid) as error:
            raise MircapsError(f"{self.root / stored.path} is missing or damaged. Run: mircaps verify") from error
        with file:
            yield file

    def set_table(self, source: str, name: str, table: pa.Table | Iterable[pa.Table]) -> None:
        """Store a table, whole or given in pieces. It counts from the next commit."""
        pieces = [table] if isinstance(table, pa.Table) else ahead(table)
        tables = self.manifest.lasting.setdefault(source, {}) if name in LASTING_TABLES else self.source(source).tables
        tables[name] = self.store(f"tables/{source}/{name}", TABLES[name], pieces, ROWS_PER_TABLE_GROUP)

    def store(
        self, stem: str, schema: pa.Schema, pieces: Iterable[pa.Table], rows_per_group: int = 65_536, **options: Any
    ) -> StoredFile:
        """Write `<stem>-<hash>.parquet`. `options` are those of `ParquetWriter`."""
        stem = f"{self.scratch}/{stem}" if self.scratch else stem
        with drafted(self.root / f"{stem}-{uuid4().hex[:8]}{PARTIAL}") as partial:
            partial.parent.mkdir(parents=True, exist_ok=True)
            rows = 0
            # A small dictionary is given up early on columns that never repeat.
            options = {"write_statistics": False, "dictionary_pagesize_limit": 1 << 16} | options
            with pq.ParquetWriter(partial, schema, write_page_checksum=True, **options) as writer:
                for group in _regrouped(pieces, rows_per_group):
                    self.give_way()
                    writer.write_table(group)
                    rows += len(group)
            sha256 = sha256_of(partial)
            stored = StoredFile(f"{stem}-{sha256[:16]}.parquet", sha256, rows)
            move_into_place(partial, self.root / stored.path)
        return stored

    def list_path(self, name: str) -> Path:
        return self.root / "lists" / f"{name}.parquet"

    def read_list(self, name: str, schema: pa.Schema) -> pa.Table:
        """One of the tables in `lists/`, which belong to no source and outlive them all."""
        if not (path := self.list_path(name)).exists():
            return schema.empty_table()
        try:
            with pq.ParquetFile(path, page_checksum_verification=True) as file:
                return file.read()
        except (OSError, pa.ArrowInvalid) as error:
            raise MircapsError(f"{path} is damaged ({error}). Restore it from a backup.") from None

    def write_list(self, name: str, table: pa.Table) -> None:
        """Needs the lock. It counts at once, so that a takedown holds even if its commit is killed."""
        if not self.scratch:
            content = pa.BufferOutputStream()
            pq.write_table(table.combine_chunks(), content, write_page_checksum=True)
            replace_file(self.list_path(name), [content.getvalue().to_pybytes()])

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """Forget uncommitted changes if the block raises, so that a later commit cannot publish half of them."""
        try:
            yield
        except BaseException:
            saved = read_folder(self.root)
            self.manifest, self._saved, self.spent_logs = saved.manifest, saved._saved, []
            raise

    @contextmanager
    def committing(self, wait: float = -1) -> Iterator[None]:
        """Hold the short lock that edits take too, and bring in those made since the manifest was read.

        The folder's other lock is held for a whole command, which may last days, so edits cannot wait for it.
        """
        with holding(self._commit_lock, f"writing to {self.root}", wait):
            if self._saved and (self.root / MANIFEST).read_bytes() != self._saved:
                saved = read_folder(self.root)
                adopt_edits(self.manifest, manifest_from(msgspec.json.decode(self._saved)), saved.manifest)
                self._saved = saved._saved
            yield

    def save_manifest(self) -> None:
        if not self.scratch:
            with self.committing():
                replace_file(self.root / MANIFEST, [content := as_json(self.manifest)])
                self._saved = content


def _regrouped(pieces: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """Groups of one size, each in one chunk, so that equal rows give equal bytes however they were put together."""
    rest: list[pa.Table] = []
    for piece in pieces:
        rows = pa.concat_tables([*rest, piece])
        whole_groups = len(rows) // size * size
        yield from (rows.slice(start, size).combine_chunks() for start in range(0, whole_groups, size))
        rest = [rows.slice(whole_groups)] if whole_groups < len(rows) else []
    yield from (rows.combine_chunks() for rows in rest)


def digest(*values: Any) -> str:
    """A short hash of anything that JSON can hold."""
    return xxh3_64_hexdigest(msgspec.json.encode(values))


def find_root(root: Root) -> Path:
    return Path(root or os.environ.get("MIRCAPS_ROOT") or "mircaps").expanduser().resolve()


class _Versioned(msgspec.Struct):
    mircaps_format_version: Any = None


def read_folder(root: Root) -> Folder:
    """The folder as it stands, without locking or changing it."""
    path = find_root(root)
    if holds_no_dataset(path):
        raise MircapsError(
            f"There is no dataset in {path}. Run `mircaps fetch`, `mircaps add PATH --name NAME` or `mircaps demo`; "
            "if yours is elsewhere, give its root or set MIRCAPS_ROOT."
        )
    text = (path / MANIFEST).read_bytes() if (path / MANIFEST).is_file() else b""
    if b"mircaps_format_version" not in text:
        raise MircapsError(
            f"{path} is neither empty nor a mircaps dataset folder, so it was left alone. "
            "Choose another with --root or MIRCAPS_ROOT."
        )
    try:
        version = msgspec.json.decode(text, type=_Versioned).mircaps_format_version
        if version == FORMAT_VERSION:  # in one pass, which counts in an edit
            return Folder(path, msgspec.json.decode(text, type=Manifest), text)
        if version not in range(1, FORMAT_VERSION):
            raise MircapsError(
                f"{path} has format version {version}; this release reads up to {FORMAT_VERSION}. Upgrade it."
            )
        return Folder(path, manifest_from(msgspec.json.decode(text)), text)
    except msgspec.DecodeError as error:
        raise MircapsError(f"{path / MANIFEST} is damaged ({error}). Restore it from a backup.") from None


@contextmanager
def locked_folder(root: Root, *, create: bool = False) -> Iterator[Folder]:
    """The folder, with every other writer shut out. The lock dies with the process."""
    path = find_root(root)
    if create and holds_no_dataset(path):
        path.mkdir(parents=True, exist_ok=True)
    else:
        read_folder(path)  # refuses a stranger's folder before a lock file lands in it
    with locked(path / _LOCK, f"writing to {path}"):
        if holds_no_dataset(path):
            Folder(path, Manifest(root=str(path))).save_manifest()
        yield read_folder(path)


@contextmanager
def locked_for_edits(root: Root, wait: float) -> Iterator[Folder]:
    """The folder, with only other commits shut out. Whoever holds this may change nothing but people's edits."""
    folder = read_folder(root)
    with holding(folder._commit_lock, f"writing to {folder.root}", wait):
        if (folder.root / MANIFEST).read_bytes() != folder._saved:
            saved = read_folder(folder.root)
            folder.manifest, folder._saved = saved.manifest, saved._saved
        yield folder


def holds_no_dataset(path: Path) -> bool:
    return is_vacant(path, _LOCK, HISTORY, MANIFEST + PARTIAL)
