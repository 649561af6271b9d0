"""The measures of a folder's images, from the cache where it has them."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from mircaps_assess.pixels.batch import ImageTask, Measured, MeasureStep
from mircaps_assess.pixels.cache import Cache, keys_of
from mircaps_assess.pixels.memory import MOST_PIXELS_AT_ONCE
from mircaps_build.executors import Executor, Needs
from mircaps_core.assessment import PLAIN_MEASURES, QUALITY_MEASURES
from mircaps_core.boxes import Floats
from mircaps_core.columns import Mask, numbers
from mircaps_core.parallel import thread_count
from mircaps_core.progress import progress

# Raise a number when the same image would give other values.
_PLAIN_CACHE = "plain-1.bin"
_QUALITY_CACHE = "quality-2.bin"
_BATCH = (256, 256)
# Fewer do not make up for the second that it takes to start and end a process.
_IMAGES_A_PROCESS = 1000


def file_stamp(path: str) -> str:
    """Changes whenever the file's content may have."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def measure(
    images: pa.Table, chosen: Mask, cache_dir: Path, executor: Executor, shared: Sequence[Path], *, quality: bool
) -> tuple[dict[str, Floats], dict[int, str]]:
    """Each measure for every row of `images`, NaN where there is none, and what is wrong with damaged rows."""
    rows = np.flatnonzero(chosen)
    paths, hashes = (images[name].take(rows).to_pylist() for name in ("path", "sha256"))
    sizes = (numbers(images["width"]).astype(np.int64) * numbers(images["height"]))[rows].tolist()
    keys = keys_of(hashes)
    # Measures go by content. A file that was touched or copied since is hashed again, but not decoded.
    stamps = keys_of(sha256 + file_stamp(path) for sha256, path in zip(hashes, paths, strict=True))
    damage = {}
    with (
        Cache(cache_dir / _PLAIN_CACHE, len(PLAIN_MEASURES)) as plain_cache,
        Cache(cache_dir / _QUALITY_CACHE, len(QUALITY_MEASURES)) as quality_cache,
        Cache(cache_dir / "intact.bin", 1, np.uint8) as intact_cache,
    ):
        (plain, has_plain), (scores, has_scores) = plain_cache.get(keys), quality_cache.get(keys)
        needs_plain, needs_scores = ~has_plain, ~has_scores & quality
        waiting = np.flatnonzero(needs_plain | needs_scores | ~intact_cache.get(stamps)[1]).tolist()
        # Each row has a file of its own, so no two tasks are equal.
        places = {
            ImageTask(paths[at], hashes[at], sizes[at], bool(needs_plain[at]), bool(needs_scores[at])): at
            for at in waiting
        }

        def keep(task: ImageTask, result: Measured) -> None:
            at = places[task]
            if result.damage:
                damage[int(rows[at])] = result.damage
                plain[at] = scores[at] = np.nan
                return
            intact_cache.put(stamps[at : at + 1], 1)
            for cache, table, values in ((plain_cache, plain, result.plain), (quality_cache, scores, result.quality)):
                if values:
                    table[at] = values
                    cache.put(keys[at : at + 1], table[at])

        with progress("Measuring images", len(places)) as advance:
            for tasks, processes in _groups(places):
                needs = Needs(items=len(tasks), gpu=False, paths=shared, batch=_BATCH, processes=processes)
                with executor.start(MeasureStep(), needs) as workers:
                    workers.run(tasks, keep, lambda _: advance(1))
    names = PLAIN_MEASURES + QUALITY_MEASURES if quality else PLAIN_MEASURES
    columns = np.full((len(names), len(images)), np.nan)
    columns[:, rows] = (np.hstack([plain, scores]) if quality else plain).T
    return dict(zip(names, columns, strict=True)), damage


def _groups(tasks: Collection[ImageTask]) -> Iterator[tuple[list[ImageTask], int]]:
    """The tasks, and how many processes they get.

    The quality scores take hundreds of short NumPy calls, so threads queue for the interpreter's lock. But only threads
    can take turns with memory, which the largest images need.
    """
    most_pixels = MOST_PIXELS_AT_ONCE // thread_count()
    spread = [task for task in tasks if task.quality and task.pixels <= most_pixels]
    if (processes := min(thread_count(), len(spread) // _IMAGES_A_PROCESS)) > 1:
        yield spread, processes
        tasks = [task for task in tasks if not task.quality or task.pixels > most_pixels]
    if tasks:
        yield list(tasks), 1
