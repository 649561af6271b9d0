"""Lay one thumbnail over another and decide whether they show the same thing."""

import numpy as np
from numpy.typing import NDArray

from mircaps_core.columns import Indices
from mircaps_core.images.duplicates.sketches import (
    WHOLE,
    Bytes,
    Floats,
    Sketches,
    Windows,
    best_fit,
    orient,
    part,
    resample,
    seen_from,
    thumbnails,
)
from mircaps_core.images.fingerprint import CHROMA_SIDE

_COARSE = 16
_FINE = 30
_ALIGNMENT_STEPS = 3
_INSET = 0.04
_MOTION = 0.5

_MOST_UNEXPLAINED_SHARE = 0.09
_MOST_UNEXPLAINED_LEVELS = 4.5
_LEAST_EDGE_AGREEMENT = 0.8
# The less there is to see, the easier it is to match by chance, so the less may differ.
_SPARSE_DETAIL = 260
_SPARSE_EDGE_LEVELS = 1.5
_SPARSE_EDGE_AGREEMENT = 0.97
_SPARSE_CHROMA_LEVELS = 16
_BARE_DETAIL = 120
_BARE_EDGE_AGREEMENT = 0.98
_BARE_LEVELS = 5
_BARE_SHIFT = 0.005


def are_duplicates(a: Bytes, b: Bytes, sketches_a: Sketches, sketches_b: Sketches) -> NDArray[np.bool_]:
    """The verdict on each pair of fingerprints, the same whichever is given first."""
    (score_a, *fit_a), (score_b, *fit_b) = best_fit(sketches_a, sketches_b), best_fit(sketches_b, sketches_a)
    first_difference = np.arange(len(a)), (a != b).argmax(axis=1)
    a_inside = np.where(score_a == score_b, a[first_difference] < b[first_difference], score_a > score_b)
    orientation = np.where(a_inside, fit_a[0], fit_b[0])
    guess = np.where(a_inside[:, None, None], fit_a[1], fit_b[1])
    inner, inner_chroma = (orient(planes, orientation) for planes in thumbnails(np.where(a_inside[:, None], a, b)))
    outer, outer_chroma = thumbnails(np.where(a_inside[:, None], b, a))

    windows = align(inner, outer, guess)
    in_outer = part(windows.clip(0, 1), 0.03)
    in_inner = seen_from(windows, in_outer)
    view_a, view_b = resample(inner, in_inner, _FINE, blur=0.65), resample(outer, in_outer, _FINE, blur=0.65)
    edges_a, edges_b = _edges(view_a), _edges(view_b)
    strength_a, strength_b = _size(edges_a), _size(edges_b)
    agreement = _dot(edges_a, edges_b) / (strength_a * strength_b * edges_a.shape[1] + 1e-6)
    unexplained, contrast = _unexplained(view_a.reshape(len(a), -1), view_b.reshape(len(a), -1))
    duplicates: NDArray[np.bool_] = agreement > _LEAST_EDGE_AGREEMENT
    duplicates &= unexplained < np.minimum(_MOST_UNEXPLAINED_SHARE * contrast, _MOST_UNEXPLAINED_LEVELS)

    detail = np.minimum(_detail(edges_a), _detail(edges_b))
    faint = np.minimum(strength_a, strength_b) < _SPARSE_EDGE_LEVELS
    few = np.flatnonzero(duplicates & ((detail < _SPARSE_DETAIL) | faint))
    colours_a, colours_b = (
        np.stack([resample(chroma[few, plane], window[few], CHROMA_SIDE, blur=0.5) for plane in (0, 1)], axis=1)
        for chroma, window in ((inner_chroma, in_inner), (outer_chroma, in_outer))
    )
    colour_change = abs(colours_a - colours_b).max(axis=(1, 2, 3))
    untouched = (
        (agreement[few] > _BARE_EDGE_AGREEMENT)
        & (orientation[few] <= 1)
        & (abs(windows[few] - WHOLE).max(axis=(1, 2)) < _BARE_SHIFT)
        & (np.maximum(colour_change, abs((view_a[few] - view_b[few]).mean(axis=(1, 2)))) < _BARE_LEVELS)
    )
    close = (agreement[few] > _SPARSE_EDGE_AGREEMENT) & (colour_change < _SPARSE_CHROMA_LEVELS)
    duplicates[few] = np.where(detail[few] < _BARE_DETAIL, untouched, close)
    duplicates |= (a == b).all(axis=1)
    return duplicates


