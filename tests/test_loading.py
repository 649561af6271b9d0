import os
import pickle
import shutil
import subprocess
import sys
from collections import Counter

import datasets
import pytest

import mircaps
from mircaps_core import stripes
from mircaps_core.folder import packing
from mircaps_core.folder.commit import writing
from mircaps_core.text.nouns import spoken_noun
from mircaps_fetch import add
from tests.builders import add_street, is_red, jpeg, rows, write


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    base = tmp_path_factory.mktemp("loading")
    root = base / "mircaps"
    add_street(base / "a", "alley", root, count=30, license="CC-BY-4.0")
    add_street(base / "b", "bridge", root, count=30, first_seed=100, domain="cctv", class_map={"car": "boat"})
    return root


def everything(loaded):
    return [row for split in loaded.values() for row in split]


@pytest.mark.parametrize("config", ["image", "region", "grounded"])
def test_our_loader_stock_loading_and_streams_agree(built, config):
    stock, ours = datasets.load_dataset(str(built), config), mircaps.load_dataset(config, root=built)

    assert type(ours) is datasets.DatasetDict
    assert list(ours) == ["train", "validation", "test"]
    assert ours["train"].features == stock["train"].features
    assert (
        everything(ours) == everything(stock) == everything(datasets.load_dataset(str(built), config, streaming=True))
    )
    streamed = everything(mircaps.load_dataset(config, root=built, streaming=True))
    assert len(streamed) == len(everything(stock))
    assert all(row in streamed for row in everything(stock))


def test_a_region_row_is_the_crop_with_its_image_undecoded_unless_asked_for(built):
    row = mircaps.load_dataset("region", "train", root=built)[0]

    assert is_red(row["image"])
    assert row["context"]["bytes"] is None
    assert row["region_id"].startswith(row["image_id"] + "#")
    assert mircaps.load_dataset("region", "train", root=built, context=True)[0]["context"].size == (96, 64)


def test_every_grounded_span_slices_to_a_phrase_about_its_object(built):
    for row in rows(built, "grounded"):
        categories = dict(zip(row["objects"]["region_id"], row["objects"]["category"], strict=True))
        spans = list(zip(row["spans"]["start"], row["spans"]["end"], row["spans"]["region_ids"], strict=True))
        assert {region for _, _, ids in spans for region in ids} == set(categories)
        for start, end, ids in spans:
            assert spoken_noun(categories[ids[0]]).name in row["caption"][start:end].lower()
        assert (row["method"], row["objects"]["mask"]) == ("composed", [None, None])
        assert row["caption"].startswith("A street called")


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("config", "filters", "expected"),
    [
        ("region", {"sources": "alley"}, {"alley": 60}),
        ("region", {"categories": ["ship", "Car"]}, {"alley": 30, "bridge": 30}),
        ("image", {"categories": "watercraft"}, {"bridge": 30}),
        ("grounded", {"domain": "cctv"}, {"bridge": 30}),
        ("region", {"license": "commercial", "categories": "person"}, {"alley": 30}),
        ("image", {"license": ["unknown"]}, {"bridge": 30}),
    ],
)
def test_filters_choose_rows(built, config, filters, expected, streaming):
    loaded = mircaps.load_dataset(config, root=built, streaming=streaming, **filters)

    assert Counter(row["source"] for row in everything(loaded)) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "regions"}, "Choose from: image, region, grounded"),
        ({"sources": ["aley"]}, "Its sources: alley, bridge"),
        ({"categories": ["car", "persn"]}, "No source labels persn"),
        ({"sources": "alley", "domain": "cctv"}, r"alley \(general\), bridge \(cctv\)"),
        ({"sources": "bridge", "license": "commercial"}, "the licences unknown.*mircaps add --license"),
        ({"license": "free"}, "not a licence"),
        ({"root": "/nowhere/mircaps"}, "mircaps demo"),
    ],
)
def test_an_empty_selection_says_why(built, arguments, message):
    with pytest.raises(mircaps.MircapsError, match=message):
        mircaps.load_dataset(**{"root": built} | arguments)


