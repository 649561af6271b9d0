"""Start jobs, bring their images to a shape that every model accepts, and collect their results."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from PIL import Image, ImageOps

from mircaps_build.engines.interface import Ask, Dialogue, Job, Reply, T
from mircaps_core.errors import MircapsError
from mircaps_core.images.reading import as_rgb
from mircaps_core.parallel import core_count

DEFAULT_MAX_PIXELS = 896 * 896

_SHORTEST_SIDE = 32  # one merged patch of Qwen-VL
_MOST_ELONGATED = 10
_PADDING = (127, 127, 127)

Prepared = TypeVar("Prepared")

Step = TypeVar("Step")

UNREADABLE = (OSError, MircapsError, Image.DecompressionBombError)
_MOST_WORKERS = 8


def fit_image(image: Image.Image, max_pixels: int) -> Image.Image:
    """An RGB image of about `max_pixels` at most. A sliver is padded with grey, and a speck is enlarged."""
    if 0 in image.size:
        raise OSError("the image has no pixels")
    image.load()
    image = as_rgb(image)
    width, height = (max(side, math.ceil(max(image.size) / _MOST_ELONGATED)) for side in image.size)
    scale = max(min(1, math.sqrt(max_pixels / (width * height))), _SHORTEST_SIDE / min(width, height))
    frame = (max(_SHORTEST_SIDE, int(width * scale)), max(_SHORTEST_SIDE, int(height * scale)))
    is_sliver = (width, height) != image.size
    size = (max(1, int(image.width * scale)), max(1, int(image.height * scale))) if is_sliver else frame
    if size != image.size:
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
    if size != frame:
        left, top = (frame[0] - size[0]) // 2, (frame[1] - size[1]) // 2
        image = ImageOps.expand(image, (left, top, frame[0] - size[0] - left, frame[1] - size[1] - top), _PADDING)
    return image


def failure(cause: str) -> Reply:
    return Reply("", "error", error=cause)


def why_unreadable(error: Exception) -> str:
    """Without the path, since the cause is stored."""
    return f"the image could not be read: {getattr(error, 'strerror', None) or error}"


def advance(
    rounds: Generator[Sequence[Step], list[Any], T], results: list[Any] | None, finished: Callable[[T], None]
) -> Sequence[Step]:
    """The next round that is not empty; or nothing, once `finished` has the result. `results` are the last round's."""
    try:
        steps = next(rounds) if results is None else rounds.send(results)
        while not steps:
            steps = rounds.send([])
    except StopIteration as end:
        finished(end.value)
        return ()
    return tuple(steps)


@dataclass(eq=False)
class Conversation(Generic[Prepared]):
    """A job under way. `asks` is its present round, and is empty once it is over."""

    dialogue: Dialogue[Any]
    asks: Sequence[Ask]
    image: Prepared


class JobQueue(Generic[Prepared, T]):
    """Keeps `ahead` images in preparation. Dialogues and `jobs` are only ever advanced on the calling thread."""

    def __init__(self, jobs: Iterable[Job[T]], prepare: Callable[[Image.Image], Prepared], ahead: int) -> None:
        self._jobs: Iterator[Job[T]] | None = iter(jobs)
        self._prepare = prepare
        self._ahead = ahead
        self._workers = ThreadPoolExecutor(min(_MOST_WORKERS, max(1, core_count() // 2)), "mircaps-image")
        self._preparing: deque[tuple[Dialogue[T], Sequence[Ask], Future[Prepared]]] = deque()
        self._results: deque[T] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.shutdown(cancel_futures=True)

    @property
    def exhausted(self) -> bool:
        return self._jobs is None and not self._preparing and not self._results

    def take(self) -> Conversation[Prepared] | None:
        """The next job with its image. None if there is none, or if results should be handed over first."""
        while len(self._results) <= self._ahead:
            self._start_jobs()
            if not self._preparing:
                break
            dialogue, asks, image = self._preparing.popleft()
            try:
                return Conversation(dialogue, asks, image.result())
            except UNREADABLE as error:
                while asks:
                    asks = self._advance(dialogue, [failure(why_unreadable(error))] * len(asks))
        return None

    def answer(self, conversation: Conversation[Prepared], replies: list[Reply]) -> None:
        conversation.asks = self._advance(conversation.dialogue, replies)

    def results(self) -> Iterator[T]:
        while self._results:
            yield self._results.popleft()

    def _start_jobs(self) -> None:
        while self._jobs and len(self._preparing) <= self._ahead and len(self._results) <= self._ahead:
            job = next(self._jobs, None)
            if job is None:
                self._jobs = None
            elif asks := self._advance(job.dialogue, None):
                self._preparing.append((job.dialogue, asks, self._workers.submit(self._load, job)))

    def _load(self, job: Job[T]) -> Prepared:
        return self._prepare(job.load())

    def _advance(self, dialogue: Dialogue[T], replies: list[Reply] | None) -> Sequence[Ask]:
        return advance(dialogue, replies, self._results.append)
