"""How well a region file's indexes fit the source's own order of boxes, and a page of crops to judge it by.

This is evidence, never proof.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

import numpy as np

from mircaps_core.columns import Indices, Mask
from mircaps_core.images.reading import BadImage, decode, encode_crop
from mircaps_core.printable import counted
from mircaps_fetch.captions.boxes import Counting, rows_by_index
from mircaps_fetch.captions.names import Miss
from mircaps_fetch.captions.targets import LabelRows
from mircaps_fetch.release.boxes import References, RowList, misfits, of_kept_classes
from mircaps_fetch.tree import Member, Unreadable

# A reading with at most this many times the best one's misfits is not ruled out.
_NEAR_TIE = 1.1

_STYLE = (
    "body{font:16px/1.4 system-ui;max-width:60em;margin:2em auto;padding:0 1em}td,th{padding:.3em .8em;text-align:left}"
    "img{height:180px;width:240px;object-fit:contain;background:#eee}"
)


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
            f"to {counted(self.most_rows, 'box')}. Counting {best.words}, {best.in_range:,} of "
            f"{counted(self.total, 'index')} found a box, "
            f"and {'' if self.has_categories else 'as for categories, '}{agreeing}. This cannot tell two boxes "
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


class CaptionedCrop(NamedTuple):
    image: Member
    # Left, top, right, bottom.
    window: Sequence[int]
    number: int
    category: str
    captions: Sequence[str]


def order_page(source: str, evidence: OrderEvidence, samples: Sequence[CaptionedCrop]) -> str:
    readings = "".join(
        f"<tr><td>{escape(reading.words)}<td>{reading.in_range:,}"
        f"<td>{f'{reading.agreeing:,}' if evidence.has_categories else 'not stated'}"
        for reading in evidence.readings
    )
    return (
        f'<!doctype html><meta charset="utf-8"><title>{source}: box order</title><style>{_STYLE}</style>'
        f"<h1>{source}: do these captions describe these crops?</h1>"
        "<p>Each crop is one of several boxes in its image, paired with captions by upstream order. If colours, "
        f"clothes and poses match throughout, run <code>mircaps fetch {source} --box-order upstream</code>."
        f"<table>{''.join(map(_row, samples))}</table>"
        f"<h2>Ways to count</h2><p>{escape(str(evidence))}"
        f"<table><tr><th>Counting<th>Indexes that find a box<th>With the stated category{readings}</table>\n"
    )


def _row(sample: CaptionedCrop) -> str:
    left, top, right, bottom = sample.window
    try:
        crop = encode_crop(decode(sample.image.read())[top:bottom, left:right])
    except (BadImage, Unreadable):
        return ""
    title = escape(f"{sample.image.name}, index {sample.number}: {sample.category}")
    captions = "".join(f"<li>{escape(caption)}" for caption in sample.captions)
    source = f"data:image/jpeg;base64,{base64.b64encode(crop).decode()}"
    return f'<tr><td><img alt="{title}" src="{source}"><td><b>{title}</b><ul>{captions}</ul>'
