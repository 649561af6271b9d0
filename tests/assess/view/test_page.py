from urllib.parse import urlencode

import numpy as np
import pytest

from mircaps_assess.view import save_html, view
from tests.assess.view.browser import MARKUP, expect
from tests.assess.view.folders import ODD_ID, get, ring


@pytest.fixture(scope="module")
def saved(town, tmp_path_factory):
    return save_html(tmp_path_factory.mktemp("saved") / "sample.html", town).path.as_uri()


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


def test_a_phrase_lights_its_object_and_an_object_its_phrase(page, viewer):
    # The caption starts with an emoji, which JavaScript counts as two characters.
    page.goto(f"{viewer.url}#id=harbour/boat")

    page.locator(".phrase", has_text="watercraft").first.hover()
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
    for module in ("grid", "viewer"):
        monkeypatch.setattr(f"mircaps_assess.view.{module}.PAGE_SIZE", 2)
    with view(town, browser=False) as server:
        page.goto(f"{server.url}#order=lowest")
        page.locator(".card").nth(1).click()
        for key, name in (("Shift", "p1"), ("ArrowRight", "p2"), ("ArrowRight", "p3"), ("ArrowLeft", "p2")):
            page.keyboard.press(key)
            expect(page.locator("#heading b")).to_have_text(f"street/{name}")
        page.keyboard.press("Escape")
        expect(page.locator("#page")).to_have_value("2")
        expect(page.locator("#pages")).to_have_text("of 8")


@pytest.mark.parametrize("kind", ["served", "saved"])
def test_markup_stays_text(page, viewer, saved, kind):
    page.goto(f"{saved if kind == 'saved' else viewer.url}#source=harbour")
    expect(page.locator(".card p", has_text=MARKUP)).to_have_count(1)
    page.locator(".card", has_text=MARKUP).click()

    expect(page.locator("#heading b")).to_have_text(ODD_ID)
    expect(page.locator(".captions span")).to_have_text([MARKUP])
    expect(page.locator(".label")).to_have_text(["<i>buoy</i>"])
    expect(page.locator("dd", has_text=MARKUP)).to_have_count(1)
    expect(page.locator("img[src=x], .text i, .card b, .missing")).to_have_count(0)
    assert page.locator(".card.current img").evaluate("(image) => image.decode().then(() => image.naturalWidth)") == 96


def test_the_saved_page_answers_as_the_server_does_and_loads_nothing(page, viewer, saved):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(saved)

    def essentials(result):
        cards = [(card["image_id"], card["caption"], card["score"]) for card in result["cards"]]
        return cards, result["counts"], result["histogram"], result["terms"]

    searches = ("red", "CAFÉ run", '"red car" p1', '"run"', "street/p1", "p3.jpg", "???", "red person")
    others = ({}, {"category": ["car", "watercraft"], "license": "commercial"}, {"low": 0.1, "high": 0.3})
    for query in (*({"q": search} for search in searches), *others):
        query["order"] = "id"
        answer = page.evaluate("(query) => dataset.grid(new URLSearchParams(query))", urlencode(query, doseq=True))
        assert essentials(answer) == essentials(get(viewer, "grid", **query)), query
    assert [url for url in requested if not url.startswith("data:")] == [saved]
