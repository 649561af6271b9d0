"""People's edits: the top layer of a dataset, applied over what was imported and generated."""

from collections.abc import Iterable
from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from mircaps_core.boxes import Bbox, Keys, anchors_of, bbox_lists, bbox_of, bbox_or, only_nudged
from mircaps_core.columns import (
    Column,
    equals,
    is_in,
    joined,
    numbers,
    owners_of,
    positions,
    table_of,
    take_or_null,
    whole,
    with_column,
)
from mircaps_core.folder.chunks import Chunk, image_rows, in_order_of
from mircaps_core.schemas import BBOX, HUMAN, TABLES


class CaptionEdit(msgspec.Struct):
    """`old` is a text of the layers below that must not show, and `new` a person's text that must."""

    old: str | None
    new: str | None
    aspect: str | None = None


class Edit(msgspec.Struct):
    """All that people have changed about one image or region. None leaves a value as the layers below have it."""

    image_id: str
    sha256: str
    box: int
    dropped: bool = False
    # A person drew or accepted the region, so it needs no label to exist.
    drawn: bool = False
    # The region as it was when it was first edited.
    first_bbox: Bbox | None = None
    first_category: str | None = None
    bbox: Bbox | None = None
    # Where `bbox` was put, if that was far from where the box had been.
    anchor: Bbox | None = None
    category: str | None = None
    tags: list[str] | None = None
    captions: list[CaptionEdit] = []
    # How many runs of `ground` had begun when words were last taken out. What those wrote may repeat the words.
    runs_before: int | None = None

    @property
    def changes_something(self) -> bool:
        return bool(self.dropped or self.drawn or self.bbox or self.category or self.tags is not None or self.captions)


def edits_table(edits: Iterable[Edit]) -> pa.Table:
    rows = [msgspec.to_builtins(edit) | {"digest": xxh3_64_intdigest(msgspec.json.encode(edit))} for edit in edits]
    return pa.Table.from_pylist(rows, TABLES["edits"])


def edits_of(edits: pa.Table, images: pa.Table) -> pa.Table:
    """Those of these images. An edit does not pass to another image that has taken the same name."""
    at = image_rows(edits, images)
    edits = edits.filter(at >= 0)
    return edits.filter(pc.equal(edits["sha256"], images["sha256"].take(at[at >= 0])))


def dropped_images(edits: pa.Table) -> pa.Table:
    return edits.filter(numbers(edits["dropped"]) & (numbers(edits["box"]) == 0))


def first_boxes(edits: pa.Table) -> pa.Table:
    """The edited regions as they were first found, as rows of a `boxes` table."""
    edits = edits.filter(edits["first_bbox"].is_valid())
    sides = dict(zip(BBOX, numbers(pc.list_flatten(edits["first_bbox"])).reshape(-1, 4).T, strict=True))
    own = {"image_id": edits["image_id"], "box": edits["box"], "category": edits["first_category"]}
    return table_of(TABLES["boxes"], **own, **sides, origin=HUMAN)


def with_edited_boxes(chunk: Chunk, edits: pa.Table) -> Chunk:
    """An imported chunk with the source's edits of its images and boxes, and captions set aside that no longer fit."""
    edits, fitting = edits_of(edits, chunk.images), chunk.boxes["box"]
    if len(edits):
        dropped = dropped_images(edits)["image_id"]
        chunk = replace(chunk, edits=edits)
        if len(dropped):
            chunk = chunk.only(chunk.images["image_id"].filter(~is_in(chunk.images["image_id"], dropped)))
        of_images = chunk.edits.filter(numbers(chunk.edits["box"]) == 0)
        tags = take_or_null(of_images["tags"], image_rows(chunk.images, of_images))
        boxes, fitting = _edited_boxes(chunk)
        chunk = replace(chunk, images=_overlaid(chunk.images, tags=tags), boxes=boxes)
    captions = chunk.captions
    shown = (numbers(captions["box"]) == 0) | is_in(captions["box"], fitting)
    if shown.all():
        return chunk
    shown |= equals(captions["origin"], HUMAN) & is_in(captions["box"], chunk.boxes["box"])
    return replace(chunk, captions=captions.filter(shown), aside=captions.filter(~shown))


