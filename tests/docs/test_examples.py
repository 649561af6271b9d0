"""Every example of the manual, run as written. A page's test supplies what its examples name, and checks the outcome.

`test_NAME` is for docs/NAME.md. A page without one is followed with the demo's sample.
"""

from collections import Counter
from pathlib import Path

import datasets
import pytest
from huggingface_hub import HfApi

from mircaps_cli.demo import demo
from mircaps_core.catalogue import IN_PAPER
from mircaps_core.folder.store import read_folder
from mircaps_fetch import add, fetch
from tests.build.grounding.stand_ins import packed
from tests.builders import coco_json, jpeg, rows, write
from tests.dataset_card.folders import copy_of
from tests.docs import test_examples_with_models
from tests.docs.pages import PAGES, Page
from tests.docs.supplies import offer, read_json
from tests.fetch.inputs.test_datasets import cars, parquet
from tests.fetch.inputs.test_video import drive, film
from tests.standins.sources import release_files, stored, zipped

REPO = "my-lab/mircaps"


def test_readme(reader, world, root):
    demo()
    offer(world, *IN_PAPER)
    Path("photos.zip").write_bytes(zipped({"a.jpg": jpeg(0)}))

    reader.follow(PAGES["readme"])

    assert set(read_folder(root).manifest.sources) == {*IN_PAPER, "mine"}


def test_formats(root):
    """`test_adding` reads the page's two files of captions."""
    page = PAGES["formats"]
    hint, boxes, captions, _ = (block.text for block in page.blocks)
    write("harbour", {"pier.jpg": jpeg(0, (128, 96)), "boxes.csv": boxes, "notes/captions.csv": captions})

    summary = add("harbour", "harbour")

    assert hint.strip() in str(summary)
    assert [row["objects"]["bbox"] for row in rows(root, "image")] == [[[50, 38, 64, 48]]]


def test_loading(reader):
    demo()

    reader.follow(PAGES["loading"])

    assert set(reader.names["people"]["category"]) == {"person"}
    assert reader.names["train"][0]["images"][0].width


def test_sources(reader, world, root):
    minis = dict(zip(IN_PAPER, offer(world, *IN_PAPER), strict=True))
    minis["mcships"].save(Path())
    Path("MIRCaps.zip").write_bytes(zipped(release_files(minis["mcships"])))
    reader.before("--archive", world.reset_counters)

    reader.follow(PAGES["sources"])

    assert read_json(root / "consent.json")["crowdhuman"]["by"] == "prompt"
    assert reader.names["result"].outcomes["cub"].state == "already here"
    assert set(read_folder(root).manifest.sources) == set(IN_PAPER)
    assert not stored(root, "crowdhuman", "unmatched")
    assert not world.asked("google")


def test_adding(reader, root):
    page = PAGES["adding"]
    tables = [block.text for block in PAGES["formats"].blocks if block.language == "csv"][-2:]
    write("benchmark", {"test/a.jpg": jpeg(1)})
    labels = coco_json({"pier.jpg": [("boat", [8, 8, 24, 16]), ("person", [60, 20, 16, 40])]})
    write(".", dict(zip(("captions.csv", "regions.csv"), tables, strict=True)))
    write(".", {"harbour.zip": zipped({"pier.jpg": jpeg(0), "labels.json": labels})})

    reader.follow(page, csv=lambda _saved_above: None)

    (kept, image), (ferry,) = rows(root, "image"), rows(root, "region")
    assert kept["split"] == "test"
    assert (image["captions"], image["license"]) == (["A ferry leaves the pier."], "CC-BY-4.0")
    assert (ferry["category"], ferry["captions"]) == ("watercraft", ["A white ferry with two decks."])
    assert reader.names["summary"].new_images == 0


def test_changing(reader, root):
    page = PAGES["changing"]
    (edits,) = (block.text for block in page.blocks if block.language == "csv")
    captions = "file_name,caption\npier.jpg,A ferry leaves the pier."
    write(".", {"harbour/pier.jpg": jpeg(0), "edits.csv": edits, "captions.csv": captions})
    add("harbour", "harbour", captions="captions.csv")

    reader.follow(page, csv=lambda _saved_above: None)

    assert "Added 1 box, 1 caption and 1 grounded caption. Changed 1 image and 1 caption." in reader.output(
        "mircaps log"
    )
    assert [(row["captions"], row["tags"]) for row in rows(root, "image")] == [
        (["A ferry leaves the pier."], ["night"])
    ]


def test_video_and_datasets(reader, hub, root):
    film("gate.mp4", drive())
    film("recordings/a.mp4", drive(seed=1))
    write(".", {"cars.parquet": parquet(cars())})
    HfApi().create_repo("my-lab/cars", repo_type="dataset")
    hub.push("my-lab/cars", {"data/test-0.parquet": parquet(cars(2, 10))})

    reader.follow(PAGES["video-and-datasets"])

    counts = Counter(row["source"] for row in rows(root, "image"))
    assert counts.pop("gate") > 1 and counts == {"yard": 6, "cars": 2, "more_cars": 3, "two_cars": 2}


def test_duplicates(reader):
    photos = {f"{seed:02}.jpg": jpeg(seed, red=(8, 8, 24, 16)) for seed in range(12)}
    write("photos", photos | {"12.jpg": copy_of(3), "13.jpg": copy_of(11)})

    reader.follow(PAGES["duplicates"])

    assert [(int(a.stem), int(b.stem)) for a, b in reader.names["pairs"]] == [(3, 12), (11, 13)]
    assert [(int(a.stem), int(b.stem)) for a, b in reader.names["some"]] == [(3, 12)]


def test_viewing(reader):
    demo()

    reader.follow(PAGES["viewing"])

    assert len(reader.visited) == 2
    assert "lorikeet" in Path("birds.html").read_text()


def test_exporting(reader):
    demo()

    reader.follow(PAGES["exporting"])

    assert len(list(Path("exports/yolo/labels").rglob("*.txt"))) == 9
    assert read_json("exports/people/annotations/instances_train.json")["annotations"]
    assert Path("exports/shards/train/train-000000.tar").stat().st_size


def test_publishing(reader, world, hub, root, monkeypatch):
    """The published card has examples too."""
    offer(world, "crowdhuman", "ppe")
    fetch(["crowdhuman", "ppe"], accept_license=True, box_order="upstream")

    def follow_card():
        with monkeypatch.context() as patch:
            patch.setenv("MIRCAPS_ROOT", "by-the-card")
            reader.follow(Page(Path("staged/README.md")), bibtex=lambda _not_an_example: None)

    reader.before("mircaps exclude", follow_card)

    reader.follow(PAGES["publishing"])

    for copy in ("copy", "by-the-card"):
        assert len(packed(copy, "image")) == 6
    assert len(packed(root, "image")) == 5
    assert list(hub.repos[REPO].tags) == ["v1.0.1"] and len(hub.repos[REPO].commits) == 1
    assert not any(b"1a0d6000" in data for name, data in hub.files(REPO, "v1.0.1").items() if name.startswith("data/"))


def test_the_folders_own_readme(root):
    demo()
    (call,) = [span for span in Page(root / "README.md").code_spans if "load_dataset" in span]

    loaded = eval(call, {"datasets": datasets, "FOLDER": "mircaps", "CONFIG": "image"})

    assert loaded["train"][0]["source"] == "sample"


def has_a_test(page):
    return f"test_{page.replace('-', '_')}" in globals() | vars(test_examples_with_models)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if page.blocks and not has_a_test(name)])
def test_any_other_page(reader, name):
    demo()

    reader.follow(PAGES[name])
