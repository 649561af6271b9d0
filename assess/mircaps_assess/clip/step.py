"""CLIPScore as a step, which an executor may run anywhere."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import tee
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mircaps_assess.clip import ClipModel, open_scorer
from mircaps_build.executors import Announce
from mircaps_core.images.files import ImageFile


class Captioned(NamedTuple):
    """`keys` are those of the captions' scores in the cache."""

    image: ImageFile
    captions: list[str]
    keys: list[int]


@dataclass
class ClipStep:
    model: ClipModel
    device: str | None

    def open(self, announce: Announce) -> None:
        self._scorer = open_scorer(self.model, self.device)

    def run(
        self,
        items: Iterable[Captioned],
        keep: Callable[[Captioned, NDArray[np.float32]], None],
        finished: Callable[[Captioned], None],
    ) -> None:
        subjects, ahead = tee(items)
        scored = self._scorer.scores((each.image, each.captions) for each in ahead)
        for scores, subject in zip(scored, subjects, strict=True):
            keep(subject, scores)
            finished(subject)
