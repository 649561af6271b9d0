"""Damaged videos, tracks and datasets are refused in words, or give only sound boxes."""

import json

import pytest

from mircaps_fetch import add
from mircaps_fetch.labels.dataset_card import class_labels, read_card
from mircaps_fetch.labels.formats import read_labels
from mircaps_fetch.tree import file_member
from tests.builders import jpeg, make_image, write
from tests.fetch.inputs.test_datasets import CARD, cars, parquet, tar
from tests.fetch.inputs.test_video import cvat, film, gt_rows
from tests.fuzz.mutations import survivors
from tests.fuzz.test_added_files import fresh, read_tree, stored

CAR = {
    "bbox": [28, 8, 24, 16],
    "area": 9,
    "id": 1,
    "label": "car",
    "caption": "A car.",
    "segmentation": [[28, 8, 52, 8, 29, 24]],
}
ROW = {"file_name": "6.jpg", "captions": ["A street."], "split": "test", "license": "MIT", "hour": 1.5}
SAMPLES = {
    "gt/gt.txt": gt_rows([5, 6]),
    "tracks.xml": cvat("a.mp4", [(4, 0), (8, 0), (10, 1)]),
    "metadata.jsonl": json.dumps(ROW | {"objects": [CAR, CAR | {"bbox": {"x": 1, "y": 2, "w": 30, "h": 40}}]}),
    "lists/metadata.jsonl": json.dumps(ROW | {"objects": {name: [value] for name, value in CAR.items()}}),
    "columns/metadata.jsonl": json.dumps(ROW | {"bboxes": [CAR["bbox"]], "labels": ["car"]}),
    "a.parquet": parquet(cars(1)),
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.slow
def test_damaged_tracks_and_rows(root, name):
    sample = SAMPLES[name] if name == "a.parquet" else SAMPLES[name].encode()

    def around(data):
        return fresh({"6.jpg": jpeg(0), name: data})

    survivors(sample, 150, lambda data: read_tree(around(data), read_labels))
    survivors(sample, 12, lambda data: stored(around(data)))


def test_damaged_samples_and_videos(root):
    def shard(data):
        return fresh({"a.tar": tar({"0.jpg": jpeg(0), "0.json": data})})

    survivors(json.dumps(ROW | {"objects": [CAR]}).encode(), 12, lambda data: stored(shard(data)))
    video = film("a.mp4", map(make_image, range(4))).read_bytes()
    survivors(video, 100, lambda data: read_tree(fresh({"a.mp4": data}), read_labels))


def test_damaged_cards(root):
    def read(data):
        card = read_card([file_member(write(".", {"README.md": data}) / "README.md")], "night")
        return card.covers("night/a.jpg"), class_labels(card.features)

    assert survivors(CARD.encode(), 200, read)[0] == (True, {("objects", "category"): ["dog", "car"]})


def test_a_card_whose_aliases_multiply_is_read_at_once(root):
    levels = "".join(f"x{n}: &x{n} [{', '.join([f'*x{n - 1}'] * 9)}]\n" for n in range(1, 30))
    card = f"---\nx0: &x0 a\n{levels}dataset_info: {{features: *x29}}\n---\n"

    assert add(write("in", {"README.md": card, "a.parquet": parquet(cars(1))}), "x").boxes == 1
