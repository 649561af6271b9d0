from urllib.parse import urlencode

import numpy as np
import pytest

import mircaps
from mircaps_assess.view import save_html, view
from mircaps_assess.view.cards import PAGE_SIZES
from tests.assess.view.browser import MARKUP, expect
from tests.assess.view.folders import ODD_ID, csv_text, get, post, ring
from tests.builders import add_street, coco_json, encoded, jpeg, make_image, write


@pytest.fixture(scope="module")
def saved(town, tmp_path_factory):
    return save_html(tmp_path_factory.mktemp("saved") / "sample.html", town, include_restricted=True).path.as_uri()


def test_filters_and_search_narrow_the_grid_and_back_undoes_them(page, viewer):
    page.goto(viewer.url)
    expect(page.locator(".card")).to_have_count(15)

    page.locator("input[value=harbour]").check()
    expect(page.locator("#total")).to_have_text("3 of 15 images")
    page.fill("#search", "RUNN")
    expect(page.locator(".card mark")).to_have_text(["running"])
    page.go_back()
    expect(page.locator(".card")).to_have_count(3)
    page.click("#clear")
    expect(page.locator(".card")).to_have_count(15)
    page.fill("#high", "0.1")
    expect(page.locator(".badge")).to_have_count(2)


def test_a_word_is_a_prefix_only_until_enter(page, viewer):
    page.goto(viewer.url)

    page.fill("#search", "runn")
    expect(page.locator(".card")).to_have_count(1)
    page.keyboard.press("Enter")
    expect(page.locator("#empty")).to_be_visible()


def test_a_hit_in_a_region_and_a_pasted_id_are_scrolled_to_and_lit(page, tmp_path, root):
    boxes = [("cup" if number % 2 else "bottle", [number, 10, 20, 20]) for number in range(60)]
    captions = csv_text(
        [("file_name", "box_index", "caption"), *(("a.jpg", n, f"Thing {n} of 60.") for n in range(60))]
    )
    files = {
        "a.jpg": jpeg(1),
        "b.jpg": encoded(make_image(1), quality=70),
        "labels.json": coco_json({"a.jpg": boxes, "b.jpg": []}),
    }
    mircaps.add(write(tmp_path / "in", files), "own", region_captions=write(tmp_path, {"r.csv": captions}) / "r.csv")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    with view(browser=False) as server:
        page.goto(f"{server.url}#q=thing+59")
        page.locator(".card").click()
        expect(page.locator(".entry.lit li")).to_contain_text("Thing 59")
        expect(page.locator(".entry.lit")).to_be_in_viewport(ratio=1)
        expect(page.locator(".text h3", has_text="30 objects")).to_have_text(["bottle30 objects", "cup30 objects"])

        page.keyboard.press("i")
        expect(page.locator("#saved")).to_contain_text("Copied")
        page.click("#close")
        page.keyboard.press("/")
        page.keyboard.press("Control+v")
        expect(page.locator(".entry.lit", has_text="Thing 59")).to_be_in_viewport(ratio=1)
        expect(page.locator(".object.lit")).to_have_count(1)

        page.locator(".duplicates a").click()
        expect(page.locator("#heading b")).to_have_text("own/b")


def test_the_page_follows_added_removed_and_replaced_images(page, tmp_path, root):
    add_street(tmp_path / "a", count=2)
    with view(browser=False) as server:
        page.goto(f"{server.url}#id=street/p0")
        expect(page.locator("#heading b")).to_have_text("street/p0")

        mircaps.add(write(tmp_path / "b", {"1.jpg": jpeg(50)}), "own")
        mircaps.remove("street")
        expect(page.locator("#total")).to_have_text("1 image")
        expect(page.locator("#unsaved")).to_contain_text("no image with the id street/p0")
        expect(page.locator(".card img")).to_have_js_property("naturalWidth", 96)

        mircaps.add(write(tmp_path / "c", {"1.jpg": jpeg(51, (80, 64))}), "own", replace=True)
        expect(page.locator(".card img")).to_have_js_property("naturalWidth", 80)
        mircaps.remove("own")
        expect(page.locator("#empty")).to_have_text("There are no images.")


def test_the_grid_of_regions_opens_them_and_saves_their_ids(page, viewer):
    page.goto(f"{viewer.url}#source=harbour")
    page.click("#of-regions")
    expect(page.locator("#total")).to_have_text("3 of 27 regions")

    page.click("#use")
    expect(page.locator("pre").first).to_contain_text("--source harbour")
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    page.keyboard.press("Escape")
    page.locator(".card", has_text="person").click()

    assert download.value.path().read_text().splitlines() == get(viewer, "ids", of="regions", source="harbour")
    expect(page.locator(".label.lit")).to_have_text(["person"])


@pytest.mark.parametrize("kind", ["served", "saved"])
def test_a_read_only_page_has_no_editing(page, viewer, saved, kind):
    page.goto(f"{saved if kind == 'saved' else viewer.url}#id=street/p0")
    page.locator(".captions li").first.click()
    for key in ("Enter", "Delete", "n", "t", "x"):
        page.keyboard.press(key)

    expect(page.locator("textarea, dialog[open], .frame:visible, #undo:visible, .tick")).to_have_count(0)
    assert set(page.locator("main button.small").all_inner_texts()) == {"Copy id"}
    assert post(viewer, "edit", {"edits": [{"id": "street/p0", "field": "drop"}]})[0] == 404


