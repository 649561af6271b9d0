import json
import os
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pytest

from mircaps import edit
from mircaps_core.errors import MircapsError
from mircaps_core.folder import chunks
from mircaps_core.folder.clean import clean, remove
from mircaps_core.folder.commit import commit, open_folder, writing
from mircaps_core.folder.generated import Subjects, caption_results
from mircaps_core.folder.manifest import CaptionSet
from mircaps_core.folder.verify import verify
from mircaps_core.schemas import GENERATED_CAPTIONS
from mircaps_fetch import add
from tests.builders import add_street, is_red, jpeg, rows, write, yolo_row

LAYOUT = Path("mircaps/datasets/14_street")


def test_the_papers_layout_is_written(root):
    add_street("in", count=1)

    assert (LAYOUT / "images/p0.jpg").read_bytes() == Path("in/images/p0.jpg").read_bytes()
    assert (
        LAYOUT / "labels/p0.txt"
    ).read_text() == "7 0.20833333 0.25 0.25 0.25\n0 0.70833333 0.625 0.16666667 0.625\n"
    assert '"p0.jpg",1,"person",,"The person of p0."' in (LAYOUT / "14_street_region_captions.csv").read_text()


def test_a_strangers_folder_is_left_alone(root):
    write(root, {"thesis.tex": "years of work"})

    with pytest.raises(MircapsError, match="neither empty nor a mircaps dataset"):
        add_street("in")

    assert os.listdir(root) == ["thesis.tex"]


def test_the_environment_moves_the_folder(root, monkeypatch):
    monkeypatch.setenv("MIRCAPS_ROOT", "big disk [1]/data")

    add_street("in", count=1)

    assert not root.exists()
    assert Path("big disk [1]/data/manifest.json").is_file()


def test_a_newer_format_asks_for_an_upgrade(root):
    write(root, {"manifest.json": json.dumps({"mircaps_format_version": 99, "sources": 5})})

    with pytest.raises(MircapsError, match="format version 99"):
        verify()


def test_a_second_writer_is_turned_away(root):
    add_street("in", count=1)

    with writing(root), pytest.raises(MircapsError, match="Another mircaps command"):
        remove("street")


def test_stock_load_dataset_never_serves_stale_rows(root):
    add_street("in", count=2)
    assert len(rows("mircaps", "region")) == 4
    add_street("more", "other", count=1, first_seed=9)
    assert len(rows("mircaps", "region")) == 6
    remove("street")
    assert len(rows("mircaps", "region")) == 2
    remove("other")
    with pytest.raises(FileNotFoundError, match="this dataset is empty"):
        datasets.load_dataset("mircaps", "region")


def test_any_command_repairs_a_moved_folder(root):
    add_street("in", count=2)
    rows(root, "region")
    moved = Path("elsewhere/mircaps")
    shutil.move(root, moved)

    assert verify(moved).problems == []

    assert is_red(rows(moved, "region")[0]["image"])


def test_a_small_change_rewrites_few_shards(root, monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_WEIGHT", 130)
    add_street("in", count=40)
    before = set(root.glob("data/*/*"))

    add("in", "street", captions=write(".", {"one.csv": "file_name,caption\np7.jpg,One more."}) / "one.csv")

    assert 0 < len(set(root.glob("data/*/*")) - before) <= 2
    assert sum(len(row["captions"]) for row in rows(root, "image")) == 41


def test_an_edited_label_is_reported_and_never_lost(root):
    add_street("in", count=2)
    (LAYOUT / "labels/p0.txt").write_text("my edit")
    add("in", "street", license="MIT")
    assert [problem.path.name for problem in verify().problems] == ["p0.txt"]

    write("in", {"labels/p0.txt": yolo_row(0, (8, 8, 24, 16))})
    summary = add("in", "street")

    assert summary.counts["edited file moved aside"] == 1
    clean()
    assert [path.read_text() for path in root.glob("edited/**/*.txt")] == ["my edit"]
    assert verify().problems == []


def test_verify_finds_each_kind_of_damage_and_repairs_what_is_derived(root):
    add_street("in", count=3)
    before = rows(root, "region")
    for pattern in ("crops/*/*/*", "data/region/*", "datasets/*/*_global_captions.csv"):
        path = next(root.glob(pattern))
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    (LAYOUT / "labels/p1.txt").unlink()

    assert sorted(problem.kind for problem in verify().problems) == ["crop", "label or CSV", "label or CSV", "shard"]
    result = verify(repair=True)

    assert (len(result.repaired), result.problems) == (4, [])
    assert rows(root, "region") == before
    (LAYOUT / "images/p2.jpg").write_bytes(jpeg(77))
    assert [problem.kind for problem in verify(repair=True).problems] == ["image"]


def test_verify_does_not_take_another_commands_change_for_damage(root, monkeypatch):
    add_street("in", count=2)

    def opened_just_before_an_edit(root):
        folder = open_folder(root)
        edit([{"id": "street/p0", "field": "caption", "new": "One more."}])
        return folder

    with monkeypatch.context() as patch, pytest.raises(MircapsError, match="during the check"):
        patch.setattr("mircaps_core.folder.verify.open_folder", opened_just_before_an_edit)
        verify()

    assert verify().problems == []


def test_a_running_job_survives_every_change_but_clean(root):
    def left_of_street():
        paths = sorted(path.relative_to(root) for path in root.rglob("*"))
        return [path for path in paths if "street" in str(path) and path.parts[0] != "reports"]

    add_street("in", count=3)
    add_street("more", "other", count=3, first_seed=9)
    job = datasets.load_dataset("mircaps", "region", split="train").cast_column("context", datasets.Image())
    cache = Path(job.cache_files[0]["filename"])

    remove("street")
    assert all(row["image"].size and row["context"].size for row in job)
    would_free = clean(dry_run=True)
    assert cache.exists()
    current = rows("mircaps", "region")

    assert clean() == would_free
    assert not cache.exists()
    # The regions' ids are kept for the source's return.
    assert [path.name.split("-")[0] for path in left_of_street()] == ["street", "departed"]
    assert rows("mircaps", "region") == current
    assert (verify().problems, clean().files) == ([], 0)

    add_street("in", count=3)
    remove("street", purge=True)
    clean()
    assert left_of_street() == []


def test_clean_spares_files_that_we_did_not_write(root):
    add_street("in", count=2)
    write(LAYOUT, {"images/mine.jpg": jpeg(9), "labels/p0.txt": "my edit", "notes.txt": "mine"})
    write(root, {"data/scores.parquet": "mine"})
    remove("street")

    clean()

    assert (root / "data/scores.parquet").exists()
    assert sorted(path.name for path in LAYOUT.rglob("*.*")) == ["mine.jpg", "notes.txt", "p0.txt"]


def test_generated_captions_survive_remove_and_clean_but_not_purge(root):
    def car_captions():
        return rows(root, "region")[0]["captions"]

    add_street("in", count=1)
    with writing(root) as folder:
        images = folder.table("street", "images")
        car = {"subject": Subjects(images, folder.table("street", "boxes")).keys[1], "sha256": images["sha256"][0]}
        folder.manifest.caption_sets["run"] = CaptionSet("model:tiny", {"recipe": "r"}, use={"street": "replace"})
        row = car | {"rank": 0, "text": "Generated."}
        caption_results(folder, "run").append(pa.Table.from_pylist([row], GENERATED_CAPTIONS))
        commit(folder)
    remove("street")
    clean()

    add_street("moved", count=1)
    assert car_captions() == ["Generated."]

    assert remove("street", purge=True).purged == 1
    add_street("moved", count=1)
    assert car_captions() == ["The red car of p0."]
