# ruff: noqa: SIM905

import random
import re

import numpy as np
import pytest

from mircaps_core import masks
from mircaps_core.text.cleanse import cleanse
from mircaps_core.text.compose import MOST_OBJECTS, complete, compose
from mircaps_core.text.linking import Composition, SceneObject, Span

WIDTH, HEIGHT = 600, 300
NAMES = {
    "person": "person|people",
    "bus": "bus|buses",
    "sheep": "sheep",
    "skis": "skis",
    "smoke": "smoke",
    "wine glass": "wine glass|wine glasses",
    "船": "“船”",
    "helmet": "helmet|helmets",
}
CAPTIONS = [
    "A red {}.",
    "The {} is waiting.",
    "The {} has a stripe.",
    "A {} stop sign.",
    "Two hands hold a map. It is torn!",
    'A {} with a sign saying "GO"',
    "THE {} IS OLD",
    "It links to https://example.org/x",
    "一只狗",
    "NA",
    "Blue",
]
OPENINGS = [[], [], ["A day."], ["A person waits by a bus."], ["Two buses pass some sheep."]]
NUMBERS = "two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen".split()


def thing(category, bbox=(10, 120, 60, 60), *captions, name=None, mask=None):
    """`mask` is a rectangle; True for the box itself."""
    counts = None
    if mask:
        x, y, width, height = bbox if mask is True else mask
        counts = masks.encode_window(np.ones((height, width), bool), x, y, (HEIGHT, WIDTH))["counts"]
    return SceneObject(name or f"{category}@{bbox}", category, bbox, captions, counts)


def said(opening, *objects):
    return compose(WIDTH, HEIGHT, [opening] if opening else [], objects).caption.removeprefix(opening).strip()


def phrases(composition):
    return [composition.caption[start:end] for start, end, _ in composition.spans]


@pytest.fixture(scope="module")
def scenes():
    rng, made = random.Random(0), []
    for _ in range(1200):
        objects = []
        for index in range(rng.choice([1, 2, 3, 5, 10, 15, 40])):
            category = rng.choice(list(NAMES))
            width, height = (rng.uniform(0.01, 1) ** 2 * side for side in (WIDTH, HEIGHT))
            bbox = (rng.uniform(0, WIDTH - width), rng.uniform(0, HEIGHT - height), width, height)
            if category == "helmet" and objects and objects[-1].category == "person":
                x, y, width, height = objects[-1].bbox
                bbox = (x + width / 4, y, width / 2, height / 6)
            captions = [cleanse(text.format(category)) for text in rng.sample(CAPTIONS, rng.choice([0, 0, 0, 1, 3]))]
            objects.append(thing(category, bbox, *captions, name=str(index)))
        opening = rng.choice(OPENINGS)
        made.append(({item.region_id: item for item in objects}, *compose(WIDTH, HEIGHT, opening, objects)))
    return made


def clauses(caption, spans):
    """Each clause in lower case, and the spans of its subjects: without an anchor, and without what they carry."""
    for clause in re.finditer(r"(?:(?!, and )[^.!])+", caption):
        inside = [span for span in spans if clause.start() <= span.start < clause.end()]
        carried = re.search(r"(?:wearing|holding) ", clause[0])
        until = clause.start() + carried.start() if carried else clause.end()
        yield clause[0].lower(), [span for span in inside if span.start < until]


def corners(item):
    x, y, width, height = item.bbox
    return x, y, x + width, y + height


def test_a_paragraph_opens_with_the_image_caption_and_refers_back_to_it():
    objects = [
        thing("bus", (200, 80, 200, 140), "A red bus.", "The bus is parked at a stop."),
        thing("person", (450, 120, 30, 80), "A man in a long coat."),
        thing("bird", (10, 10, 20, 20)),
        thing("bird", (50, 10, 20, 20)),
    ]

    result = compose(WIDTH, HEIGHT, ["NA", "A bus in a quiet street."], objects)

    assert result.caption == (
        "A bus in a quiet street. The red bus is in the centre. It is parked at a stop. "
        "To the right of the bus is a man in a long coat. Two birds are at the top left."
    )
    assert phrases(result) == ["A bus", "The red bus", "the bus", "a man", "Two birds"]


def test_the_subjects_of_the_opening_are_not_introduced_again():
    cat, person = thing("cat", (20, 200, 550, 90)), thing("person", (400, 20, 190, 260))
    assert said("A man sleeping with his cat next to him.", cat, person) == (
        "The man is on the right, and the cat stretches across the bottom."
    )


