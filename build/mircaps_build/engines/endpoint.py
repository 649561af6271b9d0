"""The engine for an OpenAI-compatible server, or for several replicas of one."""

import logging
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple

from PIL import Image

from mircaps_build.engines.completions import data_url
from mircaps_build.engines.interface import KEY_VARIABLE, Endpoints, EngineInfo, Job, Reply, T
from mircaps_build.engines.job_queue import DEFAULT_MAX_PIXELS, Conversation, JobQueue, fit_image
from mircaps_build.engines.server import Replica, Server, ServerAddress, common_model
from mircaps_core.arguments import one_or_many
from mircaps_core.errors import MircapsError

_FAILURES_BEFORE_A_CHECK = 8
_SECONDS_BETWEEN_HEALTH_CHECKS = 30
_IMAGES_REMEMBERED = 10_000
_LONGEST_QUEUE = 500

_log = logging.getLogger(__name__)


class EndpointEngine:
    def __init__(
        self,
        endpoint: Endpoints,
        model: str | None = None,
        *,
        max_pixels: int | None = None,
        concurrency: int | None = None,
        first_pause: float = 1.0,
        key_variable: str = KEY_VARIABLE,
    ) -> None:
        addresses = list(dict.fromkeys(map(ServerAddress.parse, one_or_many(endpoint) or [""])))
        self._replicas = [Replica(Server(each, first_pause, key_variable), concurrency) for each in addresses]
        self.info = EngineInfo(
            model=common_model(self._replicas, model),
            revision=None,
            device=", ".join(each.host for each in addresses),
            dtype=None,
            max_pixels=max_pixels or DEFAULT_MAX_PIXELS,
            forces_answer_start=False,
            on_this_machine=all(each.on_this_machine for each in addresses),
            constrains_json=True,
        )
        if any(each.models for each in self._replicas):
            for replica in self._replicas:
                if replica.silence and (fault := replica.fault(self.info.model, retry=False)):
                    _mark_down(replica, fault)

    def run(self, jobs: Iterable[Job[T]]) -> Iterator[T]:
        ahead = max(2, sum(each.concurrency for each in self._replicas) // 4)
        with JobQueue(jobs, self._prepare, ahead) as queue:
            run = _Dispatcher(self._replicas, self.info.model, queue)
            try:
                yield from run.results()
            finally:
                run.stop()

    def _prepare(self, image: Image.Image) -> str:
        return data_url(fit_image(image, self.info.max_pixels))


@dataclass(eq=False)
class _ServedImage:
    conversation: Conversation[str]
    replies: dict[int, Reply] = field(default_factory=dict)
    sent: int = 1  # of the present round


_Call = tuple[_ServedImage, int]


class _Lane:
    """A replica's part in a run. `ready` may be sent as soon as it has room."""

    def __init__(self, replica: Replica) -> None:
        self.replica, self.width = replica, replica.concurrency
        self.ready: deque[_Call] = deque()
        self.calls: SimpleQueue[_Call | None] = SimpleQueue()
        self.in_flight = self.failures = 0

    @property
    def load(self) -> float:
        return (self.in_flight + len(self.ready)) / self.width


class _Answered(NamedTuple):
    """`fault` says why the replica answers nothing at all, if it was asked that."""

    lane: _Lane
    call: _Call
    reply: Reply
    fault: str | None


class _Dispatcher(Generic[T]):
    """A replica takes a new image only when it has room, so each works at its own pace.

    An image's first request goes alone and fills its replica's cache; the rest go there before any new image.
    """

    def __init__(self, replicas: list[Replica], model: str, queue: JobQueue[str, T]) -> None:
        self._model, self._queue = model, queue
        self._lanes = [_Lane(each) for each in replicas]
        # By the hash of an image, since separate jobs may show the same pixels.
        self._homes: OrderedDict[int, _Lane] = OrderedDict()
        self._outcomes: SimpleQueue[_Answered | Exception] = SimpleQueue()
        self._cancelled = threading.Event()

    def results(self) -> Iterator[T]:
        # Daemons, so that Ctrl-C does not wait for a slow server.
        for lane in self._lanes:
            for work in [self._serve] * lane.width + [self._watch] * (len(self._lanes) > 1):
                threading.Thread(target=work, args=(lane,), daemon=True).start()
        while any(lane.load for lane in self._lanes) or not self._queue.exhausted:
            self._fill()
            yield from self._queue.results()
            if any(lane.in_flight for lane in self._lanes):
                if isinstance(outcome := self._outcomes.get(), Exception):
                    raise outcome
                self._take(*outcome)
                yield from self._queue.results()

    def stop(self) -> None:
        self._cancelled.set()
        for lane in self._lanes:
            for _ in range(lane.width):
                lane.calls.put(None)

    @property
    def _working(self) -> list[_Lane]:
        return [lane for lane in self._lanes if not lane.replica.down]

    def _fill(self) -> None:
        while True:
            for lane in self._lanes:
                while lane.ready and lane.in_flight < lane.width:
                    lane.calls.put(lane.ready.popleft())
                    lane.in_flight += 1
            if all(lane.load >= 1 for lane in self._working) or (conversation := self._queue.take()) is None:
                return
            image = _ServedImage(conversation)
            self._home(image, new=True).ready.append((image, 0))

    def _home(self, image: _ServedImage, *, new: bool = False) -> _Lane:
        """Where its pixels have been before, or else the idlest replica. A flood of one image is spread."""
        key = hash(image.conversation.image)
        lane = self._homes.pop(key, None)
        if lane is None or lane.replica.down or (new and len(lane.ready) > _LONGEST_QUEUE):
            lane = min(self._working, key=lambda lane: lane.load)
        self._homes[key] = lane
        if len(self._homes) > _IMAGES_REMEMBERED:
            self._homes.popitem(last=False)
        return lane

    def _take(self, lane: _Lane, call: _Call, reply: Reply, fault: str | None) -> None:
        replica, (image, index) = lane.replica, call
        lane.in_flight -= 1
        if fault and not replica.down and len(self._working) > 1:
            _mark_down(replica, fault)
        if reply.error and replica.down:
            unsent, lane.ready = [call, *lane.ready], deque()
            for each in unsent:
                self._home(each[0]).ready.append(each)
            return
        lane.failures = lane.failures + 1 if reply.error else 0
        if lane.failures and lane.failures % _FAILURES_BEFORE_A_CHECK == 0 and self._working == [lane]:
            self._check_the_last(replica)
        home = self._home(image)
        # llama.cpp caches by slot, so requests that ran side by side would each encode the image again.
        unsent_indexes = _record(self._queue, image, index, reply, one_by_one=home.replica.is_llama_cpp)
        home.ready.extend((image, at) for at in unsent_indexes)

    def _check_the_last(self, replica: Replica) -> None:
        if fault := replica.fault(self._model, retry=True):
            raise MircapsError(
                f"{replica.url} answers no request for the model {self._model}: {fault}\n"
                "Check that the server is running and that this model takes images, then run the command again."
            )

    def _serve(self, lane: _Lane) -> None:
        replica = lane.replica
        with replica.server.session() as session:
            while (call := lane.calls.get()) and not self._cancelled.is_set():
                conversation = call[0].conversation
                try:
                    ask = conversation.asks[call[1]]
                    reply = replica.ask(session, self._model, conversation.image, ask, self._cancelled)
                    # On this thread, so that the other replicas are not kept waiting.
                    doubted = reply.error and not replica.down and len(self._working) > 1
                    fault = replica.fault(self._model, retry=False) if doubted else None
                    self._outcomes.put(_Answered(lane, call, reply, fault))
                except Exception as error:
                    self._outcomes.put(error)

    def _watch(self, lane: _Lane) -> None:
        """Take a replica back once it answers again, with the same model."""
        replica = lane.replica
        while not self._cancelled.wait(_SECONDS_BETWEEN_HEALTH_CHECKS):
            if replica.down:
                with suppress(MircapsError):
                    replica.list_models()
                    common_model([each.replica for each in (*self._working, lane)], self._model)
                    replica.down = replica.fault(self._model, retry=False) is not None


def _mark_down(replica: Replica, fault: str) -> None:
    replica.down = True
    _log.warning("%s does not answer: %s. The other endpoints take its images until it does.", replica.url, fault)


def _record(queue: JobQueue[str, Any], image: _ServedImage, index: int, reply: Reply, one_by_one: bool) -> range:
    """Keep a reply, and return the requests that may be sent because of it."""
    conversation = image.conversation
    image.replies[index] = reply
    if len(image.replies) == len(conversation.asks):
        queue.answer(conversation, [image.replies.pop(place) for place in range(len(conversation.asks))])
        image.sent = 0
    unsent = range(image.sent, len(conversation.asks))[: 1 if one_by_one else None]
    image.sent += len(unsent)
    return unsent
