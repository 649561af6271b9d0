"""`mircaps eval detection`: the metrics of the paper's Table 8."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from mircaps_assess.evaluation.files import CocoImage, Id, Rows, read_object, read_records
from mircaps_assess.evaluation.precision import MOST_PREDICTIONS, Objects, best_confidence, detection_measure, match
from mircaps_assess.evaluation.predicting import ModelRun, check_one_of, predict_boxes
from mircaps_assess.evaluation.result import USUAL, Evaluation, Measure, Scoring, evaluation
from mircaps_assess.evaluation.shapes import Segmentation, rle_of
from mircaps_core.arguments import File
from mircaps_core.categories import category_of
from mircaps_core.chosen import LEAKING, class_names, coco_id
from mircaps_core.columns import Mask, positions, texts
from mircaps_core.errors import MircapsError, check_number
from mircaps_core.images.files import ImageFile

_SHAPE = '[{"image_id": 1, "category_id": 1, "bbox": [x, y, width, height], "score": 0.9}]'
INSTANCES_SHAPE = '{"images": [...], "annotations": [...], "categories": [...]}, as COCO\'s instances files'
_NO_BOX = (0.0, 0.0, 0.0, 0.0)


class CocoObject(msgspec.Struct, gc=False):
    image_id: Id
    category_id: int | None = None
    category: str = ""
    bbox: tuple[float, float, float, float] | None = None
    score: float | None = None
    iscrowd: bool = False
    segmentation: msgspec.Raw = msgspec.Raw(b"null")

    def shape(self) -> Segmentation | None:
        try:
            found: Segmentation | None = msgspec.json.decode(self.segmentation, type=Segmentation | None)
        except msgspec.DecodeError as error:
            raise MircapsError(f"A `segmentation` of {self.image_id} is no RLE or outline: {error}. Fix it.") from None
        return found


class _Category(msgspec.Struct):
    id: int
    name: str = ""


class CocoInstances(msgspec.Struct):
    images: list[CocoImage]
    annotations: list[CocoObject]
    categories: list[_Category] = []


@dataclass
class _Truth:
    rows: Rows
    objects: Objects
    names: list[str]
    numbers: dict[int | None, int]  # the category's place in `names` for each COCO id
    labelled: Mask  # by image and category
    sources: list[str]
    sizes: list[tuple[int, int] | None]
    files: list[ImageFile]


def evaluate_detection(
    predictions: File | ModelRun,
    scoring: Scoring = USUAL,
    *,
    masks: bool = False,
    strict: bool = False,
    confidence: float | None = None,
) -> Evaluation:
    """Score a COCO results file, or a detector. The dataset's model-labelled boxes are not part of the truth.

    Args:
        masks: Compare masks in place of boxes. That needs a COCO file as the references.
        strict: Count a prediction as false even where the image's source never labels its category.
        confidence: The cut for precision, recall and IoU; by default the one with the best F1.
    """
    check_one_of(predictions, scoring)
    check_number("--confidence", confidence)
    if masks and scoring.references is None:
        raise MircapsError("The dataset's masks are model-made. To score against them, export coco and give that file.")
    left_out, notes = Counter[str](), list[str]()
    truth = _truth_in_file(scoring.references, masks) if scoring.references else _truth_in_dataset(scoring, left_out)
    if truth.objects.crowd.all():
        raise MircapsError("The scored images have no labelled object, so there is nothing to find. Choose others.")
    baseline = [] if scoring.baseline is None else [_read(scoring.baseline, truth, strict, Counter())]
    if isinstance(predictions, ModelRun):
        asked = [truth.names[at] for at in np.unique(truth.objects.category)]
        predictions = predict_boxes(predictions, scoring, truth.rows.ids, truth.files, asked, notes)
    systems, images = list[list[Measure]](), len(truth.sources)
    for predicted in (_read(predictions, truth, strict, left_out), *baseline):
        if (predicted.score <= 1).all():  # some detectors give percentages or logits
            check_number("--confidence", confidence, most=1)
        matches = match(truth.objects, predicted, images)
        cut = best_confidence(truth.objects, matches) if confidence is None else confidence
        if not systems:
            beyond = len(predicted.score) - len(matches.iou)
            left_out[f"predictions left out: past the {MOST_PREDICTIONS} surest of a category in an image"] += beyond
            why = ", where F1 is best" if confidence is None else ""
            notes.append(f"Precision, recall and IoU are of matches at IoU 0.5 with confidence {cut:.3g} or more{why}.")
        systems.append([detection_measure(truth.objects, matches, images, cut)])
    return evaluation("detection", systems, truth.sources, scoring, left_out, notes)


def _truth_in_dataset(scoring: Scoring, left_out: Counter[str]) -> _Truth:
    chosen = scoring.rows("image")
    table, boxes, unlabelled = chosen.labelled_images()
    left_out["images left out: their source has no box labels for them"] += unlabelled
    if not len(table):
        raise MircapsError("No chosen image has box labels and is free of leaks. Choose other sources or splits.")
    left_out[f"images {LEAKING}"] += chosen.leaking
    names = class_names(chosen.folder)
    # Equal scores are ranked by image, so this order makes the result that of pycocotools on an export.
    order = np.argsort(list(map(coco_id, table["image_id"].to_pylist())))
    table, image = table.take(order), np.argsort(order)[boxes.owner]
    category, bbox = positions(boxes.category, texts(names)), boxes.bbox
    objects = Objects(image, category, bbox, np.ones(len(bbox)), np.zeros(len(bbox), bool))
    labelled = _labelled(table["labelled_categories"].to_pylist(), names)
    numbers: dict[int | None, int] = {at + 1: at for at in range(len(names))}
    rows = Rows.of_dataset(table["image_id"].to_pylist())
    return _Truth(rows, objects, names, numbers, labelled, table["source"].to_pylist(), [], list(chosen.files(table)))


def _truth_in_file(file: File, masks: bool) -> _Truth:
    content = read_object(file, CocoInstances, INSTANCES_SHAPE)
    images = in_coco_order(content.images)
    rows, names = Rows.of_coco(images, file), [each.name for each in content.categories]
    numbers: dict[int | None, int] = {each.id: at for at, each in enumerate(content.categories)}
    image = rows.places([each.image_id for each in content.annotations])
    category = np.array([numbers.get(each.category_id, -1) for each in content.annotations], np.int64)
    if (image < 0).any() or (category < 0).any():
        raise MircapsError(f"An annotation in {file} names an image or a category that is not listed. Correct it.")
    sizes = [(image.height, image.width) if image.height and image.width else None for image in images]
    objects = _objects(content.annotations, image, category, sizes if masks else None, file)
    labelled = _labelled([image.labelled_categories for image in images], names)
    return _Truth(rows, objects, names, numbers, labelled, [image.source for image in images], sizes, [])


def in_coco_order(images: list[CocoImage]) -> list[CocoImage]:
    """By id, which is how pycocotools ranks predictions with equal scores."""
    return sorted(images, key=lambda image: (isinstance(image.id, str), image.id))


def _labelled(label_sets: list[list[str] | None], names: list[str]) -> Mask:
    keys = [None if own is None else tuple(own) for own in label_sets]
    rows = {key: [key is None or name in key for name in names] for key in set(keys)}
    return np.array([rows[key] for key in keys], bool).reshape(len(keys), len(names))


def _read(file: File, truth: _Truth, strict: bool, left_out: Counter[str]) -> Objects:
    records = read_records(file, CocoObject, _SHAPE)
    if any(each.score is None for each in records):
        raise MircapsError(f"A prediction in {file} has no `score`, or NaN for one. The form is {_SHAPE}.")
    image = truth.rows.find([each.image_id for each in records], file, left_out)
    named = {category_of(name): at for at, name in enumerate(truth.names)} | {n: at for at, n in enumerate(truth.names)}
    given = [each.category or each.category_id for each in records]
    place_of = {
        key: named.get(key, named.get(category_of(key), -1)) if isinstance(key, str) else truth.numbers.get(key, -2)
        for key in set(given)
    }
    if unknown := [key for key, at in place_of.items() if at == -2]:
        raise MircapsError(
            f"{file} has the category_id {unknown[0]}, which the truth lacks. Number categories as the references do "
            "(for the dataset, from 1 as in its coco export), or give each prediction its `category` by name."
        )
    category = np.fromiter(map(place_of.__getitem__, given), np.int64, len(given))
    kept = image >= 0
    left_out["predictions left out: of a category that the truth lacks"] += int((kept & (category < 0)).sum())
    kept &= category >= 0
    if not strict:
        unlabelled = kept & ~truth.labelled[image, category]
        left_out["predictions left out: the source never labels their category (see --strict)"] += int(unlabelled.sum())
        kept &= ~unlabelled
    records = records if kept.all() else [records[at] for at in np.flatnonzero(kept).tolist()]
    return _objects(records, image[kept], category[kept], None if truth.objects.masks is None else truth.sizes, file)


def _objects(
    records: list[CocoObject], image: Any, category: Any, sizes: list[tuple[int, int] | None] | None, file: File
) -> Objects:
    """With the images' `sizes`, masks are read."""
    shapes = None
    if sizes is not None:
        shapes = [rle_of(each.shape(), sizes[at], str(each.image_id)) for each, at in zip(records, image, strict=True)]
    elif any(each.bbox is None for each in records):
        raise MircapsError(f"An object in {file} has no `bbox`. Give every one; or to score masks, add --masks.")
    bbox = np.fromiter(chain.from_iterable(each.bbox or _NO_BOX for each in records), np.float64).reshape(-1, 4)
    score = np.array([each.score or 0 for each in records], np.float64)
    if not (np.isfinite(bbox).all() and np.isfinite(score).all()):
        raise MircapsError(f"A box or a score in {file} is not a finite number. Check what wrote it.")
    return Objects(image, category, bbox, score, np.array([each.iscrowd for each in records], bool), shapes)
