"""COCO's average precision for any resample of the images, and precision, recall and IoU at one confidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import hotcoco
import numpy as np

from mircaps_assess.evaluation.result import Measure, Statistic, Weights
from mircaps_core.boxes import Floats, box_iou, corners_of
from mircaps_core.columns import Indices, Mask
from mircaps_core.masks import Rle
from mircaps_core.masks import iou as mask_iou

THRESHOLDS = 10
# For one category in one image, as in pycocotools.
MOST_PREDICTIONS = 100

_RECALLS = np.linspace(0, 1, 101)
_AT_75 = 5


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
    partner = np.zeros((THRESHOLDS, len(predicted.image)), np.int32)
    if len(contested):
        partner[:, contested] = _partners(truth, predicted.take(contested), images)
    ignored = np.append(False, truth.crowd)[partner]
    found = (partner > 0) & ~ignored
    iou, hits = np.zeros(len(predicted.image)), np.flatnonzero(found[0])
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
    return box_iou(corners_of(one.bbox), corners_of(other.bbox))


def best_confidence(truth: Objects, matches: Matches) -> float:
    """The cut that gives the highest F1 at IoU 0.5, averaged over categories, as Ultralytics chooses its own."""
    predicted, counted = matches.predictions, ~matches.ignored[0]
    if not len(hits := predicted.score[matches.found[0]]):
        return 0.0
    cuts = np.unique(np.quantile(hits, np.linspace(0, 1, 1001), method="lower"))
    total = np.zeros(len(cuts))
    for category, objects in zip(*np.unique(truth.category[~truth.crowd], return_counts=True), strict=True):
        own = slice(*np.searchsorted(predicted.category, [category, category + 1]))
        kept = np.searchsorted(-predicted.score[own][counted[own]], -cuts, "right")
        total += np.append(0, np.cumsum(matches.found[0, own][counted[own]]))[kept] / (kept + objects)
    return float(cuts[total.argmax()])


def detection_measure(truth: Objects, matches: Matches, images: int, confidence: float) -> Measure:
    """All but IoU are means over the categories that have an object in the images."""

    def within(chosen: Indices) -> Statistic:
        place = np.full(images, -1)
        place[chosen] = np.arange(len(chosen))
        real = ~truth.crowd & (place[truth.image] >= 0)
        categories = []
        for category in np.unique(truth.category[real]):
            own = np.arange(*np.searchsorted(matches.predictions.category, [category, category + 1]))
            own = own[place[matches.predictions.image[own]] >= 0]
            objects = place[truth.image[real & (truth.category == category)]]
            categories.append(_PrecisionCurve(objects, matches, own, place, confidence))
        return lambda weights: _means([category.under(weights) for category in categories]) if categories else {}

    return within


def _means(categories: Sequence[Floats]) -> dict[str, Floats]:
    totals = np.sum(categories, axis=0)
    *average_precisions, precision, recall = totals[: THRESHOLDS + 2] / totals[-1]
    return {
        "mAP@50": average_precisions[0],
        "mAP@75": average_precisions[_AT_75],
        "mAP@50:95": np.mean(average_precisions, axis=0),
        "precision": precision,
        "recall": recall,
        "IoU": totals[-3] / totals[-2],
    }


class _PrecisionCurve:
    """Only matched predictions bend the curve, so between those the others are just counted."""

    def __init__(self, objects: Indices, matches: Matches, own: Indices, place: Indices, confidence: float) -> None:
        self._objects, self._images = objects, place[matches.predictions.image[own]]
        matched = np.flatnonzero((matches.found[:, own] | matches.ignored[:, own]).any(axis=0))
        self._sure = int((matches.predictions.score[own] >= confidence).sum())
        self._matched, self._sure_matched = matched, int((matched < self._sure).sum())
        # Worst first, since precision is interpolated by the best that follows.
        self._hits = [np.flatnonzero(row)[::-1].copy() for row in matches.found[:, own[matched]]]
        self._ignored = matches.ignored[:, own[matched]]
        outcomes = matches.found[:, own[matched]] + 2 * self._ignored
        self._as_before = np.append(False, (outcomes[1:] == outcomes[:-1]).all(axis=1))
        self._found, self._iou = matches.found[0, own[matched]], matches.iou[own[matched]]

    def under(self, weights: Weights) -> Floats:
        """Rows of each threshold's AP, precision, recall, summed IoU, hits, and whether the category is there."""
        result = np.zeros((THRESHOLDS + 5, len(weights)))
        objects = weights.take(self._objects, axis=1).sum(axis=1)
        result[-1] = objects > 0
        if not len(self._matched):
            return result
        objects, as_given = np.maximum(objects, 1), len(weights) == 1
        real: Any = np.float64 if as_given else np.float32
        drawn = weights.take(self._images[: max(self._sure, self._matched[-1] + 1)], axis=1)
        starts = np.append(0, self._matched[:-1] + 1)
        between = np.add.reduceat(drawn[:, : self._matched[-1] + 1], starts, axis=1, dtype=np.int32)
        # From here on a column is a resample: summing down rows is several times faster than along them.
        seen = np.cumsum(between.T, axis=0, dtype=real)
        own = np.ascontiguousarray(drawn.take(self._matched, axis=1).T, real)
        for threshold, (hits, ignored) in enumerate(zip(self._hits, self._ignored, strict=True)):
            if self._as_before[threshold]:
                result[threshold] = result[threshold - 1]
            elif len(hits):
                counted = seen - np.cumsum(own * ignored[:, None], axis=0) if ignored.any() else seen
                found = np.cumsum(own[hits[::-1]], axis=0)[::-1]
                precision = np.maximum.accumulate(found / np.maximum(counted[hits], 1), axis=0)
                if as_given:  # pycocotools' recall levels are a hair above some hundredths
                    reached = np.searchsorted(_RECALLS, found / objects, "right")
                else:
                    reached = np.floor(found * 100 / objects.astype(real)) + 1
                reached[:-1] -= reached[1:].copy()
                result[threshold] = np.einsum("ij,ij->j", precision, reached) / len(_RECALLS)
        sure = slice(self._sure_matched)
        hits = self._found[sure].astype(real) @ own[sure]
        kept = drawn[:, : self._sure].sum(axis=1) - self._ignored[0, sure].astype(real) @ own[sure]
        result[THRESHOLDS:-1] = hits / np.maximum(kept, 1), hits / objects, self._iou[sure] @ own[sure], hits
        return result
