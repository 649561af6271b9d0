"""The paper's Tables 5, 6, 13 and 14, from a study's ratings."""

import math
from collections import Counter
from collections.abc import Iterator
from statistics import fmean

import msgspec
import numpy as np
from numpy.typing import NDArray

from mircaps_assess.review.answers import LEVELS, QUESTIONS, Answers, Rater, rater_name, rater_of
from mircaps_assess.review.study import Item, Study
from mircaps_core.arguments import one_or_many
from mircaps_core.errors import MircapsError
from mircaps_core.folder.ratings import Rating, read_ratings
from mircaps_core.selection import Names

# Indexed by rater, item and question: 1 for yes, 0 for no, and -1 for no answer.
_Grid = NDArray[np.int8]

# Landis and Koch (1977): each band's upper end.
_BANDS = {0.0: "poor", 0.2: "slight", 0.4: "fair", 0.6: "moderate", 0.8: "substantial", math.inf: "almost perfect"}


class YesShares(msgspec.Struct):
    """The share of yes in percent: for each question (the paper's Equation 2), then over all of them (Equation 3)."""

    percent_yes: list[float | None]
    answers: list[int]


class Agreement(msgspec.Struct):
    """Over the `items` that every rater answered. Kappa is None if all answers were the same."""

    kappa: float | None
    band: str | None
    observed: float | None
    items: int


class LevelResults(msgspec.Struct):
    """People's ratings alone. `scores` is Table 5, `raters` Table 13 or 14, and `agreement` Table 6."""

    items: int
    scores: YesShares
    raters: dict[str, YesShares]
    sources: dict[str, YesShares]
    # For each question, then their mean. Empty with fewer than two raters.
    agreement: list[Agreement]


class ModelResults(msgspec.Struct):
    scores: YesShares
    # Here "yes" is that the model answered as most people did, where they had a majority.
    like_people: YesShares


class StudyResults(msgspec.Struct):
    notes: list[str]
    people: dict[str, LevelResults]
    # By model, then by level.
    model_labelled: dict[str, dict[str, ModelResults]]
    # Stored answers that are not in the tables, by reason.
    left_out: dict[str, int]


def results_of(study: Study, raters: Names = None) -> StudyResults:
    left_out = Counter[str]()
    grids: dict[Rater, _Grid] = {}
    names: dict[Rater, str] = {}
    for number, rating in counted_ratings(study, raters, left_out):
        if (rater := rater_of(rating)) not in grids:
            grids[rater], names[rater] = np.full((len(study.items), len(QUESTIONS)), -1, np.int8), rating.rater
        grids[rater][number, rating.question - 1] = bool(rating.answer)
    results = StudyResults(study.summary(), {}, {}, dict(left_out))
    for level in LEVELS:
        chosen = [number for number, item in enumerate(study.items) if item.level == level]
        own = {rater: grid[chosen] for rater, grid in sorted(grids.items()) if (grid[chosen] >= 0).any()}
        people = {names[rater]: grid for rater, grid in own.items() if not rater[0]}
        together = np.array(list(people.values()), np.int8).reshape(len(people), len(chosen), len(QUESTIONS))
        if people:
            results.people[level] = _level_results([study.items[number] for number in chosen], people, together)
        lead = (together == 1).sum(axis=0) - (together == 0).sum(axis=0)
        for rater, grid in own.items():
            if rater[0]:
                alike = np.where((lead != 0) & (grid >= 0), (lead > 0) == (grid == 1), -1).astype(np.int8)
                results.model_labelled.setdefault(names[rater], {})[level] = ModelResults(_scores(grid), _scores(alike))
    results.notes += _progress_notes(study, {names[rater]: grid for rater, grid in grids.items() if not rater[0]})
    return results