def with_edited_captions(chunk: Chunk) -> Chunk:
    """A person's caption takes the place of the one that it rewrote, and shows even when that one no longer does."""
    edits, captions = chunk.edits, chunk.captions
    edits = edits.filter((numbers(edits["box"]) == 0) | is_in(edits["box"], chunk.boxes["box"]))
    if not len(changes := pc.list_flatten(edits["captions"])):
        return chunk
    old, new, aspects = (pc.struct_field(changes, name) for name in ("old", "new", "aspect"))
    edits = edits.select(["image_id", "box"]).take(owners_of(edits["captions"]))
    owners, edited = chunk.owners(captions), chunk.owners(edits)
    touched = np.flatnonzero(is_in(owners, edited))
    said = _said(owners[touched], captions["text"].take(touched))
    rewritten = positions(_said(edited, old), said)
    gone = touched[is_in(said, _said(edited, old)) | is_in(said, _said(edited, new))]
    written = table_of(
        TABLES["captions"], image_id=edits["image_id"], box=edits["box"], text=new, aspect=aspects, origin=HUMAN
    )
    # Where each caption stands among the others: in its own place, in that of the one it rewrote, or at the end.
    places = np.concatenate([np.arange(len(captions)), np.append(touched, len(captions))[rewritten]])
    kept = np.concatenate([np.ones(len(captions), bool), numbers(new.is_valid())])
    kept[gone] = False
    both = pa.concat_tables([captions, written])
    order = np.lexsort((places, image_rows(both, chunk.images)))
    return replace(chunk, captions=both.take(order[kept[order]]), hidden=captions.take(gone))


def _edited_boxes(chunk: Chunk) -> tuple[pa.Table, Column]:
    """The boxes, and the ids of those that still show what their imported captions describe."""
    edits, boxes = chunk.edits.filter(numbers(chunk.edits["box"]) != 0), chunk.boxes
    if not len(edits):
        return boxes, boxes["box"]
    drawn = edits.filter(numbers(edits["drawn"]) & ~is_in(edits["box"], boxes["box"]))
    boxes = in_order_of(chunk.images, boxes, first_boxes(drawn))
    own = take_or_null(edits, positions(boxes["box"], edits["box"]))
    anchors, bbox = anchors_of(boxes), bbox_or(own["bbox"], bbox_of(boxes))
    far = numbers(own["bbox"].is_valid()) & ~only_nudged(anchors, bbox)
    anchors[far] = bbox_or(own["anchor"], bbox_or(own["first_bbox"], anchors))[far]
    fits = ~far & numbers(pc.equal(own["category"], boxes["category"]).fill_null(True))
    origin = pc.if_else(pc.or_(own["bbox"].is_valid(), own["category"].is_valid()), HUMAN, boxes["origin"])
    changed = {"anchor": bbox_lists(anchors, (anchors != bbox).any(axis=1)), "origin": origin}
    changed["mask"] = take_or_null(boxes["mask"], np.where(far, -1, np.arange(len(far))))
    for name, column in (changed | dict(zip(BBOX, map(pa.array, bbox.T), strict=True))).items():
        boxes = with_column(boxes, name, column)
    kept = ~numbers(own["dropped"].fill_null(False))
    return _overlaid(boxes, category=own["category"], tags=own["tags"]).filter(kept), boxes["box"].filter(kept & fits)


def _overlaid(table: pa.Table, **columns: Column) -> pa.Table:
    for name, column in columns.items():
        table = with_column(table, name, pc.coalesce(whole(column), whole(table[name])))
    return table


def _said(owners: Keys, texts: Column) -> Column:
    return joined(pa.array(owners), " ", texts)
