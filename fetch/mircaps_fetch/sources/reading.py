"""What several source readers share."""

from collections import Counter
from collections.abc import Sequence

from mircaps_core.errors import MircapsError
from mircaps_core.printable import counted
from mircaps_core.report import Report
from mircaps_fetch.labels import yolo
from mircaps_fetch.labels.model import MALFORMED, Box, Labelled
from mircaps_fetch.sources.declaration import Reader, fits
from mircaps_fetch.tree import Member

NOT_LISTED = "image dropped: not in the source's annotations"

_FOLDERS_SHOWN = 8
_HIGHEST_CLASS_ID = 999


def unexpected_layout(expected: str, members: Sequence[Member]) -> MircapsError:
    return MircapsError(
        f"Expected {expected}, but found {describe(members)}. Give every file of the source with --archive FILE; "
        "if these are the owner's files, their layout has changed, so please report this."
    )


def describe(members: Sequence[Member]) -> str:
    """The files in a line: `a/b.txt, images/ (12 .jpg, such as 1.jpg)`."""
    counts = Counter((member.directory, member.suffix) for member in members)
    examples = {(member.directory, member.suffix): member for member in reversed(members)}
    groups = [
        examples[key].path if count == 1 else f"{key[0] or '.'}/ ({count:,} {key[1]}, such as {examples[key].name})"
        for key, count in counts.most_common(_FOLDERS_SHOWN)
    ]
    more = len(counts) - len(groups)
    return ", ".join(groups) + f" and {counted(more, 'more group')}" * (more > 0) or "no files"


def files_like(members: Sequence[Member], glob: str) -> list[Member]:
    return [member for member in members if fits(member.name, [glob])]


def table(members: Sequence[Member], glob: str, *, required: bool = True) -> dict[str, str]:
    """The rows `KEY REST` of the files that fit the glob, as a dict. Keys stay text: they have leading zeros."""
    files = files_like(members, glob)
    if required and not files:
        raise unexpected_layout(glob, members)
    rows = (line.split(maxsplit=1) for file in files for line in file.text().splitlines())
    return {row[0]: "".join(row[1:]).strip() for row in rows if row}


def four_numbers(class_name: str, text: str) -> Box:
    """A box holding the numbers as written, for the caller to turn into corners."""
    try:
        first, second, third, fourth = map(float, text.split())
    except ValueError:
        return Box(class_name, dropped=MALFORMED)
    return Box(class_name, first, second, third, fourth)


def read_numbered(members: Sequence[Member], report: Report, names: Sequence[str]) -> Labelled:
    """YOLO labels, named by the archive's own class list or else by `names`. Further ids become `id N`."""
    if not yolo.label_files(members):
        raise unexpected_layout("YOLO label files (.txt)", members)
    by_number = {str(number): f"id {number}" for number in range(_HIGHEST_CLASS_ID + 1)}
    by_number |= {str(number): name for number, name in enumerate(names)}
    notes = len(report.notes)
    labelled = yolo.read_yolo(members, report, by_number)
    del report.notes[notes:]  # about the uploader's licence, which the catalogue has weighed already
    used = {box.class_name for image in labelled.images for box in image.boxes or ()}
    labelled.classes = [name for name in labelled.classes if name in used or not name.startswith("id ")]
    return labelled


def yolo_reader(*names: str) -> Reader:
    return lambda members, report: read_numbered(members, report, names)
