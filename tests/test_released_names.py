"""Programs written from the manual of 0.1.0 still run."""

import inspect
import pkgutil

import pytest

DOCUMENTED = {
    "mircaps": "MIRCaps MircapsError load_dataset show",
    "mircaps_assess": "assess",
    "mircaps_assess.clip": "PictureFile find_model open_scorer",
    "mircaps_assess.evaluation": "Scoring evaluate_captions",
    "mircaps_assess.pixels.batch": "measure_pictures",
    "mircaps_assess.review": "export_ratings judge merge_ratings open_study review review_report",
    "mircaps_assess.view": "save_html view",
    "mircaps_build": "ModelOptions caption ground use_caption_set",
    "mircaps_build.engines": "Job Request YesNo default_model open_engine",
    "mircaps_build.labellers": "train_drc train_scm",
    "mircaps_build.training": "Training run.train train_captioner train_detector",
    "mircaps_build.verification": "chair",
    "mircaps_card": "publish exports.export",
    "mircaps_cli.demo": "demo",
    "mircaps_core": "assessment chosen.Filters",
    "mircaps_core.folder": "clean.clean clean.remove commit.commit commit.open_folder commit.writing verify.verify",
    "mircaps_core.masks": "decode",
    "mircaps_core.spans": "from_denseworld from_glamm glamm_masks to_denseworld to_glamm",
    "mircaps_fetch": "FetchIncomplete add add_captions check_sources fetch hosts.Http list_sources",
    "mircaps_fetch.sources": "declaration.Route declaration.Source reading.yolo_reader",
}


@pytest.mark.parametrize("home", DOCUMENTED)
def test_documented_names_stay_where_they_were(home):
    assert all(pkgutil.resolve_name(f"{home}.{name}") for name in DOCUMENTED[home].split())


@pytest.mark.parametrize(
    ("name", "positional", "keywords"),
    [
        ("mircaps_assess.assess", 1, "sample"),
        ("mircaps_assess.evaluation.Scoring", 0, "references"),
        ("mircaps_assess.evaluation.evaluate_captions", 2, ""),
        ("mircaps_assess.review.export_ratings", 2, ""),
        ("mircaps_assess.review.judge", 2, ""),
        ("mircaps_assess.review.merge_ratings", 1, ""),
        ("mircaps_assess.review.open_study", 0, "seed per_source"),
        ("mircaps_assess.review.review", 1, ""),
        ("mircaps_assess.review.review_report", 1, ""),
        ("mircaps_assess.view.save_html", 1, "categories sample"),
        ("mircaps_assess.view.view", 0, ""),
        ("mircaps_build.ModelOptions", 0, "endpoint"),
        ("mircaps_build.caption", 0, "sources level limit ray"),
        ("mircaps_build.training.Training", 0, "out steps"),
        ("mircaps_build.training.train_captioner", 1, ""),
        ("mircaps_build.use_caption_set", 2, ""),
        ("mircaps_card.exports.export", 3, ""),
        ("mircaps_card.publish", 2, ""),
        ("mircaps_core.chosen.Filters", 0, "license"),
        ("mircaps_core.folder.commit.commit", 1, ""),
        ("mircaps_fetch.add", 2, "captions region_captions license"),
        ("mircaps_fetch.check_sources", 1, ""),
        ("mircaps_fetch.fetch", 1, "accept_license"),
        ("mircaps_fetch.list_sources", 1, ""),
    ],
)
def test_documented_calls_still_fit(name, positional, keywords):
    assert inspect.signature(pkgutil.resolve_name(name)).bind(*[None] * positional, **dict.fromkeys(keywords.split()))
