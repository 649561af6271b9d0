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

# The coefficients, and their products with each of four neighbours.
_PLANES = 5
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
    """A column for each row: the count and sum of squares below zero, the same above, and the sum of magnitudes.

    They add up, so the moments of an image are the sum of those of its rows.
    """
    below = np.minimum(rows, np.zeros(rows.shape[1], np.float32))
    above = rows - below
    squares = [row_squares(below), row_squares(above)]
    magnitudes = np.einsum("ij->i", np.subtract(above, below, out=above))
    return np.array([_count(rows < 0), squares[0], _count(rows > 0), squares[1], magnitudes], np.float64)


def _planes(own: Coefficients, row_above: Coefficients) -> Coefficients:
    """The `_PLANES` along a new first axis. Rows wrap around."""
    wrapped = np.empty((*own.shape[:-2], own.shape[-2] + 1, own.shape[-1] + 1), np.float32)
    wrapped[..., 0, 1:], wrapped[..., 1:, 1:] = row_above, own
    wrapped[..., 0] = wrapped[..., -1]
    left, above, diagonal = wrapped[..., 1:, :-1], wrapped[..., :-1, 1:], wrapped[..., :-1, :-1]
    planes = np.empty((_PLANES, *own.shape), np.float32)
    planes[0] = own
    for plane, pair in zip(planes[1:], ((own, left), (own, above), (own, diagonal), (above, left)), strict=True):
        np.multiply(*pair, out=plane)
    return planes


def fit(sums: Floats, count: Floats) -> Fit:
    """`sums` has `moments` along its first axis, each over `count` values."""
    below, squares_below, above, squares_above, magnitudes = sums
    with np.errstate(all="ignore"):
        left, right = np.sqrt(squares_below / below), np.sqrt(squares_above / above)
        skew = left / right
        ratio = magnitudes**2 / (count * (squares_below + squares_above))
        ratio *= (skew**3 + 1) * (skew + 1) / (skew**2 + 1) ** 2
    shapes, midpoints, to_scale, to_mean = _shape_table()
    # The authors' search gives the first shape for NaN, and NIQE averages it in.
    at = np.searchsorted(midpoints, np.fmax(ratio, 0))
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
    scales = {NIQE_BLOCK: coefficients, NIQE_BLOCK // 2: normalised(half, "edge")}
    sums = np.stack([_block_moments(own, side) for side, own in scales.items()], axis=-1)
    fitted = fit(sums, np.square(list(scales)))
    left, right = fitted.left * fitted.to_scale, fitted.right * fitted.to_scale
    features = _features([fitted.shape, (left + right) / 2], [fitted.shape, fitted.mean, left, right])
    complete = features[~np.isnan(features).any(axis=1)]
    if len(complete) < 2:
        return np.nan
    pristine = parameters("niqe")
    offset = pristine["mean"] - np.nanmean(features, axis=0)
    covariance = (pristine["covariance"] + np.cov(complete, rowvar=False)) / 2
    return float(np.sqrt(offset @ np.linalg.solve(covariance, offset)))


def _block_moments(coefficients: Coefficients, side: int) -> Floats:
    """By moment, plane and block."""
    height, width = coefficients.shape
    sums = []
    for band in bands(height, _PLANES * width, side):
        blocks = coefficients[band].reshape(-1, side, width // side, side).swapaxes(1, 2)
        sums.append(moments(_planes(blocks, blocks[..., -1, :]).reshape(-1, side * side)).reshape(5, _PLANES, -1))
    return np.concatenate(sums, axis=2)


def brisque_score(grey: Pixels, coefficients: Coefficients) -> float:
    """A regression from the statistics to opinions. `coefficients` are those of `grey`, with black beyond it."""
    if min(grey.shape) < 4:
        return np.nan
    half = halved(grey, (-(-grey.shape[0] // 2), -(-grey.shape[1] // 2)), HALVING, "symmetric")
    scales = (coefficients, normalised(half, "constant"))
    sums, counts = np.stack(list(map(_image_moments, scales)), axis=-1), np.array([own.size for own in scales])
    # The coefficients themselves get a symmetric fit.
    sums[[0, 2], 0], sums[[1, 3], 0] = counts / 2, (sums[1, 0] + sums[3, 0]) / 2
    fitted = fit(sums, counts)
    (features,) = _features(
        [fitted.shape, fitted.left**2], [fitted.shape, fitted.mean, fitted.left**2, fitted.right**2]
    )
    model = parameters("brisque")
    scaled = 2 * (features - model["lowest"]) / (model["highest"] - model["lowest"]) - 1
    likeness = np.exp(-model["gamma"] * np.square(model["vectors"] - scaled).sum(axis=1))
    return float(model["weights"] @ likeness - model["rho"])


def _image_moments(coefficients: Coefficients) -> Floats:
    """As `_block_moments`, with the image as the only block."""
    height, width = coefficients.shape
    sums = np.zeros((5, _PLANES, 1))
    for band in bands(height, _PLANES * width):
        rows = _planes(coefficients[band], coefficients[band.start - 1]).reshape(-1, width)
        sums += moments(rows).reshape(5, _PLANES, -1).sum(axis=2, keepdims=True)
    return sums


def _features(of_coefficients: list[Floats], of_products: list[Floats]) -> Floats:
    """A row for each block, with 18 for each scale, from figures by plane, block and scale."""
    products = np.array(of_products)[:, 1:].swapaxes(0, 1)
    features = np.concatenate([np.array(of_coefficients)[:, 0], *products])
    return features.transpose(1, 2, 0).reshape(features.shape[1], -1)
