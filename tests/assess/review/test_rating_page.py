import json
import os
import threading
from urllib.parse import urlsplit

import pytest

import mircaps
from mircaps_assess.review import open_study, review
from mircaps_assess.review.answers import Answers
from mircaps_core.folder.clean import remove
from mircaps_core.folder.ratings import read_ratings
from mircaps_core.folder.store import digest
from mircaps_fetch import add
from tests.assess.review.rating import rate
from tests.assess.view.browser import MARKUP, expect
from tests.assess.view.folders import ask, csv_text
from tests.assess.view.small_disk import served_from_a_small_disk
from tests.builders import jpeg, write


@pytest.fixture
def study(streets):
    return open_study(per_source=1, sources="high")


def ready(page):
    """Wait until the page takes answers."""
    page.evaluate(
        """async () => {
            while (unsaved.length || performance.now() - shownSince < LOOK_FIRST_MS)
                await new Promise(requestAnimationFrame);
        }"""
    )


def press(page, *keys):
    for key in keys:
        ready(page)
        page.keyboard.press(key)


@pytest.fixture
def rating(page, study):
    """The page, open for the rater A."""
    with review(study, rater="A", browser=False) as server:
        page.goto(server.url)
        ready(page)
        yield server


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


def test_typing_another_raters_name_shows_none_of_their_answers(page, study):
    rate(study, "A", [[1] * 8, [0] * 8])
    with review(study, browser=False) as server:
        page.goto(server.url)
        page.keyboard.type("a\n")
        expect(page.locator("#finished")).to_be_visible()
        assert page.request.get(page.locator("#results").evaluate("(link) => link.href")).status == 403
        page.click("#return")
        expect(page.locator("#questions .earlier:visible")).to_have_count(8)
        expect(page.locator("[aria-pressed=true]")).to_have_count(0)
        assert {each for item in page.evaluate("items") for each in item["answers"]} == {"earlier"}

        press(page, "n", "Shift")
        page.reload()
        page.click("#return")
        expect(page.locator("[aria-pressed=true]")).to_have_text(["No"])
        press(page, "ArrowDown", "n", "Backspace", "Shift")
        assert stored(study, "a") == ["nyyyyyyy", "nnnnnnnn"], "undo brings the hidden answer back"
        assert page.evaluate("async () => (await sessionOf('a')).items[0].answers") == [False] + ["earlier"] * 7


def test_an_answer_that_was_not_saved_is_not_shown_as_given(page, study):
    with review(study, rater="A", browser=False) as server:
        page.goto(server.url)
        press(page, "y", "Shift")
    page.keyboard.press("n")

    expect(page.locator("#problem")).to_contain_text("Your answer was not saved")
    expect(page.locator("[aria-pressed=true]")).to_have_text(["Yes"])
    expect(page.locator("#questions .current b")).to_contain_text("2.")


def test_a_double_click_or_press_on_the_last_question_answers_once(page, study, rating):
    press(page, *"yyyyyyy", "Shift")
    page.locator("#questions li:last-child .no").dblclick(delay=60)
    expect(page.locator("#place")).to_contain_text("Item 2")
    press(page, "Backspace", "y")
    page.keyboard.press("y", delay=60)
    page.keyboard.press("y")

    ready(page)
    assert stored(study, "a") == ["yyyyyyyy", "--------"]


def test_an_undo_that_failed_takes_the_same_answer_back_when_it_is_tried_again(page, study, rating):
    press(page, "y", "n", "y", "Shift")
    page.route("**/answer", lambda route: route.abort())
    press(page, "Backspace")
    expect(page.locator("#problem")).to_contain_text("Your undo was not saved")
    page.unroute("**/answer")
    press(page, "Backspace")

    expect(page.locator("#saved")).to_have_text("All saved")
    assert stored(study, "a")[0] == "yn------"


def test_a_server_that_hangs_is_said_so_and_takes_no_run_of_answers(page, study, rating, monkeypatch):
    released = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr("mircaps_core.folder.ratings.os.fsync", lambda _: released.wait(60))
        for _ in range(16):
            page.keyboard.press("y")
        expect(page.locator("#problem")).to_contain_text("not saved yet")
        expect(page.locator("#problem")).to_contain_text("does not answer")
        expect(page.locator("[aria-pressed=true]")).to_have_count(0)
        released.set()

    expect(page.locator("[aria-pressed=true]")).to_have_count(1)
    expect(page.locator("#problem")).to_be_hidden()
    assert stored(study, "a") == ["y-------", "--------"]


def test_a_dead_server_is_not_blamed_on_the_image(page, streets):
    with review(open_study(per_source=2), rater="A", browser=False) as server:
        page.goto(server.url)
        ready(page)
        page.route("**/*", lambda route: route.abort())
        expect(page.locator("#problem")).to_contain_text("has ended")
        page.keyboard.press("ArrowRight")
        page.keyboard.press("ArrowRight")
        expect(page.locator("#stage")).to_have_text("Waiting for the mircaps command.")

        page.unroute("**/*")
        expect(page.locator("#problem")).to_be_hidden()
        press(page, "y", "Shift")
        expect(page.locator("[aria-pressed=true]")).to_have_count(1)


