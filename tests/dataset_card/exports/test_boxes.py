"""The yolo, coco and mircaps formats."""

import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import yaml
from PIL import Image

from mircaps_card.exports import export
from mircaps_core.chosen import Filters, coco_id
from mircaps_core.folder.clean import remove
from mircaps_fetch import add
from tests.builders import add_street, coco_json, encoded, is_red, jpeg, make_image, write, yolo_row
from tests.grounded_streets import stored_rows

RED = (8, 8, 24, 16)


def boxes_by_stem(root, source=None):
    return {
        row["image_id"].partition("/")[2].removeprefix("street."): sorted(
            (category, bbox)
            for category, bbox, origin in zip(*map(row["objects"].get, ("category", "bbox", "origin")), strict=True)
            if origin == "source"
        )
        for row in stored_rows(root)
        if source in (None, row["source"])
    }


@pytest.mark.parametrize("format", ["yolo", "coco", "mircaps"])
def test_add_reads_back_the_same_boxes(streets, tmp_path, format):
    export(format, tmp_path / "out", Filters(streets, sources="street"), keep_leaks=True)
    options = {"captions": sorted(tmp_path.glob("out/annotations/captions_*"))} if format == "coco" else {}

    add(tmp_path / "out", "back", root=tmp_path / "back", **options)

    assert boxes_by_stem(tmp_path / "back") == boxes_by_stem(streets, "street")
    if format != "yolo":
        back = stored_rows(tmp_path / "back")
        assert all(row["captions"] == [f"A street called {row['image_id'][5:]}."] for row in back)
        assert {row["license"] for row in back} == {"CC-BY-4.0"}
    if format == "mircaps":
        regions = {(row["category"], *row["captions"]) for row in stored_rows(tmp_path / "back", "region")}
        assert regions == {(row["category"], *row["captions"]) for row in stored_rows(streets, "region")}


def test_yolo_links_images_by_split_when_asked_and_leaves_leaks_out(streets, tmp_path):
    result = export("yolo", tmp_path, Filters(streets), link=True)

    rows = stored_rows(streets)
    leaking = sum(row["leaks"] for row in rows)
    links = {str(path.relative_to(tmp_path)): os.readlink(path) for path in tmp_path.glob("images/*/*")}
    assert leaking
    assert links == {
        f"images/{r['split']}/{r['image_id'].replace('/', '.')}.jpg": r["image"]["path"] for r in rows if not r["leaks"]
    }
    assert not any(path.is_symlink() and path.is_dir() for path in tmp_path.rglob("*"))
    assert [count for reason, count in result.counts.items() if "near-duplicate" in reason] == [leaking]
    (warning,) = (note for note in result.notes if "label" in note)
    assert "street" in warning and "yard" in warning
    settings = yaml.safe_load((tmp_path / "train-yolo12s.yaml").read_text())
    appendix_f = {"optimizer": "SGD", "lr0": 0.01, "cos_lr": True, "epochs": 92, "batch": 12, "close_mosaic": 10}
    assert settings.items() >= (appendix_f | {"patience": 50, "imgsz": 640, "amp": True}).items()


def test_ultralytics_rule_finds_the_labels_of_a_source_named_images(root, tmp_path):
    add_street(tmp_path / "in", "images", count=2)

    export("yolo", tmp_path / "out")

    images = list(tmp_path.glob("out/images/*/*"))
    assert len(images) == 2
    for path in images:
        assert os.path.getsize("/labels/".join(str(path.with_suffix(".txt")).rsplit("/images/", 1)))


@pytest.mark.parametrize("format", ["yolo", "mircaps"])
@pytest.mark.parametrize(
    ("options", "classes"),
    [
        ({}, {"0", "7"}),
        ({"model_boxes": True}, {"0", "7", "15"}),
        ({"model_boxes": True, "only_categories": True}, {"0"}),
    ],
)
def test_which_boxes_become_labels(streets, tmp_path, format, options, classes):
    export(format, tmp_path, Filters(streets, categories="car"), **options)

    labels = [path for path in tmp_path.rglob("*.txt") if "labels" in path.parts]
    assert {line.split()[0] for path in labels for line in path.read_text().splitlines()} == classes


