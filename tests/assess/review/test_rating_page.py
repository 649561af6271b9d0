import json
from urllib.parse import urlsplit

import pytest

from mircaps_assess.review import open_study, review
from mircaps_assess.review.answers import Answers
from mircaps_core.folder.ratings import read_ratings
from mircaps_core.folder.store import digest
from mircaps_fetch import add
from tests.assess.review.rating import rate
from tests.assess.view.browser import MARKUP, expect
from tests.assess.view.folders import ask, csv_text
from tests.builders import jpeg, write


@pytest.fixture
def study(streets):
    return open_study(per_source=1, sources="high")


def press(page, *keys):
    for key in keys:
        page.locator("#stage img").evaluate("(image) => image.decode()")
        page.keyboard.press(key)


def stored(study, rater):
    """One string for each item: y, n or - for each question."""
    answers = Answers(read_ratings(study.folder))
    given = [[answers.get((False, rater), item.rated, number) for number in range(1, 9)] for item in study.items]
    return ["".join({True: "y", False: "n", None: "-"}[each and each.answer] for each in own) for own in given]


def test_a_rater_needs_only_the_keyboard_and_each_answer_is_saved_at_once(page, study):
    with review(study, browser=False) as server:
        page.goto(server.url)
        page.keyboard.type("Anny\n")
        expect(page.locator("#captions li")).to_have_text(study.items[0].captions)

        press(page, "y", "N")
        expect(page.locator("#saved")).to_have_text("All saved")
        assert stored(study, "anny") == ["yn------", "--------"]

        press(page, "y", "Backspace", "ArrowUp", "y", *"nnnnnn")
        expect(page.locator("#captions li")).to_have_text(study.items[1].captions)
        press(page, *"ynynynyn")
        expect(page.locator("#finished")).to_be_visible()
        assert stored(study, "anny") == ["yynnnnnn", "ynynynyn"]

        page.click("text=See the results")
        expect(page.locator("section", has_text="Table 13")).to_contain_text("Anny")


def test_a_rater_resumes_and_sees_nobody_elses_answers(page, study):
    rate(study, "A", [[1] * 8, [0] * 3])
    with review(study, rater="a", browser=False) as server:
        page.goto(server.url)
        expect(page.locator("#done")).to_have_text("1 of 2 rated")
        expect(page.locator("#questions .current b")).to_have_text("4. Color")

        page.click("#leave")
        page.keyboard.type("B\n")
        expect(page.locator("#done")).to_have_text("0 of 2 rated")
        expect(page.locator("[aria-pressed=true]")).to_have_count(0)

        press(page, "Shift")
        for _ in range(3):
            page.keyboard.down("y")
        expect(page.locator("#saved")).to_have_text("All saved")
        assert stored(study, "b")[0] == "y-------", "a held key answers once"


def test_an_answer_that_was_not_saved_is_not_shown_as_given(page, study):
    with review(study, rater="A", browser=False) as server:
        page.goto(server.url)
        press(page, "y")
        expect(page.locator("#saved")).to_have_text("All saved")
    page.keyboard.press("n")

    expect(page.locator("#problem")).to_contain_text("Your answer was not saved")
    expect(page.locator("[aria-pressed=true]")).to_have_text(["Yes"])
    expect(page.locator("#questions .current b")).to_contain_text("2.")


def test_markup_stays_text(page, tmp_path, root):
    files = write(tmp_path / "in", {"a.jpg": jpeg(0), "c.csv": csv_text([("file_name", "caption"), ("a.jpg", MARKUP)])})
    add(files, "own", captions=files / "c.csv")
    with review(open_study(), rater="</script><i>A</i>", browser=False) as server:
        page.goto(server.url)

        expect(page.locator("#captions li")).to_have_text([MARKUP])
        expect(page.locator("#leave")).to_have_text("Rating as </script><i>A</i>")


def test_only_its_own_page_may_write_and_only_real_answers(study):
    answer = {"rater": "A", "item": digest(study.items[0].rated), "question": 1, "answer": True}
    with review(study, browser=False) as server:
        port = urlsplit(server.url).port
        own = {"Origin": f"http://127.0.0.1:{port}", "Content-Type": "application/json"}

        def post(headers=own, **changes):
            return ask(server, "answer", body=json.dumps(answer | changes), headers=headers)[0]

        for origin in ("http://other.example", "null", f"http://127.0.0.1:{port + 1}"):
            assert post(own | {"Origin": origin}) == 403
        assert post({"Content-Type": "application/json"}) == post(own | {"Content-Type": "text/plain"}) == 403
        assert post(own | {"Origin": f"http://rebound.example:{port}", "Host": f"rebound.example:{port}"}) == 403
        assert post(own | {"Content-Length": "99999999"}) == 413
        assert post(question=9) == post(answer="yes") == post(rater=" ") == post(rater="\x1b[2J") == 400
        assert post(item="other") == ask(server, "answer", **answer)[0] == 404
        assert read_ratings(study.folder) == []
        assert post() == 200
        assert stored(study, "a")[0] == "y-------"
