"""How well a region file's indexes fit the source's own order of boxes. This is evidence, never proof."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mircaps_core.columns import Indices, Mask
from mircaps_fetch.captions.boxes import Counting, rows_by_index
from mircaps_fetch.captions.names import Miss
from mircaps_fetch.captions.targets import LabelRows
from mircaps_fetch.release.boxes import References, RowList, misfits, of_kept_classes

# A reading with at most this many times the best one's misfits is not ruled out.
_NEAR_TIE = 1.1


class Reading(NamedTuple):
    """One way to count. `in_range` and `agreeing` are numbers of boxes that the file refers to."""

    words: str
    in_range: int
    agreeing: int


@dataclass(frozen=True)
class OrderEvidence:
    total: int
    lowest: int
    highest: int
    most_rows: int
    has_categories: bool
    # Best first.
    readings: list[Reading]
    # For each reference, its row in upstream order, or ORDER_UNKNOWN where even that order does not say.
    found: Indices
    # References that the best readings put on different boxes.
    disputed: int

    def __str__(self) -> str:
        best = self.readings[0]
        agreeing = f"{best.agreeing:,} also have the stated category" if self.has_categories else "none is stated"
        return (
            f"Evidence for upstream order: the indexes run from {self.lowest} to {self.highest}, and an image has up "
            f"to {self.most_rows:,} boxes. Counting {best.words}, {best.in_range:,} of {self.total:,} indexes find a "
            f"box, and {'' if self.has_categories else 'as for categories, '}{agreeing}. This cannot tell two boxes "
            "of one category apart."
        )


def weigh_order(rows: LabelRows, crowds: Mask, boxes: References, counting: Counting) -> OrderEvidence:
    """`crowds` are the rows that mark a crowd. The authors may have left out those, or all that we drop."""
    kept = of_kept_classes(rows)
    lists = {"all rows": kept, "without crowd marks": kept & ~crowds, "usable boxes only": rows.keys != 0}
    by_category = (True,) if counting.per_category else (False, True) if boxes.category is not None else (False,)
    results: dict[str, Indices] = {}
    tried: list[Mask] = []
    for name, which in lists.items():
        if any(np.array_equal(which, other) for other in tried):
            continue
        tried.append(which)
        listed = RowList.of(rows, which)
        stated = boxes.stated(listed.rows)
        for per_category in by_category:
            for start in (0, 1) if counting.start is None else (counting.start,):
                how = Counting(start, per_category)
                found, _ = rows_by_index(
                    listed.rows, boxes.images, boxes.index, stated, how, plain_form=False, file="the region file"
                )
                results[f"from {start}{' within each category' * per_category}, {name}"] = listed.in_whole(found)

    wrong = {words: int(np.count_nonzero(misfits(found))) for words, found in results.items()}
    ranked = sorted(results, key=wrong.__getitem__)
    found = np.where(boxes.contradicted(results[ranked[0]]), Miss.ORDER_UNKNOWN, results[ranked[0]])
    disputed = np.zeros(len(boxes), bool)
    for words in ranked[1:]:
        if wrong[words] <= wrong[ranked[0]] * _NEAR_TIE:
            disputed |= (found >= 0) & (results[words] >= 0) & (results[words] != found)
    indexes = boxes.index[boxes.index >= 0]
    return OrderEvidence(
        total=len(indexes),
        lowest=int(indexes.min()),
        highest=int(indexes.max()),
        most_rows=int(np.bincount(rows.image[kept], minlength=1).max()),
        has_categories=boxes.category is not None,
        readings=[_reading(words, results[words]) for words in ranked],
        found=np.where(disputed | (found < 0), Miss.ORDER_UNKNOWN, found),
        disputed=int(np.count_nonzero(disputed)),
    )


def _reading(words: str, found: Indices) -> Reading:
    agreeing = int(np.count_nonzero(found >= 0))
    return Reading(words, agreeing + int(np.count_nonzero(found == Miss.OTHER_CATEGORY)), agreeing)
