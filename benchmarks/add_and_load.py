"""`add` and loading against their alternatives, side by side. Needs `pip install globox`.

python -m benchmarks.add_and_load WORK_DIR [--images 5000] [--jobs labels,add,region,open,rows]
"""

import argparse
import io
import os
import random
import shutil
import statistics
import subprocess
import sys
import zipfile
from pathlib import Path

from benchmarks.timing import timed
from mircaps_core.schemas import TABLES

os.environ |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}

import datasets
import numpy as np
from PIL import Image

import mircaps
from benchmarks.generated_sources import write_sources
from mircaps_core.folder.chunks import Chunk
from mircaps_core.folder.commit import writing
from mircaps_core.folder.files import write_small
from mircaps_core.folder.layout import label_files
from mircaps_core.report import Report
from mircaps_fetch import add
from mircaps_fetch.ingest import SourceSpec
from mircaps_fetch.ingest.boxes import boxes_table
from mircaps_fetch.ingest.images import read_incoming
from mircaps_fetch.ingest.staging import Staging
from mircaps_fetch.labels.formats import read_labels
from mircaps_fetch.tree import open_tree


class Bench:
    def __init__(self, work, repeats):
        self.work, self.repeats, self._used = work, repeats, 0
        self.scratch = work / "scratch"
        self.root = work / "mircaps"

    def fresh(self):
        """A new directory each time: ext4 is slow to reuse the inodes of files that were just deleted."""
        self._used += 1
        path = self.scratch / str(self._used)
        path.mkdir(parents=True)
        return path

    def seconds(self, job, repeats=None):
        """The median; `job` gets an empty directory."""
        times = []
        for _ in range(repeats or self.repeats):
            directory = self.fresh()
            os.sync()
            times.append(timed(job, directory)[0])
        return statistics.median(times)

    def built(self):
        add(
            self.work / "coco.zip",
            "x",
            captions=self.work / "captions.csv",
            region_captions=self.work / "regions.csv",
            root=self.root,
        )
        return self.root


def show(job, ours, theirs, alternative, unit="s"):
    print(
        f"{job:<38} mircaps {ours:7.3f} {unit}   {alternative} {theirs:7.3f} {unit}   {theirs / ours:5.1f}x", flush=True
    )


def labels(bench):
    """Both sides end with the images unpacked and one YOLO file each. Ours also hashes and filters."""
    import globox

    def with_globox(archive, format, directory):
        zipfile.ZipFile(archive).extractall(directory)
        if format == "coco":
            found = globox.AnnotationSet.from_coco(directory / "instances.json")
        elif format == "voc":
            found = globox.AnnotationSet.from_pascal_voc(directory / "labels")
        else:
            found = globox.AnnotationSet.from_yolo_v5(directory / "labels", image_folder=directory / "images")
        found.save_yolo_v5(
            directory / "unified", label_to_id={name: n for n, name in enumerate(sorted(found._labels()))}
        )

    def with_mircaps(archive, directory):
        report, spec = Report(), SourceSpec("x", "input")
        with writing(directory, create=True) as folder, open_tree([("", archive)], directory, report) as members:
            folder.manifest.folders["x"] = "14_x"
            incoming = read_incoming(folder, spec, read_labels(members, report), Staging(folder, spec), report)
            rows = incoming.targets.rows
            boxes = boxes_table(rows, np.flatnonzero(rows.kept), incoming.image_ids, "source")
            content = Chunk(incoming.images, boxes, TABLES["captions"].empty_table())
            for name, text in label_files(content, sorted(set(boxes["category"].to_pylist()))):
                write_small(f"{directory}/unified/{name}", text)

    for format in ("coco", "voc", "yolo"):
        archive = bench.work / f"{format}.zip"
        ours = bench.seconds(lambda directory: with_mircaps(archive, directory))  # noqa: B023
        theirs = bench.seconds(lambda directory: with_globox(archive, format, directory))  # noqa: B023
        show(f"zip to unified labels, {format}", ours, theirs, "globox")


