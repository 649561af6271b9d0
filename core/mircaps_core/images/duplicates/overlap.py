"""Looser checks, for pairs that their names already make likely: frames of a moving camera, and rotated copies.

On all pairs of a dataset these would be too slow, and would match too often by chance.
"""

from itertools import product

import numpy as np
from numpy.typing import NDArray

from mircaps_core.columns import Mask
from mircaps_core.images.duplicates.sketches import WHOLE, Bytes, Floats, resample
from mircaps_core.images.fingerprint import LUMA_SIDE

_LEAST_OVERLAP = 0.45
# About one pair of unrelated photographs in a thousand correlates better.
_LEAST_CORRELATION = 0.72

_SHIFTS = abs(np.fft.fftfreq(2 * LUMA_SIDE, 1 / (2 * LUMA_SIDE)))
_SHARED_CELLS = np.outer(LUMA_SIDE - _SHIFTS, LUMA_SIDE - _SHIFTS)
_RINGS = np.sqrt(np.linspace(0.04, 1, 12))[:, None]
_ANGLES = np.linspace(0, 2 * np.pi, 96, endpoint=False)
# A tool that rotates may also enlarge the canvas or crop it, so the radius in one image is tried against the other's.
_RADII = 0.47 * 0.95 ** np.arange(10)


def overlaps(a: Bytes, b: Bytes) -> tuple[Mask, Mask]:
    """For pairs of fingerprints: whether one fits on the other at some shift, and whether it had to be shifted."""
    first, second = _texture(a), _texture(b)
    size, ones = _SHARED_CELLS.shape, np.ones((1, LUMA_SIDE, LUMA_SIDE), np.float32)

    def at_each_shift(one: Floats, other: Floats) -> Floats:
        return np.asarray(np.fft.irfft2(np.fft.rfft2(one, size) * np.fft.rfft2(other, size).conj()), np.float32)

    noise = _SHARED_CELLS / 10
    energies = (at_each_shift(first**2, ones) + noise) * (at_each_shift(ones, second**2) + noise)
    allowed = _SHARED_CELLS >= _LEAST_OVERLAP * LUMA_SIDE**2
    scores = at_each_shift(first, second)[:, allowed] / np.sqrt(energies[:, allowed])
    fits = scores.max(axis=1) > _LEAST_CORRELATION
    return fits, fits & (scores.argmax(axis=1) > 0)


def turned_copies(a: Bytes, b: Bytes, aspects_a: NDArray[np.float64], aspects_b: NDArray[np.float64]) -> Mask:
    """Whether the middles of two images agree at some angle, mirrored or not. An aspect is width over height."""

    def views(fingerprints: Bytes, aspects: NDArray[np.float64]) -> list[NDArray[np.complex64]]:
        # The other image may have been stretched to a square before it was turned.
        texture = _texture(fingerprints)
        return [_discs(texture, each) for each in ([aspects] if (aspects == 1).all() else [aspects, aspects**0])]

    best = np.zeros(len(a))
    for discs_a, discs_b in product(views(a, aspects_a), views(b, aspects_b)):
        for one, other in ((discs_a[:, :1], discs_b), (discs_a, discs_b[:, :1])):
            for mirrored in (other, other.conj()):
                at_each_angle = np.fft.irfft((one * mirrored).sum(axis=2))
                best = np.maximum(best, at_each_angle.max(axis=(1, 2)))
    return best > _LEAST_CORRELATION


def _texture(fingerprints: Bytes) -> Floats:
    """Without the broad light and shade, which unrelated images share."""
    luma = fingerprints[:, : LUMA_SIDE**2].reshape(-1, LUMA_SIDE, LUMA_SIDE)
    windows = WHOLE.repeat(len(luma), axis=0)
    return resample(luma, windows, LUMA_SIDE, blur=0.8) - resample(luma, windows, LUMA_SIDE, blur=2.0)


def _discs(textures: Floats, aspects: NDArray[np.float64]) -> NDArray[np.complex64]:
    """Shape (n, radii, rings, frequencies): the spectrum around each ring. Turning an image only shifts its rings."""
    reach = _RADII[:, None, None] * _RINGS * LUMA_SIDE
    aspect = aspects[:, None, None, None]
    x = (LUMA_SIDE - 1) / 2 + reach * np.cos(_ANGLES) / np.maximum(aspect, 1)
    y = (LUMA_SIDE - 1) / 2 + reach * np.sin(_ANGLES) * np.minimum(aspect, 1)
    image = np.arange(len(textures))[:, None, None, None]
    fine = resample(textures, WHOLE.repeat(len(textures), axis=0), 4 * LUMA_SIDE, blur=0.5)
    rings = fine[image, (4 * y + 2).astype(int), (4 * x + 2).astype(int)]
    rings -= rings.mean(axis=3, keepdims=True)
    rings /= np.sqrt((rings**2 + 0.1).sum(axis=(2, 3), keepdims=True))
    return np.asarray(np.fft.rfft(rings), np.complex64)
