"""Label files that are easy to read wrongly."""

import json

import pytest

from mircaps_core.errors import MircapsError
from mircaps_core.report import Report
from mircaps_fetch.labels.formats import read_labels
from mircaps_fetch.labels.model import ReadOptions
from mircaps_fetch.tree import open_tree
from tests.builders import coco_json, encoded, jpeg, make_image, voc_xml, write, yolo_row
from tests.fetch.labels.tool_exports import BOX, cvat, labelme, studio, studio_result

IMAGE = jpeg(0)
CAR = [("car", *BOX)]


@pytest.fixture
def read(tmp_path):
    """Each image's usable boxes as (class, x, y, width, height), and the report."""

    def read(files, format=None, images=("a.jpg",), **options):
        report = Report()
        path = write(tmp_path, {name: jpeg(seed) for seed, name in enumerate(images)} | files)
        with open_tree([("", path)], tmp_path, report) as members:
            labelled = read_labels(members, report, format, ReadOptions(**options))
        return {image.member.path: image.dropped or boxes_of(image) for image in labelled.images}, report

    return read


def boxes_of(image):
    across, down = (96, 64) if image.normalised else (1, 1)
    return image.boxes and [
        (box.class_name, *(round(side, 2) for side in (x * across, y * down, width * across, height * down)))
        for box in image.boxes
        if not box.dropped
        for x, y, width, height in [(box.x1, box.y1, box.x2 - box.x1, box.y2 - box.y1)]
    ]


def test_labelme_shapes_of_one_group_are_one_object(read):
    def shape(label, left, top, right, bottom, group=None):
        return {"label": label, "points": [[left, top], [right, top], [right, bottom]], "group_id": group}

    shapes = [shape("car", 10, 20, 60, 80, 0), shape("__ignore__", 0, 0, 9, 9), shape("car", 90, 30, 150, 70, 0)]
    shapes += [shape("car", 1, 1, 5, 5, 1), shape("wheel", 2, 2, 4, 4, 1), shape("car", 1, 1, 3, 3)]

    found, _ = read({"a.json": json.dumps({"shapes": shapes, "imagePath": "a.jpg"})})

    assert found["a.jpg"] == [("car", 10, 20, 140, 60), ("car", 1, 1, 4, 4), ("wheel", 2, 2, 2, 2), ("car", 1, 1, 2, 2)]


def test_cvat_outlines_of_one_group_are_one_object_and_its_boxes_are_not(read):
    shapes = "".join(f'<polygon label="car" points="{x},8;{x + 4},8;{x},24" group_id="1"/>' for x in (8, 28))
    shapes += "".join(f'<box label="man" xtl="{x}" ytl="0" xbr="{x + 2}" ybr="2" group_id="2"/>' for x in (0, 4))

    assert read({"x.xml": cvat(shapes)})[0]["a.jpg"] == [*CAR, ("man", 0, 0, 2, 2), ("man", 4, 0, 2, 2)]


def test_a_cvat_masks_box_is_that_of_its_set_pixels(read):
    shape = f'<mask label="car" rle="{", ".join(["60, 40"] * 30)}" left="20" top="10" width="100" height="30"/>'

    assert read({"x.xml": cvat(shape).replace('"96"', '"200"')})[0]["a.jpg"] == [("car", 80, 10, 40, 30)]


def task(data, *targets):
    results = [studio_result(bbox=(at, 8, 24, 16)) | {"id": at} | target for at, target in enumerate(targets)]
    return {"x.json": json.dumps([{"data": data, "annotations": [{"result": results}]}])}


@pytest.mark.parametrize(
    "files",
    [
        task({"left": "a.jpg", "right": "b.jpg"}, {"to_name": "right"}, {"to_name": "left"}),
        task({"image1": "a.jpg", "image2": "b.jpg"}, {"to_name": "img-2"}, {"to_name": "img-1"}),
        task({"pages": ["a.jpg", "b.jpg"]}, {"item_index": 1}, {"item_index": 0}),
    ],
)
def test_each_image_of_a_label_studio_task_gets_its_own_boxes(read, files):
    found, _ = read(files, images=("a.jpg", "b.jpg"))

    assert found == {"a.jpg": [("car", 1, 8, 24, 16)], "b.jpg": [("car", 0, 8, 24, 16)]}