def test_a_pair_is_referred_back_to_by_what_both_are():
    people = [thing("person", (x, 100, 50, 100)) for x in (10, 80)]
    assert said("A man and a woman are waiting.", *people) == "The two people are on the left."


def test_a_description_does_not_repeat_the_opening():
    tv = thing("tv", (10, 120, 60, 60), "A TV. The TV stands on a wooden shelf. It has a black frame.")
    assert said("A TV stands on a wooden shelf.", tv) == "The TV is on the left. It has a black frame."


def test_an_object_keeps_the_openings_name_in_every_sentence():
    person = thing("person", (10, 120, 60, 60), "A person. The person has a beard.")
    assert said("A man waits.", person) == "The man is on the left. The man has a beard."


def test_a_later_caption_opens_only_if_it_alone_can_be_linked_and_stands_alone():
    bus = [thing("bus")]
    assert compose(WIDTH, HEIGHT, ["A street.", "A bus waits."], bus).caption.startswith("A bus waits. ")
    assert compose(WIDTH, HEIGHT, ["A street.", "The bus is red."], bus).caption.startswith("A street. ")


@pytest.mark.parametrize(
    "caption",
    [
        "The largest person without vest takes up about a tenth of the scene.",
        "The people take up most of the scene.",
        "It is mostly grey.",
        "NA",
    ],
)
def test_a_paragraph_opens_with_what_the_image_shows(caption):
    objects = [thing("person", (x, 100, 50, 150)) for x in (10, 80)] + [thing("car", (450, 120, 60, 40), "A red car.")]
    assert compose(WIDTH, HEIGHT, [caption], objects).caption == (
        "The image shows two people and a red car. The people are on the left, and the car is on the right."
    )


@pytest.mark.parametrize(
    ("category", "one", "two"),
    [
        ("person", "a person", "two people"),
        ("sheep", "a sheep", "two sheep"),
        ("skis", "a pair of skis", "two pairs of skis"),
        ("smoke", "a patch of smoke", "two patches of smoke"),
        ("fire", "a fire", "two fires"),
        ("aircraft", "an aircraft", "two aircraft"),
        ("watercraft", "a boat", "two boats"),
        ("bus", "a bus", "two buses"),
        ("wine glass", "a wine glass", "two wine glasses"),
        ("bulk carrier", "a bulk carrier", "two bulk carriers"),
        ("bird of prey", "a bird of prey", "two birds of prey"),
        ("traffic_light", "a traffic light", "two traffic lights"),
        ("knife", "a knife", "two knives"),
        ("ferry", "a ferry", "two ferries"),
        ("umbrella", "an umbrella", "two umbrellas"),
        ("utility pole", "a utility pole", "two utility poles"),
        ("suv", "an suv", "two suvs"),
        ("no helmet", "an object labelled “no helmet”", "two objects labelled “no helmet”"),
        ("pájaro", "an object labelled “pájaro”", "two objects labelled “pájaro”"),
    ],
)
def test_categories_get_their_article_and_plural(category, one, two):
    pair = [thing(category, name="1"), thing(category, name="2")]

    assert phrases(compose(WIDTH, HEIGHT, [], pair[:1]))[0].lower() == one
    assert phrases(compose(WIDTH, HEIGHT, [], pair))[0].lower() == two


@pytest.mark.parametrize(
    ("category", "caption", "ending"),
    [
        ("bus", "An orange bus.", " is an orange bus."),
        ("bus", "The red bus is parked.", ", a red bus is parked."),
        ("bus", "The bus has a ladder.", " is a bus that has a ladder."),
        ("bus", "It has a ladder.", " is a bus that has a ladder."),
        ("bus", "A bus with two ladders.", " is a bus with two ladders."),
        ("bus", "A bus with a ladder swerves.", ", a bus with a ladder swerves."),
        ("bus", "The image shows a small bus on a road.", " is a small bus on a road."),
        ("bus", "A bus stop is hiding it.", " is a bus: a bus stop is hiding it."),
        ("bus", "A red bus. The bus is in the centre of the image. It is old.", " is a red bus. It is old."),
        ("watercraft", "A boat is moving through the water.", ", a boat is moving through the water."),
        ("person", "A young woman in a coat.", " is a young woman in a coat."),
        ("person without vest", "A worker carrying a plank.", " is a worker carrying a plank."),
        ("aircraft", "A white Boeing 737-800 is landing.", ", a white Boeing 737-800 is landing."),
        ("aircraft", "The aircraft is white.", " is an aircraft that is white."),
        ("bird", "A Black footed Albatross floats on the sea.", ", a Black footed Albatross floats on the sea."),
        ("smoke", "Thick grey smoke rises from a roof.", ", thick grey smoke rises from a roof."),
        ("fire", "Orange flames in dry grass.", " are orange flames in dry grass."),
        ("helmet", "A man wearing a yellow hard hat.", " is a yellow hard hat."),
    ],
)
def test_an_object_gets_its_captions_name_once(category, caption, ending):
    assert said("A day.", thing(category, (8, 120, 60, 60), caption)) == "On the left" + ending


