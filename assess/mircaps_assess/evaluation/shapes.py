"""Masks in any of COCO's three spellings, checked and brought to compressed RLE."""

from typing import Any, TypeAlias

import msgspec
import numpy as np
from hotcoco import mask as coco_masks

from mircaps_core import masks
from mircaps_core.boxes import Floats
from mircaps_core.errors import MircapsError
from mircaps_core.images.reading import LONGEST_SIDE, MOST_PIXELS
from mircaps_core.masks import Rle

# Drawing an outline takes memory in proportion to its length. This is some 400 times around a 12-megapixel photo.
LONGEST_OUTLINE = 5_000_000


class GivenRle(msgspec.Struct, gc=False):
    size: tuple[int, int]
    counts: str | list[int]


Segmentation: TypeAlias = GivenRle | list[list[float]]


def rle_of(given: Segmentation | None, size: tuple[int, int] | None, row: str) -> Rle:
    """`size` is the height and width that the mask of this row must have, if known."""
    if not given:
        raise MircapsError(f"An object of {row} has no `segmentation`, so masks cannot be scored. Give every one.")
    own = given.size if isinstance(given, GivenRle) else size
    if own is None or min(own) < 1 or max(own) > LONGEST_SIDE or own[0] * own[1] > MOST_PIXELS:
        raise MircapsError(f"A mask of {row} has no usable size. Give RLE with its `size`, or the image's.")
    if size and own != size:
        raise MircapsError(
            f"A mask of {row} is {own[1]} by {own[0]} pixels, and its image {size[1]} by {size[0]}. Resize it."
        )
    if not isinstance(given, GivenRle):
        outlines = [outline for outline in given if len(outline) >= 6]
        _check_outlines(outlines, own, row)
        parts = [coco_masks.fr_poly(outline, *own) for outline in outlines]
        merged: Any = coco_masks.merge(parts) if parts else None
        return {"size": list(own), "counts": merged["counts"].decode()} if merged else empty_mask(own)
    if isinstance(given.counts, str):
        rle: Rle = {"size": list(own), "counts": given.counts}
        masks.edges_of(rle)  # refuses damaged counts
        return rle
    if min(given.counts, default=-1) < 0 or sum(given.counts) != own[0] * own[1]:
        raise MircapsError(f"The counts of a mask of {row} do not add up to its size. Check its `size`.")
    return masks.from_edges(np.cumsum(given.counts), own)


def _check_outlines(outlines: list[list[float]], size: tuple[int, int], row: str) -> None:
    if any(len(outline) % 2 for outline in outlines):
        raise MircapsError(f"An outline of {row} has an odd count of numbers. Give x and y of each corner.")
    if not all(abs(value) <= 10 * max(size) for outline in outlines for value in outline):
        raise MircapsError(f"An outline of {row} lies far outside its image. Give pixels of the image.")
    corners = (np.reshape(outline, (-1, 2)) for outline in outlines)
    if sum(np.abs(each - np.roll(each, 1, axis=0)).sum() for each in corners) > LONGEST_OUTLINE:
        raise MircapsError(f"An outline of {row} is over {LONGEST_OUTLINE:,} pixels long, the limit. Give RLE.")


def empty_mask(size: tuple[int, int]) -> Rle:
    return masks.from_edges(np.empty(0, np.int64), size)


def size_of(rle: Rle) -> tuple[int, int]:
    return rle["size"][0], rle["size"][1]


def mask_ious(first: list[Rle], second: list[Rle]) -> Floats:
    """A row for each of the first."""
    if not first or not second:
        return np.zeros((len(first), len(second)))
    pair: Any = (first, second)
    return np.asarray(coco_masks.iou(pair[0], pair[1], [False] * len(second)))
