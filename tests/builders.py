"""Small invented sources, and ways to look at what a user gets from them."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

RED = (255, 0, 0)


def make_image(seed, size=(96, 64), red=None):
    """An image that is no near-duplicate of another seed's, and has no red but the box `red` (x, y, width, height)."""
    cells = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    cells[..., 0] //= 3
    image = Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)
    if red:
        image.paste(RED, (red[0], red[1], red[0] + red[2], red[1] + red[3]))
    return image


def encoded(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **({"quality": 95} if format == "JPEG" else {}) | options)
    return buffer.getvalue()


def jpeg(seed, size=(96, 64), red=None):
    return encoded(make_image(seed, size, red))


def is_red(image):
    return np.abs(np.asarray(image.convert("RGB"), float).mean(axis=(0, 1)) - RED).max() < 40


def write(directory, files):
    """Write `{relative path: bytes or text}` and return the directory."""
    for name, content in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(directory)


def yolo_row(class_id, bbox, size=(96, 64)):
    x, y, width, height = bbox
    return f"{class_id} {(x + width / 2) / size[0]} {(y + height / 2) / size[1]} {width / size[0]} {height / size[1]}\n"


def voc_xml(boxes, size=(96, 64)):
    """`boxes` are (class name, bbox) pairs."""
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{x + width}</xmax><ymax>{y + height}</ymax></bndbox></object>"
        for name, (x, y, width, height) in boxes
    )
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{objects}</annotation>"


def coco_json(boxes_by_file, size=(96, 64)):
    """`boxes_by_file` gives each file name its (class name, bbox) pairs; a third item adds fields."""
    names = sorted({box[0] for boxes in boxes_by_file.values() for box in boxes})
    images, annotations = [], []
    for number, (name, boxes) in enumerate(boxes_by_file.items(), 1):
        images.append({"id": number, "file_name": name, "width": size[0], "height": size[1]})
        for class_name, bbox, *extra in boxes:
            fields = {"id": len(annotations), "image_id": number, "category_id": names.index(class_name), "bbox": bbox}
            annotations.append(fields | (extra[0] if extra else {}))
    categories = [{"id": number, "name": name} for number, name in enumerate(names)]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def street(directory, count=12, first_seed=0, prefix="p"):
    """A YOLO folder of images with a red car and a person each, and `captions.csv` and `regions.csv` in it."""
    files = {"classes.txt": "car\nperson\n"}
    captions, regions = ["file_name,caption"], ["file_name,box_index,caption"]
    for number in range(count):
        name = f"{prefix}{number}"
        files[f"images/{name}.jpg"] = jpeg(first_seed + number, red=(8, 8, 24, 16))
        files[f"labels/{name}.txt"] = yolo_row(0, (8, 8, 24, 16)) + yolo_row(1, (60, 20, 16, 40))
        captions.append(f"{name}.jpg,A street called {name}.")
        regions += [f"{name}.jpg,0,The red car of {name}.", f"{name}.jpg,1,The person of {name}."]
    return write(directory, files | {"captions.csv": "\n".join(captions), "regions.csv": "\n".join(regions)})


def add_street(directory, name="street", root=None, count=12, first_seed=0, prefix="p", **options):
    from mircaps_fetch import add

    path = street(directory, count, first_seed, prefix)
    return add(path, name, captions=path / "captions.csv", region_captions=path / "regions.csv", root=root, **options)


def rows(root, config):
    """Every row that stock `load_dataset` gives, with its `split`, sorted by id."""
    import datasets

    loaded = datasets.load_dataset(str(root), config)
    found = [row | {"split": split} for split, dataset in loaded.items() for row in dataset]
    return sorted(found, key=lambda row: (row["image_id"], row.get("bbox")))


def mircaps(*arguments, **options):
    """Run the command, as a user would."""
    command = [sys.executable, "-m", "mircaps_cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)
