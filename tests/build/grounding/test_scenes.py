import json

import numpy as np
import pytest

from mircaps_build.grounding.image import Instance
from mircaps_build.grounding.scenes.writer import neighbourhoods
from mircaps_fetch import add
from tests.build.grounding.stand_ins import (
    BLOCKS,
    add_blocks,
    good_scene,
    links,
    listed_objects,
    packed,
    scene_json,
)
from tests.builders import coco_json, jpeg, write
from tests.standins.chat_server import Fault

RED, BLUE, GREEN, _ = (box for _, box in BLOCKS.values())


@pytest.fixture
def scene(tmp_path, root, models):
    add_blocks(tmp_path / "in", root, seeds=[0])

    def run(answer, **options):
        models.answers["scene"] = answer
        summary = models.ground(boxes_only=True, **options)
        return packed(root)[0], summary

    return run


def add_crowd(directory, root, count):
    boxes = [("person", (10 + 31 * (at % 25), 10 + 48 * (at // 25), 20, 40)) for at in range(count)]
    files = {"crowd.jpg": jpeg(0, (800, 600)), "instances.json": coco_json({"crowd.jpg": boxes}, (800, 600))}
    words = "A person " + " ".join(f"with{number}" for number in range(200))
    files["regions.csv"] = "\n".join(["file_name,box_index,caption", *(f"crowd.jpg,{n},{words}" for n in range(count))])
    add(write(directory, files), "crowd", root=root, region_captions=directory / "regions.csv")


def test_the_server_is_given_a_schema_that_allows_only_real_ids(scene, models):
    scene(good_scene)

    (call,) = models.calls("scene")
    wanted = call.body["response_format"]
    mention = wanted["json_schema"]["schema"]["properties"]["sentences"]["items"]["properties"]["mentions"]["items"]
    assert (wanted["type"], mention["properties"]["ids"]["items"]["enum"]) == ("json_schema", [1, 2, 3])
    assert "response_format" not in models.calls("brief")[0].body


def test_a_server_that_refuses_the_schema_is_asked_without_it(scene):
    row, _ = scene(lambda call: Fault(400) if "response_format" in call.body else good_scene(call))

    assert row["method"] == "model"


def test_swapped_ids_are_repaired_and_counted(scene, models):
    swapped = scene_json(
        ("A red car faces a blue car.", ("A red car", [2]), ("a blue car", [1])), ("A man waits here.", ("A man", [7]))
    )

    row, summary = scene(lambda _: swapped)

    assert links(row) == [("A red car", [RED]), ("a blue car", [BLUE]), ("A man", [GREEN])]
    assert summary.rejected == {"link repaired: the id of a look-alike": 2, "link repaired: an unknown id": 1}
    assert len(models.calls("scene")) == 1


def test_an_omitted_object_is_asked_for_by_number(scene, models):
    row, _ = scene(lambda call: good_scene(call, () if "did not link these objects: 2." in call.prompt else [2]))

    assert (row["method"], len(links(row)), len(models.calls("scene"))) == ("model", 3, 2)


def test_an_object_that_the_model_keeps_omitting_is_composed_in(scene):
    row, summary = scene(lambda call: good_scene(call, [2]))

    assert links(row)[:3] == [("A red car", [RED]), ("A green person", [GREEN]), ("a blue car", [BLUE])]
    assert (row["method"], summary.methods["model+composed"].mentioned) == ("model+composed", 3)


def test_a_sentence_that_the_verifier_doubts_is_dropped(scene):
    invented = {"text": "A unicorn grazes nearby.", "mentions": []}

    row, _ = scene(lambda call: json.dumps({"sentences": [invented, *json.loads(good_scene(call))["sentences"]]}))

    assert (row["method"], "unicorn" in row["caption"]) == ("model", False)


@pytest.mark.parametrize("answer", ["There are some cars in a car park.", "car " * 400, '{"sentences": [{"te', ""])
def test_a_model_that_cannot_write_the_scene_falls_back_to_its_descriptions(scene, models, answer):
    row, summary = scene(lambda _: answer)

    assert (row["method"], summary.failed, len(models.calls("scene"))) == ("composed", 0, 3)
    assert "a blue car with sharp corners. The car has a notch." in row["caption"]
    assert {box for _, boxes in links(row) for box in boxes} == {RED, BLUE, GREEN}


def test_a_model_known_to_be_too_small_is_not_asked(scene, models):
    row, _ = scene(good_scene, model="SmolVLM-256M-Instruct", stages="scene")

    assert (row["method"], models.server.calls) == ("composed", [])


def test_a_prompt_that_overflows_the_context_is_shortened(tmp_path, root, models):
    add_crowd(tmp_path / "in", root, 10)
    overflow = Fault(400, {"error": {"message": "This model's maximum context length is 2048 tokens."}})
    models.answers["scene"] = lambda call: overflow if len(call.prompt) > 4000 else good_scene(call)

    assert models.ground(stages="scene").failed == 0
    assert packed(root)[0]["method"] == "model"


@pytest.mark.parametrize(("count", "passes", "merges"), [(15, 1, 0), (16, 2, 1)])
def test_more_than_15_objects_are_captioned_in_parts_and_merged(tmp_path, root, models, count, passes, merges):
    add_crowd(tmp_path / "in", root, count)

    models.ground(stages="scene", verify=False)

    (row,) = packed(root)
    assert (len(models.calls("scene")), len(models.calls("merge"))) == (passes, merges)
    assert row["caption"].count("waits" if merges else "stands") == count
    assert len({call.image_url for call in models.server.calls}) == passes + merges


def test_a_merge_that_loses_an_object_leaves_the_parts_as_they_are(tmp_path, root, models):
    add_crowd(tmp_path / "in", root, 20)
    models.answers["merge"] = lambda call: good_scene(call, [4])

    models.ground(stages="scene", verify=False)

    (row,) = packed(root)
    assert (row["method"], row["caption"].count("stands"), len(links(row))) == ("model", 20, 20)


def test_a_merge_that_got_no_answer_is_asked_for_again(tmp_path, root, models):
    add_crowd(tmp_path / "in", root, 16)
    models.answers["merge"] = lambda _: Fault(400)

    assert models.ground(stages="scene", verify=False).failed == 1
    assert packed(root)[0]["caption"].count("stands") == 16
    models.answers.clear()
    models.ground(stages="scene", verify=False)

    assert packed(root)[0]["caption"].count("waits") == 16


def test_a_servers_timeout_is_not_taken_for_a_full_context(scene):
    _, summary = scene(lambda _: Fault(400, {"error": {"message": "context deadline exceeded"}}))

    assert (summary.failed, scene(good_scene)[0]["method"]) == (1, "model")


def test_a_crowd_of_300_is_named_in_full_by_requests_that_fit_a_small_context(tmp_path, root, models):
    add_crowd(tmp_path / "in", root, 300)

    models.ground(stages="scene")

    (row,) = packed(root)
    assert (row["method"], len({box for _, boxes in links(row) for box in boxes})) == ("model", 300)
    assert [len(listed_objects(call.prompt)) for call in models.calls("scene")] == [15] * 20
    assert max(len(call.prompt) / 3 + call.body["max_tokens"] for call in models.server.calls) < 6000


def test_parts_are_as_few_as_possible_and_hold_neighbours():
    rng = np.random.default_rng(0)
    for count in (16, 31, 46, 299):
        items = [Instance(at, "person", (*rng.uniform(0, 1000, 2), 5, 5)) for at in range(count)]
        groups = list(neighbourhoods(items, 15))
        assert sorted(item.subject for group in groups for item in group) == list(range(count))
        assert (len(groups), max(map(len, groups)) <= 15) == (-(-count // 15), True)
        assert sum(np.ptp([item.bbox[:2] for item in group], axis=0).prod() for group in groups) < 1000**2
