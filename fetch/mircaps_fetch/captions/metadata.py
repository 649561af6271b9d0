"""Facts about images, such as a bird's species, from a file with one row for each."""

from collections import defaultdict
from collections.abc import Mapping

from mircaps_core.columns import Indices
from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch.captions.names import REASONS, ImageNames, Miss
from mircaps_fetch.labels.model import LabelledImage, set_fact
from mircaps_fetch.tables.cells import read_cells
from mircaps_fetch.tables.headers import image_column, squeezed
from mircaps_fetch.tree import Member

LONGEST_FACT = 1_000_000


def apply_metadata(
    file: Member,
    within: str,
    columns: Mapping[str, str],
    images: list[LabelledImage],
    keepers: Indices,
    names: ImageNames,
    report: Report,
) -> None:
    """`license` and `attribution` columns set those; every other column goes into the image's `metadata`.

    An image may have several rows, as for each of its ships, and takes those of its byte duplicates.
    """
    cells = read_cells(file, lambda row: image_column(row, columns) is not None)
    if not cells.columns:
        return
    # `1_fgvc_aircraft_models.csv` without a header holds models.
    topic = file.stem.rpartition("_")[2].lower()
    header = cells.header or ["file_name", *(f"{topic}_{n}" if n > 1 else topic for n in range(1, len(cells.columns)))]
    key = image_column(header, columns)
    if key is None:
        raise MircapsError(f"{file.path} has the columns {', '.join(header)}. Name the image's: --columns image=NAME")
    by_number = squeezed(header[key]).endswith("id")
    values: dict[tuple[int, str], dict[str, None]] = defaultdict(dict)
    for row in zip(*(column.to_pylist() for column in cells.columns), strict=True):
        if not any(row):
            continue
        if (at := names.find(row[key], within, by_number)) < 0:
            report.add(f"metadata unused: {REASONS[Miss(at)]}", row[key], file.path)
            continue
        for number, (name, value) in enumerate(zip(header, row, strict=True)):
            if number != key and name and value:
                values[at if keepers[at] < 0 else keepers[at], "_".join(name.lower().split())][value] = None
    for (at, name), own in values.items():
        if sum(map(len, own)) > LONGEST_FACT:
            raise MircapsError(
                f"{file.path} gives {images[at].member.path} over {LONGEST_FACT:,} characters of {name}, the limit. "
                "Leave that column out."
            )
        set_fact(images[at], name, list(own))
