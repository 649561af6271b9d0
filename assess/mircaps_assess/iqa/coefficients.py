"""Locally normalised brightness (MSCN coefficients), which all three scores are statistics of."""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Plane = NDArray[Any]
Coefficients = NDArray[np.float32]
Border = Literal["edge", "constant", "symmetric", "reflect"]
Taps = tuple[float, ...]

_RADIUS = 3
_BELL = np.exp(-0.5 * (np.arange(-_RADIUS, _RADIUS + 1) / (7 / 6)) ** 2)
_GAUSSIAN: Taps = tuple((_BELL / _BELL.sum()).tolist())
# A filter is a product with a banded matrix, this many outputs at a time: several times quicker than adding slices.
_OUTPUTS = 8
# Bands keep memory flat on the largest images. With smaller ones, threads would queue for the interpreter's lock.
_BAND_PIXELS = 1 << 19
# BLAS would spread a longer product over threads of its own, which then fight ours for the cores.
_LONGEST_PRODUCT = 1024
# In a flat area a pixel equals its local mean, but rounding leaves a speck of either sign. The scores count signs, so
# the specks would move them from one machine to the next.
_ROUNDING_NOISE = 1e-9


def bands(height: int, width: int, multiple: int = 1, most_rows: int = _LONGEST_PRODUCT) -> Iterator[slice]:
    """Runs of rows that are worked on together."""
    rows = max(1, min(_BAND_PIXELS // width, most_rows) // multiple) * multiple
    return (slice(top, min(top + rows, height)) for top in range(0, height, rows))


def row_squares(rows: Coefficients) -> Coefficients:
    """The sum of squares of each row."""
    return (rows[:, None, :] @ rows[:, :, None]).ravel()


def normalised(plane: Plane, border: Border) -> Coefficients:
    """(pixel - local mean) / (local deviation + 1), under a 7 x 7 Gaussian window."""
    height, width = plane.shape
    padded = _padded(plane, (height, width), _GAUSSIAN, 1, border)
    result = np.empty((height, width), np.float32)
    for band in bands(height, width, 4 * _OUTPUTS):
        rows = band.stop - band.start
        values = padded[band.start : band.start + _rounded_up(rows) + 2 * _RADIUS].astype(np.float64)
        mean = _filtered(values, _GAUSSIAN, 1)[:rows, :width]
        difference = (values[_RADIUS : _RADIUS + rows, _RADIUS : _RADIUS + width] - mean).astype(np.float32)
        difference *= np.abs(difference) > _ROUNDING_NOISE
        variance = _filtered(np.square(values, out=values), _GAUSSIAN, 1)[:rows, :width]
        deviation = np.subtract(variance, np.square(mean, out=mean), out=mean).astype(np.float32)
        np.sqrt(np.abs(deviation, out=deviation), out=deviation)
        deviation += 1
        np.divide(difference, deviation, out=result[band])
    return result


def redo_borders(coefficients: Coefficients, plane: Plane, border: Border) -> Coefficients:
    """`normalised(plane, border)`, made in place from the coefficients of a plane that begins with this one."""
    result = coefficients[: plane.shape[0], : plane.shape[1]]
    for source, target in ((plane, result), (plane.T, result.T)):
        if len(source) <= 4 * _RADIUS:
            target[:] = normalised(source, border)
        else:
            ends = normalised(np.concatenate([source[: 2 * _RADIUS], source[-2 * _RADIUS :]]), border)
            target[:_RADIUS], target[-_RADIUS:] = ends[:_RADIUS], ends[-_RADIUS:]
    return result


def halved(plane: Plane, size: tuple[int, int], taps: Taps, border: Border) -> Coefficients:
    """The plane at half its scale, resampled with an even number of taps. `size` says how odd sides are rounded."""
    padded = _padded(plane, size, taps, 2, border)
    result = np.empty(size, np.float32)
    for band in bands(size[0], 4 * size[1], 2 * _OUTPUTS):
        rows = band.stop - band.start
        values = padded[2 * band.start : 2 * (band.start + _rounded_up(rows)) + len(taps) - 2].astype(np.float64)
        result[band] = _filtered(values, taps, 2)[:rows, : size[1]]
    return result


def _rounded_up(outputs: int) -> int:
    return outputs + -outputs % _OUTPUTS


def _padded(plane: Plane, size: tuple[int, int], taps: Taps, step: int, border: Border) -> Plane:
    margin = (len(taps) - step) // 2
    extra = [step * _rounded_up(outputs) - side for outputs, side in zip(size, plane.shape, strict=True)]
    return pad(plane, margin, (margin + extra[0], margin + extra[1]), border)


def pad(plane: Plane, before: int, after: tuple[int, int], border: Border) -> Plane:
    """`np.pad`, which takes longer to read its arguments than this does to pad a small image."""
    height, width = plane.shape
    padded = np.zeros((before + height + after[0], before + width + after[1]), plane.dtype)
    padded[before : before + height, before : before + width] = plane
    if border != "constant":
        for rows, side, more in zip((padded, padded.T), plane.shape, after, strict=True):
            outside, sources = _copied_rows(side, before, more, border)
            rows[outside] = rows[sources]
    return padded


@lru_cache(4096)
def _copied_rows(side: int, before: int, after: int, border: Border) -> tuple[Plane, Plane]:
    sources = np.pad(np.arange(before, before + side), (before, after), border)
    outside = np.flatnonzero(sources != np.arange(len(sources)))
    return outside, sources[outside]


@cache
def _banded(taps: Taps, step: int) -> tuple[Plane, Plane]:
    matrix = np.zeros((_OUTPUTS, step * (_OUTPUTS - 1) + len(taps)))
    for output, row in enumerate(matrix):
        row[step * output : step * output + len(taps)] = taps
    return matrix, matrix.T.copy()


def _filtered(values: Plane, taps: Taps, step: int) -> Plane:
    """A separable filter over a padded band."""
    down, across = _banded(taps, step)
    reach, jump = down.shape[1], step * _OUTPUTS
    tall, wide = ((side - reach) // jump + 1 for side in values.shape)
    row, cell = values.strides
    windows = np.ndarray((tall, reach, values.shape[1]), float, values, 0, (jump * row, row, cell))
    half = np.empty((tall, _OUTPUTS, values.shape[1]))
    for left in range(0, values.shape[1], _LONGEST_PRODUCT):
        columns = np.s_[..., left : left + _LONGEST_PRODUCT]
        np.matmul(down, windows[columns], out=half[columns])
    half = half.reshape(tall * _OUTPUTS, -1)
    row, cell = half.strides
    result = np.empty((len(half), wide, _OUTPUTS))
    windows = np.ndarray((wide, len(half), reach), float, half, 0, (jump * cell, row, cell))
    np.matmul(windows, across, out=result.swapaxes(0, 1))
    return result.reshape(len(half), -1)