def test_a_full_disk_is_said_and_the_torn_answer_does_not_count(page, study):
    # The file ends just short of a block, so the full disk takes the start of the next answer.
    write(study.folder.root, {"ratings/answers.jsonl": " " * (os.sysconf("SC_PAGE_SIZE") - 20) + "\n"})
    with served_from_a_small_disk(study.folder.root, "review", "--rater", "A") as disk:
        page.goto(disk.url)
        with disk.full():
            press(page, "n")
            expect(page.locator("#problem")).to_contain_text("Your answer was not saved")
            expect(page.locator("#problem")).to_contain_text("full")
            expect(page.locator("[aria-pressed=true]")).to_have_count(0)
        press(page, "y")
        expect(page.locator("#saved")).to_have_text("All saved")

    assert [each.answer for each in read_ratings(study.folder)] == [True]


def test_the_page_follows_new_captions_a_new_draw_and_a_removal(page, study, rating, tmp_path):
    press(page, "y", "Shift")
    old, name = study.items[0], study.items[0].id.partition("/")[2]
    files = write(tmp_path / "new", {"c.csv": csv_text([("file_name", "caption"), (f"{name}.jpg", "Other words.")])})
    add(write(files, {f"{name}.jpg": old.file.path.read_bytes()}), "high", captions=files / "c.csv", replace=True)

    expect(page.locator("#captions")).to_contain_text("Other words.")
    expect(page.locator("#notice")).to_contain_text("rate it again")
    expect(page.locator("[aria-pressed=true]")).to_have_count(0)
    assert ask(rating, "image", item=digest(old.rated))[0] == 404

    open_study(per_source=2, sources="low", redraw=True)
    expect(page.locator("#done")).to_have_text("0 of 4 rated")
    remove("low")
    expect(page.locator("#empty")).to_be_visible()


def test_a_skipped_item_stays_behind_after_a_reload_and_a_restart(page, study, rating):
    press(page, "ArrowRight")
    page.reload()
    expect(page.locator("#place")).to_contain_text("Item 2")
    press(page, "y", "Shift")

    with review(study, rater="A", browser=False) as again:
        page.goto(again.url)
        expect(page.locator("#place")).to_contain_text("Item 2")


@pytest.mark.parametrize("size", [(1366, 657), (760, 700), (390, 750)])
def test_the_image_every_caption_and_the_question_are_on_the_screen(page, tmp_path, root, size):
    words = "a person in a bright yellow jacket walks past a row of parked cars on a wet street"
    captions = [("file_name", "caption"), *(("a.jpg", f"On day {day}, {words}.") for day in range(7))]
    files = write(tmp_path / "in", {"a.jpg": jpeg(0), "c.csv": csv_text(captions)})
    add(files, "own", captions=files / "c.csv")
    page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    with review(open_study(), rater="A", browser=False) as server:
        page.goto(server.url)
        press(page, *"yyyyyyy")

        for part in ("#stage img", "#captions li:last-child", "#questions .current"):
            expect(page.locator(part)).to_be_in_viewport(ratio=0.99)


def test_results_show_only_to_a_rater_who_has_finished(study):
    rate(study, "A", [[1] * 8] * 2)
    rate(study, "B", [[1] * 8, [1] * 7])
    with review(study, browser=False) as server:
        statuses = [ask(server, "results", **query)[0] for query in ({}, {"rater": "B"}, {"rater": "a"})]
    with review(study, rater="A", browser=False) as server:
        statuses += [ask(server, "results", **query)[0] for query in ({}, {"rater": "B"}, {"rater": "a"})]
    assert statuses == [403, 403, 403, 200, 403, 200]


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
        assert post(answer="tie") == 400
        assert post(sent=["page", 2]) == 200
        assert post(sent=["page", 1], answer=False) == 409
        assert stored(study, "a")[0] == "y-------"


def test_an_edit_or_a_takedown_ends_answers_that_would_not_count(study):
    image, region = (digest(item.rated) for item in study.items)
    with review(study, browser=False) as server:
        own = {"Origin": f"http://127.0.0.1:{urlsplit(server.url).port}", "Content-Type": "application/json"}

        def post(item):
            body = json.dumps({"rater": "A", "item": item, "question": 1, "answer": True})
            return ask(server, "answer", body=body, headers=own)[0]

        mircaps.edit([{"id": study.items[0].id, "field": "caption", "new": "One more."}])
        assert (post(image), post(region)) == (404, 200)
        mircaps.exclude(study.items[1].id.partition("#")[0])
        assert post(region) == ask(server, "image", item=region)[0] == 404
