"""Ultralytics' layout, with the settings of the paper's Appendix F."""

import shlex
from typing import Any

import yaml

from mircaps_card.exports.job import ExportJob
from mircaps_core.boxes import frames_of
from mircaps_core.chosen import coco_id
from mircaps_core.columns import positions, texts
from mircaps_core.folder.layout import yolo_texts

# Ultralytics skips an image with a shorter side.
_SMALLEST_SIDE = 10
_LONGEST_STEM = 240
_COMMON = {"task": "detect", "mode": "train", "imgsz": 640, "amp": True, "cos_lr": True}
_RECIPES: dict[str, dict[str, Any]] = {
    "yolo12s": {"optimizer": "SGD", "lr0": 0.01, "epochs": 92, "batch": 12, "patience": 50, "close_mosaic": 10},
    # With a named optimizer, Ultralytics would warm AdamW's biases up from SGD's rate of 0.1.
    "rtdetr-l": {"optimizer": "AdamW", "lr0": 0.0001, "epochs": 43, "batch": 2, "warmup_bias_lr": 0.0},
}


def write_yolo(job: ExportJob) -> None:
    for part in job.parts():
        part = part._replace(rows=part.rows.filter(job.labelled(part)))
        if not len(part.rows):
            continue
        boxes, split = job.boxes(part), part.shard.split
        labels = yolo_texts(
            positions(boxes.category, texts(job.classes)), boxes.bbox, frames_of(part.rows), boxes.owner
        )
        stems = list(map(_flat_stem, part.rows["image_id"].to_pylist()))
        job.put_as(part, split, stems, smallest=_SMALLEST_SIDE)
        directory = job.out.directory(f"labels/{split}")
        for stem, text in zip(stems, labels, strict=True):
            job.out.write_label(f"{directory}/{stem}.txt", text)
        job.tally("boxes", split, len(boxes.owner))
    if job.written:
        job.warn_of_unlabelled()
        _write_settings(job)


def _flat_stem(image_id: str) -> str:
    """A split is one flat folder, since supervision looks no deeper. No source's name has a dot."""
    return image_id.replace("/", ".", 1) if len(image_id.encode()) <= _LONGEST_STEM else str(coco_id(image_id))


def _write_settings(job: ExportJob) -> None:
    present = job.written["images"]
    checked_on = next(split for split in ("validation", "test", "train") if split in present)
    if checked_on != "validation":
        job.notes.append(f"Warning: no image is in validation, and Ultralytics needs some: `val` is {checked_on}.")
    data: dict[str, Any] = {"train": "images/train", "val": f"images/{checked_on}"}
    data |= {"test": "images/test"} if "test" in present else {}
    _write_yaml(job, "data.yaml", data | {"names": dict(enumerate(job.classes))})
    if "train" in present:
        for model, recipe in _RECIPES.items():
            settings = {"model": f"{model}.pt", "data": f"{job.given_path}/data.yaml", **_COMMON, **recipe}
            _write_yaml(job, f"train-{model}.yaml", settings)
        command = shlex.join(["yolo", f"cfg={job.out.path}/train-yolo12s.yaml", f"data={job.out.path}/data.yaml"])
        job.notes.append(f"To train the paper's YOLOv12s with Ultralytics (AGPL, installed by you): {command}")


def _write_yaml(job: ExportJob, name: str, content: dict[str, Any]) -> None:
    job.out.write(name, yaml.safe_dump(content, sort_keys=False).encode())