def align(inner: Bytes, outer: Bytes, windows: Windows) -> Windows:
    """Improve a guess at the window of `outer` that `inner` shows, by Gauss-Newton steps on its four edges."""
    count = len(inner)
    source = outer.astype(np.float32)
    # Rows: the effect of moving each of the four edges, then the outer image, a constant and the inner image.
    terms = np.ones((count, 7, _COARSE * _COARSE), np.float32)
    terms[:, 6] = _centred(resample(inner, part(WHOLE, _INSET), _COARSE, blur=1.0))
    interior = np.pad(np.ones((_COARSE - 2, _COARSE - 2), np.float32), 1)
    along = (_INSET + (1 - 2 * _INSET) * (np.arange(_COARSE) + 0.5) / _COARSE).astype(np.float32)
    shares = np.stack([1 - along[:, None] * interior, along[:, None] * interior]) * interior
    down, across = shares.reshape(2, -1), shares.transpose(0, 2, 1).reshape(2, -1)
    for _ in range(_ALIGNMENT_STEPS):
        view = _centred(resample(source, part(windows, _INSET), _COARSE, blur=1.0))
        np.multiply((np.roll(view, -_COARSE) - np.roll(view, _COARSE))[:, None], down, out=terms[:, 0:2])
        np.multiply((np.roll(view, -1) - np.roll(view, 1))[:, None], across, out=terms[:, 2:4])
        terms[:, 4] = view
        fit = _least_squares(terms, damping=1)
        moves = (fit[:, :4] / fit[:, 4:5].clip(min=0.1) * (1.8 / _COARSE)).clip(-0.04, 0.04)
        windows = windows + moves.reshape(-1, 2, 2) * np.diff(windows)
    return windows


def _unexplained(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    """What differs between aligned images, tone and slight motion aside, and their contrast, in grey levels."""
    # Clipped highlights or shadows can be predicted from the other image, but not the other way round.
    swap = (_clipped(a) < _clipped(b))[:, None]
    target, source = _centred(np.where(swap, b, a)), _centred(np.where(swap, a, b))
    source /= _size(source)[:, None] + 0.01
    square = source * source
    terms = np.stack([np.ones_like(source), source, square, square * source, target], axis=1)
    predicted = (_least_squares(terms, damping=0.01).astype(np.float32)[:, None] @ terms[:, :-1])[:, 0]
    # Where something has only moved a little, each image's value lies among the other's neighbouring values.
    difference = target - predicted
    rise_a, fall_a = _neighbour_range(target)
    rise_b, fall_b = _neighbour_range(predicted)
    excess = np.maximum(
        difference - _MOTION * np.minimum(fall_a, rise_b), -difference - _MOTION * np.minimum(rise_a, fall_b)
    ).reshape(-1, _FINE, _FINE)[:, 1:-1, 1:-1]
    return _size(np.maximum(excess, 0).reshape(len(a), -1)), _size(target)


def _neighbour_range(flat: Floats) -> tuple[Floats, Floats]:
    """How far above and below each cell its 3 x 3 neighbourhood reaches. Cells on the border get nonsense."""
    reaches = []
    for extreme in (np.maximum, np.minimum):
        cells = flat.ravel()
        for step in (1, _FINE):
            cells = extreme(extreme(cells[: -2 * step], cells[step:-step]), cells[2 * step :])
        reach = np.zeros_like(flat)
        inside = slice(_FINE + 1, -_FINE - 1)
        np.subtract(cells, flat.ravel()[inside], out=reach.ravel()[inside])
        reaches.append(np.abs(reach, out=reach))
    return reaches[0], reaches[1]


def _edges(squares: Floats) -> Floats:
    """Differences between neighbours, less their mean, so that an even slope of light counts for nothing."""
    return np.concatenate([_centred(np.diff(squares, axis=axis)) for axis in (1, 2)], axis=1)


def _detail(edges: Floats) -> Floats:
    """In effect, how many of the 1,740 differences carry an edge: under 100 for one small shape."""
    strength = np.abs(edges)
    # The grain of an empty sky is not detail.
    strength -= 0.02 * strength.max(axis=1, keepdims=True) + 0.2
    np.maximum(strength, 0, out=strength)
    detail: Floats = np.einsum("ij->i", strength) ** 2 / (_dot(strength, strength) + 1e-6)
    return detail


def _least_squares(terms: Floats, damping: float) -> NDArray[np.float64]:
    """For each item, the weights with which its other rows best add up to its last row."""
    products = (terms[:, :-1] @ terms.transpose(0, 2, 1)).astype(np.float64)
    weights = np.linalg.solve(products[..., :-1] + damping * np.eye(products.shape[1]), products[..., -1:])
    return np.asarray(weights[..., 0], np.float64)


def _clipped(flat: Floats) -> Indices:
    return np.asarray(np.count_nonzero((flat < 8) | (flat > 247), axis=1))


def _dot(a: Floats, b: Floats) -> Floats:
    products: Floats = np.einsum("ij,ij->i", a, b)
    return products


def _size(flat: Floats) -> Floats:
    return np.asarray(np.sqrt(_dot(flat, flat) / flat.shape[1]), np.float32)


def _centred(squares: Floats) -> Floats:
    flat = squares.reshape(len(squares), -1)
    flat -= np.einsum("ij->i", flat)[:, None] / flat.shape[1]
    return flat
