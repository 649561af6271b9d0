"""A step in a worker process, fed shards of items by any number of threads."""

import logging
import os
import pickle
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from xxhash import xxh3_64

from mircaps_build.engines.interface import TOKENS_USED, Tokens
from mircaps_core.errors import MircapsError, explained
from mircaps_core.parallel import limit_cores

_PACKAGES = ("mircaps_core", "mircaps_build", "mircaps_assess")
# A step that is told that the items have ended empties its batches, so a shard that is on its way is worth a wait.
_SECONDS_TO_LINGER = 0.5


class Assignment(NamedTuple):
    """`step` stays pickled until the worker knows that it has the same `code`."""

    code: str
    step: bytes
    paths: list[str]
    directory: str
    threads: int


class Message(NamedTuple):
    """A worker's word that it is ready, has finished a `shard` with these `results` for each item, or has failed."""

    worker: str = ""
    opened: Any = None
    notes: tuple[str, ...] = ()
    warnings: Sequence[str] = ()
    tokens: Tokens = Tokens()
    shard: int | None = None
    results: Sequence[Sequence[Any]] = ()
    error: Exception | None = None


@dataclass
class _Shard:
    number: int
    items: list[Any]
    results: list[list[Any]]
    unfinished: int
    done: Future[Message] = field(default_factory=Future)


class _Warnings(logging.Handler):
    """Kept for the command, since nobody sees a Ray worker's log."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._lines: SimpleQueue[str] = SimpleQueue()

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.put(record.getMessage())

    def take(self) -> list[str]:
        return [self._lines.get() for _ in range(self._lines.qsize())]


class Worker:
    """The shards that it holds flow through one call of the step, so that its batches stay full across them."""

    def __init__(self, assignment: Assignment) -> None:
        self.ready: Future[Message] = Future()
        self._message = Message()
        self._waiting: SimpleQueue[_Shard] = SimpleQueue()
        self._places: dict[int, tuple[_Shard, int]] = {}
        self._lock = threading.Lock()
        self._promised: set[Future[Message]] = {self.ready}
        self._warnings = _Warnings()
        logging.getLogger("mircaps_build").addHandler(self._warnings)
        threading.Thread(target=self._serve, args=(assignment,), daemon=True).start()

    def submit(self, payload: bytes) -> Future[Message]:
        """`payload` is a shard's number and its items, pickled."""
        with self._lock:
            if self._message.error:
                failed: Future[Message] = Future()
                failed.set_result(self._message)
                return failed
            number, items = pickle.loads(payload)
            shard = _Shard(number, items, [[] for _ in items], len(items))
            self._promised.add(shard.done)
        self._waiting.put(shard)
        return shard.done

    def _serve(self, assignment: Assignment) -> None:
        try:
            _set_up(assignment)
            step = pickle.loads(assignment.step)
            self._amend(opened=step.open(self._note))
            self._answer(self.ready)
            while True:
                step.run(chain.from_iterable(map(self._items_of, self._shards())), self._keep, self._finished)
        except BaseException as error:  # a Rust library's panic is no Exception, and must not leave shards waiting
            self._amend(error=_portable(error))
            for future in list(self._promised):
                future.set_result(self._message)

    def _shards(self) -> Iterator[_Shard]:
        """Ends when none is waiting: the next may be sent only once the step has finished those that it holds."""
        yield self._waiting.get()
        try:
            while True:
                yield self._waiting.get(timeout=_SECONDS_TO_LINGER)
        except Empty:
            return

    def _items_of(self, shard: _Shard) -> list[Any]:
        self._places.update({id(item): (shard, at) for at, item in enumerate(shard.items)})
        return shard.items

    def _keep(self, item: Any, result: Any) -> None:
        shard, at = self._places[id(item)]
        shard.results[at].append(result)

    def _finished(self, item: Any) -> None:
        shard, _ = self._places.pop(id(item))
        shard.unfinished -= 1
        if not shard.unfinished:
            self._answer(shard.done, shard=shard.number, results=shard.results)

    def _note(self, line: str) -> None:
        self._amend(notes=(*self._message.notes, line))

    def _amend(self, **fields: Any) -> None:
        with self._lock:
            self._message = self._message._replace(**fields)

    def _answer(self, future: Future[Message], **fields: Any) -> None:
        with self._lock:
            self._promised.remove(future)
        future.set_result(self._message._replace(tokens=TOKENS_USED.take(), warnings=self._warnings.take(), **fields))


def code_digest() -> str:
    """Of the source itself, since all commits between two releases have one version number."""
    hasher = xxh3_64()
    for spec in filter(None, map(find_spec, _PACKAGES)):
        for path in sorted(Path(str(spec.origin)).parent.rglob("*")):
            if path.suffix in (".py", ".toml"):
                hasher.update(path.read_bytes())
    return hasher.hexdigest()


def _set_up(assignment: Assignment) -> None:
    if assignment.code != code_digest():
        raise MircapsError(
            "mircaps is not the same here as where the command runs, so the results could differ. "
            "Install the same release or commit on every machine, and run the command again."
        )
    for path in assignment.paths:
        if not os.access(path, os.R_OK):
            raise MircapsError(
                f"{path} cannot be read. Every machine needs the dataset folder, and any model folder, "
                "on shared storage at the same path."
            )
    if os.access(assignment.directory, os.X_OK):
        os.chdir(assignment.directory)  # a model's folder may be given by a relative path
    limit_cores(assignment.threads)


def _portable(error: BaseException) -> Exception:
    """Another library's error may not survive pickling."""
    place = f"A worker on {socket.gethostname()} stopped:"
    if isinstance(error, MircapsError | OSError):
        return (type(error) if isinstance(error, MircapsError) else MircapsError)(f"{place} {explained(error)}")
    return RuntimeError(f"{place}\n{''.join(traceback.format_exception(error))}")


def main() -> None:
    """The program of a worker on this machine: shards on standard input, messages on standard output."""
    # What a library prints must not get among the messages.
    messages, lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)

    def send(done: Future[Message]) -> None:
        with lock, suppress(BrokenPipeError):
            pickle.dump(done.result(), messages)
            messages.flush()

    with suppress(EOFError, pickle.UnpicklingError):
        worker = Worker(pickle.load(sys.stdin.buffer))
        worker.ready.add_done_callback(send)
        while True:
            worker.submit(pickle.load(sys.stdin.buffer)).add_done_callback(send)
    # The step may be in the midst of work that nobody is waiting for.
    os._exit(0)
