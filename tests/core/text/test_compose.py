# ruff: noqa: SIM905

import random
import re

import pytest

from mircaps_core.text.cleanse import cleanse
from mircaps_core.text.compose import MOST_OBJECTS, SceneObject, compose

WIDTH, HEIGHT = 600, 300
NAMES = {
    "person": "person|people",
    "bus": "bus|buses",
    "sheep": "sheep",
    "skis": "skis",
    "smoke": "smoke",
    "wine glass": "wine glass|wine glasses",
    "船": "“船”",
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
NUMBERS = "two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen".split()


def thing(category, bbox=(10, 120, 60, 60), *captions, name=None):
    return SceneObject(name or f"{category}@{bbox}", category, bbox, captions)


def phrases(composition):
    return [composition.caption[start:end] for start, end, _ in composition.spans]


def random_scenes():
    rng = random.Random(0)
    for _ in range(600):
        objects = []
        for index in range(rng.choice([1, 2, 3, 5, 10, 15, 40])):
            category = rng.choice(list(NAMES))
            width, height = (rng.uniform(0.01, 1) ** 2 * side for side in (WIDTH, HEIGHT))
            bbox = (rng.uniform(0, WIDTH - width), rng.uniform(0, HEIGHT - height), width, height)
            captions = [cleanse(text.format(category)) for text in rng.sample(CAPTIONS, rng.choice([0, 0, 1, 3]))]
            objects.append(thing(category, bbox, *captions, name=str(index)))
        yield {item.region_id: item for item in objects}, compose(WIDTH, HEIGHT, rng.choice([[], ["A day."]]), objects)


def corners(item):
    x, y, width, height = item.bbox
    return x, y, x + width, y + height


def test_a_paragraph_opens_with_the_image_caption_and_weaves_in_the_regions():
    objects = [
        thing("bus", (200, 80, 200, 140), "A red bus.", "The bus is parked at a stop."),
        thing("person", (450, 120, 30, 80), "A man in a long coat."),
        thing("bird", (10, 10, 20, 20)),
        thing("bird", (50, 10, 20, 20)),
    ]

    result = compose(WIDTH, HEIGHT, ["NA", "A quiet street."], objects)

    assert result.caption == (
        "A quiet street. In the centre of the image there is a red bus. It is parked at a stop. "
        "To the right of the bus is a person, a man in a long coat. At the top left are two birds."
    )
    assert phrases(result) == ["a red bus", "the bus", "a person", "two birds"]


@pytest.mark.parametrize(
    ("category", "one", "two"),
    [
        ("person", "a person", "two people"),
        ("sheep", "a sheep", "two sheep"),
        ("skis", "a pair of skis", "two pairs of skis"),
        ("smoke", "a patch of smoke", "two patches of smoke"),
        ("fire", "a fire", "two fires"),
        ("aircraft", "an aircraft", "two aircraft"),
        ("watercraft", "a watercraft", "two watercraft"),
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
    ("caption", "ending"),
    [
        ("An orange bus.", " is an orange bus."),
        ("The red bus is parked.", ", a red bus is parked."),
        ("The bus has a ladder.", " is a bus that has a ladder."),
        ("A bus with two ladders.", " is a bus with two ladders."),
        ("A bus with a ladder swerves.", ", a bus with a ladder swerves."),
        ("The image shows a small bus on a road.", " is a small bus on a road."),
        ("A bus stop is hiding it.", " is a bus: a bus stop is hiding it."),
        ("London traffic surrounds it.", " is a bus: London traffic surrounds it."),
    ],
)
def test_fragments_and_sentences_both_continue_the_clause(caption, ending):
    result = compose(WIDTH, HEIGHT, [], [thing("bus", (8, 120, 60, 60), caption)])
    assert result.caption == "On the left of the image" + ending


def test_a_place_within_the_crop_is_not_claimed_of_the_image():
    bus = thing("bus", (10, 120, 60, 60), "A bus in the centre of the image.", "A red bus.")
    assert compose(WIDTH, HEIGHT, [], [bus]).caption == "On the left of the image is a red bus."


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


def test_spans_name_their_objects_and_never_overlap():
    for objects, (caption, spans) in random_scenes():
        assert caption == cleanse(caption)
        assert len({region_id for span in spans for region_id in span.region_ids}) == min(len(objects), MOST_OBJECTS)
        previous_end = 0
        for start, end, region_ids in spans:
            (category,) = {objects[region_id].category for region_id in region_ids}
            assert previous_end <= start < end
            assert re.fullmatch(rf"\w.* (?:{NAMES[category]})", caption[start:end])
            previous_end = end


def test_counts_are_right_and_hedged_when_objects_were_left_out():
    hedges = 0
    for objects, (caption, spans) in random_scenes():
        linked = {region_id for span in spans for region_id in span.region_ids}
        cut = {item.category for item in objects.values() if item.region_id not in linked}
        for start, _, region_ids in spans:
            if len(region_ids) > 1:
                hedged = caption[:start].lower().endswith("at least ")
                assert caption[start:].lower().startswith(NUMBERS[len(region_ids) - 2] + " ")
                assert hedged == (objects[region_ids[0]].category in cut)
                hedges += hedged
    assert hedges > 20


def test_every_relation_holds_for_every_box():
    holds = {
        "to the left of": lambda box, anchor: box[2] <= anchor[0],
        "to the right of": lambda box, anchor: box[0] >= anchor[2],
        "above": lambda box, anchor: box[3] <= anchor[1],
        "below": lambda box, anchor: box[1] >= anchor[3],
        "overlapping": lambda box, anchor: all(box[i] < anchor[i + 2] and anchor[i] < box[i + 2] for i in (0, 1)),
    }
    checked = set()
    for objects, (caption, spans) in random_scenes():
        for match in re.finditer(f"({'|'.join(holds)}) ", caption.lower()):
            index = [span.start for span in spans].index(match.end())
            (anchor,) = spans[index].region_ids
            for region_id in spans[index + 1].region_ids:
                assert holds[match[1]](corners(objects[region_id]), corners(objects[anchor]))
            if caption[match.end() :].startswith("the "):
                assert [item.category for item in objects.values()].count(objects[anchor].category) == 1
            checked.add(match[1])
    assert checked == set(holds)


def test_every_place_holds_for_every_centre():
    holds = {
        r"(?:on the|top|bottom) left(?! and)|left half": lambda x, y: x < 0.5,
        r"(?:on the|top|bottom) right|right half": lambda x, y: x > 0.5,
        r"the top|upper part": lambda x, y: y < 1 / 3,
        r"the bottom|lower part": lambda x, y: y > 2 / 3,
        r"in the centre": lambda x, y: 1 / 3 <= x <= 2 / 3 and 1 / 3 <= y <= 2 / 3,
    }
    checked = set()
    for objects, (caption, spans) in random_scenes():
        for clause in re.finditer(r"(?:(?!, and |, while )[^.!])+", caption):
            new = [span for span in spans if clause.start() <= span.start < clause.end()]
            new = [span for span in new if not caption[span.start :].startswith(("the ", "this "))]
            for pattern in (pattern for pattern in holds if re.search(pattern, clause[0].lower())):
                for left, top, right, bottom in (corners(objects[name]) for span in new for name in span.region_ids):
                    assert holds[pattern]((left + right) / 2 / WIDTH, (top + bottom) / 2 / HEIGHT), clause[0]
                    checked.add(pattern)
    assert checked == set(holds)
