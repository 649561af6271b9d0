"""Which label file belongs to which image."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Generic, TypeVar

from mircaps_core.images.reading import IMAGE_SUFFIXES
from mircaps_core.report import Report
from mircaps_fetch.labels.model import Picture
from mircaps_fetch.tree import Member, Unreadable

MISSING_LABEL = "image dropped: no label file"
MISSING_IMAGE = "label skipped: its image is missing"
# LabelMe's files hold their image too.
LARGEST_LABEL = 50_000_000

T = TypeVar("T")

_ROLE_DIRECTORIES = frozenset(
    [
        "images",
        "image",
        "imgs",
        "img",
        "jpegimages",
        "images",
        "photos",
        "frames",
        "labels",
        "label",
        "annotations",
        "annotation",
        "anns",
        "ann",
        "xml",
        "xmls",
        "txt",
        "yolo",
        "voc",
    ]
)
_MASK_DIRECTORIES = ("segmentationclass", "segmentationobject")


def folded(name: str) -> str:
    """Equal for names that differ only in letter case or in how accents are stored."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def images_in(members: Sequence[Member]) -> list[Member]:
    return [
        member
        for member in members
        if member.suffix in IMAGE_SUFFIXES and not member.directory.lower().endswith(_MASK_DIRECTORIES)
    ]


@lru_cache(maxsize=4096)
def place_of(directory: str) -> tuple[str, ...]:
    """`train/images`, `images/train` and `labels/train` are the same place."""
    parts = folded(directory).split("/")
    return tuple(
        "val" if part in ("valid", "validation") else part for part in parts if part and part not in _ROLE_DIRECTORIES
    )


class Namesakes(Generic[T]):
    """Finds files of one name by their directories. The frames of a thousand clips may all be named 0001.jpg."""

    def __init__(self, directory_of: Callable[[T], str]) -> None:
        self._directory_of = directory_of
        self._by_part: dict[str, dict[str, list[T]]] = {}

    def placed_in(self, parts: Iterable[str], name: str, namesakes: Sequence[T]) -> list[T] | None:
        """Those whose place has each of these parts that any of theirs has; None if none has any."""
        if name not in self._by_part:
            self._by_part[name] = defaultdict(list)
            for each in namesakes:
                for part in set(place_of(self._directory_of(each))):
                    self._by_part[name][part].append(each)
        holders = self._by_part[name]
        if not (known := holders.keys() & set(parts)):
            return None
        fewest = min((holders[part] for part in known), key=len)
        return [each for each in fewest if known.issubset(place_of(self._directory_of(each)))]


def pair(images: Sequence[Member], labels: Sequence[Member]) -> list[Member | None]:
    """For each image, the label file with its stem in its place.

    A stem that only one image and one label have pairs across places too, unless the image's place has
    labels of its own: then its label is simply missing.
    """
    by_stem = defaultdict(list)
    for label in labels:
        by_stem[folded(label.stem)].append(label)
    by_place = defaultdict(list)
    for label in labels:
        by_place[place_of(label.directory), folded(label.stem)].append(label)
    namesakes: dict[str, int] = defaultdict(int)
    paired: list[Member | None] = []
    for image in images:
        place, stem = place_of(image.directory), folded(image.stem)
        namesakes[stem] += 1
        found = by_place.get((place, folded(image.name))) or by_place.get((place, stem)) or []
        exact = [label for label in found if label.stem == image.stem] if len(found) > 1 else []
        paired.append(next(iter(exact or found), None))
    labelled_places = {place_of(image.directory) for image, label in zip(images, paired, strict=True) if label}
    for at, image in enumerate(images):
        if not paired[at] and place_of(image.directory) not in labelled_places:
            stem = folded(image.stem)
            if namesakes[stem] == 1 and len(by_stem.get(stem, ())) == 1:
                paired[at] = by_stem[stem][0]
    return paired


def read_pairs(
    images: Sequence[Member], labels: Sequence[Member], read: Callable[[Picture, Member], None], report: Report
) -> list[Picture]:
    """`read(image, label)` fills in each image that has a label file; whatever has no partner is reported."""
    # Made first, so that none lies among the boxes, whose memory can then be given back whole: 300 MB at full size.
    result, used = [Picture(image) for image in images], set()
    for image, label in zip(result, pair(images, labels), strict=True):
        if label is None:
            image.dropped = MISSING_LABEL
            continue
        if label.path in used:
            report.add("image kept: it shares its label file with a namesake", image.member.path, label.path)
        used.add(label.path)
        try:
            if label.size > LARGEST_LABEL:
                raise Unreadable(f"it is over {LARGEST_LABEL:,} bytes, the limit for one image's labels")
            read(image, label)
        except Unreadable as error:
            report.add("label skipped: unreadable", label.path, str(error))
            image.dropped = "image dropped: its label file is unreadable"
    for label in labels:
        if label.path not in used:
            report.add(MISSING_IMAGE, label.path)
    return result