def counted_ratings(study: Study, raters: Names, left_out: Counter[str]) -> Iterator[tuple[int, Rating]]:
    """The answers about the study's items, each with its item's number. `raters` chooses among people."""
    given = [rating for rating in Answers(read_ratings(study.folder)) if rating.answer is not None]
    wanted = {rater_name(name).casefold() for name in one_or_many(raters)}
    people = {rating.rater.casefold(): rating.rater for rating in given if not rating.by_model}
    if unknown := wanted - people.keys():
        raise MircapsError(f"Nobody named {min(unknown)!r} has rated. Raters: {', '.join(people.values()) or 'none'}.")
    number_of = {item.rated: number for number, item in enumerate(study.items)}
    shown = {(item.rated.sha256, item.rated.bbox) for item in study.items}
    for rating in given:
        if wanted and not rating.by_model and rating.rater.casefold() not in wanted:
            left_out["by other raters"] += 1
        elif rating.rated in number_of:
            yield number_of[rating.rated], rating
        elif (rating.rated.sha256, rating.rated.bbox) in shown:
            left_out["about captions other than those now in use"] += 1
        else:
            left_out["about images or crops that are not in the sample, or not in this folder"] += 1


def _scores(grid: _Grid) -> YesShares:
    flat = grid.reshape(-1, len(QUESTIONS))
    yes, answers = (flat == 1).sum(axis=0).tolist(), (flat >= 0).sum(axis=0).tolist()
    yes, answers = [*yes, sum(yes)], [*answers, sum(answers)]
    return YesShares([100 * part / whole if whole else None for part, whole in zip(yes, answers, strict=True)], answers)


def _level_results(items: list[Item], people: dict[str, _Grid], together: _Grid) -> LevelResults:
    sources = np.array([item.source for item in items])
    return LevelResults(
        items=len(items),
        scores=_scores(together),
        raters={name: _scores(grid) for name, grid in people.items()},
        sources={source: _scores(together[:, sources == source]) for source in sorted(set(sources.tolist()))},
        agreement=_agreement(together) if len(people) > 1 else [],
    )


def _agreement(together: _Grid) -> list[Agreement]:
    def described(kappa: float | None, observed: float | None, items: int) -> Agreement:
        return Agreement(kappa, None if kappa is None else band(kappa), observed, items)

    rows = []
    for answers in together.transpose(2, 1, 0):
        yes = answers[(answers >= 0).all(axis=1)].sum(axis=1, dtype=np.int64)
        counts = np.column_stack([yes, len(together) - yes])
        kappa, agreeing = (fleiss_kappa(counts), observed_agreement(counts)) if len(yes) else (None, None)
        rows.append(described(kappa, agreeing, len(yes)))
    kappas = [row.kappa for row in rows if row.kappa is not None]
    observed = [row.observed for row in rows if row.observed is not None]
    mean_kappa, mean_observed = (fmean(values) if values else None for values in (kappas, observed))
    return [*rows, described(mean_kappa, mean_observed, min(row.items for row in rows))]


def _progress_notes(study: Study, people: dict[str, _Grid]) -> list[str]:
    finished = {name: int((grid >= 0).all(axis=1).sum()) for name, grid in sorted(people.items())}
    if all(count == len(study.items) for count in finished.values()):
        return []
    progress = ", ".join(f"{name} {count:,}" for name, count in finished.items())
    kappa = " Kappa covers only what all of them answered; --rater chooses among them." * (len(people) > 1)
    return [f"Unfinished. Rated in full, of {len(study.items):,}: {progress}.{kappa}"]


def observed_agreement(counts: NDArray[np.int64]) -> float:
    """The share of pairs of raters that agree. `counts[subject, answer]` is how many raters gave that answer."""
    raters = counts.sum(axis=1)
    return float(((counts * (counts - 1)).sum(axis=1) / (raters * (raters - 1))).mean())


def fleiss_kappa(counts: NDArray[np.int64]) -> float | None:
    """Fleiss' kappa, for two or more raters of every subject. None if all gave one answer throughout: that is 0/0."""
    by_chance = float(((counts.sum(axis=0) / counts.sum()) ** 2).sum())
    return None if by_chance == 1 else (observed_agreement(counts) - by_chance) / (1 - by_chance)


def band(kappa: float) -> str:
    """The scale is stated in hundredths (0.61 to 0.80, and so on), so kappa is rounded to those."""
    return next(name for end, name in _BANDS.items() if round(kappa, 2) <= end)
