"""`add` of a video against decoding it, and of a Parquet dataset against saving its rows to files first.

python -m benchmarks.inputs WORK_DIR PHOTOS [--jobs video,parquet] [--seconds 240] [--rows 2000] [--clip FILE]

The video is made of a photograph: a fixed camera at 1280x720 and 25 frames a second, with sensor noise, and someone
who crosses it for a fifth of the time. It repeats after 20 seconds, so most kept frames are then dropped as copies.
Inputs are kept in WORK_DIR for the next run.
"""

import argparse
import io
import multiprocessing
import shutil
from pathlib import Path

from benchmarks.timing import cost_of

DECODE = """
import sys, av
with av.open(sys.argv[1]) as container:
    container.streams.video[0].cctx.thread_type = "AUTO"
    for frame in container.decode(video=0):
        pass
"""
# `save` is what the documentation of `datasets` leads to. `bytes` is the quickest that a loop can be.
LOOP = """
import json, os, sys, datasets
dataset = datasets.load_dataset("parquet", data_files=sys.argv[1], split="train")
if sys.argv[2] == "bytes":
    dataset = dataset.cast_column("image", datasets.Image(decode=False))
os.makedirs("files")
images, boxes, captions = [], [], []
for number, row in enumerate(dataset):
    name = f"{number}.jpg"
    if sys.argv[2] == "bytes":
        open(f"files/{name}", "wb").write(row["image"]["bytes"])
    else:
        row["image"].save(f"files/{name}", quality=95)
    images.append({"id": number, "file_name": name})
    captions.append(json.dumps({"file_name": name, "caption": row["caption"]}))
    for bbox, category in zip(row["objects"]["bbox"], row["objects"]["category"]):
        boxes.append({"id": len(boxes), "image_id": number, "category_id": category, "bbox": bbox})
categories = [{"id": 0, "name": "person"}, {"id": 1, "name": "car"}]
json.dump({"images": images, "annotations": boxes, "categories": categories}, open("files/labels.json", "w"))
open("captions.jsonl", "w").write("\\n".join(captions))
"""
ADD = ("-m", "mircaps_cli", "add")


def write_video(path, photos, seconds):
    """Twenty seconds are encoded, and then repeated."""
    import av
    import numpy as np
    from PIL import Image

    yard = np.asarray(Image.open(photos[0]).convert("RGB").resize((1280, 720)), np.int16)
    person = np.asarray(Image.open(photos[1]).convert("RGB").resize((48, 128)))
    noise = np.random.default_rng(0).normal(0, 4, (13, 720, 1280, 1))
    backgrounds = [(yard + each).clip(0, 255).astype(np.uint8) for each in noise]
    with av.open(once := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 25, {"preset": "veryfast", "g": "50"})
        stream.cctx.width, stream.cctx.height, stream.cctx.bit_rate = 1280, 720, 3_000_000
        for number in range(500):
            pixels = backgrounds[number % 13].copy()
            if 0 <= (left := (number - 200) * 12) < 1200:
                pixels[400:528, left : left + 48] = person
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    with av.open(str(path), "w") as container:
        for turn in range(seconds // 20):
            with av.open(io.BytesIO(once.getvalue())) as source:
                stream = stream if turn else container.add_stream_from_template(source.streams.video[0])
                for packet in (packet for packet in source.demux(video=0) if packet.size):
                    later = round(turn * 20 / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + later, packet.dts + later, stream
                    container.mux(packet)


def write_parquet(path, photos, count):
    """Each image is a collage of four photographs, so that few are near-duplicates."""
    import random

    import datasets
    from PIL import Image

    rng, tiles = random.Random(0), [Image.open(photo).convert("RGB").resize((320, 240)) for photo in photos]

    def collage():
        image, file = Image.new("RGB", (640, 480)), io.BytesIO()
        for corner in ((0, 0), (320, 0), (0, 240), (320, 240)):
            image.paste(rng.choice(tiles), corner)
        image.save(file, "JPEG", quality=90)
        return {"bytes": file.getvalue(), "path": None}

    def objects():
        boxes = [[rng.randrange(500), rng.randrange(380), 100, 80] for _ in range(7)]
        return {"bbox": boxes, "category": [rng.randrange(2) for _ in boxes]}

    category = datasets.Sequence(datasets.ClassLabel(names=["person", "car"]))
    kinds = {"bbox": datasets.Sequence(datasets.Sequence(datasets.Value("float32"))), "category": category}
    features = datasets.Features({"image": datasets.Image(), "objects": kinds, "caption": datasets.Value("string")})
    rows = [{"image": collage(), "objects": objects(), "caption": f"Four views, number {n}."} for n in range(count)]
    datasets.Dataset.from_list(rows, features).to_parquet(path, batch_size=100)


def made(path, write, *arguments):
    """In another process, as the memory of this one would count towards each command's."""
    if not path.exists():
        process = multiprocessing.Process(target=write, args=(path, *arguments))
        process.start()
        process.join()
    return path


def run(work, name, *commands):
    shutil.rmtree(directory := work / "run", ignore_errors=True)
    directory.mkdir()
    costs = [cost_of(command, directory) for command in commands]
    seconds, cpu = sum(cost.seconds for cost in costs), sum(cost.cpu_seconds for cost in costs)
    images, peak = len(list(directory.glob("mircaps/datasets/*/images/*"))), max(cost.peak_bytes for cost in costs)
    print(f"{name:36} {seconds:6.1f} s {cpu:6.1f} s of CPU {peak / 1e6:6.0f} MB {images:6} images")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--jobs", default="video,parquet")
    parser.add_argument("--seconds", type=int, default=240)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--clip", type=Path, help="a video of your own, in place of the one that is made")
    options = parser.parse_args()
    work, photos = options.work.resolve(), sorted(options.photos.rglob("*.jpg"))
    work.mkdir(parents=True, exist_ok=True)
    if "video" in options.jobs:
        video = (options.clip or made(work / f"{options.seconds}.mp4", write_video, photos, options.seconds)).resolve()
        decoding = run(work, "decoding alone", ["-c", DECODE, video])
        print(f"  {run(work, 'mircaps add', [*ADD, video, '--name', 'x']) / decoding:.2f} times the time of decoding")
    if "parquet" in options.jobs:
        file = made(work / f"{options.rows}.parquet", write_parquet, photos, options.rows)
        ours, add = run(work, "mircaps add", [*ADD, file, "--name", "x"]), [*ADD, "files", "--name", "x"]
        for way in ("save", "bytes"):
            theirs = run(
                work, f"a loop ({way}), then add", ["-c", LOOP, file, way], [*add, "--captions", "captions.jsonl"]
            )
            print(f"  mircaps add is {theirs / ours:.2f} times as fast")
    shutil.rmtree(work / "run")


if __name__ == "__main__":
    main()
