"""Fitting an asymmetric generalised Gaussian by its moments, as NIQE and BRISQUE both do."""

import math
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mircaps_assess.iqa.coefficients import Coefficients, row_squares
from mircaps_core.boxes import Floats


class Fit(NamedTuple):
    """NaN where one side has no values."""

    shape: Floats
    # The root mean square of the values below zero, and of those above.
    left: Floats
    right: Floats
    # Turns those two into the distribution's scales.
    to_scale: Floats
    mean: Floats


@cache
def parameters(name: str) -> dict[str, Floats]:
    """The arrays of a shipped model. `parameters/NOTICE` says whose they are."""
    with (files("mircaps_assess.iqa") / "parameters" / f"{name}.npz").open("rb") as file:
        return dict(np.load(file, allow_pickle=False))


def moments(rows: Coefficients) -> Floats:
    """For each row: the count and the sum of squares below zero, the same above, and the sum of magnitudes.

    They add up, so the moments of an image are the sum of those of its rows.
    """
    below = np.minimum(rows, np.zeros(rows.shape[1], np.float32))
    above = rows - below
    squares = [row_squares(below), row_squares(above)]
    magnitudes = np.einsum("ij->i", np.subtract(above, below, out=above))
    return np.stack([_count(rows < 0), squares[0], _count(rows > 0), squares[1], magnitudes], axis=1, dtype=np.float64)


def fit(sums: Floats, count: int) -> Fit:
    """`sums` has `moments` along its last axis, each over `count` values."""
    below, squares_below, above, squares_above, magnitudes = np.moveaxis(sums, -1, 0)
    with np.errstate(all="ignore"):
        left, right = np.sqrt(squares_below / below), np.sqrt(squares_above / above)
        skew = left / right
        ratio = magnitudes**2 / (count * (squares_below + squares_above))
        ratio *= (skew**3 + 1) * (skew + 1) / (skew**2 + 1) ** 2
    shapes, midpoints, to_scale, to_mean = _shape_table()
    # The authors' search gives the first shape for NaN, and NIQE averages it in.
    at = np.searchsorted(midpoints, np.nan_to_num(ratio))
    return Fit(shapes[at], left, right, to_scale[at], (right - left) * to_scale[at] * to_mean[at])


@cache
def _shape_table() -> tuple[Floats, Floats, Floats, Floats]:
    shapes = np.arange(200, 10_001) / 1000
    one, two, three = (np.array([math.gamma(k / shape) for shape in shapes.tolist()]) for k in (1, 2, 3))
    ratios = two**2 / (one * three)
    return shapes, (ratios[1:] + ratios[:-1]) / 2, np.sqrt(one / three), two / one


def _count(chosen: NDArray[np.bool_]) -> NDArray[np.uint16]:
    # No row is longer than the longest side that an image may have.
    return np.asarray(chosen.view(np.uint8).sum(axis=1, dtype=np.uint16))
