"""Which prediction found which object, at each of COCO's ten IoU thresholds. hotcoco does the matching."""

from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import hotcoco
import numpy as np

from mircaps_core.boxes import Floats, corners_of
from mircaps_core.columns import Indices, Mask
from mircaps_core.masks import Rle
from mircaps_core.masks import iou as mask_iou

THRESHOLDS = 10
# For one category in one image, as in pycocotools.
MOST_PREDICTIONS = 100


@dataclass(frozen=True)
class Objects:
    """True or predicted. Images and categories are numbered from 0. With `masks`, those are compared, not boxes."""

    image: Indices
    category: Indices
    bbox: Floats
    score: Floats
    crowd: Mask
    masks: list[Rle] | None = None

    def take(self, places: Indices) -> "Objects":
        own = None if self.masks is None else [self.masks[at] for at in places.tolist()]
        return Objects(
            self.image[places], self.category[places], self.bbox[places], self.score[places], self.crowd[places], own
        )


class Matches(NamedTuple):
    """The predictions that count, by category and then falling score. `found` and `ignored` have a row a threshold."""

    predictions: Objects
    found: Mask
    ignored: Mask  # it lies in a crowd
    iou: Floats  # with the object found at 0.5, or 0


def match(truth: Objects, predicted: Objects, images: int) -> Matches:
    def pair_of(objects: Objects) -> Indices:
        return objects.category * images + objects.image

    predicted = predicted.take(np.lexsort((predicted.image, -predicted.score, predicted.category)))
    by_pair = np.argsort(pair_of(predicted), kind="stable")
    pairs = pair_of(predicted)[by_pair]
    predicted = predicted.take(
        np.sort(by_pair[np.arange(len(pairs)) - np.searchsorted(pairs, pairs) < MOST_PREDICTIONS])
    )
    # Most predictions have no object of their category in the image, and need no matching.
    contested = np.flatnonzero(np.isin(pair_of(predicted), pair_of(truth)))
    partner = np.zeros((THRESHOLDS, len(pairs := predicted.image)), np.int32)
    if len(contested):
        partner[:, contested] = _partners(truth, predicted.take(contested), images)
    ignored = np.append(False, truth.crowd)[partner]
    found = (partner > 0) & ~ignored
    iou, hits = np.zeros(len(pairs)), np.flatnonzero(found[0])
    iou[hits] = _ious(predicted.take(hits), truth.take(partner[0, hits].astype(np.int64) - 1))
    return Matches(predicted, found, ignored, iou)


def _partners(truth: Objects, predicted: Objects, count: int) -> Indices:
    """For each threshold and prediction, the matched object's number from 1, or 0."""
    columns = (truth.image + 1, truth.category + 1, truth.bbox, truth.crowd.astype(int))
    annotations = [
        {"id": number, "image_id": image, "category_id": category, "bbox": bbox, "iscrowd": crowd, "area": 1}
        for number, (image, category, bbox, crowd) in enumerate(zip(*(c.tolist() for c in columns), strict=True), 1)
    ]
    images = [{"id": number + 1, "width": 1, "height": 1} for number in range(count)]
    for annotation, mask in zip(annotations, truth.masks or (), strict=False):
        annotation["segmentation"] = mask
        images[annotation["image_id"] - 1] |= {"height": mask["size"][0], "width": mask["size"][1]}
    categories = [{"id": number + 1, "name": str(number)} for number in np.unique(truth.category).tolist()]
    known = hotcoco.COCO({"images": images, "annotations": annotations, "categories": categories})
    rows = np.column_stack([predicted.image + 1, predicted.bbox, predicted.score, predicted.category + 1])
    shapes: Any = predicted.masks
    run = hotcoco.COCOeval(known, known.load_res(rows, segmentation=shapes), "bbox" if shapes is None else "segm")
    run.params.area_rng, run.params.area_rng_lbl, run.params.max_dets = [[0, 1e18]], ["all"], [MOST_PREDICTIONS]
    run.evaluate()
    results = [each for each in run.eval_imgs if each]
    numbers = np.fromiter(chain.from_iterable(each["dtIds"] for each in results), np.int64)
    partners = np.zeros((THRESHOLDS, len(rows)), np.int64)
    for threshold, row in enumerate(partners):
        row[numbers - 1] = list(chain.from_iterable(each["dtMatches"][threshold] for each in results))
    return partners


def _ious(one: Objects, other: Objects) -> Floats:
    if one.masks is not None and other.masks is not None:
        return np.array(list(map(mask_iou, one.masks, other.masks)))
    first, second = corners_of(one.bbox), corners_of(other.bbox)
    shared = (np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])).prod(axis=1)
    ious: Floats = shared / (one.bbox[:, 2:].prod(axis=1) + other.bbox[:, 2:].prod(axis=1) - shared)
    return ious
