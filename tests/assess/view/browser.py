"""Fixtures for pages in headless Chromium."""

import shutil

import pytest

MARKUP = "</script><img src=x onerror=\"document.title='run'\"><b>bold</b> &amp; <!-- end."


@pytest.fixture(scope="module")
def browser():
    """One window, which stays open: a new one costs three times as much as a tab."""
    api = pytest.importorskip("playwright.sync_api", reason="the playwright package is not installed")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with api.sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
        window = chromium.new_context(viewport={"width": 1280, "height": 800})
        window.new_page()
        yield window
        chromium.close()


@pytest.fixture
def page(browser):
    """A test fails if a script raised, or if the page broke its own content policy."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    yield page
    page.close()
    assert not faults


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=20_000)
    return expect(locator)
