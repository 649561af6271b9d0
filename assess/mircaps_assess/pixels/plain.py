"""Colour, brightness, contrast and sharpness: the paper's Tables 11 and 12."""

import numpy as np

from mircaps_assess.iqa.coefficients import bands, row_squares
from mircaps_core.boxes import Floats
from mircaps_core.images.reading import Pixels

# BT.601, to the digits that MATLAB's `rgb2gray` uses: the quality scores are defined on its result.
_LUMA = np.array([0.298936021293775, 0.587043074451121, 0.114020904255103], np.float32)
# Squares of this many bytes add up without rounding in 32-bit floating point.
_EXACT_ROWS = 256


def grey_of(rgb: Pixels) -> Pixels:
    """The luma of a height x width x 3 image, rounded to 8 bits."""
    return colour_and_grey(rgb)[1]


def colour_and_grey(rgb: Pixels) -> tuple[list[float], Pixels]:
    """The means of red, green and blue and their deviations, then the luma's mean and deviation; and the luma."""
    height, width, _ = rgb.shape
    grey = np.empty((height, width), np.uint8)
    sums, luma_sums = np.zeros((2, 3 * width)), np.zeros((2, width))
    for band in bands(height, width, most_rows=_EXACT_ROWS):
        values = rgb[band].astype(np.float32, order="C")
        luma = values @ _LUMA
        grey[band] = np.rint(luma, out=luma)
        for totals, rows in ((sums, values.reshape(-1, 3 * width)), (luma_sums, luma)):
            totals += np.einsum("ij->j", rows), np.einsum("ij,ij->j", rows, rows)
    by_channel = np.column_stack([sums.reshape(2, width, 3).sum(axis=1), luma_sums.sum(axis=1)])
    means, deviations = (values.tolist() for values in _mean_and_deviation(by_channel, height * width))
    return [*means[:3], *deviations[:3], means[3], deviations[3]], grey


def sharpness(grey: Pixels) -> float:
    """The variance of the Laplacian, which is OpenCV's with `ksize=1`."""
    height, width = grey.shape
    padded, step = np.pad(grey, 1, "reflect"), width + 2
    sums = np.zeros(2)
    for band in bands(height, width):
        # Sums run faster over one long row. What lands in the padding is wiped afterwards.
        values = padded[band.start : band.stop + 2].astype(np.int16).ravel()
        laplacian = values[step:-step] * np.int16(-4)
        for offset in (-step, -1, 1, step):
            laplacian += values[step + offset : len(values) - step + offset]
        laplacian.reshape(-1, step)[:, :: step - 1] = 0
        rows = laplacian.astype(np.float32).reshape(-1, step)
        sums += np.einsum("ij->i", rows).sum(dtype=float), row_squares(rows).sum(dtype=float)
    return float(_mean_and_deviation(sums, height * width)[1] ** 2)


def _mean_and_deviation(sums: Floats, count: int) -> tuple[Floats, Floats]:
    mean, mean_square = sums / count
    return mean, np.sqrt(np.maximum(mean_square - mean**2, 0))
