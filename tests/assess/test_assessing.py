import csv
import json
import os
import shutil
import subprocess
import sys

import msgspec
import numpy as np
import pytest
from filelock import FileLock

from mircaps_assess import assess
from mircaps_assess.pixels import batch, stage
from mircaps_core.assessment import Counts, read_assessment
from mircaps_core.errors import MircapsError
from mircaps_core.folder.clean import clean, remove
from mircaps_core.folder.commit import open_folder
from mircaps_fetch import add
from tests.builders import add_street, coco_json, jpeg, mircaps, rows, write


@pytest.fixture
def decoded(monkeypatch):
    """Grows by one for each image that is decoded to be measured."""
    calls, decode = [], batch.decode
    monkeypatch.setattr(batch, "decode", lambda data: calls.append(1) or decode(data))
    return calls


def measured(**options):
    return assess(clip=False, **options).assessment


def add_harbour(directory):
    boxes = {"a.jpg": [("boat", [0, 0, 31, 32]), ("boat", [0, 0, 32, 32]), ("buoy", [0, 0, 96, 96])], "b.jpg": []}
    files = {
        "a.jpg": jpeg(50, (300, 200)),
        "b.jpg": jpeg(51, (300, 200)),
        "instances.json": coco_json(boxes, (300, 200)),
        "captions.csv": 'file_name,caption\na.jpg,"Two boats, 2.5 m long. A buoy floats!"\na.jpg,Café by the sea.',
    }
    add(write(directory, files), "harbour", captions=directory / "captions.csv")


def test_counts_captions_and_boxes_agree_with_the_rows(root, tmp_path):
    add_street(tmp_path / "street", count=30)
    add_harbour(tmp_path / "harbour")

    result = measured()

    assert result.overall.counts == Counts(32, 32, 63, 32, 60, 0)
    loaded = rows(root, "image")
    for split, counts in result.sources["street"].splits.items():
        own = sum(row["split"] == split and row["source"] == "street" for row in loaded)
        assert counts == Counts(own, own, 2 * own, own, 2 * own, 0)
    harbour = result.sources["harbour"]
    captions = harbour.captions["image"]
    assert (captions.subjects, captions.per_subject, captions.words.mean, captions.sentences) == (1, 2, 6, 1.5)
    assert captions.characters == (37 + 16) / 2
    assert "region" not in harbour.captions
    grounded = [row["caption"] for row in rows(root, "grounded")]
    assert result.overall.captions["grounded"].words.mean == pytest.approx(np.mean([len(c.split()) for c in grounded]))
    assert result.overall.captions["object"].captions == 60
    assert result.overall.categories == {"car": 30, "person": 30, "watercraft": 2, "buoy": 1}
    assert result.box_sizes_by_category["watercraft"] == {"small": 1, "medium": 1, "large": 0}
    assert harbour.box_scale.max == pytest.approx(96 / (300 * 200) ** 0.5)
    assert (result.overall.smallest, result.overall.largest) == ((96, 64), (300, 200))
    assert result.overall.measures["aspect_ratio"].mean == 1.5
    assert [result.unlabelled[name]["watercraft"] for name in ("harbour", "street")] == [0, 30]
    reds = [np.asarray(row["image"])[..., 0].mean() for row in loaded]
    assert result.overall.measures["red_mean"].mean == pytest.approx(np.mean(reds))
    assert sum(result.overall.measures["red_mean"].histogram.counts) == 32
    assert (result.overall.measures["niqe"].count, result.overall.measures["piqe"].count) == (2, 32)


def test_only_new_images_are_decoded_even_after_a_move(root, tmp_path, decoded):
    add_street(tmp_path / "street")
    first = assess(clip=False)
    written = first.report.stat().st_mtime_ns

    assert measured() == first.assessment
    assert (len(decoded), first.report.stat().st_mtime_ns) == (12, written)

    clean()
    moved = shutil.copytree(root, tmp_path / "moved")
    add_street(tmp_path / "more", "more", moved, count=3, first_seed=20)
    assert measured(root=moved).sources["street"] == first.assessment.sources["street"]
    assert len(decoded) == 15


def test_many_images_are_measured_alike_in_processes_but_the_largest_stay_here(root, tmp_path, decoded, monkeypatch):
    add_street(tmp_path / "street", count=6)
    add_harbour(tmp_path / "harbour")
    next(root.glob("datasets/*street/images/*")).unlink()
    here = measured()
    shutil.rmtree(root / "assessment")
    decoded.clear()
    monkeypatch.setattr(stage, "thread_count", lambda: 2)
    monkeypatch.setattr(stage, "_IMAGES_A_PROCESS", 3)
    monkeypatch.setattr(stage, "MOST_PIXELS_AT_ONCE", 300 * 200)

    spread = measured()

    assert len(decoded) == 2, "the harbour's"
    assert len(spread.corrupted) == 1
    assert (spread.overall.measures, spread.corrupted) == (here.overall.measures, here.corrupted)


def test_a_cache_torn_by_a_kill_costs_only_the_torn_image(root, tmp_path, decoded):
    add_street(tmp_path / "street")
    first = measured()
    for path in (root / "assessment" / "cache").glob("*.bin"):
        path.write_bytes(path.read_bytes()[:-3])

    assert measured() == measured() == first
    assert len(decoded) == 13


