"""A region's identity: which incoming box is a region that the source has, or had, however its label was saved."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.boxes import (
    NUDGE_IOU,
    NUDGE_PIXELS,
    Floats,
    Keys,
    anchors_of,
    bbox_lists,
    bbox_of,
    bbox_or,
    box_iou,
    box_keys,
    corners_of,
    hashes_of,
    only_nudged,
)
from mircaps_core.columns import Indices, Mask, concatenated_ranges, is_in, numbers, positions, table_of, with_column
from mircaps_core.folder.chunks import image_rows
from mircaps_core.folder.edits import edits_of
from mircaps_core.folder.store import Folder
from mircaps_core.schemas import BBOX, TABLES

# Wider than any image, so that one sort puts boxes in order of image, then of their left side.
_STRIDE = 1e6
_PAIRS_AT_ONCE = 1_000_000


class Identified(NamedTuple):
    boxes: pa.Table
    # Pairs of ids: imported captions of the first go to the second. See `_caption_moves`.
    caption_moves: Keys


def departed_rows(images: pa.Table, boxes: pa.Table | None = None) -> pa.Table:
    """These boxes of these images, or else the images themselves, as rows of a `departed` table."""
    if boxes is None:
        return table_of(TABLES["departed"], image_id=images["image_id"], content=hashes_of(images["sha256"]), box=0)
    present, owners = np.unique(image_rows(boxes, images), return_inverse=True)
    own = {name: boxes[name] for name in ("image_id", "box", "category", "source_class")}
    sides = dict(zip(BBOX, anchors_of(boxes).T, strict=True))
    return table_of(TABLES["departed"], content=hashes_of(images["sha256"].take(present))[owners], **own, **sides)


def remember_source(folder: Folder, source: str) -> None:
    """Before a source is taken out: keep its ids and anchors, so that its captions and edits find them again."""
    images = folder.table(source, "images", ["image_id", "sha256"]).combine_chunks()
    columns = ["image_id", "box", *BBOX, "category", "source_class", "anchor"]
    boxes = (departed_rows(images, rows) for rows in folder.row_groups(source, "boxes", columns))
    rows = pa.concat_tables([folder.table(source, "departed"), departed_rows(images), *boxes])
    folder.set_table(source, "departed", rows.sort_by("image_id"))


def identify_boxes(images: pa.Table, arriving: pa.Table, known: pa.Table, edits: pa.Table) -> Identified:
    """Give each arriving box the id and anchor of the region that it is, if any.

    `known` holds the regions that the source has or had, as `departed_rows`. A box is one of them if it has the same
    class and was only nudged. Where several could be, the closest pair goes first.
    """
    known = _of_same_images(known, images)
    edited = _edited_states(edits_of(edits, images))
    candidates = pa.concat_tables([known, edited])
    if not len(candidates) or not len(arriving):
        return Identified(arriving, np.zeros((0, 2), np.uint64))
    at = positions(arriving["box"], known["box"])
    at[is_in(arriving["box"], edited["box"])] = -1
    waiting = np.flatnonzero(at < 0)
    free = np.flatnonzero(~is_in(candidates["box"], known["box"].take(at[at >= 0])))
    one, other = _closest_pairs(images, arriving.take(waiting), candidates.take(free))
    at[waiting[one]] = free[other]
    # A drawn region's id comes from its coordinates too, so a box that is new must not take one that was matched.
    ids = np.where(at >= 0, np.append(numbers(candidates["box"]), np.uint64(0))[at], numbers(arriving["box"]))
    ids[(at < 0) & is_in(ids, ids[at >= 0])] += np.uint64(1)
    boxes = _anchored(with_column(arriving, "box", pa.array(ids)), candidates, at)
    return Identified(boxes, _caption_moves(known, candidates.take(at[at >= len(known)])))


def keep_anchors(folder: Folder, source: str, images: pa.Table, boxes: pa.Table) -> pa.Table:
    """For boxes that come with their ids, as a published version's do: anchor those that were here before."""
    existing = folder.table(source, "boxes", ["image_id", "box", *BBOX, "category", "source_class", "anchor"])
    existing = departed_rows(folder.table(source, "images", ["image_id", "sha256"]), existing)
    known = _of_same_images(pa.concat_tables([existing, folder.table(source, "departed")]), images)
    at = positions(boxes["box"], known["box"])
    at[np.flatnonzero(at >= 0)[~only_nudged(bbox_of(known)[at[at >= 0]], bbox_of(boxes)[at >= 0])]] = -1
    return _anchored(boxes, known, at)


def still_away(known: pa.Table, images: pa.Table, boxes: pa.Table) -> pa.Table:
    """The rows of a `departed` table that are none of these images and boxes."""
    keys = numbers(known["box"])
    return known.filter(~(_is_same_image(known, images) & ((keys == 0) | is_in(keys, boxes["box"]))))


