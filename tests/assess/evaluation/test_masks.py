"""Grounded captions and referring segmentation."""

import json
import re

import pytest
from typer.testing import CliRunner

from mircaps_assess.evaluation import Scoring, evaluate_grounded, evaluate_referring
from mircaps_card.exports import export
from mircaps_cli.main import app
from mircaps_core.chosen import Filters
from mircaps_core.errors import MircapsError
from tests.builders import write
from tests.grounded_streets import box_mask, stored_rows


def bar(x, width):
    return box_mask((x, 0, width, 10))


def test_grounded_scores_keep_glamms_quirks(saved, tiny_bert):
    images = [{"id": name} for name in "abc"]
    captions = [{"image_id": name, "caption": "A red car.", "labels": ["a red car"] * 2} for name in "abc"]
    regions = [{"image_id": name, "segmentation": bar(x, 10)} for name in "abc" for x in (0, 20)]
    said = [
        # A surplus mask costs mIoU nothing, and a like phrase counts.
        {"image_id": "a", "phrases": ["a car", "sky", "a red car"], "pred_masks": [bar(0, 10), bar(50, 5), bar(20, 4)]},
        # The best pair's phrase is wrong, which ends the matching before the second.
        {"image_id": "b", "phrases": ["blue sky " * 4, "a red car"], "pred_masks": [bar(0, 10), bar(20, 8)]},
    ]
    scoring = Scoring(references=saved({"images": images, "annotations": captions}))

    result = evaluate_grounded(
        saved([each | {"caption": "A car."} for each in said]),
        scoring,
        reference_masks=saved({"images": images, "annotations": regions}),
        text_model=tiny_bert,
    )

    scores = result.overall.scores
    assert scores["mIoU"] == pytest.approx((0.7 + 0.9 + 0) / 3)
    assert scores["Recall"] == pytest.approx(1 / 6)
    # In order: hit, miss, miss, hit, hit. Precision is 1 up to a recall of 1/6, then 3/5 up to 1/2.
    assert scores["AP50"] == pytest.approx((17 + 34 * 3 / 5) / 101)


def test_the_glamm_export_is_the_same_truth_as_the_dataset(streets, saved, tmp_path):
    out = export("glamm", tmp_path / "out", Filters(streets)).directory
    for scene in json.loads((out / "test.json").read_text()):
        found = {"phrases": [phrase.strip() for phrase in scene["groundings"]], "caption": scene["caption"]}
        found["pred_masks"] = [grounding["rle_masks"][0] for grounding in scene["groundings"].values()]
        write(tmp_path / "said", {f"{scene['id']}.json": json.dumps({"image_id": scene["id"], **found})})

    by_rows = evaluate_grounded(tmp_path / "said", Scoring(filters=Filters(streets)))
    by_files = evaluate_grounded(tmp_path / "said", Scoring(references=out / "test_gcg_coco_caption_gt.json"))

    assert by_rows.by_source == by_files.by_source
    assert [by_rows.overall.scores[name] for name in ("METEOR", "AP50", "mIoU", "Recall")] == pytest.approx([1] * 4)
    referring = evaluate_referring(out / "test_referring.json", Scoring(filters=Filters(streets)))
    assert referring.by_source["street"].scores == {"cIoU": 1, "gIoU": 1}


def test_ciou_weighs_by_area_and_a_missing_mask_is_empty(saved):
    truth = saved([{"region_id": n, "segmentation": bar(0, width)} for n, width in enumerate((80, 10, 10))])
    said = [
        {"region_id": 0, "segmentation": [[0, 0, 80, 0, 80, 10, 0, 10]]},
        {"region_id": 1, "segmentation": bar(5, 10)},
    ]

    scores = evaluate_referring(saved(said), Scoring(references=truth)).overall.scores

    assert scores == pytest.approx({"cIoU": 85 / 105, "gIoU": (1 + 1 / 3) / 3})


def test_a_mask_of_another_size_is_refused(saved):
    truth = saved([{"region_id": 1, "segmentation": bar(0, 10)}])
    said = saved([{"region_id": 1, "segmentation": box_mask((0, 0, 5, 5), (48, 32))}])

    with pytest.raises(MircapsError, match="48 by 32 pixels, and its image 96 by 64"):
        evaluate_referring(said, Scoring(references=truth))


def test_the_commands_print_scores_and_what_was_missing(streets, saved):
    row = next(row for row in stored_rows(streets, "grounded") if row["split"] == "test" and row["source"] == "street")
    objects = row["objects"]
    mask = saved([{"region_id": objects["region_id"][0], "segmentation": objects["mask"][0]}])
    scene = saved([{"image_id": row["image_id"], "caption": row["caption"], "phrases": [], "pred_masks": []}])

    for task, file, score in (("referring", mask, "cIoU"), ("grounded", scene, "AP50")):
        said = CliRunner().invoke(app, ["eval", task, str(file), "--root", str(streets), "--baseline", str(file)])

        assert re.search(rf"{score} +0\.\d{{4}} .*gain \+0\.0000", said.stdout), said.output
        assert "without a prediction" in said.stdout
