"""The captions that predictions are scored against, from the dataset, a COCO file or RefCOCOg's."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow.compute as pc

from mircaps_assess.evaluation.files import CocoImage, Id, Rows, read_object
from mircaps_assess.evaluation.result import Scoring
from mircaps_assess.evaluation.shapes import Segmentation, rle_of
from mircaps_core.arguments import File
from mircaps_core.boxes import crop_windows
from mircaps_core.chosen import LEAKING, Filters
from mircaps_core.errors import MircapsError
from mircaps_core.images.files import ImageFile
from mircaps_core.images.reading import BadImage, encode_crop
from mircaps_core.masks import Rle
from mircaps_core.parallel import in_parallel

CAPTIONS_SHAPE = '{"images": [{"id": 1}], "annotations": [{"image_id": 1, "caption": "..."}]}'
_REGIONS_SHAPE = (
    '{"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [{"image_id": 1, "caption": "...", "bbox": [...]}]}'
)


class CocoCaption(msgspec.Struct, gc=False):
    image_id: Id
    caption: str
    labels: list[str] | None = None  # GLaMM's phrases


class CocoCaptions(msgspec.Struct):
    annotations: list[CocoCaption]
    images: list[CocoImage] = []


class _ExpressionImage(CocoImage):
    caption: str | None = None


class _ExpressionRegion(msgspec.Struct, gc=False):
    image_id: Id
    id: Id = ""
    caption: str | None = None
    bbox: tuple[float, float, float, float] | None = None
    segmentation: Segmentation | None = None


class _Expressions(msgspec.Struct):
    """RefCOCOg in the form of MDETR: an entry of `images` for each expression. Osprey has the caption there."""

    annotations: list[_ExpressionRegion]
    images: list[_ExpressionImage] = []


class RegionInImage(NamedTuple):
    """What DRC is shown. Without a mask, the box stands for it."""

    file: ImageFile
    category: str
    bbox: Sequence[float]
    mask: Rle | None


@dataclass
class CaptionTruth:
    """Lists with an entry for each row. Those that may be empty are known only where the images are at hand."""

    rows: Rows
    references: list[list[str]]
    images: list[str]
    sources: list[str]
    files: list[ImageFile]
    # The categories of the image's boxes, and all that its source labels.
    objects: list[tuple[list[str], list[str]]]
    regions: list[RegionInImage] = field(default_factory=list)


def truth_in_dataset(scoring: Scoring, level: str, left_out: Counter[str]) -> CaptionTruth:
    chosen = scoring.rows(level)
    own_columns = ["region_id"] if level == "region" else ["objects", "labelled_categories"]
    everything = chosen.table(["image", "image_id", "source", "captions", *own_columns])
    table = everything.filter(pc.greater(pc.list_value_length(everything["captions"]), 0))
    if not len(table):
        raise MircapsError("No chosen image has a caption to score against. Run `mircaps caption`, or choose others.")
    left_out[f"rows {LEAKING}"] += chosen.leaking
    left_out["rows left out: no reference caption"] += len(everything) - len(table)
    images, objects = table["image_id"].to_pylist(), []
    if level == "image":
        boxed = pc.struct_field(table["objects"], "category").to_pylist()
        objects = list(zip(boxed, table["labelled_categories"].to_pylist(), strict=True))
    rows = Rows.of_dataset(table["region_id"].to_pylist() if level == "region" else images)
    references, sources = table["captions"].to_pylist(), table["source"].to_pylist()
    return CaptionTruth(rows, references, images, sources, list(chosen.files(table)), objects)


def regions_in_dataset(scoring: Scoring, region_ids: Sequence[str]) -> list[RegionInImage]:
    """With their masks, where `ground` or their source gave them one."""
    chosen, found = scoring.rows("region"), {}
    whole = Filters(scoring.filters.root, sources=chosen.source_names).open_tables(chosen.folder)
    images = whole.table(["image", "image_id"])
    files = dict(zip(images["image_id"].to_pylist(), whole.files(images), strict=True))
    for part in chosen.parts(["image_id", "region_id", "category", "bbox"]):
        objects = chosen.beside(part, "grounded", ["objects"])["objects"].to_pylist()
        masks = {name: mask for own in objects for name, mask in zip(own["region_id"], own["mask"], strict=True)}
        for image_id, name, category, bbox in zip(*part.rows.to_pydict().values(), strict=True):
            mask = masks.get(name)
            found[name] = RegionInImage(files[image_id], category, bbox, mask if mask and mask["counts"] else None)
    return [found[name] for name in region_ids]


def regions_in_file(file: File, images_dir: File | None, scratch: Path) -> CaptionTruth:
    """With `images_dir`, each region is also cut out, into `scratch`."""
    content = read_object(file, _Expressions, _REGIONS_SHAPE)
    listed = {str(image.id): image for image in content.images}
    references: dict[str, list[str]] = {}
    rows: dict[str, tuple[_ExpressionImage, _ExpressionRegion]] = {}
    for region in content.annotations:
        image = listed.get(str(region.image_id)) or _ExpressionImage(region.image_id)
        # Osprey's predictions name the annotation, and GLaMM's the entry of `images`.
        name, caption = (region.id, image.caption) if region.caption is None else (region.image_id, region.caption)
        if caption is None or name == "":
            raise MircapsError(f"An annotation in {file} has no caption. The form is {_REGIONS_SHAPE}.")
        references.setdefault(str(name), []).append(caption)
        rows[str(name)] = image, region
    if not rows:
        raise MircapsError(f"{file} holds no captions. It should be of the form {_REGIONS_SHAPE}.")
    images = [image for image, _ in rows.values()]
    photos = [image.file_name or str(image.id) for image in images]
    known = Rows(list(rows), ([*filter(None, [image.image_id])] for image in images))
    truth = CaptionTruth(known, list(references.values()), photos, [image.source for image in images], [], [])
    if images_dir is not None:
        truth.files = [ImageFile(scratch / f"{at}.jpg") for at in range(len(rows))]
        jobs = list(zip(rows.values(), truth.files, strict=True))
        directory = Path(images_dir).expanduser()
        truth.regions = list(in_parallel(lambda job: _cut_out(*job[0], directory, job[1]), jobs, "Cutting regions"))
    return truth


def _cut_out(image: _ExpressionImage, region: _ExpressionRegion, directory: Path, crop: ImageFile) -> RegionInImage:
    if not (image.file_name and region.bbox and np.isfinite(region.bbox).all()):
        raise MircapsError(f"The references give no `file_name` and `bbox` for {image.id}, so --images cannot be used.")
    # COCO 2017 has the same photos, without 2014's prefix.
    name = Path(image.file_name).name
    paths = [directory / name, directory / re.sub(r"^COCO_[a-z]+2014_", "", name)]
    file = ImageFile(next(filter(Path.is_file, paths), paths[0]))
    try:
        rgb = file.read()
    except (OSError, BadImage) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise MircapsError(f"{file.path} cannot be read: {reason}. Give --images the folder of these images.") from None
    left, top, right, bottom = crop_windows(np.array([region.bbox]), np.array([rgb.shape[1::-1]]))[0].tolist()
    Path(crop.path).write_bytes(encode_crop(rgb[top:bottom, left:right]))
    mask = rle_of(region.segmentation, (rgb.shape[0], rgb.shape[1]), str(image.id)) if region.segmentation else None
    # The class would give a part of the answer away.
    return RegionInImage(file, "object", region.bbox, mask)


def truth_in_file(file: File) -> CaptionTruth:
    content = read_object(file, CocoCaptions, CAPTIONS_SHAPE)
    if not content.annotations:
        raise MircapsError(f"{file} holds no captions. It should be of the form {CAPTIONS_SHAPE}.")
    references: dict[str, list[str]] = {}
    for annotation in content.annotations:
        references.setdefault(str(annotation.image_id), []).append(annotation.caption)
    listed = {str(image.id): image for image in content.images}
    images = [listed.get(name) or CocoImage(name) for name in references]
    sources = [image.source for image in images]
    return CaptionTruth(Rows.of_coco(images, file), list(references.values()), list(references), sources, [], [])
