"""`assess --against`: which images of another folder have a near-duplicate in the dataset."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from mircaps_assess.pixels.cache import Cache, keys_of
from mircaps_assess.pixels.memory import opened, reuse_freed_memory
from mircaps_assess.pixels.stage import file_stamp
from mircaps_core.assessment import Against, DuplicatePair
from mircaps_core.columns import (
    Indices,
    connected,
    positions,
)
from mircaps_core.errors import MircapsError
from mircaps_core.folder.files import sha256_of
from mircaps_core.folder.store import Folder
from mircaps_core.images.duplicates import pairs_among
from mircaps_core.images.fingerprint import FINGERPRINT_BYTES, fingerprint, fingerprint_matrix
from mircaps_core.images.reading import IMAGE_SUFFIXES, BadImage, Pixels
from mircaps_core.parallel import in_parallel

# Few enough that the near-duplicate finder compares every look-alike with every other.
_UNCROWDED = 24


def list_images(directory: Path, skip: Path) -> list[str]:
    """The image files under the directory, in order, without hidden ones and those in the dataset folder `skip`."""
    if not directory.is_dir():
        raise MircapsError(f"{directory} is not a folder. Give --against a folder of images; unpack an archive first.")
    if not (paths := sorted(_image_files(directory, {str(skip)}))):
        raise MircapsError(f"{directory} holds no image files. Give --against the folder that has your images.")
    return paths


def check_against(folder: Folder, images: pa.Table, directory: Path, paths: list[str], cache_dir: Path) -> Against:
    """`images` has every image's `image_id`, `source`, `split` and `sha256`."""
    prints, problems = _fingerprints(paths, cache_dir)
    readable = [at for at in range(len(paths)) if at not in problems]
    matches = _matches(prints[readable], _stored_fingerprints(folder, images))
    duplicates = images.select(["image_id", "source", "split", "sha256"]).take(matches[:, 1]).to_pylist()
    own = [paths[readable[at]] for at in matches[:, 0].tolist()]
    hashes = {path: sha256_of(path) for path in set(own)}

    def name(path: str) -> str:
        return _printable(Path(path).relative_to(directory).as_posix())

    def counted(column: str) -> dict[str, int]:
        found = {(duplicate[column], path) for path, duplicate in zip(own, duplicates, strict=True)}
        return dict(sorted(Counter(label for label, _ in found).items()))

    return Against(
        folder_name=_printable(directory.name),
        pictures=len(readable),
        unreadable={name(paths[at]): problem for at, problem in problems.items()},
        pictures_with_twin=len(hashes),
        by_split=counted("split"),
        by_source=counted("source"),
        pairs=[
            DuplicatePair(
                duplicate["image_id"], duplicate["split"], name(path), None, hashes[path] == duplicate["sha256"]
            )
            for path, duplicate in zip(own, duplicates, strict=True)
        ],
    )


def _image_files(directory: Path, seen: set[str]) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise MircapsError(f"{error.filename} cannot be listed: {error.strerror}. Make it readable, or move it away.")

    for parent, folders, names in os.walk(directory, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        for name in names:
            if not name.startswith(".") and os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES:
                yield os.path.join(parent, name)


def _fingerprints(paths: list[str], cache_dir: Path) -> tuple[Pixels, dict[int, str]]:
    keys, problems = keys_of(f"{path}:{file_stamp(path)}" for path in paths), {}
    reuse_freed_memory()
    with Cache(cache_dir / "against.bin", FINGERPRINT_BYTES, np.uint8) as cache:
        prints, known = cache.get(keys)
        waiting = np.flatnonzero(~known).tolist()
        results = in_parallel(_fingerprint_or_problem, [paths[at] for at in waiting], "Reading your images")
        for at, result in zip(waiting, results, strict=True):
            if isinstance(result, str):
                problems[at] = result
            else:
                prints[at] = np.frombuffer(result, np.uint8)
                cache.put(keys[at : at + 1], prints[at])
    return prints, problems


def _fingerprint_or_problem(path: str) -> bytes | str:
    if not os.path.isfile(path):
        return "a broken link or special file"
    try:
        with opened(path) as rgb:
            return fingerprint(rgb)
    except BadImage as error:
        return str(error)
    except OSError as error:
        return str(error.strerror)


def _stored_fingerprints(folder: Folder, images: pa.Table) -> Pixels:
    """A row for each row of `images`."""
    prints = np.zeros((len(images), FINGERPRINT_BYTES), np.uint8)
    for source in folder.manifest.sources:
        for rows in folder.row_groups(source, "fingerprints"):
            at = positions(images["sha256"], rows["sha256"])
            prints[at >= 0] = fingerprint_matrix(rows["fingerprint"])[at[at >= 0]]
    return prints


def _matches(own: Pixels, stored: Pixels) -> Indices:
    """Sorted pairs of a row of `own` and its near-duplicate in `stored`."""
    pairs = pairs_among(own, stored)
    found = [_across(pairs, np.arange(len(own)), np.arange(len(stored)))]
    # In a crowd of look-alikes an image is paired only with its nearest, which may all be the user's own. Those
    # that are chained to the dataset in that way are compared with it again, a few at a time.
    leader = connected(len(own) + len(stored), pairs)
    unmatched = np.setdiff1d(np.arange(len(own)), found[0][:, 0])
    for group in np.intersect1d(leader[unmatched], leader[len(own) :]).tolist():
        members, candidates = unmatched[leader[unmatched] == group], np.flatnonzero(leader[len(own) :] == group)
        for start in range(0, len(members), _UNCROWDED):
            few = members[start : start + _UNCROWDED]
            found.append(_across(pairs_among(own[few], stored[candidates]), few, candidates))
    return np.unique(np.concatenate(found), axis=0)


def _across(pairs: Indices, own: Indices, stored: Indices) -> Indices:
    first, second = pairs[pairs[:, 1] >= len(own)].T
    return np.column_stack([own[first], stored[second - len(own)]])


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")
