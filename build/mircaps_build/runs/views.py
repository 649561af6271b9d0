"""What a model is shown of an image."""

import math
import threading
from collections.abc import Sequence
from typing import Literal

import numpy as np
from PIL import Image, ImageDraw

from mircaps_core import masks
from mircaps_core.boxes import Floats, corners_of
from mircaps_core.columns import Indices, Mask
from mircaps_core.images.files import ImageFile
from mircaps_core.images.reading import Pixels
from mircaps_core.masks import Rle

# An image or a box as it is, or else by the `SharedImage` method of that name.
View = Literal["plain", "focused", "marked"]

# Few real things have this colour, so a model is unlikely to take the rectangle for a part of the object.
MARK_COLOUR = "magenta"

# Models squeeze an image into square tiles, and a narrower view would be distorted past recognition.
_MOST_ELONGATED = 2
# Models that keep an image's own resolution would give a small crop only a token or two.
_FEWEST_PIXELS = 336 * 336
_GREY = (128, 128, 128)
# With the surroundings hidden, more of them would only make the object smaller.
_FOCUSED_CONTEXT = 0.1
# A mask that fills less of its box has missed the object.
_LEAST_FILL = 0.05
# Another box is a rival if the view shows this much of it for each pixel of the view's own box.
_RIVAL_SHARE = 0.1
_PAIRS_AT_ONCE = 2**18


class SharedImage:
    """An image file, decoded once by the first thread that needs it, and freed with the last job that holds it."""

    def __init__(self, file: ImageFile) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._pixels: Pixels | None = None

    def whole(self) -> Image.Image:
        """Upright and in RGB, without the rows that are hidden from models."""
        return Image.fromarray(self._decoded())

    def region(self, bbox: Sequence[float], context: float) -> Image.Image:
        """The box with its surroundings (see `context_window`), enlarged if it is small."""
        left, top, right, bottom = context_window(bbox, self.frame(), context)
        view = Image.fromarray(self._decoded()[top:bottom, left:right])
        scale = math.sqrt(_FEWEST_PIXELS / (view.width * view.height))
        if scale <= 1:
            return view
        return view.resize((round(view.width * scale), round(view.height * scale)), Image.Resampling.BICUBIC)

    def focused(self, bbox: Sequence[float], mask: Rle | None) -> Image.Image:
        """The object alone, on grey. Without a mask that shows it, all of its box."""
        view = self.region(bbox, _FOCUSED_CONTEXT)
        window = context_window(bbox, self.frame(), _FOCUSED_CONTEXT)
        inside = masks.decode_window(mask, window) if mask else np.zeros(0, bool)
        if inside.sum() > _LEAST_FILL * bbox[2] * bbox[3]:
            shape = Image.fromarray(inside).convert("L").resize(view.size, Image.Resampling.BILINEAR)
        else:
            shape = Image.new("L", view.size)
            ImageDraw.Draw(shape).rectangle(_in_view(bbox, window, view), 255)
        return Image.composite(view, Image.new("RGB", view.size, _GREY), shape)

    def marked(self, bbox: Sequence[float], context: float) -> Image.Image:
        """As `region`, with a rectangle just outside the box. Large models follow it, and small ones do not."""
        view = self.region(bbox, context)
        line = max(3, max(view.size) // 128)
        corners = np.add(_in_view(bbox, context_window(bbox, self.frame(), context), view), np.repeat([-line, line], 2))
        ImageDraw.Draw(view).rectangle(corners.clip(0, np.tile(view.size, 2) - 1).tolist(), None, MARK_COLOUR, line)
        return view

    def frame(self) -> tuple[int, int]:
        """The width and height of `whole`."""
        height, width = self._decoded().shape[:2]
        return width, height

    def _decoded(self) -> Pixels:
        with self._lock:
            if self._pixels is None:
                self._pixels = self._file.read()
            return self._pixels


def context_window(bbox: Sequence[float], frame: tuple[int, int], context: float) -> tuple[int, int, int, int]:
    """Left, top, right and bottom of the box with `context` times its size added on each side, inside the frame.

    A thin box gets more across its short side. The window is cut at the frame's edge, not slid along it: that would
    put something else in the middle.
    """
    x, y, width, height = bbox
    shortest = max(width, height) / _MOST_ELONGATED
    edges = []
    for start, size, limit in ((x, width, frame[0]), (y, height, frame[1])):
        margin = (max(size * (1 + 2 * context), shortest * (1 + 2 * context)) - size) / 2
        low = min(max(0, math.floor(start - margin)), limit - 1)
        edges.append((low, min(max(low + 1, math.ceil(start + size + margin)), limit)))
    (left, right), (top, bottom) = edges
    return left, top, right, bottom


def blank() -> Image.Image:
    """What a model answers about this, it says without having seen anything."""
    return Image.new("RGB", (math.isqrt(_FEWEST_PIXELS),) * 2, _GREY)


def ambiguous(bbox: Floats, kinds: Indices, context: float) -> Mask:
    """For an image's boxes: whether its `region` also shows another box of the same kind, for which it may be taken."""
    corners, sizes = corners_of(bbox), bbox[:, 2:]
    margins = (np.maximum(sizes, sizes.max(axis=1, keepdims=True) / _MOST_ELONGATED) * (1 + 2 * context) - sizes) / 2
    windows, least = corners + np.hstack([-margins, margins]), _RIVAL_SHARE * sizes.prod(axis=1)
    found = np.zeros(len(bbox), bool)
    for own in np.array_split(np.arange(len(bbox)), 1 + len(bbox) ** 2 // _PAIRS_AT_ONCE):
        sides = np.minimum(windows[own, None, 2:], corners[:, 2:]) - np.maximum(windows[own, None, :2], corners[:, :2])
        shown = sides.clip(0).prod(axis=2) * (kinds[own, None] == kinds)
        shown[np.arange(len(own)), own] = 0
        found[own] = shown.sum(axis=1) > least[own]
    return found


def _in_view(bbox: Sequence[float], window: Sequence[int], view: Image.Image) -> list[float]:
    """The box's corners in a view of `window`."""
    scale = np.divide(view.size, np.subtract(window[2:], window[:2]))
    return list((corners_of(np.array([bbox], np.float64))[0] - np.tile(window[:2], 2)) * np.tile(scale, 2))
