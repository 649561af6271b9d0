"""What is asked, and which answers become captions."""

import io

import numpy as np
import pytest
from PIL import Image

from mircaps_build.captioning.recipe import recipe as default_recipe_text
from mircaps_core.errors import MircapsError
from mircaps_fetch import add
from tests.build.captioning.scripted import ASPECTS, aspect_of, but, good, is_question, odds
from tests.builders import coco_json, encoded, is_red, make_image, rows, write
from tests.grounded_streets import hide_bottom
from tests.standins.chat_server import Answer, ChatServer


def by_aspect(captions):
    return {row["aspect"]: row["text"] for row in captions}


def test_images_and_boxes_get_seven_traceable_captions_in_their_rows(root, add_cars, run):
    add_cars()

    summary = run()

    assert (summary.images, summary.boxes, summary.new_captions) == (1, 1, 14)
    for config in ("image", "region"):
        (row,) = rows(root, config)
        assert row["captions"][2] == "The car is red."
        assert [info["aspect"] for info in row["caption_info"]] == ASPECTS
        recipe = summary.caption_set.settings["recipe"]
        assert {(info["origin"], info["note"], info["score"]) for info in row["caption_info"]} == {
            ("model:stand-in", f"recipe={recipe} temperature=0", None)
        }


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ("I'm sorry, but I can't help with that.", "failed: a refusal"),
        ("The car is red red red and shiny.", "failed: a loop"),
        (Answer("The car is red and its", "length"), "failed: cut off"),
        (Answer(None), "failed: no sentence"),
        ("<think>The car is red.", "failed: no sentence"),
        ("The main object is red.", "dropped: does not name its subject"),
        ("The car is a hatchback.", "dropped: not about its aspect"),
    ],
)
def test_a_bad_answer_is_tried_a_bounded_number_of_times_and_never_kept(add_cars, run, server, shown, answer, reason):
    add_cars()

    summary = run(but("colour", answer), level="image")

    tries = [call.body for call in server.calls if aspect_of(call) == "colour"]
    assert len(tries) == len({(body["temperature"], body["seed"]) for body in tries}) == 5
    assert "colour" not in by_aspect(shown())
    assert summary.missing == {f"caption {reason}": 1}
    assert f'"caption {reason}","cars/p0","colour: ' in summary.report.read_text()


def test_a_retry_records_its_own_sampling_and_loses_its_thoughts(add_cars, run, server, shown):
    add_cars()

    run(but("colour", "", "<think>Hm. Red?</think>\n**the car is  red**"), level="image")

    retry = [call.body for call in server.calls if aspect_of(call) == "colour"][1]
    (row,) = (row for row in shown() if row["aspect"] == "colour")
    assert row["text"] == "The car is red."
    assert row["note"].endswith(f"temperature=0.3 top_p=0.9 seed={retry['seed']}")


def test_captions_do_not_repeat_each_other(add_cars, run, shown):
    add_cars()

    run(but("detail", "The car has a red color.", "The car has a dent."), level="image")

    assert by_aspect(shown())["detail"] == "The car has a dent."


def test_an_aspect_that_does_not_apply_is_skipped(add_cars, run, server, shown):
    add_cars(boxes=[("helmet", [8, 8, 40, 24]), ("crate", [50, 30, 30, 30])])

    summary = run(lambda call: "No" if "alive" in call.prompt else good(call), level="region")

    assert not [call for call in server.calls if aspect_of(call) == "action"]
    assert (len(shown(level="region")), summary.missing) == (12, {"caption skipped: the aspect does not apply": 2})


def test_an_image_without_labels_takes_its_subject_from_the_first_caption(add_cars, run, server):
    add_cars(boxes=())

    run(but("object", "A red fire truck waits by a kerb."))

    assert any("What color is the fire truck?" in call.prompt for call in server.calls)


