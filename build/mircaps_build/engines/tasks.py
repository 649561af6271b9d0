"""Work that needs several views of an image, one after another, on an engine whose jobs have one view each."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeAlias, TypeVar

from mircaps_build.engines import Dialogue, Engine, Job
from mircaps_build.engines.job_queue import advance

T = TypeVar("T")

# Yields jobs or other tasks, which run side by side, and is sent their results in the same order.
Task: TypeAlias = Generator[Sequence["Job[Any] | Task[Any]"], list[Any], T]
_Delivery: TypeAlias = Callable[[], None]


def run_tasks(engine: Callable[[], Engine], tasks: Iterable[Task[T]], finished: Callable[[T], None]) -> None:
    """Call `finished` with each task's result. `engine` is not called unless there is a job for it.

    A new task begins only when no job is waiting, so just enough images are open to keep the engine full.
    """
    waiting: deque[Job[_Delivery]] = deque()
    new = iter(tasks)

    def jobs() -> Iterator[Job[_Delivery]]:
        while True:
            if waiting:
                yield waiting.popleft()
            elif (task := next(new, None)) is not None:
                _advance(task, None, finished, waiting)
            else:
                return

    # An engine stops reading once it has seen the last job, and what it then finishes may bring more.
    while first := next(feed := jobs(), None):
        for deliver in engine().run(chain([first], feed)):
            deliver()


def _advance(
    task: Task[T], results: list[Any] | None, finished: Callable[[T], None], waiting: deque[Job[_Delivery]]
) -> None:
    steps = advance(task, results, finished)
    gathered: dict[int, Any] = {}

    def gather(place: int, result: Any) -> None:
        gathered[place] = result
        if len(gathered) == len(steps):
            _advance(task, [gathered[at] for at in range(len(steps))], finished, waiting)

    # To the front, so that what was begun is finished, and stored, first.
    for place, step in reversed(list(enumerate(steps))):
        if isinstance(step, Job):
            waiting.appendleft(Job(step.load, _delivering(step.dialogue, partial(gather, place))))
        else:
            _advance(step, None, partial(gather, place), waiting)


def _delivering(dialogue: Dialogue[T], deliver: Callable[[T], None]) -> Dialogue[_Delivery]:
    return partial(deliver, (yield from dialogue))
