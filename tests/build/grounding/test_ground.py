import numpy as np
import pytest
from PIL import Image

from mircaps_build import ground
from mircaps_build.runs import restricted, runner
from mircaps_core import masks
from mircaps_core.errors import MircapsError
from mircaps_core.folder.clean import clean, remove
from mircaps_core.folder.store import read_folder
from mircaps_core.folder.verify import verify
from mircaps_fetch import add
from tests.build.grounding.stand_ins import (
    BLOCKS,
    SIZE,
    add_blocks,
    blocks_image,
    good_model,
    links,
    packed,
    pixels_of,
)
from tests.builders import coco_json, encoded, mircaps, rows, write
from tests.standins.chat_server import Fault

RED, BLUE, GREEN, YELLOW = (box for _, box in BLOCKS.values())


def files_under(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_the_three_stages_fill_the_grounded_config(tmp_path, root, models):
    add_blocks(tmp_path / "in", root)

    summary = models.ground()

    row = rows(root, "grounded")[0]
    assert row["method"] == "model"
    assert links(row) == [("A red car", [RED]), ("A blue car", [BLUE]), ("A green person", [GREEN])]
    assert row["objects"]["description"][1] == (
        "A blue car with sharp corners. The car has a notch. Its surface is smooth."
    )
    for colour, mask in zip(BLOCKS, row["objects"]["mask"], strict=False):
        assert np.array_equal(masks.decode(mask), pixels_of(blocks_image(0), colour))
    assert models.segmenter.encodings == 2
    assert (summary.masks, summary.descriptions, vars(summary.methods["model"])) == (
        (6, 6, {"images": 2, "objects": 6, "mentioned": 6})
    )


def test_a_finished_command_changes_nothing(tmp_path, root, models):
    add_blocks(tmp_path / "in", root)
    models.ground()
    before, calls = files_under(root), len(models.server.calls)

    summary = models.ground()

    assert (summary.images, len(models.server.calls), summary.masks) == (0, calls, 6)
    assert files_under(root) == before


def test_stages_run_one_at_a_time_give_the_rows_of_one_run(tmp_path, root, models):
    for place in (root, tmp_path / "other"):
        add_blocks(tmp_path / "in", place)
    models.ground(root=tmp_path / "other")
    models.server.calls.clear()

    models.ground(stages="masks")
    assert not models.server.calls
    assert all(packed(root)[0]["objects"]["mask"])
    models.ground(stages="objects")
    assert not models.calls("scene")
    assert packed(root)[0]["method"] == "composed"
    assert "a red car with sharp corners" in packed(root)[0]["caption"]
    models.ground(stages="scene")

    assert [row | {"image": 0} for row in packed(root)] == [row | {"image": 0} for row in packed(tmp_path / "other")]


def test_redoing_one_stage_replaces_it_and_the_next_run_rewrites_the_scene(tmp_path, root, models):
    add_blocks(tmp_path / "in", root)
    models.ground()
    models.answers["detail"] = lambda call: good_model(call).replace("notch", "dent")

    kept = models.ground(model="another")
    assert any("Kept 6 of the descriptions, which had other settings" in note for note in kept.notes)
    assert models.ground(stages="objects", redo=True).made == {"descriptions": 6}
    assert "has a dent" in packed(root)[0]["objects"]["description"][0]
    assert models.ground().made == {"scenes": 2}
    assert "has a dent" in models.calls("scene")[-1].prompt


def test_only_a_run_that_looks_for_something_else_is_told_to_redo_the_discoveries(tmp_path, root, models):
    add_blocks(tmp_path / "in", root, labelled=None, seeds=[0])
    models.ground(stages="masks", look_for="car")

    assert "--redo" not in str(models.ground())
    assert "Kept 1 of the discoveries" in str(models.ground(look_for="person"))


def test_a_redo_that_fails_keeps_the_old_results_and_then_resumes(tmp_path, root, models):
    add_blocks(tmp_path / "in", root, seeds=[0])
    models.ground()
    before = packed(root)
    models.answers["brief"] = lambda call: Fault(400) if "person" in call.prompt else good_model(call)

    assert models.ground(stages="objects", redo=True).failed == 1
    assert packed(root) == before
    models.answers.clear()
    assert models.ground(stages="objects", redo=True).made == {"descriptions": 1}
    assert models.ground(stages="objects", redo=True).made == {"descriptions": 3}


def test_an_interrupted_run_resumes_without_doing_anything_twice(tmp_path, root, models):
    add_blocks(tmp_path / "in", root, seeds=range(3))
    embed = models.segmenter.embed

    def interrupted(*arguments):
        if models.segmenter.encodings == 2:
            raise KeyboardInterrupt
        return embed(*arguments)

    models.segmenter.embed = interrupted
    with pytest.raises(KeyboardInterrupt):
        models.ground(stages="masks")
    models.segmenter.embed = embed

    assert models.ground(stages="masks", dry_run=True).wanted["masks"] == 3
    assert models.ground(stages="masks").made == {"masks": 3}
    assert all(all(row["objects"]["mask"]) for row in packed(root))


def test_results_survive_remove_clean_and_a_new_name_and_only_a_purge_deletes_them(tmp_path, root, models):
    add_blocks(tmp_path / "in", root)
    models.ground(discover=True)
    before = packed(root)

    remove("blocks")
    clean()
    add_blocks(tmp_path / "in", root, name="again")

    for row, former in zip(packed(root), before, strict=True):
        assert (row["caption"], links(row), row["objects"]["mask"]) == (
            (former["caption"], links(former), former["objects"]["mask"])
        )
    assert remove("again", purge=True).purged == 2 * (1 + 4 + 4 + 1)
    clean()
    add_blocks(tmp_path / "in", root)
    assert not files_under(root / "generated")
    assert [(row["method"], row["objects"]["mask"]) for row in packed(root)] == [("composed", [None] * 3)] * 2


def test_a_purge_spares_other_sources_results(tmp_path, root, models):
    add_blocks(tmp_path / "a", root, name="a", seeds=[0])
    add_blocks(tmp_path / "b", root, name="b", seeds=[1])
    models.ground()
    kept = packed(root)[1:]

    remove("a", purge=True)
    clean()

    assert packed(root) == kept
    assert models.ground().images == 0


@pytest.mark.parametrize("labelled", [("red", "green"), ("red", "blue", "green", "yellow")])
def test_a_scene_is_not_shown_once_its_boxes_have_changed(tmp_path, root, models, labelled):
    add_blocks(tmp_path / "in", root, seeds=[0])
    models.ground()

    add_blocks(tmp_path / "in", root, labelled, seeds=[0])

    (row,) = packed(root)
    assert row["method"] == "composed"
    assert {box for _, boxes in links(row) for box in boxes} == {BLOCKS[colour][1] for colour in labelled}
    assert models.ground().made["descriptions"] == ("yellow" in labelled)
    assert packed(root)[0]["method"] == "model"


def test_only_the_shards_of_what_changed_are_written(tmp_path, root, models):
    add_blocks(tmp_path / "a", root, name="a", seeds=[0])
    add_blocks(tmp_path / "b", root, name="b", seeds=[1])
    before = {path: path.stat().st_ino for path in (root / "data").rglob("*.parquet")}
    shards = read_folder(root).source("b").shards

    models.ground(sources="a")

    new = set((root / "data").rglob("*.parquet")) - before.keys()
    assert [(path.parent.name, path.name[:2]) for path in new] == [("grounded", "a-")]
    assert read_folder(root).source("b").shards == shards


def test_verify_finds_a_damaged_result_file(tmp_path, root, models):
    add_blocks(tmp_path / "in", root)
    models.ground(stages="masks")
    (part,) = (root / "generated").rglob("*.parquet")
    assert not verify().problems

    part.write_bytes(part.read_bytes()[:-1])

    assert [(problem.kind, problem.path) for problem in verify().problems] == [("generated results or edits", part)]


def test_an_image_that_two_sources_hold_is_worked_on_once(tmp_path, root, models):
    add_blocks(tmp_path / "a", root, name="a", seeds=[0])
    add_blocks(tmp_path / "b", root, ("red", "green", "yellow"), name="b", seeds=[0])

    summary = models.ground()

    assert summary.made == {"masks": 4, "descriptions": 4, "scenes": 2}
    assert [row["method"] for row in packed(root)] == ["model", "model"]
    assert models.ground().images == 0


def test_a_limit_takes_from_each_source_and_a_dry_run_stores_nothing(tmp_path, root, models):
    add_blocks(tmp_path / "a", root, name="a", seeds=[0, 1])
    add_blocks(tmp_path / "b", root, name="b", seeds=[2, 3])
    before = files_under(root)

    dry = models.ground(limit=2, dry_run=True)
    assert (dry.images, dry.wanted["descriptions"], files_under(root)) == (2, 6, before)
    assert dry.estimated_seconds > 0
    models.ground(limit=2)

    assert [row["method"] for row in packed(root)] == ["model", "composed", "model", "composed"]


def test_a_long_run_is_refused_after_its_trial_which_is_kept(tmp_path, root, models, monkeypatch):
    add_blocks(tmp_path / "in", root, seeds=range(7))
    monkeypatch.setattr(runner, "LONG_RUN_SECONDS", 0)
    monkeypatch.setattr(runner, "_SECONDS_OF_A_FAIR_BATCH", 0)

    with pytest.raises(MircapsError, match="--yes"):
        models.ground(stages="masks", yes=False)

    assert 0 < models.ground(stages="masks", yes=False, confirm=lambda _: True).images < 7


def test_restricted_images_get_masks_but_go_to_no_other_machine(tmp_path, root, models, monkeypatch):
    add_blocks(tmp_path / "in", root, license=None)
    monkeypatch.setattr(restricted, "is_this_machine", lambda _: False)

    summary = models.ground(discover=True)

    assert (summary.masks, models.server.calls) == (6, [])
    assert summary.missing == {"image skipped: restricted, and the server is on another machine": 2}
    with pytest.raises(MircapsError, match="--send-restricted"):
        models.ground()
    assert models.ground(send_restricted=True).descriptions == 6


def test_an_unreadable_image_is_reported_and_the_others_are_done(tmp_path, root, models):
    add_blocks(tmp_path / "in", root)
    (read_folder(root).images_dir("blocks") / "p0.png").write_bytes(b"not an image")

    summary = models.ground()

    assert "could not be read" in summary.last_error
    assert summary.missing["mask failed: no answer"] == 3
    assert "blocks/p0#" in summary.report.read_text()
    assert [row["method"] for row in packed(root)] == ["composed", "model"]


def test_a_missing_image_is_reported_without_its_path(tmp_path, root, models):
    add_blocks(tmp_path / "in", root, seeds=[0])
    (read_folder(root).images_dir("blocks") / "p0.png").unlink()

    report = models.ground(discover=True).report.read_text()

    assert "No such file" in report and str(root) not in report


def test_an_image_that_was_replaced_by_one_of_another_size_gets_no_masks(tmp_path, root, models):
    add_blocks(tmp_path / "in", root, seeds=[0])
    blocks_image(0).resize((160, 100)).save(read_folder(root).images_dir("blocks") / "p0.png")

    summary = models.ground(stages="masks")

    assert (summary.masks, summary.failed, "size has changed" in summary.last_error) == (0, 3, True)


def test_masks_are_in_the_frame_of_the_upright_image(tmp_path, root, models):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = encoded(blocks_image(0).transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif)
    files = {"p.png": stored, "instances.json": coco_json({"p.png": [BLOCKS["red"]]}, SIZE)}
    add(write(tmp_path / "in", files), "turned", root=root)

    models.ground(stages="masks")

    assert np.array_equal(masks.decode(packed(root)[0]["objects"]["mask"][0]), pixels_of(blocks_image(0), "red"))


def test_a_composed_scene_opens_with_the_caption_that_its_image_has_now(tmp_path, root, models):
    def add_with(caption):
        write(tmp_path / "words", {"captions.csv": f"file_name,caption\np0.png,{caption}"})
        add(tmp_path / "in", "blocks", root=root, license="CC0-1.0", captions=tmp_path / "words" / "captions.csv")

    add_blocks(tmp_path / "in", root, seeds=[0])
    add_with("A wrong caption.")
    models.ground(model="SmolVLM-256M-Instruct", stages="scene")
    (before,) = packed(root)

    add_with("Cars in a grey yard.")

    (row,) = packed(root)
    assert before["caption"].startswith("A wrong caption. ")
    assert row["caption"] == "Cars in a grey yard. The cars are on the left and right. In the centre is a person."
    assert row["spans"]["start"][0] == 0 and row["spans"]["region_ids"][0] == row["spans"]["region_ids"][1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stages": "words"}, "Choose from: masks, objects, scene"),
        ({"stages": "scene", "discover": True}, "part of the masks stage"),
        ({"discover": False, "look_for": "paper"}, "--no-discover"),
        ({"look_for": ","}, "--look-for takes"),
        ({"threshold": 2}, "--threshold"),
        ({"limit": 0}, "--limit"),
    ],
)
def test_options_that_cannot_work_are_refused(root, options, message):
    with pytest.raises(MircapsError, match=message):
        ground(**options)


def test_the_command_counts_each_method_and_fails_when_answers_are_missing(tmp_path, root, models):
    add_blocks(tmp_path / "in", root)
    command = ("ground", "--boxes-only", "--endpoint", models.server.url)
    models.answers["scene"] = lambda _: Fault(400)

    failed = mircaps(*command)
    models.answers.clear()
    done = mircaps(*command)

    assert failed.returncode == 1
    assert "2  scenes by method composed" in failed.stdout
    assert "run the command again" in failed.stderr
    assert done.returncode == 0
    assert "2  scenes by method model, mentioning 100% of the objects" in done.stdout
