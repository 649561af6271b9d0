"""The executor for a Ray cluster: joining it, and how its machines are divided among workers."""

import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import ray

from mircaps_build.engines.interface import TOKENS_USED
from mircaps_build.executors.actors import ActorPool, Slot, ray_failure, slot_for
from mircaps_build.executors.interface import Announce, Item, Needs, Opened, Result, Step, Value, Workers, ignore
from mircaps_core.errors import MircapsError
from mircaps_core.printable import counted

_HOW_TO_JOIN = (
    "Start a cluster with `ray start --head --disable-usage-stats`, and run this on one of its machines with "
    "--ray auto or --ray HOST:PORT. The GPUs of one machine are all used without Ray."
)
_SECONDS_TO_CONNECT = 10


@contextmanager
def joined_cluster(address: str, device: str | None) -> Iterator["Cluster"]:
    """A program that has called `ray.init` itself keeps that connection."""
    if device not in (None, "cuda", "cpu"):
        raise MircapsError(f"Ray assigns the GPUs, so --device cannot be {device!r}. Give cuda or cpu, or neither.")
    if ray.is_initialized():
        yield Cluster(device)
        return
    try:
        if address != "auto":
            _check_reachable(address)
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise MircapsError(f"No Ray cluster could be joined at {address!r}: {error}\n{_HOW_TO_JOIN}") from None
    try:
        yield Cluster(device)
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray would try a wrong address for minutes, and start a cluster of its own for some words."""
    parts = urlsplit(f"//{address}")
    if not parts.hostname or parts.path or parts.port is None:
        raise ValueError("that is neither `auto` nor HOST:PORT")
    socket.create_connection((parts.hostname, parts.port), _SECONDS_TO_CONNECT).close()


@dataclass(frozen=True)
class Cluster:
    device: str | None

    def ask(self, question: Callable[[], Value], *, gpu: bool) -> Value:
        slot = self._slot(gpu)
        kinds = [name for name in ray.cluster_resources() if name.startswith("accelerator_type:") and slot.gpus]
        # A process that has touched a GPU keeps some of its memory until it ends.
        task: Any = ray.remote(num_cpus=slot.cpus, num_gpus=slot.gpus, max_calls=1)(_answer)
        asked = [task.options(resources={kind: 0.001}).remote(question) for kind in kinds] or [task.remote(question)]
        try:
            slot.wait_for(asked)
            answers: list[Value | MircapsError] = ray.get(asked)
        except ray.exceptions.RayError as error:
            raise ray_failure(error) from None
        values = []
        for answer in answers:
            if isinstance(answer, MircapsError):
                raise answer
            values.append(answer)
        if any(value != values[0] for value in values):
            raise MircapsError("The cluster's GPUs differ, and so would their default models. Name one with --model.")
        return values[0]

    @contextmanager
    def start(
        self,
        step: Step[Item, Result],
        needs: Needs,
        announce: Announce = ignore,
        opened: Opened = ignore,
    ) -> Iterator[Workers[Item, Result]]:
        slot = self._slot(needs.gpu)
        pool = ActorPool(step, needs, announce, opened, slot)
        announce(f"Starting {counted(pool.count, 'Ray worker')}, each with {slot}.")
        with TOKENS_USED.announced(announce), pool:
            yield pool

    def _slot(self, gpu: bool) -> Slot:
        has_gpus = ray.cluster_resources().get("GPU", 0) >= 1
        return slot_for(gpu=gpu and self.device != "cpu" and (has_gpus or self.device == "cuda"))


def _answer(question: Callable[[], Value]) -> Value | MircapsError:
    try:
        return question()
    except MircapsError as error:
        return MircapsError(f"A worker on {socket.gethostname()} stopped: {error}")
