"""As test_examples.py, for the pages whose examples run a model."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mircaps_assess.review import export_ratings, open_study
from mircaps_build import caption, ground
from mircaps_build.training.detector import APPENDIX_F
from mircaps_cli.demo import demo
from mircaps_core.catalogue import IN_PAPER
from mircaps_core.folder.store import read_folder
from mircaps_fetch import add, fetch
from mircaps_fetch.hosts import Http
from tests.assess.review.rating import rate
from tests.build.grounding.stand_ins import BLOCKS, add_blocks, packed
from tests.builders import add_street, coco_json, jpeg, street, write
from tests.dataset_card.folders import published_rows
from tests.docs.pages import CHECKOUT, PAGES, SOURCE_ROOTS
from tests.docs.shell import interpret
from tests.docs.supplies import offer, read_json
from tests.fetch.inputs.test_video import drive, film
from tests.standins import sources as miniatures
from tests.standins.sources import stored


def add_one_for_each_split(name="street"):
    """Training takes a step for each batch, so only two images are for training."""
    add_street("all", name, root="trial", count=30)
    splits = {row["file_name"]: row["split"] for row in stored("trial", name, "images")}
    kept = [file for split in ("train", "validation", "test") for file in splits if splits[file] == split]
    for file in set(splits) - {*kept[:2], *(file for file in kept if splits[file] != "train")}:
        Path("all", "images", file).unlink()
    add("all", name, captions="all/captions.csv", region_captions="all/regions.csv")


@pytest.mark.usefixtures("tiny_models", "able_models")
def test_get_and_train(reader, world, capfd):
    offer(world, *IN_PAPER)
    reader.before("mircaps train", capfd.readouterr)

    reader.follow(PAGES["get-and-train"])

    assert Path("runs/smolvlm/model.safetensors").is_file()
    assert "%|" not in capfd.readouterr().err, "a library's progress bar"


@pytest.mark.usefixtures("tiny_models", "able_models")
def test_your_own_data(reader, hub):
    film("recordings/gate.mp4", drive())

    reader.follow(PAGES["your-own-data"], csv=lambda block: Path("edits.csv").write_text(block.text))

    assert hub.repos["my-lab/yard"].private and list(hub.repos["my-lab/yard"].tags) == ["v1.0.0"]
    assert "A red car enters the yard." in published_rows(Path("staged"), "image")[0]["captions"]
    assert all(row["captions"] for row in published_rows(Path("staged"), "region"))
    assert all(published_rows(Path("staged"), "grounded")[0]["objects"]["mask"])


@pytest.mark.usefixtures("able_models")
def test_regenerate_captions(reader, world, root):
    offer(world, "ppe")

    reader.follow(PAGES["regenerate-captions"])

    assert {info["origin"] for row in packed(root, "region") for info in row["caption_info"]} == {"model:stand-in"}


@pytest.mark.usefixtures("able_models")
def test_captioning(reader, world, root):
    offer(world, "cub")
    fetch("cub", accept_license=True)
    add(street("cams", 2), "my_cams", format="yolo")

    def use_recipe(block):
        Path("short.toml").write_text(block.text)
        caption(sources=["my_cams"], recipe="short.toml", set_name="short", use="replace")

    reader.follow(PAGES["captioning"], toml=use_recipe)

    images = {row["source"]: row for row in packed(root, "image")}
    assert {info["origin"] for info in images["cub"]["caption_info"]} == {"model:stand-in"}
    assert [info["aspect"] for info in images["my_cams"]["caption_info"]] == ["damage"]
    assert {"trial", "mine"} <= set(read_folder(root).manifest.caption_sets)


@pytest.mark.usefixtures("tiny_models")
def test_engines(reader, root):
    add(street("street", 1), "street", format="yolo")

    reader.follow(PAGES["engines"])

    assert len(packed(root, "image")[0]["captions"]) > 4


def test_scaling(reader, root):
    add(street("street", 2), "street", format="yolo")

    reader.follow(PAGES["scaling"])

    assert len(packed(root, "image")[0]["captions"]) > 4
    assert [bool(server.calls) for server in reader.servers.values()] == [True, True]


@pytest.mark.usefixtures("able_models")
def test_grounding(reader, root):
    add_blocks("blocks", root, labelled=("red", "blue"))

    reader.follow(PAGES["grounding"])

    row = reader.names["row"]
    assert (row["method"], row["objects"]["origin"]) == ("model", ["source", "source", "model"])
    assert row["objects"]["bbox"][2] == list(BLOCKS["green"][1])
    assert reader.names["bitmaps"][0].any() and reader.names["back"]["caption"] == row["caption"]


@pytest.mark.usefixtures("tiny_models", "able_models")
def test_labelling_models(reader, root):
    add_blocks("part", root, labelled=("red", "blue"))
    reader.before("--drc drc", lambda: add_blocks("rest", root, labelled=("red",), name="rest", seeds=(9,)))

    reader.follow(PAGES["labelling-models"])

    assert all(read_json(f"{kind}/mircaps-training.json")["losses"] for kind in ("drc", "scm"))
    assert re.search("drc/drc@.*scm/scm@", json.dumps(read_folder(root).manifest.grounding.runs[-1]))


@pytest.mark.usefixtures("tiny_models")
def test_quality(reader, root):
    files = {f"{seed}.jpg": jpeg(seed, (256, 192)) for seed in range(3)}
    add(
        write("photos", files | {"captions.csv": "file_name,caption\n0.jpg,A bus."}),
        "photos",
        captions="photos/captions.csv",
    )
    write(".", {"my_test/copy.jpg": files["0.jpg"]})

    reader.follow(PAGES["quality"])

    assert not json.loads(reader.output("mircaps assess --json"))["left_out"]
    assert "against.csv" in reader.output("mircaps assess --against")


@pytest.mark.usefixtures("able_models")
def test_review(reader, root):
    """Two more raters, each with a folder of their own."""
    for folder in (root, "b", "theirs"):
        add_street("street", root=folder, count=2)
    caption(set_name="smolvlm", use="off")
    for rater in ("b", "theirs"):
        rate(open_study(rater), rater, [[1, 0] * 4] * 4)
        export_ratings(open_study(rater), f"{rater}.json")

    reader.follow(PAGES["review"])

    results = reader.names["mircaps"].review(report=True).report.results
    assert set(results.people["image"].raters) == {"b", "theirs"}
    assert re.search(r"gave [1-9]\d* answers", reader.output("mircaps review --judge"))


@pytest.mark.usefixtures("tiny_models", "able_models")
@pytest.mark.slow
def test_training(reader, monkeypatch):
    monkeypatch.setitem(APPENDIX_F, "epochs", 2)
    add_one_for_each_split()
    reader.before("export llava", lambda: ground())

    reader.follow(PAGES["training"])

    runs = {path.parent.name for path in Path("runs").glob("*/model.safetensors")}
    assert runs == {"smolvlm", "short", "rtdetr", "blip", "blip2", "qwen2.5-vl"}
    assert "mAP@50" in reader.output("mircaps eval detection")
    assert all(read_json(f"exports/{name}/train.json") for name in ("llava", "qwen", "sa2va"))


@pytest.mark.usefixtures("tiny_models")
def test_evaluating(reader, root):
    page = PAGES["evaluating"]
    boxes, truth = [block.text for block in page.blocks if block.language == "json"]
    # In a source of this name, an image of this name falls into the test split.
    files = {"tug.jpg": jpeg(0), "labels.json": coco_json({"tug.jpg": [("boat", [8, 8, 24, 16])]})}
    write(".", {"captions.csv": "file_name,caption\ntug.jpg,A tug.", "boxes.json": boxes, "old-boxes.json": "[]"})
    region = {"image_id": 1, "caption": "the tug", "bbox": [8, 8, 24, 16]}
    refcocog = json.dumps({"images": [{"id": 1, "file_name": "tug.jpg"}], "annotations": [region]})
    write(".", {"truth.json": truth, "refcocog.json": refcocog, "train2014/tug.jpg": jpeg(0)})
    add(write("harbour", files), "harbour", captions="captions.csv")

    reader.follow(page, json=lambda _saved_above: None)

    assert re.search(r"mAP@50 +1\.0", reader.output("mircaps eval detection"))
    assert json.loads(reader.output("mircaps eval captions captions.json"))["overall"]["pictures"] == 1


@pytest.mark.usefixtures("tiny_models")
@pytest.mark.slow
def test_architecture(reader, world, root, monkeypatch, tmp_path):
    """The source is added to a copy of the checkout, in which its commands then run."""
    demo()
    write(".", {"bus.jpg": jpeg(0)})
    clone = tmp_path / "clone"
    for name in [*SOURCE_ROOTS, "tests"]:
        shutil.copytree(CHECKOUT / name, clone / name)
    shutil.copy(CHECKOUT / "pyproject.toml", clone)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(str(clone / name) for name in SOURCE_ROOTS))

    def save_or_run(block):
        if block.text.startswith("SourceFacts("):
            catalogue = clone / "core/mircaps_core/catalogue.py"
            catalogue.write_text(catalogue.read_text().replace("    ),\n)\n", f"    ),\n{block.text},\n)\n"))
        elif "SOURCE = " in block.text:
            (clone / "fetch/mircaps_fetch/sources/harbour.py").write_text(block.text)
        elif block.text.startswith("def harbour"):
            with (clone / "tests/standins/sources.py").open("a") as file:
                file.write(block.text)
            names = dict(vars(miniatures))
            exec(block.text, names)
            world.offer(Http("https://example.org/harbour.zip"), names["harbour"]().files["harbour.zip"])
        else:
            reader.run_python(block)

    def run_in_clone(words):
        module = {"mircaps": "mircaps_cli", "pytest": "pytest"}[words[0]]
        done = subprocess.run([sys.executable, "-m", module, *words[1:]], cwd=clone, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    reader.follow(PAGES["architecture"], python=save_or_run, sh=lambda block: interpret(block.text, run_in_clone))

    aspects = {info["aspect"] for row in packed(root, "image") for info in row["caption_info"]}
    assert "colour" in aspects and "size" not in aspects
    pier, _quay = published_rows(clone / "staged", "image")
    assert (pier["image_id"], pier["objects"]["category"]) == ("harbour/pier", ["watercraft", "person"])
    card = (clone / "staged" / "README.md").read_text()
    assert "13 sources" not in card and "The Harbour dataset" in card
    name, text, log_odds = reader.names["result"]
    assert name == "bus.jpg" and text.startswith("The bus is") and isinstance(log_odds, float)
    assert len(reader.names["scores"]) == 2
