import csv
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from mircaps_fetch import add
from tests.builders import coco_json, encoded, is_red, jpeg, make_image, rows, voc_xml, write, yolo_row

BOX = (8, 8, 24, 16)
REGION = {"r.csv": "file_name,box_index,caption\na,0,The red thing."}


def region_of(root, files, **options):
    summary = add(write("in", files | REGION), "x", region_captions="in/r.csv", **options)
    return rows(root, "region")[0], rows(root, "image")[0], summary


def assert_box_is_on_the_red_thing(region, image):
    x, y, width, height = region["bbox"]
    assert image["image"].size == (image["width"], image["height"])
    assert is_red(image["image"].crop((x, y, x + width, y + height)))
    assert is_red(region["image"])
    assert region["image"].size == (round(width), round(height))


def png_claiming(width, height):
    data = bytearray(encoded(make_image(0), "PNG"))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def test_every_dropped_image_is_counted_and_listed(root):
    big = jpeg(3, (400, 300))
    images = {
        "good.jpg": jpeg(0),
        "no_objects.jpg": jpeg(1),
        "same.jpg": jpeg(0),
        "page.jpg": b"<html>",
        "cut.jpg": big[: len(big) // 2],
        "cut_and_closed.jpg": big[: len(big) // 2] + b"\xff\xd9",
        "half.png": encoded(make_image(4), "PNG")[:2000],
        "huge.png": png_claiming(20_000, 20_000),
    }
    labels = {f"{name[:-4]}.txt": "" if "no_" in name else yolo_row(0, BOX) for name in images}

    summary = add(write("in", images | labels | {"unlabelled.jpg": jpeg(2), "classes.txt": "car"}), "x")

    assert {row["image_id"]: len(row["objects"]["bbox"]) for row in rows(root, "image")} == {
        "x/good": 1,
        "x/no_objects": 0,
    }
    assert {
        row["item"]: row["reason"].removeprefix("image dropped: ") for row in csv.DictReader(summary.report.open())
    } == {
        "same.jpg": "a byte duplicate",
        "page.jpg": "unreadable",
        "cut.jpg": "truncated or corrupt",
        "cut_and_closed.jpg": "truncated or corrupt",
        "half.png": "truncated or corrupt",
        "huge.png": "too large",
        "unlabelled.jpg": "no label file",
    }
    assert sum(summary.counts.values()) == 7
    assert sorted(path.name for path in root.glob("datasets/*/images/*")) == ["good.jpg", "no_objects.jpg"]


def test_every_dropped_or_clipped_box_is_counted(root):
    boxes = [BOX, BOX, (5, 5, 0, 9), (5, 5, -3, 9), (100, 5, 9, 9), (-4, 60, 10, 10), (1, 2, None, 4)]
    labels = coco_json({"a.jpg": [*(("car", box) for box in boxes), ("car", (1, 1, 50, 50), {"iscrowd": 1})]})

    summary = add(write("in", {"a.jpg": jpeg(0), "a.json": labels}), "x")

    assert rows(root, "image")[0]["objects"]["bbox"] == [list(BOX), [0, 60, 6, 4]]
    assert summary.counts == {
        "box clipped to the frame": 1,
        "box dropped: malformed row": 1,
        "box dropped: marks a crowd": 1,
        "box dropped: outside the frame": 1,
        "box dropped: repeats an earlier row": 1,
        "box dropped: zero size": 2,
    }


def test_colliding_names_all_get_a_suffix_and_keep_their_bytes(root):
    files = {"day/a.jpg": jpeg(0), "night/a.jpg": jpeg(1), "day/A.png": encoded(make_image(2), "PNG"), "b.jpg": jpeg(3)}
    add(write("in", files), "x")
    add(write("elsewhere", files), "x", root="rebuilt")

    ids = [row["image_id"] for row in rows(root, "image")]
    assert [len(image_id) for image_id in ids] == [12, 12, 12, 3]
    assert ids == [row["image_id"] for row in rows("rebuilt", "image")]
    assert {path.read_bytes() for path in root.glob("datasets/*/images/*")} == set(files.values())


def with_orientation(orientation, format="JPEG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(make_image(0, red=BOX), format, exif=exif)


def upright_box(orientation):
    mask = Image.new("L", (96, 64))
    mask.paste(255, (8, 8, 32, 24))
    mask.getexif()[0x0112] = orientation
    turned = ImageOps.exif_transpose(mask)
    left, top, right, bottom = turned.getbbox()
    return (left, top, right - left, bottom - top), turned.size


@pytest.mark.parametrize("orientation", range(1, 9))
def test_boxes_drawn_on_the_upright_image_stay(root, orientation):
    box, size = upright_box(orientation)
    files = {"a.jpg": with_orientation(orientation), "a.txt": yolo_row(0, box, size), "classes.txt": "car"}

    assert_box_is_on_the_red_thing(*region_of(root, files)[:2])


@pytest.mark.parametrize("orientation", range(2, 9))
def test_boxes_drawn_on_the_stored_pixels_turn_with_them(root, orientation):
    files = {"a.jpg": with_orientation(orientation), "a.xml": voc_xml([("car", BOX)])}
    # A half turn or a mirror leaves the size as it is, so only the user can know.
    region, image, summary = region_of(root, files, box_frame=None if orientation >= 5 else "stored")

    assert_box_is_on_the_red_thing(region, image)
    assert summary.counts == {"boxes turned: the image is EXIF-rotated": 1}


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
def test_orientation_counts_in_other_file_types_too(root, format):
    box, size = upright_box(6)
    files = {f"a.{format.lower()}": with_orientation(6, format), "a.xml": voc_xml([("car", box)], size)}

    assert_box_is_on_the_red_thing(*region_of(root, files)[:2])


def test_one_images_evidence_settles_the_frame_of_the_others(root):
    labels = coco_json({"a.jpg": [("car", BOX)], "b.jpg": [("car", BOX)]})
    files = {"a.jpg": with_orientation(3), "b.jpg": with_orientation(6), "x.json": labels}

    assert_box_is_on_the_red_thing(*region_of(root, files)[:2])


def test_boxes_follow_an_image_that_was_resized_after_labelling(root):
    files = {"a.jpg": jpeg(0, red=BOX), "a.xml": voc_xml([("car", (16, 16, 48, 32))], (192, 128))}

    assert_box_is_on_the_red_thing(*region_of(root, files)[:2])


def test_labels_for_another_shape_are_not_trusted(root):
    files = {"a.jpg": jpeg(0), "a.xml": voc_xml([("car", BOX)], (500, 100)), "b.jpg": jpeg(1), "b.xml": voc_xml([])}

    (reason,) = add(write("in", files), "x").counts

    assert "--box-frame upright" in reason
    assert add("in", "x", box_frame="upright").boxes == 1


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.jpg"), ("RGBA", "a.png"), ("P", "a.gif"), ("RGB", "a.bmp")])
def test_any_colour_mode_gives_rgb_rows(root, mode, name):
    data = encoded(make_image(0, red=BOX).convert(mode), Image.registered_extensions()[name[1:]])

    region, image, _ = region_of(root, {name: data, "a.xml": voc_xml([("car", BOX)])})

    assert_box_is_on_the_red_thing(region, image)
    assert image["image"].mode == region["image"].mode == "RGB"


@pytest.mark.parametrize(("kind", "full", "name"), [(np.uint8, 255, "a.jpg"), (np.uint16, 65535, "a.png")])
def test_grey_images_keep_their_shades_at_any_depth(root, kind, full, name):
    shades = np.full((64, 96), full * 0.8).astype(kind)
    shades[8:24, 8:32] = full * 0.4
    data = encoded(Image.fromarray(shades), Image.registered_extensions()[name[1:]])

    region, image, _ = region_of(root, {name: data, "a.xml": voc_xml([("car", BOX)])})

    assert np.asarray(region["image"]).mean() == pytest.approx(102, abs=2)
    assert np.asarray(image["image"])[40:].mean() == pytest.approx(204, abs=2)
    assert (root / "datasets/14_x/images" / name).read_bytes() == data


def test_the_papers_largest_image_works(root):
    image = Image.new("RGB", (7200, 10800), "navy")
    image.paste((255, 0, 0), (7000, 10500, 7100, 10700))
    files = {"a.jpg": encoded(image), "a.xml": voc_xml([("car", (7000, 10500, 100, 200))], image.size)}

    add(write("in", files | REGION), "x", region_captions="in/r.csv")

    (region,) = rows(root, "region")
    assert region["image"].size == (100, 200)
    assert is_red(region["image"])


def test_a_box_under_one_pixel_still_has_a_crop(root):
    region, _, _ = region_of(
        root, {"a.jpg": jpeg(0), "a.json": coco_json({"a.jpg": [("car", (95.7, 63.8, 0.3, 0.2))]})}
    )

    assert region["image"].size == (1, 1)
