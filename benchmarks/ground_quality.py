"""Masks, discovery and scenes of real models on COCO photographs. A second run resumes.

python -m benchmarks.ground_quality ../shared/data/coco WORK_DIR [--images 12] [--model ID] [--overlays]

The prompts were chosen on val2017 photographs, so the figures are of the train2017 ones.
"""

import argparse
import json
import shutil
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks

from mircaps_build import ground
from mircaps_build.captioning.recipe import load_recipe
from mircaps_build.engines.stops import sentences_in
from mircaps_build.grounding.asking import Lexicon
from mircaps_core.categories import category_of
from mircaps_core.folder.grounding import Grounding
from mircaps_core.folder.store import read_folder
from mircaps_core.images.drawing import show
from mircaps_core.spans import composition_of
from mircaps_core.text.cleanse import cleanse
from mircaps_fetch import add

SEGMENTER, MODEL = "facebook/sam-vit-base", "HuggingFaceTB/SmolVLM-256M-Instruct"
RUNS: dict[str, dict[str, Any]] = {
    "labelled": {"segmenter": SEGMENTER},
    "bare": {"segmenter": SEGMENTER, "detector": "facebook/detr-resnet-50", "stages": "masks"},
}
Row = dict[str, Any]


class Photos:
    """The photographs of a split that have objects, fewest objects first."""

    def __init__(self, directory: Path, split: str = "val2017") -> None:
        self._directory, self._labels = directory, json.loads((directory / "instances.json").read_text())
        self.names = {each["id"]: category_of(each["name"]) for each in self._labels["categories"]}
        self.objects: dict[int, list[Row]] = defaultdict(list)
        self.crowds: dict[int, list[Row]] = defaultdict(list)
        for each in self._labels["annotations"]:
            (self.crowds if each["iscrowd"] else self.objects)[each["image_id"]].append(each)
        own = [each for each in self._labels["images"] if split in each["coco_url"]]
        self.images = sorted(
            (each for each in own if self.objects[each["id"]]), key=lambda e: (len(self.objects[e["id"]]), e["id"])
        )

    def add(self, images: list[Row], root: Path, *, labelled: bool) -> None:
        source = root.with_name(f"{root.name}-input")
        source.mkdir(parents=True, exist_ok=True)
        for image in images:
            shutil.copy(self._directory / "images" / image["file_name"], source)
        if labelled:
            # Without COCO's outlines, which `ground` would keep in place of making masks.
            boxes = [each | {"segmentation": []} for image in images for each in self.objects[image["id"]]]
            own = {"images": images, "annotations": boxes}
            (source / "instances.json").write_text(json.dumps(self._labels | own))
        add(source, "coco", root=root)


def prepare(photos: Photos, work: Path, count: int) -> None:
    """Evenly from the emptiest to the most crowded."""
    images = [photos.images[at] for at in np.linspace(0, len(photos.images) - 1, count).round().astype(int)]
    for name in RUNS:
        if not (work / name).exists():
            photos.add(images, work / name, labelled=name == "labelled")


def grounded_rows(root: Path) -> list[Row]:
    folder = read_folder(root)
    return [row for _, shard in folder.manifest.shards("grounded") for row in folder.read(shard.file).to_pylist()]


def coco_id(row: Row) -> int:
    return int(row["image_id"].partition("/")[2])


def true_mask(label: Row, size: list[int]) -> Any:
    masks = coco_masks.frPyObjects(label["segmentation"], *size)
    return masks if label["iscrowd"] else coco_masks.merge(masks)


def report_masks(photos: Photos, rows: list[Row]) -> None:
    overlaps = []
    for row in rows:
        labels = photos.objects[coco_id(row)]
        for bbox, mask in zip(row["objects"]["bbox"], row["objects"]["mask"], strict=True):
            label = min(labels, key=lambda each: np.abs(np.subtract(each["bbox"], bbox)).sum())
            overlaps.append(coco_masks.iou([mask], [true_mask(label, mask["size"])], [0])[0, 0] if mask else 0)
    crowded = sum(len(row["objects"]["bbox"]) > 15 for row in rows)
    print(f"{len(rows)} images, {crowded} with over 15 objects; mask IoU {mean(overlaps):.3f} on {len(overlaps)} boxes")


