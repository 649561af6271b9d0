"""NIQE (Mittal et al., 2013) and BRISQUE (Mittal et al., 2012), which fit the same generalised Gaussians."""

import math
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mircaps_assess.iqa.coefficients import Coefficients, bands, halved, normalised, row_squares
from mircaps_core.boxes import Floats
from mircaps_core.images.reading import Pixels

NIQE_BLOCK = 96

_NEIGHBOURS = ((0, 1), (1, 0), (1, 1), (1, -1))
# MATLAB's `imresize(image, 0.5)`: bicubic, antialiased.
HALVING = tuple(weight / 256 for weight in (-3, -9, 29, 111, 111, 29, -9, -3))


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


def niqe_score(grey: Pixels, coefficients: Coefficients) -> float:
    """How far the statistics lie from those of pristine images.

    `grey` is a whole number of blocks, and `coefficients` are its own, with the edge repeated beyond it.
    """
    half = halved(grey, (grey.shape[0] // 2, grey.shape[1] // 2), HALVING, "symmetric")
    features = np.hstack(
        [_niqe_features(coefficients, NIQE_BLOCK), _niqe_features(normalised(half, "edge"), NIQE_BLOCK // 2)]
    )
    complete = features[~np.isnan(features).any(axis=1)]
    if len(complete) < 2:
        return np.nan
    pristine = parameters("niqe")
    offset = pristine["mean"] - np.nanmean(features, axis=0)
    covariance = (pristine["covariance"] + np.cov(complete, rowvar=False)) / 2
    return float(np.sqrt(offset @ np.linalg.solve(covariance, offset)))


def _niqe_features(coefficients: Coefficients, side: int) -> Floats:
    """18 for each block."""
    height, width = coefficients.shape
    sums = []
    for band in bands(height, width, side):
        blocks = coefficients[band].reshape(-1, side, width // side, side).swapaxes(1, 2).reshape(-1, side, side)
        planes = (
            blocks if shift is None else blocks * np.roll(blocks, shift, (1, 2)) for shift in (None, *_NEIGHBOURS)
        )
        sums.append(np.stack([moments(plane.reshape(len(blocks), -1)) for plane in planes], axis=1))
    fitted = fit(np.concatenate(sums), side * side)
    left, right = fitted.left * fitted.to_scale, fitted.right * fitted.to_scale
    of_products = np.stack([fitted.shape, fitted.mean, left, right], axis=2)[:, 1:].reshape(len(left), -1)
    return np.column_stack([fitted.shape[:, 0], (left[:, 0] + right[:, 0]) / 2, of_products])


def brisque_score(grey: Pixels, coefficients: Coefficients) -> float:
    """A regression from the statistics to opinions. `coefficients` are those of `grey`, with black beyond it."""
    if min(grey.shape) < 4:
        return np.nan
    half = halved(grey, (-(-grey.shape[0] // 2), -(-grey.shape[1] // 2)), HALVING, "symmetric")
    features = np.concatenate([_brisque_features(coefficients), _brisque_features(normalised(half, "constant"))])
    model = parameters("brisque")
    scaled = 2 * (features - model["lowest"]) / (model["highest"] - model["lowest"]) - 1
    likeness = np.exp(-model["gamma"] * np.square(model["vectors"] - scaled).sum(axis=1))
    return float(model["weights"] @ likeness - model["rho"])


def _brisque_features(coefficients: Coefficients) -> Floats:
    """Two of the coefficients, and four of their products with each of four neighbours."""
    height, width = coefficients.shape
    sums = np.zeros((5, 5))
    for band in bands(height, width):
        own, above = coefficients[band], coefficients[np.arange(band.start, band.stop) - 1]
        left = np.roll(own, 1, axis=1)
        pairs = ((own, left), (own, above), (own, np.roll(above, 1, axis=1)), (above, left))
        sums[0] += moments(own).sum(axis=0)
        for total, (first, second) in zip(sums[1:], pairs, strict=True):
            total += moments(first * second).sum(axis=0)
    # The coefficients themselves get a symmetric fit.
    sums[0, [0, 2]], sums[0, [1, 3]] = height * width / 2, sums[0, [1, 3]].mean()
    fitted = fit(sums, height * width)
    of_products = np.column_stack([fitted.shape, fitted.mean, fitted.left**2, fitted.right**2])[1:]
    return np.array([fitted.shape[0], fitted.left[0] ** 2, *of_products.ravel()])