def test_a_phrase_lights_its_object_and_an_object_its_phrase(page, viewer):
    # The caption starts with an emoji, which JavaScript counts as two characters.
    page.goto(f"{viewer.url}#id=harbour/boat")

    page.locator(".phrase", has_text="boat").first.hover()
    expect(page.locator(".label.lit")).to_have_text(["watercraft"])
    expect(page.locator(".object.lit .area")).to_have_count(1)

    page.locator(".object:not(.masked) .box").hover()
    expect(page.locator(".phrase.lit")).to_have_text(["a person"], ignore_case=True)
    expect(page.locator(".entry.lit b")).to_have_text(["person"])

    page.hover("#search")
    expect(page.locator(".lit")).to_have_count(0)


def test_boxes_and_masks_lie_on_their_pixels(page, viewer):
    page.goto(f"{viewer.url}#id=harbour/boat")

    filled = page.locator(".area").evaluate(
        "(path) => [...Array(64 * 96).keys()].map((n) => path.isPointInFill({x: n % 96 + .5, y: (n / 96 | 0) + .5}))"
    )
    frame, box = (
        page.locator(selector).last.evaluate("(node) => node.getBoundingClientRect().toJSON()")
        for selector in (".stage image", ".object:not(.masked) .box")
    )

    assert np.array_equal(np.reshape(filled, (64, 96)), ring())
    scale = frame["width"] / 96
    drawn = np.array([box["x"] - frame["x"], box["y"] - frame["y"], box["width"], box["height"]]) / scale
    assert drawn == pytest.approx([70, 20, 16, 30], abs=0.5)
    page.keyboard.press("m")
    expect(page.locator(".area")).to_be_hidden()


def test_the_wheel_zooms_in_on_the_pointer(page, viewer):
    page.goto(f"{viewer.url}#id=harbour/boat")
    box = page.locator(".object:not(.masked) .box")
    box.hover()
    before = box.bounding_box()

    page.mouse.wheel(0, -400)

    expect(page.locator(".stage > svg")).not_to_have_attribute("viewBox", "0 0 96 64")
    after = box.bounding_box()
    assert after["width"] > 2 * before["width"]
    assert after["x"] + after["width"] / 2 == pytest.approx(before["x"] + before["width"] / 2, abs=4)


def test_arrow_keys_walk_through_the_pages(page, town, monkeypatch):
    monkeypatch.setitem(PAGE_SIZES, "images", 2)
    with view(town, browser=False) as server:
        page.goto(f"{server.url}#order=lowest")
        page.locator(".card").nth(1).click()
        for key, name in (("Shift", "p1"), ("ArrowRight", "p2"), ("ArrowRight", "p3"), ("ArrowLeft", "p2")):
            page.keyboard.press(key)
            expect(page.locator("#heading b")).to_have_text(f"street/{name}")
        page.click("#close")
        expect(page.locator("#page")).to_have_value("2")
        expect(page.locator("#pages")).to_have_text("of 8")


@pytest.mark.parametrize("kind", ["served", "saved"])
def test_markup_stays_text(page, viewer, saved, kind):
    page.goto(f"{saved if kind == 'saved' else viewer.url}#source=harbour")
    expect(page.locator(".card p", has_text=MARKUP)).to_have_count(1)
    page.locator(".card", has_text=MARKUP).click()

    expect(page.locator("#heading b")).to_have_text(ODD_ID)
    expect(page.locator(".captions span[dir]")).to_have_text([MARKUP])
    expect(page.locator(".label")).to_have_text(["<i>buoy</i>"])
    expect(page.locator("dd", has_text=MARKUP)).to_have_count(1)
    expect(page.locator("img[src=x], .text i, .card b, .missing")).to_have_count(0)
    assert page.locator(".card.current img").evaluate("(image) => image.decode().then(() => image.naturalWidth)") == 96


def test_the_saved_page_answers_as_the_server_does_and_loads_nothing(page, viewer, saved):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(saved)

    def essentials(result):
        cards = [(card["id"], card["opens"], card["caption"], card["score"]) for card in result["cards"]]
        return cards, result["counts"], result["histogram"], result["terms"], result["exact"]

    region_id = get(viewer, "ids", of="regions")[-1]
    searches = ("red", "CAFÉ runn", '"red car" p1', '"run"', "street/p1", "p3.jpg", "???", "person", "11", region_id)
    others = ({}, {"category": ["car", "watercraft"], "license": "commercial"}, {"low": 0.1, "high": 0.3})
    queries = (*({"q": search, "typing": 1} for search in searches), {"q": "runn"}, {"q": "watercraft"}, *others)
    for query in ({**query, "order": "id", "of": kind} for query in queries for kind in ("images", "regions")):
        answer = page.evaluate("(query) => dataset.grid(new URLSearchParams(query))", urlencode(query, doseq=True))
        assert essentials(answer) == essentials(get(viewer, "grid", **query)), query
    assert [url for url in requested if not url.startswith("data:")] == [saved]
