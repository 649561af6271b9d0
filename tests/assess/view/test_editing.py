import json
import threading

import pytest

import mircaps
from mircaps_assess.view import editing, view
from mircaps_core.folder import chunks
from mircaps_core.folder.packing import pending_images, rows_of_images
from mircaps_core.folder.store import Folder, read_folder
from tests.assess.view.browser import MARKUP, expect
from tests.assess.view.folders import ask, found, get, post, propose
from tests.assess.view.small_disk import served_from_a_small_disk
from tests.build.captioning.scripted import good
from tests.builders import add_street, rows
from tests.standins.chat_server import ChatServer

CAPTION = "A street called p0."


@pytest.fixture
def server(tmp_path, root):
    add_street(tmp_path / "street", count=3)
    with view(browser=False) as server:
        yield server


@pytest.fixture
def opened(page, server):
    page.goto(f"{server.url}#order=id&id=street/p0")
    expect(page.locator(".entry")).to_have_count(2)
    return page


def stored(image_id="street/p0"):
    """The image's row as another process would find it on disk, or None."""
    return next(iter(rows_of_images(read_folder(None), [image_id])["image"].to_pylist()), None)


def boxes(image_id="street/p0"):
    objects = stored(image_id)["objects"]
    return dict(zip(objects["category"], objects["bbox"], strict=True))


def keys(page, *pressed):
    for key in pressed:
        page.keyboard.press(key)


def saved(page, label):
    expect(page.locator("#saved")).to_have_text(f"Saved: {label}")


def drag(page, start, end):
    """Between two points of the image."""
    frame = page.locator(".stage image").last.bounding_box()
    for number, (x, y) in enumerate((start, end)):
        page.mouse.move(frame["x"] + x * frame["width"] / 96, frame["y"] + y * frame["height"] / 64, steps=3)
        (page.mouse.up if number else page.mouse.down)()


def test_captions_by_keyboard(opened):
    keys(opened, "ArrowDown", "Enter", "Control+a")
    opened.keyboard.insert_text(MARKUP)
    keys(opened, "Enter")
    saved(opened, "caption changed")
    assert stored()["captions"] == [MARKUP]
    expect(opened.locator("li.item:focus span[dir]")).to_have_text(MARKUP)

    keys(opened, "c")
    opened.keyboard.type("One more.\n")
    saved(opened, "caption added")
    keys(opened, "ArrowUp", "Delete")
    saved(opened, "caption dropped")
    assert stored()["captions"] == ["One more."]

    for label in ("caption dropped", "caption added", "caption changed"):
        keys(opened, "u")
        saved(opened, f"undo of {label}")
    assert stored()["captions"] == [CAPTION]
    expect(opened.locator("#undo")).to_be_disabled()


def test_boxes_by_keyboard(opened):
    keys(opened, "j", "Enter", "ArrowRight", "ArrowRight", "Shift+ArrowDown", "Enter")
    saved(opened, "box moved")
    expect(opened.locator("#unsaved")).to_be_hidden()
    keys(opened, "l")
    opened.keyboard.type("truck\n")
    saved(opened, "box relabelled truck")
    expect(opened.locator(".entry.lit b")).to_have_text("truck")
    expect(opened.locator("#unsaved")).to_contain_text("Took out 1 region caption.")

    keys(opened, "n", "ArrowUp", "Enter")
    opened.keyboard.type("road sign\n")
    expect(opened.locator(".entry.lit b")).to_have_text("road sign")
    keys(opened, "k", "Delete")
    saved(opened, "box dropped")
    expect(opened.locator("#unsaved")).to_be_hidden()

    assert boxes() == {"truck": [10, 8, 24, 17], "road sign": [36, 23, 24, 16]}


