"""The command's side of several workers: items go out in shards, and each shard's results are taken once."""

import logging
import os
import pickle
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice
from queue import Empty, SimpleQueue
from typing import Generic, Self, TypeVar

from mircaps_build.engines.interface import TOKENS_USED
from mircaps_build.executors.interface import Announce, Item, Needs, Opened, Result, Step
from mircaps_build.executors.worker import Assignment, Message, code_digest

# A shard is held until its slowest item is done, so a worker needs several batches' worth to keep one batch full.
_SHARDS_A_WORKER = 32
_SHARDS_A_BATCH = 12
_SECONDS_BETWEEN_ROUNDS = 1.0
_SECONDS_FOR_STRAGGLERS = 60

_log = logging.getLogger(__name__)


class WorkerHandle(ABC):
    """The command's end of one worker. `shards` are the numbers of those that it has yet to finish."""

    def __init__(self, name: str, inbox: SimpleQueue[Message]) -> None:
        self.name, self._inbox = name, inbox
        self.ready = False
        self.shards: set[int] = set()

    def deliver(self, message: Message) -> None:
        self._inbox.put(message._replace(worker=self.name))

    @abstractmethod
    def send(self, payload: bytes) -> None: ...

    @abstractmethod
    def stop(self) -> None:
        """Whatever it is doing."""


Handle = TypeVar("Handle", bound=WorkerHandle)


class Pool(ABC, Generic[Item, Result, Handle]):
    """A subclass starts the workers, and decides whether the work can go on when one has failed."""

    def __init__(
        self, step: Step[Item, Result], needs: Needs, announce: Announce, opened: Opened, *, threads: int, on_gpus: bool
    ) -> None:
        paths = [str(path) for path in needs.paths]
        self._assignment = Assignment(code_digest(), pickle.dumps(step), paths, os.getcwd(), threads)
        self._weigh, self._shard_weight = needs.weigh, max(1, needs.batch[on_gpus] // _SHARDS_A_BATCH)
        self._announce, self._opened = announce, opened
        self._workers: dict[str, Handle] = {}
        self._inbox: SimpleQueue[Message] = SimpleQueue()
        self._said: set[str] = set()
        self._numbers = count()
        self._unfinished: dict[int, list[Item]] = {}
        self._undealt: deque[int] = deque()
        self._failures_since_a_result = 0
        self._next_round = 0.0

    @property
    def count(self) -> int:
        """The workers that there are, or that there is room for."""
        return len(self._workers)

    @property
    def _expected(self) -> int:
        """The workers that are worth waiting for at the start."""
        return self.count

    @property
    def _ready(self) -> list[Handle]:
        return [worker for worker in self._workers.values() if worker.ready]

    @abstractmethod
    def _launch(self) -> None: ...

    @abstractmethod
    def _failed(self, worker: Handle, error: Exception) -> None:
        """Raise, or go on without this worker, which has been stopped."""

    def _look_after(self) -> None:
        """Called about once a second."""

    def __enter__(self) -> Self:
        """Waits for the models to load, so that the first shards are dealt evenly and a trial times only the work."""
        try:
            self._launch()
            while not self._ready:
                self._receive()
            deadline = time.monotonic() + _SECONDS_FOR_STRAGGLERS
            while len(self._ready) < self._expected and time.monotonic() < deadline:
                self._receive()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers.values():
            worker.stop()

    def run(
        self, items: Iterable[Item], keep: Callable[[Item, Result], None], finished: Callable[[Item], None]
    ) -> None:
        shards = self._shards(iter(items))
        while True:
            while len(self._unfinished) < self.count * _SHARDS_A_WORKER and (shard := next(shards, None)):
                self._unfinished[number := next(self._numbers)] = shard
                self._undealt.append(number)
                self._deal()
            if not self._unfinished:
                return
            self._deal()
            if (message := self._receive()) and message.shard in self._unfinished:
                for item, results in zip(self._unfinished.pop(message.shard), message.results, strict=True):
                    for result in results:
                        keep(item, result)
                    finished(item)

    def _deal(self) -> None:
        """Shards that no worker has room for wait here, where one that joins finds them."""
        while self._undealt and (idle := [each for each in self._ready if len(each.shards) < _SHARDS_A_WORKER]):
            worker, number = min(idle, key=lambda each: len(each.shards)), self._undealt.popleft()
            worker.shards.add(number)
            worker.send(pickle.dumps((number, self._unfinished[number])))

    def _shards(self, items: Iterator[Item]) -> Iterator[list[Item]]:
        """Smaller than usual where there are too few items to give every worker several."""
        if len(head := list(islice(items, self.count + 1))) <= self.count:
            # Whatever they weigh: a trial warms every worker up with these, and `ground` loads its chat model then.
            yield from ([item] for item in head)
            return
        fewest, items = self.count * _SHARDS_A_BATCH, chain(head, items)
        first = self._take(items, fewest * self._shard_weight)
        weight, items = max(1, sum(map(self._weigh, first)) // fewest), chain(first, items)
        while shard := self._take(items, min(weight, self._shard_weight)):
            yield shard

    def _take(self, items: Iterator[Item], weight: int) -> list[Item]:
        taken = []
        for item in items:
            taken.append(item)
            if (weight := weight - self._weigh(item)) <= 0:
                break
        return taken

    def _receive(self) -> Message | None:
        """The next message of work done, if one comes soon."""
        if time.monotonic() > self._next_round:
            self._look_after()
            self._next_round = time.monotonic() + _SECONDS_BETWEEN_ROUNDS
        try:
            message = self._inbox.get(timeout=_SECONDS_BETWEEN_ROUNDS)
        except Empty:
            return None
        TOKENS_USED.add(message.tokens)
        # What a lost worker still says is ignored, so a shard that was dealt again comes back only once.
        if (worker := self._workers.get(message.worker)) is None:
            return None
        if message.error:
            self._workers.pop(worker.name).stop()
            self._undealt.extendleft(sorted(worker.shards, reverse=True))
            self._failures_since_a_result += 1
            self._failed(worker, message.error)
            return None
        for say, lines in ((self._announce, message.notes), (_log.warning, message.warnings)):
            for line in lines:
                if line not in self._said:
                    self._said.add(line)
                    say(line)
        if not worker.ready:
            worker.ready = True
            self._opened(message.opened)
        if message.shard is not None:
            worker.shards.remove(message.shard)
            self._failures_since_a_result = 0
        return message
