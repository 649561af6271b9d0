"""The one way in which a model runs over the dataset: plan, try, confirm, work, store and commit.

A stage says what is left to do, which step does it, and what its results mean. Only the runner opens the folder,
starts workers and writes results.
"""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from mircaps_build.executors import Announce, Executor, Needs, Step, Workers, open_executor
from mircaps_build.executors.interface import ignore
from mircaps_core.arguments import FilterKeywords, Names, StageKeywords, among, one_or_many
from mircaps_core.boxes import region_ids
from mircaps_core.chosen import Filters
from mircaps_core.columns import Mask, is_in
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.folder.changes import Changes
from mircaps_core.folder.clean import superseded_bytes_worth_cleaning
from mircaps_core.folder.commit import commit, writing
from mircaps_core.folder.generated import Generated
from mircaps_core.folder.store import Folder, Root, read_folder
from mircaps_core.printable import Printable
from mircaps_core.progress import format_bytes, progress

Item = TypeVar("Item")
Result = TypeVar("Result")

LONG_RUN_SECONDS = 3600

_SECONDS_OF_A_FAIR_BATCH = 5


class RunKeywords(StageKeywords, total=False):
    """
    limit: Only this many images, the first of each source in turn, with their boxes.
    ray: The address of a Ray cluster to run on: `auto`, or `HOST:PORT`.
    dry_run: Count the work and time a trial of it, and store nothing.
    yes: Go ahead with a run of over an hour.
    confirm: Asked about such a run otherwise. Without it, the run is refused.
    announce: Told the work and the models, before they start.
    """

    limit: int | None
    ray: str | None
    dry_run: Annotated[bool, False]
    yes: Annotated[bool, False]
    confirm: Callable[[str], bool] | None
    announce: Callable[[str], None] | None


class Scope:
    """The images and boxes that a command's filters choose. It is fixed before the run changes any caption."""

    def __init__(self, folder: Folder, filters: Filters, limit: int | None) -> None:
        self.limit = limit
        self.filters = {name: value for name, value in filters.keywords.items() if name != "sources"}
        self.sources = chosen_sources(folder, filters.sources or ())
        self._ids: dict[str, tuple[pa.Array, pa.Array]] = {}
        if self.filters:
            chosen = filters.open_tables(folder)
            self._ids = {source: chosen.ids_in(source) for source in sorted(chosen.source_names)}
            self.sources = list(self._ids)

    def images(self, source: str, images: pa.Table) -> Mask:
        return is_in(images["image_id"], self._ids[source][0]) if self.filters else np.ones(len(images), bool)

    def boxes(self, source: str, boxes: pa.Table) -> Mask:
        return is_in(region_ids(boxes), self._ids[source][1]) if self.filters else np.ones(len(boxes), bool)


@dataclass(kw_only=True)
class RunSummary(Printable):
    dry_run: bool = False
    estimated_seconds: float | None = None
    seconds: float = 0.0
    # This run's answers that were turned down or repaired, by reason. Most are replaced by a later try.
    rejected: Counter[str] = field(default_factory=Counter)
    # What the command covers that has no result now, by reason, and how much of that the next run asks for again.
    missing: Counter[str] = field(default_factory=Counter)
    failed: int = 0
    last_error: str | None = None
    report: Path | None = None
    changes: Changes = field(default_factory=Changes)
    notes: list[str] = field(default_factory=list)

    def planned_lines(self) -> Iterable[str]:
        raise NotImplementedError

    def done_lines(self) -> Iterable[str]:
        raise NotImplementedError

    def lines(self) -> Iterator[str]:
        yield from self.planned_lines() if self.dry_run else self.done_lines()
        if self.dry_run and self.estimated_seconds is not None:
            yield f"That would take about {format_duration(self.estimated_seconds)}, judging by a short trial."
        yield from self.notes
        if not self.dry_run:
            yield str(self.changes)

    def check(self) -> None:
        """Raise MircapsError if something went wrong that the user must put right."""
        if self.last_error:
            raise MircapsError(
                f"Some requests got no answer; the last because {self.last_error}\n"
                "Put that right and run the command again. It asks only for what is missing."
            )


@dataclass
class Round(Generic[Item]):
    """Items that do not depend on each other. A trial on a few is scaled to the rest by their costs."""

    items: Iterator[Item]
    count: int
    cost: float
    cost_of: Callable[[Item], float] = lambda _: 1


class Stage(ABC, Generic[Item, Result]):
    """One run of a command, planned from the folder as it stands. The methods are called in this order."""

    # For the progress bar, and for the log.
    doing: str
    command: str
    folder: Folder
    summary: RunSummary

    @abstractmethod
    def rounds(self) -> Iterator[Round[Item]]:
        """What is left to do. A round's results are stored before the next is asked for."""

    @abstractmethod
    def step(self, announce: Announce) -> tuple[Step[Item, Result], Needs]:
        """Asked for only if there is a round."""

    @abstractmethod
    def register(self, models: Any) -> None:
        """Enter the run in the manifest, before any result is stored. Gets what each worker's `Step.open` returned."""

    @abstractmethod
    def stores(self) -> Mapping[str, Generated]:
        """Where the results go, by any name."""

    @abstractmethod
    def rows(self, result: Result) -> Iterable[tuple[str, Sequence[Mapping[str, Any]]]]:
        """Count a result, and give its rows with the name of their store."""

    def compact(self) -> None:
        for store in self.stores().values():
            store.compact()

    @abstractmethod
    def conclude(self) -> None:
        """Make the run's last changes to the manifest."""

    @abstractmethod
    def report(self) -> None:
        """Count what there is after the commit, and list what is missing."""


AnyStage = TypeVar("AnyStage", bound=Stage[Any, Any])


