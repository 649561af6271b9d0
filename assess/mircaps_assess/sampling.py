"""Choosing a sample of images, and the 95% intervals of what it shows."""

import math
from statistics import NormalDist

import numpy as np

from mircaps_assess.cache import keys_of
from mircaps_core.boxes import Floats
from mircaps_core.columns import Column, Indices, Mask, python_values

_Z = NormalDist().inv_cdf(0.975)
# Student's t for 1 to 4 degrees of freedom, where the series below is not yet close.
_SMALL_T = (12.706, 4.303, 3.182, 2.776)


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


def rate_interval(hits: int, draws: int, share: float) -> tuple[float, float]:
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
