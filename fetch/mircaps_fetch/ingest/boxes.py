"""Every row of every label file, placed in its upright image.

Dropped rows stay listed, so that an index always finds its row.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mircaps_core.boxes import Floats, box_keys, fit_to_frame, turn_upright
from mircaps_core.categories import category_of
from mircaps_core.columns import Column, Indices, Mask, first_of_each, joined, offsets_of, table_of, take_or_null, texts
from mircaps_core.errors import MircapsError
from mircaps_core.images.reading import Header
from mircaps_core.progress import progress
from mircaps_core.report import Report
from mircaps_core.schemas import BBOX, TABLES
from mircaps_fetch.captions.targets import LabelRows
from mircaps_fetch.ingest import BoxFrame, SourceSpec
from mircaps_fetch.ingest.staging import Probe
from mircaps_fetch.labels.model import MALFORMED, Box, Labelled, LabelledImage, Segmentation
from mircaps_fetch.labels.outlines import PlacedMask, stored_masks

# Tools disagree by a pixel or so about an image's size.
_SLACK = 2


class Placement(NamedTuple):
    """Multiply the corners by `scale`, then, if `stored`, turn them upright."""

    scale: tuple[float, float] = (1, 1)
    stored: bool = False


def place_boxes(
    images: Sequence[LabelledImage], probes: Sequence[Probe], forced: BoxFrame | None, report: Report
) -> list[Placement]:
    """A placement for each image. One whose labels were made for another image's size gets `dropped`."""
    evident = [
        None if probe.dropped or forced else _evident_frame(image, probe.header)
        for image, probe in zip(images, probes, strict=True)
    ]
    votes = Counter(filter(None, evident))
    # Current labelling tools show the image upright.
    usual = forced or ("stored" if votes["stored"] > votes["upright"] else "upright")
    placements = []
    for image, probe, frame in zip(images, probes, evident, strict=True):
        header, declared = probe.header, image.declared_size
        if probe.dropped or not image.boxes:
            placements.append(Placement())
            continue
        stored = header.orientation != 1 and (frame or usual) == "stored"
        if stored:
            report.add("boxes turned: the image is EXIF-rotated", image.member.path)
        elif header.orientation != 1 and not (frame or forced):
            report.add("boxes taken as drawn upright on an EXIF-rotated image (see --box-frame)", image.member.path)
        size = header.stored_size if stored else (header.width, header.height)
        scale: tuple[float, float] = size if image.normalised else (1, 1)
        if declared and min(declared) > 0 and not _near(declared, size):
            detail = f"labelled at {declared[0]:g}x{declared[1]:g}, is {size[0]}x{size[1]}"
            if _same_shape(declared, size):
                scale = (size[0] / declared[0], size[1] / declared[1])
                report.add("boxes scaled: the image was resized after labelling", image.member.path, detail)
            elif not forced:
                probe.dropped = "image dropped: its labels are for another size (--box-frame upright keeps it)"
                probe.detail = detail
        placements.append(Placement(scale, stored))
    return placements


def _evident_frame(image: LabelledImage, header: Header) -> BoxFrame | None:
    """Only a quarter turn of an image that is not square leaves evidence."""
    if header.orientation < 5 or image.normalised:
        return None
    sizes: dict[BoxFrame, tuple[int, int]] = {"upright": (header.width, header.height), "stored": header.stored_size}
    if image.declared_size and min(image.declared_size) > 0:
        fitting = [frame for frame, size in sizes.items() if _same_shape(image.declared_size, size)]
    else:
        fitting = [
            frame
            for frame, (width, height) in sizes.items()
            if not any(box.x2 > width + _SLACK or box.y2 > height + _SLACK for box in image.boxes or ())
        ]
    return fitting[0] if len(fitting) == 1 else None


def _near(declared: tuple[float, float], size: tuple[int, int]) -> bool:
    return abs(declared[0] - size[0]) <= _SLACK and abs(declared[1] - size[1]) <= _SLACK


