"""PIQE (Venkatanath et al., 2015), as MATLAB computes it: the share of busy blocks that look blocky or noisy."""

import numpy as np

from mircaps_assess.iqa.coefficients import Coefficients, bands
from mircaps_core.boxes import Floats
from mircaps_core.columns import Mask
from mircaps_core.images.reading import Pixels

BLOCK = 16

_BUSY_VARIANCE = 0.1
_SEGMENT = 6
_FLAT_DEVIATION = 0.1
# Column i adds up the segment of a block's edge that starts at pixel i.
_SEGMENTS = np.tri(BLOCK, BLOCK - _SEGMENT + 1) - np.tri(BLOCK, BLOCK - _SEGMENT + 1, -_SEGMENT)
_CENTRE = [7, 8]
# MATLAB deletes column 7 and then what has become column 8, and the published scores depend on it.
_SURROUND = [column for column in range(BLOCK) if column not in (7, 9)]


def stretched(grey: Pixels, brightest: int) -> Pixels:
    """The image with its brightest pixel at 255."""
    levels = np.floor(255 * (np.arange(brightest + 1) / brightest) + 0.5).astype(np.uint8)
    return np.frombuffer(grey.tobytes().translate(levels.tobytes().ljust(256)), np.uint8).reshape(grey.shape)


def score(coefficients: Coefficients) -> float:
    """`coefficients` are of the stretched image, mirrored out to a whole number of blocks."""
    height, width = coefficients.shape
    distortion, busy_blocks = 0.0, 0
    for band in bands(height, width, 8 * BLOCK):
        blocks = coefficients[band].reshape(-1, BLOCK, width // BLOCK, BLOCK)
        sums, squares = (
            columns.reshape(-1, BLOCK).astype(np.float64) for columns in (blocks.sum(1), np.square(blocks).sum(1))
        )
        variance = _variance(sums.sum(axis=1), squares.sum(axis=1), BLOCK * BLOCK)
        busy = variance > _BUSY_VARIANCE
        sides = [blocks[:, 0], blocks[:, -1], blocks[..., 0].swapaxes(1, 2), blocks[..., -1].swapaxes(1, 2)]
        edges = np.stack(sides, axis=2).reshape(-1, 4, BLOCK)[busy].astype(np.float64)
        segments = _variance(edges @ _SEGMENTS, np.square(edges) @ _SEGMENTS, _SEGMENT)
        blocky = (segments < _FLAT_DEVIATION**2).any(axis=(1, 2))
        variance = variance[busy]
        noisy = _noisy(sums[busy], squares[busy], np.sqrt(variance))
        distortion += float((1 - variance[blocky]).sum() + variance[noisy].sum())
        busy_blocks += len(variance)
    return 100 * (distortion + 1) / (busy_blocks + 1)


def _noisy(sums: Floats, squares: Floats, deviation: Floats) -> Mask:
    """Noise is as strong in the middle of a block as around it. `sums` and `squares` are by column."""
    centre, surround = (
        _variance(sums[:, columns].sum(axis=1), squares[:, columns].sum(axis=1), BLOCK * len(columns))
        for columns in (_CENTRE, _SURROUND)
    )
    with np.errstate(all="ignore"):
        ratio = np.sqrt(centre / surround)
        ratio[np.isnan(ratio)] = 0
        return np.asarray(deviation > 2 * np.abs(deviation - ratio) / np.maximum(deviation, ratio))


def _variance(sums: Floats, squares: Floats, count: int) -> Floats:
    return (squares - sums * sums / count) / (count - 1)
