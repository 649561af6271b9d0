"""Caption search, in less memory than the captions themselves take.

A caption is cut into tokens: a word with the spaces and punctuation after it. Each token is stored as its rank among
the tokens sorted by word. So the text can be put together again, and a word, or a word's start, is a range of ranks.
"""

import re
import sys
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mircaps_core.columns import Indices, Mask, joined, numbers, offsets_of, texts
from mircaps_core.text.nouns import plural_of

_TERM = re.compile(r'["\u201c\u201d]([^"\u201c\u201d]*)["\u201c\u201d]?|([^\s"\u201c\u201d]+)')
_CURLY_APOSTROPHE = "\u2019"
# What a character is to a word. In a script without spaces, each character is one.
_GAP, _LETTER, _WORD = 0, 1, 2
_ASCII_KINDS = bytes(_LETTER if byte < 128 and chr(byte).isalnum() else _GAP for byte in range(256))
# So that a caption's number takes two bytes.
_CAPTIONS_PER_BLOCK = 1 << 16


class Term(NamedTuple):
    """Words that must follow each other, each in any of its spellings. With `prefix`, the last is a word's start."""

    words: tuple[tuple[str, ...], ...]
    prefix: bool = False


def parse(search: str, *, prefix: bool = False) -> tuple[Term, ...]:
    """`red "fire engine"` has two terms. A caption matches if it has them all. `prefix` is for a last, bare word."""
    terms = []
    for match in _TERM.finditer(search):
        quoted, bare = match.groups()
        words = [(word,) for word in _words_of(_tokens(texts([quoted or bare or ""]))[0]).to_pylist() if word]
        if words and bare and prefix and match.end() == len(search):
            terms.append(Term(tuple(words), prefix=True))
        elif words:
            terms.append(Term((*words[:-1], _spellings(words[-1][0]) if bare else words[-1])))
    return tuple(terms)


def _spellings(word: str) -> tuple[str, ...]:
    """The word, its plurals and its possessives. "as" and "his" are no plurals."""
    nouns = {word, word + "s", plural_of(word)} if len(word) > 2 and word.isalpha() else {word}
    return tuple(sorted(nouns | {f"{noun}'s" for noun in nouns}))


class WordIndex:
    """Some captions, and which of them have each word."""

    def __init__(self, captions: pa.Array) -> None:
        starts = range(0, len(captions), _CAPTIONS_PER_BLOCK)
        self._blocks = [_TokenBlock(captions.slice(start, _CAPTIONS_PER_BLOCK)) for start in starts]

    def __getitem__(self, number: int) -> str:
        block, place = divmod(number, _CAPTIONS_PER_BLOCK)
        return self._blocks[block].text(place)

    def has(self, spellings: Iterable[str]) -> bool:
        return any(block.ranks(spellings) for block in self._blocks)

    def matching(self, terms: Sequence[Term]) -> Mask:
        """Which captions have every term."""
        return np.concatenate([np.zeros(0, bool), *(block.matching(terms) for block in self._blocks)])


