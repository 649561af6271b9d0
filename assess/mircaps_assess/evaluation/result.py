"""What every evaluation takes and gives. Intervals resample whole images, as the regions of one are not independent."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from mircaps_core.arguments import File
from mircaps_core.boxes import Floats
from mircaps_core.chosen import EVERYTHING, Filters
from mircaps_core.columns import Indices
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.printable import Printable, count_lines, counted

Interval: TypeAlias = tuple[float, float]

MOST_RESAMPLES = 100_000

# How often each image was drawn, a row for each resample.
Weights: TypeAlias = NDArray[np.uint8]
# Metrics by name, with a value for each resample; NaN where undefined.
Statistic: TypeAlias = Callable[[Weights], dict[str, Floats]]
# The statistic over just these images.
Measure: TypeAlias = Callable[[Indices], Statistic]

_WEIGHTS_AT_ONCE = 250_000


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """What to score against, and how. `mircaps.evaluate` describes the fields. `splits` is `test` by default."""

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
        if self.references is not None and (self.splits or self.filters.keywords):
            raise MircapsError("Splits and filters choose the dataset's rows. Leave them out with --references.")

    def rows(self, config: str) -> Filters:
        return self.filters.open(config, self.splits or "test", keep_leaks=self.keep_leaks)


USUAL = Scoring()


class Scores(msgspec.Struct, omit_defaults=True):
    """By metric. A metric that is undefined for these rows is absent, and so is an interval from one image."""

    pictures: int
    scores: dict[str, float]
    intervals: dict[str, Interval] = {}
    gains: dict[str, float] = {}
    gain_intervals: dict[str, Interval] = {}

    def lines(self, title: str) -> Iterator[str]:
        yield f"{title}: {counted(self.pictures, 'image')}" + (", with 95% intervals" if self.intervals else "")
        for name, value in self.scores.items():
            line = f"  {name:<12}{value:>8.4f}"
            if name in self.intervals:
                line += "  [{:.4f}, {:.4f}]".format(*self.intervals[name])
            if name in self.gains:
                line += f"   gain {self.gains[name]:+.4f}"
            if name in self.gain_intervals:
                line += "  [{:+.4f}, {:+.4f}]".format(*self.gain_intervals[name])
            yield line


@dataclass
class Evaluation(Printable):
    task: str
    overall: Scores
    by_source: dict[str, Scores]
    left_out: dict[str, int]
    notes: list[str]

    def lines(self) -> Iterator[str]:
        only = next(iter(self.by_source)) if len(self.by_source) == 1 else None
        for title, scores in {only or "Overall": self.overall, **self.by_source}.items():
            yield from scores.lines(title)
        yield from (*count_lines(self.left_out), *self.notes)


def summed(rows: Floats, images: Indices, formula: Callable[..., dict[str, Floats]]) -> Measure:
    """A measure that `formula` computes from the sum of each column of `rows`. `images` says whose each row is."""
    by_image = np.array([np.bincount(images, column) for column in rows.T])

    def within(chosen: Indices) -> Statistic:
        own = by_image[:, chosen]
        return lambda weights: formula(*(own @ weights.T.astype(np.float64)))

    return within


def mean(name: str, values: Floats, images: Indices) -> Measure:
    """The mean of the values that are not NaN."""
    columns = np.column_stack([np.nan_to_num(values), ~np.isnan(values)])
    return summed(columns, images, lambda total, count: {name: total / count})


def evaluation(
    task: str,
    systems: Sequence[Sequence[Measure]],
    sources: Sequence[str],
    scoring: Scoring,
    left_out: Counter[str],
    notes: list[str],
) -> Evaluation:
    """`systems` are the measures of the predictions, then of any baseline. `sources` has each image's, or ""."""
    overall = _scores(systems, np.arange(len(sources)), scoring)
    of_image, names = np.array(sources), sorted(set(sources))
    by_source = {
        name: overall if len(names) == 1 else _scores(systems, np.flatnonzero(of_image == name), scoring)
        for name in names
        if name
    }
    return Evaluation(task, overall, by_source, dict(+left_out), notes)


def _scores(systems: Sequence[Sequence[Measure]], images: Indices, scoring: Scoring) -> Scores:
    statistics = [[measure(images) for measure in system] for system in systems]
    parts: list[dict[str, list[Floats]]] = [{} for _ in systems]
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        for weights in _draws(len(images), scoring):
            for own, found in zip(statistics, parts, strict=True):
                for statistic in own:
                    for name, values in statistic(weights).items():
                        found.setdefault(name, []).append(values)
    ours, *baseline = ({name: np.concatenate(values) for name, values in found.items()} for found in parts)
    # Both systems see the same resamples, so what an image's difficulty adds to both cancels.
    gains = {name: values - other[name] for other in baseline for name, values in ours.items()}
    return Scores(len(images), *_summary(ours), *_summary(gains))


def _draws(count: int, scoring: Scoring) -> Iterator[Weights]:
    """First the images as they are."""
    yield np.ones((1, count), np.uint8)
    chance, at_once = np.random.default_rng(scoring.seed), max(1, _WEIGHTS_AT_ONCE // count)
    for done in range(0, scoring.resamples if count > 1 else 0, at_once):
        rows = min(at_once, scoring.resamples - done)
        drawn = chance.integers(0, count, (rows, count)) + np.arange(rows)[:, None] * count
        yield np.bincount(drawn.ravel(), minlength=rows * count).astype(np.uint8).reshape(rows, count)


def _summary(values: dict[str, Floats]) -> tuple[dict[str, float], dict[str, Interval]]:
    scores = {name: float(own[0]) for name, own in values.items() if np.isfinite(own[0])}
    intervals = {}
    for name in scores:
        if len(resampled := values[name][1:][np.isfinite(values[name][1:])]):
            low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
            intervals[name] = (low, high)
    return scores, intervals
