"""LabelMe: one JSON file per image, with shapes as points in pixels."""

import math
from collections.abc import Sequence

import msgspec

from mircaps_core.lenient_json import decode_json
from mircaps_core.report import Report
from mircaps_fetch.labels.model import MALFORMED, NO_AREA, Box, Labelled, LabelledImage, box_around, classes_of
from mircaps_fetch.labels.pairing import images_in, read_pairs
from mircaps_fetch.tree import Member, Unreadable


class _Shape(msgspec.Struct, gc=False):
    label: str | None = None
    points: list[tuple[float, float]] = []
    shape_type: str | None = None


class _Labels(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_width: float | None = None
    image_height: float | None = None


def is_labelme(member: Member) -> bool:
    return member.suffix == ".json" and member.holds(b'"shapes"', b'"imagePath"')


def read_labelme(members: Sequence[Member], report: Report) -> Labelled:
    images = read_pairs(images_in(members), [each for each in members if each.suffix == ".json"], _read, report)
    return Labelled("labelme", images, classes_of(images))


def _read(image: LabelledImage, label: Member) -> None:
    try:
        labels: _Labels = decode_json(label.text().encode(), _Labels)
    except ValueError as error:
        raise Unreadable(f"not LabelMe JSON: {error}") from None
    size = (labels.image_width, labels.image_height) if labels.image_width and labels.image_height else None
    image.boxes, image.declared_size = list(map(_box, labels.shapes)), size


def _box(shape: _Shape) -> Box:
    if not (name := (shape.label or "").strip()):
        return Box(name, dropped=MALFORMED)
    if shape.shape_type in ("point", "points", "line", "linestrip"):
        return Box(name, dropped=NO_AREA)
    if shape.shape_type == "circle" and len(shape.points) == 2:
        (x, y), radius = shape.points[0], math.dist(*shape.points)
        return Box(name, x - radius, y - radius, x + radius, y + radius)
    return box_around(name, [side for point in shape.points for side in point])
