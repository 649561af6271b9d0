"""Workers as Ray actors, and the share of a machine that each takes."""

import asyncio
import logging
import pickle
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from queue import SimpleQueue
from typing import Any

import ray

from mircaps_build.executors.interface import Announce, Item, Needs, Opened, Result, Step
from mircaps_build.executors.pool import Pool, WorkerHandle
from mircaps_build.executors.worker import Assignment, Message, Worker
from mircaps_core.errors import MircapsError
from mircaps_core.printable import counted

# Long enough for an autoscaler to bring a machine up.
_SECONDS_OF_PATIENCE = 600
_SECONDS_BEFORE_WARNING = 30
_SECONDS_OF_SILENCE = 45
# Without a limit, an image that kills its worker would be tried for ever.
_MOST_RESTARTS_IN_VAIN = 5
# Beyond this, a second process gains more than further threads.
_MOST_CPUS = 8

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Slot:
    cpus: int
    gpus: int

    def __str__(self) -> str:
        return "a GPU and " * self.gpus + counted(self.cpus, "CPU")

    def room(self) -> int:
        """How many fit on the living machines, whatever else runs there."""
        return sum(map(self._fitting, _machines()))

    def free(self) -> int:
        """About how many could start now."""
        return self._fitting(ray.available_resources())

    def wait_for(self, tasks: Sequence[Any]) -> None:
        wait = _Wait(self)
        while waiting := ray.wait(list(tasks), num_returns=len(tasks), timeout=1)[1]:
            try:
                wait.go_on()
            except MircapsError:
                # Only these, and gently: a forced cancel of a task that has just ended crashes this process.
                for task in waiting:
                    ray.cancel(task)
                raise

    def _fitting(self, resources: dict[str, float]) -> int:
        wanted = (("CPU", self.cpus), ("GPU", self.gpus))
        return min(int(resources.get(name, 0) // amount) for name, amount in wanted if amount)


def slot_for(*, gpu: bool) -> Slot:
    """The largest of which each GPU, or each machine, can have one."""
    machines = _machines()
    if gpu:
        shares = [int(each.get("CPU", 0) // each["GPU"]) for each in machines if each.get("GPU", 0) >= 1]
    else:
        shares = [int(each["CPU"]) for each in machines if each.get("CPU", 0) >= 1]
    return Slot(min([*(shares or [1]), _MOST_CPUS]), int(gpu))


class _Wait:
    """For a first worker. Ray itself would wait for ever."""

    def __init__(self, slot: Slot) -> None:
        self._slot, self._since, self._told = slot, time.monotonic(), False

    def go_on(self) -> None:
        waited = time.monotonic() - self._since
        if waited > _SECONDS_OF_PATIENCE:
            raise MircapsError(
                f"For {waited:.0f} seconds the Ray cluster has had no room for a worker with {self._slot}. "
                "See what holds it with `ray status`, or add a machine, and run the command again to resume."
            )
        if waited > _SECONDS_BEFORE_WARNING and not self._told:
            self._told = True
            _log.warning(
                "Waiting up to %d seconds for Ray to start a worker with %s.", _SECONDS_OF_PATIENCE, self._slot
            )


class RayWorker:
    """The actor. Ray ends it when the command's process ends."""

    def __init__(self, assignment: Assignment) -> None:
        self._worker = Worker(assignment)

    async def answer(self, payload: bytes | None = None) -> bytes:
        """Once that shard is done or, without one, once the step is open. Ray's pickling makes arrays read-only."""
        done = self._worker.ready if payload is None else self._worker.submit(payload)
        return pickle.dumps(await asyncio.wrap_future(done))

    async def heartbeat(self) -> None:
        pass


class _ActorLost(Exception):
    """Its process or machine is gone, or does not answer."""


class _Actor(WorkerHandle):
    def __init__(self, name: str, inbox: SimpleQueue[Message], assignment: Assignment, slot: Slot) -> None:
        super().__init__(name, inbox)
        kind: Any = ray.remote(num_cpus=slot.cpus, num_gpus=slot.gpus)(RayWorker)
        self._actor = kind.remote(assignment)
        self.send(None)
        # It is not running while it waits for room.
        self.running = False
        self._heartbeat, self._asked_at = self._actor.heartbeat.remote().future(), time.monotonic()

    def send(self, payload: bytes | None) -> None:
        self._actor.answer.remote(payload).future().add_done_callback(self._answered)

    def stop(self) -> None:
        ray.kill(self._actor)

    def check(self) -> None:
        """An idle worker that dies fails no call but this one, and a frozen one fails none at all."""
        if not self._heartbeat.done():
            if self.ready and self.running and time.monotonic() - self._asked_at > _SECONDS_OF_SILENCE:
                self.deliver(Message(error=_ActorLost(f"it was silent for {_SECONDS_OF_SILENCE} seconds")))
        elif error := self._heartbeat.exception():
            self.deliver(Message(error=_ActorLost(error)))
        else:
            self.running = True
            self._heartbeat, self._asked_at = self._actor.heartbeat.remote().future(), time.monotonic()

    def _answered(self, call: Future[bytes]) -> None:
        try:
            self.deliver(pickle.loads(call.result()))
        except Exception as error:  # on Ray's thread, where it would only be logged
            self.deliver(Message(error=_ActorLost(error)))


class ActorPool(Pool[Item, Result, _Actor]):
    """A worker that is lost is replaced where there is room, and more are started as machines join."""

    def __init__(self, step: Step[Item, Result], needs: Needs, announce: Announce, opened: Opened, slot: Slot) -> None:
        super().__init__(step, needs, announce, opened, threads=max(1, slot.cpus), on_gpus=slot.gpus > 0)
        self._slot, self._most, self._names = slot, needs.items, map(str, count())
        self._room, self._free_at_first, self._wait = slot.room(), slot.free(), _Wait(slot)
        self._most_at_once = 0

    @property
    def count(self) -> int:
        return max(1, min(self._most, self._room))

    @property
    def _expected(self) -> int:
        return min(self.count, max(self._free_at_first, sum(each.running for each in self._workers.values())))

    def _launch(self) -> None:
        while len(self._workers) < self.count:
            name = next(self._names)
            self._workers[name] = _Actor(name, self._inbox, self._assignment, self._slot)
        self._most_at_once = max(self._most_at_once, len(self._workers))

    def _look_after(self) -> None:
        self._room = self._slot.room()
        self._launch()
        for worker in self._workers.values():
            worker.check()
        if any(worker.running for worker in self._workers.values()):
            self._wait = _Wait(self._slot)
        self._wait.go_on()

    def _failed(self, worker: _Actor, error: Exception) -> None:
        if not isinstance(error, _ActorLost):
            raise error
        # Machines that leave together may take every worker with them once.
        if self._failures_since_a_result > self._most_at_once + _MOST_RESTARTS_IN_VAIN:
            raise ray_failure(error)
        _log.warning("A Ray worker has been lost. Others take over its work.")


def ray_failure(error: Exception | str) -> MircapsError:
    cause = "\n".join(str(error).strip().splitlines()[-3:])[-600:]
    return MircapsError(
        f"Ray could not keep a worker running: {cause}\n"
        "Check that every machine has the same Python, Ray and mircaps, and enough memory. Ray's logs have more. "
        "Then run the command again to resume."
    )


def _machines() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
