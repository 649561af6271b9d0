"""Two small views of a fingerprint.

A thumbnail is the fingerprint without padding, which can be turned and read through any window. A sketch is 51
numbers, the thumbnail's lowest frequencies: the larger the dot product of two sketches, the more alike the layouts.
"""

import hashlib
from collections.abc import Iterator
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from mircaps_core.columns import Indices
from mircaps_core.images.fingerprint import CHROMA_SIDE, LUMA_SIDE

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
# Shape (n, 2, 2): top and bottom, then left and right, as fractions of the image.
Windows = NDArray[np.float64]

# An orientation is three bits: 1 mirrors left and right, 2 mirrors top and bottom, 4 then swaps the axes.
ORIENTATIONS = 8
WHOLE: Windows = np.array([[[0.0, 1.0], [0.0, 1.0]]])

_POSITIONS = 512
_WEIGHT_TOTAL = 256
_PADDING_NOISE = 3
_WIDEST_PADDING = 12


def thumbnails(fingerprints: Bytes) -> tuple[Bytes, Bytes]:
    """Luma (n, 32, 32) and chroma (n, 2, 8, 8), with bars of padding cut off and the rest stretched to fill."""
    luma = fingerprints[:, : LUMA_SIDE**2].reshape(-1, LUMA_SIDE, LUMA_SIDE).copy()
    chroma = fingerprints[:, LUMA_SIDE**2 :].reshape(-1, 2, CHROMA_SIDE, CHROMA_SIDE).copy()
    bars = np.stack(
        [_bar_width(side) for lines in (luma, luma.transpose(0, 2, 1)) for side in (lines, lines[:, ::-1])], axis=1
    )
    padded = np.flatnonzero(bars.any(axis=1))
    if not len(padded):
        return luma, chroma
    inside = WHOLE + bars[padded].reshape(-1, 2, 2) * [1, -1] / LUMA_SIDE
    luma[padded] = np.rint(resample(luma[padded], inside, LUMA_SIDE, blur=0.4))
    for plane in chroma.transpose(1, 0, 2, 3):
        plane[padded] = np.rint(resample(plane[padded], inside, CHROMA_SIDE, blur=0.4))
    return luma, chroma


def orient(squares: Bytes, orientations: Indices) -> Bytes:
    """A copy with the last two axes of each item put in that item's orientation."""
    result = squares.copy()
    for bit, axis in ((1, -1), (2, -2), (4, None)):
        chosen = np.flatnonzero(orientations & bit)
        result[chosen] = np.flip(result[chosen], axis) if axis else result[chosen].swapaxes(-1, -2)
    return result


def part(windows: Windows, share: float) -> Windows:
    """The windows with `share` of their size taken off each side."""
    return windows + (windows[..., 1:] - windows[..., :1]) * [share, -share]


def seen_from(windows: Windows, regions: Windows) -> Windows:
    """Regions of an image, as fractions of what each window cuts out of it."""
    return (regions - windows[..., :1]) / np.diff(windows)


def batches(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def resample(squares: Bytes | Floats, windows: Windows, side: int, blur: float) -> Floats:
    """Each square's window at `side` x `side`, smoothed by a Gaussian of `blur` source cells.

    Weights are whole numbers and sums stay below 2**24, so float32 is exact whatever order BLAS adds in.
    """
    start, end = windows[..., :1], windows[..., 1:]
    positions = np.rint((start + (end - start) * ((np.arange(side) + 0.5) / side)) * _POSITIONS).astype(np.intp)
    weights = _weights(squares.shape[-1], blur)
    down = weights.take(positions[:, 0], axis=0, mode="clip")
    across = weights.take(positions[:, 1], axis=0, mode="clip").transpose(0, 2, 1)
    result: Floats = down @ squares.astype(np.float32, copy=False) @ np.ascontiguousarray(across)
    result *= np.float32(_WEIGHT_TOTAL**-2)
    return result


@cache
def _weights(cells: int, blur: float) -> Floats:
    distance = np.linspace(0, cells, _POSITIONS + 1)[:, None] - (np.arange(cells) + 0.5)
    running = np.exp(-0.5 * (distance / blur) ** 2).cumsum(axis=1)
    # Rounding the running total makes every row add up to exactly the same.
    return np.asarray(np.diff(np.rint(running / running[:, -1:] * _WEIGHT_TOTAL), axis=1, prepend=0), np.float32)


def _bar_width(lines: Bytes) -> Indices:
    """How many leading lines are padding: of one shade, and ending in an edge that runs most of the way across."""
    widths = np.zeros(len(lines), np.int64)
    # Three cells rule out most images before whole lines are read.
    probes = lines[:, 0, [0, LUMA_SIDE // 2, -1]].astype(np.int16).T
    maybe = np.flatnonzero((abs(probes[1:] - probes[0]) <= _PADDING_NOISE).all(axis=0))
    difference = abs(lines[maybe, : _WIDEST_PADDING + 2].astype(np.int16) - probes[0, maybe, None, None])
    plain = (difference > _PADDING_NOISE).any(axis=2).argmax(axis=1).clip(max=_WIDEST_PADDING)
    # The first line that is not plain is part padding, so it goes too.
    beyond = difference[np.arange(len(maybe)), plain + 1]
    is_bar = (plain > 0) & ((beyond > 4 * _PADDING_NOISE).sum(axis=1) >= LUMA_SIDE * 2 // 3)
    widths[maybe] = np.where(is_bar, plain + 1, 0)
    return widths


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