def _same_shape(declared: tuple[float, float], size: tuple[int, int]) -> bool:
    return _near(declared, size) or abs(declared[0] * size[1] / (declared[1] * size[0]) - 1) < 0.01


def boxes_table(rows: LabelRows, chosen: Indices, image_ids: pa.Array, origin: str) -> pa.Table:
    """These rows as a `boxes` table; `image_ids` has an id for each image."""
    images, codes = rows.image[chosen], rows.class_codes[chosen]
    return table_of(
        TABLES["boxes"],
        image_id=image_ids.take(images),
        box=rows.keys[chosen],
        row=chosen - rows.offsets[images],
        **dict(zip(BBOX, rows.bbox[chosen].T, strict=True)),
        category=texts(rows.categories).take(codes),
        source_class=texts(rows.class_names).take(codes),
        origin=origin,
        mask=None if rows.masks is None else rows.masks.take(chosen),
    )


def named_map(labelled: Labelled, names: Sequence[str], class_map: Mapping[str, str]) -> dict[str, str]:
    """The map with each class id replaced by its name, and every name in one spelling."""
    known = set(map(_plain, (*labelled.classes, *names)))
    return {
        _plain(old if _plain(old) in known else labelled.class_numbers.get(old, old)): new
        for old, new in class_map.items()
    }


def _plain(name: str) -> str:
    return " ".join(name.lower().replace("_", " ").split())


def map_classes(labelled: Labelled, names: Sequence[str], spec: SourceSpec) -> list[str | None]:
    """The category of each class: by the map, else by name or synonym."""
    known, given = set(map(_plain, (*labelled.classes, *names))), named_map(labelled, names, spec.class_map)
    unused = given.keys() - known - set(map(category_of, known)) - spec.earlier_map.keys()
    if spec.keep_unmapped and (unused := {old for old in unused if not old.isdecimal() or not labelled.class_numbers}):
        raise MircapsError(
            f"--map names {', '.join(sorted(unused))}, but the classes are: {', '.join(labelled.classes) or 'none'}."
        )
    mapping = {**spec.earlier_map, **given}
    otherwise = [category_of(name) if spec.keep_unmapped else "" for name in names]
    return [
        category_of(mapping.get(_plain(name), mapping.get(default, default))) or None
        for name, default in zip(names, otherwise, strict=True)
    ]