def test_an_empty_config_or_split_says_what_to_run(root):
    add(write("in", {"a.jpg": jpeg(0)}), "x")

    with pytest.raises(mircaps.MircapsError, match="--region-captions"):
        mircaps.load_dataset("region")
    with pytest.raises(mircaps.MircapsError, match=r"is in the (test|validation) split.*mircaps add"):
        mircaps.load_dataset("image", split="test+validation")


def test_trl_examples_are_one_per_caption_and_hold_no_pixels(root):
    write(".", {"r.csv": "file_name,box_index,aspect,caption\np0.jpg,0,color,It is red."})
    add_street("in", count=1)
    add("in", "street", region_captions="r.csv")

    (examples,) = mircaps.load_dataset("region", format="trl", categories="car").values()

    assert examples.column_names == ["images", "prompt", "completion"]
    assert [[turn["content"][-1]["text"] for turn in row["prompt"] + row["completion"]] for row in examples] == [
        ["Describe the colour of the object.", "It is red."],
        ["Describe the object in the image.", "The red car of p0."],
    ]
    assert is_red(examples[0]["images"][0])
    assert examples.data["images"][0][0]["bytes"].as_py() is None
    in_context = everything(mircaps.load_dataset("region", format="trl", context=True, prompt="What?"))[0]
    assert [image.size for image in in_context["images"]] == [(24, 16), (96, 64)]
    assert [part["text"] for part in in_context["prompt"][0]["content"]] == [None, None, "What?"]


def widths(batch):
    return {"width": [image.width for image in batch["image"]]}


def test_rows_survive_the_usual_operations(built):
    cars = mircaps.load_dataset("region", "train", root=built, categories="car").shuffle(seed=0).select(range(6))

    mapped = cars.map(lambda row: {"red": bool(is_red(row["image"]))})
    assert list(mapped["red"]) == [True] * 6
    assert is_red(pickle.loads(pickle.dumps(mapped))[0]["image"])
    assert cars.with_transform(widths)[:2] == {"width": [24, 24]}


@pytest.mark.parametrize("streaming", [False, True])
def test_dataloader_workers_see_every_row_once(built, streaming):
    torch = pytest.importorskip("torch")
    train = mircaps.load_dataset("region", "train", root=built, streaming=streaming).shuffle(seed=0)

    loader = torch.utils.data.DataLoader(train, batch_size=8, num_workers=2, collate_fn=list)

    seen = sorted(row["region_id"] for batch in loader for row in batch if row["image"].width)
    assert seen == sorted(mircaps.load_dataset("region", "train", root=built)["region_id"])


def test_a_shuffled_stream_mixes_sources_even_with_a_small_buffer(built):
    stream = mircaps.load_dataset("region", "train", root=built, streaming=True).shuffle(seed=0, buffer_size=4)

    sources = [row["source"] for row in stream]

    assert all(len(set(sources[start : start + 24])) == 2 for start in range(0, len(sources) - 24, 8))


def test_stripes_that_cut_across_row_groups_lose_no_row(root, monkeypatch):
    for module in (packing, stripes):
        monkeypatch.setattr(module, "ROWS_PER_GROUP", 3)
    monkeypatch.setattr(stripes, "_MOST_ROWS", 7)
    add_street("in", count=40)

    expected = sorted(row["region_id"] for row in rows(root, "region"))
    for streaming in (False, True):
        assert (
            sorted(row["region_id"] for row in everything(mircaps.load_dataset("region", streaming=streaming)))
            == expected
        )


@pytest.mark.parametrize("obstacle", [None, "read-only", "busy"])
def test_a_moved_folder_loads(root, monkeypatch, obstacle):
    add_street("in", count=2)
    shutil.move(root, "moved")
    if obstacle == "read-only":
        monkeypatch.setattr(os, "access", lambda *_: False)

    def load():
        return everything(mircaps.load_dataset("region", root="moved", context=True))[0]

    if obstacle == "busy":
        monkeypatch.setattr("mircaps_core.folder.commit.commit", lambda folder: None)
        with writing("moved"):
            row = load()
    else:
        row = load()

    assert is_red(row["image"])
    assert row["context"].size == (96, 64)


def test_importing_the_loader_leaves_pillows_warning_of_huge_images_on():
    program = "import mircaps, PIL.Image as I; I.MAX_IMAGE_PIXELS = 3; I.new('L', (3, 3)).crop((0, 0, 2, 2))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "DecompressionBombWarning" in done.stderr
