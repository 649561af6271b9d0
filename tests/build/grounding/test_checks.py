import json
import random

import pytest

from mircaps_build.captioning.recipe import load_recipe
from mircaps_build.engines import Reply
from mircaps_build.grounding.asking import Lexicon
from mircaps_build.grounding.image import GroundingImage, Instance
from mircaps_build.grounding.scenes.checks import Fault, check_scene, ids_in
from mircaps_build.grounding.scenes.prompts import read_sentences
from mircaps_build.grounding.scenes.writer import completed
from mircaps_core.images.files import ImageFile
from mircaps_core.spans import concatenated
from mircaps_core.text.cleanse import cleanse
from tests.build.grounding.stand_ins import scene_json

LEXICON = Lexicon(load_recipe())


def item(number, category, x, brief, more=""):
    return Instance(number, category, (x, 40, 10, 10), brief=brief, description=f"{brief} {more}".strip())


ITEMS = [
    item(1, "bus", 45, "A yellow bus."),
    item(2, "person", 5, "A man in a blue shirt.", "He wears a red cap."),
    item(3, "person", 85, "A man in a red coat."),
    item(4, "person", 50, "A woman with a bag."),
    item(5, "dog", 20, "A brown dog."),
]


def check(text, finish="stop"):
    checked = check_scene(read_sentences(Reply(text, finish)), ITEMS, 100, LEXICON)
    caption, spans = concatenated(checked.sentences)
    found = [(caption[start:end], *map(int, ids)) for start, end, ids in spans]
    return caption, found, [(finding.fault, finding.repaired) for finding in checked.findings]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[A yellow bus]<obj1> passes [two men]<obj2><obj3>.", [("A yellow bus", 1), ("two men", 2, 3)]),
        ("A yellow bus <obj1> passes a brown dog <obj5>.", [("A yellow bus", 1), ("a brown dog", 5)]),
        ("[A group of people]<obj2><obj3><obj4> waits.", [("A group of people", 2, 3, 4)]),
        ("[The vehicle]<obj1> is parked. [It]<obj1> has wide doors.", [("The vehicle", 1)]),
        ("[A man]<obj2> with a red cap waits.", [("A man", 2)]),
        ("[A man]<obj2> stands next to a red wall.", [("A man", 2)]),
        ("[A man]<obj3> stands to the left of a wall.", [("A man", 3)]),
        ("[A man]<obj3> has a ring on the left hand.", [("A man", 3)]),
        ("[A black and brown dog]<obj5> sleeps.", [("A black and brown dog", 5)]),
        ("[A man]<obj3> opens a blue umbrella.", [("A man", 3)]),
        ("[A man]<obj3> leans against the big blue door.", [("A man", 3)]),
        ("[A man and a woman]<obj2><obj4> are talking.", [("A man and a woman", 2, 4)]),
    ],
)
def test_right_links_are_left_alone(text, expected):
    assert check(text)[1:] == (expected, [])


@pytest.mark.parametrize(
    ("text", "expected", "fault"),
    [
        ("[A yellow bus]<obj9> waits here.", [("A yellow bus", 1)], Fault.UNKNOWN_ID),
        ("[A bus]<obj5> passes [a dog]<obj1>.", [("A bus", 1), ("a dog", 5)], Fault.WRONG_CATEGORY),
        ("[A woman]<obj1> is waiting.", [("A woman", 4)], Fault.WRONG_CATEGORY),
        ("[A man]<obj2> in a red coat greets a friend.", [("A man", 3)], Fault.SWAPPED),
        ("[A man in a blue shirt]<obj3> waits.", [("A man in a blue shirt", 2)], Fault.SWAPPED),
        ("On the left, [a man]<obj3> waits.", [("a man", 2)], Fault.SWAPPED),
        ("[A woman]<obj2> is waiting.", [("A woman", 4)], Fault.SWAPPED),
        ("[A man]<obj3> wears a blue top.", [("A man", 2)], Fault.SWAPPED),
        ("[A man]<obj3> buttons a blue shirt.", [("A man", 2)], Fault.SWAPPED),
        (
            "[A man]<obj2> in a red coat greets [a man]<obj3> in a blue shirt.",
            [("A man", 3), ("a man", 2)],
            Fault.SWAPPED,
        ),
        ("[A woman with a bag and a hat]<obj2><obj4> waits.", [("A woman with a bag and a hat", 4)], Fault.WRONG_COUNT),
        ("[A woman]<obj2><obj4> is waiting.", [("A woman", 4)], Fault.WRONG_COUNT),
    ],
)
def test_a_wrong_link_is_repaired_where_one_object_fits(text, expected, fault):
    _, found, findings = check(text)

    assert (found, set(findings)) == (expected, {(fault, True)})


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("[A cat]<obj9> sleeps here.", Fault.UNKNOWN_ID),
        ("[Another bus]<obj9> follows behind.", Fault.UNKNOWN_ID),
        ("[A man]<obj5> is waiting.", Fault.WRONG_CATEGORY),
        ("[A bus stop]<obj1> stands there.", Fault.WRONG_CATEGORY),
        ("[A hot dog]<obj5> lies there.", Fault.WRONG_CATEGORY),
        ("[A dog]<obj5> sleeps on the right.", Fault.SWAPPED),
        ("[Two women]<obj2><obj3> are talking.", Fault.SWAPPED),
        ("[Two men]<obj2><obj4> are talking.", Fault.SWAPPED),
        ("[A man]<obj2> in a red coat greets [another man]<obj3>.", Fault.SWAPPED),
        ("[Three men]<obj2><obj3> are talking.", Fault.WRONG_COUNT),
        ("[A bus]<obj1> waits at the kerb.", Fault.LOOP),
        ("[A dog]<obj5> barks and barks and barks and barks.", Fault.LOOP),
        ("[A dog]<obj5> is outlined in green.", Fault.MARKS),
        ("Object 5 is a dog.", Fault.MARKS),
        ("I cannot identify the people.", Fault.NO_SENTENCE),
    ],
)
def test_a_sentence_that_cannot_be_repaired_is_dropped(text, fault):
    assert check(f"[A bus]<obj1> waits at the kerb. {text}") == (
        ("A bus waits at the kerb.", [("A bus", 1)], [(fault, False)])
    )


