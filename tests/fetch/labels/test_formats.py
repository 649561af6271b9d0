import json
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mircaps_core.errors import MircapsError
from mircaps_fetch import add
from mircaps_fetch.labels.voc import parse_annotation
from mircaps_fetch.labels.yolo import ClassNames, parse_rows
from mircaps_fetch.tree import Unreadable
from tests.builders import add_street, coco_json, jpeg, rows, voc_xml, write, yolo_row

BOX = (8, 8, 24, 16)
CAR = yolo_row(0, BOX)
IMAGE_CELL = jpeg(0, red=BOX)

LAYOUTS = {
    "yolo beside": {"a.jpg": IMAGE_CELL, "a.txt": CAR, "classes.txt": "car"},
    "yolo apart": {"train/images/a.jpg": IMAGE_CELL, "train/labels/a.txt": CAR, "data.yaml": "names: [car]"},
    "yolo kind first": {"images/val/a.jpg": IMAGE_CELL, "labels/val/a.txt": CAR, "x.yml": "names:\n  0: car"},
    "yolo odd directories": {"shots/a.JPG": IMAGE_CELL, "boxes/A.TXT": CAR, "obj.names": "car\r\n"},
    "yolo polygon": {"a.jpg": IMAGE_CELL, "a.txt": f"0 {8 / 96} .125 {32 / 96} .2 .2 .375", "classes.txt": "car"},
    "yolo confidence": {"a.jpg": IMAGE_CELL, "a.txt": CAR.strip() + " 0.9", "classes.txt": "car"},
    "yolo pose": {"a.jpg": IMAGE_CELL, "a.txt": CAR.strip() + " .9 .9", "data.yaml": "kpt_shape: [1, 2]\nnames: [car]"},
    "yolo from windows": {
        "a.jpg": IMAGE_CELL,
        "a.txt": ("\r\n" + CAR.replace(".", ",").replace(" ", "\t")).encode("utf-16"),
        "data.yaml": '\ufeffpath: "C:\\Users\\x"\r\ntest:\r\nnames: [Car]\r\n',
    },
    "voc": {
        "JPEGImages/a.jpg": IMAGE_CELL,
        "Annotations/a.xml": voc_xml([("car", BOX)]),
        "SegmentationClass/a.png": b"",
    },
    "voc with a gbk path": {
        "a.jpg": IMAGE_CELL,
        "a.xml": voc_xml([("car", BOX)]).replace("<size>", "<path>桌面</path><size>").encode("gbk"),
    },
    "coco": {"images/a.jpg": IMAGE_CELL, "annotations/instances.json": coco_json({"a.jpg": [("car", BOX)]})},
    "coco from windows": {"x/a.jpg": IMAGE_CELL, "a.json": "\ufeff" + coco_json({"D:\\x\\A.jpg": [("Cars", BOX)]})},
    "coco turned in cvat": {
        "a.jpg": IMAGE_CELL,
        "a.json": coco_json({"a.jpg": [("car", (12, 4, 16, 24), {"attributes": {"rotation": 90.0}})]}),
    },
    "coco with nan": {"a.jpg": IMAGE_CELL, "a.json": coco_json({"a.jpg": [("car\0", BOX, {"area": float("nan")})]})},
    "yolo from an old mac": {"a.jpg": IMAGE_CELL, "a.txt": CAR, "data.yaml": "nc:\xa01\rnames:\r  - car\r"},
    "paper": {
        "datasets/6_X/images/a.jpg": IMAGE_CELL,
        "datasets/6_X/labels/a.txt": yolo_row(7, BOX),
        "datasets/6_X/6_x_global_captions.csv": "image,caption\na.jpg,A car.",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_box(root, layout):
    summary = add(write("in", LAYOUTS[layout]), "x")

    (row,) = rows(root, "image")
    assert (row["objects"]["bbox"], row["objects"]["category"]) == ([list(BOX)], ["car"])
    assert (summary.format, summary.counts) == (layout.split()[0], {})


@pytest.mark.parametrize("packing", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_gives_the_rows_of_its_folder(root, packing):
    add(write("in", LAYOUTS["yolo apart"]), "x", root="from_folder")
    add(shutil.make_archive("packed", packing, ".", "in"), "x")

    assert rows(root, "image") == rows("from_folder", "image")


def test_bare_images_label_nothing(root):
    add(write("in", {"a.jpg": IMAGE_CELL, "notes.md": "hello"}), "x")

    (row,) = rows(root, "image")
    assert (row["objects"]["bbox"], row["labelled_categories"], row["license"]) == ([], [], "unknown")


def test_labels_may_lie_outside_the_images(root):
    labels = write("elsewhere", {"boxes.json": coco_json({"a.jpg": [("bus", BOX)]})})
    add(write("in", {"a.jpg": IMAGE_CELL}), "x", labels=labels / "boxes.json")

    assert rows(root, "image")[0]["objects"]["category"] == ["bus"]


def test_classes_map_by_name_synonym_and_option_and_others_keep_their_name(root):
    names = ["Airplane", "boat", "Hard-Hat", "capacete", "Traffic Light", "no", "default"]
    labels = "".join(yolo_row(number, (number, 8, 24, 16)) for number in range(len(names)))
    path = write("in", {"a.jpg": IMAGE_CELL, "a.txt": labels, "data.yaml": f"names: [{', '.join(names)}]"})

    summary = add(path, "x", class_map={"Capacete": "helmet", "6": ""})

    (row,) = rows(root, "image")
    assert row["objects"]["category"] == ["aircraft", "watercraft", "helmet", "helmet", "traffic light", "no"]
    assert row["objects"]["category_id"] == [13, 14, 5, 5, 15, 15]
    assert row["labelled_categories"] == ["aircraft", "helmet", "no", "traffic light", "watercraft"]
    assert summary.counts == {"box dropped: its class is not kept": 1}


def test_of_thousands_of_classes_a_row_lists_the_fifteen_and_its_own(root):
    names = "\n".join(["car", *(f"kind {number}" for number in range(1, 2000))])
    add(write("in", {"a.jpg": IMAGE_CELL, "a.txt": yolo_row(7, BOX), "classes.txt": names}), "x")

    assert rows(root, "image")[0]["labelled_categories"] == ["car", "kind 7"]


def test_a_misspelt_map_is_refused(root):
    with pytest.raises(MircapsError, match=r"--map names cra, but the classes are: car"):
        add(write("in", LAYOUTS["yolo beside"]), "x", class_map={"cra": "vehicle"})


def test_class_ids_without_names_are_never_guessed(root):
    path = write("in", {"a.jpg": IMAGE_CELL, "a.txt": CAR + yolo_row(3, BOX)})
    for class_map in ({}, {"0": "fire"}):
        with pytest.raises(MircapsError, match=r"--map \d=person"):
            add(path, "x", class_map=class_map)

    add(path, "x", class_map={"0": "fire", "3": "smoke"})

    assert rows(root, "image")[0]["objects"]["category"] == ["fire", "smoke"]


def test_the_map_names_an_id_that_the_class_list_lacks(root):
    add(write("in", LAYOUTS["yolo beside"] | {"a.txt": CAR + yolo_row(4, BOX)}), "x", class_map={"4": "bus"})

    (row,) = rows(root, "image")
    assert (row["objects"]["category"], row["labelled_categories"]) == (["car", "bus"], ["bus", "car"])


def test_a_licence_written_on_the_image_itself_wins_too(root):
    labels = coco_json({"a.jpg": []}).replace('"width"', '"license": "CC-BY-NC-4.0", "width"')
    add(write("in", {"a.jpg": IMAGE_CELL, "x.json": labels}), "x", license="CC0-1.0")

    assert rows(root, "image")[0]["license"] == "CC-BY-NC-4.0"


def test_each_export_in_one_tree_uses_its_own_class_list(root):
    files = {"one/a.jpg": IMAGE_CELL, "one/a.txt": CAR, "one/classes.txt": "car"}
    add(write("in", files | {"two/b.jpg": jpeg(1), "two/b.txt": CAR, "two/classes.txt": "bird"}), "x")

    assert [row["objects"]["category"] for row in rows(root, "image")] == [["car"], ["bird"]]


def test_a_label_never_crosses_to_a_namesake_in_another_split(root):
    files = {"classes.txt": "car", "train/images/a.jpg": IMAGE_CELL, "valid/labels/a.txt": CAR}
    summary = add(write("in", files | {"train/images/b.jpg": jpeg(1), "train/labels/b.txt": ""}), "x")

    assert [row["image_id"] for row in rows(root, "image")] == ["x/b"]
    assert summary.counts == {"image dropped: no label file": 1, "label skipped: its image is missing": 1}


def test_coco_files_of_two_splits_find_their_own_namesakes(root):
    files = {"data/train/0.jpg": jpeg(0), "json/train_annotations.json": coco_json({"0.jpg": [("car", BOX)]})}
    files |= {"data/val/0.jpg": jpeg(1), "json/valid_annotations.json": coco_json({"0.jpg": [("bus", BOX)]})}
    add(write("in", files), "x")

    stored = root / "datasets/14_x/images"
    found = {(stored / row["file_name"]).read_bytes(): row["objects"]["category"] for row in rows(root, "image")}
    assert found == {jpeg(0): ["car"], jpeg(1): ["bus"]}


def test_an_images_own_licence_wins_over_the_option(root):
    coco = json.loads(coco_json({"a.jpg": [], "b.jpg": []}))
    coco["licenses"] = [{"id": 3, "url": "http://creativecommons.org/licenses/by-nc-nd/2.0/", "name": "Attribution"}]
    coco["images"][0]["license"] = 3
    add(write("in", {"a.jpg": jpeg(0), "b.jpg": jpeg(1), "x.json": json.dumps(coco)}), "x", license="cc by 4.0")

    assert [row["license"] for row in rows(root, "image")] == ["CC-BY-NC-ND-2.0", "CC-BY-4.0"]


def test_our_own_layout_reads_back_whole(root):
    write(".", {"facts.csv": "File Name;Species\np0.jpg;=Gull"})
    add_street("in", license="MIT", class_map={"car": "dodgem"}, metadata="facts.csv")

    add(root, "street", root="again")

    def comparable(folder, config):
        return [row | {"caption_info": None, "context": None} for row in rows(folder, config)]

    for config in ("image", "region", "grounded"):
        assert comparable("again", config) == comparable(root, config)
    assert rows("again", "image")[0]["metadata"] == '{"species": "=Gull"}'


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": CAR}, "Found no images"),
        ({"a.jpg": IMAGE_CELL, "a.txt": "0 20 16 24 16", "classes.txt": "car"}, "hold pixels"),
        ({"a.jpg": IMAGE_CELL, "a.txt": "Car 0 0 -1.5 8 8 32 24 x"}, "--format images"),
        ({"a.jpg": IMAGE_CELL, "a.txt": CAR, "data.yaml": "names: [car"}, "not valid YAML"),
        ({"a.jpg": IMAGE_CELL, "a.txt": CAR, "data.yaml": "names: " + "[" * 5000}, "nests deeper"),
        ({"a.jpg": IMAGE_CELL, "a.json": coco_json({"a.jpg": [("car", BOX)]})[:-20]}, "not valid COCO JSON"),
        ({"a.jpg": IMAGE_CELL, "instances.json": ""}, "is empty"),
        ({"a.jpg": b"<html>"}, "1 x image dropped: unreadable"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused_with_its_cause(root, files, message):
    with pytest.raises(MircapsError, match=message):
        add(write("in", files), "x")


@pytest.mark.parametrize(
    ("name", "format", "images", "boxes"),
    [
        ("coco", "coco", 120, 1224),
        ("coco_panoptic", "coco", 2, 47),
        ("fire_smoke", "yolo", 15, 19),
        ("hardhat_voc", "voc", 12, 90),
        ("helmet_vest", "yolo", 15, 170),
        ("ships", "yolo", 12, 35),
        ("traffic_cctv", "yolo", 12, 146),
    ],
)
def test_real_folders_come_in_whole(root, shared_data, name, format, images, boxes):
    summary = add(shared_data / name, name)

    assert (summary.format, summary.images, summary.boxes) == (format, images, boxes)
    assert set(summary.counts) <= {"box dropped: marks a crowd"}


fractions = st.floats(0, 1)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(fractions, fractions), min_size=3, max_size=8))
def test_a_polygon_becomes_the_box_around_it(points):
    (box,) = parse_rows("0 " + " ".join(f"{x!r} {y!r}" for x, y in points), ClassNames({"0": "car"}))

    xs, ys = zip(*points, strict=True)
    assert (box.x1, box.y1, box.x2, box.y2, box.dropped) == (min(xs), min(ys), max(xs), max(ys), "")


@settings(derandomize=True, deadline=None)
@given(st.text("0123456789.,;- \tenaif#", max_size=30))
def test_a_strange_yolo_row_never_disturbs_the_next(line):
    boxes = parse_rows(f"{line}\n1 .5 .5 .5 .5", ClassNames({"0": "car", "1": "bus"}))

    assert len(boxes) <= 2
    assert (boxes[-1].class_name, boxes[-1].x1, boxes[-1].y2) == ("bus", 0.25, 0.75)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 200), st.binary(max_size=3))
