# ruff: noqa: RUF001, SIM905

import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mircaps_core.text.cleanse import cleanse, cleanse_all

REPAIRS = {
    " a  dog\ton a\u00a0sofa \n": "A dog on a sofa.",
    "\ufeffa dog\x00 runs": "A dog runs.",
    "A cat lies beside it .": "A cat lies beside it.",
    "A cup full of tea..": "A cup full of tea.",
    "Two buses go down a street,": "Two buses go down a street.",
    "a red,white ,and blue flag ;": "A red, white, and blue flag.",
    "A cup, And a plate,, on a tray,.": "A cup, and a plate, on a tray.",
    "what a jump !!!": "What a jump!",
    "a dog runs. it is brown.The sky is blue": "A dog runs. It is brown. The sky is blue.",
    "- a bus ( red ) -": "A bus (red).",
    "an A340-200 of the U.S. Navy": "An A340-200 of the U.S. Navy.",
    'a sign that says "STOP"': 'A sign that says "STOP".',
    "TWO PEOPLE RIDING HORSES ": "Two people riding horses.",
    "AN A340-200 AND A BMW SUV NEAR A MAN'S CAFÉ. IT IS WET": "An A340-200 and a BMW SUV near a man's café. It is wet.",
    'A SIGN THAT SAYS "NO ENTRY"': 'A sign that says "NO ENTRY".',
    "U.S. NAVY SHIP": "U.S. Navy ship.",
    "RED CAR": "Red car.",
    "a dog runs..;..": "A dog runs.",
    "élan of a skier": "Élan of a skier.",
    "iPhone on a desk": "iPhone on a desk.",
    "e.g. a bus": "e.g. a bus.",
    "a sign reading 停止 on a pole": "A sign reading 停止 on a pole.",
    'a sign says " closed . "': 'A sign says "closed."',
    'a " stop " sign and a “ slow , please ! ”': 'A "stop" sign and a “slow, please!”',
    "it says ' closed . '": "It says 'closed.'",
    'a 12 " pizza and a 14 " pie': 'A 12 " pizza and a 14 " pie.',
    " . , ": "",
    "": "",
}
SOUND = [
    "An A340-200 at 10:30, 3.5 m from 1,000 people.",
    "A vehicle, e.g. a bus, in St. Louis.",
    "A tower approx. two storeys high, with cars, vans, etc., near it.",
    "A .50 calibre gun and a 3 : 2 frame.",
    "It waits... and waits . . . then leaves...",
    "A poster for https://example.org/a,b?x=1..2",
    "A banner with www.example.org/A,b on it.",
    'A sign says "slow ,children.. the end!"',
    "A sign says 'STOP ,NOW' to a dog's owner.",
    "KLM BOEING 747.",
    "Is it a bird?!",
    "一只狗 在草地上",
    "собака бежит по траве",
    "КРАСНЫЙ АВТОБУС НА УЛИЦЕ",
    "سگ می\u200cدود در پارک",
    *["0034309", "NA", "null", "None", "N/A", "A340-200"],
]

PIECES = [
    *"a A an the The THE it dog DOG RUNS And iPhone U.S. e.g. St. 3.5 1,000 7 NA SUV é É ß ǆ İ ª 犬 собака".split(),
    *"http://x.org/a www. WWW.X ... .. — … 。 “ ” ‘ ’ ° \x01 \u200b \u00a0".split(" "),
    *",.;:!?\"'()-*_\n\t",
    *" " * 20,
]
messy_text = st.lists(st.sampled_from(PIECES), max_size=14).map("".join) | st.text(max_size=20)
seeded = settings(max_examples=200, derandomize=True, deadline=None)


@pytest.mark.parametrize(("text", "expected"), REPAIRS.items())
def test_spaces_punctuation_and_capitals_are_repaired(text, expected):
    assert cleanse(text) == expected
    assert cleanse_all(pa.array([text])).to_pylist() == [expected]


@pytest.mark.parametrize("text", SOUND)
def test_sound_text_is_untouched(text):
    assert cleanse(text) == text
    assert cleanse_all(pa.array([text])).to_pylist() == [text]


@seeded
@given(st.lists(messy_text, max_size=10))
def test_cleansing_twice_changes_nothing_more(texts):
    once = [cleanse(text) for text in texts]
    assert [cleanse(text) for text in once] == once


@seeded
@given(messy_text)
def test_no_letter_or_digit_is_lost(text):
    def content(value):
        return [character for character in value.upper().casefold() if character.isalnum()]

    assert content(cleanse(text)) == content(text)


@seeded
@given(st.lists(messy_text, max_size=10))
def test_a_column_is_cleansed_like_its_cells(texts):
    assert cleanse_all(pa.array(texts, pa.string())).to_pylist() == [cleanse(text) for text in texts]


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
def test_chunks_slices_and_nulls_keep_their_order_and_the_input_is_unchanged(kind):
    column = pa.chunked_array([["skipped", "a dog.", None], [], ["a  cat", "a bus."]], kind).slice(1)

    result = cleanse_all(column)

    assert result.type == pa.string()
    assert result.to_pylist() == ["A dog.", None, "A cat.", "A bus."]
    assert column.to_pylist() == ["a dog.", None, "a  cat", "a bus."]


@pytest.mark.parametrize("unit", [" ,", ". ", "a-", "“", ' "a', " 'a", "www.", "( ", "- ", "AB "])
def test_long_repetitive_text_is_cleansed(unit):
    result = cleanse("a dog " + unit * 50_000 + " runs")
    assert result.startswith("A dog")
    assert result.lower().endswith("runs.")


def test_real_captions_become_sentences(shared_data):
    captions = [row["caption"] for row in json.loads((shared_data / "coco/captions.json").read_text())["annotations"]]

    cleansed = cleanse_all(pa.array(captions)).to_pylist()

    assert cleansed == [cleanse(caption) for caption in captions]
    for caption in cleansed:
        assert caption[0].isupper() and not caption.isupper()
        assert caption[-1] == "." and caption[-2].isalpha()
        assert "  " not in caption
