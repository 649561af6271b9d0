"""METEOR from exact and stem matches: Meteor 1.5's English formula, without its synonyms and paraphrase table.

Denkowski and Lavie, "Meteor Universal", 2014. `METEOR-2005` is Banerjee and Lavie's formula, which NLTK uses.
"""

# ruff: noqa: SIM905 (word lists read best as prose)

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import snowballstemmer

from mircaps_assess.evaluation.ngrams import Words
from mircaps_core.boxes import Floats
from mircaps_core.errors import MircapsError

# Each costs some 300 bytes. Two texts of 3,000 words have about a tenth of this.
MOST_WORD_PAIRS = 1_000_000

_ALPHA, _BETA, _GAMMA = 0.85, 0.2, 0.6
_CONTENT_WEIGHT, _STEM_WEIGHT = 0.75, 0.6
_FUNCTION_WORDS = frozenset(
    "a an the this that these those some all no not and or but if as than so of to in on at by for from with into "
    "about after over up out i we you he she it they his her its our their who which what when there is are was were "
    "be been has have had will would can could also more other one two 's -lrb- -rrb-".split()
)


class MeteorScores(NamedTuple):
    """A row for each candidate, against its best reference. Sums of the rows of `counts` go to `meteor`."""

    counts: Floats
    original: Floats


class _StemmedWords(NamedTuple):
    words: list[str]
    stems: list[str]
    weights: list[float]


def meteor_scores(candidates: Sequence[Words], references: Sequence[Sequence[Words]]) -> MeteorScores:
    stem = cache(snowballstemmer.stemmer("english").stemWord)

    def prepared(tokens: Words) -> _StemmedWords:
        words = " ".join(tokens).replace("-", " ").split()  # as Meteor's -norm does
        weights = [1 - _CONTENT_WEIGHT if word in _FUNCTION_WORDS else _CONTENT_WEIGHT for word in words]
        return _StemmedWords(words, list(map(stem, words)), weights)

    rows = []
    for tokens, own in zip(candidates, references, strict=True):
        candidate, places = prepared(tokens), dict[str, list[int]]()
        for at, word in enumerate(candidate.stems):
            places.setdefault(word, []).append(at)
        rows += [_counts(candidate, places, prepared(reference)) for reference in own]
    table = np.array(rows)
    owner = np.repeat(np.arange(len(candidates)), list(map(len, references)))
    first = np.flatnonzero(np.diff(owner, prepend=-1))
    counts, (matches, length, reference_length) = table[:, :6], table[:, 5:].T
    best = np.lexsort((-meteor(*counts.T)["METEOR"], owner))[first]
    chunks = np.maximum(counts[:, 4], 1)
    original = _share(matches, 0.9 * reference_length + 0.1 * length) * (1 - 0.5 * _share(chunks, matches) ** 3)
    return MeteorScores(counts[best], np.maximum.reduceat(original, first))


def meteor(*counts: Floats) -> dict[str, Floats]:
    matched, length, reference_matched, reference_length, chunks, matches = counts
    precision, recall = _share(matched, length), _share(reference_matched, reference_length)
    mean = _share(precision * recall, _ALPHA * precision + (1 - _ALPHA) * recall)
    return {"METEOR": mean * (1 - _GAMMA * _share(chunks, matches) ** _BETA)}


def _share(part: Any, total: Floats) -> Floats:
    share: Floats = part / np.where(total > 0, total, np.inf)
    return share


def _counts(candidate: _StemmedWords, places: dict[str, list[int]], reference: _StemmedWords) -> tuple[float, ...]:
    pairs = _aligned(candidate, places, reference)
    matched = reference_matched = 0.0
    for at, to in pairs:
        quality = 1 if candidate.words[at] == reference.words[to] else _STEM_WEIGHT
        matched += quality * candidate.weights[at]
        reference_matched += quality * reference.weights[to]
    chunks = sum((at - 1, to - 1) not in pairs for at, to in pairs)
    lengths = len(candidate.words), len(reference.words)
    if chunks == 1 and lengths == (len(pairs),) * 2:
        chunks = 0
    return matched, sum(candidate.weights), reference_matched, sum(reference.weights), chunks, len(pairs), *lengths


def _aligned(candidate: _StemmedWords, places: dict[str, list[int]], reference: _StemmedWords) -> set[tuple[int, int]]:
    """As many matches as can be, in few chunks: those in the longest runs first, then exact ones, then near ones."""
    if sum(len(places.get(stem, ())) for stem in reference.stems) > MOST_WORD_PAIRS:
        raise MircapsError(
            f"The caption {' '.join(candidate.words)[:40]!r}... and its reference repeat their words so often that "
            f"METEOR would weigh over {MOST_WORD_PAIRS:,} pairs of them, the limit. Shorten it."
        )
    possible = [(at, to) for to, stem in enumerate(reference.stems) for at in places.get(stem, ())]
    run: dict[tuple[int, int], int] = {}
    for at, to in possible:
        run[at, to] = run.get((at - 1, to - 1), 0) + 1
    for at, to in reversed(possible):
        run[at, to] = run.get((at + 1, to + 1), run[at, to])
    ranked = sorted((-run[at, to], candidate.words[at] != reference.words[to], abs(at - to), at, to) for at, to in run)
    pairs, taken, taken_in_reference = set(), set(), set()
    for *_, at, to in ranked:
        if at not in taken and to not in taken_in_reference:
            pairs.add((at, to))
            taken.add(at)
            taken_in_reference.add(to)
    return pairs
