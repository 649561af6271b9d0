"""Find near-duplicates: re-encoded, resized, flipped or lightly cropped copies, and neighbouring frames.

`sketches` boils each fingerprint down, `index` suggests pairs that look alike, and `check` decides on each pair.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from mircaps_core.columns import Indices, connected
from mircaps_core.images.duplicates.check import are_duplicates
from mircaps_core.images.duplicates.index import CROWD, could_be_suggested, crowd_pairs, run_starts, suggest
from mircaps_core.images.duplicates.sketches import CROPS, LENGTH, Bytes, Sketches, batches, crop_sketches, thumbnails
from mircaps_core.images.fingerprint import FINGERPRINT_BYTES, LUMA_SIDE
from mircaps_core.images.fingerprint import fingerprint as fingerprint
from mircaps_core.parallel import in_parallel

_HANDFUL = 32
_CHECKED_FIRST = 3
_LARGE_CLUSTER = 32
_BLANK_RANGE = 2


def pairs_among(new: NDArray[np.uint8], existing: NDArray[np.uint8] | None = None) -> NDArray[np.int64]:
    """Sorted pairs (i, j) of near-duplicates with i < j. i indexes `new`, and j `new` followed by `existing`.

    Both hold fingerprints, one a row. Pairs of two existing images are not sought. Whether a pair is
    found depends on those two images alone, except among more than 32 copies or about 64 look-alikes: there each
    image is paired with a few, which keeps a cluster of near-duplicates connected, existing members included.
    """
    if not len(new):
        return np.empty((0, 2), np.int64)
    # Our threads do the sharing out. BLAS's own would wait on each other, ten times longer on a busy machine.
    with threadpool_limits(1, "blas"):
        return _search(new, new[:0] if existing is None else existing)


def _search(new: Bytes, old: Bytes) -> Indices:
    numbers, sketches, blanks = _survey(new, old)
    new_count = int(np.searchsorted(numbers, len(new)))

    def fingerprints(chosen: Indices) -> Bytes:
        rows, is_new = np.empty((len(chosen), FINGERPRINT_BYTES), np.uint8), chosen < new_count
        rows[is_new], rows[~is_new] = new[numbers[chosen[is_new]]], old[numbers[chosen[~is_new]] - len(new)]
        return rows

    found = suggest(sketches, new_count)
    pairs = _tidy([found.pairs, *crowd_pairs(fingerprints, sketches, found.leaders, new_count)])

    def confirmed(candidates: Indices) -> Indices:
        def check(batch: slice) -> Indices:
            a, b = candidates[batch].T
            return candidates[batch][are_duplicates(fingerprints(a), fingerprints(b), sketches[a], sketches[b])]

        checked = in_parallel(check, list(batches(len(candidates), 128)), "Checking possible near-duplicates")
        return np.concatenate([candidates[:0], *checked])

    # A few pairs of each image show the large clusters. Checking all pairs within those would link nothing more.
    early = np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0]) < _CHECKED_FIRST
    duplicates, rest = confirmed(pairs[early]), pairs[~early]
    cluster = connected(len(numbers), duplicates[duplicates[:, 1] < new_count])
    linked = (cluster[rest[:, 0]] == cluster[rest[:, 1]]) & (np.bincount(cluster)[cluster[rest[:, 0]]] > _LARGE_CLUSTER)
    return _tidy([numbers[duplicates], numbers[confirmed(rest[~linked])], *_blank_pairs(blanks, len(new))])


def _survey(new: Bytes, existing: Bytes) -> tuple[Indices, Sketches, list[list[int]]]:
    """The numbers and sketches of the images to search, and groups of blank images of one colour."""
    numbers = np.empty(len(new) + len(existing), np.int64)
    sketches = np.empty((len(numbers), len(CROPS), LENGTH), np.int8)
    blanks: dict[bytes, list[int]] = {}
    count = 0
    for offset, given in ((0, new), (len(new), existing)):
        few = sketches[:count] if offset and count <= _HANDFUL else None
        parts = list(batches(len(given), 128))
        results = in_parallel(partial(_sketch, few=few), [given[batch] for batch in parts], "Sketching images")
        for batch, (wanted, made, colours) in zip(parts, results, strict=True):
            for row, colour in colours.items():
                blanks.setdefault(colour, []).append(offset + batch.start + row)
            kept = slice(count, count := count + len(wanted))
            numbers[kept], sketches[kept] = offset + batch.start + wanted, made
    return numbers[:count], sketches[:count], list(blanks.values())


def _sketch(rows: Bytes, few: Sketches | None) -> tuple[Indices, Sketches, dict[int, bytes]]:
    """The rows that are worth searching, their sketches, and the colour of each blank row."""
    shades = rows[:, : LUMA_SIDE**2]
    wanted = np.ptp(shades, axis=1) > _BLANK_RANGE
    colours = {
        row: bytes([round(shades[row].mean())]) + rows[row, LUMA_SIDE**2 :].tobytes()
        for row in np.flatnonzero(~wanted).tolist()
    }
    made = crop_sketches(thumbnails(rows)[0])
    if few is not None:
        wanted &= could_be_suggested(made, few)
    return np.flatnonzero(wanted), made[wanted], colours


def _blank_pairs(groups: list[list[int]], new_count: int) -> Iterator[Indices]:
    for members in (np.array(group) for group in groups if len(group) > 1 and group[0] < new_count):
        new, existing = members[members < new_count], members[members >= new_count]
        if len(members) <= CROWD:
            yield np.stack(np.meshgrid(new, members), axis=2).reshape(-1, 2)
        else:
            yield np.stack([new[:-1], new[1:]], axis=1)
            turns = max(len(new), len(existing)) if len(existing) else 0
            yield np.stack([np.resize(new, turns), np.resize(existing, turns)], axis=1)


def _tidy(parts: list[Indices]) -> Indices:
    """Each pair of two different images once, lower number first, in order."""
    a, b = np.concatenate(parts).T
    codes = np.sort((np.minimum(a, b) << 32 | np.maximum(a, b))[a != b])
    return np.stack(np.divmod(codes[run_starts(codes)], 1 << 32), axis=1)
