"""The limits of docs/formats.md, from both sides, under a cap on memory and processor time."""

import bz2
import gzip
import io
import json
import os
import struct
import sys
import tarfile
import zipfile
import zlib
from pathlib import Path

import openpyxl
import pytest
from PIL import Image

from mircaps_assess.evaluation import Scoring, evaluate_captions, evaluate_referring
from mircaps_assess.review import merge_ratings
from mircaps_build.captioning.recipe import load_recipe
from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch import add
from mircaps_fetch.captions.names import ImageNames
from mircaps_fetch.labels.coco import read_coco
from mircaps_fetch.tree import Member, file_member, open_tree
from tests.builders import coco_json, encoded, jpeg, voc_xml, write, yolo_row
from tests.fetch.captions.test_found import TABLES
from tests.fetch.labels.tool_exports import BOX

if sys.platform != "linux":
    pytest.skip("the caps are Linux's", allow_module_level=True)

from tests.capped import capped

pytestmark = pytest.mark.usefixtures("root")

# An `add` of one image takes about 100 MB, mostly for libraries' code.
LITTLE = 300
YOLO = {"a.jpg": jpeg(0), "a.txt": yolo_row(0, BOX), "classes.txt": "car"}
LAUGHS = "<!DOCTYPE a [<!ENTITY e0 'ha'>" + "".join(f"<!ENTITY e{n + 1} '{f'&e{n};' * 9}'>" for n in range(12)) + "]>"
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


def saved(files):
    """A number stands for a sparse file of that size."""
    path = write("in", {name: b"" if isinstance(content, int) else content for name, content in files.items()})
    for name, content in files.items():
        if isinstance(content, int):
            os.truncate(path / name, content)
    return path


def captions(text, columns=2):
    others = range(columns - 2)
    return f"file_name,caption{''.join(f',c{n}' for n in others)}\na.jpg,{text}{',1' * len(others)}\n"


