"""Work spread over the machine's cores."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from mircaps_core.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")

# Decoding, encoding, hashing and file access release the GIL, so threads scale to about this many, and unlike
# processes they start at once, need no `__main__` guard in a user's script and leave no orphans after a kill.
_MOST_THREADS = 12
_LARGEST_BATCH = 32

_cores_granted: int | None = None


def limit_cores(cores: int) -> None:
    """For a process that shares its machine with other workers."""
    global _cores_granted
    _cores_granted = cores


def core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _cores_granted or cores)


def thread_count() -> int:
    return min(core_count(), _MOST_THREADS)


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item], description: str) -> Iterator[Result]:
    """`on_threads`, with a progress bar."""
    if not len(items):
        return
    size = max(1, min(_LARGEST_BATCH, len(items) // (thread_count() * 8)))
    with progress(description, len(items)) as advance:
        for result in on_threads(function, items, size):
            advance(1)
            yield result


def on_threads(
    function: Callable[[Item], Result], items: Iterable[Item], batch_size: int, most: int | None = None
) -> Iterator[Result]:
    """`map`, in order. Only a few batches of items and results are in memory at a time: the `most`, if given."""
    threads, waiting = thread_count(), iter(items)
    running: deque[Future[list[Result]]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        while (batch := list(islice(waiting, batch_size))) or running:
            if batch:
                running.append(pool.submit(list, map(function, batch)))
            if not batch or len(running) >= (most or threads * 4 + 1):
                yield from running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def ahead(items: Iterable[Item], count: int = 1) -> Generator[Item, None, None]:
    """The items, made on another thread while the caller works on earlier ones. At most `count` are waiting."""
    waiting = iter(items)
    pool = ThreadPoolExecutor(1)
    try:
        coming = deque(pool.submit(list, islice(waiting, 1)) for _ in range(count))
        while made := coming.popleft().result():
            coming.append(pool.submit(list, islice(waiting, 1)))
            yield made.pop()
    finally:
        pool.shutdown(cancel_futures=True)
