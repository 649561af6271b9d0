import re

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mircaps_assess.view.words import WordIndex, parse

CAPTIONS = [
    " A red fire-engine, RUNNING.",
    "The engines are located near a fire",
    "Engine of a cat\N{RIGHT SINGLE QUOTATION MARK}s CAFÉ",
    "一辆红色的汽车",
    "",
    "A man sitting by a catcher of the Cardinals.",
    "The man's 'cars', as buses go",
    "Two men and some people",
]


def matching(captions, search, prefix=False):
    return np.flatnonzero(WordIndex(pa.array(captions, pa.string())).matching(parse(search, prefix=prefix))).tolist()


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        ("run", []),
        ("cat", [2]),
        ("car", [6]),
        ("bus", [6]),
        ("man's", [6]),
        ("man", [5, 6, 7]),
        ("person", [7]),
        ("a", [0, 1, 2, 5]),
        ("ENGINE fire", [0, 1]),
        ('"engine"', [0, 2]),
        ('"fire engine"', [0]),
        ("\N{LEFT DOUBLE QUOTATION MARK}fire engine\N{RIGHT DOUBLE QUOTATION MARK}", [0]),
        ('"fire engine', [0]),
        ("cat's café", [2]),
        ("红色", [3]),
        ("色红", []),
        ("zebra", []),
        ("(red.*", [0]),
    ],
)
def test_whole_words_match_with_their_plurals_and_quotes_make_a_phrase(search, expected):
    assert matching(CAPTIONS, search) == expected


@pytest.mark.parametrize(
    ("search", "expected"), [("red run", [0]), ("run red", []), ("run ", []), ('"run', []), ("fire-eng", [0])]
)
def test_only_the_word_being_typed_is_a_prefix(search, expected):
    assert matching(CAPTIONS, search, prefix=True) == expected


def test_no_captions_match_nothing():
    assert matching([], "a") == matching(["", "..."], "a") == []


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text(st.sampled_from("aB '\u2019\né汽\U0001f600") | st.characters(codec="utf-8")), max_size=5))
def test_every_caption_can_be_read_back(captions):
    index = WordIndex(pa.array(captions + [f"c{number} " * 2 for number in range(250)], pa.string()))

    assert [index[number] for number in range(len(captions))] == captions


def test_a_word_is_found_however_far_apart_its_captions_are():
    having = [0, 254, 509, 765, 1275, 1276, 4000]
    captions = ["A zebra, a zebra, yes." if number in having else "A car." for number in range(5000)]

    assert matching(captions, "zebra") == matching(captions, '"zebra yes"') == having


def test_captions_beyond_the_first_block_are_found():
    index = WordIndex(pa.array([f"Box {number}." for number in range(70_000)]))

    assert np.flatnonzero(index.matching(parse('"box 69999"'))).tolist() == [69_999]
    assert index[69_999] == "Box 69999."


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.text("abB ,", max_size=12), max_size=6),
    st.lists(st.text("ab", min_size=1, max_size=2), min_size=1, max_size=4),
    st.sampled_from([0, 1, 2]),
)
def test_agrees_with_a_regular_expression(captions, words, others):
    captions += [f"c{number}" for number in range(300)] * others  # with these, "ab" is stored as a rare word

    def having(*patterns):
        return [at for at, text in enumerate(captions) if all(re.search(each, text, re.I) for each in patterns)]

    assert matching(captions, " ".join(words)) == having(*(rf"\b{word}\b" for word in words))
    assert matching(captions, words[0], prefix=True) == having(rf"\b{words[0]}")
    assert matching(captions, f'"{" ".join(words)}"') == having(r"\b" + r"\W+".join(words) + r"\b")
