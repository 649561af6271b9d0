"""Masks as compressed COCO RLE, byte for byte as pycocotools writes it, and geometry that needs no bitmap.

Pixels are numbered column by column, as COCO does. A mask's `edges` are the numbers at which it turns on and off.
Windows and differences of masks need them, and hotcoco does not read them out, so `edges_of` does.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
from hotcoco import mask as coco_masks
from numpy.typing import NDArray

from mircaps_core.columns import Indices, Mask
from mircaps_core.errors import MircapsError
from mircaps_core.images.reading import LONGEST_SIDE, MOST_PIXELS

# Drawing an outline takes memory in proportion to its length. This is some 400 times around a 12-megapixel photo.
LONGEST_OUTLINE = 5_000_000

# A run is written in characters of five bits each, lowest first. Seven hold any image's pixel count, with its sign.
_MOST_CHARACTERS = 7
_MORE, _SIGN, _ZERO = 0x20, 0x10, 48


class Rle(TypedDict):
    """`size` is height, width."""

    size: list[int]
    counts: str


def encode(mask: Mask) -> Rle:
    """The RLE of a two-dimensional array, in which every true or non-zero pixel is part of the mask.

    >>> encode(np.array([[False, True], [False, True]]))
    {'size': [2, 2], 'counts': '22'}
    """
    return encode_window(mask, 0, 0, mask.shape)


def decode(rle: Rle) -> Mask:
    """The mask as a boolean array of its height and width."""
    height, width = rle["size"]
    return np.ascontiguousarray(decode_window(rle, (0, 0, width, height)))


def encode_window(window: Mask, left: int, top: int, size: Sequence[int]) -> Rle:
    """The RLE of a mask of this `size` that is empty outside `window`, whose first pixel is at `left`, `top`."""
    rows, columns = window.shape
    padded = np.zeros((columns, rows + 1), bool)
    padded[:, :rows] = window.T
    column, row = np.divmod(np.flatnonzero(np.diff(padded.ravel(), prepend=False)), rows + 1)
    return from_edges((column + left) * size[0] + row + top, size)


def decode_window(rle: Rle, window: Sequence[int]) -> Mask:
    """The part of the mask within these corners (left, top, right, bottom), without decoding the other columns."""
    left, top, right, bottom = window
    height = rle["size"][0]
    within = edges_of(rle).clip(left * height, right * height)
    runs = np.diff(within, prepend=left * height, append=right * height)
    columns = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(right - left, height)
    return columns.T[top:bottom]


def edges_of(rle: Rle) -> Indices:
    """Where each run of mask pixels starts and ends (exclusive), in turn."""
    height, width = rle["size"]
    codes = np.frombuffer(rle["counts"].encode(), np.uint8).astype(np.int64) - _ZERO
    last = np.flatnonzero(codes & _MORE == 0)
    lengths = np.diff(last, prepend=-1)
    if not len(last) or last[-1] != len(codes) - 1 or (codes >> 6).any() or lengths.max() > _MOST_CHARACTERS:
        raise MircapsError("A mask's counts are not compressed COCO RLE. Encode it with mircaps.masks.encode.")
    first = last - lengths + 1
    runs = np.add.reduceat((codes & 0x1F) << 5 * (np.arange(len(codes)) - np.repeat(first, lengths)), first)
    runs -= (codes[last] & _SIGN > 0).astype(np.int64) << 5 * lengths
    # From the fourth on, a run is stored as its difference from the last run of its kind.
    runs[1::2], runs[2::2] = np.cumsum(runs[1::2]), np.cumsum(runs[2::2])
    if runs.min() < 0 or runs.sum() != height * width:
        raise MircapsError(f"A mask's counts do not add up to its size of {height} by {width}. Check its `size`.")
    edges: Indices = np.cumsum(runs)[: len(runs) // 2 * 2]
    return edges


def from_edges(edges: Indices, size: Sequence[int]) -> Rle:
    """The RLE of sorted edges. Runs that touch are joined, and empty ones dropped."""
    height, width = map(int, size)
    places, times = np.unique(edges, return_counts=True)
    places = places[(times % 2 == 1) & (places < height * width)]
    runs = np.diff(places, prepend=0, append=height * width)
    return {
        "size": [height, width],
        "counts": coco_masks.rle_to_string({"size": [height, width], "counts": runs.tolist()}),
    }


def checked_size(size: Sequence[float]) -> tuple[int, int]:
    """A height and a width from a file, which an image could have."""
    height, width = size
    if not (1 <= height <= LONGEST_SIDE and 1 <= width <= LONGEST_SIDE and height * width <= MOST_PIXELS):
        raise MircapsError(f"A mask of {width} by {height} pixels has no usable size.")
    return int(height), int(width)


def rle_of(given: Sequence[Sequence[float]] | Mapping[str, Any], size: Sequence[int]) -> Rle:
    """COCO's `segmentation`, checked: polygons in an image of this height and width, or RLE of its own size."""
    if isinstance(given, Mapping):
        (height, width), counts = checked_size(given["size"]), given["counts"]
        if isinstance(counts, str):
            rle: Rle = {"size": [height, width], "counts": counts}
            edges_of(rle)  # refuses damaged counts
            return rle
        if min(counts, default=-1) < 0 or sum(counts) != height * width:
            raise MircapsError("The counts of a mask do not add up to its size. Check its `size`.")
        return from_edges(np.cumsum(counts, dtype=np.int64), (height, width))
    height, width = checked_size(size)
    if not (outlines := [outline for outline in given if len(outline) >= 6]):
        return from_edges(np.empty(0, np.int64), size)
    if any(len(outline) % 2 for outline in outlines):
        raise MircapsError("An outline has an odd count of numbers. Give x and y of each corner.")
    reach = max(max(max(outline), -min(outline)) for outline in outlines)
    if not reach <= 10 * max(size) or not math.isfinite(sum(map(sum, outlines))):
        raise MircapsError("An outline lies far outside its image. Give pixels of the image.")
    if 2 * reach * sum(map(len, outlines)) > LONGEST_OUTLINE:
        corners = (np.reshape(outline, (-1, 2)) for outline in outlines)
        if sum(np.abs(each - np.roll(each, 1, axis=0)).sum() for each in corners) > LONGEST_OUTLINE:
            raise MircapsError(f"An outline is over {LONGEST_OUTLINE:,} pixels long, the limit. Give RLE.")
    parts: Any = [coco_masks.fr_poly(list(outline), height, width) for outline in outlines]
    merged: Any = parts[0] if len(parts) == 1 else coco_masks.merge(parts)
    return {"size": [height, width], "counts": merged["counts"].decode()}


