import json

import pytest

from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch import add
from mircaps_fetch.labels.formats import read_labels
from mircaps_fetch.tree import open_tree
from tests.builders import coco_json, jpeg, rows, voc_xml, write, yolo_row
from tests.fetch.labels.tool_exports import BOX, TENSORFLOW_CSV, cvat, labelme, studio, studio_result

IMAGE_CELL = jpeg(0, red=BOX)
CAR = yolo_row(0, BOX).strip()
SKIPPED = {"result": [], "was_cancelled": True}

EXPORTS = {
    "cvat box": {"annotations.xml": cvat()},
    "cvat in utf-16": {"annotations.xml": cvat().replace("utf-8", "utf-16").encode("utf-16")},
    "cvat turned": {"x.xml": cvat('<box label="car" xtl="12" ytl="4" xbr="28" ybr="28" rotation="90.00"/>')},
    "cvat polygon": {"x.xml": cvat('<polygon label="car" points="8,10;20,8;32,24"/>')},
    "cvat ellipse": {"x.xml": cvat('<ellipse label="car" cx="20" cy="16" rx="8" ry="12" rotation="270"/>')},
    "cvat mask": {"x.xml": cvat('<mask label="car" rle="0, 384" left="8" top="8" width="24" height="16"/>')},
    "cvat frame of a video": {"x.xml": cvat(name="a")},
    "label-studio upload": {"project-3.json": studio()},
    "label-studio local file": {"x.json": studio(image="/data/local-files/?d=shots%2Fa.jpg", others=[SKIPPED])},
    "label-studio turned": {"x.json": studio(studio_result(bbox=(32, 8, 16, 24), rotation=90))},
    "label-studio class apart": {"x.json": studio(studio_result("rectangle"), studio_result("labels"))},
    "label-studio polygon": {
        "x.json": studio(studio_result("polygonlabels", (), points=[[8 / 0.96, 12.5], [32 / 0.96, 20], [20, 37.5]]))
    },
    "labelme drawn backwards": {"a.json": labelme()},
    "labelme polygon": {"a.json": labelme("polygon", [(8, 10), (20, 8), (32, 24)])},
    "csv of tensorflow": {"_annotations.csv": TENSORFLOW_CSV},
    "csv of retinanet": {"_annotations.csv": "a.jpg,8,8,32,24,car\n"},
    "csv from a spreadsheet": {"boxes.csv": "Boxes\r\nImage;Label;x1;y1;x2;y2\r\nA.JPG;car;8,0;8;32;24\r\n"},
    "yolo pose all hidden": {"a.txt": CAR + " .1 .2 1 .3 .3 1", "classes.txt": "car"},
    "yolo pose with flags": {"a.txt": CAR + " .1 .2 2 0 0 0", "classes.txt": "car"},
}


@pytest.mark.parametrize("export", EXPORTS)
def test_every_tools_export_gives_the_same_box(tmp_path, export):
    report = Report()
    with open_tree([("", write(tmp_path, EXPORTS[export] | {"a.jpg": IMAGE_CELL}))], tmp_path, report) as members:
        labelled = read_labels(members, report)

    ((box,),) = (image.boxes for image in labelled.images)
    across, down = (96, 64) if labelled.format == "yolo" else (1, 1)
    assert (box.x1 * across, box.y1 * down, box.x2 * across, box.y2 * down) == pytest.approx((8, 8, 32, 24))
    assert (labelled.format, box.class_name, box.dropped, report.counts) == (export.split()[0], "car", "", {})


def test_an_image_that_an_export_leaves_out_stays_without_labels(root):
    labels = write(".", {"boxes.csv": TENSORFLOW_CSV + "c.jpg,96,64,,,,,\nd.jpg,96,64,car,1,1,9,9"}) / "boxes.csv"

    summary = add(write("in", {"a.jpg": IMAGE_CELL, "b.jpg": jpeg(1), "c.jpg": jpeg(2)}), "x", labels=labels)

    found = [(row["objects"]["bbox"], row["labelled_categories"]) for row in rows(root, "image")]
    assert found == [([list(BOX)], ["car"]), ([], []), ([], ["car"])]
    assert summary.counts == {
        "label skipped: its image is missing": 1,
        "image kept without labels: the label file has none for it": 1,
    }