def run_stage(
    plan: Callable[[Folder, Scope, Executor], AnyStage],
    root: Root,
    options: RunKeywords,
    before: Callable[[Folder, Scope, Executor], Stage[Any, Any] | None] = lambda *_: None,
) -> AnyStage:
    """Run the stage that `plan` makes. Results are logged the moment they exist, so a second call resumes.

    A stage that `before` makes runs first, in a commit of its own, and hands on its notes.
    """
    check_number("--limit", options.get("limit"), least=1)
    filters = Filters(root, **among(options, FilterKeywords))
    with (
        open_executor(options.get("ray"), options.get("device")) as executor,
        nullcontext(read_folder(root)) if options.get("dry_run") else writing(root) as folder,
    ):
        if not folder.manifest.sources:
            raise MircapsError(f"{folder.root} has no images. Add some with `mircaps add PATH --name NAME`.")
        scope = Scope(folder, filters, options.get("limit"))
        if first := before(folder, scope, executor):
            _run(first, executor, options)
            scope = Scope(folder, filters, options.get("limit"))
        stage = plan(folder, scope, executor)
        stage.summary.notes += first.summary.notes if first else []
        _run(stage, executor, options)
        if not stage.summary.dry_run and (size := superseded_bytes_worth_cleaning(folder)):
            stage.summary.notes.append(f"`mircaps clean` would free {format_bytes(size)}, once no job reads it.")
        return stage


def grounding_run(folder: Folder, identity: dict[str, Any], *, enter: bool = False) -> int:
    """The number under which another command than `ground` stores such results. `enter` it before storing any."""
    runs = folder.manifest.grounding.runs
    if enter and identity not in runs:
        runs.append(identity)
    return runs.index(identity) if identity in runs else len(runs)


def _run(stage: Stage[Item, Result], executor: Executor, options: RunKeywords) -> None:
    stage.summary.dry_run = options.get("dry_run", False)
    if first := next(rounds := stage.rounds(), None):
        _work(stage, chain([first], rounds), executor, options)
    if not stage.summary.dry_run:
        stage.compact()
        stage.conclude()
        stage.summary.changes = commit(stage.folder, stage.command)
        stage.report()


def _work(stage: Stage[Item, Result], rounds: Iterable[Round[Item]], executor: Executor, options: RunKeywords) -> None:
    def opened(models: Any) -> None:
        if not stage.summary.dry_run:
            stage.register(models)
            stage.folder.save_manifest()

    announce = options.get("announce") or ignore
    with executor.start(*stage.step(announce), announce, opened) as workers:
        start = time.monotonic()
        for number, current in enumerate(rounds):
            _work_round(
                stage, current, workers, options, trial=not number and (stage.summary.dry_run or not options.get("yes"))
            )
            if stage.summary.dry_run:
                return
            stage.compact()
        stage.summary.seconds = time.monotonic() - start


def _work_round(
    stage: Stage[Item, Result], left: Round[Item], workers: Workers[Item, Result], options: RunKeywords, *, trial: bool
) -> None:
    with ExitStack() as stack:
        log_in = cache(lambda name: stack.enter_context(stage.stores()[name].log()))

        def keep(_: Item, result: Result) -> None:
            for name, rows in stage.rows(result):
                if not stage.summary.dry_run:
                    log_in(name).append(rows)

        def work(items: Iterable[Item], advance: Callable[[int], None] = lambda _: None) -> None:
            def finished(item: Item) -> None:
                left.count, left.cost = left.count - 1, left.cost - left.cost_of(item)
                advance(1)

            workers.run(items, keep, finished)

        if trial:
            start = time.monotonic()
            seconds = _seconds_left(work, left, workers.count)
            stage.summary.estimated_seconds = seconds + time.monotonic() - start
            if stage.summary.dry_run:
                return
            _confirm_long_run(seconds, options.get("confirm"))
        with progress(stage.doing, left.count) as advance:
            work(left.items, advance)


def _seconds_left(work: Callable[[Iterable[Item]], None], left: Round[Item], workers: int) -> float:
    """Works on the first items in growing batches, until one is long enough to fill the engine.

    The first batch, an item for each worker, pays for warming up and counts only if it is the last.
    """
    size = workers
    while batch := list(islice(left.items, size)):
        start, cost = time.monotonic(), left.cost
        work(batch)
        seconds = time.monotonic() - start
        if size > workers and seconds >= _SECONDS_OF_A_FAIR_BATCH:
            return seconds * left.cost / (cost - left.cost)
        size *= 4
    return 0.0


def _confirm_long_run(seconds: float, confirm: Callable[[str], bool] | None) -> None:
    """Ask before a run of over an hour. With nobody to ask, refuse it."""
    if seconds > LONG_RUN_SECONDS:
        warning = f"This run will take about {format_duration(seconds)}."
        if confirm is None or not confirm(f"{warning} Go on?"):
            raise MircapsError(
                f"{warning} It stopped after a short trial, whose results are kept. To go on, add --yes."
            )


def format_duration(seconds: float) -> str:
    """`5400` gives `1.5 hours`."""
    if seconds < 90:
        return f"{max(2, round(seconds))} seconds"
    if seconds <= LONG_RUN_SECONDS:
        return f"{seconds / 60:.0f} minutes"
    return f"{seconds / 3600:.1f} hours" if seconds < 48 * 3600 else f"{seconds / 86_400:,.1f} days"


def chosen_sources(folder: Folder, sources: Names) -> list[str]:
    """These sources, or all. Raises MircapsError for one that the folder lacks."""
    names = sorted(set(one_or_many(sources)) or folder.manifest.sources)
    for name in names:
        folder.source(name)
    return names
