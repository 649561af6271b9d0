import os

import pytest

from mircaps_core.errors import MircapsError
from mircaps_core.folder.clean import clean
from mircaps_core.folder.verify import verify
from mircaps_fetch import add
from tests.builders import add_street, jpeg, rows, write, yolo_row


def snapshot(root):
    return {path: path.stat().st_mtime_ns for path in root.rglob("*") if path.is_file() and path.name != ".lock"}


def captions(root, config="image"):
    return [row["captions"] for row in rows(root, config)]


def test_the_same_command_again_changes_no_file(root):
    write("in", {"images/bad.jpg": jpeg(99)[:900], "labels/bad.txt": ""})
    first = add_street("in")
    before = snapshot(root)

    again = add("in", "street", captions="in/captions.csv", region_captions="in/regions.csv")

    assert snapshot(root) == before
    assert (again.new_images, again.counts) == (0, first.counts)


def test_another_folder_under_the_same_name_loses_nothing(root):
    add_street("monday", count=3)
    before = rows(root, "image")

    summary = add_street("tuesday", count=2, first_seed=10)

    after = rows(root, "image")
    assert (summary.images, summary.new_images, summary.region_captions) == (5, 2, 10)
    assert [row for row in after if row in before] == before


def test_replace_makes_the_source_exactly_the_input(root):
    add_street("monday", count=3)

    add_street("tuesday", count=2, first_seed=10, prefix="q", replace=True)

    assert [row["image_id"] for row in rows(root, "image")] == ["street/q0", "street/q1"]


def test_a_corrected_file_replaces_its_captions_and_a_new_file_adds(root):
    add_street("in", count=1, license="MIT")
    write(".", {"captions.csv": "file_name,caption\np0.jpg,Corrected now.", "more.csv": "p0.jpg,One more."})

    add("in", "street", captions="captions.csv")
    add("in", "street", captions="more.csv")

    assert captions(root) == [["Corrected now.", "One more."]]
    assert captions(root, "region") == [["The red car of p0."], ["The person of p0."]]
    assert rows(root, "image")[0]["license"] == "MIT"


def test_held_captions_follow_their_boxes_when_labels_change(root):
    add_street("in", count=1)
    write("in", {"labels/p0.txt": yolo_row(1, (1, 1, 5, 5)) + yolo_row(0, (8, 8, 24, 16))})

    summary = add("in", "street", class_map={"car": "truck"})

    assert [(row["category"], row["captions"]) for row in rows(root, "region")] == [("truck", ["The red car of p0."])]
    assert summary.counts == {"caption kept aside: its box is no longer in the labels": 1}
    assert "The person of p0." in (root / "datasets/14_street/unmatched_captions.csv").read_text()


def test_a_replaced_image_keeps_its_id_and_spares_the_old_file_until_clean(root):
    add_street("in", count=2)
    write("in", {"images/p0.jpg": jpeg(50)})

    summary = add("in", "street", replace=True)

    stored, changed = root / "datasets/14_street/images", rows(root, "image")[0]
    assert (changed["image_id"], changed["captions"]) == ("street/p0", [])
    assert (stored / changed["file_name"]).read_bytes() == jpeg(50)
    assert summary.changes.changed["images"] == 1
    assert len(os.listdir(stored)) == 3
    clean()
    assert len(os.listdir(stored)) == 2
    assert verify().problems == []


def test_images_that_come_again_without_labels_keep_theirs(root):
    add_street("in", count=2)
    before = rows(root, "image")

    add("in/images", "street")

    assert rows(root, "image") == before


def test_a_lost_image_comes_back_with_the_same_command(root):
    add_street("in", count=2)
    (root / "datasets/14_street/images/p1.jpg").unlink()

    add("in", "street")

    assert verify().problems == []


def test_a_refused_add_leaves_the_dataset_as_it_was(root):
    add_street("in", count=2)
    before = rows(root, "image")
    write(".", {"bad.csv": "who,what\np0.jpg,x"})

    with pytest.raises(MircapsError):
        add(write("more", {"z.jpg": jpeg(70)}), "street", captions="bad.csv", domain="cctv")

    assert rows(root, "image") == before
