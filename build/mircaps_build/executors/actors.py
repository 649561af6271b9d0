"""Workers as the actors of one Ray Data pipeline, which lasts for the whole command so that models load once.

    this process -> mailbox -> _feed -> _Worker, on each GPU -> this process

Shards are posted only as earlier ones finish, so the work is never all in memory.
"""

import logging
import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import uuid4

import pyarrow as pa
import ray
import ray.data
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.exceptions import RayActorError

from mircaps_build.executors.host import Assignment, Host, Report
from mircaps_build.executors.interface import Announce, Item, Needs, Result, Step
from mircaps_build.executors.mailbox import Mailbox, News, Pulse
from mircaps_build.executors.pool import SHARDS_A_WORKER, Pool
from mircaps_build.executors.slots import Slot, Wait, ray_failure
from mircaps_core.errors import MircapsError

# Ray has no limit, so an image that kills its worker would be tried for ever.
_MOST_RESTARTS_IN_VAIN = 5
_SECONDS_BETWEEN_PULSES, _SECONDS_OF_SILENCE = 2, 45
_SECONDS_TO_END, _SECONDS_TO_ABORT = 3, 30

_log = logging.getLogger(__name__)
_pipelines_to_abort: set[str] = set()


class ActorPool(Pool[Item, Result]):
    """Ray Data restarts a worker that dies and gives it its shards again, and starts more as machines join."""

    def __init__(
        self, step: Step[Item, Result], needs: Needs, announce: Announce, opened: Callable[[Any], None], slot: Slot
    ) -> None:
        super().__init__(step, needs, announce, opened, threads=max(1, slot.cpus), on_gpus=slot.gpus > 0)
        self._slot, self._most = slot, needs.items
        self._room = slot.by_machine()
        self._known: set[str] = set()
        self._living: set[str] = set()
        self._starts_since_a_result: Counter[str] = Counter()
        self._name, self._free_at_first, self._wait = uuid4().hex, slot.free(), Wait(slot)
        self._on_this_machine = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._listener = threading.Thread(target=self._listen, daemon=True)

    @property
    def count(self) -> int:
        return max(1, min(self._most, sum(self._room.values())))

    @property
    def _expected(self) -> int:
        return min(self.count, max(self._free_at_first, len(self._living)))

    def _launch(self) -> None:
        actor: Any = ray.remote(num_cpus=0, label_selector=self._on_this_machine)(Mailbox)
        self._mailbox = actor.remote()
        self._news = self._mailbox.news.remote()
        self._listener.start()

    def _pipeline(self) -> ray.data.Dataset:
        context = ray.data.DataContext.get_current().copy()
        context.execution_no_progress_timeout_s = -1  # it may be waiting for a download, or for the user's answer
        context.target_max_block_size = 1  # each shard is passed on at once, as a block of its own
        # The pool bounds what is under way. Ray Data's own limits would pass on two shards in a tenth of a second,
        # within a share of the cluster that a killed command's pipeline keeps reserved for minutes.
        context._max_num_blocks_in_streaming_gen_buffer = None  # type: ignore[assignment]
        context.set_config("backpressure_policies.enabled", [])
        context.enable_progress_bars = context.print_on_execution_start = False
        context.execution_options.preserve_order = False
        # It would keep large shards on this machine while other workers are idle. The public setter prints a warning.
        context.execution_options._actor_locality_enabled = False
        # A worker is added while the others are busy and there is room, and keeps its model when they are not.
        context.autoscaling_config.actor_pool_util_upscaling_threshold = 0.25
        context.autoscaling_config.actor_pool_util_downscaling_threshold = -1
        context.custom_execution_callback_classes.append(_aborting(self._name))
        with ray.data.DataContext.current(context):
            shards = ray.data.from_items([0]).map_batches(
                partial(_feed, self._mailbox), num_cpus=0, label_selector=self._on_this_machine
            )
            return shards.map_batches(
                _Worker,
                fn_constructor_args=[self._assignment, self._mailbox],
                batch_size=1,
                batch_format="pyarrow",
                compute=ray.data.ActorPoolStrategy(
                    min_size=self.count,
                    max_size=self._most,
                    max_tasks_in_flight_per_actor=SHARDS_A_WORKER,
                    max_concurrent_calls_per_actor=SHARDS_A_WORKER,
                    enable_true_multi_threading=True,
                ),
                num_cpus=self._slot.cpus,
                num_gpus=self._slot.gpus,
            )

    def _listen(self) -> None:
        # It would draw its own progress and print each error before raising it.
        for handler in logging.getLogger("ray.data").handlers:
            if handler.name == "console":
                handler.setLevel(logging.CRITICAL)
        try:
            for bundle in self._pipeline().iter_internal_ref_bundles():
                for block in ray.get(list(bundle.block_refs)):
                    for report in block["report"].to_pylist() if len(block) else ():
                        self._starts_since_a_result = Counter()
                        self._inbox.put(pickle.loads(report))
            raise RuntimeError("the pipeline ended before the work did")
        except Exception as error:
            self._inbox.put(Report("", error=ray_failure(error)))

    def _send(self, number: int, payload: bytes) -> None:
        self._mailbox.post.remote(payload)

    def _failed(self, report: Report) -> None:
        assert report.error
        raise report.error

    def _look_after(self) -> None:
        self._room = self._slot.by_machine()
        if ray.wait([self._news], timeout=0)[0]:
            try:
                self._heed(ray.get(self._news))
            except ray.exceptions.RayError as error:
                raise ray_failure(error) from None
            self._news = self._mailbox.news.remote()
        if self._living:
            self._wait = Wait(self._slot)
        self._wait.go_on()

    def _heed(self, news: News) -> None:
        for greeting in news.greetings:
            self._inbox.put(greeting)
        starts = self._starts_since_a_result
        starts.update(pulse.machine for worker, pulse in news.pulses.items() if worker not in self._known)
        if any(count > self._room.get(machine, count) + _MOST_RESTARTS_IN_VAIN for machine, count in starts.items()):
            raise ray_failure("its process ends each time that it is started")
        living = {worker for worker, silence in news.silences.items() if silence < _SECONDS_OF_SILENCE}
        # Ray holds a dead worker's shards until there is room to restart it, which may be never.
        held = {number for worker in living for number in news.pulses[worker].shards}
        if self._living - living and (stranded := sorted(self._unfinished.keys() - held)):
            _log.warning("A Ray worker has been lost. The others take over its work.")
            self._send_all(stranded)
        self._known, self._living = set(news.pulses), living

    def _close(self) -> None:
        """Without the mailbox the feed ends and the workers give up, so the pipeline frees what it holds."""
        if self._listener.is_alive():
            ray.kill(self._mailbox)
            self._listener.join(_SECONDS_TO_END)
            _pipelines_to_abort.add(self._name)
            self._listener.join(_SECONDS_TO_ABORT)