class _TokenBlock:
    def __init__(self, captions: pa.Array) -> None:
        tokens, starts = _tokens(captions)
        encoded = tokens.dictionary_encode()
        words = _words_of(encoded.dictionary)
        order = numbers(pc.sort_indices(words))
        self._spelled = encoded.dictionary.take(order)
        self._words: list[str] = list(map(sys.intern, words.take(order).to_pylist()))
        self._ranks = ranks = np.argsort(order).astype(np.min_scalar_type(len(order))).take(numbers(encoded.indices))
        self._starts, self._count = starts.astype(np.int32), len(captions)
        # The captions that have each token: a bit for every caption where that is smaller, and else their numbers.
        holders = np.repeat(np.arange(self._count, dtype=np.uint16), np.diff(starts))[np.argsort(ranks, kind="stable")]
        ends = offsets_of(ranks, len(order))
        counts = np.diff(ends)
        is_common = counts > max(self._count // 16, 1)
        self._common: list[int] = np.flatnonzero(is_common).tolist()
        self._bits = np.array([np.packbits(self._mask(holders[ends[at] : ends[at + 1]])) for at in self._common])
        self._holders = holders[np.repeat(~is_common, counts)]
        self._holder_starts = np.concatenate([[0], np.cumsum(counts * ~is_common)]).astype(np.int32)

    def text(self, number: int) -> str:
        ranks = self._ranks[self._starts[number] : self._starts[number + 1]]
        return "".join(self._spelled.take(ranks).to_pylist())[:-1]

    def ranks(self, spellings: Iterable[str], prefix: bool = False) -> list[range]:
        found, after = [], "\U0010ffff" if prefix else "\0"
        for word in spellings:
            start = bisect_left(self._words, word)
            if start < len(self._words) and self._words[start] < word + after:
                found.append(range(start, bisect_left(self._words, word + after, start)))
        return found

    def matching(self, terms: Sequence[Term]) -> Mask:
        ranked = [[*map(self.ranks, words[:-1]), self.ranks(words[-1], prefix)] for words, prefix in terms]
        if not all(map(all, ranked)):
            return np.zeros(self._count, bool)
        chosen = np.ones(self._count, bool)
        for word in {tuple(word) for term in ranked for word in term}:
            chosen &= self._having(word)
        for term in ranked:
            if len(term) > 1 and chosen.any():
                chosen &= self._mask(self._with_phrase(np.flatnonzero(chosen), term))
        return chosen

    def _mask(self, captions: NDArray[np.integer]) -> Mask:
        mask = np.zeros(self._count, bool)
        mask[captions.astype(np.intp)] = True
        return mask

    def _having(self, word: Sequence[range]) -> Mask:
        starts = self._holder_starts
        having = self._mask(np.concatenate([self._holders[starts[ranks.start] : starts[ranks.stop]] for ranks in word]))
        for ranks in word:
            for at in range(bisect_left(self._common, ranks.start), bisect_left(self._common, ranks.stop)):
                having |= np.unpackbits(self._bits[at], count=self._count).view(bool)
        return having

    def _with_phrase(self, captions: Indices, phrase: list[list[range]]) -> Indices:
        """Of these captions, at least those in which the words follow each other, and no others."""
        last = len(self._ranks) - len(phrase) + 1
        if len(captions) > self._count // 20:  # then comparing every token is quicker than picking some
            fitting = _among(self._ranks[: max(last, 0)], phrase[0])
            for step, word in enumerate(phrase[1:], 1):
                fitting &= _among(self._ranks[step : step + len(fitting)], word)
            places = np.flatnonzero(fitting)
        else:
            starts = self._starts[captions]
            counts = self._starts[captions + 1] - starts
            places = np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
            places = places[places < last]
            for step, word in enumerate(phrase):
                places = places[_among(self._ranks[places + step], word)]
        ends = np.searchsorted(self._starts, places.astype(np.int32), "right")
        return ends[places + len(phrase) <= self._starts[ends]] - 1


def _among(ranks: NDArray[np.unsignedinteger], word: Sequence[range]) -> Mask:
    kind = ranks.dtype.type
    # The subtraction wraps around, so one comparison checks both ends.
    first, *others = (ranks == kind(own[0]) if len(own) == 1 else ranks - kind(own[0]) < len(own) for own in word)
    for other in others:
        first |= other
    return np.asarray(first)


def _tokens(captions: pa.Array) -> tuple[pa.Array, Indices]:
    """The tokens of all captions, and where each caption's start. A line break is added to each caption's last."""
    _, offset_buffer, text = joined(captions, "\n").buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(captions) + 1)
    kinds = _kinds(text[: offsets[-1]].to_pybytes())
    is_start = np.ones(len(kinds) + 1, bool)
    np.greater(kinds[1:], kinds[:-1] & _LETTER, out=is_start[1:-1])
    is_start[offsets] = True
    starts = np.flatnonzero(is_start).astype(np.int32)
    tokens = pa.Array.from_buffers(pa.string(), len(starts) - 1, [None, pa.py_buffer(starts), text])
    return tokens, np.searchsorted(starts, offsets)


def _kinds(text: bytes) -> NDArray[np.uint8]:
    """What each byte of UTF-8 is to a word. An apostrophe between letters is one of them."""
    data, kinds = np.frombuffer(text, np.uint8), np.frombuffer(bytearray(text.translate(_ASCII_KINDS)), np.uint8)
    apostrophes = [(np.flatnonzero(data == ord("'")), 1)]
    if not text.isascii():
        foreign = np.flatnonzero(data > 127)
        is_first = data[foreign] >= 0xC0
        codes = np.frombuffer(data[foreign].tobytes().decode().encode("utf-32-le"), np.uint32)
        distinct, which = np.unique(codes, return_inverse=True)
        characters = texts(list(map(chr, distinct.tolist())))
        is_letter, is_word = (
            numbers(pc.match_substring_regex(characters, pattern))[which]
            for pattern in (r"[\pL\pN\pM]", r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]")
        )
        kinds[foreign] = (is_letter & ~is_word)[np.cumsum(is_first) - 1]
        kinds[foreign[is_first][is_letter & is_word]] = _WORD
        apostrophes.append((foreign[is_first][codes == ord(_CURLY_APOSTROPHE)], 3))
    for places, length in apostrophes:
        inside = places[(kinds[places - 1] == _LETTER) & (kinds[places + length] == _LETTER)]
        kinds[inside[:, None] + np.arange(length)] = _LETTER
    return kinds


def _words_of(tokens: pa.Array) -> pa.Array:
    words = pc.replace_substring_regex(tokens, r"[^\pL\pN\pM]+$", "", max_replacements=1)
    return pc.replace_substring(pc.utf8_lower(words), _CURLY_APOSTROPHE, "'")
