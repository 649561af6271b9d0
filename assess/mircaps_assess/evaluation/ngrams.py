"""A caption's words as Stanford's PTB tokenizer gives them, and BLEU and CIDEr-D as pycocoevalcap computes them."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain, count
from typing import NamedTuple

import numpy as np

from mircaps_core.boxes import Floats
from mircaps_core.columns import Indices

_ABBREVIATIONS = "mr|mrs|ms|dr|prof|st|mt|ave|blvd|rd|jr|sr|inc|co|corp|ltd|vs|etc|ft"
_LETTERS = r"[^\W_]+"
_TOKEN = re.compile(
    rf"""(?:[a-z](?:\.[a-z])+\.|(?:{_ABBREVIATIONS})\.)(?!\w)
    | [a-z]\.(?=\s+[a-z0-9]) | no\.(?=\s?\d) | [a-z]+\.(?=[,;:]) | </?[a-z]+> | (?<![\w-])-\d+(?:\.\d+)?
    | (?:n't|'(?:s|re|ve|ll|d|m|n'|n|em|\d0s))(?!\w)
    | (?:\d*(?:[.,:]\d+)+(?:-{_LETTERS})*)
    | (?-i:[A-Z]+(?:\&[A-Z]+)+)
    | [a-z][a-z0-9]*(?:[.!?][a-z][a-z0-9]*)+
    | (?:[dol]'(?=\w\w))?{_LETTERS}(?:[-_/]{_LETTERS})*
    | [\#@][a-z]\w* | [!?]{{2,}} | \*+
    | [^\w\s.,:;!?'"`-]""",
    re.VERBOSE | re.IGNORECASE,
)
_NO_ABBREVIATION = "".join(rf"(?<!\b{word})" for word in _ABBREVIATIONS.split("|"))
# Most captions are only words and a full stop.
_PLAIN = re.compile(rf"[a-z0-9 ]*+(?:{_NO_ABBREVIATION}\.)?")
_TWO_WORDS = re.compile(r"\b(can(?=not\b)|(?:gon|wan)(?=na\b)|got(?=ta\b)|\w+(?=n't\b))", re.IGNORECASE)
_MAY_BE_TWO = re.compile("nn[oa]|otta|n't")
_SPELLINGS = str.maketrans(
    dict.fromkeys("\u2018\u2019", "'") | dict.fromkeys("\u201c\u201d\u2013\u2014\u2026", " ") | {"\xad": ""}
)
# COCO means to drop brackets, but looks for their names in capitals, after lower-casing.
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}

Words = Sequence[str]

_LONGEST = 4
_LENGTH_SIGMA = 6
# pycocoevalcap's guards against division by zero. They show in the sixth decimal of a small set's score.
_TINY, _SMALL = 1e-15, 1e-9


def tokenize(caption: str) -> list[str]:
    """Lower-case words without punctuation.

    >>> tokenize("The man's dog can't swim.")
    ['the', 'man', "'s", 'dog', 'ca', "n't", 'swim']
    """
    text = (caption if caption.isascii() else unicodedata.normalize("NFC", caption).translate(_SPELLINGS)).strip()
    if _MAY_BE_TWO.search(lower := text.lower()):
        lower = (text := _TWO_WORDS.sub(r"\1 ", text)).lower()
    if _PLAIN.fullmatch(lower):
        return lower.removesuffix(".").split()
    return [_BRACKETS.get(token) or token.lower() for token in _TOKEN.findall(text)]


def are_tokenized(captions: Sequence[str]) -> bool:
    """Whether these came out of the tokenizer. It leaves a rare word its full stop, which a second pass would take."""
    if any(caption != caption.lower() for caption in captions):
        return False
    changed = [(words, caption) for caption in captions if (words := tokenize(caption)) != caption.split()]
    only_stops = all(words == [word.rstrip(".") for word in caption.split()] for words, caption in changed)
    return only_stops and len(changed) * 1000 < len(captions)


class NgramScores(NamedTuple):
    """A row for each candidate. Sums of the rows of `bleu_counts` go to `bleu`."""

    bleu_counts: Floats
    cider: Floats


def ngram_scores(candidates: Sequence[Words], references: Sequence[Sequence[Words]]) -> NgramScores:
    """Every candidate has at least one reference. CIDEr-D weighs n-grams by their rarity among these references."""
    items = len(candidates)
    sentences = [*candidates, *chain.from_iterable(references)]
    per_item = np.fromiter(map(len, references), np.int64, items)
    item_of = np.concatenate([np.arange(items), np.repeat(np.arange(items), per_item)])
    lengths = np.fromiter(map(len, sentences), np.int64, len(sentences))
    correct, cosines = [], np.zeros(len(sentences))
    for gram, sentence, times in _counted_ngrams(sentences, lengths, item_of):
        # A group is one n-gram within one item. If its candidate has it, that entry comes first.
        item, in_reference = item_of[sentence], sentence >= items
        starts = (np.diff(gram, prepend=-1) != 0) | (np.diff(item, prepend=-1) != 0)
        first, group = np.flatnonzero(starts), np.cumsum(starts) - 1
        in_candidate = np.where(in_reference[first], 0, times[first])
        in_references = np.maximum.reduceat(times * in_reference, first)
        correct.append(np.bincount(item[first], np.minimum(in_candidate, in_references), items))
        rarity = np.log(items / np.maximum(1, np.bincount(gram[first], in_references > 0)))[gram]
        weight = times * rarity
        norms = np.sqrt(np.bincount(sentence, weight**2, len(sentences)))
        shared = np.bincount(sentence, np.minimum(in_candidate[group], times) * rarity * weight, len(sentences))
        both = norms * norms[item_of]
        cosines += shared / np.where(both > 0, both, 1)
    gap = lengths[items:] - lengths[item_of[items:]]
    # pycocoevalcap takes a sentence's length from its bigrams.
    bigrams = np.maximum(lengths - 1, 0)
    penalty = np.exp(-((bigrams - bigrams[item_of]) ** 2) / (2 * _LENGTH_SIGMA**2))
    cider = np.bincount(item_of[items:], (cosines * penalty)[items:]) * 10 / _LONGEST / per_item
    # The closest reference; of two, the shorter.
    closest = np.minimum.reduceat(2 * np.abs(gap) + (gap > 0), np.cumsum(per_item) - per_item)
    closest_length = lengths[:items] + closest // 2 * np.where(closest % 2, 1, -1)
    guessed = [np.maximum(lengths[:items] - n, 0) for n in range(_LONGEST)]
    return NgramScores(np.column_stack([closest_length, *guessed, *correct]).astype(np.float64), cider)


def bleu(reference_length: Floats, *counts: Floats) -> dict[str, Floats]:
    guessed, correct = np.array(counts[:_LONGEST]), np.array(counts[_LONGEST:])
    brevity = np.exp(np.minimum(0, 1 - (reference_length + _SMALL) / (guessed[0] + _TINY)))
    products = np.cumprod((correct + _TINY) / (guessed + _SMALL), axis=0)
    return {f"BLEU-{n}": product ** (1 / n) * brevity for n, product in enumerate(products, 1)}


def _counted_ngrams(
    sentences: Sequence[Words], lengths: Indices, item_of: Indices
) -> Iterator[tuple[Indices, Indices, Indices]]:
    """For each n: the n-gram, the sentence and how often it is there, sorted by n-gram, item and sentence."""
    order = np.argsort(item_of, kind="stable")
    flat = list(chain.from_iterable(map(sentences.__getitem__, order.tolist())))
    number_of = dict(zip(dict.fromkeys(flat), count()))
    words = np.fromiter(map(number_of.__getitem__, flat), np.int64, len(flat))
    sentence = np.repeat(order, lengths[order])
    left = np.repeat(np.cumsum(lengths[order]), lengths[order]) - np.arange(len(words))
    at, gram = np.arange(len(words)), np.zeros(len(words), np.int64)
    for n in range(_LONGEST):
        fits = left[at] > n
        at, gram = at[fits], gram[fits]
        keys = gram * len(number_of) + words[at + n]
        # Stable, so equal n-grams stay in the order of their sentences.
        by_key = np.argsort(keys, kind="stable")
        at, is_new = at[by_key], np.diff(keys[by_key], prepend=-1) != 0
        gram, own = np.cumsum(is_new) - 1, sentence[at]
        first = np.flatnonzero(is_new | (np.diff(own, prepend=-1) != 0))
        yield gram[first], own[first], np.diff(first, append=len(at))
