"""CVAT's own XML, "CVAT for images": one file for a whole task, in pixels."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from xml.etree.ElementTree import Element

import numpy as np

from mircaps_core.errors import MircapsError
from mircaps_core.masks import checked_size
from mircaps_core.report import Report
from mircaps_fetch.labels.model import MALFORMED, NO_AREA, Box, Labelled, ReadOptions, note_unread, number, turned_box
from mircaps_fetch.labels.outlines import Size, ellipse, join_parts, outlined, painted
from mircaps_fetch.labels.pairing import Entry, read_listed
from mircaps_fetch.labels.voc import elements_of
from mircaps_fetch.tables.headers import names_captions
from mircaps_fetch.tree import Member, Unreadable

CVAT_ROOT = re.compile(rb"<annotations[\s>]")


def find(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    files = (each for each in members if each.suffix == ".xml")
    return [each for each in files if CVAT_ROOT.search(each.read()[:2000].replace(b"\0", b""))]


def read(members: Sequence[Member], report: Report, options: ReadOptions) -> Labelled:
    return read_listed("cvat", members, find(members, options), partial(_entries, report=report), report)


def _entries(file: Member, report: Report) -> Iterator[Entry]:
    unread: set[str] = set()
    try:
        for element in elements_of(file.read()):
            if element.tag == "track":
                raise MircapsError(f'{file.path} is "CVAT for video". Give --format cvat-video.')
            if element.tag == "image":
                yield _entry(element)
                unread.update(f"the tag {tag.get('label')}" for tag in element.iter("tag") if not _captions(tag))
                unread |= unread_attributes(element)
                element.clear()
    except Unreadable as error:
        raise MircapsError(f"{file.path} cannot be read: {error}. Export it from CVAT again.") from None
    note_unread(report, file.path, unread)


def unread_attributes(element: Element) -> set[str]:
    """The names of those within it that are set, and are no captions."""
    names = {each.get("name", "") for each in element.iter("attribute") if each.text not in (None, "false")}
    return {name for name in names if not names_captions(name)}


def _entry(image: Element) -> Entry:
    try:
        size = number(image.get("width")), number(image.get("height"))
    except ValueError:
        size = None
    # A project's export has a directory for each subset.
    name = f"{image.get('subset', '')}/{image.get('name', '')}".lstrip("/")
    shapes = [shape for shape in image if shape.tag != "tag"]
    boxes = [box_of(shape, size) for shape in shapes]
    # Boxes alone in a group are as often several objects that belong together.
    groups = [shape.get("group_id") for shape in shapes]
    of_outlines = {group for group, box in zip(groups, boxes, strict=True) if box.mask is not None} - {"0"}
    join_parts(boxes, [group if group in of_outlines else None for group in groups], size)
    return Entry(name, boxes, size, captions=[caption for tag in image.iter("tag") for caption in _captions(tag)])


def _captions(element: Element) -> Sequence[str]:
    return [each.text for each in element if each.text and names_captions(each.get("name", ""))] or ()


def box_of(shape: Element, size: Size | None, class_name: str | None = None) -> Box:
    """`size` is the image's width and height. The shapes of a track have their `class_name` on the track."""
    if not (name := (class_name or shape.get("label", "")).strip()):
        return Box(name, dropped=MALFORMED)
    try:
        box = _box(name, shape, size)
    except (ValueError, OverflowError, MircapsError):
        box = Box(name, dropped=MALFORMED)
    box.captions = _captions(shape)
    return box


def _box(name: str, shape: Element, size: Size | None) -> Box:
    def values(*names: str) -> list[float]:
        return [number(shape.get(name)) for name in names]

    degrees = number(shape.get("rotation", "0"))
    match shape.tag:
        case "box":
            x1, y1, x2, y2 = values("xtl", "ytl", "xbr", "ybr")
            return turned_box(name, x1, y1, x2 - x1, y2 - y1, degrees)
        case "polygon":
            return outlined(name, list(map(float, re.split("[,;]", shape.get("points", "")))))
        case "ellipse":
            x, y, rx, ry = values("cx", "cy", "rx", "ry")
            return ellipse(name, x, y, rx, ry, degrees)
        case "mask":
            # Runs of unset and set pixels in turn, row by row. Early exports understate both sides by one.
            runs = [int(run) for run in shape.get("rle", "").split(",")]
            height, width = checked_size(values("height", "width"))
            more = sum(runs) == (height + 1) * (width + 1)
            if sum(runs) != height * width and not more:
                raise ValueError("the runs do not fill the window")
            window = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height + more, width + more)
            left, top = map(int, values("left", "top"))
            return painted(name, window, left, top, size)
    return Box(name, dropped=NO_AREA)
