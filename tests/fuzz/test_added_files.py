"""Whatever a damaged file holds, `add` refuses it in words, or stores only boxes that are sound."""

import io
import json
import shutil
import tarfile
import zipfile
from importlib import import_module
from pathlib import Path

import pytest
from PIL import Image

from mircaps_core.folder.commit import open_folder
from mircaps_core.images.reading import decode, read_header
from mircaps_core.masks import edges_of
from mircaps_core.report import Report
from mircaps_fetch import add
from mircaps_fetch.captions.reading import CaptionFile, read_captions
from mircaps_fetch.labels.formats import read_labels
from mircaps_fetch.tree import Unreadable, file_member, open_tree
from tests.builders import coco_json, encoded, jpeg, make_image, voc_xml, write, yolo_row
from tests.fetch.captions.test_found import OF_THE_BOX, OF_THE_IMAGE, TABLES
from tests.fetch.labels.test_masks import INPUTS, RLE
from tests.fetch.labels.tool_exports import BOX, TENSORFLOW_CSV, cvat, labelme, studio
from tests.fuzz.mutations import survivors

YOLO = {"a.jpg": jpeg(0), "a.txt": yolo_row(0, BOX) + yolo_row(1, (40, 20, 9, 30)), "classes.txt": "car\nbus"}
ODD_BOXES = [("car", BOX, {"attributes": {"rotation": 30}}), ("bus", [], {"segmentation": [[1, 2, 30, 4, 9, 40]]})]
LABELS = {
    "a.txt": YOLO["a.txt"] + "1 .1 .1 .5 .2 .3 .6\n0 .5 .5 .2 .2 .5 .5 2\n",
    "classes.txt": "0 car\n1 bus",
    "data.yaml": "nc: 2\nnames: &n\n  0: car\n  1: bus\nroboflow: {license: MIT}\nother: *n\n",
    "a.xml": voc_xml([("car", BOX)]),
    "instances.json": coco_json({"a.jpg": ODD_BOXES})[:-1] + ', "licenses": [{"id": 1, "name": "MIT"}]}',
    "annotations.xml": cvat(
        '<box label="a" xtl="8" ytl="8" xbr="32" ybr="24" rotation="9"/><polygon label="b" points="1,2;30,4;9,40"/>'
    ),
    "project.json": studio(),
    "a.json": labelme(),
    "_annotations.csv": TENSORFLOW_CSV,
    "cells.csv": 'image,class,bbox,caption\na.jpg,car,"[30, 8, 24, 16]",A car.\n',
    "runs.json": INPUTS["coco runs"]["x.json"],
    "rle.json": INPUTS["coco rle without a box"]["x.json"],
    "mask.xml": INPUTS["cvat mask"]["x.xml"],
    "brush.json": INPUTS["label studio brush"]["x.json"],
    "parts/a.json": INPUTS["labelme parts"]["a.json"],
    "sa1b/a.json": json.dumps(
        {"image": {"width": 96, "height": 64}, "annotations": [{"bbox": BOX, "segmentation": RLE, "predicted_iou": 1}]}
    ),
    "region_descriptions.json": OF_THE_BOX["visual genome"]["region_descriptions.json"],
}
CAPTIONS = {
    "captions": "Title\nfile_name,caption_1,caption_2\na.jpg,\"A car, red.\",\"['A bus.', 'Two']\"\n",
    "captions as coco": json.dumps(
        {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "A car."}]}
    ),
    "region_captions by index": "file_name,box_index,category,caption\na.jpg,0,car,A car.\na.jpg,1,1,A bus.\n",
    "region_captions by corners": "image;xmin;ymin;xmax;ymax;caption\na.jpg;8;8,0;32;24;A car.\n",
    "region_captions by crop": "crop\tcaption\na_car_0.jpg\tA car.\na_1.jpg\tA bus.\n",
    "region_captions as json": json.dumps({"file_name": "a.jpg", "bbox": BOX, "captions": ["A car.", "It is red."]}),
    "metadata": 'file_name,license,metadata\na.jpg,CC-BY-4.0,"{""year"": 1999, ""kind"": ""gull""}"\n',
}


def fresh(files):
    shutil.rmtree("in", ignore_errors=True)
    return write("in", files)


def around(name, data):
    return fresh((YOLO if name.endswith((".txt", ".yaml")) else {"a.jpg": YOLO["a.jpg"]}) | {name: data})