def test_damaged_voc_is_read_or_named_unreadable(position, noise):
    data = voc_xml([("car", BOX)]).encode()
    try:
        boxes, _ = parse_annotation(data[:position] + noise + data[position + 1 :], set())
    except Unreadable as error:
        assert "XML" in str(error) or "root" in str(error)
    else:
        assert len(boxes) == 1


def licensed(licence, *names):
    coco = json.loads(coco_json({name: [] for name in names}))
    coco["licenses"] = [{"id": 1, **licence}]
    for image in coco["images"]:
        image["license"] = 1
    return json.dumps(coco)


def test_terms_that_are_not_understood_never_give_way_to_the_option(root):
    files = {f"{name}.jpg": jpeg(seed) for seed, name in enumerate("abcd")}
    files["a.json"] = licensed({"name": "All rights reserved"}, "a.jpg")
    files["cvat.json"] = licensed({"name": "", "url": ""}, "b.jpg", "c.jpg", "d.jpg")
    write(".", {"facts.csv": "image,license\nb.jpg,CC BY-NC\nc.jpg,unknown"})

    add(write("in", files), "x", license="CC0-1.0", metadata="facts.csv")

    expected = ["LicenseRef-All-rights-reserved", "LicenseRef-CC-BY-NC", "CC0-1.0", "CC0-1.0"]
    assert [row["license"] for row in rows(root, "image")] == expected


