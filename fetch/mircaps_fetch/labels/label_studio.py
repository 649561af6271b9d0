"""Label Studio's JSON export: a list of tasks, whose shapes are in percent of the image."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote

import msgspec
import numpy as np

from mircaps_core.columns import Mask
from mircaps_core.errors import MircapsError
from mircaps_core.lenient_json import as_list, decode_json
from mircaps_core.masks import checked_size
from mircaps_core.report import Report
from mircaps_fetch.labels.model import MALFORMED, NO_AREA, OBJECT, Box, Labelled, ReadOptions, box_around, note_unread
from mircaps_fetch.labels.outlines import ellipse, outlined, painted
from mircaps_fetch.labels.pairing import Entry, read_listed
from mircaps_fetch.tables.headers import names_an_image, squeezed
from mircaps_fetch.tree import Member

_SHAPES = ("rectangle", "polygon", "ellipse", "brush", "magicwand", "keypoint", "bitmask")
_NUMBERS = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation")
_SAYS_IMAGE = re.compile("image|img|picture|photo|url|path")


class _Result(msgspec.Struct, gc=False):
    id: str | int | None = None
    type: str = ""
    from_name: str = ""
    to_name: str = ""
    item_index: int | None = None
    original_width: float | None = None
    original_height: float | None = None
    value: dict[str, Any] = {}
    meta: dict[str, Any] | None = None

    @property
    def is_shape(self) -> bool:
        return self.type in _SHAPES or self.type.endswith("labels")


class _Submission(msgspec.Struct, gc=False):
    result: list[_Result] = []
    was_cancelled: bool | None = False
    ground_truth: bool | None = False


class _Task(msgspec.Struct, gc=False):
    data: dict[str, Any]
    annotations: list[_Submission] = []
    predictions: list[msgspec.Raw] | None = None


def find(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    return [each for each in members if each.suffix == ".json" and each.holds(b'"to_name"', b'"result"')]


def read(members: Sequence[Member], report: Report, options: ReadOptions) -> Labelled:
    return read_listed("label-studio", members, find(members, options), partial(_entries, report=report), report)


def _entries(file: Member, report: Report) -> Iterator[Entry]:
    try:
        tasks: list[_Task] = decode_json(file.utf8(), list[_Task])
    except ValueError as error:
        raise MircapsError(f"{file.path} is not Label Studio's JSON export: {error}. Export it again.") from None
    everything = [result for task in tasks for each in task.annotations for result in each.result]
    drawn_on = {result.to_name for result in everything if result.is_shape}
    for task in tasks:
        images = _images(task)
        done = [each for each in task.annotations if not each.was_cancelled]
        if len(done) > 1:
            name = next((names[0] for names in images.values()), "")
            report.add("labels chosen: the ground truth, or else the last of several annotations", name, file.path)
        results = defaultdict(list)
        for result in max(reversed(done), key=lambda each: bool(each.ground_truth)).result if done else ():
            key = _key_of(result.to_name, images)
            if images and (key is None or not 0 <= (result.item_index or 0) < len(images[key])):
                if result.is_shape:
                    raise MircapsError(
                        f"{file.path} has shapes on {result.to_name!r}, in a task with the images {', '.join(images)}. "
                        f"Say which is meant: rename that key of `data` to {result.to_name!r} throughout the file."
                    )
                report.add("label skipped: it could be of any of its task's images", result.from_name, file.path)
            results[key, result.item_index or 0].append(result)
        labelled = {_key_of(name, images) for name in drawn_on} if done else set()
        for key, names in images.items():
            yield from (_entry(name, results[key, at], key in labelled) for at, name in enumerate(names))
        if not images:
            report.add("label skipped: its task names no image", file.path, str(task.data)[:100])
    unread = {each.from_name or each.type for each in everything if not each.is_shape and each.type != "textarea"}
    note_unread(report, file.path, unread | {"predictions" for task in tasks if task.predictions})
    note_unread(report, file.path, {f"data.{key}" for task in tasks for key in _other_data(task)})
    lists = (each.value.get(each.type) for each in everything if each.type.endswith("labels"))
    if any(isinstance(names, list) and len(names) > 1 for names in lists):
        note_unread(report, file.path, ["a shape's labels after its first"])


def _other_data(task: _Task) -> list[str]:
    """What was imported with the images, such as their captions."""
    shown = _images(task) if len(task.data) > 1 else task.data
    return [key for key, value in task.data.items() if value and key not in shown and not isinstance(value, int)]


def _images(task: _Task) -> dict[str, list[str]]:
    """Files of local storage are served as `/data/local-files/?d=PATH`, and those of a bucket may be signed."""
    images = {}
    for key, value in task.data.items():
        names = [unquote(str(address).rpartition("?d=")[2].partition("?")[0]) for address in as_list(value)]
        if any(names_an_image(name) or (key == "image" and isinstance(value, str)) for name in names):
            images[key] = names
    return images


def _key_of(to_name: str, images: dict[str, list[str]]) -> str | None:
    """The export has the name of the image's tag, but not which key of `data` the tag shows: `img1` shows `image1`."""
    if to_name in images or len(images) == 1:
        return to_name if to_name in images else next(iter(images))
    alike = [key for key in images if _SAYS_IMAGE.sub("", squeezed(key)) == _SAYS_IMAGE.sub("", squeezed(to_name))]
    return alike[0] if len(alike) == 1 else None