def test_boxes_and_captions_by_mouse(opened):
    opened.locator(".object .box").last.click()
    drag(opened, (20, 16), (25, 26))
    saved(opened, "box moved")
    assert boxes()["car"] == pytest.approx([13, 18, 24, 16], abs=0.2)
    drag(opened, (37, 34), (45, 200))
    expect(opened.locator(".entry.lit small").first).to_contain_text("32 \N{MULTIPLICATION SIGN} 46")

    drag(opened, (90, 15), (80, 5))
    opened.locator(".choices button", has_text="person").click()
    saved(opened, "person drawn")
    assert stored()["objects"]["bbox"][-1] == pytest.approx([80, 5, 10, 10], abs=0.2)

    opened.locator(".entry li", has_text="The person").click()
    opened.fill("textarea", "A walker.")
    opened.locator(".editor button", has_text="Save").click()
    entry = opened.locator(".entry", has_text="A walker.")
    entry.locator("b").click()
    opened.locator(".tools button", has_text="Drop").last.click()
    saved(opened, "box dropped")
    opened.click("#undo")
    entry.locator("li").hover()
    entry.locator("li button").click()
    saved(opened, "caption dropped")
    expect(entry).to_have_count(0)


def test_proposed_boxes_are_accepted_and_rejected_in_the_grid(page, server, root):
    propose(root, "street/p1", ("dog", [40, 2, 8, 8]), ("cat", [40, 30, 12, 12]), ("bird", [2, 40, 20, 20]))
    page.goto(f"{server.url}#of=regions&has=proposed+boxes&order=smallest")
    expect(page.locator(".card")).to_have_count(3)

    keys(page, "ArrowRight", "a", "Delete")

    expect(page.locator(".card b")).to_have_text(["bird"])
    objects = stored("street/p1")["objects"]
    origins = dict(zip(objects["category"], objects["origin"], strict=True))
    assert (origins["dog"], origins["bird"], "cat" in origins) == ("human", "model", False)


def test_tagging_and_dropping_one_some_or_all(opened, root):
    keys(opened, "t")
    opened.keyboard.type("night\n")
    expect(opened.locator(".tags .tag")).to_contain_text("night")
    keys(opened, "t", "Enter")
    expect(opened.locator("#saved")).to_have_text("Nothing to change")
    keys(opened, "x")
    expect(opened.locator("#heading b")).to_have_text("street/p1")
    assert stored() is None

    keys(opened, "u", "Escape")
    expect(opened.locator(".card")).to_have_count(3)
    opened.locator(".tick").nth(1).click()
    opened.locator(".card").nth(2).click()
    opened.locator("#bulk button", has_text="Tag").click()
    opened.keyboard.type("day\n")
    opened.locator("input[name=tag][value=day]").check()
    expect(opened.locator("#total")).to_have_text("2 of 3 images")
    keys(opened, "Shift+T")
    opened.keyboard.type("bad\n")
    saved(opened, "all 2 images tagged bad")
    assert stored("street/p2")["tags"] == ["bad", "day"]
    keys(opened, "Shift+X", "Enter")
    saved(opened, "all 2 images dropped")

    assert list(mircaps.load_dataset("image", "all")["image_id"]) == ["street/p0"]


def test_all_that_is_shown_means_what_the_page_showed(server, tmp_path):
    digest = get(server, "grid", q="red")["digest"]
    add_street(tmp_path / "lane", "lane", count=1, first_seed=50)

    assert post(server, "edit-all", {"digest": digest, "field": "drop", "query": "q=red"})[0] == 409
    assert len(found(server)) == 4


def test_many_edits_at_once_go_straight_to_the_shards_and_back(server, root, monkeypatch):
    monkeypatch.setattr(editing, "MOST_IMAGES_AT_ONCE", 2)
    asked = {"digest": get(server, "grid", of="regions")["digest"], "field": "drop", "query": "of=regions"}

    answer = json.loads(post(server, "edit-all", asked)[1])
    assert (answer["grid"]["total"], pending_images(read_folder(root))) == (0, [])
    post(server, "undo", {"commit": answer["commit"]})
    assert (len(found(server, of="regions")), pending_images(read_folder(root))) == (6, [])


