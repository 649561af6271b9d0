"""The executor without Ray: this process, or one for each GPU or core."""

import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from queue import SimpleQueue
from typing import Generic

from mircaps_build.engines.interface import TOKENS_USED
from mircaps_build.executors.interface import Announce, Item, Needs, Opened, Result, Step, Value, Workers, ignore
from mircaps_build.executors.pool import Pool, WorkerHandle
from mircaps_build.executors.worker import Message
from mircaps_core.errors import MircapsError
from mircaps_core.parallel import core_count

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machine:
    """A step runs in this process, unless it asks for several, or has use for several GPUs and no `device` is set."""

    device: str | None = None

    def ask(self, question: Callable[[], Value], *, gpu: bool) -> Value:
        return question()

    @contextmanager
    def start(
        self,
        step: Step[Item, Result],
        needs: Needs,
        announce: Announce = ignore,
        opened: Opened = ignore,
    ) -> Iterator[Workers[Item, Result]]:
        gpus = visible_gpus()[: needs.items] if needs.gpu and self.device is None else []
        if len(gpus) > 1:
            announce(f"Starting a process on each of {len(gpus)} GPUs.")
        workers = {f"GPU {gpu}": gpu for gpu in gpus} or {f"process {n + 1}": "" for n in range(needs.processes)}
        if len(workers) > 1:
            with TOKENS_USED.announced(announce), _ProcessPool(step, needs, announce, opened, workers) as pool:
                yield pool
        else:
            opened(step.open(announce))
            with TOKENS_USED.announced(announce):
                yield _ThisProcess(step)


@dataclass(frozen=True)
class _ThisProcess(Generic[Item, Result]):
    step: Step[Item, Result]
    count: int = 1

    def run(
        self, items: Iterable[Item], keep: Callable[[Item, Result], None], finished: Callable[[Item], None]
    ) -> None:
        self.step.run(items, keep, finished)


def visible_gpus() -> list[str]:
    """Each as `CUDA_VISIBLE_DEVICES` names it."""
    if find_spec("torch") is None:
        return []
    import torch

    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else list(map(str, range(count)))


class _Subprocess(WorkerHandle):
    """Not `multiprocessing`, which would run a user's script again unless it had a `__main__` guard.

    A worker leaves when its input closes, so none outlives the command, even after a kill.
    """

    def __init__(self, name: str, gpu: str, threads: int, inbox: SimpleQueue[Message]) -> None:
        super().__init__(name, inbox)
        self._advice = ", with --device or CUDA_VISIBLE_DEVICES for fewer processes" if gpu else ""
        environment = {"OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_PROGRESS_BARS": "1", **os.environ}
        # -P and the path: a worker imports what this process does, and nothing from the working directory besides.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from mircaps_build.executors.worker import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "CUDA_VISIBLE_DEVICES": gpu},
            start_new_session=True,  # Ctrl-C is for the command, which then stops its workers
        )
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, payload: object) -> None:
        assert self._process.stdin
        with suppress(OSError):  # `_listen` reports a worker that has gone
            pickle.dump(payload, self._process.stdin)
            self._process.stdin.flush()

    def stop(self) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._process.stdin.close()

    def _listen(self) -> None:
        assert self._process.stdout
        try:
            with self._process.stdout as output, suppress(EOFError, pickle.UnpicklingError):
                while True:
                    self.deliver(pickle.load(output))
        finally:
            cause = (
                f"A worker's process ended with status {self._process.wait()}, perhaps for lack of memory. "
                f"Run the command again to resume{self._advice}."
            )
            self.deliver(Message(error=MircapsError(cause)))


class _ProcessPool(Pool[Item, Result, _Subprocess]):
    """The others take over from a worker that fails, as on a GPU that is smaller than the first or is in use."""

    def __init__(
        self, step: Step[Item, Result], needs: Needs, announce: Announce, opened: Opened, gpus: Mapping[str, str]
    ) -> None:
        """`gpus` has each worker's name, and its GPU if it has one."""
        super().__init__(step, needs, announce, opened, threads=max(1, core_count() // len(gpus)), on_gpus=needs.gpu)
        self._gpus = gpus

    def _launch(self) -> None:
        for name, gpu in self._gpus.items():
            self._workers[name] = _Subprocess(name, gpu, self._assignment.threads, self._inbox)
        for worker in self._workers.values():
            worker.send(self._assignment)

    def _failed(self, worker: _Subprocess, error: Exception) -> None:
        if not self._workers:
            raise error
        _log.warning("Going on without %s. %s", worker.name, error)
