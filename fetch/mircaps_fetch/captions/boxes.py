"""Which box a region caption means: by its position or id in the label file, or by its coordinates."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import Floats, corners_of
from mircaps_core.columns import Column, Indices, Mask, concatenated_ranges, joined, positions
from mircaps_core.errors import MircapsError
from mircaps_fetch.captions.names import Miss
from mircaps_fetch.captions.targets import LabelRows, StatedCategories, Targets
from mircaps_fetch.tables.headers import as_corners

# A file that counts from 0 and has no 0 is unlikely once it covers this many images.
_IMAGES_THAT_SHOULD_SHOW_A_ZERO = 3
# One reading wins when the rows that only it explains outnumber the rival's by this much.
_DECISIVE = 10


@dataclass(frozen=True)
class Counting:
    """What the user said about the index; None leaves it to the data."""

    start: int | None = None
    per_category: bool = False


class _Reading(NamedTuple):
    start: int
    per_category: bool

    @property
    def option(self) -> str:
        return f"--index-from {self.start}" + " --index-per-category" * self.per_category


def rows_by_index(
    rows: LabelRows,
    images: Indices,
    index: Indices,
    stated: StatedCategories,
    counting: Counting,
    *,
    plain_form: bool,
    file: str,
) -> tuple[Indices, str | None]:
    """The label row that each record means, or a Miss; and a note if the data settled how the index counts.

    `index` is negative where a record has none. `plain_form`: the column is `box_index`, which counts from 0
    unless the data speaks against it.
    """
    if counting.per_category and not stated.given:
        raise MircapsError(f"--index-per-category needs a category column, and {file} has none.")
    starts = (0, 1) if counting.start is None else (counting.start,)
    undecided = stated.given and not plain_form and counting.start is None
    scopes = (True,) if counting.per_category else (False, True) if undecided else (False,)
    results = {
        reading: _read_as(reading, rows, images, index, stated)
        for reading in (_Reading(start, scope) for scope in scopes for start in starts)
    }
    best = max(results, key=lambda reading: np.count_nonzero(results[reading] >= 0))
    few = len(np.unique(images[index >= 0])) < _IMAGES_THAT_SHOULD_SHOW_A_ZERO
    for rival, theirs in results.items():
        ours = results[best]
        differing: Mask = (theirs >= 0) & (theirs != ours)
        only_ours, only_theirs = np.count_nonzero((ours >= 0) & (theirs < 0)), np.count_nonzero(differing & (ours < 0))
        by_definition = plain_form and best.start == 0 and (few or (index == 0).any())
        # Counting within categories is rare, so it needs a row that nothing else explains.
        far_fetched = rival.per_category and not best.per_category and not only_theirs
        if differing.any() and only_ours <= only_theirs * _DECISIVE and not (by_definition or far_fetched):
            raise MircapsError(
                f"{file}: its box numbers can be read in two ways, and the data does not settle which: "
                f"{np.count_nonzero(ours >= 0):,} of {len(index):,} rows fit with `{best.option}`, and "
                f"{np.count_nonzero(theirs >= 0):,} with `{rival.option}`. Nothing was added. Give the right one."
            )
    surprising = len(results) > 1 and best != _Reading(0, False)
    note = f"{file}: the data shows that its boxes are counted as by {best.option}."
    return results[best], note if surprising else None


def _read_as(reading: _Reading, rows: LabelRows, images: Indices, index: Indices, stated: StatedCategories) -> Indices:
    position = index - reading.start
    if reading.per_category:
        found = rows.nth_of_category(images, stated.category_codes(), position)
    else:
        first = rows.offsets[images]
        found = np.where((position >= 0) & (first + position < rows.offsets[images + 1]), first + position, -1)
    found = np.where(found < 0, np.where(index < 0, Miss.NO_KEY, Miss.NO_SUCH_BOX), found)
    return stated.cross_check(found)


# Coordinates are often cut to whole pixels, or counted from 1.
_TOLERANCE = 2.0
# A second box must be this much further away for the first to be certain.
_MARGIN = 0.75
_PAIRS_AT_ONCE = 1_000_000


def rows_by_number(rows: LabelRows, images: Indices, given: Column) -> Indices:
    """The row of each record's image that has this id in the label file, as RefCOCO's `ann_id` does, or a Miss."""
    assert rows.numbers is not None
    known = joined(pa.array(rows.image), " ", rows.numbers)
    found = positions(joined(pa.array(images), " ", pc.replace_substring_regex(given, r"\.0+$", "")), known)
    codes = positions(known, known)
    shared = np.append(np.bincount(codes[codes >= 0], minlength=len(codes)) > 1, False)
    return np.where(found < 0, Miss.NO_SUCH_BOX, np.where(shared[found], Miss.SEVERAL_BOXES, found))


def rows_by_coordinates(
    targets: Targets, images: Indices, values: Floats, formats: tuple[str, ...], stated: StatedCategories, file: str
) -> Indices:
    """The label row that each record means, or a Miss. The format, and pixels or fractions, come from the data."""
    usable = np.isfinite(values).all(axis=1)
    fractions = usable.any() and np.median(values[usable].max(axis=1)) <= 1
    frames = np.tile(targets.frames[images], 2)
    # Fractions with three decimals are off by more than two pixels in a large image.
    tolerance = np.maximum(_TOLERANCE, frames.max(axis=1) * 0.001 * fractions)
    pixels = values * frames if fractions else values
    results = {name: _nearest(targets, images, as_corners(pixels, name), tolerance, stated) for name in formats}
    best = max(results, key=lambda name: np.count_nonzero(results[name] >= 0))
    found = results[best]
    for rival, theirs in results.items():
        if np.count_nonzero(theirs >= 0) == np.count_nonzero(found >= 0) and ((theirs >= 0) & (theirs != found)).any():
            raise MircapsError(
                f"{file}: its coordinates fit as many boxes when read as {best} as when read as {rival}, but not the "
                "same ones. Nothing was added. Say which with --bbox-format."
            )
    return np.where(usable, found, Miss.NO_KEY)


def _nearest(
    targets: Targets, images: Indices, corners: Floats, tolerance: Floats, stated: StatedCategories
) -> Indices:
    rows = targets.rows
    found = np.full(len(images), Miss.NO_SUCH_BOX, np.int64)
    # A record may give the box as its label file does, or as it was turned upright and clipped.
    forms = [rows.given, corners_of(rows.bbox)]
    for records, candidates in _candidates(targets, images, corners, tolerance, forms):
        distance = np.fmin(*(np.abs(form[candidates] - corners[records]).max(axis=1) for form in forms))
        near = distance <= tolerance[records]
        found[records[near]] = Miss.OTHER_CATEGORY
        near &= stated.agree(records, candidates)
        records, candidates, distance = records[near], candidates[near], distance[near]
        order = np.lexsort((distance, records))
        records, candidates, distance = records[order], candidates[order], distance[order]
        _, first, group = np.unique(records, return_index=True, return_inverse=True)
        found[records[first]] = candidates[first]
        closest = distance[first][group]
        # An exact match stands even beside a near one; a repeated row is the same box.
        margin = np.where(closest < 0.02, 0.02, _MARGIN)
        other_box = (rows.keys[candidates] != rows.keys[candidates[first]][group]) & (distance <= closest + margin)
        found[records[other_box]] = Miss.SEVERAL_BOXES
    return found


def _candidates(
    targets: Targets, images: Indices, corners: Floats, tolerance: Floats, forms: list[Floats]
) -> Iterator[tuple[Indices, Indices]]:
    """Pairs of a record and a row of its image whose left edges are near, found by sorting: crowds are large."""
    span = 1e6

    def position(image: Indices, left: Floats) -> Floats:
        return np.asarray(image * span + np.nan_to_num(left, nan=-span / 3).clip(-span / 3, span / 3))

    moved = np.flatnonzero(np.abs(forms[0][:, 0] - forms[1][:, 0]) > 0.01)
    listed = np.concatenate([np.arange(len(forms[0])), moved])
    edges = position(targets.rows.image[listed], np.concatenate([forms[0][:, 0], forms[1][moved, 0]]))
    order = np.argsort(edges)
    listed, edges, wanted = listed[order], edges[order], position(images, corners[:, 0])
    first = np.searchsorted(edges, wanted - tolerance)
    counts = np.searchsorted(edges, wanted + tolerance, "right") - first
    batches = np.flatnonzero(np.diff(np.cumsum(counts) // _PAIRS_AT_ONCE)) + 1
    for batch in np.split(np.arange(len(images)), batches):
        yield np.repeat(batch, counts[batch]), listed[concatenated_ranges(first[batch], counts[batch])]
