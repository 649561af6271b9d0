"""Telling whether something happened in a video, from small copies of its frames."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mircaps_core.columns import Mask

# Y, U and V, each with a cell for a block of pixels. Averaging the block takes most noise away.
Cells = NDArray[np.uint8]
CELLS_ACROSS = 192

_SAMPLE = np.s_[0, ::5, ::5]
_LEAST_LEVELS, _MOST_LEVELS = 12, 40
_TIMES_THE_NOISE = 6
# Of 3 x 3 cells. Fewer are specks, such as rain and blocks of compression.
_LEAST_NEIGHBOURS = 4
_MEMORY_SECONDS, _LEARNING_SECONDS = 20, 4
_RESTLESS = 0.6
# Where more than this share of the view never rests, it is traffic or a moving camera, and counts.
_MOST_RESTLESS = 0.06
_CLOCK_MARGIN = 0.12
_SECONDS_TO_REST = 3


class _Reference:
    """A frame, as the range that each cell and its neighbours span. Camera shake and slight sway stay in it."""

    def __init__(self, cells: Cells) -> None:
        self._sample = cells[_SAMPLE] + np.float32(1)
        padded = np.pad(cells, ((0, 0), (1, 1), (1, 1)), "edge").astype(np.int16)
        self._low, self._high = _over_neighbours(np.minimum, padded), _over_neighbours(np.maximum, padded)

    def differing(self, cells: Cells) -> Mask:
        """Beyond the noise, and beyond what a change of exposure explains."""
        sample = cells[_SAMPLE] + np.float32(1)
        gain = min(max(_median(self._sample / sample), 0.8), 1.25)
        noise = _median(abs(sample * gain - self._sample))
        values = cells.astype(np.int16)
        if abs(gain - 1) > 0.01:
            values[0] = values[0] * np.float32(gain)
        outside = np.maximum(self._low - values, values - self._high).max(axis=0)
        differing: Mask = outside > int(min(max(_TIMES_THE_NOISE * noise, _LEAST_LEVELS), _MOST_LEVELS))
        return differing


class ChangeMeter:
    """Measures frames against the last one that was kept, and against the last view that stood still.

    The second spares a frame of the empty scene after each passer-by. Places that change every second, such as a
    burnt-in clock or a branch in the wind, are learnt and then left out.
    """

    def __init__(self, first: Cells, time: float) -> None:
        self._kept = self._at_rest = _Reference(first)
        self._second_ago = first
        self._changed_at = self._sampled_at = time
        self._restlessness = np.zeros(first.shape[1:], np.float32)
        self._seconds = 0
        self._watched: Mask = np.ones(first.shape[1:], bool)

    def change(self, cells: Cells, time: float) -> int:
        """How many cells show something new."""
        if time - self._sampled_at >= 1:
            self._learn(_around(abs(cells[0].astype(np.int16) - self._second_ago[0]) > _LEAST_LEVELS) > 0)
            self._second_ago, self._sampled_at = cells, time
        if not (amount := self._amount(cells, self._kept)):
            if time - self._changed_at >= _SECONDS_TO_REST:
                self._at_rest = self._kept
            return 0
        self._changed_at = time
        return amount if self._at_rest is self._kept else min(amount, self._amount(cells, self._at_rest))

    def keep(self, cells: Cells) -> None:
        self._kept = _Reference(cells)

    def _amount(self, cells: Cells, reference: _Reference) -> int:
        differing = reference.differing(cells) & self._watched
        return int(np.count_nonzero(_around(differing) >= _LEAST_NEIGHBOURS)) if differing.any() else 0

    def _learn(self, moved: Mask) -> None:
        self._seconds += 1
        self._restlessness += (moved - self._restlessness) / min(self._seconds, _MEMORY_SECONDS)
        restless = _around(self._restlessness > _RESTLESS) > 0
        if self._seconds < _LEARNING_SECONDS or restless.mean() > _MOST_RESTLESS:
            restless[:] = False
        # A clock's minutes and hours change too seldom to be learnt. They stand beside its seconds, at an edge.
        margin, reach = round(len(restless) * _CLOCK_MARGIN), restless.shape[1] // 8
        for row in (*restless[:margin], *restless[len(restless) - margin :]):
            if len(columns := np.flatnonzero(row)) and columns[-1] - columns[0] < reach:
                row[max(0, columns[0] - reach) : columns[-1]] = True
        self._watched = ~restless


def _median(values: NDArray[Any]) -> float:
    """`np.median` takes several times as long."""
    return float(np.partition(values, values.size // 2, axis=None)[values.size // 2])


def _around(cells: Mask) -> NDArray[Any]:
    """How many of the 3 x 3 cells about each are set."""
    padded = np.zeros((len(cells) + 2, cells.shape[1] + 2), np.uint8)
    padded[1:-1, 1:-1] = cells
    return _over_neighbours(np.add, padded)


def _over_neighbours(combine: np.ufunc, padded: NDArray[Any]) -> NDArray[Any]:
    rows = combine(combine(padded[..., :-2, :], padded[..., 1:-1, :]), padded[..., 2:, :])
    return np.asarray(combine(combine(rows[..., :-2], rows[..., 1:-1]), rows[..., 2:]))
