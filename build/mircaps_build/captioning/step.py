"""Captioning as a step: subjects in, rows out. It knows no dataset folder, and not where it runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from mircaps_build.captioning.answers import Reason
from mircaps_build.captioning.dialogue import AspectOutcome, Captioner, Described
from mircaps_build.captioning.facts import Facts
from mircaps_build.captioning.recipe import Recipe
from mircaps_build.engines import Dialogue, EngineInfo, Job, Sampling
from mircaps_build.executors import Announce
from mircaps_build.runs.models import ModelOptions, Models, OpenModels
from mircaps_build.runs.views import SharedImage
from mircaps_core.images.files import ImageFile
from mircaps_core.schemas import BBOX


class Subject(NamedTuple):
    """An image or box to describe. `columns` begin each of its rows, and `earlier` is what former runs made of it."""

    file: ImageFile
    columns: dict[str, Any]
    facts: Facts
    earlier: dict[str, AspectOutcome]

    @property
    def level(self) -> str:
        return "region" if "category" in self.columns else "image"


class Result(NamedTuple):
    """Rows of `schemas.GENERATED_CAPTIONS`, and the answers that were turned down, by reason."""

    rows: list[dict[str, Any]]
    rejected: dict[Reason, int]


@dataclass
class CaptionStep:
    """`revisions` are those of the writer and the verifier in an earlier run that this one continues."""

    options: ModelOptions
    recipe: Recipe
    revisions: Sequence[str | None]

    def open(self, announce: Announce) -> tuple[EngineInfo, EngineInfo]:
        """Returns the writer and the verifier."""
        models, verify = Models(self.options).open(*self.revisions), self.options.verify
        self._engine = models.engine
        # An image's subjects follow one another, and share one decoding.
        self._image_at = lru_cache(maxsize=1)(SharedImage)
        self._captioner = Captioner.for_models(
            self.recipe, models.writer.model, models.verifier.model if verify else None
        )
        announce(_running(models, verify, calibrated=self._captioner.calibration is not None))
        return models.writer, models.verifier

    def run(
        self,
        items: Iterable[Subject],
        keep: Callable[[Subject, Result], None],
        finished: Callable[[Subject], None],
    ) -> None:
        for subject, result in self._engine.run(self._jobs(items)):
            keep(subject, result)
            finished(subject)

    def _jobs(self, subjects: Iterable[Subject]) -> Iterator[Job[tuple[Subject, Result]]]:
        for subject in subjects:
            image = self._image_at(subject.file)
            if subject.level == "image":
                yield Job(image.whole, self._describe(subject))
            else:
                bbox = [subject.columns[name] for name in BBOX]
                yield Job(partial(image.region, bbox, self.recipe.region.context), self._describe(subject))

    def _describe(self, subject: Subject) -> Dialogue[tuple[Subject, Result]]:
        described: Described = yield from self._captioner.describe(
            subject.columns["subject"], subject.level, subject.facts, subject.earlier
        )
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
            if (outcome := described.outcomes.get(aspect))
        ]
        return subject, Result(rows, described.rejected)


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