def test_only_the_chosen_categories_are_declared(streets, tmp_path):
    for format in ("yolo", "coco", "mircaps"):
        export(format, tmp_path / format, root=streets, categories=["car", "person"], only_categories=True)

    assert yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())["names"] == {0: "person", 1: "car"}
    assert next(tmp_path.glob("mircaps/*/classes.txt")).read_text().split() == ["person", "car"]
    coco = json.loads((tmp_path / "coco/annotations/instances_train.json").read_text())
    assert coco["categories"] == [{"id": 1, "name": "person"}, {"id": 8, "name": "car"}]
    assert {each["category_id"] for each in coco["annotations"]} == {1, 8}


def test_pycocotools_reads_boxes_masks_and_captions(streets, tmp_path):
    coco = pytest.importorskip("pycocotools.coco")
    export("coco", tmp_path, Filters(streets))
    row = next(row for row in stored_rows(streets) if row["split"] == "test" and row["source"] == "street")
    instances = coco.COCO(tmp_path / "annotations/instances_test.json")
    number = coco_id(row["image_id"])

    (car,) = instances.loadAnns(instances.getAnnIds([number], instances.getCatIds(["car"])))

    image = np.asarray(Image.open(tmp_path / "images/test" / instances.imgs[number]["file_name"]))
    assert (car["bbox"], car["area"], car["captions"]) == (
        [8, 8, 24, 16],
        384,
        [f"The red car of {row['file_name'][:-4]}."],
    )
    assert is_red(Image.fromarray(image[instances.annToMask(car) > 0][None]))
    captions = coco.COCO(tmp_path / "annotations/captions_test.json")
    assert [each["caption"] for each in captions.imgToAnns[number]] == row["captions"]


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """Images that readers skip, misread or rewrite, each with a red car, and one that nobody labelled."""
    exif = Image.Exif()
    exif[274] = 6
    turned = [make_image(seed, red=RED).transpose(Image.Transpose.ROTATE_90) for seed in (1, 2)]
    files = {
        "plain.jpg": jpeg(0, red=RED),
        "turned.jpg": encoded(turned[0], exif=exif),
        "turned_too.png": encoded(turned[1], "PNG", exif=exif),
        "trailing.jpg": jpeg(3, red=RED) + b"\0\0",
        "unended.png": encoded(make_image(4, red=RED), "PNG")[:-12],
        "old.gif": encoded(make_image(5, red=RED), "GIF"),
        "other.name.jfif": jpeg(6, red=RED),
        "misnamed.jpg": encoded(make_image(7, red=RED), "PNG"),
        "tiny.png": encoded(make_image(8, (12, 8), red=(1, 1, 3, 2)), "PNG"),
    }
    labels = {f"{name.rpartition('.')[0]}.txt": yolo_row(0, RED) for name in files}
    directory = tmp_path_factory.mktemp("odd")
    add(write(directory / "in", files | labels | {"classes.txt": "car\n"}), "odd", root=directory / "mircaps")
    add(write(directory / "bare", {"bare.jpg": jpeg(9)}), "bare", root=directory / "mircaps")
    assert len(stored_rows(directory / "mircaps")) == 10
    return directory / "mircaps"


def test_every_box_covers_its_object_for_a_reader_that_ignores_exif(odd, tmp_path):
    result = export("yolo", tmp_path, Filters(odd))

    files = list(tmp_path.glob("images/*/*"))
    assert {"odd.misnamed.png", "odd.other.name.jpg", "odd.plain.jpg"} < {path.name for path in files}
    assert len(files) == 9
    assert result.counts["images left out of the box labels: their source has none for them"] == 1
    for path in files:
        image = Image.open(io.BytesIO(path.read_bytes()))
        _, x, y, w, h = map(
            float, (tmp_path / "labels").joinpath(*path.parts[-2:]).with_suffix(".txt").read_text().split()
        )
        corners = np.array([x - w / 2, y - h / 2, x + w / 2, y + h / 2]) * (image.size * 2)
        assert min(image.size) >= 10
        assert is_red(image.crop(corners.round().tolist())), path.name


@pytest.mark.parametrize("format", ["yolo", "coco", "mircaps"])
@pytest.mark.parametrize(("name", "link"), [("plain.jpg", False), ("trailing.jpg", True)])
def test_saving_a_copy_or_an_unended_jpeg_again_leaves_the_original(odd, tmp_path, format, name, link):
    original = next(odd.rglob(name)).read_bytes()
    export(format, tmp_path, Filters(odd), link=link)

    next(tmp_path.rglob(f"*{name}")).write_bytes(b"saved again")

    assert next(odd.rglob(name)).read_bytes() == original


