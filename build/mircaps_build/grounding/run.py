"""`mircaps ground`."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from mircaps_build.captioning.sets import chosen_sources
from mircaps_build.executors import Executor, Needs, Workers, open_executor
from mircaps_build.grounding.grounder import Grounder
from mircaps_build.grounding.image import Picture
from mircaps_build.grounding.perception import DEFAULT_DETECTOR
from mircaps_build.grounding.plan import ChunkPlan, Scope, plan_chunks, scope_of
from mircaps_build.grounding.settings import Settings, categories_of, stages_of
from mircaps_build.grounding.step import GroundStep, Result
from mircaps_build.grounding.summary import GroundSummary, notes_on_other_settings, take_stock
from mircaps_build.runs.estimate import confirm_long_run, trial_rate
from mircaps_build.runs.models import ModelOptions
from mircaps_build.runs.restricted import HOW_TO_SEND
from mircaps_build.runs.storage import shared_paths
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.folder.commit import commit, writing
from mircaps_core.folder.grounding import SCHEMAS, Kind, directory_of, fold_grounding
from mircaps_core.folder.result_log import ResultLog
from mircaps_core.folder.store import Folder, Root, digest, read_folder
from mircaps_core.progress import progress

# The objects that discovery is taken to find in an image, when work is dealt out.
_USUAL_DISCOVERIES = 10


def ground(
    *,
    stages: Iterable[str] | str = (),
    redo: bool = False,
    discover: bool | None = None,
    categories: Iterable[str] | str = (),
    boxes_only: bool = False,
    segmenter: str | None = None,
    detector: str | None = None,
    threshold: float | None = None,
    drc: str | os.PathLike[str] | None = None,
    scm: str | os.PathLike[str] | None = None,
    sources: Iterable[str] | str = (),
    limit: int | None = None,
    ray: str | None = None,
    dry_run: bool = False,
    yes: bool = False,
    confirm: Callable[[str], bool] | None = None,
    announce: Callable[[str], None] = lambda _: None,
    root: Root = None,
    **model_options: Any,
) -> GroundSummary:
    """Give each image masks, object descriptions and a grounded caption. A rerun resumes, and replaces nothing.

    Args:
        stages: Any of `masks`, `objects` and `scene`. By default all.
        redo: Replace what these stages made before. The same call resumes a redo that was interrupted.
        discover: Also look for objects that have no box. By default only in images that have no labels.
        categories: Discover only these; `paper` stands for the paper's 15. By default anything.
        boxes_only: Make no masks.
        segmenter: A SAM model's Hub id or folder. By default `sam-vit-huge` on CUDA, and `sam-vit-base` elsewhere.
        detector: An OWLv2, Grounding DINO or DETR-like model. By default `google/owlv2-base-patch16-ensemble`.
        threshold: The least score of a detection. By default the usual one for the detector's family.
        drc: The folder of a `train drc` run, whose model then describes the objects. `model` still verifies.
        scm: That of a `train scm` run, whose model then writes the scenes.
        sources: By default all.
        limit: Only this many images, the first of each source in turn.
        ray: The address of a Ray cluster to run on: `auto`, or `HOST:PORT`.
        dry_run: Count the work and time a trial of it, and store nothing.
        yes: Go ahead with a run of over an hour.
        confirm: Asked about such a run otherwise. Without it, the run is refused.
        announce: Told the work and the models, before they start.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        model_options: The fields of `ModelOptions`. `device` and `dtype` also hold for the segmenter.

    Raises:
        MircapsError: The run cannot start or go on. What was made so far is kept for the next run.
    """
    check_number("--limit", limit, least=1)
    place = {name: model_options.pop(name, None) for name in ("device", "dtype")}
    models = ModelOptions(**model_options)
    settings = Settings(
        stages=stages_of(stages),
        discover=discover,
        categories=categories_of(categories),
        boxes_only=boxes_only,
        segmenter=segmenter,
        detector=detector or DEFAULT_DETECTOR,
        threshold=threshold,
        drc=None if drc is None else os.fspath(drc),
        scm=None if scm is None else os.fspath(scm),
        models=replace(models, **place) if models.runs_here else models,
        **place,
    )
    with (
        open_executor(ray, settings.device) as executor,
        nullcontext(read_folder(root)) if dry_run else writing(root) as folder,
    ):
        if not (names := chosen_sources(folder, sources)):
            raise MircapsError(f"{folder.root} has no images. Add some with `mircaps add PATH --name NAME`.")
        grounder = Grounder(settings.named(executor))
        redo_key = digest(grounder.identity, discover, names, limit) if redo else None
        run = _Run(folder, grounder, scope_of(folder, names, limit, settings, grounder.recipe), redo_key, dry_run)
        if run.summary.images:
            announce(f"{run.summary.images:,} images to ground.")
            run.work(executor, announce, confirm, yes=yes)
        if not dry_run:
            run.publish()
        return run.summary


class _Run:
    def __init__(self, folder: Folder, grounder: Grounder, scope: Scope, redo_key: str | None, dry_run: bool) -> None:
        self._folder, self._grounder, self._scope = folder, grounder, scope
        self._redo_key, self._dry_run = redo_key, dry_run
        entry = folder.manifest.grounding
        self._number = len(entry.runs)
        self._since = entry.redoing.get(redo_key, self._number) if redo_key else 0
        self._begun: set[str] = set()
        self._plans = self._plan()

        self.summary = summary = GroundSummary(images=sum(int((plan.costs() > 0).sum()) for plan in self._plans))
        for kind in SCHEMAS:
            summary.wanted[kind] = sum(int(plan.wants[kind].sum()) for plan in self._plans)
        summary.notes += notes_on_other_settings(folder, self._plans, grounder.identity)
        settings = grounder.settings
        asks = settings.stages != ("masks",) or (settings.discover is not False and settings.discovery_asks_the_model)
        if asks and any(plan.withheld.any() for plan in self._plans):
            if not summary.images and all((plan.withheld == plan.chosen).all() for plan in self._plans):
                raise MircapsError(f"Every chosen image is restricted, and nothing was sent. {HOW_TO_SEND}")
            summary.notes.append(HOW_TO_SEND)
        if settings.categories and settings.discover is None:
            self._mind_labelled_images()

    def work(
        self, executor: Executor, announce: Callable[[str], None], confirm: Callable[[str], bool] | None, *, yes: bool
    ) -> None:
        summary, settings = self.summary, self._grounder.settings
        step, models = GroundStep(settings, self._number, summary.wanted), settings.models
        names = (settings.segmenter, settings.detector, settings.drc, settings.scm, *models.loaded)
        needs = Needs(
            items=summary.images,
            gpu=step.runs_a_model,
            paths=shared_paths(self._folder, self._scope.sources, *names),
            batch=models.batch,
            weigh=lambda image: max(1, len(image.items) + _USUAL_DISCOVERIES * image.wants_discovery),
        )
        with executor.start(step, needs, announce) as workers:
            if not self._dry_run:
                self._enter_run()
            trial, start = self._dry_run or not yes, time.monotonic()
            # An image that several sources hold waits a round, and then finds most of its results stored.
            while costs := self._next_round():
                self._work_round(workers, costs, confirm, trial=trial)
                if self._dry_run or len(self._begun) == summary.images:
                    break
                self._plans, trial = self._plan(), False
            summary.seconds = time.monotonic() - start

    def publish(self) -> None:
        """Fold the logs in, repack what changed, and count what there is now."""
        if self._redo_key and not self.summary.failed:
            self._folder.manifest.grounding.redoing.pop(self._redo_key, None)
        plans = self._plan() if self.summary.images else self._plans
        commit(self._folder)
        take_stock(self._folder, plans, list(self._grounder.identity), self.summary)

    def _mind_labelled_images(self) -> None:
        """Without `discover`, the categories are looked for only where there are no labels."""
        advice = "To look for them in labelled images too, add --discover."
        searched = sum(int(plan.covers["discoveries"].sum()) for plan in self._plans)
        if labelled := sum(int(plan.chosen.sum()) for plan in self._plans) - searched:
            if not searched:
                raise MircapsError(f"--categories would be looked for nowhere: every image has labels. {advice}")
            self.summary.notes.append(f"--categories were not looked for in {labelled:,} images with labels. {advice}")

    def _plan(self) -> list[ChunkPlan]:
        if not self._dry_run:
            fold_grounding(self._folder)
        settings, recipe = self._grounder.settings, self._grounder.recipe
        return plan_chunks(self._folder, self._scope, settings, recipe, self._since, with_logs=self._dry_run)

    def _enter_run(self) -> None:
        """The manifest lists the run before its first result is logged, so that no later run takes its number."""
        entry = self._folder.manifest.grounding
        entry.runs.append({str(kind): settings for kind, settings in self._grounder.identity.items()})
        if self._redo_key:
            entry.redoing[self._redo_key] = self._since
        self._folder.save_manifest()

    def _next_round(self) -> dict[str, float]:
        """The cost of each image that wants something and has not been begun, copies aside."""
        by_hash: dict[str, tuple[str, float]] = {}
        for plan in self._plans:
            costs = plan.costs()
            images = plan.chunk.images.select(["sha256", "image_id"]).filter(costs > 0).to_pylist()
            for image, cost in zip(images, costs[costs > 0].tolist(), strict=True):
                if image["image_id"] not in self._begun:
                    by_hash.setdefault(image["sha256"], (image["image_id"], cost))
        return dict(by_hash.values())

    def _work_round(
        self,
        workers: Workers[Picture, Result],
        costs: dict[str, float],
        confirm: Callable[[str], bool] | None,
        *,
        trial: bool,
    ) -> None:
        self._begun.update(costs)
        image_ids = set(costs)
        images = chain.from_iterable(self._images(plan, image_ids) for plan in self._plans)
        seconds_a_cost, start = 0.0, time.monotonic()
        with ExitStack() as stack:
            logs = {kind: stack.enter_context(ResultLog(self._folder.root / directory_of(kind))) for kind in SCHEMAS}

            def keep(_: Picture, result: Result) -> None:
                if isinstance(result, Counter):
                    self.summary.rejected += result
                    return
                kind, row = result
                if not self._dry_run:
                    logs[kind].append([row])
                self._count(kind, row)

            def work(some: Iterable[Picture], advance: Callable[[int], None] = lambda _: None) -> None:
                nonlocal seconds_a_cost
                begun, done = time.monotonic(), 0.0

                def finished(image: Picture) -> None:
                    nonlocal done
                    done += costs.pop(image.image_id)
                    advance(1)

                workers.run(some, keep, finished)
                seconds_a_cost = (time.monotonic() - begun) / (done or 1)

            if trial:
                trial_rate(work, images, workers.count)
                remaining = seconds_a_cost * sum(costs.values())
                self.summary.estimated_seconds = remaining + time.monotonic() - start
                if self._dry_run:
                    return
                confirm_long_run(remaining, confirm)
            with progress("grounding", len(costs)) as advance:
                work(images, advance)

    def _images(self, plan: ChunkPlan, image_ids: set[str]) -> Iterator[Picture]:
        chosen = [image_id in image_ids for image_id in plan.chunk.images["image_id"].to_pylist()]
        return plan.images(self._folder, np.flatnonzero(chosen))

    def _count(self, kind: Kind, row: Mapping[str, Any]) -> None:
        if row["settled"]:
            self.summary.made[kind] += 1
        else:
            self.summary.failed += 1
            self.summary.last_error = row["detail"]
