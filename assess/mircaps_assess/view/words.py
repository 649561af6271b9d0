"""Caption search. Each word is stored as its rank in a sorted vocabulary, so a word's start is a range of numbers."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mircaps_core.columns import Indices, numbers, offsets_of, texts

# Lower case for ASCII letters, and a space for the rest of ASCII but digits. Other bytes stay.
_ASCII_LOWERED = bytes(
    byte if byte > 127 else ord(chr(byte).lower() if chr(byte).isalnum() else " ") for byte in range(256)
)
_TERM = re.compile(r'["\u201c\u201d]([^"\u201c\u201d]*)["\u201c\u201d]?|([^\s"\u201c\u201d]+)')


class Term(NamedTuple):
    """Words that must follow each other. Unless it was quoted, the last one need only be a word's start."""

    words: list[str]
    whole: bool


def parse(search: str) -> list[Term]:
    """`red "fire engine"` has two terms. A caption matches if it has them all."""
    found = _TERM.findall(search)
    words = _words(texts([quoted or bare for quoted, bare in found])).to_pylist()
    terms = (Term([word for word in own if word], not bare) for own, (_, bare) in zip(words, found, strict=True))
    return [term for term in terms if term.words]


class WordIndex:
    """The words of some captions."""

    def __init__(self, captions: pa.Array) -> None:
        split = _words(captions)
        encoded = split.flatten().dictionary_encode()
        order = numbers(pc.sort_indices(encoded.dictionary))
        self._vocabulary: list[str] = encoded.dictionary.take(order).to_pylist()
        ranks = np.argsort(order).astype(np.min_scalar_type(len(order)))
        words, starts = ranks[numbers(encoded.indices)], numbers(split.offsets)
        if self._vocabulary[:1] == [""]:
            # Splitting leaves an empty word where a caption starts or ends with a space.
            words, starts = words[words > 0], starts - np.searchsorted(np.flatnonzero(words == 0), starts)
        self._words, self._starts, self._count = words, starts.astype(np.int32), len(captions)
        # The captions that hold each word, one word after another.
        numbered = np.arange(self._count, dtype=np.min_scalar_type(self._count))
        self._holders = np.repeat(numbered, np.diff(starts))[np.argsort(words, kind="stable")]
        self._holder_starts = offsets_of(words, len(order)).astype(np.int32)

    def matching(self, terms: Sequence[Term]) -> Indices:
        """The numbers of the captions that have every term."""
        ranked = [
            [*(self._ranks(word, whole=True) for word in words[:-1]), self._ranks(words[-1], whole=whole)]
            for words, whole in terms
        ]
        chosen = np.ones(self._count, bool)
        for ranks in {ranks for term in ranked for ranks in term}:
            having = np.zeros_like(chosen)
            having[
                self._holders[self._holder_starts[ranks.start] : self._holder_starts[ranks.stop]].astype(np.intp)
            ] = True
            chosen &= having
        captions = np.flatnonzero(chosen)
        for term in ranked:
            if len(term) > 1:
                captions = self._with_phrase(captions, term)
        return captions

    def _with_phrase(self, captions: Indices, phrase: list[range]) -> Indices:
        """Those of these captions in which words of these ranks follow each other."""
        starts = self._starts[captions]
        counts = (self._starts[captions + 1] - starts - len(phrase) + 1).clip(0)
        owners = np.repeat(captions, counts)
        places = np.arange(len(owners)) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
        for step, ranks in enumerate(phrase):
            words = self._words[places + step]
            fitting = np.flatnonzero((words >= ranks.start) & (words < ranks.stop))
            owners, places = owners[fitting], places[fitting]
        return owners[np.diff(owners, prepend=-1) > 0]

    def _ranks(self, word: str, *, whole: bool) -> range:
        end = word + ("\0" if whole else "\U0010ffff")
        return range(bisect_left(self._vocabulary, word), bisect_left(self._vocabulary, end))


def _words(captions: pa.Array) -> pa.Array:
    """A list of words in lower case for each caption. Where a script has no spaces, each character is a word."""
    if (foreign := pc.invert(pc.string_is_ascii(captions))).true_count:
        own = pc.replace_substring_regex(pc.utf8_lower(captions.filter(foreign)), r"[^\pL\pN\pM]+", " ")
        own = pc.replace_substring_regex(own, r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]", r" \0 ")
        captions = pc.replace_with_mask(captions, foreign, own)
    valid, offsets, data = captions.buffers()
    lowered = pa.py_buffer((data.to_pybytes() if data else b"").translate(_ASCII_LOWERED))
    captions = pa.Array.from_buffers(pa.string(), len(captions), [valid, offsets, lowered], offset=captions.offset)
    return pc.ascii_split_whitespace(captions)
