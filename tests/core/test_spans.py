import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mircaps_core import masks
from mircaps_core.errors import MircapsError
from mircaps_core.spans import cleansed, from_denseworld, from_glamm, glamm_masks, to_denseworld, to_glamm
from mircaps_core.text.linking import Composition, Span

IDS = ["bus", "dog", "ann", "bob"]


def row_of(*pieces):
    """A piece is text, or a phrase and its ids."""
    caption, spans = "", {"start": [], "end": [], "region_ids": []}
    for piece in pieces:
        if not isinstance(piece, str):
            piece, ids = piece
            for name, value in zip(spans, (len(caption), len(caption + piece), ids), strict=True):
                spans[name].append(value)
        caption += piece
    return {"caption": caption, "spans": spans}


def with_objects(row, **columns):
    return row | {"objects": {"region_id": IDS, **columns}}


STREET = row_of(("A red bus", ["bus"]), " waits beside ", ("two cyclists", ["ann", "bob"]), ".")


def test_a_row_becomes_each_papers_text_and_comes_back():
    denseworld, glamm = to_denseworld(with_objects(STREET)), to_glamm(STREET)

    assert denseworld == "A red bus <obj0> waits beside two cyclists <obj2><obj3>."
    assert glamm.text == "<p> A red bus </p> [SEG] waits beside <p> two cyclists </p> [SEG]."
    assert from_denseworld(denseworld, IDS) == from_glamm(*glamm) == STREET


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("It rains on a tall, red and white bus <obj0>.", "a tall, red and white bus"),
        ("It is dark. Buses<obj0>, <obj1> wait.", "Buses"),
        ("A street with trees and parked buses <obj0>.", "parked buses"),
        ("Here stand 40 people <obj0>.", "40 people"),
    ],
)
def test_a_phrase_without_brackets_begins_where_its_noun_phrase_does(text, phrase):
    row = from_denseworld(text, IDS)

    assert row["caption"][row["spans"]["start"][0] : row["spans"]["end"][0]] == phrase


texts = st.lists(st.sampled_from(["a", " ", "bus", "<obj1>", "[", "]", "\\", "<p>", "</p>", "[SEG]", "é.", ","]))
phrases = texts.map(lambda parts: "".join(parts).strip()).filter(lambda phrase: phrase.strip(", "))
linked = st.tuples(phrases, st.lists(st.sampled_from(IDS), min_size=1, unique=True))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(texts.map("".join) | linked, max_size=5))
def test_any_caption_survives_the_round_trip_even_one_that_looks_tagged(pieces):
    row = row_of(*pieces)

    assert from_denseworld(to_denseworld(with_objects(row), brackets=True), IDS) == row
    assert from_glamm(*to_glamm(row)) == row
    assert from_denseworld(to_denseworld(with_objects(row)), IDS)["caption"] == row["caption"]


def test_each_seg_gets_the_union_of_its_objects_masks():
    ann, bob = masks.encode(np.eye(2)), masks.encode(np.eye(2)[::-1])

    assert glamm_masks(with_objects(STREET, mask=[None, None, ann, bob])) == [None, masks.encode(np.ones((2, 2)))]


def test_tags_that_do_not_match_the_objects_are_refused():
    with pytest.raises(MircapsError, match="<obj4>"):
        from_denseworld("A bus <obj4>.", IDS)
    with pytest.raises(MircapsError, match="1 phrase of"):
        from_glamm("<p> A bus </p> [SEG].", [])


def test_spans_follow_their_words_through_cleansing():
    raw = "-  a  red bus ,near a DC-10"

    caption, spans = cleansed(Composition(raw, [Span(2, 14, ["bus"]), Span(14, 15, ["x"]), Span(20, 27, ["dc"])]))

    assert [caption[start:end] for start, end, _ in spans] == ["A red bus", "a DC-10"]
