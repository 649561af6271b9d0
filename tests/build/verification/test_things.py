import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mircaps_build.verification.chair import Chair, ChairScore
from mircaps_build.verification.things import things_in, without_clause_about

WORDS = ["a", "the", "is", "no", "red", "and", "with", "cat", "'s", "light", ",", "(", '"', "é", "3"]


@pytest.mark.parametrize(
    ("sentence", "things"),
    [
        ("A man rides a black and white horse past parked cars.", ["man", "horse", "cars"]),
        (
            "The setting is a living room with a TV, dining table, and chairs.",
            ["living room", "tv", "dining table", "chairs"],
        ),
        ("The bus is red and orange and appears well-maintained.", ["bus"]),
        ("An orange lies in the foreground of the image.", ["orange"]),
        ("There are no people or dogs, but there is smoke.", ["smoke"]),
        ('The woman\'s sign says "free zebras".', ["woman", "sign"]),
        ("A group of people holding a theodolite.", ["people", "theodolite"]),
    ],
)
def test_things_are_found(sentence, things):
    assert things_in(sentence) == things


@pytest.mark.parametrize(
    ("sentence", "rest"),
    [
        ("A man is standing next to a zebra.", "A man is standing."),
        ("The yard has a shed, a tree, and a zebra.", "The yard has a shed and a tree."),
        ("A man with a hat is leading a zebra.", "A man with a hat."),
        ("A man with a beard, wearing a green shirt, is near a zebra.", "A man with a beard, wearing a green shirt."),
        ("A man is leading a black and white zebra.", None),
        ("A man is looking at a zebra.", None),
        ("A zebra is standing next to a man.", None),
    ],
)
def test_only_a_whole_closing_clause_is_cut(sentence, rest):
    assert without_clause_about(sentence, "zebra") == rest


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=4)))
def test_any_text_gives_distinct_things_and_cuts_that_shorten(words):
    sentence = " ".join(words)
    things = things_in(sentence)

    assert all(things)
    assert len(set(things)) == len(things)
    assert all(len(without_clause_about(sentence, thing) or "") < len(sentence) for thing in things)


def test_chair_counts_mentions_against_labels_and_references():
    chair = Chair()
    present = {"p": chair.present(["person"], ["Two kids with hot dogs."])}
    captions = {"p": ["A woman eats a hot dog.", "Men and a baby elephant by knives.", "It is sunny."]}

    score = chair.score(captions, present)

    assert score == ChairScore(captions=3, hallucinating_captions=1, mentions=5, hallucinated_mentions=2)
    assert (score.chair_i, score.chair_s) == (2 / 5, 1 / 3)
