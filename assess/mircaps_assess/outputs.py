"""The files that an assessment leaves."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from mircaps_assess.duplicates import DuplicateFindings
from mircaps_assess.report.page import report_html
from mircaps_assess.report.thumbnails import Thumbnails
from mircaps_core.assessment import SIZE_MEASURES, Assessment
from mircaps_core.boxes import Floats
from mircaps_core.columns import texts
from mircaps_core.folder.files import PARTIAL, as_json, replace_file, settle
from mircaps_core.folder.store import Folder
from mircaps_core.spreadsheet import csv_parts

REPORT = "report.html"
CLIP_SCORES = "clip_scores.parquet"

_FIGURES, _IMAGES, _DUPLICATES, _AGAINST = "assessment.json", "pictures.csv", "twins.csv", "against.csv"
_AGAINST_COLUMNS = pa.schema(
    {"twin": pa.string(), "image_id": pa.string(), "split": pa.string(), "identical": pa.bool_()}
)
_FILES = (REPORT, _FIGURES, _IMAGES, _DUPLICATES, _AGAINST, CLIP_SCORES)
_ROWS_AT_ONCE = 65_536


def write_outputs(
    folder: Folder,
    home: Path,
    assessment: Assessment,
    images: pa.Table,
    measures: Mapping[str, Floats],
    damage: Mapping[int, str],
    duplicates: DuplicateFindings,
    own_dir: Path | None,
) -> None:
    """A file that this run did not produce is removed, so that all of them describe one run."""
    table = images.select(["image_id", "source", "split", "width", "height"])
    for name, values in measures.items():
        if name not in SIZE_MEASURES[:2]:
            table = table.append_column(name, pa.array(values.round(4), mask=~np.isfinite(values)))
    table = table.append_column("twin_group", duplicates.groups)
    table = table.append_column("damage", texts([damage.get(at) for at in range(len(table))]))
    replace_file(home / _IMAGES, _csv_parts(table))
    replace_file(home / _DUPLICATES, _csv_parts(duplicates.pairs))
    if assessment.against:
        pairs = pa.Table.from_pylist(msgspec.to_builtins(assessment.against.pairs), _AGAINST_COLUMNS)
        replace_file(home / _AGAINST, _csv_parts(pairs.rename_columns({"twin": "file"})))
    else:
        (home / _AGAINST).unlink(missing_ok=True)
    if assessment.clip_model:
        settle(home / (CLIP_SCORES + PARTIAL), home / CLIP_SCORES)
    else:
        (home / CLIP_SCORES).unlink(missing_ok=True)
    replace_file(home / REPORT, [report_html(assessment, folder, Thumbnails(folder, images, own_dir)).encode()])
    replace_file(home / _FIGURES, [as_json(assessment)])


def copy_outputs(home: Path, target: Path) -> None:
    """What an earlier copy left is removed, so that the target too describes one run."""
    copied_before = (target / _FIGURES).is_file()
    for name in _FILES:
        if (home / name).is_file():
            with (home / name).open("rb") as file:
                replace_file(target / name, file)
        elif copied_before:
            (target / name).unlink(missing_ok=True)


def _csv_parts(table: pa.Table) -> Iterator[bytes]:
    return csv_parts(table.slice(start, _ROWS_AT_ONCE) for start in range(0, max(len(table), 1), _ROWS_AT_ONCE))
