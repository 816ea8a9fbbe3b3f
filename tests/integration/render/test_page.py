"""The page, in a real Chromium."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from support import ROOT, memwhy
from support.pages import (
    EVALUATOR,
    LINE,
    OTHER,
    RECORDINGS,
    hover,
    legend,
    page_of,
    ranks,
    written_on_the_chart,
)
from support.synthetic import MIB, T, host, process, readings, recording

from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.diagnose import diagnose_job
from memwhy.diagnose.accounting.job import Job
from memwhy.holder import Holder
from memwhy.model.gauges import GpuUsage
from memwhy.model.gpu import Gpu
from memwhy.model.recording import Environment, Limit, Recording, SharedSegment
from memwhy.model.sites import Frame, Site
from memwhy.render.comparison import comparison_sections
from memwhy.render.page.comparison import comparison_page
from memwhy.render.page.report import report_page
from memwhy.render.terminal import plain_text
from memwhy.sources import load
from memwhy.units import format_size

HOSTILE = "</script></textarea><img src=x onerror=alert(1)><!--```{{7*7}}"


@pytest.fixture
def leak(show):
    return show(page_of(recording(*ranks(8, 5), limits=[Limit("user", 2000 * MIB)])))


def test_the_verdict_and_the_cure_come_first(leak):
    text = leak.inner_text("main > section >> nth=0")
    assert text.startswith("LEAK rank 5 ")
    assert "job.py:14 in merge" in text


def test_the_page_says_all_that_the_text_says(show):
    for name in ("leak", "spike", "gpu-hoarding"):
        page = show(page_of(load([str(RECORDINGS / name)])))
        text = page.input_value("textarea").split("```")[1].removeprefix("text")
        words = set(re.findall(r"\w[\w.:]*\w", page.inner_text("main")))
        lines = [line for line in text.split("\n") if "--verbose" not in line]
        assert set(re.findall(r"\w[\w.:]*\w", "\n".join(lines))) <= words


def test_the_top_of_each_chart_is_the_peak(show):
    for folder in sorted(path.parent for path in RECORDINGS.glob("*/expected.json")):
        report = diagnose_job(job := Job(load([str(folder)])))
        page = show(report_page(job, report))
        drawn = page.evaluate(
            "timelines[0].charts[0].plot.data.slice(1, 3).map(x => Math.max(...x))"
        )
        assert drawn == [report.peak_bytes] * 2, folder
        assert legend(page)["total"] == format_size(report.peak_bytes)
        assert f"peak {format_size(report.peak_bytes)}" in written_on_the_chart(page)


def test_the_figures_are_the_jsons_by_mouse_and_by_keyboard(show):
    report = diagnose_job(job := Job(load([str(RECORDINGS / "spike")])))
    page, parts = show(report_page(job, report)), {x.kind: x.bytes for x in report.peak_parts}
    at_peak = {"total": report.peak_bytes, "traced to lines": parts["traced"]}
    at_peak = {label: format_size(size) for label, size in at_peak.items()}
    page.press(".chart", ",")
    page.press(".chart", ",")
    assert legend(page)["total"] != at_peak["total"]
    page.press(".chart", ".")
    page.press(".chart", ".")
    assert legend(page).items() >= at_peak.items()
    hover(page, 7)
    assert legend(page)["total"] == format_size(job.recording.hosts[0].job.total.at(7))
    hover(page, page.evaluate("timelines[0].times[timelines[0].charts[0].peakIndex]"))
    assert legend(page).items() >= at_peak.items()


def test_no_value_before_the_first_reading(show):
    page = show(page_of(recording(process(100, times=T[T >= 10]))))
    hover(page, 5)
    assert legend(page) == {"at": legend(page)["at"], "total": "-", "heap": "-"}
    hover(page, 15)
    assert legend(page)["total"] == "100 MiB"


def test_buttons_lead_back_from_a_zoom_and_move_it(leak):
    steps = {"Zoom in": (15, 45), "Later": (22.5, 52.5), "Earlier": (15, 45), "Zoom out": (0, 60)}
    for name, (first, last) in steps.items():
        leak.get_by_role("button", name=name).click()
        assert leak.inner_text(".range") == f"{first} s to {last} s"


def test_a_killed_job_says_so_in_the_headline_and_the_summary(show):
    page = show(page_of(replace(recording(process(100, status=9, is_root=True)), status=9)))
    assert "SIGKILL" in page.inner_text("h1")
    assert "SIGKILL" in page.input_value("textarea")


def test_the_limit_of_a_death_at_ulimit_v_is_drawn(show):
    page = show(page_of(load([str(RECORDINGS / "out-of-memory")])))
    assert "the 391 MiB limit of ulimit -v" in written_on_the_chart(page)
    assert any(label.startswith("what the limit counts") for label in legend(page))


def test_two_files_of_one_name_are_two_frames(show):
    paths = [f"/env/site-packages/{name}/utils.py" for name in ("one", "two")]
    sites = {Site("block", (Frame("load", path, 7, origin="package"),)): 50 for path in paths}
    before, after = Side(recording(process(100, {OTHER: 90}))), Side(recording(process(120, sites)))
    for data in (page_of(after.recording), comparison_page(compare(before, after), before, after)):
        assert show(data).locator(".flame button", has_text="load utils.py").count() == 2


def test_a_search_gives_the_matching_frames_own_share(show):
    caller = replace(OTHER.stack[0], source="table = concat(parse(rows))")
    native = Frame("concat", None, None, "table.so", 1, "package")
    stacks = {(native, caller): 30, (EVALUATOR, caller): 20, (caller,): 50}
    page = show(page_of(recording(process(120, {Site("block", x): stacks[x] for x in stacks}))))
    for words, found in {"concat": "30 MiB", "pyeval": "20 MiB", "parse(": "100 MiB"}.items():
        page.fill("[type=search]", words)
        share = f"{int(found.split()[0]) / 120:.0%} of the 120 MiB peak"
        assert page.inner_text("#flames output") == f"{found} matches, {share}"
        assert page.locator(".flame .match").count() == 1


def test_the_heat_maps_rows_have_names_and_pids(leak):
    rows = leak.locator(".heat .rows div")
    assert rows.all_inner_texts() == [f"rank {n} (pid {4000 + n})" for n in range(8)]
    rows.nth(3).click(force=True)
    assert leak.input_value("select") == "rank 3"


def test_a_comparison_has_the_texts_bisect_command(show):
    def side(version, size):
        environment = Environment("python", "3.12", {"numpy": version}, {})
        found = recording(process(100 + size, {OTHER: 90, LINE: size}), environments=(environment,))
        return Side(replace(found, command=("python", "job.py")))

    before, after = side("1.0", 1), side("2.0", 200)
    comparison = compare(before, after)
    command = show(comparison_page(comparison, before, after)).inner_text("pre")
    assert command == "memwhy bisect package numpy --good 1.0 --bad 2.0 -- python job.py"
    assert command in plain_text(comparison_sections(comparison, after.recording.command))


def test_code_the_holders_picture_and_the_start_of_growth(show):
    sizes = {"container_type": "dict", "entries": 1130, "capacity": None, "share": 1}
    holder = Holder(
        state="kept",
        path=("app.cache", "value", ".body"),
        object_type=None,
        package=None,
        processes=("job",),
        **sizes,
    )
    found = recording(process(20 + 2 * T, {LINE: 2 * T}))
    page = show(page_of(found, holders=(holder,), began_seconds=12, advice="Call `a <b> c` now."))
    assert page.locator(".card p code").all_inner_texts()[0] == "a <b> c"
    assert "`" not in page.inner_text("main")
    assert page.locator(".chain code").all_inner_texts() == list(holder.path)
    assert "a dict (1,130 entries)" in page.inner_text(".chain .growing")
    assert "growing since 12 s into the recording" in written_on_the_chart(page)


def test_zoom_by_dragging_and_by_keyboard(leak):
    assert leak.inner_text(".range") == "0 s to 60 s"
    leak.locator(".u-over").scroll_into_view_if_needed()
    box = leak.locator(".u-over").bounding_box()
    leak.mouse.move(box["x"] + box["width"] / 4, box["y"] + 50)
    leak.mouse.down()
    leak.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50, steps=4)
    leak.mouse.up()
    scale = leak.evaluate("timelines[0].charts[0].plot.scales.x")
    assert (scale["min"], scale["max"]) == pytest.approx((15, 30), abs=0.2)
    leak.click("text=Whole run")
    leak.press(".chart", "+")
    assert leak.inner_text(".range") == "15 s to 45 s"


def test_selecting_a_rank_shows_its_own_memory(leak):
    assert "920 MiB" in leak.inner_text(".u-legend")
    leak.select_option("select", label="rank 2 (pid 4002)")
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
    assert leak.inner_text("#flames output") == "120 MiB matches, 13% of the 920 MiB peak"
    frames.first.press("ArrowDown")
    assert "line 3" in leak.inner_text(".frame-detail")
    leak.keyboard.press("Enter")
    assert frames.all_inner_texts() == ["all", "load job.py:3"]


def test_a_healthy_job_opens_at_the_peaks_flame_graph(show):
    filled = 300 * np.minimum(T / 30, 1)
    page = show(page_of(recording(process(120 + filled, {LINE: filled, OTHER: 90}))))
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
    used = readings(GpuUsage, T, used=100, free=900)
    gpu = Gpu(*[HOSTILE] * 4, 1000 * MIB, used.used, used.free)
    there = host(
        job,
        name=HOSTILE,
        marks=((5, HOSTILE),),
        segments=(SharedSegment(HOSTILE, MIB, MIB, (HOSTILE,)),),
        gpus=(replace(gpu, opened={HOSTILE: 0}, held={HOSTILE: gpu.used}),),
    )
    side = Side(Recording((there,), command=(HOSTILE,), path=HOSTILE))
    page = show(report_page(side.job, side.report, no_mask=True))
    for selector in (
        "h1",
        ".flame",
        ".frame-detail",
        ".inventory:has-text('Shared')",
        ".gpus",
        "select",
    ):
        assert HOSTILE in page.text_content(selector)
    assert HOSTILE.partition("`")[0] in page.text_content(".subject")
    assert page.input_value("textarea").count("````") == 2
    assert page.locator("img").count() == 0
    assert show(comparison_page(compare(side, side), side, side)).locator("img").count() == 0


def test_the_odd_one_of_1024_ranks_in_a_small_page(show):
    data = page_of(recording(*ranks(1024, 777)))
    assert len(data) < 2_000_000
    page = show(data)
    assert "oddest of 32; in all, 1 of 1024 differ" in page.inner_text(".readout")
    (odd,) = page.locator(".odd button").all_inner_texts()
    assert odd.startswith("rank 777 (pid 4777) +97 MiB")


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
    assert json.loads(done.stdout)["summary"].replace("`", "") in page.inner_text("h1 >> nth=0")
