import csv
import json
import shutil

import pytest

import mircaps
from mircaps_assess.review import open_study, review, review_report
from mircaps_assess.review.answers import Answers
from mircaps_core.folder.ratings import PREFERENCE, append_ratings
from tests.assess.review.rating import rate
from tests.assess.review.test_rating_page import press
from tests.assess.view.browser import expect
from tests.assess.view.folders import ask
from tests.builders import add_street, street
from tests.builders import mircaps as command
from tests.standins.chat_server import ChatServer

PAIR = ("imported", "robot")


@pytest.fixture(scope="module")
def captioned(tmp_path_factory):
    """Twelve images and their crops, with imported captions and those of a set that is not in use."""
    directory = tmp_path_factory.mktemp("compared")
    add_street(directory / "in", root=directory / "mircaps", count=12)
    with ChatServer(lambda call: "A car and a person stand in the machine's street.") as server:
        mircaps.caption(endpoint=server.url, set_name="robot", use="off", verify=False, root=directory / "mircaps")
    return directory / "mircaps"


@pytest.fixture
def folder(captioned, root):
    return shutil.copytree(captioned, root)


def vote(study, rater, winners):
    """0 or 1 for the winning set of each of the first items, or "tie"."""
    answers = [
        (item, own if own == "tie" else own == item.first_side) for item, own in zip(study.items, winners, strict=False)
    ]
    append_ratings(study.folder, [Answers([]).new(item.rated, rater, False, PREFERENCE, own) for item, own in answers])


def test_a_rater_chooses_blindly_and_the_win_goes_to_the_set_on_that_side(page, folder):
    study = open_study(compare=PAIR, per_source=2)
    with review(study, rater="A", browser=False) as server:
        page.goto(server.url)
        for number in range(4):
            expect(page.locator("#place")).to_contain_text(f"Item {number + 1}")
            assert not any(name in page.content() for name in PAIR)
            press(page, "r" if "machine" in page.locator("#captions > div").first.inner_text() else "l")
        page.click("text=See the results")
        expect(page.locator("section").first).to_contain_text("imported against robot")

    people = review_report(study).results.comparison.people
    assert [(own.wins, own.ties, own.losses, own.rate) for own in people.values()] == [(2, 0, 0, 1)] * 2


def test_sides_are_shuffled_for_each_item_and_rater_and_stay_put(folder):
    with review(open_study(compare=PAIR), browser=False) as server:
        sessions = [ask(server, "session", rater=name)[1] for name in ("A", "a", "B")]

    first, again, other = (["machine" in item["sides"][0][0] for item in json.loads(own)["items"]] for own in sessions)
    assert first == again != other
    assert 0.2 < sum(first) / len(first) < 0.8


def test_win_rates_count_each_item_once_and_have_wilsons_interval(folder):
    proportion = pytest.importorskip("statsmodels.stats.proportion")
    study = open_study(compare=PAIR, per_source=12)
    images = [item for item in study.items if item.level == "image"]
    only_images = type(study)(study.folder, study.sample, images)
    vote(only_images, "A", [0] * 9 + ["tie", 1, 1])
    vote(only_images, "B", [1])

    report = review_report(study)

    own = report.results.comparison.people["image"]
    assert (own.items, own.wins, own.ties, own.losses, own.rate) == (12, 9, 1, 3, 0.75)
    assert own.interval == pytest.approx(proportion.proportion_confint(9, 12, method="wilson"))
    with report.path.with_name("answers.csv").open() as file:
        assert sorted(row["better"] for row in csv.DictReader(file)) == ["", *["imported"] * 9, *["robot"] * 3]
    assert "75.0%" in command("review", "--compare", *PAIR, "--report").stdout
    assert "25.0%" in command("review", "--compare", *PAIR[::-1], "--report").stdout


def test_it_travels_between_machines_and_leaves_the_other_study_alone(folder, captioned, tmp_path):
    rate(eight := open_study(per_source=2), "A", [[1] * 8])
    mircaps.review(compare=PAIR, per_source=3, export="study.json")
    other = shutil.copytree(captioned, tmp_path / "other")
    vote(mircaps.review(merge="study.json", root=other).study, "B", [1])
    mircaps.review(compare=PAIR, export="b.json", root=other)

    results = mircaps.review(merge="b.json").report.results

    assert (results.comparison.people["image"].losses, results.left_out) == (1, {})
    assert open_study().sample == eight.sample
    assert review_report(open_study()).results.left_out == {}


@pytest.mark.parametrize(("fair", "outcome"), [(True, (1, 0, 0)), (False, (0, 1, 0))])
def test_a_judge_is_asked_both_ways_so_a_liking_for_one_position_is_a_tie(folder, fair, outcome):
    def respond(call):
        return "No" if fair and "machine" in call.prompt.partition("Captions B")[0] else "Yes"

    with ChatServer(respond) as server:
        done = mircaps.review(compare=PAIR, per_source=1, judge="stand-in", endpoint=server.url)

    comparison = done.report.results.comparison
    own = comparison.model_labelled["model:stand-in"]["image"]
    assert ((own.wins, own.ties, own.losses), comparison.people) == (outcome, {})


@pytest.mark.parametrize(("pair", "message"), [(("robot", "robot"), "two different"), (("robot", "robbot"), "robbot")])
def test_a_wrong_pair_is_refused(folder, pair, message):
    with pytest.raises(mircaps.MircapsError, match=message):
        open_study(compare=pair)


def test_assess_scores_a_set_that_is_not_in_use_on_crops_that_no_row_has(root, tmp_path):
    pytest.importorskip("torch")
    from tests.standins.clip import write_clip

    mircaps.add(street(tmp_path / "in", 1), "plain")
    with ChatServer(lambda call: "A car and a person stand in the machine's street.") as server:
        mircaps.caption(endpoint=server.url, set_name="robot", use="off", verify=False)

    result = mircaps.assess(
        caption_set="robot", quality=False, clip_model=str(write_clip(tmp_path, ["A car."]))
    ).assessment

    assert result.overall.clip_score["region"].count == result.overall.counts.region_captions > 0


def test_one_set_can_be_rated_while_it_is_not_in_use(folder):
    open_study(caption_set="robot", per_source=2)
    assert all("machine" in item.captions[0] for item in open_study().items)
