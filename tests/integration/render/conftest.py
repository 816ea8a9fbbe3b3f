"""A real Chromium, for the tests of the page."""

import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    """Every page must load with no error, no dialog and no request. The browser's time zone
    is not the one in which the page was made."""
    troubles = []
    context = browser.new_context(offline=True, timezone_id="Asia/Tokyo")

    def show(data, width=1280):
        (path := tmp_path / "page.html").write_bytes(data)
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 720})
        for event in ("console", "pageerror", "dialog"):
            page.on(event, troubles.append)
        page.on("request", lambda each: each.url == path.as_uri() or troubles.append(each.url))
        page.goto(path.as_uri())
        return page

    yield show
    context.close()
    assert troubles == []
