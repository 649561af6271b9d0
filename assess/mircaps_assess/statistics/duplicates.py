"""Near-duplicates within the dataset, from the stored pairs: groups, leaks, and overlaps of splits and sources."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.assessment import MOST_LISTED, DuplicatePair, Duplicates, Overlap
from mircaps_core.columns import (
    Column,
    Indices,
    Mask,
    connected,
    distinct,
    first_of_each,
    is_in,
    numbers,
    positions,
    take_or_null,
    texts,
)
from mircaps_core.folder.duplicates import duplicate_pairs, leaking_images
from mircaps_core.folder.store import Folder

_EXAMPLES = 12


class DuplicateFindings(NamedTuple):
    figures: Duplicates
    # The fields of `DuplicatePair`, leaks first.
    pairs: pa.Table
    # For each image, a number that its whole group of near-duplicates shares, or null.
    groups: pa.Array
    # For each image, whether it is held out and has a near-duplicate in a training split.
    leaks: Mask


def duplicates_of(folder: Folder, images: pa.Table, everyone: pa.Table) -> DuplicateFindings:
    """Among `images`. A leak's near-duplicate is sought among `everyone`: the whole folder.

    Both have `image_id`, `source`, `split` and `sha256`.
    """
    hashes = images["sha256"]
    original, links = _links(folder, hashes)
    copies = np.flatnonzero(original != np.arange(len(images)))
    pairs = np.concatenate([np.column_stack([original[copies], copies]), links])

    leader = connected(len(images), pairs)
    sizes = np.bincount(leader, minlength=1)
    has_duplicate = sizes[leader] > 1
    table = _pair_table(images, pairs, identical=len(copies))
    leaking = leaking_images(folder)
    leaks = is_in(hashes, texts([each for own in leaking.values() for each in own.to_pylist()]))
    leaks &= numbers(pc.not_equal(images["split"], "train"))
    figures = Duplicates(
        pictures_with_twin=int(has_duplicate.sum()),
        groups=int((sizes > 1).sum()),
        largest_group=int(sizes.max()) if has_duplicate.any() else 0,
        identical_copies=len(copies),
        leaks=dict.fromkeys(sorted(pc.unique(images["source"]).to_pylist()), 0)
        | Counter(images["source"].filter(leaks).to_pylist()),
        between_splits=list(_overlaps(images["split"], original, links)),
        between_sources=list(_overlaps(images["source"], original, links)),
        examples=_examples(table, images, leader),
        leaking=_with_trained_duplicate(folder, everyone, images["image_id"].filter(leaks)[:MOST_LISTED]),
    )
    return DuplicateFindings(figures, table, pa.array(np.cumsum(sizes > 1)[leader], mask=~has_duplicate), leaks)


def _links(folder: Folder, hashes: Column) -> tuple[Indices, Indices]:
    """Pairs are stored by hash, so each image's first copy stands for it. Returns those, and the pairs among them."""
    stored = duplicate_pairs(folder)
    links = np.sort(np.column_stack([positions(stored[side], hashes) for side in ("sha256", "twin")]), axis=1)
    links = links[(links[:, 0] >= 0) & (links[:, 0] != links[:, 1])]
    return positions(hashes, hashes), links[first_of_each(links[:, 0] << 32 | links[:, 1])]


def _with_trained_duplicate(folder: Folder, images: pa.Table, leaks: Column) -> dict[str, str | None]:
    if not len(leaks):
        return {}
    original, links = _links(folder, images["sha256"])
    trained = np.flatnonzero(numbers(pc.equal(images["split"], "train")))
    same = np.full(len(images), -1)
    same[original[trained]] = trained
    near = same.copy()
    for one, other in (links.T, links.T[::-1]):
        found = (near[one] < 0) & (same[other] >= 0)
        near[one[found]] = same[other[found]]
    ids = images["image_id"]
    return dict(
        zip(leaks.to_pylist(), take_or_null(ids, near[original[positions(leaks, ids)]]).to_pylist(), strict=True)
    )


def _overlaps(labels: Column, original: Indices, links: Indices) -> Iterator[Overlap]:
    names, codes = distinct(labels)
    for code, within in sorted(enumerate(names), key=lambda item: item[1]):
        inside = codes == code
        copies = np.bincount(original[inside], minlength=len(original))
        near = np.zeros(len(original), bool)
        for one, other in (links.T, links.T[::-1]):
            near[one[copies[other] > 0]] = True
        # An image is not its own near-duplicate.
        counts = np.bincount(codes[near[original] | (copies[original] > inside)])
        yield from (Overlap(names[of], within, int(counts[of])) for of in np.flatnonzero(counts).tolist())


def _pair_table(images: pa.Table, pairs: Indices, identical: int) -> pa.Table:
    trained = numbers(pc.equal(images["split"], "train"))
    # The held-out image of a pair comes first.
    pairs = np.where((trained[pairs[:, 0]] & ~trained[pairs[:, 1]])[:, None], pairs[:, ::-1], pairs)
    order = np.lexsort((pairs[:, 1], pairs[:, 0], trained[pairs[:, 0]] == trained[pairs[:, 1]]))
    sides = [images[name].take(side) for side in pairs[order].T for name in ("image_id", "split")]
    return pa.table([*sides, pa.array(order < identical)], list(DuplicatePair.__struct_fields__))


def _examples(table: pa.Table, images: pa.Table, leader: Indices) -> list[DuplicatePair]:
    """One from each of the first few groups."""
    firsts = np.flatnonzero(first_of_each(leader[positions(table["image_id"], images["image_id"])]))
    return [DuplicatePair(**row) for row in table.take(firsts[:_EXAMPLES]).to_pylist()]
