"""`mircaps eval grounded`: DenseWorld's Table 3, computed as GLaMM's evaluation does, quirks included."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from mircaps_assess.evaluation.caption_truth import CAPTIONS_SHAPE, CocoCaptions
from mircaps_assess.evaluation.captions import open_encoder, word_measures
from mircaps_assess.evaluation.detection import INSTANCES_SHAPE, CocoInstances, in_coco_order
from mircaps_assess.evaluation.files import Id, Rows, read_object, read_records
from mircaps_assess.evaluation.precision import Objects, detection_measure, match
from mircaps_assess.evaluation.result import USUAL, Evaluation, Measure, Scoring, Statistic, evaluation, mean, summed
from mircaps_assess.evaluation.shapes import GivenRle, mask_ious, rle_of, size_of
from mircaps_core.arguments import File
from mircaps_core.boxes import Floats
from mircaps_core.chosen import LEAKING, coco_id
from mircaps_core.columns import Indices
from mircaps_core.errors import MircapsError
from mircaps_core.masks import Rle
from mircaps_core.schemas import GROUNDED
from mircaps_core.targets import masked_phrases

PHRASE_MODEL = "google-bert/bert-base-uncased"

_SHAPE = '{"image_id": 1, "caption": "...", "phrases": ["..."], "pred_masks": [RLE]} for each image'
_LEAST_IOU = _LEAST_SIMILARITY = 0.5


class _PredictedScene(msgspec.Struct, gc=False):
    image_id: Id
    caption: str
    phrases: list[str]
    pred_masks: list[GivenRle]


class _Scene(NamedTuple):
    captions: list[str]
    phrases: list[str]
    masks: list[Rle]


class _Pair(NamedTuple):
    truth: int
    predicted: int
    iou: float


def evaluate_grounded(
    predictions: File, scoring: Scoring = USUAL, *, reference_masks: File | None = None, text_model: str | None = None
) -> Evaluation:
    """Score GLaMM's folder of predictions, or a list of them. An image without one counts as described by nothing.

    Args:
        reference_masks: GLaMM's mask ground truth; by default the one named like `scoring.references`, the captions.
        text_model: Compares phrases for Recall; by default BERT-base, as in GLaMM.
    """
    left_out, notes = Counter[str](), list[str]()
    if scoring.references is None:
        if reference_masks is not None:
            raise MircapsError("--reference-masks goes with the captions of the same images. Add --references.")
        rows, truth, sources = _truth_in_dataset(scoring, left_out)
    else:
        rows, truth, sources = _truth_in_files(scoring.references, reference_masks)
    systems = [_read(predictions, rows, truth, left_out)]
    systems += [] if scoring.baseline is None else [_read(scoring.baseline, rows, truth, Counter())]
    images, references = np.arange(len(truth)), [scene.captions for scene in truth]
    captions = [[scene.captions[0] for scene in system] for system in systems]
    measures = word_measures(captions, references, images, ["cider", "meteor"], notes)
    for own, system in zip(measures, systems, strict=True):
        pairs = [_greedy_pairs(mask_ious(a.masks, b.masks)) for a, b in zip(truth, system, strict=True)]
        mean_ious = np.array([np.mean([pair.iou for pair in found] or 0) for found in pairs])
        recalled = _recalled(truth, system, pairs, text_model or PHRASE_MODEL, scoring.device)
        counts = np.column_stack([recalled, [len(scene.phrases) for scene in truth]])
        recall = summed(counts, images, lambda found, phrases: {"Recall": found / phrases})
        own += [_ap50(truth, system), mean("mIoU", mean_ious, images), recall]
    return evaluation("grounded", measures, sources, scoring, left_out, notes)


def _ap50(truth: Sequence[_Scene], system: Sequence[_Scene]) -> Measure:
    """Every mask has one category and one score, so their order decides."""

    def objects(scenes: Sequence[_Scene]) -> Objects:
        image = np.repeat(np.arange(len(scenes)), [len(scene.masks) for scene in scenes])
        count, shapes = len(image), [mask for scene in scenes for mask in scene.masks]
        return Objects(image, image * 0, np.zeros((count, 4)), np.ones(count), np.zeros(count, bool), shapes)

    known = objects(truth)
    measure = detection_measure(known, match(known, objects(system), len(truth)), len(truth), 0)

    def within(chosen: Indices) -> Statistic:
        statistic = measure(chosen)
        return lambda weights: {"AP50": statistic(weights).get("mAP@50", np.full(len(weights), np.nan))}

    return within


def _greedy_pairs(ious: Floats) -> list[_Pair]:
    """The best remaining pair, again and again, while any overlaps."""
    pairs = []
    while ious.size and ious.max() > 0:
        row, column = divmod(int(ious.argmax()), ious.shape[1])
        pairs.append(_Pair(row, column, float(ious[row, column])))
        ious[row], ious[:, column] = 0, 0
    return pairs


def _recalled(
    truth: Sequence[_Scene], system: Sequence[_Scene], pairs: Sequence[list[_Pair]], model: str, device: str | None
) -> list[int]:
    """The first pair that fails either test ends an image's matching, even if later ones would pass."""
    worded = [
        [(known.phrases[pair.truth], scene.phrases[pair.predicted]) for pair in own if pair.iou >= _LEAST_IOU]
        # GLaMM finds nothing in an image whose phrases and masks do not pair up.
        if all(pair.predicted < len(scene.phrases) for pair in own if pair.iou >= _LEAST_IOU)
        else []
        for known, scene, own in zip(truth, system, pairs, strict=True)
    ]
    unlike = set()
    if different := list({pair for own in worded for pair in own if pair[0] != pair[1]}):
        encoder = open_encoder(model, device, tuned_layer=False)
        from mircaps_assess.evaluation.bert import phrase_similarities

        similarities = phrase_similarities(encoder, different)
        unlike = {pair for pair, cosine in zip(different, similarities, strict=True) if cosine < _LEAST_SIMILARITY}
    return [next((at for at, pair in enumerate(own) if pair in unlike), len(own)) for own in worded]


