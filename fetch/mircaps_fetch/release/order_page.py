"""A page of captioned crops, by which a person can judge whether upstream order is the authors'."""

import base64
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from mircaps_core.images.reading import BadImage, decode, encode_crop
from mircaps_fetch.release.order import OrderEvidence
from mircaps_fetch.tree import Member, Unreadable

_STYLE = (
    "body{font:16px/1.4 system-ui;max-width:60em;margin:2em auto;padding:0 1em}td,th{padding:.3em .8em;text-align:left}"
    "img{height:180px;width:240px;object-fit:contain;background:#eee}"
)


class Sample(NamedTuple):
    image: Member
    # Left, top, right, bottom.
    window: Sequence[int]
    number: int
    category: str
    captions: Sequence[str]


def order_page(source: str, evidence: OrderEvidence, samples: Sequence[Sample]) -> str:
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


def _row(sample: Sample) -> str:
    left, top, right, bottom = sample.window
    try:
        crop = encode_crop(decode(sample.image.read())[top:bottom, left:right])
    except (BadImage, Unreadable):
        return ""
    title = escape(f"{sample.image.name}, index {sample.number}: {sample.category}")
    captions = "".join(f"<li>{escape(caption)}" for caption in sample.captions)
    source = f"data:image/jpeg;base64,{base64.b64encode(crop).decode()}"
    return f'<tr><td><img alt="{title}" src="{source}"><td><b>{title}</b><ul>{captions}</ul>'
