"""Label Studio's JSON export: a list of tasks, whose shapes are in percent of the image."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote

import msgspec

from mircaps_core.errors import MircapsError
from mircaps_core.images.reading import IMAGE_SUFFIXES
from mircaps_core.lenient_json import decode_json
from mircaps_core.report import Report
from mircaps_fetch.labels.model import MALFORMED, NO_AREA, Box, Labelled, box_around
from mircaps_fetch.labels.pairing import Entry, read_listed
from mircaps_fetch.tree import Member

_UPLOAD_PREFIX = re.compile(r"^/data/upload/(?:\d+/)?[0-9a-f]{8}-")


class _Result(msgspec.Struct, gc=False):
    id: str | int | None = None
    type: str = ""
    original_width: float | None = None
    original_height: float | None = None
    value: dict[str, Any] = {}


class _Submission(msgspec.Struct, gc=False):
    result: list[_Result] = []
    was_cancelled: bool | None = False
    ground_truth: bool | None = False


class _Task(msgspec.Struct, gc=False):
    data: dict[str, Any]
    annotations: list[_Submission] = []


def label_files(members: Sequence[Member]) -> list[Member]:
    return [each for each in members if each.suffix == ".json" and each.holds(b'"to_name"', b'"original_width"')]


def read_label_studio(members: Sequence[Member], report: Report) -> Labelled:
    return read_listed("label-studio", members, label_files(members), partial(_entries, report=report), report)


def _entries(file: Member, report: Report) -> Iterator[Entry]:
    try:
        tasks: list[_Task] = decode_json(file.text().encode(), list[_Task])
    except ValueError as error:
        raise MircapsError(f"{file.path} is not Label Studio's JSON export: {error}. Export it again.") from None
    for task in tasks:
        names = (_file_name(value) for value in task.data.values() if isinstance(value, str))
        name = next((name for name in names if name.lower().endswith(tuple(IMAGE_SUFFIXES))), "")
        done = [each for each in task.annotations if not each.was_cancelled]
        if len(done) > 1:
            report.add("labels chosen: the ground truth, or else the last of several annotations", name, file.path)
        results = max(reversed(done), key=lambda each: bool(each.ground_truth)).result if done else []
        sizes = ((each.original_width or 0, each.original_height or 0) for each in results)
        size = next((size for size in sizes if min(size) > 0), None)
        yield Entry(name, _boxes(results) if done else None, size, other_names=[_UPLOAD_PREFIX.sub("", name)])


def _file_name(address: str) -> str:
    """Files of local storage are served as `/data/local-files/?d=PATH`, and those of a bucket may be signed."""
    return unquote(address.rpartition("?d=")[2].partition("?")[0])


def _boxes(results: Sequence[_Result]) -> list[Box]:
    """A region's shape, its class and its attributes may each be a result, with the region's id."""
    regions: dict[object, _Result] = {}
    for place, result in enumerate(results):
        key = place if result.id is None else str(result.id)
        if result.type.endswith("labels") or (result.type in ("rectangle", "polygon") and key not in regions):
            regions[key] = result
    return list(map(_box, regions.values()))


def _box(result: _Result) -> Box:
    value, classes = result.value, result.value.get(result.type)
    if not (isinstance(classes, list) and classes and isinstance(name := classes[0], str) and name.strip()):
        return Box("", dropped=MALFORMED)
    across, down = (result.original_width or math.nan) / 100, (result.original_height or math.nan) / 100
    try:
        if "points" in value:
            return box_around(name, [side for x, y in value["points"] for side in (x * across, y * down)])
        if "height" not in value:
            return Box(name, dropped=NO_AREA)
        x, y, width, height = value["x"] * across, value["y"] * down, value["width"] * across, value["height"] * down
        # A box is turned clockwise about its top left corner.
        angle = math.radians(value.get("rotation") or 0)
        cos, sin = math.cos(angle), math.sin(angle)
        corners = ((x + u * cos - v * sin, y + u * sin + v * cos) for u in (0, width) for v in (0, height))
        return box_around(name, [side for corner in corners for side in corner])
    except (KeyError, TypeError, ValueError, OverflowError):
        return Box(name, dropped=MALFORMED)