def _read(file: File, rows: Rows, truth: Sequence[_Scene], left_out: Counter[str]) -> list[_Scene]:
    records = read_records(file, _PredictedScene, _SHAPE)
    found = rows.one_each([each.image_id for each in records], records, file, left_out)
    left_out["images without a prediction, scored as described by nothing"] += len(truth) - len(found)
    scenes = [_Scene([""], [], [])] * len(truth)
    for at, each in found.items():
        size = size_of(truth[at].masks[0]) if truth[at].masks else None
        scenes[at] = _Scene([each.caption], each.phrases, [rle_of(m, size, rows.ids[at]) for m in each.pred_masks])
    return scenes


def _truth_in_dataset(scoring: Scoring, left_out: Counter[str]) -> tuple[Rows, list[_Scene], list[str]]:
    chosen, scenes = scoring.rows(GROUNDED.name), {}
    for part in chosen.parts(["image_id", "caption", "spans", "objects"]):
        for row in part.rows.to_pylist():
            if phrases := masked_phrases(row):
                words = [row["caption"][start:end] for start, end, _ in phrases]
                scenes[row["image_id"]] = _Scene([row["caption"]], words, [mask for *_, mask in phrases])
            else:
                left_out["images left out: no phrase has a mask"] += 1
    if not scenes:
        raise MircapsError("No chosen image has masks to score against. Run `mircaps ground`, or give --references.")
    left_out[f"images {LEAKING}"] += chosen.leaking
    ids = sorted(scenes, key=coco_id)
    return Rows.of_dataset(ids), [scenes[each] for each in ids], [each.partition("/")[0] for each in ids]


def _truth_in_files(captions_file: File, masks_file: File | None) -> tuple[Rows, list[_Scene], list[str]]:
    path = Path(captions_file)
    if masks_file is None and "caption_gt" not in path.name:
        raise MircapsError(f"{path.name} is not named as GLaMM's captions are. Give its masks as --reference-masks.")
    masks_file = masks_file or path.with_name(path.name.replace("caption_gt", "mask_gt"))
    captions = read_object(captions_file, CocoCaptions, CAPTIONS_SHAPE)
    images = in_coco_order(captions.images)
    rows, scenes = Rows.of_coco(images, captions_file), [_Scene([], [], []) for _ in images]
    for each, at in zip(captions.annotations, rows.places([e.image_id for e in captions.annotations]), strict=True):
        if at >= 0:
            scenes[at].phrases.extend([] if scenes[at].captions else each.labels or [])
            scenes[at].captions.append(each.caption)
    regions = read_object(masks_file, CocoInstances, INSTANCES_SHAPE).annotations
    for region, at in zip(regions, rows.places([region.image_id for region in regions]), strict=True):
        if at >= 0:
            size = size_of(scenes[at].masks[0]) if scenes[at].masks else None
            scenes[at].masks.append(rle_of(region.shape(), size, rows.ids[at]))
    if not scenes or any(not scene.captions or len(scene.phrases) != len(scene.masks) for scene in scenes):
        raise MircapsError(
            f"{captions_file} must list its `images`, each with a caption whose `labels` are as many as its masks in "
            f"{masks_file}. Check that the two belong together."
        )
    return rows, scenes, [image.source for image in images]
