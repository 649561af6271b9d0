"""Joining caption rows to images and boxes. What cannot be joined for certain is kept aside."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.categories import category_of
from mircaps_core.columns import Column, Indices, distinct, joined, numbers, texts
from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch.captions.boxes import Counting, rows_by_coordinates, rows_by_index, rows_by_number
from mircaps_fetch.captions.crops import parse_crop_names
from mircaps_fetch.captions.names import Miss
from mircaps_fetch.captions.reading import CaptionFile, CaptionRows, read_captions
from mircaps_fetch.captions.targets import StatedCategories, Targets
from mircaps_fetch.tables.headers import ROWS_SAMPLED, coordinates_in

_BOX_KEYS = ("crop", "index", "annotation", "bbox", "x", "y", "width", "height", "right", "bottom", "category")


@dataclass(frozen=True)
class JoinOptions:
    columns: Mapping[str, str] = field(default_factory=dict)
    counting: Counting = field(default_factory=Counting)
    bbox_format: str | None = None


@dataclass
class Joined:
    """For each record of `rows`: its image or a Miss, and for a region its label row or a Miss."""

    rows: CaptionRows
    image: Indices
    label_row: Indices | None = None
    # Something that a user of these captions should know, for each record or for all.
    note: Column | str | None = None

    def keys_as_text(self, records: Indices) -> tuple[Column, Column | str]:
        """What these records gave for the image, and for the box."""
        keys = {meaning: column.take(records) for meaning, column in self.rows.keys.items()}
        given = [meaning for meaning in _BOX_KEYS if meaning in keys and self.label_row is not None]
        parts = [part for meaning in given for part in (f" {meaning}=", keys[meaning])]
        return keys.get("image", keys.get("crop")), pc.utf8_ltrim_whitespace(joined(*parts)) if parts else ""


class Captions(Protocol):
    """Anything that can say which image or box each of its captions belongs to."""

    def join(self, targets: Targets, report: Report) -> Joined: ...


@dataclass(frozen=True)
class FileCaptions:
    """A caption file whose keys refer to the labels that come with the images."""

    file: CaptionFile
    options: JoinOptions = field(default_factory=JoinOptions)

    def join(self, targets: Targets, report: Report) -> Joined:
        return self.join_rows(read_captions(self.file, self.options.columns), targets, report)

    def join_rows(self, rows: CaptionRows, targets: Targets, report: Report) -> Joined:
        report.notes += rows.notes
        if rows.passed_over:
            names = rows.keys["image" if "image" in rows.keys else "crop"].take(rows.passed_over)
            report.add_all("row skipped: its text is in a column that was not read", names, self.file.member.path)
        if self.file.level == "region":
            return join_regions(rows, targets, self.options, report)
        if (
            "image" not in rows.keys
            or rows.headers.get("index") == "boxindex"
            or rows.headers.get("annotation") == "annid"
            or _has_coordinates(rows)
        ):
            raise MircapsError(
                f"{self.file.member.path} has columns that name boxes, so its captions are not of whole images. "
                "Give it as --region-captions."
            )
        return Joined(rows, find_images(rows, targets))


def find_images(rows: CaptionRows, targets: Targets) -> Indices:
    return targets.names.find_all(rows.keys["image"], rows.file.within, rows.headers["image"].endswith("id"))


def _has_coordinates(rows: CaptionRows) -> bool:
    return bool(coordinates_in({key: column[:ROWS_SAMPLED] for key, column in rows.keys.items()}, rows.headers))


def region_keys(rows: CaptionRows, targets: Targets) -> tuple[Indices, Indices, dict[str, Column]]:
    """Each record's image or a Miss; the records of images that were kept; and the keys of those."""
    images, keys = _spelled_out(rows, targets)
    known = np.flatnonzero(images >= 0)
    known = known[targets.keeper[images[known]] >= 0]
    if len(known) < len(images):
        keys = {meaning: column.take(known) for meaning, column in keys.items()}
    return images, known, keys


