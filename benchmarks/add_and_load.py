"""`add` and loading against their alternatives, side by side. Needs `pip install globox`.

python -m benchmarks.add_and_load WORK_DIR [--images 5000] [--jobs labels,add,region,open,rows]

`add`, `region` and `open` time whole processes, Python's start included. `labels` and `rows` time steps in this one.
"""

import argparse
import io
import os
import random
import shutil
import statistics
import zipfile
from pathlib import Path

from benchmarks.timing import cost_of, timed
from mircaps_core.schemas import TABLES

os.environ |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}

import datasets
import numpy as np
from PIL import Image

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

ADD = ("-m", "mircaps_cli", "add")
LOAD_REGIONS = "import datasets; assert len(datasets.load_dataset('mircaps', 'region', split='all')) == {count}"
# What one would write without mircaps, from the same zip and CSV.
FROM_GENERATOR = """
import collections, csv, io, json, sys, zipfile, datasets
from PIL import Image

def crops(path, captions_path):
    archive, boxes, captions = zipfile.ZipFile(path), collections.defaultdict(list), collections.defaultdict(list)
    labels = json.loads(archive.read("instances.json"))
    for each in labels["annotations"]:
        boxes[each["image_id"]].append(each["bbox"])
    for row in csv.DictReader(open(captions_path)):
        captions[row["file_name"], int(row["box_index"])].append(row["caption"])
    for each in labels["images"]:
        image = Image.open(io.BytesIO(archive.read("images/" + each["file_name"]))).convert("RGB")
        for index, (x, y, w, h) in enumerate(boxes[each["id"]]):
            crop = image.crop((round(x), round(y), max(round(x + w), round(x) + 1), max(round(y + h), round(y) + 1)))
            yield {"image": crop, "bbox": [x, y, w, h], "captions": captions[each["file_name"], index]}

regions = datasets.Dataset.from_generator(crops, gen_kwargs={"path": sys.argv[1], "captions_path": sys.argv[2]})
assert len(regions) == int(sys.argv[3])
"""
OPEN = {
    "imagefolder": "import datasets; datasets.load_dataset('imagefolder', data_dir='mircaps/datasets/14_x/images')",
    "datasets.load_dataset": "import datasets; datasets.load_dataset('mircaps', 'image')",
    "mircaps.load_dataset": "import mircaps; mircaps.load_dataset('image')",
}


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
        cost_of([*ADD, bench.work / "coco.zip", "--name", "x", *files], directory)

    show("the whole of `mircaps add`", bench.seconds(command), bench.seconds(decode_all, 1), "one Pillow decode")


def crop_of(image, bbox):
    x, y, width, height = bbox
    return image.crop((round(x), round(y), max(round(x + width), round(x) + 1), max(round(y + height), round(y) + 1)))


def region(bench):
    """From the zip and the CSV to a loaded dataset of every crop. Ours also builds the other two configs."""
    archive, captions = bench.work / "coco.zip", bench.work / "regions.csv"
    count = len(captions.read_text().splitlines()) - 1

    def add_then_load(directory):
        cost_of([*ADD, archive, "--name", "x", "--region-captions", captions], directory)
        cost_of(["-c", LOAD_REGIONS.format(count=count)], directory)

    theirs = bench.seconds(lambda directory: cost_of(["-c", FROM_GENERATOR, archive, captions, count], directory), 1)
    show(f"building `region`, {count:,} crops", bench.seconds(add_then_load), theirs, "from_generator")


def open_again(bench):
    def seconds(program):
        cost_of(["-c", program], bench.work)
        return statistics.median(cost_of(["-c", program], bench.work).seconds for _ in range(bench.repeats))

    bench.built()
    theirs = seconds(OPEN["imagefolder"])
    for name in ("datasets.load_dataset", "mircaps.load_dataset"):
        show(f"opening again, {name}", seconds(OPEN[name]), theirs, "imagefolder")
    print(f"of each, `import datasets` takes {seconds('import datasets'):.3f} s")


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
