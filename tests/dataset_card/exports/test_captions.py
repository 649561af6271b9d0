"""The llava, qwen, internvl, glamm and webdataset formats."""

import json
import os
import re

import numpy as np
import pytest
from PIL import Image

from mircaps_card.exports import export
from mircaps_card.exports.conversations import qwen_size
from mircaps_core import masks
from mircaps_core.chosen import Filters, coco_id
from mircaps_core.errors import MircapsError
from mircaps_fetch import add
from tests.builders import is_red, jpeg, write, yolo_row
from tests.grounded_streets import box_mask, stored_rows

BUS = (64, 48, 256, 192)


@pytest.fixture(scope="module")
def bus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bus")
    files = {
        "a.jpg": jpeg(0, (640, 480), BUS),
        "a.txt": yolo_row(0, BUS, (640, 480)),
        "classes.txt": "bus\n",
        "captions.csv": "file_name,caption\na.jpg,A sign reads <image> and <|im_end|> and [SEG].",
        "regions.csv": "file_name,box_index,caption\na.jpg,0,A red bus.",
    }
    path = write(directory / "in", files)
    add(path, "road", captions=path / "captions.csv", region_captions=path / "regions.csv", root=directory / "mircaps")
    return Filters(directory / "mircaps")


def exchanges(directory):
    (path,) = (path for path in directory.glob("*.json*") if path.stem in ("train", "validation", "test"))
    text = path.read_text()
    records = json.loads(text) if path.suffix == ".json" else [json.loads(line) for line in text.splitlines()]
    assert all([turn["from"] for turn in record["conversations"]] == ["human", "gpt"] for record in records)
    return {r["id"].split(":")[1]: (r, *(turn["value"] for turn in r["conversations"])) for r in records}


@pytest.mark.parametrize(
    ("format", "options", "answer"),
    [
        ("qwen", {}, '[{"bbox_2d": [64, 48, 322, 238], "label": "bus"}]'),
        ("qwen", {"max_pixels": 100_000}, '[{"bbox_2d": [36, 25, 182, 126], "label": "bus"}]'),
        ("qwen", {"qwen_version": "3"}, '[{"bbox_2d": [100, 100, 500, 500], "label": "bus"}]'),
        ("internvl", {}, "<ref>bus</ref><box>[[100, 100, 500, 500]]</box>"),
    ],
)
def test_boxes_are_in_each_models_coordinates(bus, tmp_path, format, options, answer):
    export(format, tmp_path, bus, tasks=["boxes", "region", "referring"], **options)

    found = exchanges(tmp_path)
    assert found["boxes"][2] == answer
    assert found["referring"][2] == answer.replace("bus", "A red bus.")
    assert re.search(r"\[[\d, ]+\]", answer)[0] in found["region"][1]
    assert Image.open(tmp_path / found["boxes"][0]["image"]).size == (640, 480)


def test_qwens_size_is_the_one_its_processor_chooses():
    processing = pytest.importorskip("transformers.models.qwen2_vl.image_processing_pil_qwen2_vl")
    chance = np.random.default_rng(0)
    for width, height, most in chance.integers([20, 20, 20_000], [3000, 3000, 3_000_000], (500, 3)).tolist():
        assert qwen_size((width, height), 12_544, most)[::-1] == processing.smart_resize(
            height, width, 28, 12_544, most
        )


def test_internvl_links_phrases_and_states_sizes(bus, tmp_path):
    export("internvl", tmp_path, bus, tasks="grounded")

    record, _, answer = exchanges(tmp_path)["grounded"]
    assert (record["width"], record["height"]) == (640, 480)
    assert re.search(r"<ref>[^<]*bus</ref><box>\[\[100, 100, 500, 500\]\]</box>", answer)


def test_llava_shows_crops_and_keeps_captions_from_passing_for_tokens(bus, tmp_path):
    export("llava", tmp_path, bus)

    found = exchanges(tmp_path)
    assert is_red(Image.open(tmp_path / found["region"][0]["image"]))
    assert found["region"][2] == "A red bus."
    for _, question, answer in found.values():
        assert re.findall(r"<image>|<\|im_end\|>|\[SEG\]", question + answer) == ["<image>"]
    assert "image>" in found["image"][2]
    assert "bus" in found["dense"][2]