def stored(path, **files):
    shutil.rmtree("mircaps", ignore_errors=True)
    add(path, "x", **files)
    folder = open_folder("mircaps")
    boxes = folder.table("x", "boxes").to_pylist()
    for box in boxes:
        assert 0 <= box["x"] < box["x"] + box["width"] <= 96 and 0 <= box["y"] < box["y"] + box["height"] <= 64
        assert box["category"]
        assert box["mask"] is None or len(edges_of({"size": [64, 96], "counts": box["mask"]}))
    assert set(folder.table("x", "captions")["box"].to_pylist()) <= {0, *(box["box"] for box in boxes)}
    for facts in folder.table("x", "images")["metadata"].to_pylist():
        json.loads(facts, parse_constant=pytest.fail)


def read_tree(path, read):
    report = Report()
    with open_tree([("", path)], Path(), report) as members:
        return read(members, report)


@pytest.mark.parametrize("name", LABELS)
@pytest.mark.slow
def test_damaged_labels(root, name):
    sample = LABELS[name].encode()

    for labelled in survivors(sample, 150, lambda data: read_tree(around(name, data), read_labels)):
        assert [each.member.name for each in labelled.images] == ["a.jpg"]
    survivors(sample, 8, lambda data: stored(around(name, data)))


@pytest.mark.parametrize("kind", CAPTIONS)
@pytest.mark.slow
def test_damaged_captions(root, kind):
    path, sample = fresh(YOLO), CAPTIONS[kind].encode()

    survivors(sample, 15, lambda data: stored(path, **{kind.split()[0]: write(".", {"given": data}) / "given"}))


@pytest.mark.parametrize("name", [*TABLES, "karpathy", "llava"])
def test_damaged_tables(root, name):
    sample = TABLES.get(name) or OF_THE_IMAGE[name]["d.json"]

    def read(data):
        file = write(".", {(given := name if name in TABLES else "d.json"): data}) / given
        return read_captions(CaptionFile(file_member(file), "image", ""), {})

    for found in survivors(sample if isinstance(sample, bytes) else sample.encode(), 100, read):
        assert len(found.text) == len(found.record)


@pytest.mark.parametrize(
    ("source", "name", "sample"),
    [
        (
            "crowdhuman",
            "a.odgt",
            '{"ID": "a", "gtboxes": [{"tag": "person", "fbox": [1, 2, 9, 9], "hbox": [1, 2, 3, 4]}]}',
        ),
        ("fgvc_aircraft", "images_box.txt", "a 1 2 30 40\n"),
        ("cub", "bounding_boxes.txt", "1 1.0 2.0 30.0 40.0\n"),
    ],
)
def test_damaged_labels_of_a_source(root, source, name, sample):
    files = {"a.jpg": b"", "images.txt": "1 x/a.jpg", "image_class_labels.txt": "1 1", "classes.txt": "1 001.Gull"}
    read = import_module(f"mircaps_fetch.sources.{source}").read

    for labelled in survivors(sample.encode(), 100, lambda data: read_tree(fresh(files | {name: data}), read)):
        assert len(labelled.images) == 1


FILES = {"é/a.txt": b"0 .5 .5 .1 .1\n" * 9, "b.txt": bytes(range(256)), "c.txt": b""}


def packed(method):
    buffer = io.BytesIO()
    if isinstance(method, int):
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, data in FILES.items():
                archive.writestr(zipfile.ZipInfo(name), data, method)
        return buffer.getvalue()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in FILES.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    data = buffer.getvalue()[: 8 * 512]
    return import_module(method).compress(data, **{"mtime": 0} if method == "gzip" else {}) if method else data


@pytest.mark.parametrize(
    "method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA, "", "gzip", "bz2", "lzma"]
)
def test_a_damaged_archive_never_gives_other_bytes_or_fewer_files(root, method):
    def contents(members, report):
        found = []
        for member in members:
            try:
                found.append(member.read())
            except Unreadable:
                found.append(None)
        return found

    def read(data):
        return read_tree(write(".", {"in.zip": data}) / "in.zip", contents)

    for found in survivors(packed(method), 200, read):
        # A plain tar has no checksum of its files, and a zip none of its list of them.
        assert method == "" or set(found) <= {None, *FILES.values()}
        assert isinstance(method, int) or len(found) == len(FILES)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"])
def test_a_damaged_image_has_the_size_of_its_header_or_is_refused(format):
    exif = Image.Exif()
    exif[0x0112] = 6

    def read(data):
        header = read_header(data)
        if header.width * header.height < 10**6:
            assert decode(data).shape == (header.height, header.width, 3)

    survivors(encoded(make_image(0, (12, 8)), format, exif=exif), 200, read)