def unify_rows(
    labelled: Labelled,
    probes: Sequence[Probe],
    placements: Sequence[Placement],
    image_ids: Sequence[str],
    reported: Mask,
    spec: SourceSpec,
    report: Report,
) -> LabelRows:
    """Map, place and filter the boxes. Only images that are `reported` keep any, or count in the report."""
    images = labelled.images
    image = np.repeat(np.arange(len(images)), [len(each.boxes or ()) for each in images])
    offsets = offsets_of(image, len(images))
    boxes = [box for each in images for box in each.boxes or ()]
    given = np.column_stack(
        [np.fromiter(map(attrgetter(side), boxes), float, len(boxes)) for side in ("x1", "y1", "x2", "y2")]
    )
    class_names, class_codes = _coded([box.class_name for box in boxes])
    reasons, reason_codes = _coded([box.dropped for box in boxes])
    drawn = {row: box.mask for row, box in enumerate(boxes) if box.mask is not None}
    numbered = any(box.number is not None for box in boxes)
    own_ids = texts([None if box.number is None else str(box.number) for box in boxes]) if numbered else None
    del boxes
    # The columns are a fraction of the boxes' size. No new list may take a box's place, or its memory would stay ours.
    emptied: list[Box] = []
    for each in images:
        each.boxes = None if each.boxes is None else emptied
    categories = map_classes(labelled, class_names, spec)

    finite = np.isfinite(given).all(axis=1)
    given[~finite] = np.nan
    scale = np.tile(np.array([placement.scale for placement in placements], float).reshape(-1, 2), 2)[image]
    corners = given.clip(-1e9, 1e9) * scale
    normalised = np.array([each.normalised for each in images], bool)[image]
    given[normalised] = corners[normalised]
    for at, placement in enumerate(placements):
        if placement.stored:
            own, header = slice(offsets[at], offsets[at + 1]), probes[at].header
            corners[own] = turn_upright(corners[own], header.orientation, header.stored_size)
    fitted = fit_to_frame(corners, frames_of(probes)[image])

    paths, names = texts([each.member.path for each in images]), texts(class_names)
    usable = np.array([bool(image_id) for image_id in image_ids], bool)[image]

    def note(reason: str, which: Mask) -> None:
        rows = np.flatnonzero(which & usable & reported[image])
        detail = joined("row ", pa.array(rows - offsets[image[rows]]), ": ", names.take(class_codes[rows]))
        report.add_all(reason, paths.take(image[rows]), detail)

    for reason, which in (
        *((reason, reason_codes == code) for code, reason in enumerate(reasons) if reason),
        ("box dropped: its class is not kept", np.array([name is None for name in categories], bool)[class_codes]),
        (MALFORMED, ~finite),
        ("box dropped: zero size", fitted.empty),
        ("box dropped: outside the frame", fitted.outside),
    ):
        note(reason, which)
        usable &= ~which
    note("box clipped to the frame", fitted.clipped)

    keys = np.zeros(len(image), np.uint64)
    ids, category_names = texts(image_ids), texts(categories)
    keys[usable] = box_keys(ids.take(image[usable]), category_names.take(class_codes[usable]), fitted.bbox[usable])
    candidates = usable & reported[image]
    kept = candidates & first_of_each(np.where(candidates, keys, 0))
    note("box dropped: repeats an earlier row", ~kept)
    rows = LabelRows(
        image, offsets, class_codes, class_names, categories, labelled.class_numbers, given, fitted.bbox, keys, kept
    )
    rows.numbers, rows.masks = own_ids, _masks(drawn, rows, images, probes, placements, report)
    return rows


def _masks(
    drawn: dict[int, Segmentation],
    rows: LabelRows,
    images: Sequence[LabelledImage],
    probes: Sequence[Probe],
    placements: Sequence[Placement],
    report: Report,
) -> Column | None:
    """The mask of each row that is kept and has one; None if there is none at all. `drawn` is emptied."""
    chosen = np.fromiter(drawn, np.int64, len(drawn))
    if not len(chosen := chosen[rows.kept[chosen]]):
        return None

    def lost(at: int, why: str) -> None:
        image = rows.image[chosen[at]]
        detail = f"row {chosen[at] - rows.offsets[image]}: {why}"
        report.add("mask dropped: damaged, or not of its box", images[image].member.path, detail)

    def placed() -> Iterator[PlacedMask]:
        with progress("drawing masks", len(chosen)) as advance:
            for some in np.array_split(chosen, len(chosen) // 1000 + 1):
                for row, at, bbox in zip(
                    some.tolist(), rows.image[some].tolist(), rows.bbox[some].tolist(), strict=True
                ):
                    yield PlacedMask(drawn.pop(row), bbox, probes[at].header, *placements[at])
                advance(len(some))

    counts, rectangles = stored_masks(placed(), lost)
    drawn.clear()
    if rectangles:
        report.notes.append("Every outline is a rectangle, so they were taken for boxes and give no masks.")
    places = np.full(len(rows.kept), -1)
    places[chosen] = np.arange(len(chosen))
    return None if rectangles or counts.null_count == len(counts) else take_or_null(counts, places)


def frames_of(probes: Sequence[Probe]) -> Floats:
    return np.array([probe.header[:2] for probe in probes], float).reshape(-1, 2)


def _coded(values: list[str]) -> tuple[list[str], Indices]:
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    return list(codes), np.fromiter(map(codes.__getitem__, values), np.int64, len(values))
