"""Stages 2 and 3 with a small model. The faulty answers are of the kinds that SmolVLM2-500M gave."""

import numpy as np
import pytest

from mircaps_fetch import add
from tests.build.grounding.stand_ins import BLOCKS, add_blocks, links, packed, pixels_of
from tests.builders import coco_json, jpeg, write
from tests.standins.chat_server import Answer

SMALL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
RED, BLUE, GREEN, _ = (box for _, box in BLOCKS.values())


@pytest.fixture
def describe(tmp_path, root, models):
    def run(boxes=((100, 100, 90, 80),), **answers):
        labels = coco_json({"a.jpg": [("car", box) for box in boxes]}, (400, 300))
        add(write(tmp_path / "in", {"a.jpg": jpeg(0, (400, 300), boxes[0]), "labels.json": labels}), "road", root=root)
        answers = {"plain brief": "A red car is parked on a gray surface."} | answers
        models.answers |= {kind: lambda _, text=text: text for kind, text in answers.items()}
        models.ground(stages="objects", model=SMALL)
        return packed(root)[0]["objects"]["description"][0]

    return run


def test_looks_come_from_the_object_alone_and_its_place_from_a_close_up(describe, models):
    said = describe(looks="The car has a bent roof.", surroundings="The car is parked by a wall.")

    assert said == "A red car. It has a bent roof. The car is parked by a wall."
    alone, close_up = (models.calls(kind)[0].image for kind in ("looks", "surroundings"))
    assert pixels_of(alone, "red").any()
    assert np.ptp(np.asarray(alone)[:8]) < 8 < np.ptp(np.asarray(close_up)[:8])


@pytest.mark.parametrize(
    ("looks", "kept"),
    [
        ("The car has a bent roof, suggesting a crash.", " It has a bent roof."),
        ("The car has a dent on the left side.", " It has a dent."),
        ("The car has a dent, and it's carrying a unicorn.", " It has a dent."),
        ("The car has a dent. A van waits. It has a ladder.", " It has a dent."),
        ("The car has a dent. Its roof is bent.", " It has a dent. The car's roof is bent."),
        ("The car has a bent roof, a dent and a bent roof.", ""),
        ("The car is likely used for racing.", ""),
        ("The car is in good condition.", ""),
        ("The car has the number 180 on it.", ""),
        ("The car is a blue car with wide tyres.", ""),
        ("The car is a red car.", ""),
        ("The car has a roof rack. The rack is shiny.", " It has a roof rack."),
        ("The car is parked on a street.", ""),
        ("The car has a unicorn.", ""),
    ],
)
def test_guesses_repeats_and_contradictions_are_dropped(describe, looks, kept):
    assert describe(looks=looks) == "A red car." + kept


def test_details_go_on_with_the_brief_captions_name(describe, models):
    said = describe(looks="The car has a dent. It has a roof rack.", **{"plain brief": "A red taxi."})

    assert said == "A red taxi. It has a dent. The taxi has a roof rack."
    assert all("taxi" in call.prompt for call in models.calls("looks"))


def test_a_detail_that_is_only_just_confirmed_is_dropped(describe, models):
    models.answers["check"] = lambda call: Answer(
        "Yes", top_logprobs={"Yes": 0, "No": -1.2 if "rack" in call.prompt else -5}
    )
    said = describe(looks="The car has a dent. It has a roof rack.")
    assert said == "A red car. It has a dent."


@pytest.mark.parametrize("boxes", [[(100, 100, 90, 80), (150, 120, 90, 80)], [(100, 100, 40, 40)]])
def test_no_place_is_asked_beside_a_look_alike_or_of_a_small_object(describe, models, boxes):
    assert (describe(boxes, surroundings="The car is by a wall."), models.calls("surroundings")) == ("A red car.", [])


@pytest.mark.parametrize("model", [SMALL, "large"])
def test_plain_sentences_are_checked_linked_and_completed(tmp_path, root, models, model):
    add_blocks(tmp_path / "in", root, seeds=[0])
    models.answers["scene"] = lambda _: "No markers here."
    models.answers["plain scene"] = lambda _: (
        "A person waits between two cars. A unicorn grazes. It is white. Three cars are parked. "
        "The person is on the left. The person is standing, possibly bored."
    )

    models.ground(stages="scene", model=model)

    (row,) = packed(root)
    assert row["method"] == "model+composed"
    assert row["caption"].startswith("A person waits between two cars. The person is standing. The person is in the ")
    first, second, third = links(row)[:3]
    assert (first, third) == (("A person", [GREEN]), ("The person", [GREEN]))
    assert (second[0], set(second[1])) == ("two cars", {RED, BLUE})
    assert bool(models.calls("scene")) == (model == "large")


@pytest.mark.parametrize(
    ("written", "opening"),
    [
        ("A man is waiting with a unicorn. The man is tall.", "A man is waiting. The man is tall. The man is in "),
        ("A man waits. The person is tall.", "A man waits. The man is in the centre."),
        ("A unicorn grazes. Behind it, a man waits.", "The image shows "),
    ],
)
def test_a_scene_opens_with_a_linked_first_sentence_or_is_composed(tmp_path, root, models, written, opening):
    add_blocks(tmp_path / "in", root, seeds=[0])
    models.answers["plain scene"] = lambda _: written

    models.ground(stages="scene", model=SMALL)

    assert packed(root)[0]["caption"].startswith(opening)


@pytest.mark.parametrize(
    ("looks", "said"),
    [
        ("The car has a dent.", "A car. It has a dent."),
        ("The car has a dent. It is a red car with wide tyres.", "A red car with wide tyres. It has a dent."),
        ("", None),
    ],
)
def test_details_follow_the_label_where_no_brief_caption_holds(describe, looks, said):
    assert describe(looks=looks, **{"plain brief": "A red unicorn car."}) == said