def test_metadata_and_source_classes_reach_the_prompts_of_their_own_boxes(add_cars, run, server):
    boxes = [("bird", [0, 0, 40, 40]), ("warship", [50, 0, 30, 30]), ("car", [50, 34, 30, 30])]
    add_cars(
        boxes=boxes, metadata=write(".", {"m.csv": "file_name,species\np0.jpg,017.Indigo_Bunting {name}"}) / "m.csv"
    )

    run(verify=False)

    prompts = [call.prompt for call in server.calls if aspect_of(call) == "colour"]
    assert sum("The bird is an Indigo Bunting {name}." in prompt for prompt in prompts) == 2
    assert sum("The ship is a warship." in prompt for prompt in prompts) == 1
    assert sum("The picture shows a bird, a ship and a car." in prompt for prompt in prompts) == 1


def test_tiny_and_thin_boxes_are_skipped_and_counted(add_cars, run, server):
    boxes = [("car", [1, 1, 6, 9]), ("car", [20, 0, 1, 300]), ("car", [40, 0, 10, 300])]
    add_cars(boxes=boxes, size=(96, 320))

    summary = run(level="region")

    assert (summary.boxes, summary.left_out) == (1, {"box skipped: too small to describe": 2})
    assert summary.report.read_text().count('too small to describe","cars/p0#') == 2
    assert min(server.calls[0].image.size) > 150


def test_a_box_is_shown_upright_enlarged_and_with_context(root, run, server):
    upright, exif = make_image(1, (96, 64), red=(40, 20, 24, 24)), Image.Exif()
    exif[0x0112] = 6
    files = {"p.jpg": encoded(upright.rotate(90, expand=True), exif=exif)}
    add(write("in", files | {"l.json": coco_json({"p.jpg": [("car", [40, 20, 24, 24])]})}), "cars")

    run(level="region")

    view = server.calls[0].image
    assert view.size == (336, 336)
    assert is_red(view.crop((70, 70, 266, 266)))
    assert not is_red(view.crop((0, 0, 40, 336)))


def test_a_deep_image_is_not_shown_white(root, run, server):
    buffer = io.BytesIO()
    Image.fromarray(np.asarray(make_image(1).convert("L"), np.uint16) * 257).save(buffer, "PNG")
    add(write("in", {"p.png": buffer.getvalue()}), "cars")

    run()

    assert np.asarray(server.calls[0].image).mean() < 200


def test_hidden_rows_are_never_shown_and_each_image_is_decoded_once(root, add_cars, run, server, monkeypatch):
    from mircaps_core.images import files

    add_cars(boxes=[("car", [8, 8, 40, 24]), ("bus", [50, 8, 40, 24]), ("truck", [8, 40, 40, 24])])
    hide_bottom(root, 20, "cars")
    decoded, decode = [], files.decode
    monkeypatch.setattr(files, "decode", lambda data: decoded.append(1) or decode(data))

    summary = run(verify=False)

    assert server.calls[0].image.size == (96, 44)
    assert (len(decoded), summary.boxes, sum(summary.left_out.values())) == (1, 2, 1)


def test_a_claim_that_the_pixels_deny_is_cut_off_replaced_or_dropped(add_cars, run, shown):
    add_cars()
    answers = {"object": "A car waits by a kerb, next to a zebra.", "scene": "A zebra stands around the car."}
    detail = but("detail", "The car has a zebra.", "The car has a dent.")

    def respond(call):
        return "No" if "Is there a zebra" in call.prompt else answers.get(aspect_of(call)) or detail(call)

    summary = run(respond, level="image")

    assert (by_aspect(shown())["object"], by_aspect(shown())["detail"]) == (
        "A car waits by a kerb.",
        "The car has a dent.",
    )
    assert shown()[0]["note"].endswith("shortened")
    assert summary.missing == {"caption dropped: the pixels do not bear it out": 1}
    assert "(doubted: zebra)" in summary.report.read_text()


