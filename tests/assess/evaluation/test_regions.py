"""Miniatures of RefCOCOg, laid out as Osprey's and GLaMM's evaluation code reads it."""

import json

import pytest
from PIL import Image

import mircaps
from tests.builders import encoded, is_red, write
from tests.standins.chat_server import ChatServer

PHOTO = {"file_name": "COCO_train2014_000000000007.jpg", "width": 96, "height": 64}
REGIONS = [("the red half on the left", [0, 0, 48, 64]), ("the blue half on the right", [48, 0, 48, 64])]


def refcocog(layout):
    images, annotations = [], []
    for number, (caption, (x, y, width, height)) in enumerate(REGIONS):
        region = {"image_id": number, "bbox": [x, y, width, height]}
        if layout == "osprey":
            outline = [x, y, x + width, y, x + width, y + height, x, y + height]
            images.append(PHOTO | {"id": number, "caption": caption})
            annotations.append(region | {"id": 500 + number, "segmentation": [outline]})
        else:
            images.append(PHOTO | {"id": number})
            annotations.append(region | {"id": number, "caption": caption})
    return json.dumps({"images": images, "annotations": annotations})


@pytest.fixture
def files(root):
    photo = Image.new("RGB", (96, 64), "blue")
    photo.paste("red", (0, 0, 48, 64))
    return write(root.parent, {"photos/000000000007.jpg": encoded(photo)})


@pytest.mark.parametrize(("layout", "ids"), [("osprey", ["500", "501"]), ("glamm", [0, 1])])
def test_a_model_sees_each_region_and_the_tools_own_predictions_score_alike(files, layout, ids):
    theirs = [{"image_id": name, "caption": caption} for name, (caption, _) in zip(ids, REGIONS, strict=True)]
    write(files, {"refcocog.json": refcocog(layout), "theirs.json": json.dumps(theirs)})
    options = {"level": "region", "references": "refcocog.json", "metrics": ["bleu", "cider"]}

    with ChatServer(lambda call: REGIONS[not is_red(call.image)][0]) as server:
        result = mircaps.evaluate("captions", endpoint=server.url, images="photos", **options)

    assert result.overall.scores["BLEU-4"] == pytest.approx(1)
    assert result.overall.pictures == 1
    assert "Table 6" in result.notes[-1]
    assert mircaps.evaluate("captions", "theirs.json", **options).overall == result.overall


def test_the_images_must_be_there_and_go_to_no_other_machine_unasked(files, monkeypatch):
    write(files, {"refcocog.json": refcocog("glamm"), "empty/note.txt": ""})
    monkeypatch.setattr("mircaps_build.engines.is_this_machine", lambda endpoint: False)
    with ChatServer(lambda call: "A half.") as server:
        for images, message in ((None, "give --images"), ("empty", "cannot be read"), ("photos", "--send-restricted")):
            with pytest.raises(mircaps.MircapsError, match=message):
                mircaps.evaluate(
                    "captions", level="region", references="refcocog.json", endpoint=server.url, images=images
                )
        assert server.paths == []
