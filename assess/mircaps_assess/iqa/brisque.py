"""BRISQUE (Mittal, Moorthy and Bovik, 2012): a regression from an image's statistics to people's opinion of it."""

import numpy as np

from mircaps_assess.iqa.coefficients import Coefficients, bands, halved, normalised
from mircaps_assess.iqa.fitting import fit, moments, parameters
from mircaps_assess.iqa.niqe import HALVING
from mircaps_core.boxes import Floats
from mircaps_core.images.reading import Pixels


def score(grey: Pixels, coefficients: Coefficients) -> float:
    """`coefficients` are those of `grey`, with black beyond its edge."""
    if min(grey.shape) < 4:
        return np.nan
    half = halved(grey, (-(-grey.shape[0] // 2), -(-grey.shape[1] // 2)), HALVING, "symmetric")
    features = np.concatenate([_features(coefficients), _features(normalised(half, "constant"))])
    model = parameters("brisque")
    scaled = 2 * (features - model["lowest"]) / (model["highest"] - model["lowest"]) - 1
    likeness = np.exp(-model["gamma"] * np.square(model["vectors"] - scaled).sum(axis=1))
    return float(model["weights"] @ likeness - model["rho"])


def _features(coefficients: Coefficients) -> Floats:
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
