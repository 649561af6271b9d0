"""The square of an image that CLIP sees, pixel for pixel as its processor makes it with Pillow."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mircaps_core.images.reading import Pixels

_BAND_PIXELS = 1 << 22
# A sliver one pixel wide would be blown up to gigabytes before its middle is cut out.
_LONGEST_RESIZED = 16_384


@dataclass(frozen=True)
class Framing:
    """Resize the shorter side to `shortest`, then cut the middle `side` x `side`."""

    shortest: int
    side: int
    resample: Image.Resampling

    def __call__(self, rgb: Pixels) -> Pixels:
        height, width, _ = rgb.shape
        longest = int(self.shortest * max(height, width) / min(height, width))
        new_width, new_height = (self.shortest, longest) if width <= height else (longest, self.shortest)
        left, top = (new_width - self.side) // 2, (new_height - self.side) // 2
        if longest > _LONGEST_RESIZED:
            return self._middle(rgb, left * width / new_width, top * height / new_height)
        # Pillow resizes across and then down. Doing the first in bands gives the same without a copy of the image.
        narrow, rows = Image.new("RGB", (self.side, height)), max(1, _BAND_PIXELS // max(width, new_width))
        for start in range(0, height, rows):
            band = Image.fromarray(rgb[start : start + rows])
            narrow.paste(band.resize((new_width, band.height), self.resample), (-left, start))
        return np.asarray(narrow.resize((self.side, new_height), self.resample))[top : top + self.side].copy()

    def _middle(self, rgb: Pixels, left: float, top: float) -> Pixels:
        """The same to within two levels, from only the pixels that count."""
        extent = min(rgb.shape[:2]) * self.side / self.shortest
        margin = math.ceil(3 * max(1, extent / self.side))
        x, y = max(0, int(left) - margin), max(0, int(top) - margin)
        part = Image.fromarray(rgb[y : math.ceil(top + extent) + margin, x : math.ceil(left + extent) + margin])
        box = (left - x, top - y, min(left - x + extent, part.width), min(top - y + extent, part.height))
        return np.asarray(part.resize((self.side, self.side), self.resample, box))
