"""What every reader takes and returns: a tree of files, and its images with their label rows, as given."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from mircaps_core.lenient_json import decode_json
from mircaps_core.licences import UNKNOWN, own_licence
from mircaps_core.masks import Rle
from mircaps_core.printable import first_few
from mircaps_core.report import Report
from mircaps_core.splits import split_named_in
from mircaps_fetch.tree import Member

MALFORMED = "box dropped: malformed row"
CROWD = "box dropped: marks a crowd"
NO_AREA = "box dropped: a point, a line or another shape that is not read"
IGNORED = "box dropped: marks an area to ignore"
EMPTY_MASK = "box dropped: its mask is empty"
UNNAMED_CLASS = "box dropped: its class id has no name"

# The class of boxes that come without one.
OBJECT = "object"

# Each is x and y in turn, in the same unit as the corners of its box.
Polygons = Sequence[Sequence[float]]
# COCO's `segmentation`, or its JSON, or a function that makes it. The last two wait until the box is known to be kept.
Segmentation = Polygons | Rle | msgspec.Raw | Callable[[], Rle]


class Box(msgspec.Struct, gc=False):
    """One row of a label file, as corners. A row that is no usable box stays, so that later rows keep their index."""

    class_name: str
    x1: float = math.nan
    y1: float = math.nan
    x2: float = math.nan
    y2: float = math.nan
    dropped: str = ""  # the reason, as the report words it
    mask: Segmentation | None = None
    captions: Sequence[str] = ()
    number: int | str | None = None  # its id in the label file, which caption files may use


class LabelledImage(msgspec.Struct, gc=False):
    member: Member
    boxes: list[Box] | None = None  # None: nobody labelled it. Empty: it has no objects.
    normalised: bool = False  # corners are fractions of the frame, not pixels
    declared_size: tuple[float, float] | None = None  # the frame that the label file says its boxes are in
    dropped: str = ""  # the reason; it stays listed, so that its captions cannot land on a namesake
    renamed: str = ""  # a file name to store it under, in place of its own
    number: str = ""  # its id in the label file, which caption files may use
    license: str = UNKNOWN
    attribution: str = ""
    metadata: dict[str, Any] | None = None
    captions: Sequence[str] = ()
    split: str = ""  # the input's own, as it spells it


@dataclass
class Labelled:
    format: str
    images: list[LabelledImage]
    # Every class that the source labels, used or not.
    classes: list[str] = field(default_factory=list)
    # The class that each number in the label files stands for.
    class_numbers: dict[str, str] = field(default_factory=dict)
    # The files that were read, beside the images. The summary names the others.
    files: Sequence[Member] = ()
    # Who drew the boxes and masks: the `source`'s people, or a `model`.
    origin: str = "source"


@dataclass(frozen=True)
class Workspace:
    """Where images that lie inside other files wait until they are stored."""

    directory: Path
    # The source's stored files, by SHA-256. A video whose frames are all there is not decoded again.
    stored: Callable[[], Mapping[str, str]] = dict

    @property
    def images(self) -> Path:
        return self.directory / "unpacked"


@dataclass(frozen=True)
class ReadOptions:
    """What the user said about the labels."""

    # For ids that no file names.
    class_names: Mapping[str, str] = field(default_factory=dict)
    columns: Mapping[str, str] = field(default_factory=dict)
    bbox_format: str | None = None
    # Whether the user named the format or the label files, so that a doubtful file is meant as labels.
    named: bool = False
    region_captions: Sequence[Member] = ()
    # Files that the user gave as captions or metadata, which are no labels.
    given: Sequence[Member] = ()
    fps: float | None = None
    workspace: Workspace = field(default_factory=lambda: Workspace(Path("work")))
    # A dataset card's `features`, and the `datasets` objects that members of these paths stand for.
    features: Any = None
    datasets: Mapping[str, Any] = field(default_factory=dict)


NO_OPTIONS = ReadOptions()


def note_unread(report: Report, where: str, names: Iterable[str], option: str = "") -> None:
    """Name columns or fields that may hold labels or captions, with the option that reads them if there is one."""
    if listed := sorted(set(names)):
        shown = first_few([name[:200] for name in listed], 12)
        report.note_once(f"Not read{where and f' in {where}'}: {shown}." + (f" To read: {option}" if option else ""))


def first_and_count(files: Sequence[Member]) -> str:
    return files[0].path + f" and {len(files) - 1:,} more like it" * (len(files) > 1)


def number(text: str | None) -> float:
    """With a decimal point or comma. Raises ValueError."""
    return float((text or "").replace(",", "."))


def box_around(class_name: str, points: Sequence[float]) -> Box:
    """`points` are x and y in turn."""
    if not points or len(points) % 2 or not all(map(math.isfinite, points)):
        return Box(class_name, dropped=MALFORMED)
    return Box(class_name, min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2]))


def turned_box(class_name: str, x: float, y: float, width: float, height: float, degrees: float) -> Box:
    """The upright box around one that is turned about its centre. CVAT writes it as it was before the turn."""
    if degrees:
        cos, sin = (abs(function(math.radians(degrees))) for function in (math.cos, math.sin))
        wide, high = width * cos + height * sin, width * sin + height * cos
        x, y, width, height = x + (width - wide) / 2, y + (height - high) / 2, wide, high
    return Box(class_name, x, y, x + width, y + height)


def classes_of(images: Iterable[LabelledImage]) -> list[str]:
    """For formats that have no list of their classes."""
    boxes = (box for image in images for box in image.boxes or ())
    return sorted({box.class_name for box in boxes if box.dropped not in (NO_AREA, IGNORED)} - {""})


def same_on_each_box(images: Iterable[Sequence[Box]]) -> bool | None:
    """Whether the boxes of an image all have the same captions, which are then the image's. None: nothing shows it."""
    verdict = None
    for boxes in images:
        said: dict[tuple[float, ...], set[str]] = {}
        for box in boxes:
            said.setdefault((box.x1, box.y1, box.x2, box.y2), set()).update(box.captions)
        if len(said) > 1 and any(said.values()):
            if len(set(map(frozenset, said.values()))) > 1:
                return False
            verdict = True
    return verdict


def uploader_note(licence: str) -> str:
    return f"The uploader states {licence!r}, but may not own the images; only --license counts."


def set_fact(image: LabelledImage, name: str, values: list[str]) -> None:
    """`license` and `attribution` set those; anything else goes into the image's `metadata`."""
    value = "; ".join(values)
    if name == "split" and split_named_in(values[0]):
        image.split = values[0]
    if name in ("license", "licence"):
        image.license = " AND ".join(sorted(set(map(own_licence, values)) - {UNKNOWN})) or image.license
    elif name == "attribution":
        image.attribution = value
    else:
        facts: Any = None
        if name == "metadata":
            with suppress(ValueError):
                facts = decode_json(value.encode())
        image.metadata = (image.metadata or {}) | (facts if isinstance(facts, dict) else {name: value})
