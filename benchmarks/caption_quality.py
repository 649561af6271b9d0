"""What the pixel budget and the precision do to SmolVLM-256M's sight.

    python -m benchmarks.caption_quality COCO_FOLDER float32:512 bfloat16:512 bfloat16:1024

COCO_FOLDER holds images/ and instances.json. Each setting is a dtype and the side of a square pixel budget. For each
image, the model is asked about up to four categories that COCO labels in it, and about as many that it does not,
drawn by how common they are. It also writes one sentence, which is scored by the category names in it.
"""

import argparse
import json
import random
import re
from pathlib import Path

import numpy as np
import transformers
from numpy.typing import NDArray
from PIL import Image

from benchmarks.caption_workload import run_engine
from mircaps_build.engines import Request, YesNo, open_engine

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CAPTION = Request("Describe this image in one sentence.", 48, stop="sentence")


def labelled_pictures(folder: Path, count: int) -> list[tuple[Image.Image, set[str]]]:
    coco = json.loads((folder / "instances.json").read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    present: dict[int, set[str]] = {}
    for annotation in coco["annotations"]:
        present.setdefault(annotation["image_id"], set()).add(names[annotation["category_id"]])
    images = sorted((image for image in coco["images"] if image["id"] in present), key=lambda image: image["id"])
    return [(Image.open(folder / "images" / each["file_name"]), present[each["id"]]) for each in images[:count]]


def questions(labels: list[set[str]]) -> list[dict[str, bool]]:
    draw, common = random.Random(0), [name for present in labels for name in sorted(present)]
    asked = []
    for present in labels:
        true = draw.sample(sorted(present), min(4, len(present)))
        absent = [name for name in dict.fromkeys(draw.sample(common, len(common))) if name not in present]
        asked.append(dict.fromkeys(true, True) | dict.fromkeys(absent[: len(true)], False))
    return asked


def auroc(odds: NDArray[np.float64], truth: NDArray[np.bool_]) -> float:
    return float((np.sign(odds[truth, None] - odds[~truth]).mean() + 1) / 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("settings", nargs="+", metavar="DTYPE:SIDE")
    parser.add_argument("--images", type=int, default=60)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    images, labels = zip(*labelled_pictures(options.folder, options.images), strict=True)
    asked, names = questions(list(labels)), set().union(*labels)
    truth = np.array([answer for image in asked for answer in image.values()])
    checks = [[YesNo(f"Is there a {name} in this image? Answer Yes or No.") for name in each] for each in asked]
    draws = np.random.default_rng(0).integers(0, len(truth), (1000, len(truth)))
    print(f"{len(images)} images, {len(truth)} questions")
    first = None
    for setting in options.settings:
        dtype, side = setting.split(":")
        engine = open_engine(MODEL, dtype=dtype, max_pixels=int(side) ** 2)
        seconds, replies = run_engine(engine, images, lambda index: [[CAPTION, *checks[index]]])
        odds = np.array([reply.log_odds for image in replies for reply in image[1:]])
        first = odds if first is None else first
        gains = [auroc(odds[draw], truth[draw]) - auroc(first[draw], truth[draw]) for draw in draws]
        named = [
            name in present
            for image, present in zip(replies, labels, strict=True)
            for name in names
            if re.search(rf"\b{name}s?\b", image[0].text.lower())
        ]
        print(
            f"{setting:14} AUROC {auroc(odds, truth):.3f}, against the first setting "
            f"{np.quantile(gains, 0.025):+.3f} to {np.quantile(gains, 0.975):+.3f} (95%); "
            f"log-odds move {np.abs(odds - first).mean():.2f}; "
            f"objects named: {sum(named)} right, {len(named) - sum(named)} wrong; {seconds:.2f} s/image",
            flush=True,
        )


if __name__ == "__main__":
    main()
