"""A real Chromium, for the tests of the page."""

import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def tab():
    """One tab serves a whole file, since a new one costs Chromium far more than a page does. Its
    time zone is not the one in which the pages are made."""
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(offline=True, timezone_id="Asia/Tokyo")


@pytest.fixture
def show(tab, tmp_path):
    """Show a page in place of the last. Each must load with no error, no dialog and no request."""
    troubles, shown = [], []
    listeners = dict.fromkeys(("console", "pageerror", "dialog"), troubles.append)
    listeners["request"] = lambda each: each.url in shown or troubles.append(each.url)
    for event, listener in listeners.items():
        tab.on(event, listener)

    def show(data, width=1280):
        (path := tmp_path / f"page-{len(shown)}.html").write_bytes(data)
        shown.append(path.as_uri())
        tab.mouse.move(0, 0)
        tab.set_viewport_size({"width": width, "height": 720})
        tab.goto(path.as_uri())
        return tab

    yield show
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert troubles == []
