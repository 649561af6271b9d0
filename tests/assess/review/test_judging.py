import json
import re

import pytest

from mircaps_assess.review import judge, open_study, review_report
from mircaps_assess.review.answers import QUESTIONS
from mircaps_build import ModelOptions
from mircaps_core.errors import MircapsError
from tests.builders import is_red, mircaps
from tests.standins.chat_server import ChatServer


def test_a_model_sees_each_crop_with_its_captions_and_is_reported_apart(streets):
    def respond(call):
        return "Yes." if is_red(call.image) == ("red car" in call.prompt) and "color" in call.prompt else "No"

    with ChatServer(respond) as server:
        done = mircaps("review", "--judge", "stand-in", "--endpoint", server.url, "--per-source", 2, "--json")

    results = json.loads(done.stdout)
    assert results["people"] == {} and server.token_totals in done.stderr
    for level in ("image", "region"):
        assert (
            results["model_labelled"]["model:stand-in"][level]["scores"]["percent_yes"][:8] == [0, 0, 0, 100] + [0] * 4
        )
    assert all(sum(question.text in call.prompt for call in server.calls) == 8 for question in QUESTIONS)
    assert "Model-labelled" in (streets / "ratings" / "report" / "report.html").read_text()


def test_a_rerun_asks_only_what_got_no_yes_or_no(streets):
    study = open_study(per_source=1)
    with ChatServer(lambda call: "Perhaps" if "size of" in call.prompt else "Yes") as server:
        first = judge(study, ModelOptions(endpoint=server.url))
    with ChatServer(lambda call: "No") as server:
        second = judge(study, ModelOptions(endpoint=server.url))

    assert (first.answered, first.unanswered) == (28, {"the answer was neither yes nor no": 4})
    assert (second.answered, second.already_answered, len(server.calls)) == (4, 28, 4)
    assert review_report(study).results.model_labelled["model:stand-in"]["image"].scores.percent_yes[1:3] == [100, 0]


def test_restricted_images_go_to_another_machine_only_on_request(streets, monkeypatch):
    monkeypatch.setattr("mircaps_build.runs.restricted.is_this_machine", lambda endpoint: False)
    with ChatServer(lambda call: "Yes") as server:
        with pytest.raises(MircapsError, match="--send-restricted"):
            judge(open_study(per_source=1, sources="low"), ModelOptions(endpoint=server.url))
        assert server.paths == []

        judged = judge(open_study(redraw=True), ModelOptions(endpoint=server.url))
        assert (judged.answered, sum(judged.unanswered.values())) == (16, 16)
        assert {re.search(r" ([pq])\d+\.", call.prompt)[1] for call in server.calls} == {"p"}

        assert judge(open_study(), ModelOptions(endpoint=server.url, send_restricted=True)).answered == 16
