"""What a run did, what the images that it covers now have, and the report of what they lack."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow.compute as pc

from mircaps_build.captioning.answers import explained
from mircaps_build.grounding.plan import ChunkPlan
from mircaps_build.runs.models import chosen_settings
from mircaps_build.runs.restricted import WITHHELD
from mircaps_build.runs.runner import RunSummary, format_duration
from mircaps_core.boxes import region_ids
from mircaps_core.columns import Mask, equals, numbers
from mircaps_core.folder.files import replace_file
from mircaps_core.folder.grounding import Kind
from mircaps_core.folder.store import Folder
from mircaps_core.printable import count_lines, counted
from mircaps_core.report import Report

_STAGE_OF: dict[Kind, str] = {"discoveries": "masks", "masks": "masks", "descriptions": "objects", "scenes": "scene"}
_NOUNS: dict[Kind, str] = {
    "discoveries": "discovery",
    "masks": "mask",
    "descriptions": "description",
    "scenes": "scene",
}


@dataclass
class MethodCount:
    images: int = 0
    objects: int = 0
    mentioned: int = 0


@dataclass
class GroundSummary(RunSummary):
    # What there was to do when the run began: images, and results by kind. Discovery adds objects to describe.
    images: int = 0
    wanted: Counter[str] = field(default_factory=Counter)
    # This run's results, by kind.
    made: Counter[str] = field(default_factory=Counter)
    # What the images that the command covers have now, earlier runs included.
    objects: int = 0
    discovered: int = 0
    masks: int = 0
    descriptions: int = 0
    methods: dict[str, MethodCount] = field(default_factory=dict)

    def planned_lines(self) -> Iterator[str]:
        yield f"Would work on {counted(self.images, 'image')}" + (", and make:" if self.images else ".")
        yield from count_lines(+self.wanted)
        if self.wanted["discoveries"]:
            yield "Discovered objects come on top of these."

    def done_lines(self) -> Iterator[str]:
        if self.images:
            yield f"Worked on {counted(self.images, 'image')} in {format_duration(self.seconds)}."
        else:
            yield "There is nothing left to ground."
        if self.rejected:
            yield "Repaired or turned down on the way:"
            yield from count_lines(dict(sorted(self.rejected.items())))
        yield (
            f"That makes {counted(self.objects, 'object')} ({self.discovered:,} discovered), "
            f"{self.masks:,} with a mask and {self.descriptions:,} with a description."
        )
        for method, count in sorted(self.methods.items()):
            share = count.mentioned / count.objects
            yield from count_lines({f"scenes by method {method}, mentioning {share:.0%} of the objects": count.images})
        if self.missing:
            yield from count_lines(dict(sorted(self.missing.items())))
            yield f"Each is listed in {self.report}"


def take_stock(folder: Folder, plans: Sequence[ChunkPlan], kinds: Sequence[Kind], summary: GroundSummary) -> None:
    """Count what is stored, and write the report of what is missing among these kinds."""
    report = Report()
    for plan in plans:
        _count_results(plan, summary)
        _list_missing(plan, kinds, report)
    summary.missing = report.counts
    summary.report = folder.root / "reports" / "grounding" / "missing.csv"
    replace_file(summary.report, report.csv_parts())


def notes_on_other_settings(folder: Folder, plans: Sequence[ChunkPlan], identity: Mapping[Kind, Any]) -> list[str]:
    """Results are never replaced unasked, so a user who changed the model is told why nothing happens."""
    notes = []
    for kind, settings in identity.items():
        others = [
            run
            for run, used in enumerate(folder.manifest.grounding.runs)
            if chosen_settings(used.get(kind, {})) != settings
        ]
        kept = (plan.covers[kind] & ~plan.wants[kind] & np.isin(plan.results.runs(kind), others) for plan in plans)
        if count := sum(int(own.sum()) for own in kept):
            notes.append(
                f"Kept {count:,} of the {kind}, which had other settings. "
                f"To replace them, add: --stage {_STAGE_OF[kind]} --redo"
            )
    return notes


def _chosen(plan: ChunkPlan, kind: Kind) -> Mask:
    return plan.chosen_boxes if kind in ("masks", "descriptions") else plan.chosen


def _count_results(plan: ChunkPlan, summary: GroundSummary) -> None:
    boxes, results = np.flatnonzero(_chosen(plan, "masks")), plan.results
    summary.objects += len(boxes)
    summary.discovered += int(plan.discovered[boxes].sum())
    masks = results.rows("masks", ["origin", "reason"], boxes)
    summary.masks += len(masks["origin"].filter(masks["reason"].is_null()).drop_null())
    summary.descriptions += len(results.rows("descriptions", ["brief"], boxes)["brief"].drop_null())
    images = np.flatnonzero(plan.chosen)
    scenes = results.rows("scenes", ["method", "mentioned"], images).to_pylist()
    for scene, objects in zip(scenes, np.diff(plan.chunk.box_offsets)[images].tolist(), strict=True):
        if scene["method"]:
            count = summary.methods.setdefault(scene["method"], MethodCount())
            count.images += 1
            count.objects += objects
            count.mentioned += scene["mentioned"]


def _list_missing(plan: ChunkPlan, kinds: Sequence[Kind], report: Report) -> None:
    chunk = plan.chunk
    if {"descriptions", "scenes"} & set(kinds):
        report.add_all(f"image skipped: {WITHHELD}", chunk.images["image_id"].filter(plan.withheld))
    if "descriptions" in kinds:
        small = _chosen(plan, "descriptions") & plan.too_small
        report.add_all("description skipped: too small to describe", region_ids(chunk.boxes.filter(small)))
    for kind in kinds:
        chosen = np.flatnonzero(_chosen(plan, kind))
        rows = plan.results.rows(kind, ["reason", "detail", *["brief"] * (kind == "descriptions")], chosen)
        items = (region_ids(chunk.boxes) if kind in ("masks", "descriptions") else chunk.images["image_id"]).take(
            chosen
        )
        has_brief = numbers(rows["brief"].is_valid()) if kind == "descriptions" else np.zeros(len(rows), bool)
        for reason in pc.unique(rows["reason"]).drop_null().to_pylist():
            listed = equals(rows["reason"], reason)
            for noun, own in ((_NOUNS[kind], listed & ~has_brief), ("description's details", listed & has_brief)):
                report.add_all(
                    f"{noun} {explained(reason)}", items.filter(own), rows["detail"].filter(own).fill_null("")
                )
