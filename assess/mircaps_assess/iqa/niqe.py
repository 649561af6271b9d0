"""NIQE (Mittal, Soundararajan and Bovik, 2013): how far an image's block statistics lie from pristine images'."""

import numpy as np

from mircaps_assess.iqa.coefficients import Coefficients, bands, halved, normalised
from mircaps_assess.iqa.fitting import fit, moments, parameters
from mircaps_core.boxes import Floats
from mircaps_core.images.reading import Pixels

BLOCK = 96

_NEIGHBOURS = ((0, 1), (1, 0), (1, 1), (1, -1))
# MATLAB's `imresize(image, 0.5)`: bicubic, antialiased.
HALVING = tuple(weight / 256 for weight in (-3, -9, 29, 111, 111, 29, -9, -3))


def score(grey: Pixels, coefficients: Coefficients) -> float:
    """`grey` is a whole number of blocks, and `coefficients` are its own, with the edge repeated beyond it."""
    half = halved(grey, (grey.shape[0] // 2, grey.shape[1] // 2), HALVING, "symmetric")
    features = np.hstack([_features(coefficients, BLOCK), _features(normalised(half, "edge"), BLOCK // 2)])
    complete = features[~np.isnan(features).any(axis=1)]
    if len(complete) < 2:
        return np.nan
    pristine = parameters("niqe")
    offset = pristine["mean"] - np.nanmean(features, axis=0)
    covariance = (pristine["covariance"] + np.cov(complete, rowvar=False)) / 2
    return float(np.sqrt(offset @ np.linalg.solve(covariance, offset)))


def _features(coefficients: Coefficients, side: int) -> Floats:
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
