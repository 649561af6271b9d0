"""`mircaps caption`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_build import perception
from mircaps_build.captioning.answers import Reason, explained
from mircaps_build.captioning.detecting import DEFAULT_DETECTOR, Detecting
from mircaps_build.captioning.plan import SourcePlan, leave_out_copies, share_limit
from mircaps_build.captioning.recipe import LEVELS, Recipe, load_recipe
from mircaps_build.captioning.sets import SetSummary, check_use, set_for, summarise_sets
from mircaps_build.captioning.step import CaptionStep, NewMask, Result, Subject
from mircaps_build.engines import EngineInfo
from mircaps_build.executors import Announce, Executor, Needs
from mircaps_build.runs.models import ModelOptions, Models, chosen_settings, origin_of
from mircaps_build.runs.restricted import ALL_WITHHELD, HOW_TO_SEND, WITHHELD, withheld_hashes
from mircaps_build.runs.runner import (
    Round,
    RunKeywords,
    RunSummary,
    Scope,
    Stage,
    format_duration,
    grounding_run,
    run_stage,
)
from mircaps_build.runs.storage import shared_paths
from mircaps_core.arguments import File, with_keywords
from mircaps_core.columns import joined, numbers, table_of, texts
from mircaps_core.errors import MircapsError, check_choice
from mircaps_core.folder.files import replace_file
from mircaps_core.folder.generated import Generated, caption_results, grounding_results
from mircaps_core.folder.in_use import choose_use
from mircaps_core.folder.manifest import CaptionSet, CaptionUse
from mircaps_core.folder.store import Folder, Root
from mircaps_core.printable import count_lines, counted
from mircaps_core.report import REPORT_COLUMNS
from mircaps_core.spreadsheet import csv_parts

_ROWS_AT_A_TIME = 65_536
_MOST_NAMES_GUESSED = 100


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
            f"Would write up to {counted(self.most_captions, 'caption')} to the set {self.set_name}; "
            f"images and boxes done already: {self.already_done:,}."
        )
        yield from count_lines(self.left_out)

    def done_lines(self) -> Iterator[str]:
        if self.images or self.boxes:
            yield (
                f"Wrote {counted(self.new_captions, 'caption')} in {format_duration(self.seconds)}, "
                f"and turned down {counted(self.rejected.total(), 'answer')} on the way."
            )
        else:
            yield f"There is nothing left to describe. Images and boxes done: {self.already_done:,}."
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
    discover: bool | None = None,
    detector: str | None = None,
    boxes_only: bool = False,
    segmenter: str | None = None,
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
        discover: Give images without labels a detector's boxes first. By default unless the model is on a server.
        detector: The model for that: DETR-like, OWLv2 or Grounding DINO. By default `facebook/detr-resnet-50`.
        boxes_only: Make no masks for crowded boxes. Those that exist are still used.
        segmenter: The SAM model that makes them. By default that of `ground`, and none if the model is on a server.
    """
    check_choice("--level", level, LEVELS)
    check_use(use)
    if detector and discover is False:
        raise MircapsError("--no-discover finds no boxes, so it needs no --detector. Leave out one of them.")
    if segmenter and boxes_only:
        raise MircapsError("--boxes-only makes no masks, so it needs no --segmenter. Leave out one of them.")
    prompts, options = None if recipe is None else load_recipe(recipe), ModelOptions.among(keywords)
    # A server's client may have no GPU, or no torch, and would keep the server waiting.
    is_local = options.endpoint is None

    chosen: list[Choices] = []

    def choose(folder: Folder, executor: Executor) -> Choices:
        models = Models(options.named(executor))
        name, own = set_for(folder, chosen_settings(models.identity), prompts, set_name)
        begun = folder.manifest.caption_sets.get(name)
        usual = begun.settings.get("detector") if begun else DEFAULT_DETECTOR if is_local else None
        finder = None if discover is False else detector or usual or (DEFAULT_DETECTOR if discover else None)
        masker = segmenter
        if is_local and not (segmenter or boxes_only or level == "image"):
            masker = executor.ask(partial(perception.default_segmenter, options.device), gpu=True)
        return Choices(models, name, own, prompts is None, finder, masker)

    def detect(folder: Folder, scope: Scope, executor: Executor) -> Detecting | None:
        chosen.append(choices := choose(folder, executor))
        unlabelled = (pc.all(folder.table(each, "images", ["labelled"])[0]).as_py() is False for each in scope.sources)
        if not (choices.detector and any(unlabelled)):
            return None
        plans = [SourcePlan(folder, source, scope, choices.recipe, ["image"]) for source in scope.sources]
        for each in plans:
            each.withhold(withheld_hashes(folder, options))
        if scope.limit is not None:
            share_limit(plans, scope.limit)
        return stage if (stage := Detecting(folder, plans, choices.detector, options)).has_work else None

    def plan(folder: Folder, scope: Scope, executor: Executor) -> Captioning:
        (choices,), levels = chosen, [level] if level else LEVELS
        plans = [SourcePlan(folder, source, scope, choices.recipe, levels) for source in scope.sources]
        stage = Captioning(folder, plans, choices, use, scope.limit)
        if discover is None and not choices.detector and any(len(each.without_boxes()) for each in plans):
            stage.summary.notes.append("Images without labels have no regions. To detect some first, add --discover.")
        return stage

    return run_stage(plan, root, keywords, before=detect).summary


