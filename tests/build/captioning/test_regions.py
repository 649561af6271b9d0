"""Which view a box gets, where its mask and its box come from, and what is not asked or kept."""

import pytest

import mircaps
from mircaps_build import perception
from mircaps_build.runs.views import blank
from tests.build.captioning.scripted import aspect_of, but, good, is_question, odds
from tests.build.grounding.stand_ins import (
    BLOCKS,
    SIZE,
    BlockDetector,
    ColourSegmenter,
    add_blocks,
    blocks_image,
    pixels_of,
)
from tests.builders import coco_json, encoded, rows, write

SMALL = "SmolVLM-256M"
# The second box overlaps the first, and shows the green block.
CROWD = [BLOCKS["red"], ("truck", (90, 40, 80, 120))]


@pytest.fixture
def segmenter(monkeypatch):
    segmenter = ColourSegmenter()
    monkeypatch.setattr(perception, "open_segmenter", lambda *_: segmenter)
    return segmenter


@pytest.fixture
def detector(monkeypatch):
    detector = BlockDetector()
    monkeypatch.setattr(perception, "open_detector", lambda *_: detector)
    return detector


def add_crowd(boxes=CROWD):
    files = {"p.png": encoded(blocks_image(0), "PNG"), "l.json": coco_json({"p.png": boxes}, SIZE)}
    mircaps.add(write("in", files), "crowd")


def view_of(call):
    if any(red > 200 > 90 > green and blue > 200 for _, (red, green, blue) in call.image.getcolors(2**24)):
        return "marked"
    corner = call.image.getpixel((0, 0)) + call.image.getpixel((call.image.width - 1, 0))
    return "focused" if all(abs(value - 128) < 3 for value in corner) else "plain"


def views_by_aspect(server, name):
    return {aspect_of(call): view_of(call) for call in server.calls if aspect_of(call) and name in call.prompt}


def test_a_server_alone_gets_a_mark_on_crowded_boxes_only(root, run, server):
    add_crowd([*CROWD, ("bird", BLOCKS["blue"][1])])

    run(level="region")

    assert set(views_by_aspect(server, "truck").values()) == {"marked"}
    assert set(views_by_aspect(server, "bird").values()) == {"plain"}
    assert all(("magenta" in call.prompt) == (view_of(call) == "marked") for call in server.calls if aspect_of(call))


def test_the_object_is_written_and_checked_alone_and_its_mask_is_made_once(root, run, server, segmenter):
    add_crowd()

    summary = run(level="region", segmenter="colours")

    views = views_by_aspect(server, "truck")
    assert {aspect for aspect, view in views.items() if view == "marked"} == {"size", "action", "scene"}
    assert {aspect for aspect, view in views.items() if view == "focused"} == {"object", "colour", "state", "detail"}
    (check,) = (call for call in server.calls if is_question(call) and "The truck is red" in call.prompt)
    assert pixels_of(check.image, "green").any() and not pixels_of(check.image, "red").any()
    assert (summary.new_captions, segmenter.encodings) == (14, 1)

    run(level="region", set_name="again")
    assert views_by_aspect(server, "truck") == views
    assert not mircaps.ground(stages="masks", segmenter="colours").made
    assert (rows(root, "grounded")[0]["objects"]["mask_origin"], segmenter.encodings) == ([segmenter.origin] * 2, 1)


def test_the_sources_own_mask_needs_no_segmenter(root, run, server, segmenter):
    outlines = ([[20, 100, 100, 100, 100, 150, 20, 150]], [[130, 40, 170, 40, 170, 160, 130, 160]])
    add_crowd([(*box, {"segmentation": outline}) for box, outline in zip(CROWD, outlines, strict=True)])

    run(level="region", segmenter="colours")

    assert (views_by_aspect(server, "truck")["colour"], segmenter.encodings) == ("focused", 0)


def test_a_users_prompt_about_the_surroundings_is_shown_them(root, run, server, segmenter):
    add_crowd()
    text = (
        '[aspects.a]\nprompt = "Name the background of the {name}."\n[aspects.b]\nprompt = "The color of the {name}?"'
    )

    run(level="region", segmenter="colours", recipe=write(".", {"r.toml": text}) / "r.toml")

    assert views_by_aspect(server, "truck") == {"scene": "marked", "colour": "focused"}


def test_no_caption_speaks_of_the_mark(root, run, shown):
    add_crowd([BLOCKS["red"], ("car", CROWD[1][1])])

    run(but("detail", "The car has a magenta outline.", "The car has a dent, inside the rectangle."), level="region")

    assert {row["text"] for row in shown("crowd", "region") if row["aspect"] == "detail"} == {"The car has a dent."}


