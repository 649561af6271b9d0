"""`mircaps eval referring`: the cumulative IoU of DenseWorld's Table 2."""

from collections import Counter
from typing import NamedTuple

import msgspec
import numpy as np

from mircaps_assess.evaluation.files import Id, Rows, read_records
from mircaps_assess.evaluation.result import USUAL, Evaluation, Measure, Scoring, evaluation, mean, summed
from mircaps_assess.evaluation.shapes import Segmentation, rle_of, size_of
from mircaps_core import masks
from mircaps_core.arguments import File
from mircaps_core.chosen import AMBIGUOUS, LEAKING
from mircaps_core.columns import Indices
from mircaps_core.errors import MircapsError
from mircaps_core.schemas import GROUNDED
from mircaps_core.targets import referring_objects

_SHAPE = '[{"region_id": "...", "segmentation": RLE}]'


class _ReferringRecord(msgspec.Struct, gc=False):
    region_id: Id
    segmentation: Segmentation
    image_id: Id = ""
    source: str = ""


class _Target(NamedTuple):
    region_id: str
    image: str
    source: str
    mask: masks.Rle


def evaluate_referring(predictions: File, scoring: Scoring = USUAL) -> Evaluation:
    """cIoU is all intersections over all unions, and gIoU the mean IoU. A missing prediction is an empty mask."""
    left_out = Counter[str]()
    targets = _in_file(scoring.references) if scoring.references else _in_dataset(scoring, left_out)
    if not targets:
        raise MircapsError("There is no described mask to score against. Run `mircaps ground`, or check --references.")
    _, first, images = np.unique([target.image for target in targets], return_index=True, return_inverse=True)
    systems = [_measures(predictions, targets, images, left_out)]
    systems += [] if scoring.baseline is None else [_measures(scoring.baseline, targets, images, Counter())]
    return evaluation("referring", systems, [targets[at].source for at in first], scoring, left_out, [])


def _measures(file: File, targets: list[_Target], images: Indices, left_out: Counter[str]) -> list[Measure]:
    records, rows = read_records(file, _ReferringRecord, _SHAPE), Rows([target.region_id for target in targets])
    found = rows.one_each([each.region_id for each in records], records, file, left_out)
    left_out["expressions without a prediction, scored as an empty mask"] += len(targets) - len(found)
    areas = np.zeros((len(targets), 2))
    for at, target in enumerate(targets):
        wanted, given = masks.edges_of(target.mask), np.empty(0, np.int64)
        if at in found:
            given = masks.edges_of(rle_of(found[at].segmentation, size_of(target.mask), target.region_id))
        shared = masks.pixels_shared(wanted, given)
        areas[at] = shared, masks.pixels_in(wanted) + masks.pixels_in(given) - shared
    # Nothing predicted where nothing is meant is right.
    ious = np.where(areas[:, 1] > 0, areas[:, 0] / np.maximum(areas[:, 1], 1), 1)
    return [summed(areas, images, lambda shared, union: {"cIoU": shared / union}), mean("gIoU", ious, images)]


def _in_file(file: File) -> list[_Target]:
    targets = []
    for each in read_records(file, _ReferringRecord, _SHAPE):
        name = str(each.region_id)
        image = name if each.image_id == "" else str(each.image_id)
        targets.append(_Target(name, image, each.source, rle_of(each.segmentation, None, name)))
    if len({target.region_id for target in targets}) < len(targets):
        raise MircapsError(f"{file} gives one region_id to several records. Give each expression its own.")
    return targets


def _in_dataset(scoring: Scoring, left_out: Counter[str]) -> list[_Target]:
    chosen, targets = scoring.rows(GROUNDED.name), []
    for part in chosen.parts(["image_id", "objects"]):
        for row in part.rows.to_pylist():
            objects, ambiguous = referring_objects(row, chosen.categories)
            left_out[AMBIGUOUS] += ambiguous
            targets += [_Target(region_id, row["image_id"], part.source, mask) for region_id, _, mask in objects]
    left_out[f"images {LEAKING}"] += chosen.leaking
    return targets
