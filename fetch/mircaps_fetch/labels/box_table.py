"""A table with a row for each box, read by what its columns mean, as TensorFlow, makesense.ai and others write it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from mircaps_core.boxes import Floats
from mircaps_core.columns import Column
from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch.labels.model import (
    CROWD,
    MALFORMED,
    OBJECT,
    Box,
    Labelled,
    ReadOptions,
    note_unread,
    same_on_each_box,
)
from mircaps_fetch.labels.pairing import Entry, read_listed
from mircaps_fetch.tables.cells import JSON_SUFFIXES, SHEET_SUFFIXES, Cells, path_option, read_cells
from mircaps_fetch.tables.headers import (
    Meanings,
    are_fractions,
    as_corners,
    as_option,
    coordinates_in,
    floats_of,
    holds_words,
    image_column,
    meanings_of,
    names_an_image,
    squeezed,
)
from mircaps_fetch.tree import Member

_RETINANET = ["file_name", "xmin", "ymin", "xmax", "ymax", "class"]
_EARLY_MAKESENSE = ["label", "bbox_x", "bbox_y", "w", "h", "image_name", "image_width", "image_height"]
_NAMES_A_CLASS = re.compile("class|label|type|categor|species|kind")
_SIZES = (("imagewidth", "imageheight"), ("imgwidth", "imgheight"), ("imgw", "imgh"), ("width", "height"))
_CROWDS = ("isgroupof", "iscrowd")
_ROWS_LOOKED_AT = 20


def find(members: Sequence[Member], options: ReadOptions) -> list[Member]:
    """Region captions with coordinates bring their boxes, where nothing else does."""
    own = [each for each in members if each.suffix in SHEET_SUFFIXES or _may_be_a_table(each, options)]
    given = [each for each in options.region_captions if not any(each.is_same(other) for other in own)]
    return [each for each in own + given if _has_boxes(each, options)]


def read(members: Sequence[Member], report: Report, options: ReadOptions) -> Labelled:
    # Open Images keeps the names of its classes in a file of their own.
    lists = [each for each in members if each.suffix == ".csv" and "classdescriptions" in squeezed(each.stem)]
    tables = (read_cells(each, lambda row: row == ["1", "2"]).columns for each in lists)
    names = {key: name for table in tables for key, name in zip(*(c.to_pylist() for c in table[:2]), strict=True)}
    entries = partial(_entries, names=names, options=options, report=report)
    labelled = read_listed("csv", members, find(members, options), entries, report)
    labelled.files = [*labelled.files, *lists]
    return labelled


def _may_be_a_table(file: Member, options: ReadOptions) -> bool:
    """Of JSON files, only Visual Genome's is looked at unasked."""
    return file.suffix in JSON_SUFFIXES and (options.named or "region_descriptions" in file.name)


def _has_boxes(file: Member, options: ReadOptions) -> bool:
    try:
        return _table(file, options, _ROWS_LOOKED_AT) is not None
    except MircapsError:
        # Any table may lie beside the images. One that is named as labels are is refused if it names no images at all.
        if "annotations" in file.name.lower() and file.suffix in SHEET_SUFFIXES:
            read_cells(file, lambda row: image_column(row, options.columns) is not None, _ROWS_LOOKED_AT)
        return False


def _table(
    file: Member, options: ReadOptions, most_rows: int | None = None
) -> tuple[Cells, list[str], Meanings] | None:
    def is_header(row: Sequence[str]) -> bool:
        found = meanings_of(row, options.columns).columns.keys()
        sides = ({"bbox"}, {"x", "y", "right", "bottom"}, {"x", "y", "width", "height"})
        return "image" in found and any(each <= found for each in sides)

    cells = read_cells(file, is_header, most_rows)
    header = cells.header or _implied_header(file, cells, options)
    if not is_header(header):
        return None
    return cells, header, meanings_of(header, options.columns)


def _implied_header(file: Member, cells: Cells, options: ReadOptions) -> list[str]:
    """Six cells could be anything, so RetinaNet's are taken for boxes only where the user or Roboflow says so."""
    first = [column[0].as_py() for column in cells.columns]
    shape = "".join("i" if names_an_image(cell) else "n" if re.fullmatch(r"[-\d.,]+", cell) else "t" for cell in first)
    if re.fullmatch(".nnnninn", shape):
        return _EARLY_MAKESENSE
    return _RETINANET if re.fullmatch("innnn.", shape) and (options.named or file.name == "_annotations.csv") else []


