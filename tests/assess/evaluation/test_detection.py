import json

import numpy as np
import pytest

from mircaps_assess.evaluation import Scoring, evaluate_detection
from mircaps_assess.evaluation.precision import Objects, detection_measure, match
from mircaps_card.exports import export
from mircaps_core.chosen import Filters, coco_id
from mircaps_core.errors import MircapsError
from tests.grounded_streets import stored_rows

NAMES = {"mAP@50:95": "AP", "mAP@50": "AP50", "mAP@75": "AP75"}


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_cocos_example_scores_as_in_pycocotools(shared_data, kind):
    data = shared_data / "metrics/detection"
    scoring = Scoring(references=data / "instances_val2014_100.json", resamples=100)

    result = evaluate_detection(data / f"instances_val2014_fake{kind}100_results.json", scoring, masks=kind == "segm")

    expected = json.loads((data / "expected.json").read_text())[kind]
    for ours, theirs in NAMES.items():
        assert result.overall.scores[ours] == pytest.approx(expected[theirs], abs=1e-12)
        assert result.overall.intervals[ours][0] < expected[theirs] < result.overall.intervals[ours][1]


def test_the_dataset_scores_as_its_export_does_in_pycocotools(streets, saved, tmp_path):
    """With tied scores, and over 100 predictions of one category in an image."""
    coco, cocoeval = pytest.importorskip("pycocotools.coco"), pytest.importorskip("pycocotools.cocoeval")
    export("coco", tmp_path / "out", Filters(streets))
    truth, chance = coco.COCO(tmp_path / "out/annotations/instances_train.json"), np.random.default_rng(0)
    said = [
        {"image_id": each["image_id"], "category_id": each["category_id"], "score": round(chance.random(), 1)}
        | {"bbox": (each["bbox"] + chance.normal(0, 2, 4)).tolist()}
        for at, each in enumerate(truth.anns.values())
        for _ in range(3 if at else 150)
    ]

    result = evaluate_detection(saved(said), Scoring(filters=Filters(streets), splits=("train",), resamples=0))

    for source, scores in {None: result.overall, **result.by_source}.items():
        theirs = cocoeval.COCOeval(truth, truth.loadRes(said), "bbox")
        theirs.params.imgIds = [number for number, image in truth.imgs.items() if source in (None, image["source"])]
        theirs.evaluate(), theirs.accumulate(), theirs.summarize()
        assert [scores.scores[name] for name in NAMES] == pytest.approx(theirs.stats[:3], abs=1e-12)
    assert list(result.by_source) == ["street", "yard"]


def test_a_category_that_a_source_never_labels_is_not_held_against_a_model(streets, saved):
    rows = [row for row in stored_rows(streets) if row["split"] == "train"]
    box = {"bbox": [8, 8, 24, 16], "score": 0.9}
    cars = saved([{"image_id": row["image_id"], "category": "Taxi", **box} for row in rows])
    scoring = Scoring(filters=Filters(streets), splits=("train",), resamples=0)

    fair, strict = (evaluate_detection(cars, scoring, strict=strict) for strict in (False, True))

    assert fair.overall.scores["mAP@50"] == pytest.approx(1 / 3)  # the dog is model-labelled, so no truth
    assert strict.overall.scores["mAP@50"] < 0.3
    assert list(fair.left_out.values()) == [sum(row["source"] == "yard" for row in rows)]


def test_precision_recall_and_iou_are_taken_at_the_best_cut(saved):
    boxes = [{"image_id": 1, "category_id": 1, "bbox": [20 * n, 0, 10, 10]} for n in range(4)]
    truth = saved({"images": [{"id": 1}], "categories": [{"id": 1}], "annotations": boxes})
    found = [(0, 10, 0.9), (100, 10, 0.8), (20, 6, 0.7), *((100, 10, 0.6),) * 6, (40, 10, 0.1)]
    said = saved([boxes[0] | {"bbox": [x, 0, width, 10], "score": score} for x, width, score in found])

    for confidence, expected in ((None, [2 / 3, 2 / 4, 0.8]), (0.05, [3 / 10, 3 / 4, 2.6 / 3])):
        scores = evaluate_detection(said, Scoring(references=truth), confidence=confidence).overall.scores
        assert [scores[name] for name in ("precision", "recall", "IoU")] == pytest.approx(expected)
    assert evaluate_detection(saved([]), Scoring(references=truth)).overall.scores["mAP@50"] == 0


def test_a_folder_of_text_predictions_is_refused_and_not_scored_as_none(streets, tmp_path):
    (tmp_path / "p0.txt").write_text("7 0.2 0.25 0.25 0.25 0.9")

    with pytest.raises(MircapsError, match=r"holds no \.json file"):
        evaluate_detection(tmp_path, Scoring(filters=Filters(streets), splits=("train",)))


def test_a_resample_scores_as_the_images_repeated_would():
    chance = np.random.default_rng(1)
    bbox = chance.uniform(20, 60, (90, 4))
    truth = Objects(np.arange(90) % 9, chance.integers(0, 2, 90), bbox, np.ones(90), chance.random(90) < 0.1)
    near = truth.take(chance.integers(0, 90, 300))
    said = Objects(near.image, near.category, near.bbox + chance.normal(0, 3, (300, 4)), chance.random(300), near.crowd)
    drawn = chance.integers(0, 9, 9)

    def scores(truth, said, weights):
        return detection_measure(truth, match(truth, said, 9), 9, 0.5)(np.arange(9))(np.array(weights, np.uint8))

    def repeated(objects):
        places, images = np.nonzero(objects.image[:, None] == drawn)
        own = objects.take(places)
        return Objects(images, own.category, own.bbox, own.score, own.crowd)

    resampled = scores(truth, said, [np.bincount(drawn, minlength=9)] * 2)
    for name, value in scores(repeated(truth), repeated(said), [[1] * 9]).items():
        assert resampled[name] == pytest.approx([value[0]] * 2, abs=1e-3), name


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"category_id": 0}, "from 1 as in its coco export"),
        ({"score": None}, "no `score`"),
        ({"bbox": None}, "no `bbox`"),
    ],
)
def test_unusable_predictions_are_refused_with_the_cause(streets, saved, change, message):
    row = next(row for row in stored_rows(streets) if row["split"] == "train" and row["source"] == "street")
    said = {"image_id": coco_id(row["image_id"]), "category_id": 1, "bbox": [1, 1, 5, 5], "score": 1} | change

    with pytest.raises(MircapsError, match=message):
        evaluate_detection(saved([said]), Scoring(filters=Filters(streets), splits=("train",)))


@pytest.mark.parametrize("confidence", [float("nan"), float("inf"), 50])
def test_a_confidence_that_no_score_can_reach_is_refused(saved, confidence):
    box = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 9, 9], "score": 0.9}
    truth = saved({"images": [{"id": 1}], "annotations": [box], "categories": [{"id": 1}]})

    with pytest.raises(MircapsError, match="--confidence cannot be"):
        evaluate_detection(saved([box]), Scoring(references=truth), confidence=confidence)