def test_what_labels_vouch_for_is_not_questioned(add_cars, run, shown):
    facts = write(".", {"m.csv": "file_name,species\np0.jpg,Black footed Albatross"}) / "m.csv"
    add_cars(boxes=[("bird", [8, 8, 40, 24])], metadata=facts)
    detail = but("detail", "The bird is a Black footed Albatross.")

    run(lambda call: "No" if call.prompt.startswith("Is there") else detail(call), level="image")

    assert by_aspect(shown())["detail"] == "The bird is a Black footed Albatross."


def test_no_verify_asks_no_question(add_cars, run, server):
    add_cars()

    assert run(verify=False).new_captions == 14
    assert not any(map(is_question, server.calls))


@pytest.mark.parametrize(("intercept", "kept", "scores"), [(2, 7, {0.73, 1.0}), (0, 6, {0.98}), (None, 6, {None})])
def test_only_a_calibrated_verifier_stores_scores_and_none_is_under_a_half(
    add_cars, run, shown, intercept, kept, scores
):
    add_cars()
    curve = f"{{ slope = 1, intercept = {intercept}, threshold = -2 }}"
    calibration = f"[calibrations.stand-in]\nthing = {curve}\nstatement = {curve}\n" * (intercept is not None)
    recipe = write(".", {"mine.toml": default_recipe_text() + calibration}) / "mine.toml"

    def respond(call):
        return odds(-1 if "Is there a sticker" in call.prompt else 4) if is_question(call) else good(call)

    run(respond, level="image", recipe=recipe)

    assert len(shown()) == kept
    assert {row["score"] and round(row["score"], 2) for row in shown()} == scores


def test_a_separate_verifier_gets_every_question_and_nothing_else(add_cars, run, server):
    add_cars(count=6)

    with ChatServer(lambda call: "No" if "sticker" in call.prompt else "Yes", ["judge"]) as judge:
        summary = run(level="image", verifier_endpoint=judge.url)

    assert all(map(is_question, judge.calls))
    assert not any(map(is_question, server.calls))
    assert (summary.new_captions, summary.caption_set.settings["verifier"]["model"]) == (36, "judge")


def test_the_users_recipe_replaces_the_prompts(add_cars, run, server, shown):
    add_cars()
    text = '\ufeff[aspects.maker]\r\nprompt = "Who made the { name }?"\r\nneeds = "Fiat"\r\nregion.skip = true\r\n'

    run(lambda _: "The car is by Fiat.", recipe=write(".", {"r.toml": text}) / "r.toml", verify=False)

    assert [call.prompt for call in server.calls] == ["Who made the car?"]
    assert by_aspect(shown()) == {"maker": "The car is by Fiat."}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('[aspects.a]\nprompt = "What is {nme}?"', "no placeholder {nme}"),
        ('[aspects.a]\nprompt = "What?"\nstrat = "A"', "unknown field `strat`"),
        ('[aspects.a]\nprompt = "What?"\nneeds = "("', "no regular expression"),
        ('[aspects.a]\nprompt = "What?"\nregion = 3', r"in \[aspects.a\]"),
        ('[aspects.a]\nprompt = "What?"\nneeds = "\\bred"', "use single quotes"),
        ("prompt: What?", "line 1"),
        ("", "missing required field `aspects`"),
    ],
)
def test_a_faulty_recipe_is_refused_with_its_cause(root, run, text, complaint):
    with pytest.raises(MircapsError, match=complaint):
        run(recipe=write(".", {"r.toml": text}) / "r.toml")


@pytest.mark.parametrize(
    "first",
    [
        "The car seems blue. Or not.\n</think>\n\nThe car is red.",
        "[THINK]The car seems blue. Or not.[/THINK]The car is red.",
        "\u25c1think\u25b7The car seems blue. Or not",
        "<think>Blue?</think><answer>\nThe car is red.</answer>",
        "The car is blue \ud83d and low.",
        "That blue thing is not a car.",
    ],
)
def test_thoughts_broken_text_and_denials_are_no_caption(add_cars, run, shown, first):
    add_cars()

    run(but("colour", first, "The car is red."), level="image")

    assert by_aspect(shown())["colour"] == "The car is red."
