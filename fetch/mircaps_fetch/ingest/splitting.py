"""Giving a source's new images their splits, and recording the related images that splits part all the same."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from threadpoolctl import threadpool_limits

from mircaps_core.columns import (
    Indices,
    Mask,
    connected,
    distinct,
    is_in,
    numbers,
    positions,
    table_of,
    texts,
    with_column,
)
from mircaps_core.errors import MircapsError
from mircaps_core.folder.store import Folder
from mircaps_core.images.duplicates.overlap import overlaps, turned_copies
from mircaps_core.images.duplicates.sketches import Bytes, batches
from mircaps_core.images.fingerprint import fingerprint_matrix
from mircaps_core.parallel import in_parallel
from mircaps_core.report import Report
from mircaps_core.schemas import TABLES
from mircaps_core.splits import Pair, RelatedNames, assign_splits, chained, key_of, split_named_in
from mircaps_fetch.captions.join import Joined
from mircaps_fetch.ingest import SourceSpec
from mircaps_fetch.labels.model import Labelled, LabelledImage
from mircaps_fetch.tree import Member

# Of a numbered series, one pair in this many is looked at first. Few series are a moving camera's.
_STRIDE = 32
# A name such as `image_jpg.rf.<hash>` may stand for hundreds of unrelated photographs.
_MOST_NAMESAKES = 8
_LIST = re.compile(r"(?i)(train|val|valid|validation|test)\.txt")
_COPY_COLUMNS = ("original_path", "sha256", "split", "width", "height")


def split_images(
    folder: Folder, source: str, images: pa.Table, duplicates: Sequence[Pair], new_count: int
) -> list[str]:
    """A split for each of the source's `images`. The new ones are the last of its `fingerprints` table."""
    hashes, stored = images["sha256"], images["split"].to_pylist()
    if not new_count and all(stored):
        return list(stored)
    known = folder.table(source, "fingerprints", ["sha256"])["sha256"]
    new = is_in(hashes, known.slice(len(known) - new_count))
    names = RelatedNames(images["original_path"].to_pylist(), images["input"].to_pylist())
    links = [*duplicates, *names.links(), *chained(_clips(images))]
    # Where the new images bring their splits along, pairs that are linked already may yet be parted.
    certain = [] if any(stored[at] for at in np.flatnonzero(new).tolist()) else links
    group, neighbours = connected(len(images), _array(certain)), _array(names.neighbours())
    neighbours = neighbours[new[neighbours].any(axis=1) & (group[neighbours[:, 0]] != group[neighbours[:, 1]])]
    panned = _of_a_moving_camera(folder, source, images, neighbours)
    splits = assign_splits(source, names.keys, hashes.to_pylist(), stored, [*links, *map(tuple, panned.tolist())])

    images, trained = with_column(images, "split", texts(splits)), np.array(splits) == "train"
    parted = panned[trained[panned[:, 0]] != trained[panned[:, 1]]]
    found = [_duplicates_table(images, parted), _parted_copies(folder, source, images, names, np.flatnonzero(new))]
    if any(map(len, found)):
        folder.set_table(source, "twins", pa.concat_tables([folder.table(source, "twins"), *found]))
    return splits


def has_own_splits(images: Sequence[LabelledImage]) -> bool:
    return len({split_named_in(image.split or image.member.directory) for image in images} - {None}) > 1


def find_own_splits(labelled: Labelled, members: Sequence[Member]) -> None:
    """Set each image's `split` by its reader, a list such as `val.txt`, or its directory."""
    listed: dict[str, str] = {}
    # VOC splits the images that have masks a second time, in another way.
    for file in (each for each in members if _LIST.fullmatch(each.name) and "Segmentation" not in each.directory):
        for line in filter(None, map(str.strip, file.text().replace("\\", "/").splitlines())):
            # VOC lists bare stems. YOLO's paths are from another machine, so only their ends count.
            parts = line.split("/")
            for name in (parts[-1], "/".join(parts[-2:])):
                listed[name] = file.stem if listed.get(name, file.stem) == file.stem else ""
    for image in labelled.images:
        member = image.member
        names = ("/".join(member.path.split("/")[-2:]), member.name, member.stem)
        stated = (image.split, *(listed.get(name, "") for name in names), member.directory)
        image.split = next(filter(None, map(split_named_in, stated)), "")


def take_stated_splits(
    images: Sequence[LabelledImage], files: Sequence[Joined], keepers: Indices, spec: SourceSpec, report: Report
) -> None:
    """A caption file's `split` goes before a directory's: Karpathy trains on most of `val2014`."""
    stated: dict[int, str] = {}
    for file in files:
        if file.rows.split is not None:
            names, codes = distinct(file.rows.split)
            known = file.image >= 0
            for at, code in dict.fromkeys(zip(keepers[file.image[known]].tolist(), codes[known].tolist(), strict=True)):
                split = split_named_in(names[code]) if at >= 0 else None
                if split and stated.setdefault(at, split) != split and spec.keep_splits:
                    report.add("image given the first of the splits that its captions state", images[at].member.path)
    for at, split in stated.items():
        images[at].split = split


