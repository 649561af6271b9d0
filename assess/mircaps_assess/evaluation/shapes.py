"""Masks in any of COCO's three spellings, checked and brought to compressed RLE."""

from typing import Any, TypeAlias

import msgspec
import numpy as np
from hotcoco import mask as coco_masks

from mircaps_core import masks
from mircaps_core.boxes import Floats
from mircaps_core.errors import MircapsError
from mircaps_core.masks import Rle


class GivenRle(msgspec.Struct, gc=False):
    size: tuple[int, int]
    counts: str | list[int]


Segmentation: TypeAlias = GivenRle | list[list[float]]


def rle_of(given: Segmentation | None, size: tuple[int, int] | None, row: str) -> Rle:
    """`size` is the height and width that the mask of this row must have, if known."""
    if not given:
        raise MircapsError(f"An object of {row} has no `segmentation`, so masks cannot be scored. Give every one.")
    own = given.size if isinstance(given, GivenRle) else size
    if own is None:
        raise MircapsError(f"A mask of {row} has no usable size. Give RLE with its `size`, or the image's.")
    if size and own != size:
        raise MircapsError(
            f"A mask of {row} is {own[1]} by {own[0]} pixels, and its image {size[1]} by {size[0]}. Resize it."
        )
    try:
        return masks.rle_of(msgspec.structs.asdict(given) if isinstance(given, GivenRle) else given, own)
    except MircapsError as error:
        raise MircapsError(f"{row}: {error}") from None


def size_of(rle: Rle) -> tuple[int, int]:
    return rle["size"][0], rle["size"][1]


def mask_ious(first: list[Rle], second: list[Rle]) -> Floats:
    """A row for each of the first."""
    if not first or not second:
        return np.zeros((len(first), len(second)))
    pair: Any = (first, second)
    return np.asarray(coco_masks.iou(pair[0], pair[1], [False] * len(second)))
