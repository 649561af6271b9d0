"""CVAT's own XML, "CVAT for images": one file for a whole task, in pixels."""

import math
import re
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch.labels.model import MALFORMED, NO_AREA, Box, Labelled, box_around, number, turned_box
from mircaps_fetch.labels.pairing import Entry, read_listed
from mircaps_fetch.labels.xml_text import elements_of
from mircaps_fetch.tree import Member, Unreadable

_ROOT = re.compile(rb"<annotations[\s>]")


def label_files(members: Sequence[Member]) -> list[Member]:
    return [each for each in members if each.suffix == ".xml" and _ROOT.search(each.read()[:2000].replace(b"\0", b""))]


def read_cvat(members: Sequence[Member], report: Report) -> Labelled:
    return read_listed("cvat", members, label_files(members), _entries, report)


def _entries(file: Member) -> Iterator[Entry]:
    try:
        for element in elements_of(file.read()):
            if element.tag == "track":
                raise MircapsError(f'{file.path} is "CVAT for video". Export the task as "CVAT for images".')
            if element.tag == "image":
                yield _entry(element)
                element.clear()
    except Unreadable as error:
        raise MircapsError(f"{file.path} cannot be read: {error}. Export it from CVAT again.") from None


def _entry(image: Element) -> Entry:
    try:
        size = number(image.get("width")), number(image.get("height"))
    except ValueError:
        size = None
    # A project's export has a directory for each subset, and a video's frames are named without their suffix.
    name = f"{image.get('subset', '')}/{image.get('name', '')}".lstrip("/")
    boxes = [_box(shape) for shape in image if shape.tag != "tag"]
    return Entry(name, boxes, size, other_names=(f"{name}.png", f"{name}.jpg"))


def _box(shape: Element) -> Box:
    def values(*names: str) -> list[float]:
        return [number(shape.get(name)) for name in names]

    if not (name := shape.get("label", "").strip()):
        return Box(name, dropped=MALFORMED)
    try:
        degrees = number(shape.get("rotation", "0"))
        match shape.tag:
            case "box":
                x1, y1, x2, y2 = values("xtl", "ytl", "xbr", "ybr")
                return turned_box(name, x1, y1, x2 - x1, y2 - y1, degrees)
            case "polygon":
                return box_around(name, list(map(float, re.split("[,;]", shape.get("points", "")))))
            case "mask":
                x, y, width, height = values("left", "top", "width", "height")
                return Box(name, x, y, x + width, y + height)
            case "ellipse":
                x, y, rx, ry = values("cx", "cy", "rx", "ry")
                cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
                rx, ry = math.hypot(rx * cos, ry * sin), math.hypot(rx * sin, ry * cos)
                return Box(name, x - rx, y - ry, x + rx, y + ry)
    except ValueError:
        return Box(name, dropped=MALFORMED)
    return Box(name, dropped=NO_AREA)
