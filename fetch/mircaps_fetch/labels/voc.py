"""Pascal VOC: one XML file per image. Corners are taken as written, as labelling tools write them."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from xml.etree import ElementTree

from mircaps_core.report import Report
from mircaps_fetch.labels.model import (
    MALFORMED,
    NO_OPTIONS,
    Box,
    Labelled,
    LabelledImage,
    ReadOptions,
    classes_of,
    note_unread,
    number,
)
from mircaps_fetch.labels.pairing import beside_images, images_in, read_pairs
from mircaps_fetch.tree import Member, Unreadable

_KNOWN = {"name", "bndbox", "pose", "truncated", "difficult", "occluded"}
_KNOWN |= {"object", "folder", "filename", "path", "source", "owner", "size", "segmented"}


def label_files(members: Sequence[Member]) -> list[Member]:
    return [member for member in members if member.suffix == ".xml"]


def find_voc(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    return beside_images(members, ".xml")


def read_voc(members: Sequence[Member], report: Report, options: ReadOptions = NO_OPTIONS) -> Labelled:
    files, fields = label_files(members), set[str]()

    def read(image: LabelledImage, label: Member) -> None:
        image.boxes, image.declared_size = parse_annotation(label.read(), fields)

    images = read_pairs(images_in(members), files, read, report)
    note_unread(report, "the VOC files", fields - _KNOWN)
    return Labelled("voc", images, classes_of(images), files=files)


def parse_annotation(data: bytes, fields: set[str]) -> tuple[list[Box], tuple[float, float] | None]:
    """The boxes, and the image size that the file declares. `fields` gains those that it and its objects have."""
    if not (data := data.strip(b" \r\n\t")):
        raise Unreadable("it has no XML, as a failed save leaves it")
    root = _root_of(data)
    if root.tag != "annotation":
        raise Unreadable(f"its root is <{root.tag}>, not Pascal VOC's <annotation>")
    try:
        size = (_number(root, "size/width"), _number(root, "size/height"))
    except ValueError:
        size = None
    objects = root.findall("object")
    fields.update(field.tag for element in (root, *objects) for field in element if len(field) or field.text)
    return list(map(_box, objects)), size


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


def _root_of(data: bytes) -> ElementTree.Element:
    with _parsing(data):
        # Tools on Chinese Windows write paths in GBK and declare nothing; the boxes are ASCII all the same.
        return ElementTree.fromstring(data.decode(errors="replace") if data.startswith(b"<annotation") else data)


def elements_of(data: bytes) -> Iterator[ElementTree.Element]:
    """Each as it ends, so that the caller can clear it and a large file never exists as a whole tree."""
    with _parsing(data):
        for _, element in ElementTree.iterparse(io.BytesIO(data.lstrip(b" \r\n\t"))):
            yield element


@contextmanager
def _parsing(data: bytes) -> Iterator[None]:
    if b"<!ENTITY" in data.replace(b"\0", b""):
        raise Unreadable("its XML declares entities, which can swell without bound and which no labelling tool writes")
    try:
        yield
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise Unreadable(f"not valid XML: {error}") from None