def test_shapes_that_could_be_on_either_image_of_a_task_are_refused(read):
    with pytest.raises(MircapsError, match="rename that key of `data` to 'one'"):
        read(task({"left": "a.jpg", "right": "b.jpg"}, {"to_name": "one"}), images=("a.jpg", "b.jpg"))


UPLOAD = "4e5f6a7b-north_gate_2"


@pytest.mark.parametrize(
    "files",
    [
        {"x.json": studio(image=f"/data/upload/3/{UPLOAD}.jpg")},
        {"result.json": coco_json({f"images/3/{UPLOAD}.jpg": [("car", BOX)]})},
        {f"labels/{UPLOAD}.txt": yolo_row(0, BOX), "classes.txt": "car"},
    ],
)
def test_an_upload_to_label_studio_finds_the_file_that_it_was(read, files):
    assert read(files, images=["north gate (2).jpg"])[0] == {"north gate (2).jpg": CAR}


def test_an_upload_that_two_files_could_have_been_labels_neither(read):
    with pytest.raises(MircapsError, match="lists none of the images"):
        read({"x.json": studio(image=f"{UPLOAD}.jpg")}, images=["north gate (2).jpg", "north_gate_2.jpg"])


TABLES = {
    "label_name": ("image_name,label_name,x1,y1,x2,y2\na.jpg,car,8,8,32,24", {}),
    "sides": ("filename,class,x,y,w,h\na.jpg,car,8,8,24,16", {}),
    "sides and a size": ("filename,width,height,class,x,y,w,h\na.jpg,96,64,car,8,8,24,16", {}),
    "x before y": ("filename,cell_type,xmin,xmax,ymin,ymax\na.jpg,car,8,32,8,24", {}),
    "makesense": (
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height\ncar,8,8,24,16,a.jpg,96,64",
        {},
    ),
    "early makesense": ("car,8,8,24,16,a.jpg,96,64", {}),
    "fractions": (f"ImageID,LabelName,XMin,XMax,YMin,YMax\na,car,{8 / 96},{32 / 96},.125,.375", {}),
    "centres": ("image,class,x_center,y_center,width,height\na.jpg,car,20,16,24,16", {}),
    "four corners": ("image,class,x1,y1,x2,y2,x3,y3,x4,y4\na.jpg,car,8,10,30,8,32,22,10,24", {}),
    "one cell": ('image,class,bbox\na.jpg,car,"[8, 8, 32, 24]"', {"bbox_format": "xyxy"}),
    "in german": (
        "bild;art;links;oben;rechts;unten\na.jpg;car;8;8;32;24",
        {
            "columns": {
                "image": "bild",
                "category": "art",
                "x": "links",
                "y": "oben",
                "right": "rechts",
                "bottom": "unten",
            }
        },
    ),
    "by number": (
        "car,a.jpg,8,8,24,16",
        {"columns": {"image": "2", "category": "1", "x": "3", "y": "4", "width": "5", "height": "6"}},
    ),
    "retinanet": ("a.jpg,8,8,32,24,car", {"format": "csv"}),
}


@pytest.mark.parametrize("table", TABLES)
def test_a_table_of_boxes_is_read_by_meaning(read, table):
    text, options = TABLES[table]

    assert read({"boxes.csv": text}, **options)[0] == {"a.jpg": CAR}


@pytest.mark.parametrize(
    ("text", "option"),
    [
        ('image,class,bbox\na.jpg,car,"[8, 8, 32, 24]"', "--bbox-format"),
        ("image,class,x,y,w,h\na.jpg,car,.4,.4,.2,.2", "--bbox-format"),
        ("image,x,y,w,h,weather,tier\na.jpg,8,8,24,16,sunny,cat", "--columns category="),
    ],
)
def test_a_table_that_could_mean_other_boxes_is_refused(read, text, option):
    with pytest.raises(MircapsError, match=option):
        read({"boxes.csv": text})


@pytest.mark.parametrize(
    "sides", ['8.5,1,"1,200",5', '"8,5",1,1.200,5', '"8,5",1,1 200,5', '"8,500","1,000","1200,000","5,000"']
)
def test_a_mark_between_thousands_is_no_decimal_mark(read, sides):
    assert read({"b.csv": f"image,class,x1,y1,x2,y2\na.jpg,car,{sides}"})[0] == {"a.jpg": [("car", 8.5, 1, 1191.5, 4)]}


