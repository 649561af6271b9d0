"""Suggest the pairs that are worth checking, without comparing every image with every other.

The idea is locality-sensitive hashing with random hyperplanes:

1. A sketch is a direction in space. Cut the space in two at random, and two sketches that point almost the same way
   will almost always lie on the same side.
2. So 24 fixed cuts give each sketch a 24-bit code, its bucket. Unrelated images rarely share one. Look-alikes often
   do, but one cut can fall between them, so there are 20 tables with different cuts, and one shared bucket is enough.
3. The index holds each whole image in all 8 orientations, and is asked with each of an image's 18 crops. That is how
   a cropped and mirrored copy meets its original.
4. The index is one sorted array of integers: table and bucket in the high half, the sketch's number in the low half.
   A bucket is therefore a slice, found by binary search. Packing several fields into one integer and sorting also
   stands in for dictionaries elsewhere in this file, as NumPy does it for millions at once.

Hashing fails for a crowd: hundreds of look-alikes, such as the frames of one fixed camera, which fill one bucket.
Checking all their pairs would never end. So each is aligned once, with a typical member, and paired with the few
that are nearest to it in that common frame.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from mircaps_core.columns import Indices, concatenated_ranges
from mircaps_core.images.duplicates.check import align
from mircaps_core.images.duplicates.sketches import (
    CROPS,
    LENGTH,
    ORIENTATIONS,
    SAME,
    WHOLE,
    Bytes,
    Floats,
    Sketches,
    batches,
    best_fit,
    fixed_directions,
    orient,
    oriented_sketches,
    part,
    resample,
    seen_from,
    thumbnails,
)
from mircaps_core.parallel import in_parallel

# An image with more look-alikes than this is part of a crowd, and is checked against the likeliest few only.
CROWD = 64

_TABLES = 20
_BITS = 24
_DIRECTIONS = fixed_directions(LENGTH, _TABLES * _BITS)
_LEAST_SCORE = int(0.82 * SAME)
_KEPT_IN_A_CROWD = 2
_LOW = (1 << 32) - 1
_NONE = 1 << 32


@dataclass(frozen=True)
class Suggestions:
    pairs: Indices
    # For each image in or next to a crowd, an earlier member or itself. For the others, -1.
    leaders: Indices


def suggest(sketches: Sketches, new_count: int) -> Suggestions:
    """Pairs of look-alikes with at least one of the first `new_count` images in them, in no order and repeated."""
    oriented = np.empty((len(sketches), ORIENTATIONS, LENGTH), np.int8)
    for batch in batches(len(sketches), 4096):
        oriented[batch] = oriented_sketches(sketches[batch])
    new, existing = _index(oriented[:new_count], 0), _index(oriented[new_count:], new_count * ORIENTATIONS)
    crowded = np.zeros(len(sketches), bool)
    leaders = np.full(len(sketches), _NONE)
    kept = [np.empty((0, 2), np.int64)]
    for offset, count, indexes in ((0, new_count, [new, existing]), (new_count, len(sketches) - new_count, [new])):
        asked = {offset + batch.start: sketches[offset:][batch] for batch in batches(count, 512)}
        answers = in_parallel(
            partial(_look_up, indexes=indexes, oriented=oriented), [*asked.values()], "Seeking near-duplicates"
        )
        for (first, queries), (own, other, score, overfull) in zip(asked.items(), answers, strict=True):
            crowded[first : first + len(queries)] = np.bincount(own, minlength=len(queries)) > CROWD
            own += first
            # An existing image meets only new ones, so it learns from them that it is in a crowd.
            crowded[own[overfull | ((own >= new_count) & crowded[other])]] = True
            _follow(leaders, own[crowded[own]], other[crowded[own]])
            order = np.flatnonzero(own != other)
            order = order[np.argsort(own[order] << 16 | 0xFFFF - score[order], kind="stable")]
            own, other = own[order], other[order]
            keep = ~crowded[own] | (np.arange(len(own)) - np.searchsorted(own, own) < _KEPT_IN_A_CROWD)
            kept.append(np.stack([own[keep], other[keep]], axis=1))
    pairs = np.concatenate(kept)
    _follow(leaders, *pairs[crowded[pairs[:, 1]]].T)
    return Suggestions(pairs, np.where(leaders == _NONE, -1, leaders))


def could_be_suggested(sketches: Sketches, few: Sketches) -> NDArray[np.bool_]:
    """Which images score high enough with any of a few others. For a handful this is quicker than hashing."""
    # Turning one sketch of a pair scores the same as turning the other back, so only the few need turning.
    turned = oriented_sketches(few.reshape(-1, 1, LENGTH)).reshape(len(few), len(CROPS), ORIENTATIONS, LENGTH)
    crops = sketches.astype(np.float32)
    as_inner = crops[:, 0] @ turned.reshape(-1, LENGTH).astype(np.float32).T
    as_outer = crops.reshape(-1, LENGTH) @ turned[:, 0].reshape(-1, LENGTH).astype(np.float32).T
    best = np.maximum(as_inner.max(axis=1, initial=0), as_outer.reshape(len(crops), -1).max(axis=1, initial=0))
    return np.asarray(best >= _LEAST_SCORE)


def run_starts(ordered: Indices) -> Indices:
    """Where each run of equal values begins."""
    return np.flatnonzero(np.diff(ordered, prepend=ordered[:1] - 1))


def _follow(leaders: Indices, own: Indices, other: Indices) -> None:
    """Point both images of each pair at the earliest look-alike that is known, which gathers a crowd."""
    np.minimum.at(leaders, own, np.minimum(own, other))
    np.minimum.at(leaders, other, leaders[own])


def _search(index: Indices, wanted: Indices) -> Indices:
    """As `np.searchsorted`, but taking each step for all at once, so that cache misses overlap."""
    stride = 1 << max(len(index) // max(len(wanted), 1), 1).bit_length() + 2
    below = np.searchsorted(index[stride - 1 :: stride].copy(), wanted) * stride
    while stride := stride // 2:
        below += (index.take(below + (stride - 1), mode="clip") < wanted) * stride
    return np.minimum(below, len(index))


def _index(sketches: Sketches, first: int) -> Indices:
    """Sorted entries, one for each sketch and table: the bucket in the high half, the sketch's number in the low."""
    flat = sketches.reshape(-1, LENGTH)
    entries = np.zeros((len(flat), _TABLES, 8), np.uint8)
    for batch in batches(len(flat), 512):
        signs = np.packbits(flat[batch].astype(np.float32) @ _DIRECTIONS > 0).reshape(-1, _TABLES, _BITS // 8)
        for byte in range(_BITS // 8):
            entries[batch, :, 4 + byte] = signs[..., byte]
    entries[..., 7] = np.arange(_TABLES)
    entries.view("<u4")[..., 0] = np.arange(first, first + len(flat))[:, None]
    index = entries.view("<i8").ravel()
    index.sort()
    return index


def _look_up(
    queries: Sketches, indexes: list[Indices], oriented: Sketches
) -> tuple[Indices, Indices, Indices, NDArray[np.bool_]]:
    """Each (query, look-alike) once, with its best score and whether a bucket they share was too full to read."""
    # A meeting is packed as: the query's crop, the indexed sketch (32 bits), and whether the bucket was overfull (1).
    asked = _index(queries, 0)
    buckets = asked & ~_LOW
    meetings = [np.empty(0, np.int64)]
    for index in filter(len, indexes):
        starts = _search(index, buckets)
        hits = np.flatnonzero(index.take(starts, mode="clip") & ~_LOW == buckets)
        starts = starts[hits]
        overfull = (index.take(starts + CROWD, mode="clip") & ~_LOW == buckets[hits]) & (starts + CROWD < len(index))
        sizes = np.where(overfull, 1, _search(index, buckets[hits] | _LOW) - starts)
        members = index[concatenated_ranges(starts, sizes)] & _LOW
        meetings.append(np.repeat((asked[hits] & _LOW) << 33 | overfull, sizes) | members << 1)
    met = np.sort(np.concatenate(meetings))
    met = met[run_starts(met)]
    crop, member = met >> 33, met >> 1 & _LOW
    score = np.empty(len(met), np.int64)
    crops, wholes = queries.reshape(-1, LENGTH).astype(np.float32), oriented.reshape(-1, LENGTH)
    for batch in batches(len(met), 2048):
        score[batch] = np.einsum(
            "ij,ij->i", crops.take(crop[batch], axis=0), wholes.take(member[batch], axis=0).astype(np.float32)
        )
    alike = np.flatnonzero(score >= _LEAST_SCORE)
    # Packed as: the query, the look-alike (32 bits), the score (15) and the same flag. The best of a pair sorts last.
    found = np.sort(
        (crop[alike] // len(CROPS) << 32 | member[alike] // ORIENTATIONS) << 16 | score[alike] << 1 | met[alike] & 1
    )
    runs = run_starts(found >> 16)
    best = np.maximum.reduceat(found, runs)
    return best >> 48, best >> 16 & _LOW, best >> 1 & 0x7FFF, np.maximum.reduceat(found & 1, runs) > 0


_SIDE = 14
_NEAREST = 2
_ROUNDS = 12
_MAYBE_IN, _SURELY_IN = 0.55 * SAME, 0.7 * SAME
# How far each way along one direction through a crowd the nearest are sought, which keeps the work linear.
_REACH = 4096


def crowd_pairs(
    fingerprints: Callable[[Indices], Bytes], sketches: Sketches, leaders: Indices, new_count: int
) -> Iterator[Indices]:
    """Arrays of pairs that join each crowd's new members together, and each existing member to the new ones."""
    for crowd, typical in _crowds(sketches, leaders):
        views = np.concatenate([_views(fingerprints, sketches, crowd[b], typical) for b in batches(len(crowd), 128)])
        along = views @ fixed_directions(_SIDE**2, 1)[:, 0]
        order = np.argsort(along, kind="stable")
        new, existing = order[crowd[order] < new_count], order[crowd[order] >= new_count]
        for seekers, sought in ((new, new), (new, existing), (existing, new)):
            places = np.arange(len(new)) if seekers is sought else np.searchsorted(along[sought], along[seekers])
            for batch in batches(len(seekers) if len(sought) else 0, 256):
                start = max(places[batch.start] - _REACH, 0)
                near = sought[start : places[batch.start] + _REACH]
                alike = views[seekers[batch]] @ views[near].T
                sides = [alike]
                if seekers is sought:
                    # Pairing everyone with someone before it leaves no tight group cut off from the rest.
                    ahead = np.arange(start, start + len(near)) - places[batch, None]
                    sides = [np.where(ahead < 0, alike, -np.inf), np.where(ahead > 0, alike, -np.inf)]
                for side in sides:
                    for row, column in _highest(side):
                        yield np.stack([crowd[seekers[batch][row]], crowd[near[column]]], axis=1)


def _crowds(sketches: Sketches, leaders: Indices) -> Iterator[tuple[Indices, int]]:
    """Each crowd's members, and the one that most of them follow."""
    followers = np.flatnonzero(leaders >= 0)
    roots = leaders = np.where(leaders >= 0, leaders, np.arange(len(leaders)))
    while not np.array_equal(roots, further := roots[roots]):
        roots = further
    following = np.bincount(leaders, minlength=len(leaders))
    members = followers[np.argsort(roots[followers], kind="stable")]
    for rest in np.split(members, run_starts(roots[members]))[1:]:
        # A chance likeness can chain two cameras together. They are parted with an overlap, which cuts no cluster.
        for rounds_left in reversed(range(_ROUNDS)):
            if len(rest) < 2:
                break
            typical = int(rest[following[rest].argmax()])
            scores = np.concatenate(
                [best_fit(sketches[rest[b]], sketches[[typical]])[0] for b in batches(len(rest), 1024)]
            )
            if not rounds_left:
                yield rest, typical
                break
            yield rest[scores >= _MAYBE_IN], typical
            rest = rest[scores < _SURELY_IN]


def _highest(scores: Floats) -> Iterator[tuple[Indices, Indices]]:
    rows = np.arange(len(scores))
    for _ in range(_NEAREST):
        best = scores.argmax(axis=1)
        real = np.isfinite(scores[rows, best])
        scores[rows, best] = -np.inf
        yield rows[real], best[real]


def _views(fingerprints: Callable[[Indices], Bytes], sketches: Sketches, members: Indices, typical: int) -> Floats:
    """The middle of the typical image's field of view as each member shows it, as vectors of one length."""
    references = np.full(len(members), typical)
    _, orientation, guess = best_fit(sketches[members], sketches[references])
    luma = orient(thumbnails(fingerprints(members))[0], orientation)
    reference = thumbnails(fingerprints(references))[0]
    windows = align(luma, reference, guess)
    views = resample(luma, seen_from(windows, part(WHOLE, 0.1)), _SIDE, blur=1.0).reshape(len(members), -1)
    views -= views.mean(axis=1, keepdims=True)
    # Whole numbers of this size keep dot products exact in float32.
    return np.asarray(np.rint(views * (4000 / (np.linalg.norm(views, axis=1, keepdims=True) + 0.01))), np.float32)
