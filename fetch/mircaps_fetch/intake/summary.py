"""What a source holds once a command has changed it."""

from dataclasses import dataclass
from pathlib import Path

from mircaps_core.columns import numbers
from mircaps_core.folder.clean import superseded_bytes_worth_cleaning
from mircaps_core.folder.files import replace_file
from mircaps_core.folder.readme import WHY_EMPTY
from mircaps_core.folder.store import Folder
from mircaps_core.progress import format_bytes
from mircaps_core.report import Report
from mircaps_core.schemas import CONFIGS


@dataclass(frozen=True)
class Summary:
    source: str
    root: Path
    format: str
    images: int
    new_images: int
    boxes: int
    captions: int
    region_captions: int
    # Rows of this source, by config and split.
    rows: dict[str, dict[str, int]]
    leaks: int
    # What was dropped, changed or kept aside, by reason; `report` lists each.
    counts: dict[str, int]
    report: Path
    notes: list[str]


def summarise(folder: Folder, source: str, format: str, new_images: int, report: Report) -> Summary:
    """Write the report file and sum up the committed source."""
    entry, path = folder.source(source), folder.root / "reports" / f"{source}.csv"
    replace_file(path, report.csv_parts())
    of_boxes = count_region_captions(folder, source)
    notes = list(report.notes)
    notes += [f"There is no {name} config: {WHY_EMPTY[name]}." for name in CONFIGS if not folder.manifest.shards(name)]
    if entry.tables["unmatched"].rows:
        notes.append(f"Captions kept aside are in {folder.layout_dir(source) / 'unmatched_captions.csv'}.")
    if superseded := superseded_bytes_worth_cleaning(folder):
        notes.append(f"Superseded files take {format_bytes(superseded)}. When no job reads them, run: mircaps clean")
    return Summary(
        source=source,
        root=folder.root,
        format=format,
        images=entry.tables["images"].rows,
        new_images=new_images,
        boxes=entry.tables["boxes"].rows,
        captions=entry.tables["captions"].rows - of_boxes,
        region_captions=of_boxes,
        rows={config: folder.manifest.row_counts(config, source) for config in CONFIGS},
        leaks=entry.leaks,
        counts=dict(sorted(report.counts.items())),
        report=path,
        notes=notes,
    )


def count_region_captions(folder: Folder, source: str) -> int:
    return int((numbers(folder.table(source, "captions", ["box"])["box"]) != 0).sum())