def report_scenes(rows: list[Row], briefs: int) -> None:
    lexicon, valid, by_method = Lexicon(load_recipe()), [], defaultdict(list)
    for row in rows:
        caption, spans = composition_of(row)
        categories = dict(zip(row["objects"]["region_id"], row["objects"]["category"], strict=True))
        for start, end, ids in spans:
            whole_words = not (caption[start - 1 : start].isalnum() or caption[end : end + 1].isalnum())
            agreeing = all(id_ in categories and lexicon.agrees(caption[start:end], categories[id_]) for id_ in ids)
            valid.append(caption == cleanse(caption) and whole_words and bool(ids) and agreeing)
        by_method[row["method"]].append((len({id_ for span in spans for id_ in span.region_ids}), len(categories)))
    print(f"valid spans: {sum(valid)} of {len(valid)}; objects with a verified description: {briefs}")
    for method, counts in by_method.items():
        mentioned, objects = np.sum(counts, axis=0)
        print(f"{method}: {len(counts) / len(rows):.0%} of images, {mentioned / objects:.1%} of objects mentioned")
    descriptions = [text for row in rows for text in row["objects"]["description"] if text]
    objects = [each for row in rows for each in zip(row["objects"]["bbox"], row["objects"]["description"], strict=True)]
    for side in (64, 192):
        counts = [len((text or "").split()) for (_, _, width, height), text in objects if width * height >= side**2]
        long = sum(count >= 40 for count in counts)
        print(f"objects of {side} by {side} pixels or more: {mean(counts):.1f} words; {long} of {len(counts)} reach 40")
    levels = {"scene": [row["caption"] for row in rows], "object": descriptions}
    for level, texts in levels.items():
        words, sentences = mean(len(t.split()) for t in texts), mean(len(list(sentences_in(t))) for t in texts)
        print(f"{level}: {mean(map(len, texts)):.0f} characters, {words:.1f} words, {sentences:.1f} sentences")


def report_discovery(photos: Photos, root: Path) -> None:
    """A match is one to one, at mask IoU 0.5. As in COCO's own evaluation, a mask within a crowd counts for nothing."""
    folder, rows = read_folder(root), grounded_rows(root)
    labels = sum(len(photos.objects[coco_id(row)]) for row in folder.table("coco", "images").to_pylist())
    print(f"discovery in {len(Grounding(folder)['discoveries'])} images, which have {labels} COCO objects")
    for title, by_name in (("same category", True), ("any name", False)):
        matched = found = 0
        for row in rows:
            waiting, objects = list(photos.objects[coco_id(row)]), row["objects"]
            for category, mask in zip(objects["category"], objects["mask"], strict=True):
                for label in [*waiting, *photos.crowds[coco_id(row)]]:
                    overlap = coco_masks.iou([mask], [true_mask(label, mask["size"])], [label["iscrowd"]])[0, 0]
                    if overlap >= 0.5 and (not by_name or photos.names[label["category_id"]] == category):
                        if not label["iscrowd"]:
                            waiting.remove(label)
                            matched, found = matched + 1, found + 1
                        break
                else:
                    found += 1
        print(f"  {title}: {found} found, recall {matched / labels:.2f}, precision {matched / found:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--images", type=int, default=12)
    parser.add_argument("--most-objects", type=int, default=6, help="leave out images with more")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-500M-Video-Instruct")
    parser.add_argument("--only", choices=RUNS, help="one of the two runs")
    parser.add_argument("--overlays", action="store_true", help="draw each row into WORK_DIR")
    arguments = parser.parse_args()
    photos, work = Photos(arguments.coco, "train2017"), arguments.work
    photos.images = [each for each in photos.images if len(photos.objects[each["id"]]) <= arguments.most_objects]
    prepare(photos, work, arguments.images)
    for name in [arguments.only] if arguments.only else RUNS:
        summary = ground(root=work / name, yes=True, model=arguments.model, **RUNS[name])
        rows = grounded_rows(work / name)
        if name == "bare":
            report_discovery(photos, work / name)
        else:
            report_masks(photos, rows)
            report_scenes(rows, summary.descriptions)
            for reason, count in sorted((summary.missing + summary.rejected).items()):
                print(f"{count:>6}  {reason}")
        for row in rows if arguments.overlays else ():
            show(row).save(work / f"{name}-{coco_id(row)}.png")


if __name__ == "__main__":
    main()
