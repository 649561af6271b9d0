"""How each source stands."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from mircaps_core.catalogue import CATALOGUE, NOT_IN_PAPER, PaperCounts, SourceFacts
from mircaps_core.errors import MircapsError
from mircaps_core.folder.store import Folder
from mircaps_core.printable import Printable, counted, table_lines
from mircaps_fetch.ingest.pipeline import Summary, count_captions

State = Literal["fetched", "already here", "incomplete", "needs you", "failed"]


@dataclass(frozen=True)
class Holdings:
    """What the folder holds of one of the paper's sources."""

    images: int = 0
    boxes: int = 0
    captions: int = 0
    region_captions: int = 0
    unmatched_captions: int = 0


@dataclass(frozen=True)
class Outcome:
    source: str
    state: State
    holdings: Holdings
    # What is missing and what to do about it, or "".
    problem: str = ""
    # Only where the source was ingested by this call.
    summary: Summary | None = None

    @property
    def facts(self) -> SourceFacts:
        return CATALOGUE[self.source]

    @property
    def paper(self) -> PaperCounts:
        """The paper's counts. A published version may also hold its publisher's own sources, which have none."""
        return self.facts.paper if self.source in CATALOGUE else NOT_IN_PAPER


@dataclass(frozen=True)
class FetchResult(Printable):
    outcomes: dict[str, Outcome]
    notes: list[str] = field(default_factory=list)

    @property
    def missing(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes.values() if outcome.problem]

    def lines(self) -> Iterator[str]:
        rows = [
            ["Source", "State", "Images", "(paper)", "Captions", "(paper)", "Region captions", "(paper)", "Unmatched"]
        ]
        counts = []
        for outcome in self.outcomes.values():
            ours, paper = outcome.holdings, outcome.paper
            own = [
                ours.images,
                paper.images,
                ours.captions,
                paper.captions,
                ours.region_captions,
                paper.region_captions,
            ]
            counts.append([*own, ours.unmatched_captions])
            rows.append([outcome.source, outcome.state, *(f"{count:,}" for count in counts[-1])])
        if len(counts) > 1:
            rows.append(["total", "", *(f"{sum(column):,}" for column in zip(*counts, strict=True))])
        yield from table_lines(rows, right=range(2, 9))
        yield from self.notes


class FetchIncomplete(MircapsError):
    """Some sources are missing. The others are in the folder, and `result` tells of all."""

    def __init__(self, result: FetchResult) -> None:
        # A release that cannot be listed fails every source in the same words.
        names_by_problem: dict[str, list[str]] = {}
        for outcome in result.missing:
            names_by_problem.setdefault(outcome.problem, []).append(outcome.source)
        problems = "".join(f"\n\n{', '.join(names)}: {problem}" for problem, names in names_by_problem.items())
        super().__init__(f"Missing: {len(result.missing)} of {counted(len(result.outcomes), 'source')}.{problems}")
        self.result = result


def holdings_of(folder: Folder, source: str) -> Holdings:
    entry = folder.manifest.sources.get(source)
    if entry is None or (entry.kind != "paper" and "restored" not in entry.facts):
        return Holdings()
    captions, regions = count_captions(folder, source)
    rows = {name: table.rows for name, table in entry.tables.items()}
    return Holdings(rows["images"], rows["boxes"], captions, regions, rows["unmatched"])
