"""Region captions keyed by a box's position in its label file."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mircaps_core.columns import Indices, Mask
from mircaps_core.errors import MircapsError
from mircaps_fetch.captions.categories import StatedCategories
from mircaps_fetch.captions.misses import Miss
from mircaps_fetch.intake.label_rows import LabelRows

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
    return results[
        best
    ], f"{file}: the data shows that its boxes are counted as by {best.option}." if surprising else None


def _read_as(reading: _Reading, rows: LabelRows, images: Indices, index: Indices, stated: StatedCategories) -> Indices:
    position = index - reading.start
    if reading.per_category:
        found = rows.nth_of_category(images, stated.category_codes(), position)
    else:
        first = rows.offsets[images]
        found = np.where((position >= 0) & (first + position < rows.offsets[images + 1]), first + position, -1)
    found = np.where(found < 0, np.where(index < 0, Miss.NO_KEY, Miss.NO_SUCH_BOX), found)
    return stated.cross_check(found)
