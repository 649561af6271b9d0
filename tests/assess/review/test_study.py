from collections import Counter

import pytest

import mircaps
from mircaps_assess.review import open_study, review_report
from mircaps_core.errors import MircapsError
from mircaps_core.folder.clean import clean, remove
from mircaps_core.folder.ratings import read_ratings
from mircaps_fetch import add
from tests.assess.review.rating import rate
from tests.builders import add_street, street


def drawn(study):
    return [item.rated for item in study.items]


def counted(**options):
    results = review_report(open_study(**options)).results
    return sum(level.scores.answers[-1] for level in results.people.values())


def test_every_source_gives_as_many_and_they_take_turns(streets):
    study = open_study(per_source=8)

    assert Counter((item.level, item.source) for item in study.items) == {
        ("image", "high"): 5, ("image", "low"): 5, ("region", "high"): 8, ("region", "low"): 8,
    }  # fmt: skip
    assert len({(item.level, item.source) for item in study.items[:4]}) == 4
    assert len(set(drawn(study))) == 26
    assert "Images: 5 from each of 2 sources (the smallest has no more; 8 were asked for)" in study.summary()[0]
    for item in study.items:
        assert f" {item.id.split('/')[1].split('#')[0]}." in item.captions[0]


def test_the_seed_alone_chooses_the_sample_and_a_larger_one_holds_the_smaller(streets, tmp_path):
    add_street(tmp_path / "again", "renamed", tmp_path / "elsewhere", count=12)
    small = drawn(open_study(seed=1, per_source=3, sources="high"))

    assert drawn(open_study(tmp_path / "elsewhere", seed=1, per_source=3)) == small
    assert drawn(open_study(per_source=6))[:6] == small
    assert drawn(open_study(seed=2, per_source=3)) != small


def test_the_sample_stays_when_images_and_sources_are_added(streets, tmp_path):
    before = drawn(open_study(per_source=3))
    add_street(tmp_path / "more", "high", count=12, first_seed=100, prefix="r")
    add_street(tmp_path / "new", "new", count=1, first_seed=200)

    assert drawn(open_study()) == drawn(open_study(per_source=3)) == before
    assert "Sources outside the study: new" in open_study().summary()[-1]
    assert {item.source for item in open_study(redraw=True).items} == {"high", "low", "new"}


def test_a_sample_that_people_have_begun_is_replaced_only_on_request(streets):
    rate(open_study(per_source=2), "A", [[1] * 8] * 8)

    with pytest.raises(MircapsError, match="--redraw"):
        open_study(seed=1)
    assert len(open_study(per_source=4, redraw=True).items) == 16
    assert counted() == 64


def test_ratings_survive_remove_clean_and_a_second_add_under_another_name(streets, tmp_path):
    rate(open_study(per_source=2), "A", [[1] * 8] * 8)

    remove("low")
    clean()
    assert counted() == 32
    add_street(tmp_path / "low", "renamed", count=5, first_seed=50, prefix="q")
    assert counted() == 64


def test_a_rated_sample_is_kept_while_none_of_its_images_is_here(streets, tmp_path):
    rate(open_study(per_source=2, sources="low"), "A", [[1] * 8] * 4)

    remove("low")
    with pytest.raises(MircapsError, match="--redraw"):
        open_study()
    add_street(tmp_path / "low", "low", count=5, first_seed=50, prefix="q")
    assert counted() == 32


def test_only_purge_deletes_ratings_and_only_that_sources(streets):
    study = open_study(per_source=2)
    rate(study, "A", [[1] * 8] * 8)
    report = review_report(study).path

    assert remove("low", purge=True).purged_ratings == 32
    assert {each.rated for each in read_ratings(study.folder)} == {i.rated for i in study.items if i.source == "high"}
    assert not report.with_name("answers.csv").exists()


def test_ratings_of_other_captions_are_kept_but_not_counted(tmp_path, root):
    add_street(tmp_path / "a", count=2)
    rate(open_study(), "A", [[1] * 8] * 6)
    (tmp_path / "a" / "captions.csv").write_text("file_name,caption\np0.jpg,Other words.\np1.jpg,A street called p1.")
    files = {"captions": tmp_path / "a" / "captions.csv", "region_captions": tmp_path / "a" / "regions.csv"}
    add(tmp_path / "a", "street", replace=True, **files)

    assert review_report(open_study()).results.left_out == {"about captions other than those now in use": 8}
    add_street(tmp_path / "a", count=2, replace=True)
    assert counted() == 48


def test_an_answer_after_a_torn_line_is_kept(streets):
    study = open_study()
    rate(study, "A", [[1]])
    with (streets / "ratings" / "answers.jsonl").open("ab") as file:
        file.write(b'{"rated":{"sha2')
    rate(study, "B", [[0]])

    assert [rating.rater for rating in read_ratings(study.folder)] == ["A", "B"]


def test_ratings_stay_with_a_nudged_box_and_a_dropped_image_leaves_the_study(streets):
    study = open_study(per_source=1, sources="high")
    rate(study, "A", [[1] * 8] * 2)
    image, region = study.items
    nudged = [region.bbox[0] + 1, *region.bbox[1:]]

    mircaps.edit([{"id": region.id, "field": "bbox", "new": nudged}])
    assert list(open_study().items[1].bbox) == nudged
    assert counted() == 16
    mircaps.edit([{"id": image.id, "field": "drop"}])
    assert image.id not in [item.id for item in open_study().items]


def test_filters_choose_the_sample_and_stay_with_it(streets):
    ids = ["high/p0", "high/p1", "high/p2"]
    study = open_study(ids=ids, categories="car")

    assert sorted(item.id.partition("#")[0] for item in study.items) == sorted(ids * 2)
    assert all("car" in item.captions[0] for item in study.items if item.level == "region")
    assert drawn(open_study()) == drawn(open_study(categories="car")) == drawn(study)
    assert len(open_study(seed=5).items) == 6
    rate(open_study(), "A", [[1]])
    with pytest.raises(MircapsError, match="--redraw"):
        open_study(categories="person")


def test_a_folder_without_captions_says_how_to_get_some(tmp_path, root):
    add(street(tmp_path / "a", count=1), "plain")

    with pytest.raises(MircapsError, match=r"no captions to rate.*mircaps caption"):
        open_study()