def test_a_roboflow_uploaders_licence_is_only_mentioned_in_coco_too(root):
    name = "a_jpg.rf.82be351019b363a690c1f9394144c4d9.jpg"
    licence = {"url": "https://creativecommons.org/licenses/by/4.0/", "name": "CC BY 4.0"}

    summary = add(write("in", {name: IMAGE_CELL, "_annotations.coco.json": licensed(licence, name)}), "x")

    assert rows(root, "image")[0]["license"] == "unknown"
    assert "The uploader states 'CC-BY-4.0'" in " ".join(summary.notes)


@pytest.mark.parametrize(
    "labels",
    [
        {"train.json": coco_json({"0.jpg": [("bus", BOX)]}), "val.json": coco_json({"0.jpg": [("car", BOX)]})},
        {"all.json": coco_json({"train/0.jpg": [("bus", BOX)], "val/0.jpg": [("car", BOX)]})},
    ],
)
def test_the_boxes_of_an_absent_image_never_land_on_its_namesake(root, labels):
    add(write("in", labels | {"val/0.jpg": IMAGE_CELL}), "x")
    assert rows(root, "image")[0]["objects"]["category"] == ["car"]

    with pytest.raises(MircapsError, match=r"0\.jpg could be"):
        add(write("flat", labels | {"0.jpg": IMAGE_CELL}), "y")


