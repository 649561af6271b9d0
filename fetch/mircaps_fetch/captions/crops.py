"""Which image and box the file name of a crop means, as `street_person_3.jpg` does."""

import re
from collections.abc import Callable
from functools import cache
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from mircaps_core.columns import Column, Indices, numbers, runs, texts
from mircaps_fetch.captions.names import IMAGE_SUFFIX, Miss

_ALL_BUT_SEPARATORS = bytes(range(256)).translate(None, b"_#.-")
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


class _BoxKeys(NamedTuple):
    number: str = ""
    category: str = ""
    bbox: str = ""


def parse_crop_names(
    names: Column, find_images: Callable[[Column], Indices], is_class: Callable[[str], bool]
) -> tuple[Indices, dict[str, Column]]:
    """Each name's image or a Miss, and the keys that any of the names holds.

    A name is split where the start names an image and the rest a box. Two such places make it ambiguous.
    """
    codes = {_BoxKeys(): 0}

    @cache
    def code_of(tail: str) -> int:
        return codes.setdefault(_box_keys(tail, is_class), len(codes))

    names, run = runs(names)
    heads = stems = pc.replace_substring_regex(names, IMAGE_SUFFIX, "")
    rows, lengths = np.arange(len(stems)), numbers(pc.utf8_length(stems))
    images, boxes = np.full(len(stems), Miss.UNKNOWN_IMAGE, np.int64), np.zeros(len(stems), np.int64)
    ambiguous = np.zeros(len(stems), bool)
    # Each round cuts all names at one more separator from the end.
    while len(rows):
        heads = pc.ascii_rtrim(heads, _ALL_BUT_SEPARATORS)
        cuts = numbers(pc.utf8_length(heads))
        left = (cuts > 0) & (lengths[rows] - cuts < _LONGEST_TAIL)
        rows, cuts, heads = rows[left], cuts[left], pc.utf8_slice_codeunits(heads.filter(left), 0, -1)
        image = find_images(heads)
        at = np.flatnonzero(image != Miss.UNKNOWN_IMAGE)
        named = zip(stems.take(rows[at]).to_pylist(), cuts[at].tolist(), strict=True)
        box = np.array([code_of(stem[cut:]) for stem, cut in named], np.int64)
        own, image, box = rows[at[box > 0]], image[at[box > 0]], box[box > 0]
        ambiguous[own] |= (boxes[own] > 0) & ((images[own] != image) | (boxes[own] != box))
        images[own], boxes[own] = image, box
    images[ambiguous], boxes[ambiguous] = Miss.SEVERAL_IMAGES, 0
    used = np.bincount(boxes, minlength=len(codes)) > 0
    columns = zip(("index", "category", "bbox"), zip(*codes, strict=True), strict=True)
    return images[run], {key: texts(own).take(boxes[run]) for key, own in columns if any(compress(own, used))}


def _box_keys(tail: str, is_class: Callable[[str], bool]) -> _BoxKeys:
    """All empty if the tail names no box."""
    match = next(filter(None, (pattern.fullmatch(tail) for pattern in _TAILS)), None)
    parts = match.groupdict() if match else {}
    category = parts.get("category", "")
    if category and not category.isdecimal():
        # Names with spaces are saved with underscores.
        category = next(filter(is_class, (category, category.replace("_", " "))), "")
        if not category:
            return _BoxKeys()
    return _BoxKeys(parts.get("index", ""), category, re.sub("[_-]", " ", parts.get("bbox", "")))