def test_a_boxs_share_of_its_view_is_no_caption(add_cars, run, shown):
    add_cars()

    run(but("size", "The car takes up most of the image.", "The car is as long as a van."), level="region")

    assert [row["text"] for row in shown(level="region") if row["aspect"] == "size"] == ["The car is as long as a van."]


def test_a_box_that_is_tiny_or_unrecognised_is_asked_less(add_cars, run, server):
    add_cars(boxes=[("car", [2, 2, 21, 21]), ("bird", [50, 10, 40, 40])])

    summary = run(lambda call: "No" if "Is there a bird" in call.prompt else good(call), level="region")

    assert {aspect_of(call) for call in server.calls} == {None, "object", "colour", "action", "scene"}
    assert views_by_aspect(server, "bird").keys() == {"scene"}
    assert summary.missing == {"caption skipped: the box is too small or unclear to show it": 3 + 6}


def test_a_small_models_guesses_readings_and_extra_colours_are_left_out(add_cars, run, shown):
    add_cars(boxes=[("bird", [8, 8, 60, 50])])
    answers = {
        "short caption": 'A bird sits by a sign that says "MEC".',
        "colors of": "The bird is red, green and blue.",
        "doing": "The bird is perching.",
        "background": "Around the bird, there is a lawn.",
        "Describe the bird": "The bird has the word MEC on it.",
    }

    def respond(call):
        if is_question(call):
            return odds(-4 if "The bird is green." in call.prompt else 4)
        unseen = call.image.getcolors(1) is not None and call.image.size == blank().size
        said = next(answer for sign, answer in answers.items() if sign in call.prompt)
        return "The bird is perching." if unseen else said

    summary = run(respond, level="region", model=SMALL)

    assert [row["text"] for row in shown(level="region")] == [
        "A bird sits by a sign.",
        "The bird is red and blue.",
        "Around the bird, there is a lawn.",
    ]
    assert summary.missing["caption dropped: the model says the same without the pixels"] == 1


def test_a_small_models_guess_about_a_cut_out_is_left_out(root, run, shown):
    add_crowd([BLOCKS["red"], ("car", CROWD[1][1])])

    def respond(call):
        if is_question(call):
            return odds(4)
        if "Describe the car.\n" in call.prompt:
            return "A car with four doors."
        return "The car is grey." if call.image.getcolors(1) else "The car is red."

    summary = run(respond, level="region", model=SMALL)

    assert {row["text"] for row in shown("crowd", "region")} == {"The car is red."}
    assert summary.missing["caption dropped: the model says the same without the pixels"] == 2


def test_images_without_labels_get_regions_that_last(root, run, server, detector, tmp_path):
    add_blocks(tmp_path / "in", root, labelled=())
    assert "add --discover" in str(run(dry_run=True))

    run(discover=True)

    regions = rows(root, "region")
    assert sorted(row["category"] for row in regions) == ["car"] * 4 + ["person"] * 2
    assert all(row["captions"] for row in regions)
    assert {origin for row in rows(root, "image") for origin in row["objects"]["origin"]} == {"model"}
    assert any("shows a person and cars" in call.prompt for call in server.calls)

    add_blocks(tmp_path / "in", root, labelled=(), seeds=(0, 1, 2))
    assert len(rows(root, "region")) == 6
    mircaps.edit([{"id": regions[0]["region_id"], "field": "drop"}])
    assert (run().boxes, len(rows(root, "region")), len(detector.asked)) == (3, 8, 3)

    mircaps.remove("blocks")
    add_blocks(tmp_path / "in", root, labelled=())
    run()
    assert (server.calls, len(detector.asked), len(rows(root, "region"))) == ([], 3, 8)


@pytest.mark.parametrize(
    ("prompt", "answer", "kept"),
    [
        (
            "Write a paragraph about the {name}.",
            "The car is red. It tows a zebra.\n\nIts roof is dented.",
            "The car is red. Its roof is dented.",
        ),
        ("Write three sentences about the {name}.", "The car tows a zebra. It is red. Its roof is dented.", None),
        (
            "Ask a question about the {name}, and answer it.",
            "Q: What colour is the car?\nA: Red.\nQ: Is it new?\nA: No.",
            "What colour is the car? Red.",
        ),
        ("Ask a question about the {name}, and answer it.", "What does the car tow? A zebra.", None),
        ("Ask a question about the {name}, and answer it.", "What colour is the car?", None),
    ],
)
def test_a_longer_answer_keeps_the_sentences_that_pass(add_cars, run, shown, prompt, answer, kept):
    add_cars()
    recipe = write(".", {"r.toml": f'[aspects.long]\nprompt = "{prompt}"'}) / "r.toml"

    def respond(call):
        return ("No" if "zebra" in call.prompt else "Yes") if is_question(call) else answer

    run(respond, level="image", recipe=recipe)

    assert [row["text"] for row in shown()] == [kept] * bool(kept)