def _entries(file: Member, names: Mapping[str, str], options: ReadOptions, report: Report) -> Iterator[Entry]:
    if not (table := _table(file, options)):
        return
    cells, header, found = table
    free = {
        squeezed(name): at for at, name in enumerate(header) if at not in {*found.columns.values(), *found.captions}
    }
    corners, fractions = _corners(file, cells, header, found, free, options)
    sizes = _sizes(cells, found, free, corners)
    splits = cells.columns[free.pop("split")].to_pylist() if "split" in free else None
    classes = _classes(file, cells, header, found, free, options, report).to_pylist()
    crowd = next((cells.columns[free.pop(name)].to_pylist() for name in _CROWDS if name in free), [""] * len(corners))
    # Those of a file that the user gave as region captions are joined as such.
    given = any(file.is_same(each) for each in options.region_captions)
    captions = [cells.columns[at].to_pylist() for at in found.captions if _is_of_boxes(header[at]) and not given]
    of_images = [cells.columns[at].to_pylist() for at in found.captions if not _is_of_boxes(header[at])]
    unread = [at for at in free.values() if holds_words(cells.columns[at]) and squeezed(header[at]) != "source"]
    note_unread(report, file.path, [header[at] for at in unread], f"--metadata {path_option(file)}")
    note_unread(report, file.path, [f"the sheet {name}" for name in cells.other_sheets])

    entries: dict[str, Entry] = {}
    boxes: dict[str, list[Box]] = {}
    said: dict[str, list[str]] = defaultdict(list)
    blank = np.isnan(np.fmax.reduce(corners, axis=1)).tolist()
    images = cells.columns[found.columns["image"]].to_pylist()
    for row, (image, name, (x1, y1, x2, y2)) in enumerate(zip(images, classes, corners.tolist(), strict=True)):
        # A row with only a name says that its image has no objects.
        empty = blank[row] and name in ("", OBJECT)
        if empty and not image:
            continue
        if image not in entries:
            size = None if fractions or np.isnan(sizes[row]).any() else tuple(sizes[row].tolist())
            entries[image] = Entry(
                image, boxes.setdefault(image, []), size, (), fractions, splits[row] if splits else ""
            )
        if of_images or (empty and captions):
            said[image] += [column[row] for column in (*of_images, *captions * empty) if column[row]]
        if not empty:
            dropped = CROWD if crowd[row].lower() in ("1", "1.0", "true") else "" if name else MALFORMED
            own = [column[row] for column in captions if column[row]] or ()
            boxes[image].append(Box(names.get(name, name), x1, y1, x2, y2, dropped, captions=own))
    if captions and same_on_each_box(boxes.values()):
        report.notes.append(
            f"{file.path} has one caption on all boxes of an image, so it was read as the image's. "
            f"For captions of boxes: --region-captions {path_option(file)}"
        )
        for image, box in ((image, box) for image, own in boxes.items() for box in own):
            said[image] += box.captions
            box.captions = ()
    for image, entry in entries.items():
        yield entry._replace(captions=list(dict.fromkeys(said[image]))) if image in said else entry


def _is_of_boxes(caption_column: str) -> bool:
    return not squeezed(caption_column).startswith(("global", "image"))


def _corners(
    file: Member, cells: Cells, header: list[str], found: Meanings, free: dict[str, int], options: ReadOptions
) -> tuple[Floats, bool]:
    """Each row's corners, and whether they are fractions of the image."""
    keys = {meaning: cells.columns[at] for meaning, at in found.columns.items()}
    spelled = {meaning: squeezed(header[at]) for meaning, at in found.columns.items()}
    values, formats = coordinates_in(keys, spelled) or (np.empty((0, 4)), ())
    usable = values[np.isfinite(values).all(axis=1)]
    fractions = are_fractions(usable)
    if {"x3", "y3", "x4", "y4"} <= free.keys():
        points = np.hstack([values, floats_of([cells.columns[free.pop(name)] for name in ("x3", "y3", "x4", "y4")])])
        return np.hstack([points.reshape(-1, 4, 2).min(axis=1), points.reshape(-1, 4, 2).max(axis=1)]), fractions
    if options.bbox_format and formats != ("xyxy",):
        formats = (options.bbox_format,)
    elif len(formats) > 1:
        # Only YOLO's centres are common, and they are fractions.
        allowed = [name for name in formats if fractions or name != "cxcywh"]
        named = [name for name in allowed if spelled.get("bbox", "").endswith(name)]
        formats = tuple(named or [name for name in allowed if _fits(as_corners(usable, name), fractions)] or allowed)
    if len(formats) > 1 and len(usable):
        raise MircapsError(
            f"{file.path}: its boxes could be written as {' or as '.join(formats)}, and nothing shows which. "
            f"Say so, as in --bbox-format {formats[0]}."
        )
    return as_corners(values, formats[0]), fractions


def _fits(corners: Floats, fractions: bool) -> bool:
    """A few rows of any file are wrong."""
    wrong = (corners[:, 2:] < corners[:, :2]).any(axis=1)
    if fractions:
        wrong |= (np.abs(corners - 0.5) > 0.51).any(axis=1)
    return bool(wrong.sum() <= len(corners) / 20)


def _sizes(cells: Cells, found: Meanings, free: dict[str, int], corners: Floats) -> Floats:
    """The size of each row's image, or NaN. Beside corners, `width` and `height` may be the box's own."""
    pairs = [(free.pop(width), free.pop(height)) for width, height in _SIZES if width in free and height in free]
    if {"width", "height"} <= found.columns.keys() and not found.columns.keys().isdisjoint({"right", "bbox"}):
        pairs.append((found.columns["width"], found.columns["height"]))
    if not pairs:
        return np.full((len(corners), 2), np.nan)
    sizes = floats_of([cells.columns[at] for at in pairs[0]])
    sizes[(np.abs(corners[:, 2:] - corners[:, :2] - sizes) <= 1).all(axis=1)] = np.nan
    return sizes


def _classes(
    file: Member,
    cells: Cells,
    header: list[str],
    found: Meanings,
    free: dict[str, int],
    options: ReadOptions,
    report: Report,
) -> Column:
    if "category" in found.columns:
        return cells.columns[found.columns["category"]]
    if "category" not in options.columns:
        if len(named := [name for name in free if _NAMES_A_CLASS.search(name)]) == 1:
            report.notes.append(f"{file.path}: the classes were read from {header[free[named[0]]]} (see --columns).")
            return cells.columns[free.pop(named[0])]
        worded = [header[at] for name, at in free.items() if name in named or holds_words(cells.columns[at])]
        if worded and not found.captions:
            raise MircapsError(
                f"{file.path} has boxes, and no column that is known to hold their classes. Name it, as in --columns "
                f"category={as_option(worded[0], column=True)}, or give `--columns category=` if there is none."
            )
    return pa.repeat(OBJECT, len(cells.columns[0]))
