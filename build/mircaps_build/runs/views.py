"""What a model is shown of an image."""

import math
import threading
from collections.abc import Sequence

from PIL import Image

from mircaps_core.images.files import ImageFile
from mircaps_core.images.reading import Pixels

# Models squeeze an image into square tiles, and a narrower view would be distorted past recognition.
_MOST_ELONGATED = 2
# Models that keep an image's own resolution would give a small crop only a token or two.
_FEWEST_PIXELS = 336 * 336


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
        pixels = self._decoded()
        left, top, right, bottom = context_window(bbox, (pixels.shape[1], pixels.shape[0]), context)
        view = Image.fromarray(pixels[top:bottom, left:right])
        scale = math.sqrt(_FEWEST_PIXELS / (view.width * view.height))
        if scale <= 1:
            return view
        return view.resize((round(view.width * scale), round(view.height * scale)), Image.Resampling.BICUBIC)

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
