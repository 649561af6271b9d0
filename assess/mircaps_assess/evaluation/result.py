"""What every evaluation takes and gives."""

import os
from dataclasses import dataclass
from typing import TypeAlias

import msgspec

from mircaps_core.chosen import EVERYTHING, ChosenRows, Filters
from mircaps_core.errors import MircapsError, check_number

File: TypeAlias = str | os.PathLike[str]
Interval: TypeAlias = tuple[float, float]

MOST_RESAMPLES = 100_000


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """What to score against, and how.

    Attributes:
        references: A file of ground truth. Without one, the dataset's rows are the truth.
        filters: The dataset folder, and which of its rows.
        splits: By default `test`.
        keep_leaks: Also score rows that have a near-duplicate in a training split.
        baseline: Other predictions for the same rows. Each score then comes with its gain over them.
        resamples: Of the images, for the 95% intervals; 0 for none.
        seed: Chooses the resamples.
        device: For the models that score: `cuda`, `cuda:N`, `mps` or `cpu`.
    """

    references: File | None = None
    filters: Filters = EVERYTHING
    splits: tuple[str, ...] = ()
    keep_leaks: bool = False
    baseline: File | None = None
    resamples: int = 1000
    seed: int = 0
    device: str | None = None

    def __post_init__(self) -> None:
        check_number("--resamples", self.resamples, least=0, most=MOST_RESAMPLES)
        check_number("--seed", self.seed, least=0)
        if self.references is not None and (self.splits or self.filters != Filters(self.filters.root)):
            raise MircapsError("Splits and filters choose the dataset's rows. Leave them out with --references.")

    def rows(self, config: str) -> ChosenRows:
        return ChosenRows(self.filters, config, self.splits or "test", keep_leaks=self.keep_leaks)


USUAL = Scoring()


class Scores(msgspec.Struct, omit_defaults=True):
    """By metric. A metric that is undefined for these rows is absent, and so is an interval from one image."""

    pictures: int
    scores: dict[str, float]
    intervals: dict[str, Interval] = {}
    gains: dict[str, float] = {}
    gain_intervals: dict[str, Interval] = {}


class Evaluation(msgspec.Struct):
    task: str
    overall: Scores
    by_source: dict[str, Scores]
    left_out: dict[str, int]
    notes: list[str]