class Choices(NamedTuple):
    """What the options come to, in this folder and on these workers."""

    models: Models
    set_name: str
    recipe: Recipe
    default_recipe: bool
    detector: str | None
    segmenter: str | None


class Captioning(Stage[Subject, Result | NewMask]):
    doing = "captioning"
    summary: CaptionSummary

    def __init__(
        self, folder: Folder, plans: list[SourcePlan], choices: Choices, use: CaptionUse | None, limit: int | None
    ) -> None:
        models, name, recipe, default_recipe, self._detector, segmenter = choices
        self.folder, self._plans, self._recipe, self._options, self._use = folder, plans, recipe, models.options, use
        self._name, self._identity, self._default_recipe = name, chosen_settings(models.identity), default_recipe
        self.command = f"caption --set {name}"
        self._plan(limit)
        self._segmenter = segmenter if segmenter and any(plan.lacks_masks() for plan in plans) else None
        self._masks_identity = {"masks": {"segmenter": self._segmenter}}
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
            raise MircapsError(ALL_WITHHELD)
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
        images, boxes = counted(summary.images, "image"), counted(summary.boxes, "box")
        announce(f"Model: {summary.model}. To describe: {images}, {boxes}.")
        # A set stays with the weights that it began with, wherever the Hub's branch has moved since.
        revisions = [settings.get(role, {}).get("revision") for role in ("writer", "verifier")]
        paths = shared_paths(self.folder, (plan.source for plan in self._plans), self._segmenter, *options.loaded)
        runs_a_model = options.runs_here or self._segmenter is not None
        needs = Needs(items=summary.images + summary.boxes, gpu=runs_a_model, paths=paths, batch=options.batch)
        names = sum((plan.pending_names() for plan in self._plans), Counter[str]()).most_common(_MOST_NAMES_GUESSED)
        return CaptionStep(options, self._recipe, revisions, self._segmenter, [name for name, _ in names]), needs

    def register(self, models: tuple[EngineInfo, EngineInfo]) -> None:
        writer, verifier = models
        settings = {
            "identity": self._identity,
            "recipe": self._recipe.digest,
            "recipe_content": self._recipe.written,
            "default_recipe": self._default_recipe,
            "writer": asdict(writer),
            "verifier": asdict(verifier) if self._options.verify else {},
            "detector": self._detector,
        }
        if self._segmenter:
            grounding_run(self.folder, self._masks_identity, enter=True)
        stored = self.folder.manifest.caption_sets.setdefault(self._name, CaptionSet(origin_of(writer), settings))
        for role, info in (("writer", writer), ("verifier", verifier)):
            if (revision := stored.settings.get(role, {}).get("revision")) and info.revision not in (None, revision):
                raise MircapsError(
                    f"A worker loaded {info.model} at commit {info.revision}, but the set began with {revision}. "
                    "Run the command again, and every worker will ask for that one."
                )

    def rows(self, result: Result | NewMask) -> Iterator[tuple[str, Sequence[Mapping[str, Any]]]]:
        if isinstance(result, NewMask):
            yield "masks", [result.row | {"run": grounding_run(self.folder, self._masks_identity)}]
            return
        summary = self.summary
        summary.rejected.update({reason.text: count for reason, count in result.rejected.items()})
        for row in result.rows:
            summary.new_captions += row["text"] is not None
            if row["reason"] == Reason.ERROR:
                summary.last_error = row["detail"]
        yield "captions", result.rows

    def stores(self) -> dict[str, Generated]:
        stores = {"captions": caption_results(self.folder, self._name)} if self._set else {}
        return stores | ({"masks": grounding_results(self.folder, "masks")} if self._segmenter else {})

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