def _spelled_out(rows: CaptionRows, targets: Targets) -> tuple[Indices, dict[str, Column]]:
    """Each record's image, and its keys with those that a crop's name holds spelled out."""
    keys = dict(rows.keys)
    images = find_images(rows, targets) if "image" in keys else None
    # If none of the names is an image's, they may be crops'.
    named = images is not None and (images != Miss.UNKNOWN_IMAGE).any()
    if images is not None and named and ("index" in keys or "annotation" in keys or _has_coordinates(rows)):
        return images, keys
    classes = {category_of(name) for name in (*targets.rows.class_names, *filter(None, targets.rows.categories))}
    of_crops, spelled = parse_crop_names(
        keys.get("crop", keys.get("image")),
        lambda names: targets.names.find_all(names, rows.file.within),
        lambda name: category_of(name) in classes,
    )
    # Crop names that are all of an unknown form say nothing, and an image's only box still joins.
    if images is not None and (of_crops >= 0).sum() <= (0 if "crop" in keys else (images >= 0).sum()):
        return images, keys
    keys = spelled | keys
    if "crop" in keys and images is not None:
        return np.where((images == of_crops) | (images < 0), images, Miss.NO_KEY), keys
    return of_crops, keys


def join_regions(rows: CaptionRows, targets: Targets, options: JoinOptions, report: Report) -> Joined:
    """By coordinates if the file has them, else by index or annotation id, else where only one box can be meant."""
    file = rows.file.member.path
    images, known, keys = region_keys(rows, targets)
    stated = StatedCategories(targets.rows, keys.get("category"), len(known))
    coordinates = coordinates_in(keys, rows.headers)
    if "annotation" in keys and targets.rows.numbers is not None and not coordinates and "index" not in keys:
        found = stated.cross_check(rows_by_number(targets.rows, images[known], keys["annotation"]))
    elif coordinates:
        values, formats = coordinates
        formats = (options.bbox_format,) if options.bbox_format else formats
        found = rows_by_coordinates(targets, images[known], values, formats, stated, file)
    elif "index" in keys:
        plain = rows.headers.get("index") == "boxindex"
        index = whole_numbers(keys["index"])
        _refuse_other_numbers(index, np.diff(targets.rows.offsets)[images[known]], plain, file)
        found, note = rows_by_index(
            targets.rows, images[known], index, stated, options.counting, plain_form=plain, file=file
        )
        report.notes += [note] if note else []
    else:
        found = only_candidate(targets, images[known], stated)
        if not stated.given and np.count_nonzero(found == Miss.SEVERAL_BOXES) > len(found) / 2:
            raise MircapsError(
                f"{file} does not say which box each caption is of. Add a box_index column or the box's coordinates, "
                "or name the column with --columns index=NAME. For captions of whole images, use --captions."
            )
    label_rows = np.full(len(images), Miss.IMAGE_DROPPED, np.int64)
    label_rows[known] = found
    return Joined(rows, images, label_rows)


def _refuse_other_numbers(index: Indices, box_counts: Indices, plain: bool, file: str) -> None:
    """Row numbers and annotation ids run past their images' boxes, and the small ones would fit by chance."""
    beyond = np.count_nonzero((index > box_counts) | ((index == 0) & (box_counts == 0)))
    if beyond > max(1, len(index) / (2 if plain else 10)):
        raise MircapsError(
            f"{file}: {beyond:,} of {len(index):,} box numbers find no box, so they are not positions in these label "
            "files. Nothing was added. Give the labels that they count over, or a box_index column that counts each "
            "image's boxes, or coordinates. For the ids of COCO annotations: --columns annotation=NAME."
        )


def only_candidate(targets: Targets, images: Indices, stated: StatedCategories) -> Indices:
    """The image's only box, or its only box of the stated category."""
    rows = targets.rows
    if stated.given:
        first, second = (rows.nth_of_category(images, stated.category_codes(), np.full(len(images), n)) for n in (0, 1))
        return np.where(first < 0, Miss.NO_SUCH_BOX, np.where(second >= 0, Miss.SEVERAL_BOXES, first))
    counts = np.diff(rows.offsets)[images]
    return np.where(counts == 1, rows.offsets[images], np.where(counts, Miss.SEVERAL_BOXES, Miss.NO_SUCH_BOX))


def whole_numbers(column: Column) -> Indices:
    """-1 where a cell is not one. Spreadsheets and pandas write 3 as `3.0`."""
    values, codes = distinct(column)
    digits = pc.extract_regex(texts(values), r"^\+?(?P<digits>\d{1,9})(?:[.,]0+)?$")
    return numbers(pc.struct_field(digits, "digits").fill_null("-1").cast(pa.int64()))[codes]