def whole_add(bench):
    with zipfile.ZipFile(bench.work / "coco.zip") as archive:
        images = [archive.read(name) for name in archive.namelist() if name.endswith(".jpg")]

    def decode_all(_):
        for data in images:
            Image.open(io.BytesIO(data)).load()

    def command(directory):
        files = ["--captions", bench.work / "captions.csv", "--region-captions", bench.work / "regions.csv"]
        arguments = ["add", bench.work / "coco.zip", "--name", "x", *files, "--root", directory]
        subprocess.run([sys.executable, "-m", "mircaps_cli", *arguments], check=True, stdout=subprocess.DEVNULL)

    show("the whole of `mircaps add`", bench.seconds(command), bench.seconds(decode_all, 1), "one Pillow decode")


def boxes_by_image(root):
    images = datasets.load_dataset(str(root), "image", split="all").cast_column("image", datasets.Image(decode=False))
    return [(row["image"]["path"], row["objects"]["bbox"]) for row in images]


def crop_of(image, bbox):
    x, y, width, height = bbox
    return image.crop((round(x), round(y), max(round(x + width), round(x) + 1), max(round(y + height), round(y) + 1)))


def region(bench):
    """Ours: from a source without region captions to a loaded config, reading the CSV and cutting every crop."""
    images = boxes_by_image(bench.built())
    count, some = sum(len(boxes) for _, boxes in images), images[:480]

    def crops():
        for path, boxes in some:
            image = Image.open(path).convert("RGB")
            for bbox in boxes:
                yield {"image": crop_of(image, bbox), "bbox": bbox, "captions": ["The object is in the scene."]}

    theirs = bench.seconds(lambda directory: datasets.Dataset.from_generator(crops, cache_dir=str(directory)), 1)
    root = bench.fresh()
    add(bench.work / "coco.zip", "x", root=root)

    def build(cache):
        add(bench.work / "coco.zip", "x", region_captions=bench.work / "regions.csv", root=root)
        assert len(datasets.load_dataset(str(root), "region", split="all", cache_dir=str(cache))) == count

    per_crop = theirs / sum(len(boxes) for _, boxes in some)
    show("building `region`, per crop", bench.seconds(build, 1) / count * 1e3, per_crop * 1e3, "from_generator", "ms")


def open_again(bench):
    root = bench.built()
    loads = {
        "imagefolder": lambda _: datasets.load_dataset("imagefolder", data_dir=str(root / "datasets/14_x/images")),
        "datasets.load_dataset": lambda _: datasets.load_dataset(str(root), "image"),
        "mircaps.load_dataset": lambda _: mircaps.load_dataset("image", root=root),
    }
    for load in loads.values():
        load(None)
    theirs = bench.seconds(loads.pop("imagefolder"))
    for name, load in loads.items():
        show(f"opening again, {name}", bench.seconds(load), theirs, "imagefolder")


def random_rows(bench):
    regions = datasets.load_dataset(str(bench.built()), "region", split="train")
    chosen = random.Random(0).sample(range(len(regions)), min(2000, len(regions)))
    boxes = [(row["context"]["path"], row["bbox"]) for row in regions.select(chosen).remove_columns("image")]

    def read_rows(_):
        for at in chosen:
            regions[at]["image"].load()

    def decode_and_crop(_):
        for path, bbox in boxes:
            crop_of(Image.open(path), bbox).load()

    ours, theirs = (bench.seconds(job) / len(chosen) * 1e3 for job in (read_rows, decode_and_crop))
    show("a random `region` row", ours, theirs, "decode and crop", "ms")
    errors = [
        np.mean(
            (np.asarray(regions[at]["image"], float) - np.asarray(crop_of(Image.open(path).convert("RGB"), bbox))) ** 2
        )
        for at, (path, bbox) in zip(chosen[:500], boxes, strict=False)
    ]
    psnr = 10 * np.log10(255**2 / np.maximum(errors, 1e-3))
    print(f"crop PSNR against the image's own pixels: median {np.median(psnr):.1f} dB, lowest {psnr.min():.1f} dB")


JOBS = {"labels": labels, "add": whole_add, "region": region, "open": open_again, "rows": random_rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--jobs", default=",".join(JOBS))
    options = parser.parse_args()
    bench = Bench(options.work.resolve() / f"{options.images}-{options.seed}", options.repeats)
    datasets.config.HF_DATASETS_CACHE = bench.work / "cache"
    if not (bench.work / "regions.csv").exists():
        write_sources(bench.work, options.images, options.seed)
    try:
        for name in options.jobs.split(","):
            JOBS[name](bench)
    finally:
        shutil.rmtree(bench.scratch, ignore_errors=True)


if __name__ == "__main__":
    main()
