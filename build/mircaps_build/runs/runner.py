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
from typing import Any, Generic, TypeVar

from mircaps_build.executors import Announce, Executor, Needs, Step, Workers, open_executor
from mircaps_core.arguments import one_or_many
from mircaps_core.errors import MircapsError
from mircaps_core.folder.changes import Changes
from mircaps_core.folder.clean import superseded_bytes_worth_cleaning
from mircaps_core.folder.commit import commit, writing
from mircaps_core.folder.generated import Generated
from mircaps_core.folder.store import Folder, Root, read_folder
from mircaps_core.progress import format_bytes, progress

Item = TypeVar("Item")
Result = TypeVar("Result")

LONG_RUN_SECONDS = 3600

_SECONDS_OF_A_FAIR_BATCH = 5


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """What every stage's command takes. See `caption`."""

    root: Root = None
    ray: str | None = None
    device: str | None = None
    dry_run: bool = False
    yes: bool = False
    confirm: Callable[[str], bool] | None = None
    announce: Announce = lambda _: None


@dataclass(kw_only=True)
class RunSummary:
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


def run_stage(plan: Callable[[Folder, Executor], AnyStage], options: RunOptions) -> AnyStage:
    """Run the stage that `plan` makes. Results are logged the moment they exist, so a second call resumes."""
    with (
        open_executor(options.ray, options.device) as executor,
        nullcontext(read_folder(options.root)) if options.dry_run else writing(options.root) as folder,
    ):
        if not folder.manifest.sources:
            raise MircapsError(f"{folder.root} has no images. Add some with `mircaps add PATH --name NAME`.")
        stage = plan(folder, executor)
        if first := next(rounds := stage.rounds(), None):
            _work(stage, chain([first], rounds), executor, options)
        if not options.dry_run:
            stage.compact()
            stage.conclude()
            stage.summary.changes = commit(folder, stage.command)
            stage.report()
            if size := superseded_bytes_worth_cleaning(folder):
                stage.summary.notes.append(f"`mircaps clean` would free {format_bytes(size)}, once no job reads it.")
        return stage


def _work(stage: Stage[Item, Result], rounds: Iterable[Round[Item]], executor: Executor, options: RunOptions) -> None:
    def opened(models: Any) -> None:
        if not options.dry_run:
            stage.register(models)
            stage.folder.save_manifest()

    with executor.start(*stage.step(options.announce), options.announce, opened) as workers:
        start = time.monotonic()
        for number, current in enumerate(rounds):
            _work_round(stage, current, workers, options, trial=not number and (options.dry_run or not options.yes))
            if options.dry_run:
                return
            stage.compact()
        stage.summary.seconds = time.monotonic() - start


def _work_round(
    stage: Stage[Item, Result], left: Round[Item], workers: Workers[Item, Result], options: RunOptions, *, trial: bool
) -> None:
    with ExitStack() as stack:
        log_in = cache(lambda name: stack.enter_context(stage.stores()[name].log()))

        def keep(_: Item, result: Result) -> None:
            for name, rows in stage.rows(result):
                if not options.dry_run:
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
            if options.dry_run:
                return
            _confirm_long_run(seconds, options.confirm)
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


def chosen_sources(folder: Folder, sources: Iterable[str] | str) -> list[str]:
    """These sources, or all. Raises MircapsError for one that the folder lacks."""
    names = sorted(set(one_or_many(sources)) or folder.manifest.sources)
    for name in names:
        folder.source(name)
    return names
