"""`mircaps remove` and `mircaps clean`. Only `clean` deletes files: a running job may still read them by path."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import pyarrow as pa

from mircaps_core.columns import Column, is_in, texts
from mircaps_core.errors import MircapsError, full_disk_behind
from mircaps_core.folder.commit import commit, repaired, writing
from mircaps_core.folder.files import PARTIAL, files_under, names_in, prune_empty_directories, sha256_of
from mircaps_core.folder.generated import purge_generated
from mircaps_core.folder.grounding import fold_grounding, purge_grounding
from mircaps_core.folder.layout import checksum_of
from mircaps_core.folder.locks import locked
from mircaps_core.folder.ratings import purge_ratings
from mircaps_core.folder.readme import cache_label, readme_is_current
from mircaps_core.folder.store import Folder, Root, locked_folder
from mircaps_core.schemas import CONFIGS

_WORTH_MENTIONING = 1_000_000_000
# As `Folder.store` names its files. Any other Parquet file is the user's.
_STORED = re.compile(r"-[0-9a-f]{16}\.parquet$")


@dataclass(frozen=True)
class Removal:
    """`pictures` is None for a source that was already out."""

    images: int | None
    purged: int
    purged_ratings: int = 0


@dataclass(frozen=True)
class Cleaning:
    files: int
    bytes_freed: int


def remove(source: str, root: Root = None, *, purge: bool = False) -> Removal:
    """Take a source out of every config. Its files stay until `clean`.

    What models generated for its images, and their ratings, are kept for when they come back, unless `purge`; even
    then, what another source's copy of an image uses stays. A source that is already out can be purged until `clean`.
    """
    with writing(root) as folder:
        already_out = purge and source in folder.manifest.folders and source not in folder.manifest.sources
        images, purged = None if already_out else folder.source(source).tables["images"].rows, 0
        if purge:
            hashes = (
                _former_hashes(folder, source) if already_out else folder.table(source, "images", ["sha256"])["sha256"]
            )
            for other in folder.manifest.sources.keys() - {source}:
                hashes = hashes.filter(~is_in(hashes, folder.table(other, "images", ["sha256"])["sha256"]))
            fold_grounding(folder)  # saves the manifest, so it comes before anything is dropped
            purged = purge_generated(folder, hashes) + purge_grounding(folder, hashes)
            for caption_set in folder.manifest.caption_sets.values():
                caption_set.use.pop(source, None)
        # Before the commit, after which `clean` may delete the list of the images.
        ratings = purge_ratings(folder, set(hashes.to_pylist())) if purge else 0
        folder.manifest.sources.pop(source, None)
        commit(folder)
    return Removal(images, purged, ratings)


def _former_hashes(folder: Folder, source: str) -> Column:
    if not (versions := [table.select(["sha256"]) for table in folder.every_version(source, "images")]):
        raise MircapsError(
            f"{source} is already out, and the list of its images is gone (`mircaps clean` deletes it), so nothing "
            f"was purged. Add or fetch it again, then run: mircaps remove {source} --purge"
        )
    return pa.concat_tables(versions)["sha256"]


def clean(root: Root = None, *, dry_run: bool = False) -> Cleaning:
    """Delete what the current state does not use, and the folder's superseded caches in `datasets`.

    An image, label or CSV goes only if we wrote it and nobody has changed it.
    """
    with locked_folder(root) as folder, ExitStack() as locks:
        # An upload holds no lock on the folder, and needs its staged files and the shards that it began with.
        for lock_file in (folder.root / "published").glob("[!.]*.lock"):
            locks.enter_context(locked(lock_file, f"publishing {folder.root}"))
        if dry_run:
            return _sweep(_unused(repaired(folder)), delete=False)
        early = Cleaning(0, 0)
        try:
            with folder.undone_on_failure():
                commit(folder)
        except OSError as error:
            if not full_disk_behind(error):
                raise
            # This is the command that makes room. Behind an outdated README, old shards may still be in use.
            early = _sweep(_unused(folder) if readme_is_current(folder) else files_under(folder.root / "work"))
            commit(folder)
        caches = list(_old_caches(folder))
        swept = _sweep(_unused(folder))
        for cache in caches:
            shutil.rmtree(cache)
        for name in ("work", "datasets", "crops", "data", "tables"):
            prune_empty_directories(folder.root / name)
    return Cleaning(early.files + swept.files, early.bytes_freed + swept.bytes_freed)


def _unused(folder: Folder) -> Iterator[str]:
    """Journals come before the crops that they vouch for, and old tables after the files that they list."""
    groups = [files_under(folder.root / "work"), _old_layout_files(folder), _old_crops(folder)]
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
    used += [part for caption_set in manifest.caption_sets.values() for part in caption_set.parts]
    used += manifest.grounding.files
    paths = {str(folder.root / file.path) for file in used}
    for name in ("data", "tables", "generated"):
        for path in files_under(folder.root / name):
            if (_STORED.search(path) or path.endswith(PARTIAL)) and path not in paths:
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
            current = folder.table(source, table)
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
