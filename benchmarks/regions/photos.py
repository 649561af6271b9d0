"""COCO photos for the region benchmark, as they are and with planted colours."""

import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image

from mircaps_build.runs.views import context_window
from mircaps_core import masks

COLOURS = {
    "red": (225, 25, 25),
    "green": (20, 170, 40),
    "blue": (25, 70, 235),
    "yellow": (250, 225, 20),
    "purple": (145, 40, 200),
}
BOXES_A_PHOTO = range(4, 13)
# A box is crowded if others of its class show this much, for each pixel of its own object, in its usual crop.
CROWDED = 0.25


@dataclass(eq=False)
class Box:
    name: str
    bbox: list[float]
    mask: masks.Rle
    colour: str = ""
    neighbours: list["Box"] = field(default_factory=list)
    crowded: bool = False

    @property
    def large_enough(self) -> bool:
        """By the size limits of every release."""
        return min(self.bbox[2:]) >= 10 and self.bbox[2] * self.bbox[3] >= 400


@dataclass
class Photo:
    file: Path
    boxes: list[Box]

    def image(self) -> Image.Image:
        """With each coloured box's object tinted. Its shading stays."""
        pixels = np.array(Image.open(self.file).convert("RGB"))
        shade = 0.45 + 0.75 * pixels.mean(axis=2, keepdims=True) / 255
        for box in self.boxes:
            if box.colour:
                inside = masks.decode(box.mask)
                pixels[inside] = (shade[inside] * COLOURS[box.colour]).clip(0, 255)
        return Image.fromarray(pixels)


def half_of(coco: Path, *, tuning: bool) -> list[Photo]:
    """Photos fall into the two halves in turn, by name."""
    instances = json.loads((coco / "instances.json").read_bytes())
    names = {category["id"]: category["name"] for category in instances["categories"]}
    images = {image["id"]: image for image in instances["images"]}
    boxes = defaultdict(list)
    for each in instances["annotations"]:
        if not each["iscrowd"]:
            image = images[each["image_id"]]
            mask = masks.rle_of(each["segmentation"], (image["height"], image["width"]))
            boxes[image["file_name"]].append(Box(names[each["category_id"]], each["bbox"], mask))
    return [Photo(file, boxes[file.name]) for file in sorted((coco / "images").iterdir())[0 if tuning else 1 :: 2]]


def natural(photos: list[Photo], boxes: int) -> list[Photo]:
    """The first photos that have this many boxes among them, with all their labels."""
    chosen: list[Photo] = []
    for photo in photos:
        if boxes > 0 and (own := sum(box.large_enough for box in photo.boxes)) in BOXES_A_PHOTO:
            chosen.append(photo)
            boxes -= own
    return chosen


def planted(photos: list[Photo], boxes: int) -> list[Photo]:
    """Photos with this many crowded boxes, each with the labels of one class, whose neighbours differ in colour."""
    chosen: list[Photo] = []
    turn = count()
    for photo in photos:
        classes = defaultdict(list)
        for box in photo.boxes:
            classes[box.name].append(Box(box.name, box.bbox, box.mask))
        own = max(map(_with_neighbours, classes.values()), key=_crowded_count, default=[])
        crowded = _crowded_count(own)
        if boxes > 0 and crowded >= 2 and len(own) <= BOXES_A_PHOTO[-1] and _paint(own, next(turn)):
            chosen.append(Photo(photo.file, own))
            boxes -= crowded
    return chosen


def untinted(photos: list[Photo]) -> list[Photo]:
    return [Photo(photo.file, [replace(box, colour="") for box in photo.boxes]) for photo in photos]


def write_source(photos: list[Photo], folder: Path) -> Path:
    """As a COCO export with boxes alone."""
    folder.mkdir(parents=True)
    names = sorted({box.name for photo in photos for box in photo.boxes})
    images, labels = [], []
    for number, photo in enumerate(photos):
        image = photo.image()
        image.save(folder / f"{photo.file.stem}.png", compress_level=1)
        images.append(
            {"id": number, "file_name": f"{photo.file.stem}.png", "width": image.width, "height": image.height}
        )
        labels += [{"image_id": number, "category_id": names.index(box.name), "bbox": box.bbox} for box in photo.boxes]
    content = {
        "images": images,
        "annotations": [label | {"id": number} for number, label in enumerate(labels)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(names)],
    }
    (folder / "instances.json").write_text(json.dumps(content))
    return folder


def _with_neighbours(boxes: list[Box]) -> list[Box]:
    for box in boxes:
        window = context_window(box.bbox, box.mask["size"][::-1], 0.25)
        shown = {other: masks.decode_window(other.mask, window).sum() for other in boxes if other is not box}
        box.neighbours = [other for other, pixels in shown.items() if pixels]
        box.crowded = box.large_enough and sum(shown.values()) >= CROWDED * masks.area(box.mask)
    return boxes


def _crowded_count(boxes: list[Box]) -> int:
    return sum(box.crowded for box in boxes)


def _paint(boxes: list[Box], turn: int) -> bool:
    """False if the colours do not suffice."""
    for place, box in enumerate(boxes):
        taken = {other.colour for other in boxes if other in box.neighbours or box in other.neighbours}
        if not (free := [colour for colour in COLOURS if colour not in taken]):
            return False
        box.colour = free[(turn + place) % len(free)]
    return True