def test_very_many_edits_that_were_only_stored_are_shown_a_chunk_at_a_time(tmp_path, root, monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_WEIGHT", 50)
    add_street(tmp_path / "street", count=6)
    sizes = []

    def counted(folder, image_ids, **more):
        sizes.append(len(image_ids))
        return rows_of_images(folder, image_ids, **more)

    for module in ("mircaps_core.folder.editing", "mircaps_assess.view.following", "mircaps_assess.view.rows"):
        monkeypatch.setattr(f"{module}.rows_of_images", counted)
        monkeypatch.setattr(f"{module}.MOST_IMAGES_AT_ONCE", 2, raising=False)
    records = [{"id": f"street/p{number}", "field": "caption", "new": "A zebra."} for number in range(6)]
    stale = [{"id": f"street/p{number}", "field": "caption", "old": "No."} for number in (5, 0)]

    with pytest.raises(mircaps.MircapsError, match="Edit 7: street/p5"):
        mircaps.edit(records + stale, pack=False)
    assert mircaps.edit(records, pack=False).changes.added == {"captions": 6}
    with view(browser=False, read_only=True) as server:
        assert len(found(server, q="zebra")) == 6
        assert get(server, "details", id="street/p4")["captions"][-1]["text"] == "A zebra."
    assert max(sizes) <= 2


def test_a_full_disk_is_said_and_the_text_is_kept(page, tmp_path, root):
    add_street(tmp_path / "street", count=3)
    with served_from_a_small_disk(root, "view") as disk:
        page.goto(f"{disk.url}#order=id&id=street/p0")
        page.locator(".captions li").first.click()
        with disk.full():
            page.fill("textarea", "Hard to type.")
            keys(page, "Enter")
            expect(page.locator("#unsaved")).to_contain_text("Not saved: caption changed. The disk is full.")
            assert get(disk, "details", id="street/p0")["captions"][0]["text"] == CAPTION

        page.click("#after")
        expect(page.locator("#heading b")).to_have_text("street/p1")
        keys(page, "j", "Delete")
        saved(page, "box dropped")
        expect(page.locator("#unsaved")).to_contain_text("The disk is full.")
        page.click("#before")
        page.locator("textarea").press("Enter")
        saved(page, "caption changed")
        expect(page.locator("#unsaved")).to_be_hidden()
    assert stored()["captions"] == ["Hard to type."]


def test_a_hung_save_is_said_and_the_text_is_kept_until_it_lands(opened, monkeypatch):
    release, edit = threading.Event(), editing.edit
    monkeypatch.setattr(editing, "edit", lambda *given, **more: release.wait(60) and edit(*given, **more))

    keys(opened, "c")
    opened.keyboard.type("Slow.\n")
    try:
        expect(opened.locator("#unsaved")).to_contain_text("Not saved yet: caption added.")
        expect(opened.locator("textarea")).to_have_value("Slow.")
    finally:
        release.set()

    saved(opened, "caption added")
    expect(opened.locator("textarea, #unsaved:visible")).to_have_count(0)
    assert stored()["captions"] == [CAPTION, "Slow."]


def test_a_tab_never_overwrites_or_undoes_what_another_saved(opened, server):
    keys(opened, "t")
    opened.keyboard.type("mine\n")
    expect(opened.locator(".tags .tag")).to_be_visible()
    opened.route("**/version*", lambda _: None)  # so that this tab has not heard of it yet
    opened.locator(".captions li").first.click()
    opened.fill("textarea", "From the first tab.")
    other = opened.context.browser.new_page()
    other.goto(f"{server.url}#id=street/p0")
    other.locator(".captions li").first.click()
    other.fill("textarea", "From the second tab.")
    keys(other, "Enter")
    saved(other, "caption changed")
    other.close()

    keys(opened, "Enter")

    expect(opened.locator(".editor")).to_contain_text("changed elsewhere")
    expect(opened.locator("textarea")).to_have_value("From the first tab.")
    expect(opened.locator("li.item").first).to_contain_text("From the second tab.")
    opened.click("#undo")
    expect(opened.locator("#unsaved")).to_contain_text("was not taken back")
    assert (stored()["captions"], stored()["tags"]) == (["From the second tab."], ["mine"])


def test_editing_while_caption_runs_and_comparing_its_set(opened, root):
    asked, release = threading.Event(), threading.Event()
    with ChatServer(lambda call: (asked.set(), release.wait(60), good(call))[2]) as model:
        options = {"endpoint": model.url, "level": "image", "verify": False, "root": root}
        running = threading.Thread(target=mircaps.caption, kwargs=options)
        running.start()
        try:
            assert asked.wait(60)
            keys(opened, "c")
            opened.keyboard.type("Meanwhile.\n")
            saved(opened, "caption added")
        finally:
            release.set()
            running.join()
    assert stored()["captions"] == [CAPTION, "Meanwhile."]

    opened.click("#compare")
    expect(opened.locator(".text .compared .left").first).to_have_text(CAPTION)
    expect(opened.locator(".text .compared .right .aspect").first).to_have_text("object")
    opened.click("#close")
    expect(opened.locator(".card .left")).to_have_text([f"A street called p{number}." for number in range(3)])
    opened.click("#compare")
    opened.click("#compare")
    opened.locator(".card").last.click()
    expect(opened.locator(".text .compared .left").first).to_have_text("A street called p2.")
    (name,) = read_folder(root).manifest.caption_sets
    with view(browser=False, caption_set=name) as of_set:
        assert {each["origin"] for each in get(of_set, "details", id="street/p0")["captions"]} == {"model:stand-in"}
        assert found(of_set, q="meanwhile") == []
    opened.goto(view(html="a.html", compare=("imported", name), include_restricted=True).path.as_uri())
    expect(opened.locator(".card .right").first).not_to_have_text("None")


def test_edits_reach_stock_datasets_by_the_time_it_closes(server, root):
    post(server, "edit", {"edits": [{"id": "street/p1", "field": "caption", "new": "A zebra."}]})
    assert found(server, q="zebra") == found(server, has="edits") == ["street/p1"]

    server.close()

    assert rows(root, "image")[1]["captions"][-1] == "A zebra."


def test_shards_wait_while_the_page_is_looked_at_and_catch_up_when_it_is_left(opened, root):
    keys(opened, "j", "Delete")
    saved(opened, "box dropped")
    opened.wait_for_timeout((editing.IDLE_SECONDS + 2) * 1000)
    assert pending_images(read_folder(root)) == ["street/p0"]

    opened.evaluate("() => void (document.hasFocus = () => false)")

    for _ in range(200):
        if pending_images(read_folder(root)):
            opened.wait_for_timeout(100)
    assert pending_images(read_folder(root)) == []


def test_an_edit_does_not_wait_for_the_shards_of_earlier_ones(server, root, monkeypatch):
    rewriting, store = threading.Event(), Folder.store

    def endless_at_first(folder, stem, *given, **more):
        if stem.startswith("shards") and not rewriting.is_set():
            rewriting.set()
            folder.wanted_elsewhere.wait(60)
        return store(folder, stem, *given, **more)

    monkeypatch.setattr(Folder, "store", endless_at_first)
    post(server, "edit", {"edits": [{"id": "street/p0", "field": "caption", "new": "A zebra."}]})
    assert rewriting.wait(60)

    assert post(server, "edit", {"edits": [{"id": "street/p1", "field": "caption", "new": "A lion."}]})[0] == 200

    assert pending_images(read_folder(root)) == ["street/p0", "street/p1"]
    server.close()
    assert [row["captions"][-1] for row in rows(root, "image")[:2]] == ["A zebra.", "A lion."]
    assert not list(root.rglob("*.partial")) and not mircaps.verify(root=root).problems


def test_only_its_own_page_writes_and_only_edits(server):
    drop = {"edits": [{"id": "street/p0", "field": "drop"}]}
    for headers in ({}, {"Origin": "http://example.org", "Content-Type": "application/json"}):
        assert ask(server, "edit", body=json.dumps(drop), headers=headers)[0] == 403
    for content in ([], {"edits": "edits.csv"}, {"edits": [{"id": "street/p0", "field": "colour"}]}):
        assert post(server, "edit", content)[0] == 400
    assert ask(server, "edit", **drop)[0] == 404
    assert stored()
