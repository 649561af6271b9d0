"""People's outlines become the masks of rows and of exports."""

import base64
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

import mircaps
from mircaps_core import masks
from mircaps_fetch import add
from tests.builders import coco_json, encoded, jpeg, make_image, rows, write
from tests.fetch.labels.tool_exports import BOX, cvat, labelme, studio, studio_result

# An L, which no turn or mirror leaves as it is.
CORNERS = [(8, 8), (16, 8), (16, 16), (32, 16), (32, 24), (8, 24)]
FLAT = [side for corner in CORNERS for side in corner]
SHAPE = np.zeros((64, 96), bool)
SHAPE[8:24, 8:16] = SHAPE[16:24, 8:32] = True
RLE = masks.encode(SHAPE)


def runs(pixels):
    """Of unset and set pixels in turn."""
    return np.diff(np.flatnonzero(np.diff(pixels, prepend=False)), prepend=0, append=len(pixels)).tolist()


def coco(segmentation, bbox=BOX, size=(96, 64)):
    return {"x.json": coco_json({"a.jpg": [("car", bbox, {"segmentation": segmentation})]}, size)}


def brush():
    """Label Studio's packing, with the first three values listed and the others in runs."""
    bits = f"{SHAPE.size * 4:032b}{7:05b}" + f"{15:04b}" * 4 + f"000{2:016b}" + "0" * 24
    for at, length in enumerate(runs(np.repeat(SHAPE.ravel(), 4)[3:])):
        bits += f"100{length - 1:016b}{255 * (at % 2):08b}"
    return list(int(bits + "0" * (-len(bits) % 8), 2).to_bytes((len(bits) + 7) // 8))


def labelme_parts():
    window = base64.b64encode(encoded(Image.fromarray(SHAPE[8:24, 8:16]), "PNG")).decode()
    shapes = [
        {"shape_type": "mask", "points": [[8, 8], [15, 23]], "mask": window},
        {"shape_type": "polygon", "points": [[8, 16], [32, 16], [32, 24], [8, 24]]},
    ]
    return json.dumps(json.loads(labelme()) | {"shapes": [each | {"label": "car", "group_id": 0} for each in shapes]})


WINDOW = ", ".join(map(str, runs(SHAPE[4:30, 2:40].ravel())))
INPUTS = {
    "coco polygon": coco([FLAT]),
    "coco rle without a box": coco(RLE, None),
    "coco runs": coco({"size": [64, 96], "counts": runs(SHAPE.T.ravel())}),
    "coco polygon before a resize": coco([[side * 2 for side in FLAT]], [side * 2 for side in BOX], (192, 128)),
    "coco rle before a resize": coco(masks.encode(SHAPE.repeat(2, 0).repeat(2, 1)), None, (192, 128)),
    "yolo": {
        "a.txt": "0 " + " ".join(f"{x / 96} {y / 64}" for x, y in CORNERS),
        "data.yaml": "names: [car]",
    },
    "labelme": {"a.json": labelme("polygon", CORNERS)},
    "labelme parts": {"a.json": labelme_parts()},
    "cvat polygon": {"x.xml": cvat(f'<polygon label="car" points="{";".join(f"{x},{y}" for x, y in CORNERS)}"/>')},
    "cvat mask": {"x.xml": cvat(f'<mask label="car" rle="{WINDOW}" left="2" top="4" width="38" height="26"/>')},
    "label studio polygon": {
        "x.json": studio(studio_result("polygonlabels", (), points=[[x / 0.96, y / 0.64] for x, y in CORNERS]))
    },
    "label studio brush": {"x.json": studio(studio_result("brushlabels", (), format="rle", rle=brush()))},
}


def objects(root):
    (row,) = rows(root, "grounded")
    return row["objects"]


@pytest.mark.parametrize("case", INPUTS)
def test_every_tools_outline_gives_the_same_mask(root, case):
    add(write("in", INPUTS[case] | {"a.jpg": jpeg(0)}), "x")

    found = objects(root)
    assert (found["bbox"], found["mask"], found["mask_origin"]) == ([list(BOX)], [RLE], ["source"])


@pytest.mark.parametrize("orientation", [3, 5, 6])
def test_a_mask_drawn_on_the_stored_pixels_turns_with_its_image(root, orientation):
    image, exif = make_image(0), Image.Exif()
    image.paste((255, 0, 0), mask=Image.fromarray(SHAPE))
    exif[0x112] = orientation

    add(write("in", coco([FLAT]) | {"a.jpg": encoded(image, "PNG", exif=exif)}), "x", box_frame="stored")

    (row,) = rows(root, "grounded")
    assert (masks.decode(row["objects"]["mask"][0]) == (np.asarray(row["image"])[..., 0] == 255)).all()


@pytest.mark.parametrize(
    "segmentation",
    [
        [[60, 40, 70, 40, 70, 50]],
        [[1, 2, 3, 4, 5, 6, 7]],
        [[0, 0, 1e300, 0, 9, 9]],
        [["a"] * 6],
        {"size": [64, 96]},
        "words",
    ]
    + [
        {"size": size, "counts": counts}
        for size, counts in (([64, 96], "x"), ([10**6] * 2, [10**12]), ([9, 90], [0, 810]))
    ],
)
def test_a_mask_that_cannot_be_used_is_counted_and_its_box_stays(root, segmentation):
    summary = add(write("in", coco(segmentation) | {"a.jpg": jpeg(0)}), "x")

    assert (objects(root)["mask"], summary.counts) == ([None], {"mask dropped: damaged, or not of its box": 1})


def test_outlines_that_only_repeat_their_boxes_are_no_masks(root):
    boxes = [("car", (x, 8, 9, 9), {"segmentation": [[x, 8, x + 9, 8, x + 9, 17, x, 17]]}) for x in range(0, 50, 5)]

    summary = add(write("in", {"a.jpg": jpeg(0), "x.json": coco_json({"a.jpg": boxes})}), "x")

    assert objects(root)["mask"] == [None] * 10
    assert "rectangle" in " ".join(summary.notes)


def test_corrected_outlines_replace_the_earlier_ones(root):
    add(write("in", coco([[8, 8, 32, 8, 32, 24]]) | {"a.jpg": jpeg(0)}), "x")
    add(write("in", coco([FLAT])), "x")

    assert objects(root)["mask"] == [RLE]


def test_labels_without_outlines_leave_the_masks_of_their_regions(root):
    add(write("in", coco([FLAT]) | {"a.jpg": jpeg(0)}), "x")
    add(write("in", coco(None, (8.1, 8, 24, 16))), "x")

    assert (objects(root)["bbox"][0][0], objects(root)["mask"]) == (8.1, [RLE])


def test_sa1b_is_model_labelled_and_keeps_its_terms(root):
    given = [{"id": 1, "bbox": BOX, "segmentation": RLE, "predicted_iou": 0.9}]
    labels = json.dumps({"image": {"width": 96, "height": 64, "file_name": "sa_1.jpg"}, "annotations": given})

    add(write("in", {"sa_1.jpg": jpeg(0), "sa_1.json": labels}), "x", license="CC0-1.0")

    (row,) = rows(root, "grounded")
    found = row["objects"]
    assert (found["mask"], found["origin"], found["mask_origin"]) == ([RLE], ["model"], ["model"])
    assert row["license"] == "LicenseRef-SA-1B-Research"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_cocos_own_masks_reach_the_export_as_pycocotools_draws_them(root, shared_data, tmp_path):
    given = json.loads((shared_data / "coco/instances.json").read_text())
    sizes = {image["id"]: (image["height"], image["width"]) for image in given["images"]}
    drawn = (
        coco_masks.frPyObjects(each["segmentation"], *sizes[each["image_id"]])
        for each in given["annotations"]
        if not each["iscrowd"]
    )
    expected = sorted(coco_masks.merge(parts)["counts"].decode() for parts in drawn)

    summary = add(shared_data / "coco", "coco")
    mircaps.export("coco", tmp_path / "out", keep_leaks=True)

    files = (json.loads(file.read_text()) for file in (tmp_path / "out").glob("annotations/instances_*.json"))
    assert sorted(each["segmentation"]["counts"] for file in files for each in file["annotations"]) == expected
    assert summary.captions == 600


def test_panoptic_segments_have_the_areas_that_coco_states(root, shared_data):
    given = json.loads((shared_data / "coco_panoptic/panoptic.json").read_text())["annotations"]

    add(shared_data / "coco_panoptic", "x")

    found = [masks.area(mask) for row in rows(root, "grounded") for mask in row["objects"]["mask"]]
    assert found == [segment["area"] for each in given for segment in each["segments_info"] if not segment["iscrowd"]]
