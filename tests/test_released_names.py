"""Programs written from the manual of 0.1.0 still import."""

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
