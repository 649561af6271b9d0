"""`mircaps remove` and `mircaps clean`. Only `clean` deletes files: a running job may still read them by path."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import pyarrow as pa

from mircaps_core.columns import Column, is_in, texts
from mircaps_core.errors import MircapsError, full_disk_behind
from mircaps_core.folder.changes import Changes
from mircaps_core.folder.commit import commit, repaired, writing
from mircaps_core.folder.files import PARTIAL, files_under, names_in, prune_empty_directories, sha256_of
from mircaps_core.folder.generated import all_generated
from mircaps_core.folder.layout import checksum_of
from mircaps_core.folder.locks import locked
from mircaps_core.folder.ratings import purge_ratings
from mircaps_core.folder.readme import cache_label, readme_is_current
from mircaps_core.folder.regions import remember_source
from mircaps_core.folder.store import HISTORY, STORED_NAME, Folder, Root, locked_folder
from mircaps_core.printable import Printable, counted
from mircaps_core.progress import format_bytes
from mircaps_core.schemas import CONFIGS, TAKEN_DOWN

_WORTH_MENTIONING = 1_000_000_000


@dataclass(frozen=True)
class Removal(Printable):
    """`images` is None for a source that was already out."""

    source: str
    images: int | None
    changes: Changes
    purged: int | None = None
    purged_ratings: int = 0

    def lines(self) -> list[str]:
        lines = [f"{self.source} was already out." if self.images is None else f"Removed {self.source}."]
        if self.purged is not None:
            ratings = f", {counted(self.purged_ratings, 'rating')}" if self.purged_ratings else ""
            lines.append(f"Purged its edits{ratings} and {counted(self.purged, 'generated row')}.")
        lines.append("Its files stay on disk for jobs that still read them. To free the space, run: mircaps clean")
        return [*lines, str(self.changes)]


@dataclass(frozen=True)
class Cleaning(Printable):
    files: int
    bytes_freed: int
    dry_run: bool = field(default=False, compare=False)

    def lines(self) -> list[str]:
        freed = f"{format_bytes(self.bytes_freed)} in {counted(self.files, 'file')}"
        return [f"Would free {freed}." if self.dry_run else f"Freed {freed}. No row changed."]


def remove(source: str, root: Root = None, *, purge: bool = False) -> Removal:
    """Take a source out of every config. Its files stay until `clean`.

    Args:
        source: The source's name.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        purge: Also delete its edits, its ratings and what models generated for it, which otherwise return with its
            images. What another source's copy of an image uses stays. This cannot be undone. A source that is already
            out can be purged until `clean`.
    """
    with writing(root) as folder, folder.committing():
        manifest, purged, ratings = folder.manifest, None, 0
        already_out = purge and source in manifest.folders and source not in manifest.sources
        images = None if already_out else folder.source(source).tables["images"].rows
        if purge:
            hashes = _former_hashes(folder, source) if already_out else folder.table(source, "images", ["sha256"])[0]
            for other in manifest.sources.keys() - {source}:
                hashes = hashes.filter(~is_in(hashes, folder.table(other, "images", ["sha256"])["sha256"]))
            purged = sum(store.purge(hashes) for store in all_generated(folder))
            for caption_set in manifest.caption_sets.values():
                caption_set.use.pop(source, None)
            manifest.lasting.pop(source, None)
            # Before the commit, after which `clean` may delete the list of the images.
            ratings = purge_ratings(folder, set(hashes.to_pylist()))
        else:
            with suppress(MircapsError):  # removing a source is the remedy for a damaged table
                remember_source(folder, source)
        manifest.sources.pop(source, None)
        changes = commit(folder, f"remove {source}" + " --purge" * purge, final=purge)
    return Removal(source, images, changes, purged, ratings)


def _former_hashes(folder: Folder, source: str) -> Column:
    if not (versions := [table.select(["sha256"]) for table in folder.every_version(source, "images")]):
        raise MircapsError(
            f"{source} is already out, and the list of its images is gone (`mircaps clean` deletes it), so nothing "
            f"was purged. Add or fetch it again, then run: mircaps remove {source} --purge"
        )
    return pa.concat_tables(versions)["sha256"]


def clean(root: Root = None, *, dry_run: bool = False) -> Cleaning:
    """Delete what the current state does not use, and the folder's superseded caches in `datasets`.

    Earlier changes can then no longer be undone. An image, label or CSV goes only if we wrote it and nobody changed it.

    Args:
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        dry_run: Only say how much would be freed.
    """
    with locked_folder(root) as folder, folder.committing(), ExitStack() as locks:
        # An upload holds no lock on the folder, and needs its staged files and the shards that it began with.
        for lock_file in (folder.root / "published").glob("[!.]*.lock"):
            locks.enter_context(locked(lock_file, f"publishing {folder.root}"))
        if dry_run:
            _forget_the_past(repaired(folder))
            return replace(_sweep(_unused(folder), delete=False), dry_run=True)
        early = Cleaning(0, 0)
        try:
            with folder.undone_on_failure():
                _forget_the_past(folder)
                commit(folder)
        except OSError as error:
            if not full_disk_behind(error):
                raise
            # This is the command that makes room. Behind an outdated README, old shards may still be in use.
            early = _sweep(_unused(folder) if readme_is_current(folder) else files_under(folder.root / "work"))
            _forget_the_past(folder)
            commit(folder)
        caches = list(_old_caches(folder))
        swept = _sweep(_unused(folder))
        for cache in caches:
            shutil.rmtree(cache)
        for name in ("work", "datasets", "crops", "data", "shards", "tables"):
            prune_empty_directories(folder.root / name)
    return Cleaning(early.files + swept.files, early.bytes_freed + swept.bytes_freed)


def _forget_the_past(folder: Folder) -> None:
    """Let go of what `undo` and `exclude --undo` would need."""
    manifest = folder.manifest
    for entry in manifest.sources.values():
        for name in TAKEN_DOWN:
            entry.tables.pop(f"excluded_{name}", None)
    manifest.undoable = None


def _unused(folder: Folder) -> Iterator[str]:
    """What vouches for files comes before them, and old tables after the files that they list."""
    states = map(str, (folder.root / HISTORY).glob("before-*"))
    groups = [states, files_under(folder.root / "work"), _old_layout_files(folder), _old_crops(folder)]
    return chain(*groups, _old_parquet_files(folder), *map(files_under, _old_caches(folder)))


def _sweep(paths: Iterable[str], *, delete: bool = True) -> Cleaning:
    files = size = 0
    for path in paths:
        files, size = files + 1, size + os.lstat(path).st_size
        if delete:
            os.unlink(path)
    return Cleaning(files, size)


def superseded_bytes_worth_cleaning(folder: Folder) -> int:
    """The size of old shards, tables and caches once it is large, else 0. Quick: it looks at no image or crop."""
    groups = (_old_parquet_files(folder), *map(files_under, _old_caches(folder)))
    size = sum(os.lstat(path).st_size for group in groups for path in group)
    return size if size >= _WORTH_MENTIONING else 0


def _old_parquet_files(folder: Folder) -> Iterator[str]:
    manifest = folder.manifest
    used = [shard.file for config in CONFIGS for _, shard in manifest.shards(config)]
    used += [table for entry in manifest.sources.values() for table in entry.tables.values()]
    used += [entry.packed_edits for entry in manifest.sources.values() if entry.packed_edits]
    paths = {str(folder.root / file.path) for file in (*used, *manifest.lasting_files)}
    for name in ("shards", "tables", "generated"):
        for path in files_under(folder.root / name):
            if (STORED_NAME.search(path) or path.endswith(PARTIAL)) and path not in paths:
                yield path


def _old_crops(folder: Folder) -> Iterator[str]:
    for source in names_in(folder.root / "crops"):
        directory = folder.crops_dir(source)
        names = texts([path[len(str(directory)) + 1 :].replace(os.sep, "/") for path in files_under(directory)])
        unused = names.filter(~is_in(names, folder.table(source, "crops", ["name"])["name"]))
        yield from (f"{directory}/{name}" for name in unused.to_pylist())


def _old_layout_files(folder: Folder) -> Iterator[str]:
    for source, name in folder.manifest.folders.items():
        directory = folder.root / "datasets" / name
        kinds = (("images", "file_name", "sha256", sha256_of), ("layout", "name", "checksum", checksum_of))
        for table, key, hashes, hash_of in kinds:
            current = folder.table(source, table, [key])
            ours: dict[str, set[object]] = {}
            for version in folder.every_version(source, table):
                old = version.filter(~is_in(version[key], current[key]))
                for file_name, expected in zip(old[key].to_pylist(), old[hashes].to_pylist(), strict=True):
                    ours.setdefault(file_name, set()).add(expected)
            for file_name, known in ours.items():
                path = directory / "images" / file_name if table == "images" else directory / file_name
                if path.is_file() and hash_of(path) in known:
                    yield str(path)
        yield from (path for path in files_under(directory) if path.endswith(PARTIAL))


def _old_caches(folder: Folder) -> Iterator[Path]:
    current = {cache_label(folder, config) for config in (None, *CONFIGS)}
    for info in _datasets_cache().glob("*/*/*/*/dataset_info.json"):
        with suppress(OSError, ValueError):
            label = str(json.loads(info.read_bytes()).get("description"))
            if label.split(" ", 2)[::2] == ["mircaps", str(folder.root)] and label not in current:
                yield info.parent


def _datasets_cache() -> Path:
    """Where `datasets` keeps its Arrow files; importing it to ask would add a second to every command."""
    from huggingface_hub.constants import HF_HOME

    return Path(os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets")).expanduser()
