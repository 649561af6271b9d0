"""Labelled sources of any size, generated from the real COCO photos in ../shared/data."""

import csv
import io
import json
import random
import sys
import zipfile
from collections import defaultdict
from pathlib import Path

from PIL import Image, ImageOps

COCO = Path(__file__).parents[2] / "shared" / "data" / "coco"


def real_photos():
    """(image, [(class name, bbox)], captions) for each photo."""
    if not COCO.is_dir():
        sys.exit(f"This benchmark needs the COCO sample in {COCO}.")
    instances = json.loads((COCO / "instances.json").read_text())
    names = {category["id"]: category["name"] for category in instances["categories"]}
    boxes, captions = defaultdict(list), defaultdict(list)
    for annotation in instances["annotations"]:
        if not annotation["iscrowd"]:
            boxes[annotation["image_id"]].append((names[annotation["category_id"]], annotation["bbox"]))
    for annotation in json.loads((COCO / "captions.json").read_text())["annotations"]:
        captions[annotation["image_id"]].append(annotation["caption"].strip())
    return [
        (Image.open(COCO / "images" / image["file_name"]).convert("RGB"), boxes[image["id"]], captions[image["id"]])
        for image in instances["images"]
    ]


def variants(count, seed=0):
    """(JPEG bytes, size, boxes, captions): the photos with random borders, half of them mirrored."""
    photos, chance = real_photos(), random.Random(seed)
    for number in range(count):
        photo, boxes, captions = photos[number % len(photos)]
        left, top = chance.randrange(40), chance.randrange(40)
        image = ImageOps.expand(photo, (left, top, 0, 0), tuple(chance.randrange(256) for _ in range(3)))
        boxes = [(name, [x + left, y + top, width, height]) for name, (x, y, width, height) in boxes]
        if chance.random() < 0.5:
            image = ImageOps.mirror(image)
            boxes = [(name, [image.width - x - width, y, width, height]) for name, (x, y, width, height) in boxes]
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=93, subsampling=0)
        yield buffer.getvalue(), image.size, boxes, captions


def write_sources(directory, count, seed=0):
    """`coco.zip`, `voc.zip` and `yolo.zip` of the same images, with `captions.csv` and a caption for every box."""
    directory.mkdir(parents=True, exist_ok=True)
    classes, images, annotations = {}, [], []
    pictures, regions = [("file_name", "caption")], [("file_name", "box_index", "caption")]
    archives = {
        name: zipfile.ZipFile(directory / f"{name}.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1)
        for name in ("coco", "voc", "yolo")
    }
    for number, (data, (width, height), boxes, captions) in enumerate(variants(count, seed)):
        stem = f"{number:07}"
        for archive in archives.values():
            archive.writestr(f"images/{stem}.jpg", data)
        images.append({"id": number, "file_name": f"{stem}.jpg", "width": width, "height": height})
        pictures += [(f"{stem}.jpg", caption) for caption in captions]
        rows, objects = [], []
        for index, (name, (x, y, w, h)) in enumerate(boxes):
            class_id = classes.setdefault(name, len(classes))
            annotations.append(
                {"id": len(annotations), "image_id": number, "category_id": class_id, "bbox": [x, y, w, h]}
            )
            rows.append(
                f"{class_id} {(x + w / 2) / width:.6f} {(y + h / 2) / height:.6f} {w / width:.6f} {h / height:.6f}\n"
            )
            corners = f"<xmin>{x:.0f}</xmin><ymin>{y:.0f}</ymin><xmax>{x + w:.0f}</xmax><ymax>{y + h:.0f}</ymax>"
            objects.append(f"<object><name>{name}</name><difficult>0</difficult><bndbox>{corners}</bndbox></object>")
            regions.append((f"{stem}.jpg", index, f"The {name} is number {index} in the scene."))
        size = f"<size><width>{width}</width><height>{height}</height><depth>3</depth></size>"
        archives["yolo"].writestr(f"labels/{stem}.txt", "".join(rows))
        archives["voc"].writestr(
            f"labels/{stem}.xml", f"<annotation><filename>{stem}.jpg</filename>{size}{''.join(objects)}</annotation>"
        )
    categories = [{"id": class_id, "name": name} for name, class_id in classes.items()]
    archives["coco"].writestr(
        "instances.json", json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    archives["yolo"].writestr("classes.txt", "\n".join(classes))
    for archive in archives.values():
        archive.close()
    for name, table in (("captions.csv", pictures), ("regions.csv", regions)):
        with (directory / name).open("w", newline="") as file:
            csv.writer(file).writerows(table)