def test_damage_after_a_first_run_is_found_and_left_out_of_the_means(root, tmp_path):
    add_street(tmp_path / "street")
    measured()
    images = open_folder(root).images_dir("street")
    (images / "p3.jpg").unlink()
    data = (images / "p4.jpg").read_bytes()
    (images / "p4.jpg").unlink()
    (images / "p4.jpg").write_bytes(data[:700].ljust(len(data)))

    result = measured()

    assert result.corrupted == {
        "street/p3": "the file is missing",
        "street/p4": "the file has changed since it was added",
    }
    assert (result.overall.integrity.rate, result.overall.measures["brightness"].count) == (2 / 12, 10)
    listed = csv.DictReader((root / "assessment" / "pictures.csv").read_text().splitlines())
    assert {row["image_id"] for row in listed if row["damage"] and not row["brightness"]} == set(result.corrupted)


def test_a_sample_opens_only_its_images_and_gives_intervals(root, tmp_path, decoded):
    add_street(tmp_path / "street", count=40)

    sampled = measured(sample=15)

    assert (len(decoded), sampled.sample.size, sampled.overall.counts.pictures) == (15, 15, 40)
    assert sampled.overall.measures["width"].interval is None
    assert sampled.overall.integrity.interval[1] > 0
    whole = measured(sample=40)
    low, high = sampled.overall.measures["brightness"].interval
    assert low < whole.overall.measures["brightness"].mean < high
    assert (len(decoded), whole.sample, whole.overall.measures["brightness"].interval) == (40, None, None)


def test_the_stored_result_is_read_only_while_it_describes_the_rows(root, tmp_path):
    add_street(tmp_path / "street")
    assert read_assessment(open_folder(root)) is None
    result = measured(quality=False)
    assert "niqe" not in result.overall.measures

    moved = root.rename(tmp_path / "moved")
    assert read_assessment(open_folder(moved)) == result
    add_street(tmp_path / "more", "more", moved, count=1, first_seed=20)
    assert read_assessment(open_folder(moved)) is None


def test_the_command_prints_only_json_and_needs_no_torch(root, tmp_path):
    add_street(tmp_path / "street")
    script = "import sys; sys.modules.update(torch=None, transformers=None); import mircaps_cli.main as m; m.main()"

    run = subprocess.run([sys.executable, "-c", script, "assess", "--json"], capture_output=True, text=True, check=True)

    printed = json.loads(run.stdout)
    assert printed == json.loads(msgspec.json.encode(read_assessment(open_folder(root))))
    assert printed["overall"]["measures"]["piqe"]["count"] == 12
    assert printed["paper"]["measures"]["niqe"] == 5.75
    assert "assess extra: pip install" in printed["left_out"]["clip_score"] in run.stderr


def test_the_summary_says_what_an_unreachable_model_left_out(root, tmp_path):
    pytest.importorskip("torch")
    add_street(tmp_path / "street")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}

    run = mircaps("assess", "--sample", 5, "--against", tmp_path / "street", "--out", "copy", env=offline)

    assert run.returncode == 0, run.stderr
    assert "CLIPScore and the worst pairs were left out. The CLIP model openai/clip-vit-base-patch32" in run.stdout
    assert "95% interval, from 5 images" in run.stdout
    assert "near-duplicate in the dataset: 12 of 12" in run.stdout
    assert (tmp_path / "copy" / "report.html").read_bytes() == (root / "assessment" / "report.html").read_bytes()


def test_a_read_only_dataset_is_assessed_into_another_folder(root, tmp_path, monkeypatch):
    add_street(tmp_path / "street")
    monkeypatch.setattr(os, "access", lambda path, _: path != root)
    with pytest.raises(MircapsError, match=r"read-only.*--out"):
        measured()

    assert assess(clip=False, out="elsewhere").report == tmp_path / "elsewhere" / "report.html"
    assert not (root / "assessment").exists()


def test_what_cannot_be_done_is_refused_with_the_reason(root, tmp_path):
    add_street(tmp_path / "street", count=2)
    (tmp_path / "empty").mkdir()
    for options, reason in (
        ({"sample": 0}, "at least 2"),
        ({"out": __file__}, "is a file, and --out takes a folder"),
        ({"against": "nowhere"}, "not a folder"),
        ({"against": "empty"}, "no image"),
    ):
        with pytest.raises(MircapsError, match=reason):
            measured(**options)
    measured()
    with FileLock(root / "assessment" / "cache" / ".lock"), pytest.raises(MircapsError, match="writing an assessment"):
        measured()
    remove("street")
    with pytest.raises(MircapsError, match="no images to assess"):
        measured()


def test_out_keeps_no_file_of_an_earlier_run_but_spares_the_users_own(root, tmp_path):
    add_street(tmp_path / "street", count=2)
    theirs = write(tmp_path / "theirs", {"against.csv": "mine"})
    measured(quality=False, against=tmp_path / "street", out="copy")

    measured(quality=False, out="copy")
    measured(quality=False, out=theirs)

    assert not (tmp_path / "copy" / "against.csv").exists()
    assert (theirs / "against.csv").read_text() == "mine"


def test_filters_narrow_every_figure_and_the_card_does_not_take_them_for_the_whole(root, tmp_path):
    add_street(tmp_path / "a", count=6)
    add_street(tmp_path / "b", "other", count=3, first_seed=30)

    result = measured(quality=False, ids=["street/p0", "street/p1"], categories="car")

    counts = result.overall.counts
    assert (counts.pictures, counts.boxes, counts.captions, counts.region_captions) == (2, 2, 2, 2)
    assert (list(result.sources), result.overall.categories) == (["street"], {"car": 2})
    assert result.overall.measures["brightness"].count == result.overall.captions["grounded"].captions == 2
    assert result.unlabelled["street"]["smoke"] == 2
    assert "Only the rows chosen by --category car" in (root / "assessment" / "report.html").read_text()
    assert read_assessment(open_folder(root)) is None
