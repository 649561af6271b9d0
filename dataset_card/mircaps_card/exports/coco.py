"""COCO's instances and captions files, with the masks that the labels had or `mircaps ground` made."""

from itertools import compress, count, repeat
from typing import Any

import msgspec
import pyarrow.compute as pc

from mircaps_card.exports.job import ExportJob
from mircaps_core import masks
from mircaps_core.chosen import Part, coco_id
from mircaps_core.columns import numbers, owners_of, positions, texts, whole
from mircaps_core.schemas import GROUNDED


class _ExportedImage(msgspec.Struct, gc=False):
    id: int
    file_name: str
    width: int
    height: int
    license: int
    attribution: str
    image_id: str
    source: str
    labelled_categories: list[str]


class _Bbox(msgspec.Struct, gc=False, array_like=True):
    x: float
    y: float
    width: float
    height: float


class _Annotation(msgspec.Struct, gc=False, omit_defaults=True):
    id: int
    image_id: int
    category_id: int
    bbox: _Bbox
    area: float
    iscrowd: int
    region_id: str
    captions: list[str] | None = None
    segmentation: masks.Rle | None = None


class _Caption(msgspec.Struct, gc=False):
    id: int
    image_id: int
    caption: str


def write_coco(job: ExportJob) -> None:
    # 0 means "no match" to pycocotools, and background to many trainers.
    box_ids, caption_ids = count(1), count(1)
    # COCO's ids may have gaps, so a class keeps the one that `eval detection` knows it by.
    categories = [{"id": job.all_classes.index(name) + 1, "name": name} for name in job.classes]
    licences: dict[str, int] = {}
    with job.json_files() as files:
        for part in job.parts(["captions", "license", "attribution"]):
            split, images = part.shard.split, _images(job, part, licences)
            listed = [{"id": number, "name": name} for name, number in licences.items()]
            if labelled := list(compress(images, job.labelled(part))):
                boxes = _annotations(job, part, images, box_ids)
                name = f"annotations/instances_{split}.json"
                files.add_coco(name, labelled, boxes, categories=categories, licenses=listed)
                job.tally("boxes", split, len(boxes))
            per_image = whole(part.rows["captions"])
            owners = [images[at].id for at in owners_of(per_image).tolist()]
            if captions := list(map(_Caption, caption_ids, owners, per_image.flatten().to_pylist())):
                captioned = list(compress(images, numbers(per_image.value_lengths())))
                files.add_coco(f"annotations/captions_{split}.json", captioned, captions, licenses=listed)
                job.tally("captions", split, len(captions))
    job.warn_of_unlabelled()


def _images(job: ExportJob, part: Part, licences: dict[str, int]) -> list[_ExportedImage]:
    rows = part.rows
    ids = rows["image_id"].to_pylist()
    sizes = (numbers(rows[side]).tolist() for side in ("width", "height"))
    terms = [licences.setdefault(name, len(licences) + 1) for name in rows["license"].to_pylist()]
    label_sets = pc.binary_join(rows["labelled_categories"], "\n").to_pylist()
    split_up: dict[str, list[str]] = {names: names.split("\n") if names else [] for names in set(label_sets)}
    credits = rows["attribution"].to_pylist()
    about = (terms, credits, ids, repeat(part.source), map(split_up.__getitem__, label_sets))
    return list(map(_ExportedImage, map(coco_id, ids), job.put_images(part), *sizes, *about))


def _annotations(job: ExportJob, part: Part, images: list[_ExportedImage], ids: "count[int]") -> list[_Annotation]:
    boxes = job.boxes(part)
    owners = [images[at].id for at in boxes.owner.tolist()]
    classes = (positions(boxes.category, texts(job.all_classes)) + 1).tolist()
    bbox = map(_Bbox, *boxes.bbox.T.tolist())
    areas = (boxes.bbox[:, 2] * boxes.bbox[:, 3]).round(4).tolist()
    regions = job.chosen.beside(part, "region", ["region_id", "captions"])
    captions = [*regions["captions"].to_pylist(), None]
    own_captions = map(captions.__getitem__, positions(boxes.region_id, regions["region_id"]).tolist())
    annotations = list(
        map(_Annotation, ids, owners, classes, bbox, areas, repeat(0), boxes.region_id.to_pylist(), own_captions)
    )
    if found := _masks_by_region(job, part):
        for annotation in annotations:
            if mask := found.get(annotation.region_id):
                annotation.segmentation, annotation.area = mask, masks.area(mask)
                job.tally("masks", part.shard.split, 1)
    return annotations


def _masks_by_region(job: ExportJob, part: Part) -> dict[str, Any]:
    if not job.has_masks:
        return {}
    objects = whole(job.chosen.beside(part, GROUNDED.name, ["objects"])["objects"])
    ids, found = (objects.field(name).flatten().to_pylist() for name in ("region_id", "mask"))
    return {region_id: mask for region_id, mask in zip(ids, found, strict=True) if mask}
