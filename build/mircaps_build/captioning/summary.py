"""What a captioning run did, and the report of everything that has no caption."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from mircaps_build.captioning.plan import SourcePlan
from mircaps_build.captioning.sets import SetSummary
from mircaps_build.runs.restricted import WITHHELD
from mircaps_core.columns import Column, joined, numbers, table_of
from mircaps_core.folder.files import replace_file
from mircaps_core.folder.store import Folder
from mircaps_core.report import REPORT_COLUMNS
from mircaps_core.spreadsheet import csv_parts

_ROWS_AT_A_TIME = 65_536


@dataclass
class CaptionSummary:
    set_name: str
    model: str
    # What there was to do when the run began, and the most captions that could come of it.
    images: int
    boxes: int
    most_captions: int
    already_done: int
    # Images and boxes that were not shown to the model, by reason.
    left_out: dict[str, int]
    estimated_seconds: float | None = None
    seconds: float = 0.0
    new_captions: int = 0
    # This run's answers that did not become captions, by reason. Most are replaced by a later try.
    rejected: Counter[str] = field(default_factory=Counter)
    # Aspects that are now without a caption, by reason, and how many of those the next run asks for again.
    missing: Counter[str] = field(default_factory=Counter)
    failed: int = 0
    last_error: str | None = None
    report: Path | None = None
    caption_set: SetSummary | None = None
    notes: list[str] = field(default_factory=list)


def left_out(plan: SourcePlan) -> Iterator[tuple[str, np.ndarray]]:
    """Each reason for not showing subjects to the model, with those that it holds for."""
    yield "box skipped: too small to describe", np.flatnonzero(plan.wanted & plan.too_small)
    yield f"image skipped: {WITHHELD}", np.flatnonzero(plan.withheld & ~plan.of_box)
    yield f"box skipped: {WITHHELD}", np.flatnonzero(plan.withheld & plan.of_box & ~plan.too_small)


def write_report(folder: Folder, plans: list[SourcePlan], summary: CaptionSummary) -> None:
    """List what the command covers that has no caption, earlier runs included, and count it in `summary`."""

    def parts() -> Iterator[pa.Table]:
        yield REPORT_COLUMNS.empty_table()
        for plan in plans:
            for reason, subjects in left_out(plan):
                for start in range(0, len(subjects), _ROWS_AT_A_TIME):
                    yield _lines(reason, plan.item_ids(subjects[start : start + _ROWS_AT_A_TIME]), "")
            for rows, at in _without_caption(folder, summary.set_name, plan):
                reasons = joined("caption ", rows["reason"])
                summary.missing.update(reasons.to_pylist())
                summary.failed += int(np.count_nonzero(~numbers(rows["settled"])))
                yield _lines(reasons, plan.item_ids(at), joined(rows["aspect"], ": ", rows["detail"].fill_null("")))

    summary.report = folder.root / "reports" / "captions" / f"{summary.set_name}.csv"
    replace_file(summary.report, csv_parts(parts()))


def _without_caption(folder: Folder, name: str, plan: SourcePlan) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """The rows that are the last word on an aspect and hold no caption, with their subjects."""
    askable, seen = np.append(plan.askable, False), np.zeros(len(plan.wanted), np.uint32)
    columns = ["subject", "aspect", "rank", "reason", "detail", "settled"]
    parts = folder.manifest.caption_sets[name].parts if name in folder.manifest.caption_sets else []
    for rows in (folder.read(part, columns) for part in reversed(parts)):
        at = plan.subjects.find(rows["subject"])
        rows, at = rows.filter(askable[at]), at[askable[at]]
        bits = np.uint32(1) << numbers(rows["rank"]).astype(np.uint32)
        listed = ((seen[at] & bits) == 0) & numbers(rows["reason"].is_valid())
        np.bitwise_or.at(seen, at, bits)
        if listed.any():
            yield rows.filter(listed), at[listed]


def _lines(reason: Column | str, items: Column, details: Column | str) -> pa.Table:
    return table_of(REPORT_COLUMNS, reason=reason, item=items, detail=details)
