"""The per-image stage, from files to numbers (the paper's Tables 10 to 12). It knows of no folder and no cache."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import tee
from typing import NamedTuple

import numpy as np

from mircaps_assess.iqa import quality_scores
from mircaps_assess.iqa.coefficients import bands, pad, row_squares
from mircaps_assess.pixels.memory import reuse_freed_memory, room_for
from mircaps_build.executors import Announce
from mircaps_core.boxes import Floats
from mircaps_core.folder.files import read_small
from mircaps_core.images.reading import BadImage, Pixels, decode
from mircaps_core.parallel import on_threads

_IMAGES_A_TURN = 4

# BT.601, to the digits that MATLAB's `rgb2gray` uses: the quality scores are defined on its result.
_LUMA = np.array([0.298936021293775, 0.587043074451121, 0.114020904255103], np.float32)
# Squares of this many bytes add up without rounding in 32-bit floating point.
_EXACT_ROWS = 256


class ImageTask(NamedTuple):
    """With neither `plain` nor `quality`, the file is only checked against its hash."""

    path: str
    sha256: str
    pixels: int
    plain: bool = True
    quality: bool = True


class Measured(NamedTuple):
    """In the order of `PLAIN_MEASURES` and `QUALITY_MEASURES`; empty where not asked for, or if there is `damage`."""

    plain: Sequence[float] = ()
    quality: Sequence[float] = ()
    damage: str = ""


def measure_pictures(batch: Iterable[ImageTask]) -> Iterator[Measured]:
    """One result for each task, in order. Each image is read and decoded once."""
    reuse_freed_memory()
    return on_threads(_measure, batch, _IMAGES_A_TURN)


class MeasureStep:
    def open(self, announce: Announce) -> None:
        """It has no model to load."""

    def run(
        self,
        items: Iterable[ImageTask],
        keep: Callable[[ImageTask, Measured], None],
        finished: Callable[[ImageTask], None],
    ) -> None:
        tasks, ahead = tee(items)
        for result, task in zip(measure_pictures(ahead), tasks, strict=True):
            keep(task, result)
            finished(task)


def _measure(task: ImageTask) -> Measured:
    with room_for(task.pixels):
        try:
            data = read_small(task.path)
            if hashlib.sha256(data).hexdigest() != task.sha256:
                return Measured(damage="the file has changed since it was added")
            if not (task.plain or task.quality):
                return Measured()
            colour, grey = colour_and_grey(decode(data))
        except FileNotFoundError:
            return Measured(damage="the file is missing")
        except OSError as error:
            return Measured(damage=f"the file cannot be read: {error.strerror}")
        except BadImage as error:
            return Measured(damage=f"the file cannot be decoded: {error}")
        del data
        plain = [*colour, sharpness(grey)] if task.plain else []
        return Measured(plain, quality_scores(grey) if task.quality else ())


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
    padded, step = pad(grey, 1, (1, 1), "reflect"), width + 2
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
