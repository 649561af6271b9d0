"""Suggest pairs within a crowd: hundreds of look-alikes, such as the frames of one fixed camera.

Sketches cannot tell such images apart, and checking every pair would never end. So each is aligned once, with a
typical member, and paired with those nearest to it in that common frame.
"""

from collections.abc import Callable, Iterator

import numpy as np

from mircaps_core.columns import Indices
from mircaps_core.images.duplicate_check import align
from mircaps_core.images.duplicate_index import run_starts
from mircaps_core.images.duplicate_sketches import SAME, Sketches, best_fit, fixed_directions
from mircaps_core.images.duplicate_thumbnails import (
    WHOLE,
    Bytes,
    Floats,
    batches,
    orient,
    part,
    resample,
    seen_from,
    thumbnails,
)

_SIDE = 14
_NEAREST = 2
_ROUNDS = 12
_MAYBE_IN, _SURELY_IN = 0.55 * SAME, 0.7 * SAME
# How far each way along one direction through a crowd the nearest are sought, which keeps the work linear.
_REACH = 4096


def crowd_pairs(
    fingerprints: Callable[[Indices], Bytes], sketches: Sketches, leaders: Indices, new_count: int
) -> Iterator[Indices]:
    """Arrays of pairs that join each crowd's new members together, and each held member to the new ones."""
    for crowd, typical in _crowds(sketches, leaders):
        views = np.concatenate([_views(fingerprints, sketches, crowd[b], typical) for b in batches(len(crowd), 128)])
        along = views @ fixed_directions(_SIDE**2, 1)[:, 0]
        order = np.argsort(along, kind="stable")
        new, held = order[crowd[order] < new_count], order[crowd[order] >= new_count]
        for seekers, sought in ((new, new), (new, held), (held, new)):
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