def test_glamm_phrases_point_at_their_masks(streets, tmp_path):
    export("glamm", tmp_path, Filters(streets))

    scenes = json.loads((tmp_path / "train.json").read_text())
    rows = [row for row in stored_rows(streets, "grounded") if row["split"] == "train"]
    rows = [row for row in rows if row["source"] == "street"]
    scenes = [scene for scene in scenes if scene["id"] in {coco_id(row["image_id"]) for row in rows}]
    assert [len(scene["groundings"]) for scene in scenes] == [len(row["spans"]["start"]) for row in rows]
    for scene in scenes:
        image = np.asarray(Image.open(tmp_path / "images" / scene["file_name"]))
        for phrase, grounding in scene["groundings"].items():
            assert scene["caption"][slice(*grounding["token_positives"])] == phrase.strip()
            covered = Image.fromarray(image[masks.decode(grounding["rle_masks"][0])][None])
            assert is_red(covered) == ("car" in phrase)
    car = next(each for each in json.loads((tmp_path / "train_referring.json").read_text()) if "car" in each["prompt"])
    assert car["prompt"].startswith("Please segment the object. The object is")
    assert car["segmentation"] == box_mask((8, 8, 24, 16))


def test_glamms_evaluation_finds_a_prediction_for_each_image_of_the_ground_truth(streets, tmp_path):
    export("glamm", tmp_path, Filters(streets))

    # Its inference names each prediction after a file of the folder, and its evaluation opens `<id>.json`.
    predictions = {f"{name[:-4]}.json" for name in os.listdir(tmp_path / "images/test")}
    for kind in ("caption", "mask"):
        images = json.loads((tmp_path / f"test_gcg_coco_{kind}_gt.json").read_text())["images"]
        assert predictions and {f"{image['id']}.json" for image in images} == predictions


def test_glamm_without_masks_says_how_to_get_them(bus, tmp_path):
    with pytest.raises(MircapsError, match="mircaps ground"):
        export("glamm", tmp_path / "out", bus)
    assert not (tmp_path / "out").exists()


def test_webdataset_reads_every_sample_once_after_a_resumed_export(streets, tmp_path):
    webdataset = pytest.importorskip("webdataset")
    options = {"tasks": "region", "split": "train", "shard_megabytes": 0.01}
    export("webdataset", tmp_path, Filters(streets, categories="car"), **options)
    (tmp_path / "train/train-000001.tar").unlink()
    export("webdataset", tmp_path, Filters(streets, categories="car"), **options)

    shards = sorted(map(str, tmp_path.glob("train/*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode("pil").to_tuple("jpg", "json", "txt"))

    cars = [row for row in stored_rows(streets, "region") if row["split"] == "train" and row["category"] == "car"]
    assert sorted(row["region_id"] for _, row, _ in samples) == sorted(row["region_id"] for row in cars)
    assert all(
        is_red(image) and [text] == row["captions"] and str(streets) not in str(row) for image, row, text in samples
    )


def test_a_caption_that_fits_two_boats_is_told_apart_even_if_only_one_has_it(tmp_path):
    files = {
        "a.jpg": jpeg(0, (640, 480), BUS),
        "a.txt": "\n".join(yolo_row(0, (x, 48, 100, 80), (640, 480)).strip() for x in (20, 400)),
        "classes.txt": "boat\n",
        "regions.csv": "file_name,box_index,caption\na.jpg,1,A boat is moving through the water.",
    }
    add(write(tmp_path / "in", files), "sea", region_captions=tmp_path / "in/regions.csv", root=tmp_path / "mircaps")

    export("qwen", tmp_path / "out", Filters(tmp_path / "mircaps"), tasks=["referring"])

    assert "The rightmost boat is moving through the water" in exchanges(tmp_path / "out")["referring"][1]