def _entry(name: str, results: Sequence[_Result], labelled: bool) -> Entry:
    """A region's shape, its class and its text may each be a result, with the region's id."""
    regions: dict[object, list[_Result]] = defaultdict(list)
    for place, result in enumerate(results):
        regions[place if result.id is None else str(result.id)].append(result)
    boxes, captions = [], list[str]()
    for own in regions.values():
        given = [each.value.get("text") for each in own if each.type == "textarea"]
        given += [each.meta.get("text") for each in own if each.meta]
        texts = [text for each in given for text in as_list(each) if text]
        if shapes := [each for each in own if each.is_shape]:
            boxes.append(_box(shapes))
            boxes[-1].captions = list(dict.fromkeys(map(str, texts))) or ()
        else:
            captions += map(str, texts)
    sizes = ((each.original_width or 0, each.original_height or 0) for each in results)
    size = next((size for size in sizes if min(size) > 0), None)
    return Entry(name, boxes if labelled else None, size, captions=captions)


def _box(shapes: Sequence[_Result]) -> Box:
    named = [each.value.get(each.type) for each in shapes if each.type.endswith("labels")] or [[OBJECT]]
    if not (isinstance(named[-1], list) and named[-1] and isinstance(name := named[-1][0], str) and name.strip()):
        return Box("", dropped=MALFORMED)
    value = {key: value for each in shapes for key, value in each.value.items()}
    width, height = shapes[0].original_width or math.nan, shapes[0].original_height or math.nan
    across, down = width / 100, height / 100
    try:
        value |= {key: float(value[key]) for key in _NUMBERS if isinstance(value.get(key), str)}
        if "rle" in value:
            return painted(name, _brush_strokes(bytes(list(value["rle"])), (height, width)), 0, 0, (width, height))
        if "points" in value:
            return outlined(name, [side for x, y in value["points"] for side in (x * across, y * down)])
        if "height" not in value and "radiusX" not in value:
            return Box(name, dropped=NO_AREA)
        x, y, degrees = value["x"] * across, value["y"] * down, value.get("rotation") or 0
        if "radiusX" in value:
            return ellipse(name, x, y, value["radiusX"] * across, value["radiusY"] * down, degrees)
        # A box is turned clockwise about its top left corner.
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        sides = ((u, v) for u in (0, value["width"] * across) for v in (0, value["height"] * down))
        return box_around(name, [side for u, v in sides for side in (x + u * cos - v * sin, y + u * sin + v * cos)])
    except (KeyError, TypeError, ValueError, OverflowError, MircapsError):
        return Box(name, dropped=MALFORMED)


def _brush_strokes(packed: bytes, size: tuple[float, float]) -> Mask:
    """The alpha channel of an RGBA image, packed bit by bit into runs that repeat one value or list several."""
    height, width = checked_size(size)
    bits, at = f"{int.from_bytes(packed):0{len(packed) * 8}b}", 0

    def take(count: int) -> int:
        nonlocal at
        at += count
        return int(bits[at - count : at], 2)

    total, value_bits, length_bits = take(32), take(5) + 1, [take(4) + 1 for _ in range(4)]
    if total != height * width * 4:
        raise ValueError("it is of another size")
    alpha, done = np.zeros(height * width, np.uint8), 0
    while done < total:
        repeats = take(1)
        end = done + 1 + take(length_bits[take(2)])
        if repeats:
            alpha[done // 4 : end // 4] = take(value_bits)
        else:
            alpha[done // 4 : end // 4] = [take(value_bits) for _ in range(done, end)][3 - done % 4 :: 4]
        done = end
    strokes: Mask = alpha.reshape(height, width) > alpha.max() // 2
    return strokes
