"""People's outlines and painted masks: the box around each, and its mask in the frame of the upright image."""

import math
from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from PIL import Image

from mircaps_core import masks
from mircaps_core.categories import category_of
from mircaps_core.columns import Column, Mask
from mircaps_core.errors import MircapsError
from mircaps_core.images.reading import Header, upright
from mircaps_core.masks import Rle
from mircaps_fetch.labels.model import EMPTY_MASK, Box, Polygons, Segmentation, box_around

PART = "shape joined to an earlier one of its group"

_MASKS_PER_CHUNK = 10_000
_RECTANGLES_THAT_TELL = 10
_CORNERS_OF_AN_ELLIPSE = 64

Size = tuple[float, float]


def outlined(class_name: str, points: Sequence[float]) -> Box:
    """A polygon, as x and y in turn."""
    box = box_around(class_name, points)
    box.mask = (array("d", points),) if len(points) >= 6 and not box.dropped else None
    return box


def ellipse(class_name: str, x: float, y: float, rx: float, ry: float, degrees: float = 0) -> Box:
    """Turned clockwise about its centre."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    angles = np.linspace(0, 2 * math.pi, _CORNERS_OF_AN_ELLIPSE, endpoint=False)
    with np.errstate(all="ignore"):
        along, across = rx * np.cos(angles), ry * np.sin(angles)
        points = np.column_stack([x + along * cos - across * sin, y + along * sin + across * cos])
    wide, high = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
    return Box(class_name, x - wide, y - high, x + wide, y + high, mask=[points.ravel().tolist()])


def painted(class_name: str, window: Mask, left: int, top: int, size: Size | None) -> Box:
    """The set pixels of a window that starts at `left`, `top` in an image of this width and height."""
    if size and min(size) >= 1:
        height, width = masks.checked_size((size[1], size[0]))
        window = window[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
        left, top = max(left, 0), max(top, 0)
        mask = masks.encode_window(window, left, top, (height, width)) if window.any() else None
    else:
        mask = None
    columns, rows = np.flatnonzero(window.any(axis=0)).tolist(), np.flatnonzero(window.any(axis=1)).tolist()
    if not rows:
        return Box(class_name, dropped=EMPTY_MASK)
    return Box(class_name, left + columns[0], top + rows[0], left + columns[-1] + 1, top + rows[-1] + 1, mask=mask)


def join_parts(boxes: Sequence[Box], groups: Sequence[Hashable | None], size: Size | None) -> None:
    """Shapes of one class and group are one object, as where a post hides the middle of a car."""
    parts: dict[tuple[str, Hashable], list[Box]] = {}
    for box, group in zip(boxes, groups, strict=True):
        if group is not None and not box.dropped:
            parts.setdefault((category_of(box.class_name), group), []).append(box)
    for own in (own for own in parts.values() if len(own) > 1):
        first, shapes = own[0], [box.mask for box in own if box.mask is not None]
        first.x1, first.y1 = min(box.x1 for box in own), min(box.y1 for box in own)
        first.x2, first.y2 = max(box.x2 for box in own), max(box.y2 for box in own)
        first.captions = list(dict.fromkeys(caption for box in own for caption in box.captions))
        if size and any(isinstance(shape, dict) for shape in shapes):
            first.mask = partial(_union, shapes, (int(size[1]), int(size[0])))
        else:
            first.mask = [part for shape in shapes if isinstance(shape, list | tuple) for part in shape] or None
        for box in own[1:]:
            box.dropped, box.mask, box.captions = PART, None, ()


def _union(shapes: Sequence[Segmentation], size: tuple[int, int]) -> Rle:
    return masks.union([masks.rle_of(given, size) for shape in shapes if (given := spelled_out(shape))])


def spelled_out(mask: Segmentation) -> Polygons | Rle | None:
    """None where a file has an empty `segmentation`. Raises ValueError or MircapsError."""
    if callable(mask):
        return mask()
    if not isinstance(mask, msgspec.Raw):
        return mask
    given = msgspec.json.decode(mask)
    if isinstance(given, list):
        return [polygon for polygon in (given if not given or isinstance(given[0], list) else [given]) if polygon]
    if given and not isinstance(given, dict):
        raise ValueError("it is neither polygons nor RLE")
    return given or None


class PlacedMask(NamedTuple):
    """`scale` takes the file's coordinates to pixels, which are those as `stored` or those of the upright image."""

    mask: Segmentation
    bbox: Sequence[float]
    header: Header
    scale: Size
    stored: bool


def stored_masks(drawn: Iterable[PlacedMask], lost: Callable[[int, str], None]) -> tuple[Column, bool]:
    """The RLE counts of each mask in the upright frame, and whether all were mere rectangles.

    `lost` hears the position of each that cannot be used, and why.
    """
    chunks, counts, outlines, rectangles = [], list[str | None](), 0, 0
    for at, (mask, bbox, header, scale, stored) in enumerate(drawn):
        counts.append(None)
        try:
            if given := spelled_out(mask):
                outlines, rectangles = outlines + 1, rectangles + (outlines == rectangles and _is_a_box(given, scale))
                rle = _placed(given, scale, header, stored)
                if masks.meets(rle, bbox):
                    counts[-1] = rle["counts"]
                else:
                    lost(at, "it is empty, or lies outside its box")
        except (MircapsError, ValueError, TypeError, KeyError, IndexError, OverflowError) as error:
            lost(at, str(error))
        if len(counts) == _MASKS_PER_CHUNK:
            chunks.append(pa.array(counts, pa.large_string()))
            counts.clear()
    column = pa.concat_arrays([*chunks, pa.array(counts, pa.large_string())])
    return column, outlines == rectangles >= _RECTANGLES_THAT_TELL


def _is_a_box(given: Polygons | Rle, scale: Size) -> bool:
    """Whether the outline is one rectangle, perhaps turned or stretched: what converters write for a box."""
    if isinstance(given, dict) or len(given) != 1 or len(given[0]) not in (8, 10):
        return False
    corners = np.reshape(given[0], (-1, 2)) * scale
    closed = len(corners) == 4 or (corners[0] == corners[4]).all()
    return bool(closed and np.abs(corners[0] + corners[2] - corners[1] - corners[3]).max() < 1)


def _placed(given: Polygons | Rle, scale: Size, header: Header, stored: bool) -> Rle:
    width, height = header.stored_size if stored else (header.width, header.height)
    if not isinstance(given, dict) and scale != (1, 1):
        given = [(np.reshape(polygon, (-1, 2)) * scale).ravel().tolist() for polygon in given]
    rle = masks.rle_of(given, (height, width))
    high, wide = rle["size"]
    if (high, wide) == (height, width) and not stored:
        return rle
    if abs(wide * height - width * high) > 2 * max(width + height, wide + high):
        raise MircapsError(f"it is {wide} by {high} pixels, and its image {width} by {height}")
    pixels = np.asarray(Image.fromarray(masks.decode(rle)).resize((width, height), Image.Resampling.NEAREST))
    return masks.encode(upright(pixels, header.orientation if stored else 1))
