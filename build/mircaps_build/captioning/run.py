"""`mircaps caption`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any, Literal, Unpack

import numpy as np
import pyarrow as pa

from mircaps_build.captioning.answers import Reason, explained
from mircaps_build.captioning.plan import SourcePlan, leave_out_copies, share_limit
from mircaps_build.captioning.recipe import LEVELS, Recipe, load_recipe
from mircaps_build.captioning.sets import SetSummary, check_use, set_for, summarise_sets
from mircaps_build.captioning.step import CaptionStep, Result, Subject
from mircaps_build.engines import EngineInfo
from mircaps_build.executors import Announce, Executor, Needs
from mircaps_build.runs.models import ModelOptions, Models, chosen_settings, origin_of
from mircaps_build.runs.restricted import HOW_TO_SEND, WITHHELD, withheld_hashes
from mircaps_build.runs.runner import Round, RunKeywords, RunSummary, Scope, Stage, format_duration, run_stage
from mircaps_build.runs.storage import shared_paths
from mircaps_core.arguments import File, with_keywords
from mircaps_core.columns import joined, numbers, table_of, texts
from mircaps_core.errors import MircapsError, check_choice
from mircaps_core.folder.files import replace_file
from mircaps_core.folder.generated import Generated, caption_results
from mircaps_core.folder.in_use import choose_use
from mircaps_core.folder.manifest import CaptionSet, CaptionUse
from mircaps_core.folder.store import Folder, Root
from mircaps_core.printable import count_lines
from mircaps_core.report import REPORT_COLUMNS
from mircaps_core.spreadsheet import csv_parts

_ROWS_AT_A_TIME = 65_536


@dataclass
class CaptionSummary(RunSummary):
    """`missing` and `failed` count aspects."""

    set_name: str
    model: str
    # What there was to do when the run began, and the most captions that could come of it.
    images: int
    boxes: int
    most_captions: int
    already_done: int
    # Images and boxes that were not shown to the model, by reason.
    left_out: dict[str, int]
    new_captions: int = 0
    caption_set: SetSummary | None = None

    def planned_lines(self) -> Iterator[str]:
        yield (
            f"Would write up to {self.most_captions:,} captions to the set {self.set_name}; "
            f"{self.already_done:,} images and boxes are done already."
        )
        yield from count_lines(self.left_out)

    def done_lines(self) -> Iterator[str]:
        if self.images or self.boxes:
            yield (
                f"Wrote {self.new_captions:,} captions in {format_duration(self.seconds)}, "
                f"and turned down {self.rejected.total():,} answers on the way."
            )
        else:
            yield f"There is nothing left to describe; {self.already_done:,} images and boxes are done."
        if counts := dict(sorted((self.left_out | self.missing).items())):
            yield from count_lines(counts)
            yield f"Each is listed in {self.report}"
        if self.failed:
            yield f"The same command asks again for the {self.failed:,} that failed."
        if self.caption_set:
            yield from self.caption_set.lines()

    def check(self) -> None:
        super().check()
        if self.missing and not (self.caption_set and self.caption_set.captions):
            raise MircapsError(f"{self.model} wrote nothing usable. Read its answers in {self.report}")


@with_keywords
def caption(
    *,
    level: Literal["image", "region"] | None = None,
    recipe: File | None = None,
    set_name: str | None = None,
    use: CaptionUse | None = None,
    root: Root = None,
    **keywords: Unpack[RunKeywords],
) -> CaptionSummary:
    """Write a checked caption for each aspect of the chosen images and boxes, into a named set. A rerun resumes.

    Args:
        level: Only whole images, or only boxes. By default both.
        recipe: A TOML file of prompts, in place of the default.
        set_name: The set to write. By default one named after the model, so that equal commands share a set.
        use: What the set does in these sources (see `sets`). With `fill`, only what has no caption is described.
            By default everything is described, and the set shows wherever there is no other caption.
    """
    check_choice("--level", level, LEVELS)
    check_use(use)
    prompts, options = None if recipe is None else load_recipe(recipe), ModelOptions.among(keywords)

    def plan(folder: Folder, scope: Scope, executor: Executor) -> Captioning:
        models = Models(options.named(executor))
        name, own = set_for(folder, chosen_settings(models.identity), prompts, set_name)
        plans = [SourcePlan(folder, source, scope, own, [level] if level else LEVELS) for source in scope.sources]
        return Captioning(folder, plans, own, models, name, use, scope.limit, default_recipe=prompts is None)

    return run_stage(plan, root, keywords).summary


class Captioning(Stage[Subject, Result]):
    doing = "captioning"
    summary: CaptionSummary

    def __init__(
        self,
        folder: Folder,
        plans: list[SourcePlan],
        recipe: Recipe,
        models: Models,
        name: str,
        use: CaptionUse | None,
        limit: int | None,
        *,
        default_recipe: bool,
    ) -> None:
        self.folder, self._plans, self._recipe, self._options, self._use = folder, plans, recipe, models.options, use
        self._name, self._identity, self._default_recipe = name, chosen_settings(models.identity), default_recipe
        self.command = f"caption --set {name}"
        self._plan(limit)
        if default_recipe and not recipe.asks_as(load_recipe()):
            self.summary.notes.append(
                f"The set {name} keeps the default recipe that it began with. For today's, begin another with --set."
            )

    @property
    def _set(self) -> CaptionSet | None:
        return self.folder.manifest.caption_sets.get(self._name)

    def _plan(self, limit: int | None) -> None:
        plans, restricted = self._plans, withheld_hashes(self.folder, self._options)
        for plan in plans:
            if (self._use or (self._set and self._set.use.get(plan.source))) == "fill":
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
        for reason, subjects in chain.from_iterable(map(_left_out, plans)):
            counts[reason] += len(subjects)
        most = (images + boxes) * len(self._recipe.aspects)
        self.summary = CaptionSummary(self._name, self._identity["model"], images, boxes, most, done, +counts)
        self.summary.notes += [HOW_TO_SEND] * withheld

    def rounds(self) -> Iterator[Round[Subject]]:
        if count := self.summary.images + self.summary.boxes:
            yield Round(chain.from_iterable(plan.pending_subjects() for plan in self._plans), count, cost=count)

    def step(self, announce: Announce) -> tuple[CaptionStep, Needs]:
        summary, options, settings = self.summary, self._options, self._set.settings if self._set else {}
        images = f"{summary.images:,} image" + "s" * (summary.images != 1)
        boxes = f"{summary.boxes:,} box" + "es" * (summary.boxes != 1)
        announce(f"Model: {summary.model}. To describe: {images}, {boxes}.")
        # A set stays with the weights that it began with, wherever the Hub's branch has moved since.
        revisions = [settings.get(role, {}).get("revision") for role in ("writer", "verifier")]
        paths = shared_paths(self.folder, (plan.source for plan in self._plans), *options.loaded)
        needs = Needs(items=summary.images + summary.boxes, gpu=options.runs_here, paths=paths, batch=options.batch)
        return CaptionStep(options, self._recipe, revisions), needs

    def register(self, models: tuple[EngineInfo, EngineInfo]) -> None:
        writer, verifier = models
        settings = {
            "identity": self._identity,
            "recipe": self._recipe.digest,
            "recipe_content": self._recipe.written,
            "default_recipe": self._default_recipe,
            "writer": asdict(writer),
            "verifier": asdict(verifier) if self._options.verify else {},
        }
        stored = self.folder.manifest.caption_sets.setdefault(self._name, CaptionSet(origin_of(writer), settings))
        for role, info in (("writer", writer), ("verifier", verifier)):
            if (revision := stored.settings.get(role, {}).get("revision")) and info.revision not in (None, revision):
                raise MircapsError(
                    f"A worker loaded {info.model} at commit {info.revision}, but the set began with {revision}. "
                    "Run the command again, and every worker will ask for that one."
                )

    def rows(self, result: Result) -> Iterator[tuple[str, Sequence[Mapping[str, Any]]]]:
        summary = self.summary
        summary.rejected.update({reason.text: count for reason, count in result.rejected.items()})
        for row in result.rows:
            summary.new_captions += row["text"] is not None
            if row["reason"] == Reason.ERROR:
                summary.last_error = row["detail"]
        yield self._name, result.rows

    def stores(self) -> dict[str, Generated]:
        return {self._name: caption_results(self.folder, self._name)} if self._set else {}

    def conclude(self) -> None:
        """Put the set to the use that is asked for, or else show it wherever there is no other caption."""
        folder = self.folder
        if caption_set := self._set:
            # A set that has written nothing for a source must not take the place of the next one.
            described = summarise_sets(folder, [self._name])[0].sources
            for source in (plan.source for plan in self._plans):
                if self._use or (source not in caption_set.use and source in described):
                    choose_use(folder, self._name, source, self._use or "default")

    def report(self) -> None:
        if self._set:
            (self.summary.caption_set,) = summarise_sets(self.folder, [self._name])
        self.summary.report = self.folder.root / "reports" / "captions" / f"{self._name}.csv"
        replace_file(self.summary.report, csv_parts(self._uncaptioned()))

    def _uncaptioned(self) -> Iterator[pa.Table]:
        """List what the command covers that has no caption, earlier runs included, and count it."""
        yield REPORT_COLUMNS.empty_table()
        for plan in self._plans:
            for reason, subjects in _left_out(plan):
                for start in range(0, len(subjects), _ROWS_AT_A_TIME):
                    items = plan.item_ids(subjects[start : start + _ROWS_AT_A_TIME])
                    yield table_of(REPORT_COLUMNS, reason=reason, item=items, detail="")
            for rows, at in _without_caption(self.folder, self._name, plan):
                codes = rows["reason"].combine_chunks().dictionary_encode()
                reasons = texts([f"caption {explained(code)}" for code in codes.dictionary.to_pylist()]).take(
                    codes.indices
                )
                details = rows["detail"].fill_null("")
                self.summary.missing.update(reasons.to_pylist())
                self.summary.failed += int(np.count_nonzero(~numbers(rows["settled"])))
                yield table_of(
                    REPORT_COLUMNS, reason=reasons, item=plan.item_ids(at), detail=joined(rows["aspect"], ": ", details)
                )


def _left_out(plan: SourcePlan) -> Iterator[tuple[str, np.ndarray]]:
    """Each reason for not showing subjects to the model, with those that it holds for."""
    yield "box skipped: too small to describe", np.flatnonzero(plan.wanted & plan.too_small)
    yield f"image skipped: {WITHHELD}", np.flatnonzero(plan.withheld & ~plan.of_box)
    yield f"box skipped: {WITHHELD}", np.flatnonzero(plan.withheld & plan.of_box & ~plan.too_small)


def _without_caption(folder: Folder, name: str, plan: SourcePlan) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """The rows that are the last word on an aspect and hold no caption, with their subjects."""
    askable, seen = np.append(plan.askable, False), np.zeros(len(plan.wanted), np.uint32)
    columns = ["subject", "aspect", "rank", "reason", "detail", "settled"]
    parts = folder.manifest.caption_sets[name].parts if name in folder.manifest.caption_sets else []
    for rows in (folder.read(part, columns) for part in reversed(parts)):
        at = plan.subjects.find(rows["subject"])
        rows, at = rows.filter(askable[at]), at[askable[at]]
        bits = np.uint32(1) << numbers(rows["rank"]).astype(np.uint32)
        listed = ((seen[at] & bits) == 0) & numbers(rows["reason"].is_valid())
        np.bitwise_or.at(seen, at, bits)
        if listed.any():
            yield rows.filter(listed), at[listed]
