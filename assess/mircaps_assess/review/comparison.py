"""The results of a blind pairwise study of two caption sets, as in DenseWorld's section 5.1."""

from collections.abc import Iterable, Sequence
from statistics import fmean

import msgspec

from mircaps_assess.review.answers import LEVELS
from mircaps_assess.review.items import StudyItem
from mircaps_assess.statistics.figures import rate_interval
from mircaps_core.folder.ratings import Rating

# An item, the rater's name, and what the first set got: 1 for a win, 0.5 for a tie, 0 for a loss.
_Vote = tuple[StudyItem, str, float]


class WinRate(msgspec.Struct):
    """Of the first set against the second. Each item counts once, however many rated it, and a tie counts half."""

    items: int
    wins: int
    ties: int
    losses: int
    rate: float
    # Wilson's 95% interval. All answers about one image, and about its crops, are one draw.
    interval: tuple[float, float]


class Comparison(msgspec.Struct):
    """Each part is by level. Models are in `model_labelled` alone."""

    sets: tuple[str, str]
    people: dict[str, WinRate]
    sources: dict[str, dict[str, WinRate]]
    raters: dict[str, dict[str, WinRate]]
    model_labelled: dict[str, dict[str, WinRate]]


def points_of(item: StudyItem, rating: Rating) -> float:
    return 0.5 if rating.answer == "tie" else float(rating.answer == (item.first_side == 0))


def comparison_of(sets: tuple[str, str], counted: Iterable[tuple[StudyItem, str, Rating]]) -> Comparison:
    """`counted` has each answer with its item and its rater's name."""
    people: list[_Vote] = []
    models: list[_Vote] = []
    for item, name, rating in counted:
        (models if rating.by_model else people).append((item, name, points_of(item, rating)))

    def by_rater(votes: list[_Vote]) -> dict[str, dict[str, WinRate]]:
        names = sorted({name for _, name, _ in votes})
        return {name: _by_level([vote for vote in votes if vote[1] == name]) for name in names}

    sources = sorted({item.source for item, _, _ in people})
    by_source = {source: _by_level([vote for vote in people if vote[0].source == source]) for source in sources}
    return Comparison(sets, _by_level(people), by_source, by_rater(people), by_rater(models))


def _by_level(votes: Sequence[_Vote]) -> dict[str, WinRate]:
    return {level: _win_rate(own) for level in LEVELS if (own := [vote for vote in votes if vote[0].level == level])}


def _win_rate(votes: Sequence[_Vote]) -> WinRate:
    by_item: dict[str, list[float]] = {}
    for item, _, points in votes:
        by_item.setdefault(item.id, []).append(points)
    rate, images = fmean(map(fmean, by_item.values())), len({item.rated.sha256 for item, _, _ in votes})
    wins, ties, losses = (sum(points == outcome for _, _, points in votes) for outcome in (1, 0.5, 0))
    return WinRate(len(by_item), wins, ties, losses, rate, rate_interval(rate * images, images, 0))