def _aborting(name: str) -> type[ExecutionCallback]:
    """A pipeline that lacks a worker would never end, and Ray Data has no call that stops one."""

    class Aborting(ExecutionCallback):
        def on_execution_step(self, executor: object) -> None:
            _abort_if_asked(name)

    return Aborting


def _abort_if_asked(name: str) -> None:
    """Apart from its class, which is pickled by value and would take a copy of the set."""
    if name in _pipelines_to_abort:
        raise MircapsError("The command has ended.")


def _feed(mailbox: Any, _: object) -> Iterator[pa.Table]:
    feed = uuid4().hex
    with suppress(RayActorError):
        while True:
            for payload in ray.get(mailbox.shards.remote(feed)):
                yield pa.table({"shard": [payload]})


class _Worker:
    """Ray Data calls it on many threads at once, each of which waits for its shard."""

    def __init__(self, assignment: Assignment, mailbox: Any) -> None:
        self._host, self._mailbox = Host(assignment), mailbox
        self._name, self._machine = uuid4().hex, ray.get_runtime_context().get_node_id()
        # The first is waited for, so that even a worker that dies at once is counted.
        self._pulse()
        threading.Thread(target=self._live, daemon=True).start()
        mailbox.greet.remote(self._host.ready.result())

    def _pulse(self) -> bool:
        """Whether the command is still there."""
        try:
            ray.get(self._mailbox.pulse.remote(self._name, Pulse(self._machine, self._host.shards)))
        except RayActorError:
            return False
        return True

    def _live(self) -> None:
        while self._pulse():
            time.sleep(_SECONDS_BETWEEN_PULSES)
        self._host.fail(MircapsError("The command has ended."))

    def __call__(self, shards: pa.Table) -> pa.Table:
        reports = [self._host.submit(payload) for payload in shards["shard"].to_pylist()]
        return pa.table({"report": pa.array([pickle.dumps(each.result()) for each in reports], pa.binary())})
