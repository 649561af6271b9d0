import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from PIL import Image, ImageFilter

from mircaps_assess import assess
from mircaps_assess.report import with_restricted_images
from mircaps_core.errors import MircapsError
from mircaps_core.folder.commit import commit, writing
from mircaps_fetch import add
from tests.builders import add_street, coco_json, encoded, jpeg, make_image, rows, write

MARKUP = "<img src=x onerror=\"document.title='broken'\">"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def in_chromium(path, profile):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [chromium, *flags.split(), "--disable-component-update", *as_root, f"--user-data-dir={profile}"]
    return subprocess.run([*command, "--dump-dom", path.as_uri()], capture_output=True, text=True, timeout=60).stdout


@pytest.mark.parametrize("reader", ["parser", "chromium"])
def test_the_report_is_one_file_in_which_users_names_stay_text(root, tmp_path, reader):
    files = {"a.jpg": jpeg(0), "instances.json": coco_json({"a.jpg": [(MARKUP, [1, 1, 20, 20])]})}
    add(write(tmp_path / "in", files), "odd")
    own = write(tmp_path / "own", {f"{MARKUP}.jpg": jpeg(0), "<script>.png": "no image"})

    report = assess(clip=False, against=own).report

    page = Page(report.read_text() if reader == "parser" else in_chromium(report, tmp_path / "profile"))
    assert page.text.count(MARKUP) == 4
    assert "<script>.png" in page.text
    assert "script" not in page.tags
    assert not [name for name, _ in page.attributes if name.startswith("on")]
    links = [value for name, value in page.attributes if name in ("src", "href")]
    assert {value.partition("#")[0] for value in links} == {"", "./", "restricted-images.css"}
    assert page.tags.count("svg") >= 8
    for figure in (
        "141,364",
        "1,391,779",
        "470,648",
        "2,813.1",
        "115.62",
        "1,203.04",
        "41.86",
        "Flickr30k",
        "TFNet",
        "--no-clip",
    ):
        assert figure in page.text


def test_a_papers_source_stands_beside_its_counts_and_its_restricted_pixels_stay_out(root, tmp_path):
    add_street(tmp_path / "street", count=3)
    with writing(root) as folder:
        # Under its name in the paper, as `fetch` would have brought it.
        folder.manifest.sources = {"crowdhuman": folder.source("street")}
        folder.manifest.folders["crowdhuman"] = folder.manifest.folders["street"]
        folder.source("crowdhuman").kind = "paper"
        commit(folder)

    page = Page(assess(clip=False, against=tmp_path / "street").report.read_text())

    assert "248,768" in page.text
    assert "No open licence" in page.text
    assert "img" not in page.tags


def test_images_with_no_labels_and_no_captions_make_a_report(root, tmp_path):
    add(write(tmp_path / "in", {"a.jpg": jpeg(0, (1, 1))}), "bare")
    text = Page(assess(clip=False).report.read_text()).text
    assert "There are no boxes." in text
    assert "NIQE is not defined for 1 image" in text


def test_a_non_commercial_image_and_its_open_duplicate_stay_out_whatever_their_source(root, tmp_path):
    add(write(tmp_path / "closed", {"a.jpg": jpeg(0)}), "closed", license="CC-BY-NC-4.0")
    add(write(tmp_path / "open", {"b.jpg": jpeg(0)}), "open", license="CC-BY-4.0")

    page = Page(assess(clip=False, quality=False, against=tmp_path / "open").report.read_text())

    assert "closed/a" in page.text
    assert "img" not in page.tags


def test_images_without_a_licence_show_in_the_folder_and_never_leave_it(root, tmp_path):
    add_street(tmp_path / "street", count=2)

    report = assess(clip=False, quality=False, against=tmp_path / "street", out="shared").report

    for file in (root / "assessment" / "report.html", *report.parent.iterdir()):
        assert "data:image" not in file.read_text()
    assert with_restricted_images(root / "assessment").count("data:image") == 4


def test_out_overwrites_its_own_files_and_no_others(root, tmp_path):
    add_street(tmp_path / "street", count=2)
    for _ in range(2):
        assess(clip=False, quality=False, against=tmp_path / "street", out="shared")
    write(tmp_path / "mine", {"pictures.csv": "name,place"})

    with pytest.raises(MircapsError, match=r"pictures\.csv"):
        assess(clip=False, quality=False, out=tmp_path / "mine")
    assert (tmp_path / "mine" / "pictures.csv").read_text() == "name,place"


def test_the_worst_images_every_class_and_every_leak_are_named_and_linked(root, tmp_path):
    size = (192, 128)
    files = {f"p{seed}.jpg": jpeg(seed, size) for seed in range(40)}
    files["black.jpg"] = encoded(Image.new("RGB", size))
    files["blurred.jpg"] = encoded(make_image(99, size).filter(ImageFilter.GaussianBlur(6)))
    boxes = {f"p{at}.jpg": [(f"kind {at}", [1, 1, 20, 20]), (f"kind {at}", [30, 30, 20, 20])] for at in range(40)}
    boxes["p1.jpg"].append(("kind 0", [60, 60, 9, 9]))
    add(write(tmp_path / "in", files | {"instances.json": coco_json(dict.fromkeys(files, ()) | boxes)}), "own")
    copies = {f"test/c{seed}.jpg": encoded(make_image(seed, size), quality=50) for seed in range(40)}
    add(write(tmp_path / "copies", copies), "copies")

    result = assess(clip=False, quality=False)

    found, page = result.assessment, Page(result.report.read_text())
    links = {value for name, value in page.attributes if name == "href"}
    assert next(iter(found.worst_images["darkest"])) == "own/black"
    assert list(found.worst_images["blurriest"])[:2] == ["own/black", "own/blurred"]
    assert {"./#id=own%2Fblack", "./#id=own%2Fblurred"} <= links
    name = next(iter(found.overall.categories))
    assert (found.overall.categories[name], found.overall.images_by_category[name]) == (3, 2)
    assert sum(link.startswith("./#category=") and "of=" not in link for link in links) == 40
    loaded = {row["image_id"]: row for row in rows(root, "image")}
    assert found.duplicates.leaking.keys() == {name for name, row in loaded.items() if row["leaks"]} != set()
    for leak, trained in found.duplicates.leaking.items():
        assert loaded[trained]["split"] == "train"
        assert leak.partition("/")[2][1:] == trained.partition("/")[2][1:]
        assert f"./#id={leak.replace('/', '%2F')}" in links


def test_no_result_holds_a_local_path(root, tmp_path):
    add_street(tmp_path / "street", count=2, license="CC0-1.0")

    report = assess(clip=False, quality=False, against=tmp_path / "street", out="shared").report

    assert Page(report.read_text()).tags.count("img") >= 2
    assert not [file.name for file in report.parent.iterdir() if str(tmp_path) in file.read_text()]
