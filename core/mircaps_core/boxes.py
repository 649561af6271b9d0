"""Box geometry and identity. `corners` are rows of x1, y1, x2, y2; `bbox` rows are x, y, width, height."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from mircaps_core.columns import Column, Mask, joined, lists, numbers, table_of
from mircaps_core.schemas import BBOX, TABLES

Floats = NDArray[np.float64]
Keys = NDArray[np.uint64]
Bbox = tuple[float, float, float, float]

# Normalised labels are rounded, so a box on the edge often pokes out by a sliver.
_ROUNDING_NOISE = 0.05
_BATCH = 65_536
# A box is still where it was if it overlaps its anchor this much, or if no side has moved by over a pixel.
NUDGE_IOU, NUDGE_PIXELS = 0.6, 1.0


class Fitted(NamedTuple):
    bbox: Floats
    empty: Mask
    outside: Mask
    clipped: Mask


def fit_to_frame(corners: Floats, frames: Floats) -> Fitted:
    """Clip boxes to their frames (rows of width, height) and round them to a hundredth of a pixel."""
    corners = corners.round(2)
    inside = corners.clip(0, np.tile(frames, 2)) + 0.0  # adding 0.0 turns -0.0 into 0.0
    origin = inside[:, :2]
    # The minimum keeps x + width <= frame true in floating point too.
    size = np.minimum((inside[:, 2:] - origin).round(2), frames - origin)
    empty = ~np.all(corners[:, 2:] > corners[:, :2], axis=1)
    outside = ~empty & np.any(size <= 0, axis=1)
    clipped = ~empty & ~outside & np.any(np.abs(inside - corners) > _ROUNDING_NOISE, axis=1)
    return Fitted(np.hstack([origin, size]), empty, outside, clipped)


def turn_upright(corners: Floats, orientation: int, stored_size: tuple[int, int]) -> Floats:
    """Move boxes drawn on the pixels as stored to where they lie once the EXIF orientation is applied."""
    x1, y1, x2, y2 = corners.T
    width, height = stored_size
    if orientation in (2, 3, 7, 8):
        x1, x2 = width - x2, width - x1
    if orientation in (3, 4, 6, 7):
        y1, y2 = height - y2, height - y1
    return np.column_stack([y1, x1, y2, x2] if orientation >= 5 else [x1, y1, x2, y2])


def corners_of(bbox: Floats) -> Floats:
    return np.hstack([bbox[:, :2], bbox[:, :2] + bbox[:, 2:]])


def bbox_of(table: pa.Table) -> Floats:
    """The coordinate columns of a table as one array."""
    return np.column_stack([numbers(table[name]) for name in BBOX])


def bbox_lists(bbox: Floats, present: Mask | None = None) -> pa.Array:
    """A column with a list for each box, null where it is not `present`."""
    if present is None:
        return lists(np.arange(len(bbox) + 1) * 4, pa.array(bbox.ravel(), pa.float64()))
    return bbox_lists(bbox[present]).take(pa.array(np.cumsum(present) - 1, mask=~present))


def bbox_or(column: Column, otherwise: Floats) -> Floats:
    """The boxes in a column of lists, and those of `otherwise` for its nulls."""
    bbox = otherwise.copy()
    bbox[numbers(column.is_valid())] = numbers(pc.list_flatten(column)).reshape(-1, 4)
    return bbox


def anchors_of(boxes: pa.Table) -> Floats:
    """Where each box was first seen. What models and raters made of a box is kept by this, so a nudge loses nothing."""
    return bbox_or(boxes["anchor"], bbox_of(boxes))


def box_iou(one: Floats, other: Floats) -> Floats:
    """Of rows of corners, pair by pair."""
    shared = (np.minimum(one[:, 2:], other[:, 2:]) - np.maximum(one[:, :2], other[:, :2])).clip(0).prod(axis=1)
    areas = (one[:, 2:] - one[:, :2]).prod(axis=1) + (other[:, 2:] - other[:, :2]).prod(axis=1)
    overlap: Floats = shared / np.maximum(areas - shared, 1e-9)
    return overlap


def only_nudged(anchors: Floats, bbox: Floats) -> Mask:
    """Pair by pair: whether a box still shows what was seen at its anchor."""
    one, other = corners_of(anchors), corners_of(bbox)
    close: Mask = (box_iou(one, other) >= NUDGE_IOU) | (np.abs(one - other).max(axis=1) <= NUDGE_PIXELS)
    return close


def frames_of(images: pa.Table) -> Floats:
    """Each image's width and height."""
    return np.column_stack([numbers(images["width"]), numbers(images["height"])]).astype(np.float64)


def visible_sides(bbox: Floats, visible_heights: Floats) -> tuple[Floats, Floats]:
    """Each box's width, and the part of its height that lies above a hidden strip."""
    return bbox[:, 2], (np.minimum(bbox[:, 1] + bbox[:, 3], visible_heights) - bbox[:, 1]).clip(0)


def crop_windows(bbox: Floats, frames: Floats) -> NDArray[np.int32]:
    """The whole pixels that each box covers, as corners: at least one pixel, inside the frame."""
    corners = corners_of(bbox).round()
    start = np.minimum(corners[:, :2], frames - 1)
    return np.hstack([start, corners[:, 2:].clip(start + 1, frames)]).astype(np.int32)


def box_keys(image_ids: Column, categories: Column, bbox: Floats) -> Keys:
    """XXH3-64 of `image_id|category|x|y|width|height`, the coordinates in whole hundredths of a pixel."""
    keys = np.empty(len(bbox), np.uint64)
    for start in range(0, len(bbox), _BATCH):
        some = slice(start, start + _BATCH)
        sides = (part for side in (bbox[some] * 100).round().astype(np.int64).T for part in ("|", pa.array(side)))
        keys[some] = hashes_of(joined(image_ids[some], "|", categories[some], *sides))
    return keys


def hashes_of(column: Column) -> Keys:
    """XXH3-64 of each text."""
    return np.fromiter(map(xxh3_64_intdigest, numbers(column.cast(pa.binary()))), np.uint64, len(column))


def region_ids(boxes: pa.Table) -> Column:
    """`<image_id>#<box key in hex>` for each row of a table with `image_id` and `box`."""
    digits = np.frombuffer(numbers(boxes["box"]).astype(">u8").tobytes().hex().encode(), "S16")
    return joined(boxes["image_id"], "#", pa.array(digits, pa.binary()))


def model_boxes(image_ids: Column, found: pa.Table) -> pa.Table:
    """Rows of a `boxes` table for what a detector `found`, which has a category and a bbox for each image id."""
    keys = box_keys(image_ids, found["category"], bbox_of(found))
    own = {name: found[name] for name in (*BBOX, "category")}
    return table_of(TABLES["boxes"], image_id=image_ids, box=keys, origin="model", **own)
