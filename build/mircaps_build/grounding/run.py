"""`mircaps ground`."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Unpack

import numpy as np

from mircaps_build.executors import Announce, Executor, Needs
from mircaps_build.grounding.grounder import GroundStep, Result
from mircaps_build.grounding.image import GroundingImage
from mircaps_build.grounding.models import GroundingModels, Settings, categories_of, stages_of
from mircaps_build.grounding.plan import ChunkPlan, Coverage, coverage_of, plan_chunks
from mircaps_build.grounding.summary import GroundSummary, notes_on_other_settings, take_stock
from mircaps_build.perception import DEFAULT_DETECTOR
from mircaps_build.runs.models import ModelOptions, chosen_settings
from mircaps_build.runs.restricted import ALL_WITHHELD, HOW_TO_SEND
from mircaps_build.runs.runner import Round, RunKeywords, Scope, Stage, run_stage
from mircaps_build.runs.storage import shared_paths
from mircaps_core.arguments import File, Names, with_keywords
from mircaps_core.errors import MircapsError
from mircaps_core.folder.generated import Generated, grounding_results
from mircaps_core.folder.grounding import KINDS, Kind
from mircaps_core.folder.store import Folder, Root, digest
from mircaps_core.printable import counted

# The objects that discovery is taken to find in an image, when work is dealt out.
_USUAL_DISCOVERIES = 10


@with_keywords
def ground(
    *,
    stages: Names = None,
    redo: bool = False,
    discover: bool | None = None,
    look_for: Names = None,
    boxes_only: bool = False,
    segmenter: str | None = None,
    detector: str | None = None,
    threshold: float | None = None,
    drc: File | None = None,
    scm: File | None = None,
    root: Root = None,
    **keywords: Unpack[RunKeywords],
) -> GroundSummary:
    """Give each image masks, object descriptions and a grounded caption. A rerun resumes, and replaces nothing.

    Args:
        stages: Any of `masks`, `objects` and `scene`. By default all.
        redo: Replace what these stages made before. The same call resumes a redo that was interrupted.
        discover: Also look for objects that have no box. By default only in images that have no labels.
        look_for: Discover only these categories; `paper` stands for the paper's 15. By default `anything`.
        boxes_only: Make no masks.
        segmenter: A SAM model's Hub id or folder. By default `sam-vit-huge` on CUDA, and `sam-vit-base` elsewhere.
        detector: An OWLv2, Grounding DINO or DETR-like model. By default `google/owlv2-base-patch16-ensemble`.
        threshold: The least score of a detection. By default the usual one for the detector's family.
        drc: The folder of a `train drc` run, whose model then describes the objects. `model` still verifies.
        scm: That of a `train scm` run, whose model then writes the scenes.
    """
    if discover and keywords.get("categories") and not look_for:
        raise MircapsError(
            "--category chooses images, not what is discovered there. Add --look-for NAMES, or --look-for anything."
        )
    place: dict[str, Any] = {"device": keywords.get("device"), "dtype": keywords.get("dtype")}
    models = ModelOptions.among({**keywords, **dict.fromkeys(place)})
    settings = Settings(
        stages=stages_of(stages),
        discover=discover,
        categories=categories_of(look_for),
        boxes_only=boxes_only,
        segmenter=segmenter,
        detector=detector or DEFAULT_DETECTOR,
        threshold=threshold,
        drc=None if drc is None else os.fspath(drc),
        scm=None if scm is None else os.fspath(scm),
        models=replace(models, **place) if models.runs_here else models,
        **place,
    )

    def plan(folder: Folder, scope: Scope, executor: Executor) -> GroundingRun:
        named = GroundingModels(settings.named(executor))
        covered = (discover, scope.sources, scope.limit, *([scope.filters] if scope.filters else []))
        redo_key = _redo_key(folder, named.identity, *covered) if redo else None
        coverage = coverage_of(folder, scope, settings, named.recipe)
        return GroundingRun(folder, named, coverage, redo_key, keywords.get("dry_run", False))

    return run_stage(plan, root, keywords).summary


class GroundingRun(Stage[GroundingImage, Result]):
    doing, command = "grounding", "ground"
    summary: GroundSummary

    def __init__(
        self, folder: Folder, models: GroundingModels, coverage: Coverage, redo_key: str | None, dry_run: bool
    ) -> None:
        self.folder, self._models, self._coverage = folder, models, coverage
        self._redo_key, self._dry_run = redo_key, dry_run
        entry = folder.manifest.grounding
        self._number = len(entry.runs)
        self._since = entry.redoing.get(redo_key, self._number) if redo_key else 0
        if not dry_run:
            self.compact()
        self._plans = self._plan()

        self.summary = summary = GroundSummary(images=sum(int((plan.costs() > 0).sum()) for plan in self._plans))
        for kind in KINDS:
            summary.wanted[kind] = sum(int(plan.wants[kind].sum()) for plan in self._plans)
        settings, asked = models.settings, dict(models.identity)
        # A run that says nothing of discovery does not disagree with an earlier `--look-for`.
        if not (
            settings.discover or settings.categories or settings.threshold or settings.detector != DEFAULT_DETECTOR
        ):
            asked.pop("discoveries", None)
        summary.notes += notes_on_other_settings(folder, self._plans, asked)
        asks = settings.stages != ("masks",) or (settings.discover is not False and settings.discovery_asks_the_model)
        if asks and any(plan.withheld.any() for plan in self._plans):
            if not summary.images and all((plan.withheld == plan.chosen).all() for plan in self._plans):
                raise MircapsError(ALL_WITHHELD)
            summary.notes.append(HOW_TO_SEND)
        if settings.categories and settings.discover is None:
            self._mind_labelled_images()

    def rounds(self) -> Iterator[Round[GroundingImage]]:
        """An image that several sources hold waits a round, and then finds most of its results stored."""
        begun: set[str] = set()
        while costs := self._costs(begun):
            begun.update(costs)
            yield self._round(costs)
            self._plans = self._plan()

    def step(self, announce: Announce) -> tuple[GroundStep, Needs]:
        summary, settings = self.summary, self._models.settings
        announce(f"{counted(summary.images, 'image')} to ground.")
        step, chat = GroundStep(settings, self._number, summary.wanted), settings.models
        names = (settings.segmenter, settings.detector, settings.drc, settings.scm, *chat.loaded)
        return step, Needs(
            items=summary.images,
            gpu=step.runs_a_model,
            paths=shared_paths(self.folder, self._coverage.scope.sources, *names),
            batch=chat.batch,
            weigh=lambda image: max(1, len(image.items) + _USUAL_DISCOVERIES * image.wants_discovery),
        )

    def register(self, models: None) -> None:
        """So that no later run takes this one's number."""
        entry = self.folder.manifest.grounding
        if len(entry.runs) == self._number:
            entry.runs.append({str(kind): settings for kind, settings in self._models.identity.items()})
        if self._redo_key:
            entry.redoing[self._redo_key] = self._since

    def rows(self, result: Result) -> Iterator[tuple[str, Sequence[Mapping[str, Any]]]]:
        if isinstance(result, Counter):
            self.summary.rejected += result
            return
        kind, row = result
        if row["settled"]:
            self.summary.made[kind] += 1
        else:
            self.summary.failed += 1
            self.summary.last_error = row["detail"]
        yield kind, [row]

    def stores(self) -> dict[str, Generated]:
        return {kind: grounding_results(self.folder, kind) for kind in KINDS}

    def conclude(self) -> None:
        if self._redo_key and not self.summary.failed:
            self.folder.manifest.grounding.redoing.pop(self._redo_key, None)

    def report(self) -> None:
        take_stock(self.folder, self._plans, list(self._models.identity), self.summary)

    def _mind_labelled_images(self) -> None:
        """Without `discover`, the categories are looked for only where there are no labels."""
        advice = "To look for them in labelled images too, add --discover."
        searched = sum(int(plan.covers["discoveries"].sum()) for plan in self._plans)
        if labelled := sum(int(plan.chosen.sum()) for plan in self._plans) - searched:
            if not searched:
                raise MircapsError(f"--look-for would be looked for nowhere: every image has labels. {advice}")
            self.summary.notes.append(
                f"The categories were not looked for in {counted(labelled, 'image')} with labels. {advice}"
            )

    def _plan(self) -> list[ChunkPlan]:
        settings, recipe = self._models.settings, self._models.recipe
        return plan_chunks(self.folder, self._coverage, settings, recipe, self._since, with_logs=self._dry_run)

    def _costs(self, begun: set[str]) -> dict[str, float]:
        """The cost of each image that wants something and has not been begun, copies aside."""
        by_hash: dict[str, tuple[str, float]] = {}
        for plan in self._plans:
            costs = plan.costs()
            images = plan.chunk.images.select(["sha256", "image_id"]).filter(costs > 0).to_pylist()
            for image, cost in zip(images, costs[costs > 0].tolist(), strict=True):
                if image["image_id"] not in begun:
                    by_hash.setdefault(image["sha256"], (image["image_id"], cost))
        return dict(by_hash.values())

    def _round(self, costs: dict[str, float]) -> Round[GroundingImage]:
        def images(plan: ChunkPlan) -> Iterator[GroundingImage]:
            chosen = [image_id in costs for image_id in plan.chunk.images["image_id"].to_pylist()]
            return plan.images(self.folder, np.flatnonzero(chosen))

        items = chain.from_iterable(map(images, self._plans))
        return Round(items, len(costs), sum(costs.values()), lambda image: costs[image.image_id])


def _redo_key(folder: Folder, identity: dict[Kind, Any], *scope: object) -> str:
    """Names this redo. One that is unfinished keeps the name that it got from the settings as it stored them."""
    entry = folder.manifest.grounding
    for key, since in entry.redoing.items():
        stored = entry.runs[since]
        if key == digest(stored, *scope) and {kind: chosen_settings(own) for kind, own in stored.items()} == identity:
            return key
    return digest(identity, *scope)
