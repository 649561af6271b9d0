"""How a dataset's boxes are written. The Hub has no rule: many write x, y, width and height, and many corners."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from mircaps_core.boxes import Floats
from mircaps_core.errors import MircapsError
from mircaps_core.images.reading import BadImage, peek_header
from mircaps_core.report import Report
from mircaps_fetch.labels.model import Box, LabelledImage
from mircaps_fetch.tables.headers import BBOX_FORMATS, are_fractions, as_corners
from mircaps_fetch.tree import Unreadable

# A box that holds its four numbers as written, with the area that its row states, or NaN.
Written = tuple[LabelledImage, Box, float]

_IMAGES_MEASURED = 500
# A few rows of any dataset are wrong.
_SLACK = 1 / 50


def place_boxes(boxes: Sequence[Written], format: str | None, where: str, report: Report) -> None:
    """Give each box its corners. Without a `format`, the values must show it."""
    values = np.array([(box.x1, box.y1, box.x2, box.y2) for _, box, _ in boxes]).reshape(-1, 4)
    values[~(np.abs(values) < 1e9).all(axis=1)] = np.nan
    usable = values[~np.isnan(values[:, 0])]
    fractions = are_fractions(usable)
    if not format and len(usable):
        frames = np.ones((len(boxes), 2)) if fractions else _frames(boxes)
        areas = np.array([math.nan if fractions else area for _, _, area in boxes], float)
        measured = ~np.isnan(frames[:, 0]) | np.isnan(frames).all()
        format, *others = _fitting(values[measured], frames[measured], areas[measured], fractions)
        if others:
            raise MircapsError(
                f"The boxes of {where} could be written as {' or as '.join([format, *others])}, and nothing shows "
                f"which. Say so, as in --bbox-format {others[-1] if fractions else format}."
            )
        if format != "xywh":
            report.notes.append(f"Boxes were read as {format}, as the values show (see --bbox-format).")
    for (image, box, _), corners in zip(boxes, as_corners(values, format or "xywh").tolist(), strict=True):
        box.x1, box.y1, box.x2, box.y2 = corners
        image.normalised = fractions


def _fitting(values: Floats, frames: Floats, areas: Floats, fractions: bool) -> list[str]:
    """The formats in which the fewest boxes are inside out, past their image's edge or smaller than their area."""
    wrong, margin = {}, 0.01 if fractions else 2
    for name in BBOX_FORMATS:
        corners = as_corners(values, name)
        sizes = corners[:, 2:] - corners[:, :2]
        misplaced = (sizes <= 0) | (corners[:, :2] < -margin) | (corners[:, 2:] > frames + margin)
        # An area is the box's own or its outline's, and never more.
        wrong[name] = int((misplaced.any(axis=1) | (areas > sizes.prod(axis=1) * 1.02 + 1)).sum())
    slack = int(len(values) * _SLACK)
    centred = math.inf if fractions else wrong.pop("cxcywh")
    fitting = [name for name, count in wrong.items() if count <= min(wrong.values()) + slack]
    own_areas = (values[:, 2:] - values[:, :2]).prod(axis=1)
    if "xyxy" in fitting and (abs(areas - own_areas) <= 1 + areas / 100).all():
        return ["xyxy"]
    # Centres in pixels are rare, so they come into question only where nothing else fits.
    return fitting + ["cxcywh"] * (centred <= slack and min(wrong.values()) > max(4, len(values) / 10))


def _frames(boxes: Sequence[Written]) -> Floats:
    """The width and height of each box's image, for a sample of the images. NaN for the others."""
    members = list({image.member.path: image.member for image, _, _ in boxes}.values())
    sizes = {}
    for member in members[:: len(members) // _IMAGES_MEASURED + 1]:
        with suppress(BadImage, Unreadable):
            sizes[member.path] = peek_header(member.read())[:2]
    return np.array([sizes.get(image.member.path, (math.nan,) * 2) for image, _, _ in boxes], float)
