"""The page, in a real Chromium."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from support import ROOT, memwhy
from support.synthetic import MIB, T, host, process, readings, recording, site

from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.model.gpu import Gpu
from memwhy.model.recording import Limit, Recording, Segment
from memwhy.model.sites import Frame, Site
from memwhy.render.page import comparison_page, report_page

HOSTILE = "</script></textarea><img src=x onerror=alert(1)><!--```{{7*7}}"
LINE, OTHER = site(14, package="numpy", function="merge"), site(3, function="load")
EVALUATOR = Frame("PyEval", None, None, "libpython.so", 1, "interpreter")


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    """Every page must load with no error, no dialog and no request."""
    troubles, context = [], browser.new_context(offline=True)

    def show(data):
        (path := tmp_path / "page.html").write_bytes(data)
        page = context.new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, troubles.append)
        page.on("request", lambda each: each.url == path.as_uri() or troubles.append(each.url))
        page.goto(path.as_uri())
        return page

    yield show
    context.close()
    assert troubles == []


def ranks(count, odd):
    leaked = Site("block", (LINE.stack[0], EVALUATOR, LINE.stack[1]), block_bytes=4096)
    return [
        process(
            100 + 2 * T * (n == odd),
            {leaked: 2 * T * (n == odd), OTHER: 90},
            label=f"rank {n}",
            group="ranks",
        )
        for n in range(count)
    ]


@pytest.fixture
def leak(show):
    return show(report_page(Side(recording(*ranks(8, 5), limits=[Limit("user", 2000 * MIB)]))))


def test_the_verdict_and_the_cure_come_first(leak):
    text = leak.inner_text("main > section >> nth=0")
    assert text.startswith("LEAK rank 5 gains 2 MiB/s of heap.")
    assert "job.py:14 in merge" in text
    assert "What to do." in text


def test_zoom_by_dragging_and_by_keyboard(leak):
    assert leak.inner_text(".range") == "0 s to 60 s"
    leak.locator(".u-over").scroll_into_view_if_needed()
    box = leak.locator(".u-over").bounding_box()
    leak.mouse.move(box["x"] + box["width"] / 4, box["y"] + 50)
    leak.mouse.down()
    leak.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50, steps=4)
    leak.mouse.up()
    scale = leak.evaluate("timelines[0].charts[0].scales.x")
    assert (scale["min"], scale["max"]) == pytest.approx((15, 30), abs=0.2)
    leak.click("text=Whole run")
    leak.press(".chart", "+")
    assert leak.inner_text(".range") == "15 s to 45 s"


def test_selecting_a_rank_shows_its_own_memory(leak):
    assert "920 MiB" in leak.inner_text(".u-legend")
    leak.select_option("select", label="rank 2")
    assert "100 MiB" in leak.inner_text(".u-legend")
    leak.click(".odd button")
    assert leak.input_value("select") == "rank 5"
    assert "220 MiB" in leak.inner_text(".u-legend")
    leak.press(".heat canvas", "ArrowDown")
    assert leak.input_value("select") == "rank 6"


def test_the_flame_graphs_search_fold_and_show_source(leak):
    frames = leak.locator(".flame button")
    assert frames.all_inner_texts() == ["all", "merge job.py:14", "merge"]
    leak.uncheck("text=Fold interpreter frames")
    assert "PyEval" in frames.all_inner_texts()
    leak.click("text=At the peak")
    leak.fill("[type=search]", "NUMPY")
    assert leak.locator(".flame .match").all_inner_texts() == ["merge"]
    assert leak.inner_text("#flames output") == "120 MiB matches, 14%"
    frames.first.press("ArrowDown")
    assert "line 3" in leak.inner_text(".frame-detail")
    leak.keyboard.press("Enter")
    assert frames.all_inner_texts() == ["all", "load job.py:3"]


def test_a_healthy_job_opens_at_the_peaks_flame_graph(show):
    filled = 300 * np.minimum(T / 30, 1)
    page = show(report_page(Side(recording(process(120 + filled, {LINE: filled, OTHER: 90})))))
    assert page.locator("[data-flame]").all_inner_texts() == ["At the peak", "Growth"]
    assert page.inner_text("[aria-pressed=true]") == "At the peak"


def test_the_summary_is_copied_with_versions(leak):
    leak.evaluate("() => { navigator.clipboard.writeText = async (text) => window.copied = text }")
    leak.click("#copy")
    copied = leak.evaluate("copied")
    assert copied.startswith("**memwhy 0.1.0: problem**\n\n```text\nLEAK")
    assert "numpy 1.0" in copied.rpartition("```text")[2]


def test_dark_and_narrow(leak):
    background = "getComputedStyle(document.body).backgroundColor"
    light = leak.evaluate(background)
    leak.click("#theme")
    assert leak.evaluate(background) != light
    leak.set_viewport_size({"width": 360, "height": 700})
    leak.wait_for_function("() => document.documentElement.scrollWidth <= 360")


def test_hostile_text_is_text(show):
    frame = Frame(HOSTILE, HOSTILE, 1, None, None, "user", HOSTILE, HOSTILE, HOSTILE)
    job = process(20 + T, {Site("block", (frame,)): T}, label=HOSTILE, host=HOSTILE, status=9)
    used = readings(T, used=100, free=900)
    gpu = Gpu(*[HOSTILE] * 4, 1000 * MIB, used.used, used.free)
    there = host(
        job,
        name=HOSTILE,
        marks=((5, HOSTILE),),
        segments=(Segment(HOSTILE, MIB, MIB, (HOSTILE,)),),
        gpus=(replace(gpu, opened={HOSTILE: 0}, held={HOSTILE: gpu.used}),),
    )
    side = Side(Recording((there,), command=(HOSTILE,), path=HOSTILE))
    page = show(report_page(side))
    for selector in ("h1", ".subject", ".flame", ".frame-detail", "#segments", ".gpus", "select"):
        assert HOSTILE in page.text_content(selector)
    assert page.input_value("textarea").count("````") == 4
    assert page.locator("img").count() == 0
    assert show(comparison_page(compare(side, side), side, side)).locator("img").count() == 0


def test_the_odd_one_of_1024_ranks_in_a_small_page(show):
    data = report_page(Side(recording(*ranks(1024, 777))))
    assert len(data) < 2_000_000
    page = show(data)
    assert "oddest of 8; in all, 1 of 1024 differ" in page.inner_text(".readout")
    (odd,) = page.locator(".odd button").all_inner_texts()
    assert odd.startswith("rank 777 +1")


def test_a_comparison_side_by_side(show):
    before = Side(recording(process(100, {OTHER: 90})))
    after = Side(recording(process(300, {OTHER: 90, LINE: 200})))
    page = show(comparison_page(compare(before, after), before, after))
    assert page.inner_text("h1").startswith("REGRESSION")
    assert page.locator(".sides .uplot").count() == 2
    assert "+200 MiB, from 0 B to 200 MiB" in page.inner_text(".frame-detail")


@pytest.mark.parametrize(
    "arguments",
    [
        ["report", "recordings/leak"],
        ["report", "recordings/gpu-hoarding"],
        ["report", "data/pasted/ranks-one-leaks.csv"],
        ["report", "data/pasted/free-h.txt"],
        ["compare", "recordings/spike", "recordings/leak"],
        ["compare", "data/pasted/pip-list.txt", "data/pasted/pip-freeze.txt"],
    ],
    ids=" ".join,
)
def test_from_the_command_line(show, tmp_path, arguments):
    done = memwhy(*arguments, "--json", "--html", tmp_path / "out.html", cwd=ROOT / "tests")
    page = show((tmp_path / "out.html").read_bytes())
    assert json.loads(done.stdout)["summary"] in page.inner_text("h1 >> nth=0")