def with_own_splits(images: pa.Table, listed: Sequence[LabelledImage], report: Report) -> pa.Table:
    """For `--keep-splits`. `listed` has an entry for each row."""
    for image in listed:
        image.split = split_named_in(image.split) or ""
    if not any(image.split for image in listed):
        raise MircapsError(
            "The input has no split of its own: no directory, list or label file is named train, val or test, and "
            "no `split` column says so. Give the folder that holds them all, or leave --keep-splits out."
        )
    for image, stored in zip(listed, images["split"].to_pylist(), strict=True):
        if stored and image.split not in ("", stored):
            reason = "image stays in the split that it has (remove the source and add it again to change that)"
            report.add(reason, image.member.path, stored)
        elif not stored and not image.split:
            report.add("image given a split: the input names none for it", image.member.path)
    return with_column(images, "split", pc.coalesce(images["split"], texts([image.split or None for image in listed])))


def _clips(images: pa.Table) -> Iterator[tuple[str, str] | None]:
    """The clip that each image is a frame of, by its metadata."""
    for input, text in zip(images["input"].to_pylist(), images["metadata"].to_pylist(), strict=True):
        facts = json.loads(text) if '"clip"' in text else {}
        yield (input, str(facts["clip"])) if "clip" in facts and "frame" in facts else None


def _of_a_moving_camera(folder: Folder, source: str, images: pa.Table, neighbours: Indices) -> Indices:
    """Those pairs of neighbours that overlap, and lie near a pair that overlaps only when shifted."""

    def compared(pairs: Indices, verdict: int) -> Mask:
        return _checked(folder, [source], images, pairs, lambda a, b, _: overlaps(a, b)[verdict])

    # In a run, each pair begins where the last one ended.
    run = np.cumsum(neighbours[:, 0] != np.roll(neighbours[:, 1], 1))
    place = np.arange(len(run)) - np.searchsorted(run, run)
    sample = np.flatnonzero(place % _STRIDE == 0)
    moved = sample[compared(neighbours[sample], 1)]
    around = (moved[:, None] + np.arange(-_STRIDE, _STRIDE + 1)).clip(0, max(len(run) - 1, 0))
    near = neighbours[np.unique(around[run[around] == run[moved, None]])]
    return np.asarray(near[compared(near, 0)])


def _parted_copies(folder: Folder, source: str, images: pa.Table, names: RelatedNames, new: Indices) -> pa.Table:
    """Rotated variants of one name, in any source, of which one is new and only one is trained on."""
    sources = [name for name in folder.manifest.sources if name != source]
    others = pa.concat_tables(
        [images.select(_COPY_COLUMNS)[:0], *(folder.table(name, "images", _COPY_COLUMNS) for name in sources)]
    )
    if not any(names.variants[at] for at in new.tolist()):
        others = others.filter(pc.match_substring(others["original_path"], ".rf."))
    rows, theirs = pa.concat_tables([images.select(_COPY_COLUMNS), others]), others["original_path"].to_pylist()
    keys, variants = zip(*zip(names.keys, names.variants, strict=True), *map(key_of, theirs), strict=True)
    trained, namesakes = numbers(pc.equal(rows["split"], "train")).tolist(), defaultdict(list)
    for at, key in enumerate(keys if any(variants) else ()):
        namesakes[key, trained[at]].append(at)
    candidates = {
        (min(at, other), max(at, other))
        for at in new.tolist()
        for other in namesakes.get((keys[at], not trained[at]), [])[:_MOST_NAMESAKES]
        if variants[at] or variants[other]
    }
    pairs, aspects = _array(sorted(candidates)), numbers(rows["width"]) / numbers(rows["height"])
    turned = _checked(folder, [source, *sources], rows, pairs, lambda a, b, at: turned_copies(a, b, *aspects[at.T]))
    return _duplicates_table(rows, pairs[turned])


def _duplicates_table(images: pa.Table, pairs: Indices) -> pa.Table:
    hashes = images["sha256"]
    return table_of(TABLES["twins"], sha256=hashes.take(pairs[:, 0]), twin=hashes.take(pairs[:, 1]))


def _checked(
    folder: Folder, sources: list[str], images: pa.Table, pairs: Indices, check: Callable[[Bytes, Bytes, Indices], Mask]
) -> Mask:
    """`check` of these pairs of rows of `images`, by their fingerprints."""
    if not len(pairs):
        return np.zeros(0, bool)
    wanted = images["sha256"].take(pairs.ravel()).combine_chunks()
    groups = (group for source in sources for group in folder.row_groups(source, "fingerprints"))
    found = pa.concat_tables(group.filter(is_in(group["sha256"], wanted)) for group in groups)
    prints = fingerprint_matrix(found["fingerprint"])
    rows = positions(wanted, found["sha256"]).reshape(-1, 2)

    def work(batch: slice) -> Mask:
        return check(prints[rows[batch, 0]], prints[rows[batch, 1]], pairs[batch])

    with threadpool_limits(1, "blas"):
        return np.concatenate(list(in_parallel(work, list(batches(len(pairs), 32)), "Comparing related images")))


def _array(pairs: Sequence[Pair]) -> Indices:
    return np.array(pairs, np.int64).reshape(-1, 2)