@pytest.mark.parametrize("format", ["yolo", "coco"])
def test_supervision_loads_every_image_and_box(streets, tmp_path, format):
    dataset = pytest.importorskip("supervision").DetectionDataset
    result = export(format, tmp_path, Filters(streets))

    images = str(tmp_path / "images/train")
    if format == "yolo":
        loaded = dataset.from_yolo(images, str(tmp_path / "labels/train"), str(tmp_path / "data.yaml"))
    else:
        loaded = dataset.from_coco(images, str(tmp_path / "annotations/instances_train.json"))

    assert len(loaded) == result.written["images"]["train"]
    assert sum(map(len, loaded.annotations.values())) == result.written["boxes"]["train"]
    for _, image, found in loaded:
        left, top, right, bottom = found.xyxy[0].round().astype(int)
        assert loaded.classes[found.class_id[0]] in ("car", "helmet")
        assert is_red(Image.fromarray(image[top:bottom, left:right, ::-1]))


ULTRALYTICS_READS = """
import json, os, sys, yaml
NETWORK = ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect", "socket.sendto")
sys.addaudithook(lambda event, _: event in NETWORK and os._exit(9))  # it would swallow an exception
from ultralytics.cfg import get_cfg
from ultralytics.data.dataset import YOLODataset
from ultralytics.data.utils import check_det_dataset
for model in ("rtdetr-l", "yolo12s"):
    data = check_det_dataset(get_cfg(overrides=yaml.safe_load(open(f"out/train-{model}.yaml"))).data)
paths = {data.get(split) for split in ("train", "val", "test")} - {None}
sets = [YOLODataset(img_path=path, data=data, augment=False) for path in paths]
print(json.dumps([data["names"][int(each[n]["cls"])] for each in sets for n in range(len(each))]))
"""


def test_ultralytics_skips_no_image_and_changes_no_original(odd, tmp_path):
    if not (installed := os.environ.get("MIRCAPS_ULTRALYTICS")):
        pytest.skip("Ultralytics is AGPL, so only .ci/run installs it, in a folder that MIRCAPS_ULTRALYTICS names")
    before = {path: path.read_bytes() for path in odd.rglob("*") if path.is_file()}
    export("yolo", tmp_path / "out", Filters(odd))

    environment = os.environ | {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(tmp_path)}
    environment["PYTHONPATH"] = installed
    write(tmp_path, {"Ultralytics/Arial.ttf": b""})  # or it would download one
    command = [sys.executable, "-c", ULTRALYTICS_READS]
    read = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=False)

    assert read.returncode == 0, read.stderr
    assert json.loads(read.stdout.splitlines()[-1]) == ["car"] * 9
    assert {path: path.read_bytes() for path in odd.rglob("*") if path.is_file()} == before


def test_a_class_keeps_its_id_when_sources_come_and_go(root, tmp_path):
    def zebra_ids():
        out = export("yolo", tmp_path / "out", sources="z", overwrite=True).directory
        return {path.read_text().split()[0] for path in out.glob("labels/*/*")}

    def add_one(name, seed, category):
        files = {"a.jpg": jpeg(seed), "a.txt": yolo_row(0, RED), "classes.txt": category}
        add(write(tmp_path / name, files), name)

    add_one("m", 0, "moose")
    add_one("z", 1, "zebra")
    assert zebra_ids() == {"16"}

    add_one("a", 2, "ant")
    assert zebra_ids() == {"16"}
    remove("m", root)
    assert zebra_ids() == {"16"}


def test_the_sources_own_masks_are_exported(root, tmp_path):
    labels = coco_json({"a.jpg": [("car", RED, {"segmentation": [[8, 8, 32, 8, 8, 24]]})]})
    add(write(tmp_path / "in", {"a.jpg": jpeg(0), "labels.json": labels}), "mine")

    assert [
        sum(export(format, tmp_path / format).written[what].values())
        for format, what in (("coco", "masks"), ("glamm", "grounded"))
    ] == [1, 1]


@pytest.mark.parametrize("former", ["coco", "mircaps"])
def test_the_papers_layout_has_its_labels_when_it_replaces_another_export(streets, tmp_path, former):
    def labels(directory):
        return {path.relative_to(directory): path.read_bytes() for path in directory.glob("*/**/*.txt")}

    fresh = labels(export("mircaps", tmp_path / "fresh", Filters(streets)).directory)
    export(former, tmp_path / "out", Filters(streets), link=True)

    export("mircaps", tmp_path / "out", Filters(streets), overwrite=True)

    assert fresh and labels(tmp_path / "out") == fresh