def area(rle: Rle) -> int:
    """How many pixels the mask has."""
    return pixels_in(edges_of(rle))


def bounds(rle: Rle) -> tuple[int, int, int, int]:
    """The corners of the smallest box around the mask; all 0 for an empty mask."""
    edges, height = edges_of(rle), rle["size"][0]
    if not len(edges):
        return 0, 0, 0, 0
    first_column, first_row = np.divmod(edges[0::2], height)
    last_column, last_row = np.divmod(edges[1::2] - 1, height)
    wraps = (first_column != last_column).any()
    top, bottom = (0, height) if wraps else (int(first_row.min()), int(last_row.max()) + 1)
    return int(first_column[0]), top, int(last_column[-1]) + 1, bottom


def meets(rle: Rle, bbox: Sequence[float]) -> bool:
    """Whether the box around a mask that is known to be sound overlaps this one (x, y, width, height)."""
    x, y, width, height = coco_masks.to_bbox(dict(rle))
    return bool(
        width and bbox[0] < x + width and x < bbox[0] + bbox[2] and bbox[1] < y + height and y < bbox[1] + bbox[3]
    )


def union(masks: Sequence[Rle]) -> Rle:
    """One mask of every pixel that is in any of these, which have the same size."""
    merged: Any = coco_masks.merge([dict(mask) for mask in masks])
    return {"size": merged["size"], "counts": merged["counts"].decode()}


def iou(one: Rle, other: Rle) -> float:
    """Intersection over union of two masks of the same size; 0 if both are empty."""
    first, second = edges_of(one), edges_of(other)
    shared = pixels_shared(first, second)
    return shared / max(pixels_in(first) + pixels_in(second) - shared, 1)


def share_within(counts: str, other: str, size: list[int]) -> float:
    """How much of a mask lies within another. Both are the `counts` of sound masks of this size."""
    shares: Any = coco_masks.iou([{"size": size, "counts": counts}], [{"size": size, "counts": other}], [True])
    return float(shares[0][0])


def pixels_in(edges: Indices) -> int:
    return int(edges[1::2].sum() - edges[0::2].sum())


def pixels_shared(one: Indices, other: Indices) -> int:
    """The size of the intersection of two masks, given as edges."""
    if not len(one) or not len(other):
        return 0
    lengths = np.diff(other, prepend=other[0])
    lengths[0::2] = 0
    before = np.interp(one, other, np.cumsum(lengths))
    return round(float(before[1::2].sum() - before[0::2].sum()))


def covered(masks: Sequence[Indices], without: Sequence[Indices] = ()) -> Indices:
    """The edges of what lies in any of `masks` and in none of `without`."""
    places = np.unique(np.concatenate([np.empty(0, np.int64), *masks, *without]))

    def inside(group: Sequence[Indices]) -> NDArray[np.bool_]:
        depth = np.zeros(len(places), np.int64)
        for edges in group:
            np.add.at(depth, np.searchsorted(places, edges), np.resize([1, -1], len(edges)))
        return np.cumsum(depth) > 0

    edges: Indices = places[np.diff(inside(masks) & ~inside(without), prepend=False)]
    return edges