def _is_same_image(known: pa.Table, images: pa.Table) -> Mask:
    contents = np.append(hashes_of(images["sha256"]), np.uint64(0))
    same: Mask = contents[image_rows(known, images)] == numbers(known["content"])
    return same


def _of_same_images(known: pa.Table, images: pa.Table) -> pa.Table:
    return known.filter(_is_same_image(known, images) & (numbers(known["box"]) != 0))


def _edited_states(edits: pa.Table) -> pa.Table:
    """The regions that a person drew, moved or gave another class: as they are now, and as they were at first.

    Labels may follow such an edit, and go back later.
    """
    changed = numbers(edits["drawn"]) | numbers(edits["bbox"].is_valid()) | numbers(edits["category"].is_valid())
    edits = edits.filter(changed)
    first = bbox_or(edits["first_bbox"], np.zeros((len(edits), 4)))
    now = bbox_or(edits["anchor"], first), pc.coalesce(edits["category"], edits["first_category"])
    own = {"image_id": edits["image_id"], "box": edits["box"]}
    return pa.concat_tables(
        table_of(TABLES["departed"], category=category, **own, **dict(zip(BBOX, bbox.T, strict=True)))
        for bbox, category in (now, (first, edits["first_category"]))
    )


def _caption_moves(known: pa.Table, now: pa.Table) -> Keys:
    """For regions whose label has followed an edit, or gone back, and is `now` in another place or class.

    Their captions describe what the label was. They wait under an id that is made from that, and that no box has.
    """

    def waiting_ids(states: pa.Table) -> Keys:
        return ~box_keys(states["image_id"], states["category"], bbox_of(states))

    at = positions(now["box"], known["box"])
    before, now = known.take(at[at >= 0]), now.filter(at >= 0)
    ids, left, reached = numbers(now["box"]), waiting_ids(before), waiting_ids(now)
    return np.concatenate([np.column_stack(pair)[left != reached] for pair in ((ids, left), (reached, ids))])


def _anchored(boxes: pa.Table, known: pa.Table, at: Indices) -> pa.Table:
    anchors = bbox_of(boxes)
    anchors[at >= 0] = bbox_of(known)[at[at >= 0]]
    return with_column(boxes, "anchor", bbox_lists(anchors, (anchors != bbox_of(boxes)).any(axis=1)))


def _closest_pairs(images: pa.Table, boxes: pa.Table, regions: pa.Table) -> tuple[Indices, Indices]:
    """Rows of `boxes` and of `regions`, with no box and no region's id in two pairs. In a tie the earlier row wins."""
    found = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
    bbox, anchors = bbox_of(boxes), bbox_of(regions)
    for one, other in _nearby(image_rows(boxes, images), bbox, image_rows(regions, images), anchors):
        close = only_nudged(anchors[other], bbox[one])
        one, other = one[close], other[close]
        # A class that `--map` has renamed is still the same class.
        same = (pc.equal(boxes[name].take(one), regions[name].take(other)) for name in ("category", "source_class"))
        alike = numbers(pc.or_kleene(*same).fill_null(False))
        one, other = one[alike], other[alike]
        found.append((one, other, box_iou(corners_of(bbox[one]), corners_of(anchors[other]))))
    one, other, overlap = map(np.concatenate, zip(*found, strict=True))
    order, ids = np.lexsort((other, -overlap)), numbers(regions["box"])
    pairs, taken = dict[int, int](), set[int]()
    for box, region, region_id in zip(
        one[order].tolist(), other[order].tolist(), ids[other[order]].tolist(), strict=True
    ):
        if box not in pairs and region_id not in taken:
            pairs[box] = region
            taken.add(region_id)
    return np.array(list(pairs), np.int64), np.array(list(pairs.values()), np.int64)


def _nearby(owners: Indices, bbox: Floats, other_owners: Indices, others: Floats) -> Iterator[tuple[Indices, Indices]]:
    """Batches of the pairs in one image whose left sides are close enough for one to be the other, nudged."""
    lefts = other_owners * _STRIDE + others[:, 0]
    order, own = np.argsort(lefts), owners * _STRIDE + bbox[:, 0]
    reach = np.maximum(bbox[:, 2] * (1 / NUDGE_IOU - 1), NUDGE_PIXELS) + 0.01
    first, end = np.searchsorted(lefts[order], own - reach), np.searchsorted(lefts[order], own + reach)
    batches = np.flatnonzero(np.diff((end - first).cumsum() // _PAIRS_AT_ONCE)) + 1
    for rows in np.split(np.arange(len(bbox)), batches):
        counts = (end - first)[rows]
        yield np.repeat(rows, counts), order[concatenated_ranges(first[rows], counts)]
