"""Caption search, in less memory than the captions themselves take.

A caption is cut into tokens: a word with the spaces and punctuation after it. So its text can be put together again.
A token's rank is its place among the tokens sorted by word, so a word, or a word's start, is a range of ranks.
"""

import re
import sys
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mircaps_core.columns import Indices, Mask, joined, numbers, texts
from mircaps_core.text.nouns import plural_of

_TERM = re.compile(r'["\u201c\u201d]([^"\u201c\u201d]*)["\u201c\u201d]?|([^\s"\u201c\u201d]+)')
_CURLY_APOSTROPHE = "\u2019"
# What a character is to a word. In a script without spaces, each character is one.
_GAP, _LETTER, _WORD = 0, 1, 2
_ASCII_KINDS = bytes(_LETTER if byte < 128 and chr(byte).isalnum() else _GAP for byte in range(256))
# So that a caption's number takes two bytes.
_CAPTIONS_PER_BLOCK = 1 << 16
# The code of every token but a block's most common ones.
_RARE = 255
_LONG_GAP = 255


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


class _Word(NamedTuple):
    """A word's tokens in one block: the codes of the common ones, and where the rare ones stand."""

    codes: list[int]
    rare: list[slice]


class _TokenBlock:
    """Most tokens are among a few common ones, and take a byte. The rare ones are listed apart, by rank."""

    def __init__(self, captions: pa.Array) -> None:
        tokens, starts = _tokens(captions)
        encoded = tokens.dictionary_encode()
        words = _words_of(encoded.dictionary)
        order = numbers(pc.sort_indices(words))
        self._spelled = encoded.dictionary.take(order)
        # A tuple, because the garbage collector would walk a list's millions of words in the middle of a request.
        self._words: tuple[str, ...] = tuple(map(sys.intern, words.take(order).to_pylist()))
        self._lengths, self._count = _compact(np.diff(starts)), len(captions)
        ranks = _compact(np.argsort(order))[numbers(encoded.indices)]
        places, counts = np.argsort(ranks, kind="stable"), np.bincount(ranks)
        owners = np.repeat(np.arange(self._count, dtype=np.uint16), self._lengths)[places]

        # The rank of each code.
        self._common: list[int] = sorted(np.argsort(-counts, kind="stable")[:_RARE].tolist())
        codes = np.full(len(order), _RARE, np.uint8)
        codes[self._common] = np.arange(len(self._common))
        self._codes, is_rare = codes[ranks], np.repeat(codes == _RARE, counts)
        self._rare_owners = owners[is_rare]
        self._rare_positions = _compact(places[is_rare] - starts[self._rare_owners])
        self._rare_starts = np.concatenate([[0], np.cumsum(counts * (codes == _RARE))]).astype(np.int32)

        # The captions that have each common token: a bit for every caption where that is smaller, or else gaps.
        ends, most = np.cumsum(counts), self._count // 8
        holders = (owners[ends[rank] - counts[rank] : ends[rank]] for rank in self._common)
        kept = [np.packbits(self._mask(own)) if len(own) > most else _gaps(own) for own in holders]
        self._has_bits: list[bool] = (counts[self._common] > most).tolist()
        self._holders, self._holder_starts = np.concatenate(kept), np.cumsum([0, *map(len, kept)])

    def text(self, number: int) -> str:
        codes = self._codes[self._lengths[:number].sum() :][: self._lengths[number]].tolist()
        ranks = [self._common[code] if code != _RARE else -1 for code in codes]
        for at in np.flatnonzero(self._rare_owners == number).astype(np.int32):
            ranks[self._rare_positions[at]] = int(self._rare_starts.searchsorted(at, "right")) - 1
        return "".join(self._spelled[rank].as_py() for rank in ranks)[:-1]

    def ranks(self, spellings: Iterable[str], prefix: bool = False) -> tuple[range, ...]:
        found, after = [], "\U0010ffff" if prefix else "\0"
        for word in spellings:
            start = bisect_left(self._words, word)
            if start < len(self._words) and self._words[start] < word + after:
                found.append(range(start, bisect_left(self._words, word + after, start)))
        return tuple(found)

    def matching(self, terms: Sequence[Term]) -> Mask:
        ranked = [[*map(self.ranks, words[:-1]), self.ranks(words[-1], prefix)] for words, prefix in terms]
        if not all(map(all, ranked)):
            return np.zeros(self._count, bool)
        words = {ranks: self._word(ranks) for term in ranked for ranks in term}
        chosen = reduce(np.logical_and, map(self._having, words.values()))
        for term in ranked:
            if len(term) > 1 and chosen.any():
                chosen &= self._mask(self._with_phrase(np.flatnonzero(chosen), [words[ranks] for ranks in term]))
        return chosen

    def _word(self, ranks: Sequence[range]) -> _Word:
        common, starts = self._common, self._rare_starts
        codes = [code for own in ranks for code in range(bisect_left(common, own.start), bisect_left(common, own.stop))]
        return _Word(codes, [slice(starts[own.start], starts[own.stop]) for own in ranks])

    def _mask(self, captions: NDArray[np.integer]) -> Mask:
        mask = np.zeros(self._count, bool)
        mask[captions.astype(np.intp, copy=False)] = True
        return mask

    def _having(self, word: _Word) -> Mask:
        having = np.zeros(self._count, bool)
        for rare in word.rare:
            if rare.start < rare.stop:
                having[self._rare_owners[rare]] = True
        for code in word.codes:
            holders = self._holders[self._holder_starts[code] : self._holder_starts[code + 1]]
            if self._has_bits[code]:
                having |= np.unpackbits(holders, count=self._count).view(bool)
            else:
                having[holders.cumsum(dtype=np.intp)[holders != _LONG_GAP]] = True
        return having

    def _with_phrase(self, captions: Indices, phrase: list[_Word]) -> Indices:
        """Of these captions, at least those in which the words follow each other, and no others."""
        ends = self._lengths.cumsum(dtype=np.int32)
        last, steps = max(0, len(self._codes) - len(phrase) + 1), list(enumerate(phrase))
        if len(captions) > self._count // 16:  # then comparing every token is quicker than picking some
            first, second = (self._everywhere(word, ends) for word in phrase[:2])
            places, steps = np.flatnonzero(first[:last] & second[1 : last + 1]), steps[2:]
        else:
            counts = self._lengths[captions].astype(np.intp)
            places = np.arange(counts.sum()) + np.repeat(ends[captions] - counts.cumsum(), counts)
            places = places[: places.searchsorted(last)]
        for step, word in steps:
            is_own = np.zeros(_RARE + 1, bool)
            is_own[word.codes] = True
            fitting = is_own.take(self._codes[step:].take(places))
            if len(places) and len(rare := self._rare_places(word, ends) - step):
                at = places[:-1].searchsorted(rare)
                fitting[at[places[at] == rare]] = True
            places = places[fitting]
        owners = ends.searchsorted(places.astype(np.int32), "right")
        return owners[places + len(phrase) <= ends[owners]]

    def _rare_places(self, word: _Word, ends: NDArray[np.int32]) -> Indices:
        owners = np.concatenate([self._rare_owners[rare] for rare in word.rare]).astype(np.intp)
        positions = np.concatenate([self._rare_positions[rare] for rare in word.rare])
        places: Indices = ends[owners].astype(np.intp) - self._lengths[owners] + positions
        return places

    def _everywhere(self, word: _Word, ends: NDArray[np.int32]) -> Mask:
        """Which tokens are the word."""
        masks = (self._codes == code for code in word.codes)
        found: Mask = reduce(np.logical_or, masks) if word.codes else np.zeros(len(self._codes), bool)
        found[self._rare_places(word, ends)] = True
        return found


def _compact(values: Indices) -> NDArray[np.unsignedinteger]:
    return values.astype(np.min_scalar_type(values.max(initial=0)))


def _gaps(ascending: NDArray[np.uint16]) -> NDArray[np.uint8]:
    """Each number as its distance from the one before, after as many `_LONG_GAP`s as that takes."""
    long_ones, rest = np.divmod(np.diff(ascending, prepend=np.uint16(0)), _LONG_GAP)
    ends = (long_ones + 1).cumsum()
    gaps = np.full(ends[-1], _LONG_GAP, np.uint8)
    gaps[ends - 1] = rest
    return gaps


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
