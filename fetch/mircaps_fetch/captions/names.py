"""Which image a name in a caption file means, or why a caption finds none."""

import re
from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.columns import Column, Indices, distinct, numbers, positions, runs, texts
from mircaps_core.images.reading import IMAGE_SUFFIXES
from mircaps_core.splits import without_roboflow_suffix
from mircaps_fetch.labels.model import LabelledImage
from mircaps_fetch.labels.pairing import Namesakes, folded, place_of
from mircaps_fetch.tables.headers import IMAGE_EXTENSIONS


class Miss(IntEnum):
    """Stands where a position would, for a caption that has none."""

    UNKNOWN_IMAGE = -1
    SEVERAL_IMAGES = -2
    IMAGE_DROPPED = -3
    NO_KEY = -4
    NO_SUCH_BOX = -5
    SEVERAL_BOXES = -6
    OTHER_CATEGORY = -7
    BOX_DROPPED = -8
    ORDER_UNKNOWN = -9


# Stored with each unmatched caption, so their wording stays.
REASONS = {
    Miss.UNKNOWN_IMAGE: "no picture has that name",
    Miss.SEVERAL_IMAGES: "several pictures have that name",
    Miss.IMAGE_DROPPED: "its picture was dropped",
    Miss.NO_KEY: "its box key is missing or not a number",
    Miss.NO_SUCH_BOX: "the picture has no such box",
    Miss.SEVERAL_BOXES: "it fits several boxes",
    Miss.OTHER_CATEGORY: "its category is not that box's",
    Miss.BOX_DROPPED: "its box was dropped",
    Miss.ORDER_UNKNOWN: "the order of the boxes that it counts is unknown",
}


IMAGE_SUFFIX = rf"(?i)\.({IMAGE_EXTENSIONS})$"

_CAPTION_NUMBER = re.compile(r"#\d+$")
# A key without any of this is an image's name or stem, or names none.
_NOT_PLAIN = rf"[^ -~]|[/\\#]|{IMAGE_SUFFIX}"
_UNDECIDED = Miss.SEVERAL_IMAGES

# Keys in lower case, and for each its image or _UNDECIDED. The last is for a key that is not among them.
_Table = tuple[Column, Indices]


