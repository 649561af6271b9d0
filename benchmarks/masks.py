"""What keeping masks costs `add`: the same COCO input with and without its outlines.

python -m benchmarks.masks [--images 2000]

The images are 640 by 480 and have seven outlines of 30 corners each, about as COCO's do.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.timing import cost_of

SIZE = (640, 480)


def write_input(directory, count):
    chance, images, annotations = np.random.default_rng(0), [], []
    grain, angles = chance.normal(0, 12, (*SIZE[::-1], 1)), np.linspace(0, 2 * np.pi, 30, endpoint=False)
    (directory / "images").mkdir()
    for number in range(count):
        cells = Image.fromarray(chance.integers(0, 256, (6, 8, 3), np.uint8)).resize(SIZE, Image.Resampling.BICUBIC)
        pixels = (np.asarray(cells) + grain).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"images/{number}.jpg", quality=90)
        images.append({"id": number, "file_name": f"{number}.jpg", "width": SIZE[0], "height": SIZE[1]})
        for _ in range(7):
            radii = chance.uniform(8, 100) * chance.uniform(0.8, 1, (30, 1))
            points = (chance.uniform(100, 380, 2) + radii * np.column_stack([np.cos(angles), np.sin(angles)])).round(2)
            bbox = [*points.min(axis=0), *np.ptp(points, axis=0).round(2)]
            fields = {"id": len(annotations), "image_id": number, "category_id": 1, "bbox": bbox}
            annotations.append(fields | {"segmentation": [points.ravel().tolist()]})
    for name, own in {"masks": annotations, "boxes": [each | {"segmentation": []} for each in annotations]}.items():
        labels = {"images": images, "annotations": own, "categories": [{"id": 1, "name": "car"}]}
        (directory / f"{name}.json").write_text(json.dumps(labels))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000)
    with tempfile.TemporaryDirectory() as scratch:
        write_input(work := Path(scratch), parser.parse_args().images)
        for name in ("boxes", "masks"):
            options = ["--name", "x", "--labels", work / f"{name}.json", "--root", work / name]
            seconds, cpu, peak = cost_of(["-m", "mircaps_cli", "add", "images", *options], work)
            size = sum(file.lstat().st_size for file in (work / name).rglob("*") if file.is_file())
            print(f"{name}: {seconds:.1f} s, {cpu:.1f} CPU s, peak {peak / 1e6:.0f} MB, {size / 1e6:.1f} MB on disk")


if __name__ == "__main__":
    main()
