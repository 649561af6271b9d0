"""Captioning as a step: subjects in, rows out. It knows no dataset folder, and not where it runs."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mircaps_build import perception
from mircaps_build.captioning.answers import Reason
from mircaps_build.captioning.dialogue import AspectOutcome, Captioner
from mircaps_build.captioning.facts import Facts
from mircaps_build.captioning.recipe import Recipe
from mircaps_build.engines import EngineInfo, Job, Sampling
from mircaps_build.engines.job_queue import UNREADABLE
from mircaps_build.engines.tasks import Task, run_tasks
from mircaps_build.executors import Announce
from mircaps_build.runs.models import ModelOptions, Models, OpenModels
from mircaps_build.runs.views import SharedImage, View, blank
from mircaps_core import masks
from mircaps_core.boxes import corners_of
from mircaps_core.images.files import ImageFile
from mircaps_core.schemas import BBOX


class Crowded(NamedTuple):
    """The mask of a box that has a look-alike in view. `counts` is None until one is made, and "" if none was found."""

    size: tuple[int, int]
    counts: str | None


class Subject(NamedTuple):
    """An image or box to describe. `columns` begin each of its rows, and `earlier` is what former runs made of it."""

    file: ImageFile
    columns: dict[str, Any]
    facts: Facts
    earlier: dict[str, AspectOutcome]
    crowded: Crowded | None = None

    @property
    def bbox(self) -> list[float]:
        return [self.columns[name] for name in BBOX]

    @property
    def level(self) -> str:
        return "region" if "category" in self.columns else "image"


class Result(NamedTuple):
    """Rows of `schemas.GENERATED_CAPTIONS`, and the answers that were turned down, by reason."""

    rows: list[dict[str, Any]]
    rejected: dict[Reason, int]


class NewMask(NamedTuple):
    """A row of `schemas.GROUNDING["masks"]`, less its `run`."""

    row: dict[str, Any]


@dataclass
class CaptionStep:
    """`revisions` are those of the writer and the verifier in an earlier run that this one continues.

    A `segmenter` makes the masks that crowded boxes lack. A small writer's guesses are noted for the `names`.
    """

    options: ModelOptions
    recipe: Recipe
    revisions: Sequence[str | None]
    segmenter: str | None = None
    names: Sequence[str] = ()

    def open(self, announce: Announce) -> tuple[EngineInfo, EngineInfo]:
        """Returns the writer and the verifier."""
        options = self.options
        # An image's subjects follow one another, and share one decoding and one embedding.
        self._image_at = lru_cache(maxsize=1)(SharedImage)
        if self.segmenter:
            # Before the engine, which takes for its batches whatever memory is still free.
            self._sam = sam = perception.open_segmenter(self.segmenter, options.device, options.dtype)
            self._masks = lru_cache(maxsize=1)(lambda file, size: sam.for_boxes(self._image_at(file).whole(), size))
            announce(f"Masks for crowded boxes by {sam.origin.removeprefix('model:')}.")
        models = Models(options).open(*self.revisions)
        self._engine = models.engine
        self._captioner = Captioner.for_models(
            self.recipe, models.writer.model, models.verifier.model if options.verify else None
        )
        announce(_running(models, options.verify, calibrated=self._captioner.calibration is not None))
        if self._captioner.small and options.verify:
            (self._captioner,) = self._engine.run([Job(blank, self._captioner.guess(self.names))])
        return models.writer, models.verifier

    def run(
        self,
        items: Iterable[Subject],
        keep: Callable[[Subject, Result | NewMask], None],
        finished: Callable[[Subject], None],
    ) -> None:
        tasks = (self._describe(subject, partial(keep, subject)) for subject in items)
        run_tasks(lambda: self._engine, tasks, finished)

    def _views(self, subject: Subject, keep: Callable[[NewMask], None]) -> dict[View, Callable[[], Image.Image]]:
        image, context = self._image_at(subject.file), self.recipe.region.context
        if subject.level == "image":
            return {"plain": image.whole}
        if not subject.crowded:
            return {"plain": partial(image.region, subject.bbox, context)}
        size, counts = subject.crowded
        if counts is None and self.segmenter:
            counts = self._segment(subject, size, keep)
        views: dict[View, Callable[[], Image.Image]] = {}
        if counts or self._captioner.small:
            views["focused"] = partial(
                image.focused, subject.bbox, {"size": list(size), "counts": counts} if counts else None
            )
        if not self._captioner.small:
            views["marked"] = partial(image.marked, subject.bbox, context)
        return views

    def _segment(self, subject: Subject, size: tuple[int, int], keep: Callable[[NewMask], None]) -> str:
        try:
            self._image_at(subject.file).frame()
        except UNREADABLE:
            return ""  # the subject's own job fails next, with the cause
        ((mask, score),) = self._masks(subject.file, size).from_boxes(corners_of(np.array([subject.bbox])))
        found: dict[str, Any] = (
            {"counts": mask["counts"], "score": score} if masks.area(mask) else {"reason": Reason.NO_PIXELS}
        )
        identity = {name: subject.columns[name] for name in ("subject", "sha256")}
        keep(NewMask(identity | found | {"origin": self._sam.origin, "settled": True}))
        return str(found.get("counts", ""))

    def _describe(self, subject: Subject, keep: Callable[[Result | NewMask], None]) -> Task[Subject]:
        """A view's aspects are written and checked on that view."""
        views, outcomes, rejected = self._views(subject, keep), dict[str, AspectOutcome](), Counter[Reason]()
        describe = partial(self._captioner.describe, subject.columns["subject"], subject.level, subject.facts)
        for number, (view, load) in enumerate(views.items(), 1):
            # What failed on one view is not asked again on the next.
            earlier = subject.earlier | {name: replace(outcome, reason=None) for name, outcome in outcomes.items()}
            (described,) = yield [Job(load, describe(earlier, view, last_view=number == len(views)))]
            outcomes, rejected = outcomes | described.outcomes, rejected + described.rejected
        rows = [
            subject.columns
            | {
                "aspect": aspect,
                "rank": rank,
                "sampling": _spelled(outcome.sampling) + " shortened" * outcome.shortened,
                "settled": outcome.final,
            }
            | {name: getattr(outcome, name) for name in ("text", "score", "reason", "detail", "attempts")}
            for rank, aspect in enumerate(self.recipe.aspects)
            if (outcome := outcomes.get(aspect))
        ]
        keep(Result(rows, rejected))
        return subject


def _spelled(sampling: Sampling) -> str:
    if not sampling.temperature:
        return "temperature=0"
    return f"temperature={sampling.temperature:g} top_p={sampling.top_p:g} seed={sampling.seed}"


def _running(models: OpenModels, verify: bool, *, calibrated: bool) -> str:
    writer = models.writer
    place = f"Running on {writer.device}" + (f" in {writer.dtype}" if writer.dtype else "")
    if not verify:
        return f"{place}, without verification."
    checker = "itself" if models.verifier is writer else f"{models.verifier.model} on {models.verifier.device}"
    return f"{place}, checked by {checker}" + (
        "." if calibrated else " with Yes or No: it has no calibration for scores."
    )