class ImageNames:
    """Finds images by path, file name or stem, whatever the letter case. It never chooses among namesakes.

    `contents` are equal for images with equal bytes, and `ids` are the image ids; both are "" where unknown.
    """

    def __init__(self, images: Sequence[LabelledImage], contents: Sequence[str], ids: Sequence[str]) -> None:
        self._images, self._contents, self._ids = images, contents, ids
        self._namesakes = Namesakes[int](lambda at: images[at].member.directory)

    def find_all(self, keys: Column, within: str = "", by_number: bool = False) -> Indices:
        """`find` for each row. Keys that are an image's own name or stem never become Python strings."""
        heads, run = runs(keys)
        names, owners = self._name_table
        found = owners[positions(lower := pc.ascii_lower(heads), names)]
        if len(rest := lower.filter(no_name := found == Miss.UNKNOWN_IMAGE)):
            stems, owners = self._stem_table
            odd = pc.match_substring_regex(rest, _NOT_PLAIN + r"|^\d+$" * by_number)
            found[no_name] = np.where(numbers(odd), _UNDECIDED, owners[positions(rest, stems)])
        undecided = found != Miss.UNKNOWN_IMAGE if within else found == _UNDECIDED
        others, codes = distinct(heads.filter(undecided))
        found[undecided] = np.array([self.find(key, within, by_number) for key in others], np.int64)[codes]
        return found[run]

    def find(self, key: str, within: str = "", by_number: bool = False) -> int:
        """The image's position, or a Miss. `by_number`: the key may be a COCO id."""
        found = self._by_name.get(folded(key))
        if found and len(found) == 1 and not within:
            return found[0]
        path = _CAPTION_NUMBER.sub("", key.replace("\\", "/"))
        directory, _, name = path.rpartition("/")
        found = self._by_name.get(folded(name)) or self._by_id.get(key) or self._by_stem(folded(name))
        if len(found) > 1 and directory:
            found = self._namesakes.placed_in(place_of(directory), folded(name), found) or found
        if by_number and name.isdecimal():
            found = sorted({*found, *self._by_number.get(name.lstrip("0"), ())})
        found = [at for at in found if self._images[at].member.path.startswith(within)]
        if directory and key not in self._by_id:
            found = self._in_directory(found, directory)
        if len(found) > 1:
            found = [at for at in found if f"/{self._images[at].member.path}".endswith(f"/{path}")] or found
        if len(found) > 1 and not directory:
            found = [at for at in found if self._images[at].member.path == path] or found
        if len({self._contents[at] or at for at in found}) > 1:
            return Miss.SEVERAL_IMAGES
        return found[0] if found else Miss.UNKNOWN_IMAGE

    def _in_directory(self, found: list[int], directory: str) -> list[int]:
        """Directories that the tree lacks are from another machine and say nothing; the others have to fit."""
        written = set(place_of(directory)) & self._directories
        places = {at: set(place_of(self._images[at].member.directory)) for at in found}
        fitting = [at for at in found if written <= places[at]]
        return [at for at in fitting if written == places[at]] or fitting

    def _by_stem(self, name: str) -> list[int]:
        stem, dot, suffix = name.rpartition(".")
        stem = stem if dot + suffix in IMAGE_SUFFIXES else name
        # A name with another Roboflow hash is another upload or an augmented copy, so it finds nothing.
        return self._stems.get(stem) or self._stems_before_export.get(stem) or []

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        by_name = defaultdict(list)
        for at, image in enumerate(self._images):
            for name in {folded(image.member.name), folded(image.renamed)} - {""}:
                by_name[name].append(at)
        return by_name

    @cached_property
    def _name_table(self) -> _Table:
        own = [image.member.path.rpartition("/")[2] for image in self._images]
        renamed = [at for at, image in enumerate(self._images) if image.renamed and image.renamed != own[at]]
        own += [self._images[at].renamed for at in renamed]
        names = pc.ascii_lower(texts(own)) if "".join(own).isascii() else texts(list(map(folded, own)))
        return _look_up_table(names, np.concatenate([np.arange(len(self._images)), np.array(renamed, np.int64)]))

    @cached_property
    def _stem_table(self) -> _Table:
        names, owners = self._name_table
        stems = pc.replace_substring_regex(names, r"\.[^.]*$|^[^.]*$", "")
        exported = stems.filter(pc.match_substring(stems, ".rf.")).to_pylist()
        former = texts(list(map(without_roboflow_suffix, exported)))
        owners = np.append(owners[:-1], np.full(len(former), _UNDECIDED))
        return _look_up_table(pa.concat_arrays([stems, former]), owners)

    @cached_property
    def _directories(self) -> set[str]:
        return {part for image in self._images for part in place_of(image.member.directory)}

    @cached_property
    def _stems(self) -> dict[str, list[int]]:
        stems: dict[str, list[int]] = defaultdict(list)
        for name, own in self._by_name.items():
            stems[name.rpartition(".")[0]] += own
        return stems

    @cached_property
    def _stems_before_export(self) -> dict[str, list[int]]:
        stems: dict[str, list[int]] = defaultdict(list)
        for stem, own in self._stems.items():
            if ".rf." in stem:
                stems[without_roboflow_suffix(stem)] += own
        return stems

    @cached_property
    def _by_id(self) -> dict[str, list[int]]:
        return {image_id: [at] for at, image_id in enumerate(self._ids) if image_id}

    @cached_property
    def _by_number(self) -> dict[str, list[int]]:
        numbers = defaultdict(list)
        for at, image in enumerate(self._images):
            if (number := image.number or image.member.stem).isdecimal():
                numbers[number.lstrip("0")].append(at)
        return numbers


def _look_up_table(keys: Column, owners: Indices) -> _Table:
    codes = numbers(keys.dictionary_encode().indices)
    return keys, np.append(np.where(np.bincount(codes)[codes] == 1, owners, _UNDECIDED), Miss.UNKNOWN_IMAGE)
