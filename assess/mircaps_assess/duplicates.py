"""Duplicates, and leaks between splits and sources, from the near-duplicate pairs that the folder already stores."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.assessment import DuplicatePair, Duplicates, Overlap
from mircaps_core.columns import Column, Indices, distinct, first_of_each, numbers, positions
from mircaps_core.folder.packing import leaking_images
from mircaps_core.folder.store import Folder
from mircaps_core.groups import connected

_EXAMPLES = 12


class DuplicateFindings(NamedTuple):
    figures: Duplicates
    # The fields of `DuplicatePair`, leaks first.
    pairs: pa.Table
    # For each image, a number that its whole group of near-duplicates shares, or null.
    groups: pa.Array


def duplicates_of(folder: Folder, images: pa.Table) -> DuplicateFindings:
    """`images` has every image's `image_id`, `source`, `split` and `sha256`."""
    hashes = images["sha256"]
    # Pairs are stored by hash, so the first image with some bytes stands for all that have them.
    original = positions(hashes, hashes)
    stored = pa.concat_tables(folder.table(source, "twins") for source in folder.manifest.sources)
    links = np.sort(np.column_stack([positions(stored[side], hashes) for side in ("sha256", "twin")]), axis=1)
    links = links[(links[:, 0] >= 0) & (links[:, 0] != links[:, 1])]
    links = links[first_of_each(links[:, 0] << 32 | links[:, 1])]
    copies = np.flatnonzero(original != np.arange(len(images)))
    pairs = np.concatenate([np.column_stack([original[copies], copies]), links])

    leader = connected(len(images), pairs)
    sizes = np.bincount(leader, minlength=1)
    has_duplicate = sizes[leader] > 1
    table = _pair_table(images, pairs, identical=len(copies))
    figures = Duplicates(
        pictures_with_twin=int(has_duplicate.sum()),
        groups=int((sizes > 1).sum()),
        largest_group=int(sizes.max()) if has_duplicate.any() else 0,
        identical_copies=len(copies),
        leaks={source: len(leaking) for source, leaking in sorted(leaking_images(folder).items())},
        between_splits=list(_overlaps(images["split"], original, links)),
        between_sources=list(_overlaps(images["source"], original, links)),
        examples=_examples(table, images, leader),
    )
    return DuplicateFindings(figures, table, pa.array(np.cumsum(sizes > 1)[leader], mask=~has_duplicate))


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
