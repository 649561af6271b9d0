import shutil

import pytest

from mircaps_cli.demo import demo
from mircaps_core.errors import MircapsError
from mircaps_core.folder.verify import verify
from mircaps_fetch import add, add_captions
from tests.builders import add_street, coco_json, is_red, jpeg, mircaps, rows, street, write, yolo_row


def csv(name, *lines):
    return write(".", {name: "\n".join(lines)}) / name


def test_captions_join_a_source_whose_input_is_gone(root):
    add(street("in", count=3), "street")
    shutil.rmtree("in")
    csv("more.csv", "file_name,caption", "p1.jpg,A quiet street.", "p9.jpg,No such image.")
    csv("boxes.csv", "file_name,box_index,caption", "p2.jpg,0,A red car.")

    done = mircaps("add", "--name", "street", "--captions", "more.csv", "--region-captions", "boxes.csv")

    assert done.returncode == 0, done.stderr
    assert "no picture has that name" in done.stdout
    assert [row["captions"] for row in rows(root, "image")] == [[], ["A quiet street."], []]
    (region,) = rows(root, "region")
    assert (region["image_id"], region["captions"], is_red(region["image"])) == ("street/p2", ["A red car."], True)
    assert verify().problems == []


def test_the_rows_are_those_of_one_add_with_everything(root, tmp_path):
    add_street("in", root=tmp_path / "at once")
    add("in", "street")

    add_captions("street", region_captions="in/regions.csv")
    add_captions("street", captions="in/captions.csv")

    for config in ("image", "region", "grounded"):
        found, expected = ([row | {"context": None} for row in rows(own, config)] for own in (root, "at once"))
        assert found == expected


def test_a_file_given_again_replaces_only_what_it_said_of_the_images_that_it_names(root):
    add_street("in", count=2)
    add_captions("street", captions=csv("more.csv", "file_name,caption", "p0.jpg,First try.", "p1.jpg,It stays."))

    add_captions("street", captions=csv("more.csv", "file_name,caption", "p0.jpg,Second try."))
    manifest = (root / "manifest.json").read_bytes()
    add_captions("street", captions="more.csv")

    assert [row["captions"][1:] for row in rows(root, "image")] == [["Second try."], ["It stays."]]
    assert (root / "manifest.json").read_bytes() == manifest


def test_after_a_dropped_label_row_a_position_is_doubted_and_coordinates_are_not(root):
    labels = yolo_row(1, (5, 5, 0, 0)) + yolo_row(0, (8, 8, 24, 16)) + yolo_row(1, (60, 20, 16, 40))
    add(write(street("in", count=1), {"labels/p0.txt": labels}), "street")

    summary = add_captions("street", region_captions=csv("a.csv", "file_name,box_index,caption", "p0.jpg,1,Which one?"))
    add_captions("street", region_captions=csv("b.csv", "file,x1,y1,x2,y2,caption", "p0.jpg,8,8,32,24,A car."))

    assert summary.counts == {"caption kept aside: the order of the boxes that it counts is unknown": 1}
    assert [(row["category"], row["captions"]) for row in rows(root, "region")] == [("car", ["A car."])]


def test_what_captions_alone_cannot_do_is_refused(root):
    demo()
    more = csv("more.csv", "file_name,caption", "parrot.jpg,A bird.")

    with pytest.raises(MircapsError, match="the demo's source"):
        add_captions("sample", captions=more)
    with pytest.raises(MircapsError, match="no source named 'street'"):
        add_captions("street", captions=more)
    with pytest.raises(MircapsError, match="Give a folder or archive"):
        add_captions("sample")
    assert "Without PATH" in mircaps("add", "--name", "sample", "--captions", more, "--license", "MIT").stderr


def test_images_that_lost_a_label_row_do_not_decide_how_the_others_are_counted(root):
    labels = yolo_row(1, (5, 5, 0, 0)) + yolo_row(0, (8, 8, 24, 16)) + yolo_row(1, (60, 20, 16, 40))
    add(write(street("in", count=13), {f"labels/p{n}.txt": labels for n in range(1, 13)}), "street")
    lines = [f"p{n}.jpg,2,A person." for n in range(1, 13)] + ["p0.jpg,0,A car.", "p0.jpg,1,A person."]

    add_captions("street", region_captions=csv("a.csv", "file_name,box_index,caption", *lines))

    found = [(row["category"], row["captions"]) for row in rows(root, "region")]
    assert found == [("car", ["A car."]), ("person", ["A person."])]


def test_a_file_given_again_keeps_its_captions_where_none_of_its_rows_joins(root):
    labels = yolo_row(1, (5, 5, 0, 0)) + yolo_row(0, (8, 8, 24, 16))
    write(street("in", count=2), {"labels/p0.txt": labels})
    files = {
        "captions": csv("a.csv", "file_name,caption", "p0.jpg,A lane.", "p1.jpg,A road."),
        "region_captions": csv("b.csv", "file_name,box_index,caption", "p0.jpg,1,A car.", "p1.jpg,0,A cra."),
    }
    add("in", "street", **files)
    csv("a.csv", "file_name,caption", "p0.jpg,A narrow lane.")
    csv("b.csv", "file_name,box_index,caption", "p0.jpg,1,A car.", "p1.jpg,0,A red car.")

    add_captions("street", **files)

    assert [row["captions"] for row in rows(root, "region")] == [["A car."], ["A red car."]]
    assert [row["captions"] for row in rows(root, "image")] == [["A narrow lane."], ["A road."]]


@pytest.mark.parametrize(
    "lines", [("file_name,class_id,caption", "p0.jpg,0,A car."), ("crop,caption", "p0_class0_0.jpg,A car.")]
)
def test_the_class_ids_of_the_label_files_are_not_taken_for_the_papers(root, lines):
    add(street("in", count=1), "street")

    with pytest.raises(MircapsError, match="names classes by id"):
        add_captions("street", region_captions=csv("a.csv", *lines))


def test_a_coco_id_is_not_taken_for_another_images_name(root):
    car = [("car", [8, 8, 24, 16])]
    labels = coco_json({"000.jpg": car, "001.jpg": car})
    add(write("in", {"000.jpg": jpeg(0), "001.jpg": jpeg(1), "instances.json": labels}), "street")

    with pytest.raises(MircapsError, match="names images by id"):
        add_captions("street", captions=csv("a.csv", "image_id,caption", "1,The first image."))
    add_captions("street", captions=csv("a.csv", "image_id,caption", "street/000,The first image."))

    assert [row["captions"] for row in rows(root, "image")] == [["The first image."], []]