def test_a_place_within_the_crop_is_not_claimed_of_the_image():
    bus = thing("bus", (10, 120, 60, 60), "A bus in the centre of the image.", "A red bus.")
    assert said("A day.", bus) == "On the left is a red bus."


def test_on_in_and_holding_rest_on_masks_and_not_on_boxes():
    table, bowl = ("dining table", (100, 150, 400, 150)), ("bowl", (120, 160, 100, 60))
    apple, cup = ("apple", (150, 170, 20, 20)), ("cup", (400, 160, 30, 40))
    person, phone = ("person", (500, 0, 100, 140)), ("cell phone", (505, 60, 20, 20))
    scene = table, bowl, apple, cup, person, phone

    touching = said("A day.", *(thing(*each, mask=True) for each in scene))
    narrow = {table: (230, 220, 200, 80), bowl: (180, 160, 40, 60), person: (540, 0, 60, 140)}
    apart = said("A day.", *(thing(*each, mask=narrow.get(each, True)) for each in scene))

    assert re.search(
        "a table, with a cup on it.*a person, carrying a cell phone.*a bowl, with an apple in it", touching
    )
    for caption in (apart, said("A day.", *(thing(*each) for each in scene))):
        assert not re.search("on it|in it|carrying", caption)


def test_what_lies_in_one_of_several_is_not_said_of_all():
    bowls = [thing("bowl", (x, 120, 50, 50), mask=True) for x in (10, 70, 130)]
    apple = thing("apple", (20, 130, 20, 20), mask=True)
    assert said("A day.", *bowls, apple) == "On the left are three bowls, with an apple in one of them."


def test_people_wear_their_helmets_and_their_heads_are_no_objects_beside_them():
    people = [thing("person", (x, 100, 40, 120)) for x in (10, 70, 130)]
    heads = [thing("head", (x + 10, 100, 20, 20)) for x in (10, 70, 130)]
    helmets = [thing("helmet", (x + 10, 98, 20, 12)) for x in (10, 70)]
    assert said("A day.", *people, *heads, *helmets) == "On the left are three people, two of them wearing helmets."


def test_a_models_paragraph_is_completed_with_what_it_left_out():
    cars = [thing("car", (x, 120, 60, 60), name=str(x)) for x in (10, 500)]
    result = complete(WIDTH, HEIGHT, Composition("A car waits.", [Span(0, 5, ["10"])]), cars)
    assert (phrases(result), result.spans[1].region_ids) == (["A car", "Another car"], ["500"])


def test_a_caption_shared_by_two_objects_is_said_once():
    objects = [thing("car", (x, 10, 50, 50), "The car is parked.") for x in (10, 500)]
    assert compose(WIDTH, HEIGHT, [], objects).caption.count("parked") == 1


def test_large_central_and_captioned_objects_are_chosen():
    large = [thing("car", (10 * index, 100, 80, 80)) for index in range(MOST_OBJECTS - 2)]
    central, corner = thing("dog", (280, 130, 40, 40)), thing("dog", (0, 0, 42, 42))
    captioned, plain = thing("cat", (280, 130, 35, 35), "A grey cat."), thing("cat", (280, 130, 37, 37))

    result = compose(WIDTH, HEIGHT, [], [plain, corner, captioned, central, *large])

    linked = {region_id for span in result.spans for region_id in span.region_ids}
    assert linked == {item.region_id for item in [*large, central, captioned]}


def test_spans_name_their_objects_and_never_overlap(scenes):
    for objects, caption, spans in scenes:
        assert caption == cleanse(caption)
        assert len({region_id for span in spans for region_id in span.region_ids}) == min(len(objects), MOST_OBJECTS)
        previous_end = 0
        for start, end, region_ids in spans:
            (category,) = {objects[region_id].category for region_id in region_ids}
            assert previous_end <= start < end
            assert re.fullmatch(rf"(?:\w.* )?(?:{NAMES[category]})", caption[start:end], re.I), caption
            previous_end = end


