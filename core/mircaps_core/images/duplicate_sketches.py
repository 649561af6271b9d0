"""Sketches: short vectors of a thumbnail's coarse layout, whose dot product says how alike two thumbnails look."""

import hashlib
from itertools import product

import numpy as np
from numpy.typing import NDArray

from mircaps_core.columns import Indices
from mircaps_core.images.duplicate_thumbnails import ORIENTATIONS, Bytes, Floats, Windows
from mircaps_core.images.fingerprint import LUMA_SIDE

Sketches = NDArray[np.int8]

_FREQUENCIES = 8
_TERMS = [(v, u) for v, u in product(range(_FREQUENCIES), repeat=2) if 0 < v * v + u * u <= 53]
LENGTH = len(_TERMS)
_NORM = 127
# The dot product of a sketch with itself.
SAME = _NORM**2

# Every crop of up to 10% a side is near one of these windows: the whole image, 5% off all round, and 16 extremes.
_SPANS = [(0.0, 1.0), (0.05, 0.95), *product((0.01, 0.09), (0.99, 0.91))]
_SPAN_PAIRS = [(0, 0), (1, 1), *product(range(2, len(_SPANS)), repeat=2)]
CROPS: Windows = np.array([[_SPANS[down], _SPANS[across]] for down, across in _SPAN_PAIRS])


def _waves(start: float, end: float) -> Floats:
    """Cosines over a span, faded at its ends, where crops differ most. Whole numbers, so that sums are exact."""
    at = ((np.arange(LUMA_SIDE * 8) + 0.5) / (LUMA_SIDE * 8) - start) / (end - start)
    fade = np.sin(np.pi / 2 * (np.minimum(at, 1 - at) / 0.15).clip(0, 1)) ** 2
    waves = np.cos(np.pi * np.arange(_FREQUENCIES)[:, None] * at) * fade
    waves[1:] -= waves[1:].sum(axis=1, keepdims=True) * fade / fade.sum()
    running = waves.cumsum(axis=1)[:, 7::8] * 1.5
    return np.asarray(np.diff(np.rint(running), axis=1, prepend=0), np.float32)


_WAVES = np.concatenate([_waves(*span) for span in _SPANS])
# Photographs have most of their energy in the longest waves; weighting by frequency evens that out.
_EMPHASIS = np.array([(v * v + u * u) ** 0.6 * (1 if u and v else 0.6) for v, u in _TERMS]).round(2).astype(np.float32)


_PLACES = np.array(
    [
        (down * _FREQUENCIES + v) * len(_WAVES) + across * _FREQUENCIES + u
        for down, across in _SPAN_PAIRS
        for v, u in _TERMS
    ]
)
_SWAPPED = [_TERMS.index((u, v)) for v, u in _TERMS]
_SIGNS = np.array(
    [[(-1) ** (u * (o & 1) + v * (o >> 1)) for v, u in _TERMS] for o in range(ORIENTATIONS // 2)], np.int8
)


def crop_sketches(luma: Bytes) -> Sketches:
    """Shape (n, len(CROPS), LENGTH): a sketch through each window. Brightness and contrast make no difference."""
    spectra = _WAVES @ (np.subtract(luma, 128, dtype=np.float32) @ np.ascontiguousarray(_WAVES.T))
    values = spectra.reshape(len(luma), len(_WAVES) ** 2).take(_PLACES, axis=1).reshape(-1, len(CROPS), LENGTH)
    values *= _EMPHASIS
    values *= (_NORM / np.sqrt(np.einsum("ijk,ijk->ij", values, values) + 1))[..., None]
    sketches: Sketches = np.rint(values, out=values).astype(np.int8)
    return sketches


def oriented_sketches(sketches: Sketches) -> Sketches:
    """From crop sketches, shape (n, ORIENTATIONS, LENGTH): the sketch of the whole image in each orientation."""
    mirrored = sketches[:, :1] * _SIGNS
    return np.concatenate([mirrored, mirrored.take(_SWAPPED, axis=2)], axis=1)


def best_fit(inner: Sketches, outer: Sketches) -> tuple[Floats, Indices, Windows]:
    """For each pair: the highest dot product, with the orientation of `inner` and window of `outer` that give it."""
    scores = outer.astype(np.float32) @ oriented_sketches(inner).transpose(0, 2, 1).astype(np.float32, order="C")
    scores = scores.reshape(len(inner), -1)
    crop, orientation = np.divmod(scores.argmax(axis=1), ORIENTATIONS)
    return scores.max(axis=1), orientation, CROPS[crop]


def fixed_directions(length: int, count: int) -> Floats:
    """Random directions, as columns, that are the same in every release of numpy."""
    noise = np.frombuffer(hashlib.shake_128(b"mircaps near-duplicates").digest(length * count), np.int8)
    return noise.reshape(length, count).astype(np.float32) * 2 + 1
