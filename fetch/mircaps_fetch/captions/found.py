"""The captions that an input brings along: in its labels, in a text file for each image, or in a well-known file."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from mircaps_core.columns import texts
from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch.captions.join import Captions, FileCaptions, Joined, JoinOptions, find_images
from mircaps_fetch.captions.names import Miss
from mircaps_fetch.captions.reading import LONGEST_CAPTION, CaptionFile, CaptionRows, read_captions
from mircaps_fetch.captions.targets import Targets
from mircaps_fetch.labels.model import Labelled, ReadOptions, first_and_count, note_unread
from mircaps_fetch.labels.pairing import beside_images, images_in, is_meant, pair
from mircaps_fetch.tables.cells import JSON_SUFFIXES
from mircaps_fetch.tree import Member, Unreadable

Level = Literal["image", "region"]

# JSON files that are read unasked, by words that they hold: COCO's, Karpathy's, LLaVA's, RefCOCO's, Visual Genome's.
_KNOWN_FILES: tuple[tuple[Level, tuple[bytes, ...]], ...] = (
    ("region", (b'"ref_id"', b'"ann_id"', b'"sentences"')),
    ("region", (b'"regions"', b'"phrase"')),
    ("image", (b'"images"', b'"annotations"', b'"image_id"', b'"caption"')),
    ("image", (b'"images"', b'"sentences"', b'"raw"')),
    ("image", (b'"conversations"', b'"gpt"', b'"image')),
    ("image", (b'"messages"', b'"assistant"', b'"image')),
)
_ROWS_OF_NUMBERS = re.compile(r"(?:[-+\d.,e]++\s++){4,}+[-+\d.,e]*+")
_WRAPPED_LINE = re.compile(r"(?<=[a-z,])\r?\n(?=[a-z])")


def captions_of(
    members: Sequence[Member],
    labelled: Labelled,
    given: Sequence[FileCaptions],
    facts: Sequence[Member],
    options: ReadOptions,
    report: Report,
) -> list[Captions]:
    """The `given` files, the captions in the labels, and those that lie among the `members` unless others are given.

    Call it before the boxes are stored. `facts` are the files of metadata.
    """
    taken = {image.member.path for image in labelled.images} | {file.path for file in labelled.files}
    files = [each.file for each in given]
    own = [file.member for file in files] + list(facts)
    left = [each for each in members if each.path not in taken and not any(map(each.is_same, own))]
    images = [image.member for image in labelled.images]
    levels = {file.level for file in files}
    sources: list[Captions] = [replace(each, file=_with_other_uses(each.file, files, facts)) for each in given]
    sources += _in_labels(labelled)
    if not left:
        return sources

    from mircaps_fetch.captions.unread import name_unread
    from mircaps_fetch.labels.yolo import caption_texts

    beside = caption_texts(beside_images([*images, *left], ".txt")) + beside_images([*images, *left], ".caption")
    if beside and "image" in levels:
        note_unread(report, "", [first_and_count(beside)], "add again without --captions")
    elif beside:
        sources.append(_in_text_files(images, beside, report))
    per_image = {file.path for suffix in JSON_SUFFIXES for file in beside_images([*images, *left], suffix)}
    joining = JoinOptions(options.columns, bbox_format=options.bbox_format)
    done = {file.path for file in beside}
    for file in left:
        level = _known_level(file) if file.suffix in JSON_SUFFIXES and file.path not in per_image else None
        if level and level not in levels and (level == "image" or labelled.format != "images"):
            sources.append(_FoundFile(CaptionFile(file, level, f"file:{file.name}"), joining))
            done.add(file.path)
    name_unread([each for each in left if each.path not in done], labelled, bool(images_in(members)), options, report)
    return sources


def _with_other_uses(file: CaptionFile, given: Sequence[CaptionFile], facts: Sequence[Member]) -> CaptionFile:
    uses = {each.level for each in given if each.member.is_same(file.member)} - {file.level}
    return replace(file, also=frozenset({*uses, *["metadata"] * any(map(file.member.is_same, facts))}))


def _known_level(file: Member) -> Level | None:
    with suppress(Unreadable):
        data = file.read().replace(b"\0", b"")
        # A COCO file with boxes holds labels.
        if b'"bbox"' not in data or b'"ref_id"' in data:
            return next((level for level, words in _KNOWN_FILES if all(word in data for word in words)), None)
    return None


@dataclass(frozen=True)
class _FoundFile(FileCaptions):
    """COCO ships the captions of all its splits together, so one about none of these images is passed over."""

    def join(self, targets: Targets, report: Report) -> Joined:
        try:
            rows = read_captions(self.file, self.options.columns)
            if "image" in rows.keys and (find_images(rows, targets) == Miss.UNKNOWN_IMAGE).all():
                report.add("file skipped: its captions are of none of these images", self.file.member.path)
                return _Placed(self.file).join(targets, report)
            report.notes.append(f"Captions were read from {self.file.member.path}.")
            return self.join_rows(rows, targets, report)
        except MircapsError as error:
            raise MircapsError(f"{error} To add the images without this file, move it out of the input.") from None


@dataclass
class _Placed:
    """Captions whose image, and whose row among that image's labels, came with them."""

    file: CaptionFile
    _names: list[str] = field(default_factory=list)
    _images: list[int] = field(default_factory=list)
    _rows: list[int] = field(default_factory=list)
    captions: list[str] = field(default_factory=list)

    def add(self, name: str, image: int, caption: str, row: int = 0) -> None:
        if (size := len(caption.encode())) > LONGEST_CAPTION:
            raise MircapsError(f"{name} has a caption of {size:,} bytes; the limit is {LONGEST_CAPTION:,}.")
        self._names.append(name)
        self._images.append(image)
        self._rows.append(row)
        self.captions.append(caption)

    def join(self, targets: Targets, report: Report) -> Joined:
        images, keys = np.array(self._images, np.int64), {"image": texts(self._names)}
        aspects = pa.nulls(len(images), pa.string())
        rows = CaptionRows(self.file, keys, {}, np.arange(len(images)), texts(self.captions), aspects)
        if self.file.level == "image":
            return Joined(rows, images)
        keys["index"] = texts(list(map(str, self._rows)))
        return Joined(rows, images, targets.rows.offsets[images] + np.array(self._rows, np.int64))


