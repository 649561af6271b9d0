"""Pascal VOC: one XML file per image. Corners are taken as written, as labelling tools write them."""

from collections.abc import Sequence
from xml.etree import ElementTree

from mircaps_core.report import Report
from mircaps_fetch.labels.model import MALFORMED, Box, Labelled, LabelledImage, classes_of, number
from mircaps_fetch.labels.pairing import images_in, read_pairs
from mircaps_fetch.labels.xml_text import root_of
from mircaps_fetch.tree import Member, Unreadable


def label_files(members: Sequence[Member]) -> list[Member]:
    return [member for member in members if member.suffix == ".xml"]


def read_voc(members: Sequence[Member], report: Report) -> Labelled:
    images = read_pairs(images_in(members), label_files(members), _read, report)
    return Labelled("voc", images, classes_of(images))


def _read(image: LabelledImage, label: Member) -> None:
    image.boxes, image.declared_size = parse_annotation(label.read())


def parse_annotation(data: bytes) -> tuple[list[Box], tuple[float, float] | None]:
    """The boxes, and the image size that the file declares."""
    data = data.strip(b" \r\n\t")
    if not data:
        return [], None
    root = root_of(data)
    if root.tag != "annotation":
        raise Unreadable(f"its root is <{root.tag}>, not Pascal VOC's <annotation>")
    try:
        size = (_number(root, "size/width"), _number(root, "size/height"))
    except ValueError:
        size = None
    return [_box(element) for element in root.findall("object")], size


def _box(element: ElementTree.Element) -> Box:
    name, corners = (element.findtext("name") or "").strip(), element.find("bndbox")
    if name and corners is not None:
        try:
            x1, y1 = _number(corners, "xmin"), _number(corners, "ymin")
            return Box(name, x1, y1, _number(corners, "xmax"), _number(corners, "ymax"))
        except ValueError:
            pass
    return Box(name, dropped=MALFORMED)


def _number(element: ElementTree.Element, path: str) -> float:
    return number(element.findtext(path))
