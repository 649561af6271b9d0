# ruff: noqa: SIM905

import random

import pytest

from mircaps_core.text.cleanse import cleanse
from mircaps_core.text.linking import SceneObject, link


def linked(text, *objects):
    """Each object is its category, and maybe its side in pixels, its left edge and its caption."""
    boxes = []
    for number, each in enumerate(objects):
        category, side, left, *captions = (
            (*each, *(None, 50, 275)[len(each) :]) if type(each) is tuple else (each, 50, 275)
        )
        boxes.append(SceneObject(str(number), category, (left, 0, side, side), captions))
    return {text[start:end]: "".join(ids) for start, end, ids in link(text, boxes, 600).spans}


@pytest.mark.parametrize(
    ("text", "objects", "links"),
    [
        ("A man sleeping with his cat next to him.", ["person", "cat"], {"A man": "0", "his cat": "1"}),
        ("Two red and white buses wait.", ["bus", "bus"], {"Two red and white buses": "01"}),
        ("A man and a woman on skis.", ["person", "person", "skis"], {"A man and a woman": "01", "skis": "2"}),
        ("A herd of sheep grazing.", ["sheep"] * 3, {"A herd of sheep": "012"}),
        (
            "A plume of thick smoke rises over flames.",
            ["smoke", "fire"],
            {"A plume of thick smoke": "0", "flames": "1"},
        ),
        ("A baby elephant and a passenger jet.", ["person", "elephant"], {"A baby elephant": "1"}),
        ("A scarlet tanager perches on a twig.", ["bird"], {"A scarlet tanager": "0"}),
        ("A man eats pizza.", ["pizza"], {"pizza": "0"}),
        ("A Boeing 747 on a runway.", ["aircraft"], {"A Boeing 747": "0"}),
        ("A ferry at sea. The ferry is white.", ["watercraft"], {"A ferry": "0", "The ferry": "0"}),
        ("A man throws a ball.", [("person", 20), ("person", 90)], {"A man": "1"}),
        ("A car on the left waits.", [("car", 50, 500), ("car", 50, 20)], {"A car": "1"}),
        ("A red car waits.", [("car", 50, 0, "A blue car."), ("car", 50, 99, "A red car.")], {"A red car": "1"}),
    ],
)
def test_a_phrase_is_linked_where_its_boxes_are_certain(text, objects, links):
    assert linked(text, *objects) == links


@pytest.mark.parametrize(
    ("text", "objects"),
    [
        ("A man waits.", ["person", "person"]),
        ("Two buses wait.", ["bus"] * 3),
        ("Three buses wait.", ["bus"] * 2),
        ("Some women wait.", ["person"] * 3),
        ("People wait.", [("person", 90), ("person", 9)]),
        ("A man watches a boy.", [("person", 90), ("person", 20)]),
        ("A man watches a boy.", ["person"]),
        ("A man in the distance.", [("person", 90), ("person", 20)]),
        ("A man waits.", [("person", 90, 0), ("person", 20)]),
        ("A man waits.", [("person", 90, 250, "A woman."), ("person", 20)]),
        ("A red car waits.", [("car", 50, 0, "A red car."), "car"]),
        ("A car waits.", ["car", ("truck", 200)]),
        ("A bike leans on a wall.", ["bicycle", "motorcycle"]),
        ("A bus on the left.", [("bus", 50, 500)]),
        ("A bus stop beside the train tracks.", ["bus", "train"]),
        ("A hot dog and a teddy bear.", ["dog", "bear"]),
        ("An orange and white cat.", ["orange"]),
        ("The man skis down a hill.", ["skis"]),
        ("A road with no cars.", ["car", "car"]),
        ("A worker without a helmet.", ["helmet"]),
        ("A toy car by a statue of a horse.", ["car", "horse"]),
    ],
)
def test_a_doubtful_phrase_is_left_unlinked(text, objects):
    assert linked(text, *objects) == {}


def test_spans_of_any_text_are_whole_words_in_order():
    rng, found = random.Random(0), 0
    words = (
        "a the two of and pair group red, man men bus buses hot dog skis İ is on left . , ! 3 smoke's “x” no".split()
    )
    objects = [SceneObject(name, name, (0, 0, 9, 9), ()) for name in ("person", "bus", "hot dog", "skis", "no bus")]
    for _ in range(3000):
        text, done = cleanse(" ".join(rng.choices(words, k=rng.randint(1, 9)))), 0
        for start, end, _ in link(text, objects, 600).spans:
            assert done <= start < end and not text[start - 1 : start].strip() and not text[end : end + 1].isalnum()
            done, found = end, found + 1
    assert found > 300