def test_six_cells_without_a_header_are_not_taken_for_a_box(read):
    assert read({"annotations.csv": "a.jpg,3,12,200,100,sunny"})[0] == {"a.jpg": None}


@pytest.mark.parametrize(
    "rows",
    [
        "0 .7 .7 .2 .2 .65 .65 .75 .75",
        "0 .7 .7 .2 .2 .6 .6 .8 .6 .7 .8\n0 .3 .3 .2 .2 .2 .2 .4 .2 .4 .4 .2 .4",
        "0 .7 .7 .2 .2 .65 .65 .93 .75 .75 .81",
        "0 .7 .7 .2 .2 .93 17",
        "0 .7 .7 .2 .2 1.57",
    ],
)
def test_a_long_yolo_row_that_could_start_with_a_box_needs_the_option(read, rows):
    files = {"a.txt": rows, "classes.txt": "car"}
    with pytest.raises(MircapsError, match="--format yolo-box"):
        read(files)

    assert read(files, "yolo-box")[0]["a.jpg"][0] == ("car", 57.6, 38.4, 19.2, 12.8)


def test_the_other_option_makes_it_a_polygon(read):
    found, _ = read({"a.txt": "0 .75 .75 .25 .25 .65 .65 .7 .75", "classes.txt": "car"}, "yolo-polygon")

    assert found["a.jpg"] == [("car", 24, 16, 48, 32)]


@pytest.mark.parametrize(
    ("listed", "names"),
    [
        ("1 euro\n2 euro\n5 euro", ["1 euro", "2 euro", "5 euro"]),
        ("1 euro\n2 euro\n3 euro", ["1 euro", "2 euro", "3 euro"]),
        ("10 cent\n1 euro\n5 dollar", ["10 cent", "1 euro", "5 dollar"]),
        ("2 wheeler\n3 wheeler\n4 wheeler", ["2 wheeler", "3 wheeler", "4 wheeler"]),
        ("0 car\n1 bus\n2 4 wheeler", ["car", "bus", "4 wheeler"]),
        ("2: van\n1: bus\n0: car", ["car", "bus", "van"]),
    ],
)
def test_a_number_at_the_start_of_a_class_may_be_part_of_its_name(read, listed, names):
    found, _ = read({"a.txt": "".join(yolo_row(number, BOX) for number in range(3)), "classes.txt": listed})

    assert [box[0] for box in found["a.jpg"]] == names


@pytest.mark.parametrize(
    "label",
    [{"a.txt": yolo_row(0, BOX), "classes.txt": "car"}, {"a.xml": voc_xml([("car", BOX)])}, {"a.json": labelme()}],
)
def test_a_label_file_that_fits_two_images_labels_neither(read, label):
    found, report = read(label | {"a.png": encoded(make_image(5), "PNG")})

    assert found == {"a.jpg": None, "a.png": None}
    assert report.counts == {"image kept without labels: another image has its stem, and so its label file": 2}


def test_a_label_file_that_names_one_of_two_images_labels_it(read):
    label = voc_xml([("car", BOX)]).replace("<size>", "<filename>a.jpg</filename><size>")

    assert read({"a.xml": label, "a.png": encoded(make_image(5), "PNG")})[0] == {"a.jpg": CAR, "a.png": None}


@pytest.mark.parametrize(("crowd", "boxes"), [(0.0, CAR), ("0", CAR), (1.0, []), (True, [])])
def test_coco_numbers_may_be_written_as_floats(read, crowd, boxes):
    fields = {"iscrowd": crowd, "image_id": 1.0, "category_id": 0.0, "id": 4.0}

    assert read({"x.json": coco_json({"a.jpg": [("car", BOX, fields)]})})[0] == {"a.jpg": boxes}


@pytest.mark.parametrize(
    "files", [{"a.xml": voc_xml([("car", BOX)]), "b.xml": ""}, {"a.json": labelme(), "b.json": ""}]
)
def test_a_label_file_of_no_bytes_is_unreadable_and_not_free_of_objects(read, files):
    found, report = read(files, images=("a.jpg", "b.jpg"))

    assert found == {"a.jpg": CAR, "b.jpg": "image dropped: its label file is unreadable"}
    assert report.counts == {"label skipped: unreadable": 1}