def test_spans_slice_to_their_phrases_after_cleansing():
    as_json = scene_json(
        ("  a yellow  bus ,with **a dog** inside", ("a dog", [5]), ("A yellow bus", [1]), ("a cat", [2]))
    )
    as_text = "<think>Hm.</think>  [a yellow  bus]<obj1> ,with **[a dog]<obj5>** inside"

    for text in (as_json, f"```json\n{as_json}\n```", as_text):
        assert check(text) == ("A yellow bus, with a dog inside.", [("A yellow bus", 1), ("a dog", 5)], [])


def test_a_phrase_is_not_found_inside_a_longer_one_that_is_listed_after_it():
    text = scene_json(("A man with a scarf greets a man.", ("a man", [3]), ("A man with a scarf", [2])))

    assert check(text)[1:] == ([("A man with a scarf", 2), ("a man", 3)], [])


def test_a_plural_with_a_colour_does_not_take_in_a_look_alike_of_another():
    cars = [item(number, "car", 50, f"A {colour} car.") for number, colour in enumerate(["red", "blue", "red"], 1)]

    def faults(text):
        return [each.fault for each in check_scene(read_sentences(Reply(text, "stop")), cars, 100, LEXICON).findings]

    assert faults("[Two red cars]<obj1><obj2> are parked.") == [Fault.SWAPPED]
    assert faults("[Two red cars]<obj1><obj3> are parked.") == []
    assert faults("[Three red and blue cars]<obj1><obj2><obj3> are parked.") == []


def test_the_whole_sentences_of_a_cut_off_answer_are_kept():
    as_json = scene_json(("A bus waits here.", ("A bus", [1])), ("A dog sleeps here.", ("A dog", [5])))[:-25]

    for text in (as_json, "[A bus]<obj1> waits here. [A dog]<obj5> sleeps in"):
        assert check(text, "length")[:2] == ("A bus waits here.", [("A bus", 1)])


@pytest.mark.parametrize("seed", range(4))
def test_whatever_the_answer_every_span_is_a_phrase_that_names_its_objects(seed):
    rng, linked = random.Random(seed), 0
    phrases = ["a bus", "the man", "two men", "a red dog", "it", "woman", "", "...", "3", "é", "a cat's dog"]
    filler = [" waits. ", " waits near ", " waits here\n"] * 8
    filler += [". ", " ,", "[", "]", "<obj", ">", '"', " on the left ", "\\", "{", "İ "]
    for _ in range(150):
        mentions = [(rng.choice(phrases), rng.sample(range(7), rng.choice([0, 1, 1, 2]))) for _ in range(4)]
        plain = "".join(phrase + rng.choice(filler) for phrase, _ in mentions)
        marked = "".join(f"[{p}]{''.join(f'<obj{n}>' for n in ids)}{rng.choice(filler)}" for p, ids in mentions)
        for text in (marked, scene_json((plain, *mentions)), json.dumps({"text": plain, "mentions": mentions})):
            caption, found, _ = check(text)
            assert "<obj" not in caption
            for phrase, *numbers in found:
                assert phrase == phrase.strip()
                assert numbers and all(LEXICON.agrees(phrase, ITEMS[number - 1].category) for number in numbers)
            linked += len(found)
    assert linked > 20


def test_a_composed_crowd_names_every_object_by_a_phrase_that_agrees_with_it():
    rng = random.Random(0)
    categories = ["person", "skis", "smoke", "watercraft", "no helmet", "tv", "hot dog", "sheep", "other", "orange"]
    items = []
    for number in range(300):
        category = rng.choice(categories)
        brief = rng.choice([None, f"A small {LEXICON.name(category)} with {number} spots."])
        details = brief and f"{brief} The {LEXICON.name(category)} is near a wall."
        bbox = [rng.uniform(1, 400) for _ in range(4)]
        items.append(Instance(number, category, bbox, brief=brief, description=details))

    scene = completed(GroundingImage("p", "", ImageFile(""), 800, 800, items=items))

    assert len(ids_in([scene])) == 300
    assert scene.caption == cleanse(scene.caption)
    assert scene.caption.count("is near a wall.") == 15
    for start, end, ids in scene.spans:
        assert all(LEXICON.agrees(scene.caption[start:end], items[int(id_)].category) for id_ in ids)
