"""LabelMe: one JSON file per image, with shapes as points in pixels."""

import base64
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from mircaps_core.errors import MircapsError
from mircaps_core.images.reading import decode
from mircaps_core.lenient_json import as_list
from mircaps_core.report import Report
from mircaps_fetch.labels.json_records import Records, note_unread_fields
from mircaps_fetch.labels.model import (
    IGNORED,
    MALFORMED,
    NO_AREA,
    Box,
    Labelled,
    LabelledImage,
    ReadOptions,
    box_around,
    classes_of,
)
from mircaps_fetch.labels.outlines import Size, ellipse, join_parts, outlined, painted
from mircaps_fetch.labels.pairing import beside_images, images_in, read_pairs
from mircaps_fetch.tree import Member, Unreadable


class _Shape(msgspec.Struct, gc=False):
    label: str | None = None
    points: list[tuple[float, float]] = []
    shape_type: str | None = None
    group_id: int | str | None = None
    description: str | None = None
    mask: str | None = None  # a PNG of the window between the two points, in base64
    flags: Any = None
    attributes: Any = None
    captions: Any = None


class _Labels(msgspec.Struct, gc=False):
    shapes: list[msgspec.Raw]
    image_width: float | None = msgspec.field(default=None, name="imageWidth")
    image_height: float | None = msgspec.field(default=None, name="imageHeight")
    description: str | None = None
    captions: Any = None
    flags: Any = None


def find(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    return _files(members) if any(_is_labelme(each) for each in beside_images(members, ".json")) else []


def read(members: Sequence[Member], report: Report, options: ReadOptions) -> Labelled:
    files, unread, flags = _files(members), set[str](), set[str]()
    records = Records(_Labels, unread, options.columns), Records(_Shape, unread, options.columns)
    images = read_pairs(images_in(members), files, partial(_read, records=records, flags=flags), report)
    note_unread_fields(
        report, "the LabelMe files", unread - {"lineColor", "fillColor", "line_color", "fill_color"}, flags
    )
    return Labelled("labelme", images, classes_of(images), files=files)


def _is_labelme(member: Member) -> bool:
    return member.holds(b'"shapes"', b'"imagePath"')


def _files(members: Sequence[Member]) -> list[Member]:
    beside = {each.path for each in beside_images(members, ".json")}
    return [each for each in members if each.suffix == ".json" and (each.path in beside or _is_labelme(each))]


def _read(image: LabelledImage, label: Member, records: tuple[Records, Records], flags: set[str]) -> None:
    try:
        labels: _Labels = records[0].decode(label.utf8())
        shapes: list[_Shape] = list(map(records[1].decode, labels.shapes))
    except ValueError as error:
        raise Unreadable(f"not LabelMe JSON: {error}") from None
    size = (labels.image_width, labels.image_height) if labels.image_width and labels.image_height else None
    boxes = [_box(shape, size) for shape in shapes]
    for box, shape in zip(boxes, shapes, strict=True):
        box.captions = _captions(shape)
    join_parts(boxes, [shape.group_id for shape in shapes], size)
    image.boxes, image.declared_size = boxes, size
    image.captions = _captions(labels)
    for own in (labels.flags, *(each for shape in shapes for each in (shape.flags, shape.attributes))):
        flags.update(name for name, value in (own.items() if isinstance(own, dict) else ()) if value)


def _captions(record: _Shape | _Labels) -> Sequence[str]:
    return [text for text in (record.description, *as_list(record.captions)) if text and isinstance(text, str)] or ()


def _box(shape: _Shape, size: Size | None) -> Box:
    if not (name := (shape.label or "").strip()):
        return Box(name, dropped=MALFORMED)
    if name in ("__ignore__", "_background_"):
        return Box(name, dropped=IGNORED)
    points = [side for point in shape.points for side in point]
    match shape.shape_type:
        case "point" | "points" | "line" | "linestrip":
            return Box(name, dropped=NO_AREA)
        case "circle" if len(shape.points) == 2:
            return ellipse(name, *shape.points[0], *[math.dist(*shape.points)] * 2)
        case "mask" if shape.mask:
            try:
                window = decode(base64.b64decode(shape.mask)).any(axis=2)
                return painted(name, window, int(min(points[::2])), int(min(points[1::2])), size)  # type: ignore[arg-type]
            except (MircapsError, ValueError, OverflowError):
                return Box(name, dropped=MALFORMED)
        case "polygon" | None:
            return outlined(name, points)
    return box_around(name, points)
