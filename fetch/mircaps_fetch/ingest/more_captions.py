"""Captions for the images that a source already holds, joined to its stored boxes. No image is read."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from mircaps_core.boxes import bbox_of, corners_of, frames_of
from mircaps_core.columns import Column, distinct, is_in, joined, numbers, offsets_of, positions, with_column
from mircaps_core.errors import MircapsError
from mircaps_core.folder.chunks import image_rows, in_order_of
from mircaps_core.folder.edits import edits_of, first_boxes
from mircaps_core.folder.store import Folder
from mircaps_core.report import Report
from mircaps_core.schemas import TABLES
from mircaps_fetch.captions.join import FileCaptions, Joined, region_keys
from mircaps_fetch.captions.names import ImageNames, Miss
from mircaps_fetch.captions.reading import CaptionRows, read_captions
from mircaps_fetch.captions.targets import LabelRows, Targets
from mircaps_fetch.ingest import SourceSpec
from mircaps_fetch.ingest.captions import resolve
from mircaps_fetch.ingest.merging import Merge
from mircaps_fetch.labels.model import LabelledImage
from mircaps_fetch.tables.headers import coordinates_in
from mircaps_fetch.tree import Member


def store_more_captions(folder: Folder, spec: SourceSpec, files: Sequence[FileCaptions], report: Report) -> int:
    """Returns how many images are new: none."""
    images, of_boxes = folder.table(spec.name, "images"), any(each.file.level == "region" for each in files)
    boxes = folder.table(spec.name, "boxes") if of_boxes else TABLES["boxes"].empty_table()
    boxes = _with_edits(boxes, images, edits_of(folder.table(spec.name, "edits"), images)) if of_boxes else boxes
    targets = _targets(images, boxes)
    captions = [resolve(_join(file, targets, boxes, report), targets, file.options) for file in files]
    Merge(folder, spec, images[:0], report).store_captions(captions, images["image_id"].combine_chunks())
    return 0


def _with_edits(boxes: pa.Table, images: pa.Table, edits: pa.Table) -> pa.Table:
    """Drawn boxes follow the labels, as in the rows. A dropped box has no `row`: a file may or may not count it."""
    if not len(edits):
        return boxes
    drawn = first_boxes(edits.filter(numbers(edits["drawn"]) & ~is_in(edits["box"], boxes["box"])))
    boxes = in_order_of(images, boxes, drawn)
    owners = image_rows(boxes, images)
    places = np.arange(len(boxes)) - offsets_of(owners, len(images))[owners]
    rows = np.where(is_in(boxes["box"], drawn["box"]), places, numbers(boxes["row"].fill_null(-1)))
    dropped = is_in(boxes["box"], edits["box"].filter(edits["dropped"]))
    return with_column(boxes, "row", pa.array(rows, pa.int32(), mask=dropped))


def _targets(images: pa.Table, boxes: pa.Table) -> Targets:
    columns = ("original_path", "file_name", "sha256", "image_id")
    paths, names, hashes, ids = (images[name].to_pylist() for name in columns)
    listed = [LabelledImage(Member(path, 0, "", ""), renamed=name) for path, name in zip(paths, names, strict=True)]
    owners, bbox = positions(boxes["image_id"], images["image_id"]), bbox_of(boxes)
    pairs, codes = distinct(joined(boxes["source_class"].fill_null(""), "\n", boxes["category"]))
    classes, _, categories = zip(*(pair.rpartition("\n") for pair in pairs), strict=True) if pairs else ((), (), ())
    rows = LabelRows(
        image=owners,
        offsets=offsets_of(owners, len(images)),
        class_codes=codes,
        class_names=list(classes),
        categories=list(categories),
        class_numbers={},
        given=corners_of(bbox),
        bbox=bbox,
        keys=numbers(boxes["box"]),
        kept=np.ones(len(boxes), bool),
    )
    return Targets(ImageNames(listed, hashes, ids), rows, frames_of(images), np.arange(len(images)))


def _join(file: FileCaptions, targets: Targets, boxes: pa.Table, report: Report) -> Joined:
    """The label files are not at hand, so neither are their ids, nor the rows that were dropped."""
    rows, labels = read_captions(file.file, file.options.columns), targets.rows
    if rows.headers.get("image", "").endswith("id"):
        _refuse_ids(rows, "images", rows.keys["image"], ())
    if file.file.level == "image":
        return file.join_rows(rows, targets, report)
    keys = region_keys(rows, targets)[2]
    if "category" in keys:
        _refuse_ids(rows, "classes", keys["category"], labels.class_names)
    if coordinates_in(keys, rows.headers):
        return file.join_rows(rows, targets, report)
    # Where a row was dropped, a position may count over the label file or over the boxes that are left. Such images
    # also get no say in whether the others count from 0 or 1.
    shifted = numbers(boxes["row"].fill_null(-1)) != np.arange(len(boxes)) - labels.offsets[labels.image]
    keeper = targets.keeper.copy()
    keeper[labels.image[shifted]] = -1
    found = file.join_rows(rows, replace(targets, keeper=keeper), report)
    if found.label_row is not None:
        found.label_row[found.label_row == Miss.IMAGE_DROPPED] = Miss.ORDER_UNKNOWN
    return found


def _refuse_ids(rows: CaptionRows, what: str, column: Column, names: Collection[str]) -> None:
    if any(value.removesuffix(".0").isdecimal() and value not in names for value in distinct(column)[0]):
        raise MircapsError(
            f"{rows.file.member.path} names {what} by id, and only the label files say what those mean. Nothing was "
            "added. Give PATH too, or write names" + (" in a file_name column." if what == "images" else ".")
        )
