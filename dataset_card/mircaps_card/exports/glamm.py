"""GLaMM's GranD-f lists and ground truth, and the referring expressions that DenseWorld trains Sa2VA on."""

from itertools import count
from typing import Any

from mircaps_card.exports.job import ExportJob, as_text
from mircaps_core import masks
from mircaps_core.chosen import AMBIGUOUS, coco_id
from mircaps_core.columns import is_in, texts
from mircaps_core.errors import MircapsError
from mircaps_core.schemas import GROUNDED
from mircaps_core.targets import masked_phrases, referring_objects

Row = dict[str, Any]

_PROMPT = "Please segment the object. The object is: "
_GLAMM_SPLITS = {"validation": "val", "test": "test"}


def write_glamm(job: ExportJob) -> None:
    if not job.has_masks:
        raise MircapsError("GLaMM's format ties phrases to masks, and the dataset has none. Run: mircaps ground")
    mask_ids = count(1)
    with job.json_files() as files:
        for part in job.parts():
            split = part.shard.split
            grounded = job.chosen.beside(part, GROUNDED.name, ["caption", "spans", "objects"])
            rows = [row for row in grounded.to_pylist() if any(row["objects"]["mask"])]
            job.counts["images left out: no mask"] += len(part.rows) - len(rows)
            if not rows:
                continue
            ids = texts([row["image_id"] for row in rows])
            shown = part._replace(rows=part.rows.filter(is_in(part.rows["image_id"], ids)))
            scenes, referring = [], []
            # GLaMM lists one flat folder, cuts four characters off each name, and takes the rest for the image's id.
            stems = [str(coco_id(row["image_id"])) for row in rows]
            for row, name in zip(rows, job.put_as(shown, split, stems, three_letter_suffixes=True), strict=True):
                referring += _referring(job, row, f"{split}/{name}")
                if groundings := _groundings(job, row):
                    scene = {"id": coco_id(row["image_id"]), "file_name": f"{split}/{name}"}
                    # GLaMM strips quotation marks from both ends before it applies the offsets.
                    caption = as_text(row["caption"])
                    caption = "'" + caption[1:] if caption.startswith('"') else caption
                    scenes.append(scene | {"caption": caption, "groundings": groundings})
            files.add(f"{split}.json", scenes)
            files.add(f"{split}_referring.json", referring)
            job.tally("grounded", split, len(scenes))
            job.tally("referring", split, len(referring))
            if split in _GLAMM_SPLITS and scenes:
                images, captions, regions = _ground_truth(scenes, part.source, mask_ids)
                prefix, categories = f"{_GLAMM_SPLITS[split]}_gcg_coco", [{"id": 1, "name": "object"}]
                files.add_coco(f"{prefix}_caption_gt.json", images, captions)
                files.add_coco(f"{prefix}_mask_gt.json", images, regions, categories=categories)


def _groundings(job: ExportJob, row: Row) -> Row:
    groundings: Row = {}
    phrases = masked_phrases(row)
    job.counts["phrases left unlinked: an object has no mask"] += len(row["spans"]["start"]) - len(phrases)
    for start, end, mask in phrases:
        key = as_text(row["caption"])[start:end]
        # The phrase is the key, so a repeated one needs another spelling. GLaMM goes by the offsets.
        while key in groundings:
            key += " "
        groundings[key] = {"token_positives": [start, end], "rle_masks": [mask]}
    return groundings


def _referring(job: ExportJob, row: Row, file_name: str) -> list[Row]:
    objects, ambiguous = referring_objects(row, job.chosen.categories)
    job.counts[AMBIGUOUS] += ambiguous
    return [
        {
            "region_id": region_id,
            "image_id": row["image_id"],
            "source": row["image_id"].partition("/")[0],
            "file_name": file_name,
            "sentence": as_text(description),
            "prompt": _PROMPT + as_text(description),
            "segmentation": mask,
        }
        for region_id, description, mask in objects
    ]


def _ground_truth(scenes: list[Row], source: str, mask_ids: "count[int]") -> tuple[list[Row], list[Row], list[Row]]:
    images, captions, regions = [], [], []
    for scene in scenes:
        number, labels = scene["id"], [phrase.strip() for phrase in scene["groundings"]]
        own = [grounding["rle_masks"][0] for grounding in scene["groundings"].values()]
        height, width = own[0]["size"]
        images.append(
            {"id": number, "file_name": scene["file_name"], "width": width, "height": height, "source": source}
        )
        captions.append({"id": number, "image_id": number, "caption": scene["caption"], "labels": labels})
        for mask in own:
            left, top, right, bottom = masks.bounds(mask)
            shape = {"segmentation": mask, "area": masks.area(mask), "bbox": [left, top, right - left, bottom - top]}
            regions.append({"id": next(mask_ids), "image_id": number, "category_id": 1, "iscrowd": 0, **shape})
    return images, captions, regions
