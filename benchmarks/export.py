"""A YOLO and a COCO export, against globox writing the same labels.

python -m benchmarks.export [--images 5000] [--work DIR]

With `link`, ours opens the folder, checks and links every image, and writes the labels. globox is timed twice: writing
labels that it holds in memory, and reading them from a COCO file first. Our default copies the images, and is timed
against supervision, which does too. Needs `pip install globox supervision`.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import globox
import numpy as np
import supervision
from PIL import Image

from benchmarks.generated_sources import real_photos
from benchmarks.timing import timed
from mircaps_card.exports import export
from mircaps_core.chosen import Filters
from mircaps_fetch import add

ROUNDS = 5


def make_folder(work, count):
    """Small images, with the real photos' boxes: ten each on average."""
    photos, chance = real_photos(), np.random.default_rng(0)
    (work / "in").mkdir(parents=True)
    classes, images, annotations = {}, [], []
    for number in range(count):
        photo, boxes, _ = photos[number % len(photos)]
        size = (photo.width // 4 + 1, photo.height // 4 + 1)
        Image.fromarray(chance.integers(0, 256, (8, 8, 3), np.uint8)).resize(size).save(work / f"in/{number}.jpg")
        images.append({"id": number, "file_name": f"{number}.jpg", "width": size[0], "height": size[1]})
        for name, bbox in boxes:
            category = classes.setdefault(name, len(classes))
            annotations.append({"image_id": number, "category_id": category, "bbox": [side / 4 for side in bbox]})
    categories = [{"id": number, "name": name} for name, number in classes.items()]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (work / "in/instances.json").write_text(json.dumps(content))
    add(work / "in", "generated", root=work / "mircaps")


def main(work, count):
    if not (work / "mircaps").exists():
        make_folder(work, count)
    filters, outputs = Filters(work / "mircaps"), Path(tempfile.mkdtemp(dir=work))
    files = list(export("coco", outputs / "same", filters).directory.glob("annotations/instances_*"))

    def read():
        sets = [globox.AnnotationSet.from_coco(file) for file in files]
        return globox.AnnotationSet(annotation for each in sets for annotation in each)

    def with_supervision(out):
        for file in files:
            images = file.parents[1] / "images" / file.stem.partition("_")[2]
            loaded, own = supervision.DetectionDataset.from_coco(str(images), str(file)), out / file.stem
            loaded.as_yolo(str(own / "images"), str(own / "labels"), str(own / "data.yaml"))

    flat = (globox.Annotation(each.image_id.replace("/", "_"), each.image_size, each.boxes) for each in read())
    held = globox.AnnotationSet(flat)
    numbers = {label: number for number, label in enumerate(sorted({box.label for box in held.all_boxes}))}
    print(f"{len(held):,} images, {held.nb_boxes():,} boxes; median of {ROUNDS}")
    contestants = {
        "read": lambda _: read(),
        "yolo": lambda out: export("yolo", out, filters, link=True),
        "globox yolo": lambda out: held.save_yolo_v5(out, label_to_id=numbers),
        "coco": lambda out: export("coco", out, filters, link=True),
        "copies": lambda out: export("yolo", out, filters),
        "supervision": with_supervision,
        "globox coco": lambda out: held.save_coco(out / "all.json", auto_ids=True),
    }
    times = {name: [] for name in contestants}
    for _ in range(ROUNDS):
        for name, run in contestants.items():
            times[name].append(timed(run, Path(tempfile.mkdtemp(dir=outputs)))[0])
    seconds = {name: np.median(own) for name, own in times.items()}
    for format in ("yolo", "coco"):
        ours, writing = seconds[format], seconds[f"globox {format}"]
        both = writing + seconds["read"]
        print(
            f"{format}: mircaps {ours:.3f} s; globox writing {writing:.3f} s ({writing / ours:.1f}x), "
            f"reading and writing {both:.3f} s ({both / ours:.1f}x)"
        )
    ours, theirs = seconds["copies"], seconds["supervision"]
    print(f"yolo with copies: mircaps {ours:.3f} s; supervision {theirs:.3f} s ({theirs / ours:.1f}x)")
    shutil.rmtree(outputs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--work", type=Path, help="keeps the generated folder for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.work or Path(scratch), arguments.images)
