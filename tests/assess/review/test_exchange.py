import json
import shutil
from pathlib import Path

import pytest

from mircaps_assess.review import export_ratings, merge_ratings, open_study, review_report
from mircaps_core.errors import MircapsError
from tests.assess.review.rating import rate
from tests.builders import mircaps


@pytest.fixture
def machine(two_streets, tmp_path):
    return lambda name: shutil.copytree(two_streets, tmp_path / name)


def test_a_study_goes_to_other_machines_and_their_ratings_come_back(streets, machine):
    study = open_study(seed=7, per_source=2)
    export_ratings(study, "study.json")
    for name, answer in (("A", 1), ("B", 0)):
        root = machine(name)
        assert merge_ratings("study.json", root).sample_adopted
        rate(open_study(root), name, [[answer] * 8] * 8)
        assert export_ratings(open_study(root), f"{name}.json") == 64

    first, again = merge_ratings(["A.json", "B.json"]), merge_ratings(["B.json", "A.json"])

    assert (first.new, first.raters, again.new, again.known) == (128, ["A", "B"], 0, 128)
    assert review_report(study).results.people["region"].scores.percent_yes == [50] * 9
    assert "street called" not in Path("A.json").read_text()


def test_the_later_answer_wins_in_any_order_of_merging(streets, machine):
    study = open_study()
    rate(study, "A", [[1, 1, 1]])
    export_ratings(study, "old.json")
    rate(study, "A", [[0, None]])
    export_ratings(study, "new.json")

    for name, files in (("one", ["old.json", "new.json"]), ("other", ["new.json", "old.json"])):
        root = machine(name)
        *_, merged = (merge_ratings(file, root) for file in files)
        assert merged.replaced + merged.outdated == 0, "a correction is no clash of names"
        assert review_report(open_study(root)).results.people["image"].scores.percent_yes[:3] == [0, None, 100]


def test_two_people_under_one_name_are_a_clash(streets, machine):
    for name, answer in (("one", 1), ("other", 0)):
        rate(study := open_study(machine(name)), "Kim", [[answer, 1]])
        export_ratings(study, f"{name}.json")

    merged = merge_ratings(["one.json", "other.json"])

    assert (merged.new, merged.known, merged.corrected, merged.replaced + merged.outdated) == (2, 1, 0, 1)


def test_files_of_different_samples_are_refused_in_any_order(streets, machine):
    for seed in (1, 2):
        rate(study := open_study(machine(f"rater{seed}"), seed=seed, per_source=2), f"R{seed}", [[1]])
        export_ratings(study, f"{seed}.json")

    for files in (["1.json", "2.json"], ["2.json", "1.json"]):
        with pytest.raises(MircapsError, match="another sample"):
            merge_ratings(files)
    assert not (streets / "ratings").exists()

    own = open_study(seed=3, per_source=2).sample
    with pytest.raises(MircapsError, match="another sample than this folder"):
        merge_ratings("1.json")
    assert open_study().sample == own
    assert merge_ratings("1.json", redraw=True).sample_adopted
    assert open_study().sample.seed == 1


def test_a_file_of_a_smaller_sample_is_a_part_of_the_larger_study(streets, machine):
    for size in (1, 3):
        rate(study := open_study(machine(f"rater{size}"), per_source=size), "kim" if size > 1 else "Kim", [[1] * size])
        export_ratings(study, f"{size}.json")

    results = []
    for files in (["1.json", "3.json"], ["3.json", "1.json"]):
        merge_ratings(files, root := machine(files[0] + " first"))
        results.append(review_report(open_study(root)).results)

    assert results[0] == results[1]
    assert results[0].people["image"].items == 6


def test_an_export_for_one_rater_holds_nobody_elses_answers(streets):
    for name in ("Ann", "Bob"):
        rate(open_study(), name, [[1, 0]])

    mircaps("review", "--export", "ann.json", "--rater", "ann")

    assert [each["rater"] for each in json.loads(Path("ann.json").read_text())["ratings"]] == ["Ann", "Ann"]
    with pytest.raises(MircapsError, match="Nobody named 'an'"):
        export_ratings(open_study(), "an.json", raters="an")


@pytest.mark.parametrize(
    "content", [b"", b"rater,answer\n", b"\xff\xfe{", b"[" * 9999, b'{"mircaps_ratings_format":2}']
)
def test_one_bad_file_stops_the_whole_merge(streets, machine, content):
    study = open_study(machine("other"))
    rate(study, "A", [[1]])
    export_ratings(study, "good.json")
    Path("bad.json").write_bytes(content)

    with pytest.raises(MircapsError, match=r"bad\.json is not a file of ratings"):
        merge_ratings(["good.json", "bad.json"])
    assert not (streets / "ratings").exists()


def test_export_overwrites_nothing_that_would_be_lost(streets, machine):
    other = open_study(machine("other"))
    rate(other, "B", [[1]])
    export_ratings(other, "theirs.json")

    with pytest.raises(MircapsError, match="Merge it first"):
        export_ratings(open_study(), "theirs.json")
    with pytest.raises(MircapsError, match="left alone"):
        export_ratings(open_study(), streets / "manifest.json")
    merge_ratings("theirs.json")
    assert export_ratings(open_study(), "theirs.json") == 1
