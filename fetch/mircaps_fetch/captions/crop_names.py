"""Region captions keyed by the name of a crop file, such as `street_3.jpg` or `street_person_3.jpg`."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from mircaps_core.images.reading import IMAGE_SUFFIXES
from mircaps_fetch.captions.misses import Miss

_SEPARATOR = re.compile(r"[_#.-]")
_FILLER = r"(?:crop|region|box|bbox|obj|object|roi|det|id|idx)"
_WORDS = r"[^\W\d_]+(?:[ _-][^\W\d_]+){0,3}"
_TAILS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?:{_FILLER}[_-]?)?(?P<index>\d{{1,9}})(?:[_-]{_FILLER})?",
        rf"(?:{_FILLER}[_-]?)?(?P<index>\d{{1,9}})[_-](?:class|cls)[_-]?(?P<category>\d+)",
        rf"(?:class|cls)[_-]?(?P<category>\d+)[_-](?:{_FILLER}[_-]?)?(?P<index>\d{{1,9}})",
        rf"(?:{_FILLER}[_-]?)?(?P<index>\d{{1,9}})[_-](?P<category>{_WORDS})",
        rf"(?:{_FILLER}[_-])?(?P<category>{_WORDS}?)(?:[_-]{_FILLER})?[_-]?(?P<index>\d{{1,9}})",
        rf"(?:{_FILLER}[_-])?(?P<bbox>\d+(?:[_-]\d+){{3}})",
    )
]
_LONGEST_TAIL = 80


@dataclass(frozen=True)
class CropName:
    image: int
    index: str = ""
    category: str = ""
    bbox: str = ""


def parse_crop_name(name: str, find_image: Callable[[str], int], is_class: Callable[[str], bool]) -> CropName:
    """Split the name where the start names an image and the rest a box. Two such places make it ambiguous."""
    stem, dot, suffix = name.rpartition(".")
    stem = stem if dot + suffix.lower() in IMAGE_SUFFIXES else name
    readings = set()
    for separator in _SEPARATOR.finditer(stem, max(0, len(stem) - _LONGEST_TAIL)):
        rest = stem[separator.end() :]
        if not (tail := next(filter(None, (pattern.fullmatch(rest) for pattern in _TAILS)), None)):
            continue
        parts = tail.groupdict()
        category = parts.get("category", "")
        if category and not category.isdecimal():
            # Names with spaces are saved with underscores.
            category = next(filter(is_class, (category, category.replace("_", " "))), "")
            if not category:
                continue
        if (image := find_image(stem[: separator.start()])) != Miss.UNKNOWN_IMAGE:
            readings.add(CropName(image, parts.get("index", ""), category, re.sub("[_-]", " ", parts.get("bbox", ""))))
    if len(readings) == 1:
        return readings.pop()
    return CropName(Miss.SEVERAL_IMAGES if readings else Miss.UNKNOWN_IMAGE)