def _in_labels(labelled: Labelled) -> Iterator[Captions]:
    file = CaptionFile(Member(labelled.format, 0, "", ""), "image", f"labels:{labelled.format}")
    of_images, of_boxes = _Placed(file), _Placed(replace(file, level="region"))
    for at, image in enumerate(labelled.images):
        for caption in image.captions:
            of_images.add(image.member.path, at, caption)
        for row, box in enumerate(image.boxes or ()):
            for caption in box.captions:
                of_boxes.add(image.member.path, at, caption, row)
    return (each for each in (of_images, of_boxes) if each.captions)


def _in_text_files(images: Sequence[Member], files: Sequence[Member], report: Report) -> Captions:
    """Each line is a caption, unless a sentence plainly runs on in the next."""
    placed = _Placed(CaptionFile(files[0], "image", f"file:*{files[0].suffix}"))
    for suffix in sorted({file.suffix for file in files}):
        own, rivals = [file for file in files if file.suffix == suffix], defaultdict(list)
        for at, file in enumerate(pair(images, own)):
            rivals[file].append(at)
        for file in own:
            try:
                text = file.text().strip()
            except Unreadable as error:
                report.add("caption file skipped: unreadable", file.path, str(error))
                continue
            if _ROWS_OF_NUMBERS.fullmatch(text):
                report.add("caption file skipped: it holds rows of numbers, among files of words", file.path)
                continue
            alike = [images[at] for at in rivals[file]]
            meant = [at for at in rivals[file] if len(alike) == 1 or is_meant(images[at], alike, file)]
            lines = (_WRAPPED_LINE.sub(" ", text) if text[:1].isupper() else text).splitlines()
            for line in [line for line in lines if line.strip()] or [""]:
                placed.add(file.path, meant[0] if meant else Miss.SEVERAL_IMAGES if alike else Miss.UNKNOWN_IMAGE, line)
    return placed