def test_a_coco_list_of_images_without_annotations_labels_nothing(root):
    listing = json.loads(coco_json({"a.jpg": [("car", BOX)], "b.jpg": []}))
    del listing["annotations"]
    files = {"a.jpg": IMAGE_CELL, "b.jpg": jpeg(1), "image_info.json": json.dumps(listing)}

    add(write("in", files | {"labels.json": coco_json({"a.jpg": [("car", BOX)]})}), "x")

    assert [row["labelled_categories"] for row in rows(root, "image")] == [["car"], []]
    assert rows(root, "image")[0]["objects"]["category"] == ["car"]


@pytest.mark.parametrize("inside", ["yolo beside", "coco"])
@pytest.mark.parametrize(
    "given", [{"new.json": coco_json({"a.jpg": [("bus", BOX)]})}, {"a.txt": CAR, "classes.txt": "bus"}]
)
def test_labels_that_are_given_take_the_place_of_those_beside_the_images(root, inside, given):
    add(write("in", LAYOUTS[inside]), "x", labels=write("corrected", given))

    assert rows(root, "image")[0]["objects"]["category"] == ["bus"]


@pytest.mark.parametrize(("names", "ids"), [("car\nbus", (1, 2)), ("1 car\n2 bus", (0, 1))])
def test_class_ids_that_are_one_off_their_list_are_refused(root, names, ids):
    files = {"a.jpg": IMAGE_CELL, "a.txt": "".join(yolo_row(number, BOX) for number in ids), "classes.txt": names}

    with pytest.raises(MircapsError, match="one off"):
        add(write("in", files), "x")


def test_what_is_passed_over_in_a_tree_is_counted(root):
    summary = add(write("in", LAYOUTS["paper"] | {"mine/b.jpg": jpeg(1), "more.zip": b"PK"}), "x")

    assert summary.counts == {
        "image dropped: outside the paper's layout": 1,
        "file skipped: an archive inside the input": 1,
    }


def test_boxes_of_a_resized_image_are_scaled_whatever_the_box_frame(root):
    files = {"a.jpg": IMAGE_CELL, "a.xml": voc_xml([("car", [side * 2 for side in BOX])], size=(192, 128))}

    add(write("in", files), "x", box_frame="stored")

    assert rows(root, "image")[0]["objects"]["bbox"] == [list(BOX)]


def test_only_the_readers_that_an_inputs_files_call_for_are_imported(root):
    write("in", {"a.jpg": jpeg(0), "a.xml": voc_xml([("car", (8, 8, 24, 16))])})
    script = "import sys, mircaps; assert mircaps.add('in', 'x').boxes == 1; print(*sys.modules)"

    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()

    assert {f"mircaps_fetch.labels.{name}" for name in ("coco", "labelme", "clips", "dataset_formats")}.isdisjoint(
        modules
    )
