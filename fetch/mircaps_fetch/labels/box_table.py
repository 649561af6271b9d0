"""A CSV with a row for each box and its corners in pixels, as TensorFlow, RetinaNet and Roboflow write it."""

from collections.abc import Iterator, Sequence

from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch.labels.model import MALFORMED, Box, Labelled, number
from mircaps_fetch.labels.pairing import Entry, read_listed
from mircaps_fetch.tables.cells import read_cells
from mircaps_fetch.tables.headers import meanings_of, squeezed
from mircaps_fetch.tree import Member

_NEEDED = ("image", "category", "x", "y", "right", "bottom")
# RetinaNet's files have no header.
_RETINANET = ("file_name", "xmin", "ymin", "xmax", "ymax", "class")


def label_files(members: Sequence[Member]) -> list[Member]:
    return [member for member in members if member.suffix in (".csv", ".tsv") and _has_boxes(member)]


def read_box_table(members: Sequence[Member], report: Report) -> Labelled:
    return read_listed("csv", members, label_files(members), _entries, report)


def _has_boxes(file: Member) -> bool:
    try:
        return next(_rows(file), None) is not None
    except MircapsError:
        # Any table may lie beside the images. One that is named as labels are must not be passed over.
        if "annotations" in file.name.lower():
            raise
        return False


def _is_header(row: Sequence[str]) -> bool:
    """Region captions may have all these columns too."""
    return meanings_of(row, {}).columns.keys() >= set(_NEEDED) and not any("caption" in squeezed(name) for name in row)


def _rows(file: Member) -> Iterator[dict[str, str]]:
    cells = read_cells(file, _is_header)
    header = cells.header or _RETINANET
    if len(header) != len(cells.columns) or not _is_header(header):
        return
    places = meanings_of(header, {}).columns
    rows = zip(*(cells.columns[place].to_pylist() for place in places.values()), strict=True)
    for place, row in enumerate(dict(zip(places, row, strict=True)) for row in rows if any(row)):
        if not (cells.header or place) and _box(row).dropped:
            return
        yield row


def _entries(file: Member) -> Iterator[Entry]:
    entries: dict[str, tuple[list[Box], tuple[float, float] | None]] = {}
    for row in _rows(file):
        if row["image"] not in entries:
            entries[row["image"]] = [], _size(row)
        # A row with only a name says that its image has no objects.
        if any(row[meaning] for meaning in _NEEDED[1:]):
            entries[row["image"]][0].append(_box(row))
    return (Entry(name, boxes, size) for name, (boxes, size) in entries.items())


def _box(row: dict[str, str]) -> Box:
    try:
        x1, y1, x2, y2 = (number(row[side]) for side in _NEEDED[2:])
    except ValueError:
        return Box(row["category"], dropped=MALFORMED)
    return Box(row["category"], x1, y1, x2, y2, "" if row["category"] else MALFORMED)


def _size(row: dict[str, str]) -> tuple[float, float] | None:
    """`width` and `height` are the image's, unless they are those of the box."""
    try:
        width, height, box = number(row.get("width")), number(row.get("height")), _box(row)
    except ValueError:
        return None
    of_the_box = abs(box.x2 - box.x1 - width) <= 1 and abs(box.y2 - box.y1 - height) <= 1
    return None if of_the_box else (width, height)
