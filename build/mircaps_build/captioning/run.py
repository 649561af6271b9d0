"""`mircaps caption`."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import asdict
from itertools import chain
from typing import Any, Literal

import msgspec

from mircaps_build.captioning.answers import Reason
from mircaps_build.captioning.plan import SourcePlan, leave_out_copies, share_limit
from mircaps_build.captioning.recipe import LEVELS, Recipe, load_recipe
from mircaps_build.captioning.sets import check_use, chosen_sources, set_name_for, summarise_sets
from mircaps_build.captioning.step import CaptionStep, Result, Subject
from mircaps_build.captioning.summary import CaptionSummary, left_out, write_report
from mircaps_build.engines import EngineInfo
from mircaps_build.executors import Executor, Needs, open_executor
from mircaps_build.runs.estimate import confirm_long_run, trial_rate
from mircaps_build.runs.models import ModelOptions, Models, origin_of
from mircaps_build.runs.restricted import HOW_TO_SEND, withheld_hashes
from mircaps_build.runs.storage import shared_paths
from mircaps_core.errors import MircapsError, check_choice, check_number
from mircaps_core.folder.clean import superseded_bytes_worth_cleaning
from mircaps_core.folder.commit import commit, writing
from mircaps_core.folder.generated import choose_use, fold_set, has_own_captions, set_directory, sets_in_use, use_of
from mircaps_core.folder.manifest import CaptionSet, CaptionUse
from mircaps_core.folder.result_log import ResultLog
from mircaps_core.folder.store import Folder, Root, read_folder
from mircaps_core.progress import format_bytes, progress


def caption(
    *,
    level: Literal["image", "region"] | None = None,
    sources: Iterable[str] | str = (),
    limit: int | None = None,
    recipe: str | os.PathLike[str] | None = None,
    set_name: str | None = None,
    use: CaptionUse | None = None,
    ray: str | None = None,
    dry_run: bool = False,
    yes: bool = False,
    confirm: Callable[[str], bool] | None = None,
    announce: Callable[[str], None] = lambda _: None,
    root: Root = None,
    **model_options: Any,
) -> CaptionSummary:
    """Write a checked caption for each aspect of every image and box, into a named set. A rerun resumes.

    Args:
        level: Only whole images, or only boxes. By default both.
        sources: By default all.
        limit: Only this many images, the first of each source in turn, with their boxes.
        recipe: A TOML file of prompts, in place of the default.
        set_name: By default one made from the model and the settings, so that equal commands share a set.
        use: What the set does in these sources (see `use_caption_set`). With `fill`, only what has no caption is
            described. By default the set is used while a source has no other captions, and otherwise waits.
        ray: The address of a Ray cluster to run on: `auto`, or `HOST:PORT`.
        dry_run: Count the work and time a trial of it, and store nothing.
        yes: Go ahead with a run of over an hour.
        confirm: Asked about such a run otherwise. Without it, the run is refused.
        announce: Told the model and the work, before it starts.
        root: The dataset folder; by default `MIRCAPS_ROOT`, or `./mircaps`.
        model_options: The fields of `ModelOptions`, such as `model`, `endpoint` and `verify`.

    Raises:
        MircapsError: The run cannot start or go on. What was written so far is kept for the next run.
    """
    check_choice("--level", level, LEVELS)
    check_number("--limit", limit, least=1)
    check_use(use)
    prompts, options = load_recipe(recipe), ModelOptions(**model_options)
    with (
        open_executor(ray, options.device) as executor,
        nullcontext(read_folder(root)) if dry_run else writing(root) as folder,
    ):
        plans = [
            SourcePlan(folder, name, prompts, [level] if level else LEVELS) for name in chosen_sources(folder, sources)
        ]
        if not plans:
            raise MircapsError(f"{folder.root} has no images. Add some with `mircaps add PATH --name NAME`.")
        run = _Run(folder, plans, prompts, Models(options.named(executor)), set_name, announce)
        summary = run.plan(use, limit)
        if summary.images or summary.boxes:
            run.ask(executor, dry_run=dry_run, yes=yes, confirm=confirm)
        if not dry_run:
            run.publish(use)
        return summary


class _Run:
    def __init__(
        self,
        folder: Folder,
        plans: list[SourcePlan],
        recipe: Recipe,
        models: Models,
        set_name: str | None,
        announce: Callable[[str], None],
    ) -> None:
        self._folder, self._plans, self._recipe, self._models, self._announce = folder, plans, recipe, models, announce
        self._identity = models.identity | {"recipe": recipe.digest}
        self._name = set_name_for(folder, self._identity, set_name)

    @property
    def _set(self) -> CaptionSet | None:
        return self._folder.manifest.caption_sets.get(self._name)

    def plan(self, use: CaptionUse | None, limit: int | None) -> CaptionSummary:
        plans = self._plans
        restricted = withheld_hashes(self._folder, self._models.options)
        for plan in plans:
            if (use or (self._set and use_of(self._folder, self._set, plan.source))) == "fill":
                plan.keep_to_gaps(self._name)
            plan.withhold(restricted)
        withheld = any(plan.withheld.any() for plan in plans)
        if withheld and not any(plan.askable.any() for plan in plans):
            raise MircapsError(f"Every chosen image is restricted, and nothing was sent. {HOW_TO_SEND}")
        if limit is not None:
            share_limit(plans, limit)
        for plan in plans:
            plan.find_pending(self._name)
        done = sum(int((plan.askable & ~plan.pending).sum()) for plan in plans)
        leave_out_copies(plans)
        images = sum(int((plan.pending & ~plan.of_box).sum()) for plan in plans)
        boxes = sum(int((plan.pending & plan.of_box).sum()) for plan in plans)
        counts: Counter[str] = Counter()
        for reason, subjects in chain.from_iterable(map(left_out, plans)):
            counts[reason] += len(subjects)
        most = (images + boxes) * len(self._recipe.aspects)
        self._summary = CaptionSummary(self._name, self._identity["model"], images, boxes, most, done, +counts)
        self._summary.notes += [HOW_TO_SEND] * withheld
        return self._summary

    def ask(self, executor: Executor, *, dry_run: bool, yes: bool, confirm: Callable[[str], bool] | None) -> None:
        summary, settings = self._summary, self._set.settings if self._set else {}
        images = f"{summary.images:,} image" + "s" * (summary.images != 1)
        boxes = f"{summary.boxes:,} box" + "es" * (summary.boxes != 1)
        self._announce(f"Model: {summary.model}. To describe: {images}, {boxes}.")
        # A set stays with the weights that it began with, wherever the Hub's branch has moved since.
        revisions = [settings.get(role, {}).get("revision") for role in ("writer", "verifier")]
        step, options = CaptionStep(self._models.options, self._recipe, revisions), self._models.options
        left = summary.images + summary.boxes
        paths = shared_paths(self._folder, (plan.source for plan in self._plans), *options.loaded)
        needs = Needs(items=left, gpu=options.runs_here, paths=paths, batch=options.batch)
        subjects = chain.from_iterable(plan.pending_subjects() for plan in self._plans)

        def opened(models: tuple[EngineInfo, EngineInfo]) -> None:
            if not dry_run:
                self._enter_set(*models)

        with (
            executor.start(step, needs, self._announce, opened) as workers,
            ResultLog(self._folder.root / set_directory(self._name)) as log,
        ):
            start = time.monotonic()

            def keep(_: Subject, result: Result) -> None:
                nonlocal left
                if not dry_run:
                    log.append(result.rows)
                self._count(result)
                left -= 1

            if dry_run or not yes:
                rate = trial_rate(lambda some: workers.run(some, keep, lambda _: None), subjects, workers.count)
                summary.estimated_seconds = rate * left + time.monotonic() - start
                if dry_run:
                    return
                confirm_long_run(rate * left, confirm)
            with progress("captioning", left) as advance:
                workers.run(subjects, keep, lambda _: advance(1))
            summary.seconds = time.monotonic() - start

    def publish(self, use: CaptionUse | None) -> None:
        """Fold the log in, put the set to use where that is asked for or harmless, and repack."""
        folder, summary = self._folder, self._summary
        if caption_set := self._set:
            fold_set(folder, self._name)
            # A set that has written nothing for a source must not take the place of the next one.
            described = summarise_sets(folder, [self._name])[0].sources
            for source in (plan.source for plan in self._plans):
                alone = not has_own_captions(folder, source) and not sets_in_use(folder, source)
                if use or (alone and source not in caption_set.use and source in described):
                    choose_use(folder, self._name, source, use or "alone")
            commit(folder)
            if superseded := superseded_bytes_worth_cleaning(folder):
                summary.notes.append(f"`mircaps clean` would free {format_bytes(superseded)}, once no job reads it.")
            (summary.caption_set,) = summarise_sets(folder, [self._name])
        write_report(folder, self._plans, summary)

    def _enter_set(self, writer: EngineInfo, verifier: EngineInfo) -> None:
        """The manifest lists the set before its first result is logged, so that no log is ever an orphan."""
        if self._set is None:
            settings = {
                "identity": self._identity,
                "recipe": self._recipe.digest,
                "recipe_content": msgspec.to_builtins(self._recipe),
                "writer": asdict(writer),
                "verifier": asdict(verifier) if self._models.options.verify else {},
            }
            self._folder.manifest.caption_sets[self._name] = CaptionSet(origin_of(writer), settings)
            self._folder.save_manifest()
        settings = self._folder.manifest.caption_sets[self._name].settings
        for role, info in (("writer", writer), ("verifier", verifier)):
            if (revision := settings.get(role, {}).get("revision")) and info.revision not in (None, revision):
                raise MircapsError(
                    f"A worker loaded {info.model} at commit {info.revision}, but the set began with {revision}. "
                    "Run the command again, and every worker will ask for that one."
                )

    def _count(self, result: Result) -> None:
        summary = self._summary
        summary.rejected.update({str(reason): count for reason, count in result.rejected.items()})
        for row in result.rows:
            summary.new_captions += row["text"] is not None
            if row["reason"] == Reason.ERROR:
                summary.last_error = row["detail"]
