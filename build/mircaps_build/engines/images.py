"""Bring any image to a shape that every model accepts."""

import math

from PIL import Image, ImageOps

from mircaps_core.images.reading import as_rgb

DEFAULT_MAX_PIXELS = 896 * 896

_SHORTEST_SIDE = 32  # one merged patch of Qwen-VL
_MOST_ELONGATED = 10
_PADDING = (127, 127, 127)


def fit_image(image: Image.Image, max_pixels: int) -> Image.Image:
    """An RGB image of about `max_pixels` at most. A sliver is padded with grey, and a speck is enlarged."""
    if 0 in image.size:
        raise OSError("the image has no pixels")
    image.load()
    image = as_rgb(image)
    width, height = (max(side, math.ceil(max(image.size) / _MOST_ELONGATED)) for side in image.size)
    scale = max(min(1, math.sqrt(max_pixels / (width * height))), _SHORTEST_SIDE / min(width, height))
    frame = (max(_SHORTEST_SIDE, int(width * scale)), max(_SHORTEST_SIDE, int(height * scale)))
    is_sliver = (width, height) != image.size
    size = (max(1, int(image.width * scale)), max(1, int(image.height * scale))) if is_sliver else frame
    if size != image.size:
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
    if size != frame:
        left, top = (frame[0] - size[0]) // 2, (frame[1] - size[1]) // 2
        image = ImageOps.expand(image, (left, top, frame[0] - size[0] - left, frame[1] - size[1] - top), _PADDING)
    return image
