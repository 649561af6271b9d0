"""The per-image stage: a plain function from files to numbers, which knows of no folder and no cache."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import tee
from typing import NamedTuple

from mircaps_assess.iqa import quality_scores
from mircaps_assess.pixels.memory import reuse_freed_memory, room_for
from mircaps_assess.pixels.plain import colour_and_grey, sharpness
from mircaps_build.executors import Announce
from mircaps_core.folder.files import read_small
from mircaps_core.images.reading import BadImage, decode
from mircaps_core.parallel import on_threads

_IMAGES_A_TURN = 4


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
