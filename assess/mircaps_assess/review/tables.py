"""The paper's Tables 5, 6, 13 and 14, from a study's ratings."""

import math
from collections import Counter
from collections.abc import Iterator
from statistics import fmean

import msgspec
import numpy as np
from numpy.typing import NDArray

from mircaps_assess.review.answers import (
    LEVELS,
    QUESTIONS,
    Answers,
    chosen_raters,
    names_of,
    rater_of,
)
from mircaps_assess.review.comparison import Comparison, comparison_of
from mircaps_assess.review.study import Study
from mircaps_core.arguments import Names, one_or_many
from mircaps_core.folder.ratings import Rating, read_ratings

# Indexed by rater, item and question: 1 for yes, 0 for no, and -1 for no answer.
_Grid = NDArray[np.int8]

# Landis and Koch (1977): each band's upper end.
_BANDS = {0.0: "poor", 0.2: "slight", 0.4: "fair", 0.6: "moderate", 0.8: "substantial", math.inf: "almost perfect"}


class YesShares(msgspec.Struct):
    """The share of yes in percent: for each question (the paper's Equation 2), then over all of them (Equation 3)."""

    percent_yes: list[float | None]
    answers: list[int]


class Agreement(msgspec.Struct):
    """Over the `items` that all of `StudyResults.kappa_raters` answered. Kappa is None if all answers were the same."""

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
    # The people whose agreement is measured.
    kappa_raters: list[str] = []
    # The whole result of a pairwise study, which leaves `people` and `model_labelled` empty.
    comparison: Comparison | None = None


def results_of(study: Study, raters: Names = None) -> StudyResults:
    left_out, questions = Counter[str](), study.sample.questions
    counted = list(counted_ratings(study, raters, left_out))
    names = dict(sorted(names_of(rating for _, rating in counted).items()))
    grids = {rater: np.full((len(study.items), len(questions)), -1, np.int8) for rater in names}
    for number, rating in counted:
        grids[rater_of(rating)][number, questions.index(rating.question)] = bool(rating.answer)
    everyone = {names[rater]: grid for rater, grid in grids.items() if not rater[0]}
    results = StudyResults([*study.summary(), *_progress(everyone)], {}, {}, dict(sorted(left_out.items())))
    if sets := study.sample.compare:
        votes = [(study.items[number], names[rater_of(rating)], rating) for number, rating in counted]
        results.comparison = comparison_of(sets, sorted(votes, key=lambda vote: (vote[0].id, vote[1])))
        return results
    results.kappa_raters = list(everyone) if one_or_many(raters) else _far_enough(everyone)
    if rest := [name for name in everyone if name not in results.kappa_raters]:
        kappa = (
            f"Kappa is of {', '.join(results.kappa_raters)}" if len(results.kappa_raters) > 1 else "There is no kappa"
        )
        results.notes.append(f"{kappa}. Not far enough: {', '.join(rest)}. To choose the raters, repeat --rater.")
    for level in LEVELS:
        chosen = [number for number, item in enumerate(study.items) if item.level == level]
        own = {rater: grid[chosen] for rater, grid in grids.items() if (grid[chosen] >= 0).any()}
        people = {names[rater]: grid for rater, grid in own.items() if not rater[0]}
        together = np.array(list(people.values()), np.int8).reshape(len(people), len(chosen), len(QUESTIONS))
        if people:
            sources = np.array([study.items[number].source for number in chosen])
            results.people[level] = _level_results(sources, people, together, results.kappa_raters)
        lead = (together == 1).sum(axis=0) - (together == 0).sum(axis=0)
        for rater, grid in own.items():
            if rater[0]:
                alike = np.where((lead != 0) & (grid >= 0), (lead > 0) == (grid == 1), -1).astype(np.int8)
                results.model_labelled.setdefault(names[rater], {})[level] = ModelResults(_scores(grid), _scores(alike))
    return results


def counted_ratings(study: Study, raters: Names, left_out: Counter[str]) -> Iterator[tuple[int, Rating]]:
    """The answers about the study's items, each with its item's number. `raters` chooses among people."""
    questions = study.sample.questions
    latest = Answers(read_ratings(study.folder))
    given = [rating for rating in latest if rating.answer is not None and rating.question in questions]
    wanted = chosen_raters(raters, given)
    number_of = {item.rated: number for number, item in enumerate(study.items)}
    shown = {(item.rated.sha256, item.rated.bbox) for item in study.items}
    for rating in given:
        if wanted and not rating.by_model and rater_of(rating) not in wanted:
            left_out["by other raters"] += 1
        elif rating.rated in number_of:
            yield number_of[rating.rated], rating
        elif (rating.rated.sha256, rating.rated.bbox) in shown:
            left_out["about captions other than those now in use"] += 1
        else:
            left_out["about images or crops that are not in the sample, or not in this folder"] += 1


def _far_enough(people: dict[str, _Grid]) -> list[str]:
    """Those who finished. Until two have, those with at least half as many answers as whoever has most.

    Kappa needs every one of its raters on every item, so one answer under a mistyped name would leave it nothing.
    """
    answered = {name: int((grid >= 0).sum()) for name, grid in people.items()}
    finished = [name for name, grid in people.items() if answered[name] == grid.size]
    return finished if len(finished) > 1 else [name for name in people if 2 * answered[name] >= max(answered.values())]


def _scores(grid: _Grid) -> YesShares:
    flat = grid.reshape(-1, len(QUESTIONS))
    yes, answers = (flat == 1).sum(axis=0).tolist(), (flat >= 0).sum(axis=0).tolist()
    yes, answers = [*yes, sum(yes)], [*answers, sum(answers)]
    return YesShares([100 * part / whole if whole else None for part, whole in zip(yes, answers, strict=True)], answers)


def _level_results(
    sources: NDArray[np.str_], people: dict[str, _Grid], together: _Grid, kappa_raters: list[str]
) -> LevelResults:
    agreeing = together[[name in kappa_raters for name in people]]
    return LevelResults(
        items=len(sources),
        scores=_scores(together),
        raters={name: _scores(grid) for name, grid in people.items()},
        sources={source: _scores(together[:, sources == source]) for source in sorted(set(sources.tolist()))},
        agreement=_agreement(agreeing) if len(agreeing) > 1 else [],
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


def _progress(people: dict[str, _Grid]) -> list[str]:
    if all((grid >= 0).all() for grid in people.values()):
        return []
    progress = (f"{name} {(grid >= 0).all(axis=1).sum():,} of {len(grid):,}" for name, grid in people.items())
    return [f"Unfinished. Rated in full: {', '.join(progress)}."]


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