def test_a_shape_without_an_area_is_counted_and_keeps_its_place(root):
    shapes = '<points label="nose" points="1,1"/><box label="car" xtl="8" ytl="8" xbr="32" ybr="24"/>'
    path = write(
        "in", {"a.jpg": IMAGE_CELL, "x.xml": cvat(shapes), "r.csv": "file_name,box_index,caption\na.jpg,1,A car."}
    )

    summary = add(path, "x", region_captions=path / "r.csv")

    assert [(row["bbox"], row["captions"]) for row in rows(root, "region")] == [(list(BOX), ["A car."])]
    assert summary.counts == {"box dropped: a point, a line or another shape that is not read": 1}


def test_a_table_that_holds_no_boxes_is_no_label_file(root):
    tables = {"r.csv": "image,width,height,caption\na.jpg,96,64,A car.", "facts.csv": "a.jpg,a,b,c,d,e"}

    assert add(write("in", tables | {"a.jpg": IMAGE_CELL, "empty.csv": ""}), "x").format == "images"


def test_a_caption_about_labels_is_not_taken_for_label_studios_export(root):
    table = "file_name,caption,original_width\na.jpg,Wine labels on bottles.,96"

    assert add(write("in", {"a.jpg": IMAGE_CELL, "meta.csv": table}), "x", captions="in/meta.csv").format == "images"


POSES = "".join(f"0 {x} .5 .2 .3 {x - 0.05} .4 {x + 0.08} .6\n" for x in (0.3, 0.5, 0.7))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"x.xml": '<annotations><track id="0"><box frame="0"/></track></annotations>'},
            "there is no video",
        ),
        ({"x.xml": cvat()[:-30]}, "not valid XML"),
        ({"x.xml": cvat(name="other.jpg")}, "lists none of the images"),
        ({"x.json": json.dumps([{"label": [{"original_width": 9, "rectanglelabels": []}]}])}, "JSON-MIN"),
        ({"x.csv": 'image,label\na.jpg,"[{""original_width"": 9, ""rectanglelabels"": []}]"'}, "JSON-MIN or CSV"),
        ({"x.json": json.dumps([{"image": "a.jpg", "annotations": [{"coordinates": {}}]}])}, "Create ML"),
        ({"via.json": '{"a": {"regions": [{"shape_attributes": {}}]}}'}, "VGG Image Annotator"),
        ({"annotations.xml": ""}, "is empty"),
        ({"_annotations.csv": "filename,class,xmin\na.jpg,car,8"}, "no rows of filename, class, xmin, ymin"),
        ({"_annotations.txt": "a.jpg 8,8,32,24,0"}, "Roboflow export.*--format images"),
        ({"a.txt": POSES, "classes.txt": "car"}, "kpt_shape"),
        ({"a.txt": "\0" * 40, "classes.txt": "car"}, "no YOLO row"),
        ({"x.json": coco_json({"a.jpg": [("car", (0.1, 0.1, 0.25, 0.25))]})}, "hold fractions"),
        ({"a.xml": voc_xml([("car", (0.1, 0.1, 0.25, 0.25))])}, "hold fractions"),
        ({"x.json": coco_json({"a.jpg": [("bus", BOX), ("car", BOX)]}).replace('1, "name', '0, "name')}, "one id"),
        ({"x.json": coco_json({"a.jpg": [("car", BOX)]}).replace(', "cat', ',\n\n, "cat')}, r"line 3, near ', \"cat"),
    ],
)
def test_labels_that_would_be_lost_or_misread_are_refused(root, files, message):
    with pytest.raises(MircapsError, match=message):
        add(write("in", files | {"a.jpg": IMAGE_CELL}), "x")


def test_labels_that_are_given_must_label_something(root):
    with pytest.raises(MircapsError, match="holds no labels of these images"):
        add(write("in", {"a.jpg": IMAGE_CELL}), "x", labels=write("given", {"other.txt": CAR}))


@pytest.mark.parametrize(("setting", "width"), [("kpt_shape: [2, 2]", 0.2), ("task: segment", 0.18)])
def test_the_yaml_file_settles_whether_long_rows_are_poses(root, setting, width):
    add(write("in", {"a.jpg": IMAGE_CELL, "a.txt": POSES, "data.yaml": f"names: [car]\n{setting}"}), "x")

    assert rows(root, "image")[0]["objects"]["bbox"][0][2] == pytest.approx(width * 96, abs=0.01)
