"""From values to the figures that are reported: histograms, the choice of a sample, and its 95% intervals."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mircaps_assess.pixels.cache import keys_of
from mircaps_assess.statistics.tallies import BOX_SIZES, CaptionTally, SourceTally
from mircaps_core.assessment import SIZE_MEASURES, CaptionFigures, Counts, Figure, Figures, Histogram, Integrity
from mircaps_core.boxes import Floats
from mircaps_core.columns import Column, Indices, Mask, python_values
from mircaps_core.schemas import SPLITS

# The measure by which each fault is ranked, and its sign: 1 where the lowest is the worst.
FAULTS = {
    "darkest": ("brightness", 1), "brightest": ("brightness", -1), "flattest": ("contrast", 1),
    "blurriest": ("sharpness", 1), "narrowest": ("aspect_ratio", 1), "widest": ("aspect_ratio", -1),
    "smallest": ("pixels", 1), "niqe": ("niqe", -1), "brisque": ("brisque", -1), "piqe": ("piqe", -1),
}  # fmt: skip

_MOST_BINS = 40
_WORST_LISTED = 20

_Z = NormalDist().inv_cdf(0.975)
# Student's t for 1 to 4 degrees of freedom, where the series below is not yet close.
_SMALL_T = (12.706, 4.303, 3.182, 2.776)


@dataclass(frozen=True)
class PairScores:
    """The CLIPScore of each scored pair, the row of its image, and whether it is of a region."""

    scores: NDArray[np.float32]
    images: NDArray[np.int32]
    of_region: Mask


@dataclass(frozen=True)
class Evidence:
    """Everything measured. The arrays have an item for each image of the folder."""

    measures: Mapping[str, Floats]
    chosen: Mask
    damaged: Mask
    pairs: PairScores | None


def figures_of(tally: SourceTally, evidence: Evidence, rows: slice) -> Figures:
    """For the images `rows`, which `tally` counted."""
    measures = {name: values[rows] for name, values in evidence.measures.items()}
    checked, corrupted = int(evidence.chosen[rows].sum()), int(evidence.damaged[rows].sum())
    sizes = np.column_stack([measures["width"], measures["height"]]).astype(np.int64)
    share = None if evidence.chosen.all() or not checked else checked / len(sizes)
    by_area = sizes[np.argsort(sizes.prod(axis=1), kind="stable")[[0, -1]]].tolist() if len(sizes) else []
    categories, box_sizes = Counter[str](), dict.fromkeys(BOX_SIZES, 0)
    for (category, size), count in sorted(tally.boxes.items()):
        categories[category] += count
        box_sizes[size] += count
    return Figures(
        counts=Counts(*tally.counts.sum(axis=0).tolist()),
        splits={split: Counts(*row) for split, row in zip(SPLITS, tally.counts.tolist(), strict=True)},
        captions={level: figures for level, own in tally.captions.items() if (figures := _captions(own))},
        masks=tally.masks,
        categories=dict(categories.most_common()),
        box_sizes=box_sizes,
        box_scale=figure_of(np.concatenate([np.empty(0, np.float32), *tally.box_scales])),
        smallest=tuple(by_area[0]) if by_area else None,
        largest=tuple(by_area[1]) if by_area else None,
        measures={
            name: figure
            for name, values in measures.items()
            if (figure := figure_of(values[np.isfinite(values)], None if name in SIZE_MEASURES else share))
        },
        integrity=Integrity(
            checked, corrupted, corrupted / max(checked, 1), rate_interval(corrupted, checked, share) if share else None
        ),
        clip_score=_clip_scores(evidence.pairs, rows, share) if evidence.pairs else {},
        images_by_category={name: tally.images_by_category[name] for name, _ in categories.most_common()},
    )


def worst_images(image_ids: Column, measures: Mapping[str, Floats]) -> dict[str, dict[str, float]]:
    """A measure in which all images are equal has no worst."""
    measures, found = {**measures, "pixels": measures["width"].astype(np.float64) * measures["height"]}, {}
    for fault, (name, sign) in FAULTS.items():
        values = measures.get(name, np.empty(0))
        if len(known := np.flatnonzero(np.isfinite(values))) and np.ptp(values[known]):
            worst = known[np.argsort(sign * values[known], kind="stable")[:_WORST_LISTED]]
            found[fault] = dict(zip(image_ids.take(worst).to_pylist(), values[worst].round(4).tolist(), strict=True))
    return found


def figure_of(values: NDArray[Any], share: float | None = None, images: Indices | None = None) -> Figure | None:
    """`share` is how much of the population was sampled, if it was; `images` as for `mean_interval`."""
    if not len(values):
        return None
    lowest, low, median, high, highest = np.quantile(values, [0, 0.005, 0.5, 0.995, 1]).tolist()
    # Only in large sets do a few outliers go into the outer bins, so as not to squeeze the rest.
    edges = _edges(*((low, high) if len(values) > 400 else (lowest, highest)), whole=values.dtype.kind == "i")
    counts = np.histogram(values, [-np.inf, *edges[1:-1], np.inf])[0].tolist()
    mean, deviation = float(values.mean(dtype=float)), float(values.std(dtype=float))
    interval = mean_interval(values, share, images) if share else None
    return Figure(len(values), mean, deviation, lowest, median, highest, Histogram(edges, counts), interval)


def round_step(least: float) -> float:
    """The smallest of 1, 2 or 5 times a power of ten that is no less."""
    unit = 10.0 ** math.floor(math.log10(least))
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)


def _edges(low: float, high: float, *, whole: bool) -> list[float]:
    """Round numbers, a round step apart."""
    step = round_step(max((high - low) / _MOST_BINS, abs(high) / 1000, 1 if whole else 0.001))
    return [round(step * index, 6) for index in range(math.floor(low / step), math.floor(high / step) + 2)]


def _captions(tally: CaptionTally) -> CaptionFigures | None:
    if not tally.words or not (words := figure_of(np.concatenate(tally.words))):
        return None
    count = words.count
    return CaptionFigures(
        captions=count,
        subjects=tally.subjects,
        per_subject=count / tally.subjects,
        characters=tally.characters / count,
        words=words,
        sentences=tally.sentences / count,
        origins=dict(tally.origins.most_common()),
    )


def _clip_scores(pairs: PairScores, rows: slice, share: float | None) -> dict[str, Figure]:
    own = (pairs.images >= rows.start) & (pairs.images < rows.stop)
    result = {}
    for level, wanted in (("image", own & ~pairs.of_region), ("region", own & pairs.of_region), ("overall", own)):
        if figure := figure_of(pairs.scores[wanted], share, pairs.images[wanted].astype(np.int64)):
            # As in torchmetrics, the floor at zero applies to the mean and not to each pair.
            figure.mean = max(figure.mean, 0.0)
            figure.interval = figure.interval and (max(figure.interval[0], 0.0), max(figure.interval[1], 0.0))
            result[level] = figure
    return result


def choose(image_ids: Column, size: int, seed: int) -> Mask:
    """A simple random sample. A larger one with the same seed contains it, and so reuses its cached results."""
    lots = keys_of(f"{seed}/{image_id}" for image_id in python_values(image_ids))
    chosen = np.zeros(len(lots), bool)
    chosen[np.argsort(lots)[:size]] = True
    return chosen


def mean_interval(values: Floats, share: float, images: Indices | None = None) -> tuple[float, float] | None:
    """For the mean of a population of which `share` was sampled.

    Values that belong to one image were drawn together, so `images` says whose each is.
    """
    mean = float(values.mean(dtype=float))
    residuals = values - mean
    if images is not None:
        residuals = np.bincount(images, residuals)[np.bincount(images) > 0].astype(np.float64)
    draws = len(residuals)
    if draws < 2:
        return None
    error = math.sqrt((1 - share) * float(residuals @ residuals) * draws / (draws - 1)) / len(values)
    return mean - _student(draws - 1) * error, mean + _student(draws - 1) * error


def rate_interval(hits: float, draws: int, share: float) -> tuple[float, float]:
    """Wilson's interval, which still says something when there are no hits."""
    rate, spread = hits / draws, _Z**2 * (1 - share) / draws
    reach = math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    return max(0, (rate + spread / 2 - reach) / (1 + spread)), min(1, (rate + spread / 2 + reach) / (1 + spread))


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t, by Fisher's series: the base install has no SciPy."""
    if freedom <= len(_SMALL_T):
        return _SMALL_T[freedom - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + sum(term / freedom**power for power, term in enumerate(terms, 1))