def png_claiming(width, height):
    data = encoded(Image.new("1", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def workbook_with_a_far_cell():
    book, content = openpyxl.Workbook(), io.BytesIO()
    for _ in range(1300):
        book.active.append(["a.jpg"])
    book.active["XFD1048576"] = "x"
    book.save(content)
    return content.getvalue()


PAST = {
    "a file's size": ({"c.csv": 2_000_000_001}, "the limit is 2.0 GB"),
    "a caption": ({"c.csv": captions("a" * 20_001)}, "the limit is 20,000"),
    "a line without end": ({"c.csv": 'file_name,caption\na.jpg,"' + "a " * 5_000_000}, "quotation mark"),
    "columns": ({"c.csv": captions("A car.", 1001)}, "1,000 columns"),
    "fields": ({"c.jsonl": "".join(f'{{"k{n}": 1}}\n' for n in range(1001))}, "1,000 fields"),
    "missing cells": ({"c.csv": captions("A car.", 1000) + "a.jpg,A car.\n" * 20_000}, "20,000,000 cells"),
    "missing fields": ({"c.jsonl": "".join(f'{{"k{n % 1000}": 1}}\n' for n in range(20_001))}, "20,000,000 cells"),
    "nested captions": ({"c.json": "[" * 10**6}, "nests too deeply"),
    "nested coco": ({"x.json": '{"images": [], "bbox": ' + "[" * 10**6}, "nests too deeply"),
    "a far cell of a workbook": ({"c.xlsx": workbook_with_a_far_cell()}, "20,000,000 cells"),
    "a caption in a text file": ({"text/a.txt": "a " * 10_001}, "the limit is 20,000"),
    "class names": ({"classes.txt": 1_000_001}, "1,000,000 bytes"),
    "a class name": ({"classes.txt": "a" * 1001}, "1,000 characters"),
    "nested yaml": ({"data.yaml": "names: " + "[" * 50 + "]" * 50}, "deeper than 50"),
    "xml entities": ({"a.txt": None, "x.xml": LAUGHS + "<annotations>&e12;</annotations>"}, "entities"),
}


@pytest.mark.parametrize("case", PAST)
def test_input_past_a_limit_is_refused(case):
    files, message = PAST[case]
    path = saved({name: content for name, content in (YOLO | files).items() if content is not None})
    given = [path / name for name in files if name.startswith("c.")]

    with pytest.raises(MircapsError, match=message):
        capped(LITTLE, add, path, "x", captions=given)


UNDER = {
    "a caption": {"c.csv": captions("a " * 10_000)},
    "columns": {"c.csv": captions("A car.", 1000)},
    "class names": {"classes.txt": "car" + "\n" * 999_997},
    "a class name": {"classes.txt": "a" * 1000},
    "another yaml file": {"other.yaml": "\n" * 1_000_000},
    "nested yaml": {"data.yaml": "names: [car]\nmore: " + "[" * 49 + "]" * 49},
    "yaml aliases": {"data.yaml": ALIASES + "names: [car]\ntask: *a30\nroboflow: {license: *a30}"},
    "nested xml": {"a.xml": voc_xml([("car", BOX)]).replace("<size>", "<a>" * 10**5 + "</a>" * 10**5 + "<size>")},
}


@pytest.mark.parametrize("case", UNDER)
def test_input_at_a_limit_is_read(case):
    path = saved(YOLO | {"c.csv": captions("A car.")} | UNDER[case])

    summary = capped(LITTLE, add, path, "x", captions=path / "c.csv")

    assert (summary.boxes, summary.captions, summary.counts) == (1, 1, {})


def test_images_and_labels_past_a_limit_are_dropped_and_the_rest_stay():
    images = {"huge.png": png_claiming(13_378, 13_378), "long.png": png_claiming(65_501, 1), "big.png": 2 * 10**9 + 1}
    images |= {"edge.png": encoded(Image.new("L", (65_500, 1)), "PNG"), "b.jpg": jpeg(1), "c.jpg": jpeg(2)}
    labels = {f"{Path(name).stem}.xml": "<annotation/>" for name in images}
    labels |= {"b.xml": 50_000_001, "c.xml": LAUGHS + "<annotation>&e12;</annotation>"}

    summary = capped(LITTLE, add, saved(images | labels), "x")

    report = summary.report.read_text()
    assert summary.images == 1
    assert report.count("178,956,970 pixels, and 65,500 a side") == 2
    assert all(limit in report for limit in ("the limit is 2.0 GB", "over 50,000,000 bytes", "declares entities"))


def test_a_zip_member_never_unpacks_past_the_size_that_it_claims():
    with zipfile.ZipFile("in.zip", "w") as archive:
        archive.writestr("a.jpg", jpeg(0))
        for method, packed in (
            (zipfile.ZIP_BZIP2, bz2.compress(bytes(10**8))),
            (zipfile.ZIP_DEFLATED, zlib.compress(bytes(10**8), 1, -15)),
        ):
            archive.writestr(f"{method}.jpg", packed)
            archive.filelist[-1].compress_type, archive.filelist[-1].file_size = method, 1000

    assert capped(90, sizes_read, "in.zip") == [None, None, len(jpeg(0))]


def sizes_read(path):
    sizes = []
    with open_tree([("", Path(path))], Path(), Report()) as members:
        for member in members:
            try:
                sizes.append(len(member.read()))
            except MircapsError:
                sizes.append(None)
    return sizes


@pytest.mark.parametrize(
    ("kind", "message"), [(tarfile.REGTYPE, "100 times the archive's size"), (tarfile.XHDTYPE, "a header claims")]
)
def test_a_tar_that_would_swell_is_refused_unread(kind, message):
    first, bomb = tarfile.TarInfo("a.jpg"), tarfile.TarInfo("b.jpg")
    bomb.type, bomb.size = kind, 4 * 10**9
    Path("in.tgz").write_bytes(gzip.compress(first.tobuf() + bomb.tobuf()) + gzip.compress(bytes(10**7)) * 400)

    with pytest.raises(MircapsError, match=message):
        capped(LITTLE, add, "in.tgz", "x")


def test_the_limit_of_an_images_metadata():
    def with_a_note(length):
        path = saved(YOLO | {"facts.jsonl": json.dumps({"file_name": "a.jpg", "note": "a" * length})})
        return capped(LITTLE, add, path, "x", metadata=path / "facts.jsonl")

    assert with_a_note(1_000_000).counts == {}
    with pytest.raises(MircapsError, match="1,000,000 characters of note"):
        with_a_note(1_000_001)


@pytest.mark.parametrize(
    ("name", "limit"), [("c.xlsx", "cells.LARGEST_WORKBOOK"), ("flat.parquet", "records.LARGEST_FILE")]
)
def test_a_table_that_unpacks_past_the_limit_is_refused(monkeypatch, name, limit):
    monkeypatch.setattr(f"mircaps_fetch.tables.{limit}", 10)

    with pytest.raises(MircapsError, match="unpacks to over 10 bytes"):
        add(saved(YOLO), "x", captions=write(".", TABLES) / name)


def test_a_coco_file_may_be_larger_than_other_files(monkeypatch):
    labels = coco_json({"images/v1/patch0/a.jpg": [("car", BOX, {"segmentation": [[8, 8, 32, 8, 32, 24]]})]})
    for module in ("tree", "labels.coco"):
        monkeypatch.setattr(f"mircaps_fetch.{module}.LARGEST_FILE", 10_000)

    assert add(saved({"patch0/a.jpg": jpeg(0), "objects365.json": labels.ljust(10_001)}), "x").boxes == 1


def test_too_many_files_are_refused(monkeypatch):
    monkeypatch.setattr("mircaps_fetch.tree.MOST_FILES", 3)
    assert add(saved(YOLO), "x").images == 1

    with pytest.raises(MircapsError, match="over 3 files, the limit"):
        add(saved({"b.jpg": jpeg(1)}), "x")


def find_the_frames_of_clips(count):
    frames = [Member(f"clips/{clip}/0001.jpg", 0, "", "") for clip in range(count)]
    written = [frame.path.removeprefix("clips/") for frame in frames]
    write(".", {"x.json": coco_json({name: [("car", (at, 0, 9, 9))] for at, name in enumerate(written)})})
    images = read_coco([*frames, file_member("x.json")], Report()).images
    names = ImageNames(images, [""] * count, [""] * count)
    return [image.boxes[0].x1 for image in images], list(map(names.find, written))


def test_many_images_of_one_name_find_their_labels_and_captions():
    assert capped(LITTLE, find_the_frames_of_clips, 20_000) == (list(range(20_000)),) * 2


def score(evaluate, predictions, references, **options):
    write(".", {"predictions.json": json.dumps(predictions), "references.json": json.dumps(references)})
    scoring = Scoring(references="references.json", resamples=0)
    return capped(LITTLE, evaluate, "predictions.json", scoring, **options).overall.scores


def test_the_limits_of_a_scored_caption():
    def against_itself(caption):
        predictions = [{"image_id": 1, "caption": caption}]
        return score(evaluate_captions, predictions, {"annotations": predictions})

    assert against_itself(" ".join(f"w{n % 50:03}" for n in range(4000)) + ".")["METEOR"] == pytest.approx(1)
    for caption, message in (("a" * 20_001, "20,000 characters"), ("a " * 10_000, "1,000,000 pairs")):
        with pytest.raises(MircapsError, match=message):
            against_itself(caption)


def test_the_limits_of_a_scored_mask():
    def against_a_full_mask(height, width, segmentation=None):
        full = {"region_id": 1, "segmentation": {"size": [height, width], "counts": [0, height * width]}}
        return score(evaluate_referring, [full | {"segmentation": segmentation or full["segmentation"]}], [full])

    assert against_a_full_mask(13_377, 13_377)["cIoU"] == 1
    assert against_a_full_mask(1000, 1000, [[0, 0, 1000, 0, 1000, 1000, 0, 1000] * 1249])["cIoU"] == 1
    for arguments, message in (
        ((13_378, 13_378), "no usable size"),
        ((1, 65_501), "no usable size"),
        ((1000, 1000, [[0, 0, 9000, 9000] * 10**5]), "5,000,000 pixels long"),
    ):
        with pytest.raises(MircapsError, match=message):
            against_a_full_mask(*arguments)


def test_the_limits_of_a_recipe():
    def recipe(text):
        return capped(LITTLE, load_recipe, saved({"r.toml": text}) / "r.toml")

    aspects = ["".join(f'aspects.a{n}.prompt = "What?"\n' for n in range(count)) for count in (32, 33)]
    assert len(recipe(aspects[0].ljust(1_000_000)).aspects) == 32
    for text, message in (
        (1_000_001, "1,000,000 bytes"),
        (aspects[1], "length <= 32"),
        ("a = " + "[" * 10**5, "recurs"),
    ):
        with pytest.raises(MircapsError, match=message):
            recipe(text)


def test_a_file_of_ratings_past_the_limit_is_refused(root):
    add(saved(YOLO), "x")

    with pytest.raises(MircapsError, match="500,000,000 bytes"):
        capped(LITTLE, merge_ratings, saved({"ratings.json": 500_000_001}) / "ratings.json", root)
