"""How Qwen-VL and InternVL write a box."""

import json
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

from mircaps_card.exports.job import Options

Corners = list[int]
Frame = tuple[int, int]

_QWEN_PATCH = 28


class Dialect(Protocol):
    def corners(self, bbox: Sequence[float], frame: Frame) -> Corners: ...

    def about_box(self, prompt: str, corners: Corners) -> str: ...

    def ask_for_boxes(self, categories: Sequence[str]) -> str: ...

    def ask_where(self, description: str) -> str: ...

    def answer(self, named: Sequence[tuple[str, Corners]]) -> str: ...


class Qwen:
    def __init__(self, options: Options) -> None:
        self._options = options

    def corners(self, bbox: Sequence[float], frame: Frame) -> Corners:
        if self._options.qwen_version == "3":
            return _scaled(bbox, frame, (1000, 1000))
        return _scaled(bbox, frame, qwen_size(frame, self._options.min_pixels, self._options.max_pixels))

    def about_box(self, prompt: str, corners: Corners) -> str:
        return f'{{"bbox_2d": {corners}}}\n{prompt}'

    def ask_for_boxes(self, categories: Sequence[str]) -> str:
        return f"Locate every instance of these categories: {', '.join(categories)}. Give the boxes as JSON."

    def ask_where(self, description: str) -> str:
        return f"Locate what this sentence describes, and give its box as JSON: {description}"

    def answer(self, named: Sequence[tuple[str, Corners]]) -> str:
        return json.dumps([{"bbox_2d": corners, "label": name} for name, corners in named], ensure_ascii=False)


class InternVl:
    def corners(self, bbox: Sequence[float], frame: Frame) -> Corners:
        return _scaled(bbox, frame, (1000, 1000))

    def about_box(self, prompt: str, corners: Corners) -> str:
        return f"<box>{[corners]}</box>\n{prompt}"

    def ask_for_boxes(self, categories: Sequence[str]) -> str:
        return f"Please detect and label all objects of these categories: {', '.join(categories)}."

    def ask_where(self, description: str) -> str:
        ask = "Please provide the bounding box coordinate of the region this sentence describes"
        return f"{ask}: <ref>{description}</ref>"

    def answer(self, named: Sequence[tuple[str, Corners]]) -> str:
        by_name: dict[str, list[Corners]] = {}
        for name, corners in named:
            by_name.setdefault(name, []).append(corners)
        return "\n".join(f"<ref>{name}</ref><box>{boxes}</box>" for name, boxes in by_name.items()) or "There are none."


@lru_cache(1024)
def qwen_size(frame: Frame, min_pixels: int, max_pixels: int) -> Frame:
    """The width and height at which Qwen2.5-VL sees an image: whole patches, within the pixel budget."""
    patches = [round(side / _QWEN_PATCH) for side in frame]
    pixels, area = patches[0] * patches[1] * _QWEN_PATCH**2, frame[0] * frame[1]
    if pixels > max_pixels:
        patches = [max(1, math.floor(side / math.sqrt(area / max_pixels) / _QWEN_PATCH)) for side in frame]
    elif pixels < min_pixels:
        patches = [math.ceil(side * math.sqrt(min_pixels / area) / _QWEN_PATCH) for side in frame]
    return patches[0] * _QWEN_PATCH, patches[1] * _QWEN_PATCH


def _scaled(bbox: Sequence[float], frame: Frame, size: Frame) -> Corners:
    x, y, width, height = bbox
    (wide, high), (across, down) = frame, size
    return [
        round(x / wide * across),
        round(y / high * down),
        round((x + width) / wide * across),
        round((y + height) / high * down),
    ]
