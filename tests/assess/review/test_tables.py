import csv
import json

import numpy as np
import pytest

from mircaps_assess.review import open_study, review_report
from mircaps_assess.review.answers import PAPER_KAPPA
from mircaps_assess.review.tables import band, fleiss_kappa
from mircaps_core.errors import MircapsError
from tests.assess.review.rating import rate
from tests.builders import mircaps


@pytest.fixture(scope="module")
def statsmodels():
    return pytest.importorskip("statsmodels.stats.inter_rater")


def test_kappa_equals_statsmodels(statsmodels):
    chance = np.random.default_rng(0)
    for _ in range(200):
        shares = chance.dirichlet(np.ones(chance.integers(2, 5)), chance.integers(20, 60))
        counts = chance.multinomial(chance.integers(2, 7), shares)
        assert fleiss_kappa(counts) == pytest.approx(statsmodels.fleiss_kappa(counts), abs=1e-12)


def test_bands_are_those_of_the_papers_table_6():
    expected = "slight fair moderate substantial substantial fair substantial fair moderate"

    assert " ".join(map(band, PAPER_KAPPA["image"])) == expected
    assert [band(kappa) for kappa in (-0.3, 0, 0.01, 0.2, 0.21, 0.8, 0.81)] == [
        "poor", "poor", "slight", "slight", "fair", "substantial", "almost perfect",
    ]  # fmt: skip


def test_tables_follow_the_papers_equations_and_leave_models_out(streets, statsmodels):
    study = open_study()
    answers = np.random.default_rng(1).random((3, len(study.items), 8)) < 0.6
    for name, own in zip("ABC", answers, strict=True):
        rate(study, name, own)
    rate(study, "model:m", answers.sum(axis=0) >= 2, by_model=True)

    results = review_report(study).results

    for level, table in results.people.items():
        own = answers[:, [item.level == level for item in study.items]]
        kappas = [statsmodels.fleiss_kappa(statsmodels.aggregate_raters(each)[0]) for each in own.T.astype(int)]
        assert table.scores.percent_yes == pytest.approx([*own.mean(axis=(0, 1)) * 100, own.mean() * 100])
        assert table.raters["B"].percent_yes[:8] == pytest.approx(own[1].mean(axis=0) * 100)
        assert [row.kappa for row in table.agreement] == pytest.approx([*kappas, np.mean(kappas)])
        assert list(table.raters) == ["A", "B", "C"]
        assert results.model_labelled["model:m"][level].like_people.percent_yes == [100] * 9
    assert list(results.people) == ["image", "region"]


def test_kappa_is_of_those_who_are_far_enough_and_the_rest_are_named(streets):
    study = open_study()
    rate(study, "Kim", [[1] * 8, [0] * 8] * 4)
    rate(study, "B", [[1] * 8, [0] * 8] * 4)
    rate(study, "stray", [[1, None]])
    rate(study, "kim", [[1] * 8])

    everyone, chosen = (review_report(study, raters=names).results for names in (None, ["KIM", "b"]))

    assert everyone.people["image"].agreement == chosen.people["image"].agreement
    assert "Kappa is of B, Kim. Not far enough: stray." in everyone.notes[-1]
    assert review_report(study, raters=["b", "stray"]).results.people["image"].agreement[0].items == 1
    assert {(row.items, row.kappa, row.band) for row in chosen.people["image"].agreement} == {(4, 1, "almost perfect")}
    assert chosen.left_out == {"by other raters": 1}
    with pytest.raises(MircapsError, match="Nobody named 'typo'"):
        review_report(study, raters="typo")


def test_once_two_have_finished_kappa_is_theirs(streets):
    study = open_study(per_source=2)
    for name, items in (("A", 8), ("B", 8), ("C", 7)):
        rate(study, name, ([[1] * 8] * 4 + [[0] * 8] * 4)[:items])

    results = review_report(study).results

    assert results.kappa_raters == ["A", "B"]
    assert {row.items for level in results.people.values() for row in level.agreement} == {4}


def test_the_command_prints_the_tables_and_names_stay_text_in_its_files(streets):
    study = open_study()
    for name in ("=1+1", "<b>B</b>"):
        rate(study, name, [[1, 0] * 4] * 4)

    printed = mircaps("review", "--report").stdout

    assert all(f"Table {number}:" in printed for number in (5, 6, 13, 14))
    report = streets / "ratings" / "report"
    assert json.loads((report / "results.json").read_text())["people"]["image"]["scores"]["percent_yes"][-1] == 50
    assert "&lt;b&gt;B" in (report / "report.html").read_text()
    with (report / "answers.csv").open() as file:
        assert {row["rater"] for row in csv.DictReader(file)} == {"'=1+1", "<b>B</b>"}
