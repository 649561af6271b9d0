"""What a step is, and what every executor does with one."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Value = TypeVar("Value")
_Result_co = TypeVar("_Result_co", covariant=True)

Announce: TypeAlias = Callable[[str], None]
Opened: TypeAlias = Callable[[Any], None]


class Step(Protocol[Item, _Result_co]):
    """Work on items that do not depend on each other. It is pickled before it is opened, as are items and results."""

    def open(self, announce: Announce) -> Any:
        """Load the models, and return what the command should know of them."""

    def run(
        self, items: Iterable[Item], keep: Callable[[Item, _Result_co], None], finished: Callable[[Item], None]
    ) -> None:
        """Give `keep` each result of an item, and then `finished` the item. May be called again with more."""


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a step asks of the place where it runs.

    Attributes:
        items: How many there are. No more workers are started.
        gpu: Whether it runs a model of its own, and so has use for a GPU.
        paths: What a worker must be able to see.
        batch: The weight of the items that it works on at once, on a CPU and on a GPU.
        weigh: An item's share of that.
        processes: How many are worth starting on this machine, for a step without a model.
    """

    items: int
    gpu: bool
    paths: Sequence[Path]
    batch: tuple[int, int]
    weigh: Callable[[Any], int] = lambda _: 1
    processes: int = 1


class Workers(Protocol[Item, _Result_co]):
    """One or more copies of an open step."""

    @property
    def count(self) -> int: ...

    def run(
        self, items: Iterable[Item], keep: Callable[[Item, _Result_co], None], finished: Callable[[Item], None]
    ) -> None:
        """As `Step.run`, with the calls made on this thread. Each item finishes once, whatever befalls a worker."""


class Executor(Protocol):
    def ask(self, question: Callable[[], Value], *, gpu: bool) -> Value:
        """What the function returns where workers will run, as when a default depends on their GPU."""

    def start(
        self,
        step: Step[Item, Result],
        needs: Needs,
        announce: Announce = ...,
        opened: Opened = ...,
    ) -> AbstractContextManager[Workers[Item, Result]]:
        """`opened` is given what each copy's `open` returned, before any result of that copy."""


def ignore(_: object) -> None:
    pass