def test_counts_are_right_and_hedged_when_objects_were_left_out(scenes):
    hedges = 0
    for objects, caption, spans in scenes:
        linked = {region_id for span in spans for region_id in span.region_ids}
        cut = {item.category for item in objects.values() if item.region_id not in linked}
        for start, end, region_ids in spans:
            first = caption[start:end].lower().split()[0]
            if first in NUMBERS:
                assert len(region_ids) == NUMBERS.index(first) + 2
                hedged = caption[:start].lower().endswith("at least ")
                assert hedged or not start or objects[region_ids[0]].category not in cut
                hedges += hedged
            elif first in ("a", "an", "another", "one", "this"):
                assert len(region_ids) == 1
    assert hedges > 20


def test_every_relation_holds_for_every_member_of_its_phrases(scenes):
    def level(box, anchor, axis):
        return anchor[axis] <= (box[axis] + box[axis + 2]) / 2 <= anchor[axis + 2]

    holds = {
        "to the left of": lambda box, anchor: box[2] <= anchor[0] and level(box, anchor, 1),
        "to the right of": lambda box, anchor: box[0] >= anchor[2] and level(box, anchor, 1),
        "above": lambda box, anchor: box[3] <= anchor[1] and level(box, anchor, 0),
        "below": lambda box, anchor: box[1] >= anchor[3] and level(box, anchor, 0),
    }
    checked = set()
    for objects, caption, spans in scenes:
        for clause, named in clauses(caption, spans):
            if match := re.search("|".join(holds), clause):
                (anchor,), members = named[0].region_ids, [name for span in named[1:] for name in span.region_ids]
                assert all(holds[match[0]](corners(objects[name]), corners(objects[anchor])) for name in members)
                # The reader knows which one is meant: it was named before, and no other of its kind was.
                before = {name for span in spans if span.start < named[0].start for name in span.region_ids}
                assert {name for name in before if objects[name].category == objects[anchor].category} == {anchor}
                checked.add((match[0], len(members) > 1))
    assert len(checked) == 2 * len(holds)


def test_whatever_is_worn_lies_on_as_many_people_as_are_said_to_wear_it(scenes):
    worn = 0
    for objects, caption, spans in scenes:
        for match in re.finditer(r"(?:(\w+) of them )?wearing (?:at least )?", caption):
            at = [span.start for span in spans].index(match.end())
            people = {name: corners(objects[name]) for name in spans[at - 1].region_ids}
            wearers = set()
            for left, top, right, bottom in (corners(objects[name]) for name in spans[at].region_ids):
                x, y = (left + right) / 2, (top + bottom) / 2
                own = {
                    n for n, box in people.items() if box[0] < x < box[2] and box[1] <= y <= (3 * box[1] + box[3]) / 4
                }
                assert own
                wearers |= own
            assert len(wearers) >= (["one", *NUMBERS].index(match[1]) + 1 if match[1] else len(people))
            worn += 1
    assert worn > 20


def test_every_place_holds_for_every_box(scenes):
    holds = {
        r"(?:on the|top|bottom) left(?! and)|left half": lambda x, y, _: x < 0.5,
        r"(?:on the|top|bottom) right|right half": lambda x, y, _: x > 0.5,
        r"the top|upper part": lambda x, y, _: y < 1 / 3,
        r"the bottom|lower part": lambda x, y, _: y > 2 / 3,
        r"in the centre": lambda x, y, _: 1 / 3 <= x <= 2 / 3 and 1 / 3 <= y <= 2 / 3,
        r"across the middle": lambda x, y, _: 1 / 3 <= y <= 2 / 3,
        r"down the middle": lambda x, y, _: 1 / 3 <= x <= 2 / 3,
        r"left and right": lambda x, y, _: not 1 / 3 < x < 2 / 3,
        r"left and centre": lambda x, y, _: x <= 2 / 3,
        r"centre and right": lambda x, y, _: x >= 1 / 3,
        r"most of the frame": lambda x, y, share: share > 0.5,
    }
    checked = set()
    for objects, caption, spans in scenes:
        for clause, named in clauses(caption, spans):
            for pattern in (pattern for pattern in holds if re.search(pattern, clause)):
                for x, y, width, height in (objects[name].bbox for span in named for name in span.region_ids):
                    share = width * height / WIDTH / HEIGHT
                    assert holds[pattern]((x + width / 2) / WIDTH, (y + height / 2) / HEIGHT, share), clause
                    checked.add(pattern)
    assert checked == set(holds)
