"""What `assess` returns and prints."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mircaps_core.assessment import Assessment, Figure
from mircaps_core.printable import Printable, counted

_SUMMARISED = {
    "width": "width", "height": "height", "brightness": "brightness", "contrast": "contrast", "sharpness": "sharpness",
    "niqe": "NIQE", "brisque": "BRISQUE", "piqe": "PIQE",
}  # fmt: skip


@dataclass(frozen=True)
class Assessed(Printable):
    assessment: Assessment
    # The HTML report. The JSON and the tables of images, near-duplicates and scores lie beside it.
    report: Path

    def lines(self) -> list[str]:
        return [*_summary_lines(self.assessment), *self.closing_lines()]

    def closing_lines(self) -> list[str]:
        return [*self.assessment.left_out.values(), f"Report: {self.report}"]


def _summary_lines(assessment: Assessment) -> Iterator[str]:
    overall, paper, duplicates = assessment.overall, assessment.paper, assessment.duplicates
    counts = overall.counts
    yield (
        f"{counted(counts.pictures, 'image')}, {counted(counts.boxes, 'box')}, {counted(counts.captions, 'caption')}, "
        f"{counted(counts.region_captions, 'region caption')}"
    )
    heading = f"  95% interval, from {counted(assessment.sample.size, 'image')}" if assessment.sample else ""
    yield f"  {'':<20}{'mean':>10}{'paper':>10}{heading}"
    for name, title in _SUMMARISED.items():
        yield from _figure_line(title, overall.measures.get(name), paper["measures"][name])
    for level in ("image", "region"):
        yield from _figure_line(f"CLIPScore, {level}", overall.clip_score.get(level), paper["clip_score"][level])
    advice = " Run: mircaps verify" if overall.integrity.corrupted else ""
    yield f"Corrupted: {overall.integrity.corrupted:,} of {counted(overall.integrity.checked, 'image')}.{advice}"
    yield (
        f"Images with a near-duplicate: {duplicates.pictures_with_twin:,}. "
        f"Validation or test images with one in train: {sum(duplicates.leaks.values()):,}."
    )
    if own := assessment.against:
        splits = ", ".join(f"{count:,} in {split}" for split, count in own.by_split.items())
        yield (
            f"Your images with a near-duplicate in the dataset: {own.pictures_with_twin:,} of {own.pictures:,}"
            + (f" ({splits}); see against.csv." if splits else ".")
        )
        if own.unreadable:
            yield f"Your files that could not be read, and were not checked: {len(own.unreadable):,}; see the report."


def _figure_line(title: str, figure: Figure | None, paper: float) -> Iterator[str]:
    if figure:
        interval = f"  {figure.interval[0]:,.2f} to {figure.interval[1]:,.2f}" if figure.interval else ""
        yield f"  {title:<20}{figure.mean:>10,.2f}{paper:>10,.2f}{interval}"
