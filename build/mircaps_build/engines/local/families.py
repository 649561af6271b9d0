"""The little that differs among the model families of the tuned path."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mircaps_build.engines.job_queue import DEFAULT_MAX_PIXELS

ImageOptions = Callable[[Any, tuple[int, int], int], dict[str, Any]]


@dataclass(frozen=True)
class Family:
    vision: str  # the attribute of `model.model` that holds the vision encoder
    decoder: str  # and the one that holds the language model
    image_options: ImageOptions  # from the image processor, the image's size and the pixel budget
    default_max_pixels: Callable[[Any], int] = lambda _: DEFAULT_MAX_PIXELS
    quantizes: bool = False  # whether its encoder was measured to lose nothing in 8 bits
    tile_axis: int = 0  # along which the pixel inputs of several images are joined


def _smolvlm_options(image_processor: Any, size: tuple[int, int], max_pixels: int) -> dict[str, Any]:
    tile = image_processor.max_image_size["longest_edge"]
    tiles_a_side = min(math.isqrt(max_pixels) // tile, math.ceil(max(size) / tile))
    if tiles_a_side <= 1:
        return {"do_image_splitting": False, "do_resize": False}
    longest_edge = min(tiles_a_side * tile, image_processor.size["longest_edge"])
    return {"do_image_splitting": True, "size": {"longest_edge": longest_edge}}


def _one_smolvlm_tile(image_processor: Any) -> int:
    return int(image_processor.max_image_size["longest_edge"] ** 2)


def _internvl_options(image_processor: Any, size: tuple[int, int], max_pixels: int) -> dict[str, Any]:
    # Left alone, the processor tiles by shape only, and blows a small crop up to a dozen tiles.
    tile = image_processor.size["height"] * image_processor.size["width"]
    tiles = min(max_pixels // tile, math.ceil(size[0] * size[1] / tile), image_processor.max_patches)
    return {"crop_to_patches": tiles > 1, "max_patches": max(1, tiles)}


def _qwen_options(image_processor: Any, size: tuple[int, int], max_pixels: int) -> dict[str, Any]:
    least = min(image_processor.size["shortest_edge"], max_pixels)
    return {"size": {"shortest_edge": least, "longest_edge": max_pixels}}


_SMOLVLM = Family("vision_model", "text_model", _smolvlm_options, _one_smolvlm_tile, quantizes=True, tile_axis=1)
_QWEN_VL = Family("visual", "language_model", _qwen_options)

FAMILIES = {
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    "internvl": Family("vision_tower", "language_model", _internvl_options),
    "qwen2_5_vl": _QWEN_VL,
    "qwen3_vl": _QWEN_VL,
}
