"""The page's timeline, heat map and flame graphs, in a real Chromium."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support import ROOT
from support.pages import (
    LINE,
    OTHER,
    RECORDINGS,
    hover,
    legend,
    page_of,
    ranks,
    written_on_the_chart,
)
from support.synthetic import MIB, T, host, process, readings, recording, shares, site

from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.model.gauges import GpuUsage
from memwhy.model.gpu import Gpu
from memwhy.model.recording import Recording
from memwhy.model.sites import Frame, Site
from memwhy.render.description.clock import time_of_day
from memwhy.render.page.comparison import comparison_page
from memwhy.render.page.report import report_page
from memwhy.sources import load
from memwhy.units import format_change, format_size

CORPUS = ROOT / "benchmarks" / "corpus"


def kept(name):
    folder = RECORDINGS / name if (RECORDINGS / name).exists() else CORPUS / name / "recording"
    return Side(load([str(folder)]))


def shown(show, side, **options):
    return show(report_page(side.job, side.report), **options)


def ticks(page):
    return page.evaluate("timelines[0].charts[0].plot.axes[0]._values")


@pytest.mark.parametrize("name", ["leak", "holder-kept", "leak-shared", "slow.43-mb-an-hour"])
def test_the_start_of_growth_has_the_size_that_the_legend_gives_there(show, name):
    page = shown(show, kept(name))
    (size,) = re.findall(r"growing since [\d:]+, from ([\d.]+ [KMG]iB)", written_on_the_chart(page))
    hover(page, page.evaluate("timelines[0].charts[0].onsets[0].time"))
    assert legend(page)["total"] == size


def test_a_gpu_leak_is_drawn_on_the_gpus_chart(show):
    page = shown(show, kept("leak-gpu"))
    assert "growing since" not in written_on_the_chart(page)
    assert re.search(r"growing since [\d:]+, from 5\d\d MiB", page.text_content(".gpus canvas"))
    assert page.evaluate("timelines[0].charts[1].plot.scales.y.max") < 2 << 30
    assert "which has 32 GiB" in page.inner_text(".gpus .u-title")


def test_a_gpu_leak_beside_a_large_model_fills_its_chart(show):
    sizes = 30_000 + 20 * T
    usage = readings(GpuUsage, T, used=sizes, free=80_000 - sizes)
    gpu = Gpu("node", "GPU-1", "A100", "GPU 0", 80_000 * MIB, usage.used, usage.free)
    gpu = replace(gpu, opened={"job": 0}, held={"job": usage.used})
    page = show(page_of(Recording((host(process(100, cpu_ms=500 * T), gpus=(gpu,)),))))
    scale = page.evaluate("timelines[0].charts[1].plot.scales.y")
    assert 1200 * MIB / (scale["max"] - scale["min"]) > 0.5
    assert "does not start at 0" in page.inner_text(".gpus .u-title")


@pytest.mark.parametrize(
    "name", ["causes.with-a-spike", "holder-kept", "leak", "out-of-memory", "hpc.gather"]
)
def test_memory_stays_traced_up_to_a_free_an_exit_or_a_death(show, name):
    side = kept(name)
    page = shown(show, side)
    untraced = page.evaluate("Math.max(...timelines[0].columns().get('unexplained'))")
    assert untraced < 0.1 * side.report.peak_bytes


def test_a_spike_that_no_line_made_stays_untraced(show):
    page = show(page_of(recording(process(100 + 400 * (abs(T - 30) < 1), {OTHER: 90}))))
    hover(page, 30.5)
    assert (legend(page)["traced to lines"], legend(page)["not traced"]) == ("90 MiB", "410 MiB")


def test_a_plateau_between_two_readings_of_the_sites_is_traced_to_its_end(show):
    spike = 400 * ((T > 28) & (T < 31.9))
    job = process(100 + spike, {})
    job = replace(job, sites=shares(T[::10], {OTHER: 90, LINE: spike[::10]}))
    page = show(page_of(recording(job)))
    hover(page, 31.7)
    assert (legend(page)["traced to lines"], legend(page)["not traced"]) == ("490 MiB", "10 MiB")


def test_a_kill_just_past_the_last_reading_has_its_mark(show):
    job = replace(process(20 + 2 * T, {LINE: 2 * T}, status=9, is_root=True), end_s=60.3)
    written = written_on_the_chart(show(page_of(replace(recording(job), status=9))))
    assert "✕ job (pid 1): SIGKILL" in written
    assert "growing since" in written


def test_a_death_by_refusal_has_its_mark(show):
    assert "(pid 6718): out of memory" in written_on_the_chart(shown(show, kept("out-of-memory")))


def test_the_axis_has_the_clock_of_the_cards(show):
    side = kept("spike")
    page, at_peak = shown(show, side), time_of_day(side.recording, side.report.peak_seconds)
    assert f"at {at_peak}" in page.inner_text("main > section >> nth=0")
    assert legend(page)["at"].startswith(at_peak[:5])
    times_s = page.evaluate("timelines[0].charts[0].plot.axes[0]._splits")
    assert len(times_s) > 3
    assert ticks(page) == [time_of_day(side.recording, each + 0.001) for each in times_s]


def test_a_dashboards_axis_has_its_timestamps(show):
    page = shown(show, Side(load([str(ROOT / "tests/data/pasted/grafana-formatted.csv")])))
    assert {"10:00", "14:00"} <= set(ticks(page))


def test_the_comma_steps_inside_the_zoomed_view(show):
    page = show(page_of(recording(*ranks(1, 0))))
    page.press(".chart", "+")

    def press(key):
        page.press(".chart", key)
        return float(legend(page)["at"].split()[0])

    last, earlier = press(","), press(",")
    assert 44.7 < earlier < last <= 45
    assert [press(".") for _ in range(3)] == [last] * 3
    assert page.inner_text(".range") == "15 s to 45 s"


def workers(rates, count):
    return [
        replace(
            process(
                100 + rates.get(n, 0) * T,
                {LINE: rates.get(n, 0) * T, OTHER: 90},
                label=f"server worker {n}",
                group="server worker",
                cpu_ms=500 * T,
            ),
            pid=4000 + n,
        )
        for n in range(count)
    ]


@pytest.mark.parametrize("rates", [{1: 20, 2: 0.3}, dict.fromkeys(range(30), 2)])
def test_every_process_that_a_finding_names_is_listed_under_the_heat_map(show, rates):
    side = Side(recording(*workers(rates, 40)))
    named = {id_ for finding in side.report.findings for id_ in finding.processes}
    assert len(named) == len(rates)
    listed = shown(show, side).locator(".odd button").all_text_contents()
    for number, rate in rates.items():
        (own,) = (text for text in listed if f"(pid {4000 + number})" in text)
        assert own.endswith(f"gains {format_size(rate * MIB)}/s")


def test_a_share_at_the_peak_is_of_the_peak(show):
    page = show(page_of(recording(process(400, {OTHER: 100}))))
    assert "100 MiB, 25% of the 400 MiB peak" in page.inner_text(".frame-detail")


@pytest.fixture
def flames(show):
    """`main` calls `wide` and `narrow`, which call others, and one that is too small to draw."""

    def stack(*names):
        frames = (Frame(name, "/job.py", 1, origin="user") for name in reversed(names))
        return Site("block", tuple(frames))

    sizes = {
        stack("main", "wide", "parse"): 600,
        stack("main", "narrow", "decode"): 200,
        stack("main", "narrow", "parse"): 100,
        stack("main", "tiny"): 1,
    }
    return show(page_of(recording(process(1000, sizes))))


def frames(page):
    return [text.split()[0] for text in page.locator(".flame button").all_inner_texts()]


def focused(page):
    return page.evaluate("document.activeElement.textContent").split()[0]


def test_down_follows_the_zoom(flames):
    flames.click(".flame button:has-text('narrow')")
    flames.keyboard.press("ArrowUp")
    flames.keyboard.press("ArrowDown")
    assert focused(flames) == "narrow"
    flames.keyboard.press("ArrowDown")
    assert focused(flames) == "decode"


def test_the_detail_follows_a_search_and_enter_goes_to_the_match(flames):
    flames.fill("[type=search]", "decode")
    assert flames.inner_text(".frame-detail").startswith("decode job.py:1  200 MiB")
    flames.press("[type=search]", "Enter")
    assert focused(flames) == "decode"
    assert "wide" in frames(flames)


def test_a_search_keeps_the_zoom(flames):
    flames.click(".flame button:has-text('narrow')")
    flames.fill("[type=search]", "parse")
    assert frames(flames) == ["all", "main", "narrow", "decode", "parse"]
    assert flames.inner_text(".frame-detail").startswith("parse job.py:1  100 MiB")
    assert flames.locator("#flames .unseen button").all_inner_texts() == ["parse job.py:1 600 MiB"]


def test_a_match_too_small_to_draw_is_listed(flames):
    flames.fill("[type=search]", "tiny")
    assert "tiny" not in frames(flames)
    flames.click("#flames .unseen button:has-text('tiny job.py:1 1 MiB')")
    assert frames(flames) == ["all", "main", "tiny"]


@pytest.fixture
def two_of_16():
    before, after = (Side(recording(*workers(rates, 16))) for rates in ({}, {3: 2, 7: 2}))
    comparison = compare(before, after)
    return comparison, comparison_page(comparison, before, after)


def test_a_comparisons_table_lines_and_flame_graph_have_the_jsons_figure(show, two_of_16):
    comparison, data = two_of_16
    breakdown, page = comparison.breakdown, show(data)
    change = format_change(breakdown.after_bytes - breakdown.before_bytes)
    assert page.locator("tbody tr >> nth=0").locator("td").all_inner_texts() == [
        "server worker (all 16)",
        format_size(breakdown.before_bytes),
        format_size(breakdown.after_bytes),
        change,
    ]
    assert f"{change} traced to lines" in page.inner_text("main")
    assert page.inner_text(".amount b") == change
    assert page.inner_text(".frame-detail").startswith(f"merge job.py  {change}, from 0 B")


def test_a_comparison_and_its_heat_map_fit_a_phone(show, two_of_16):
    page = show(two_of_16[1], width=360)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    last = page.locator("tbody tr >> nth=0").locator("td >> nth=-1").bounding_box()
    assert last["x"] + last["width"] <= 360
    name = page.locator(".heat .rows div >> nth=-1")
    box, canvas = name.bounding_box(), page.locator(".heat canvas >> nth=-1").bounding_box()
    assert 0 <= box["x"] <= box["x"] + box["width"] <= canvas["x"]
    assert name.evaluate("row => getComputedStyle(row, '::before').content") == '"4015"'
    assert canvas["width"] > 200


def test_a_comparison_of_peaks_has_the_peaks_flame_graph(show):
    def side(spike):
        brief = spike * (np.abs(T - 30) < 1)
        return Side(recording(process(40 + brief, {OTHER: 30, site(9, function="export"): brief})))

    before, after = side(0), side(430)
    page = show(comparison_page(compare(before, after), before, after))
    assert page.inner_text("[data-flame]") == "Change in the job's peak"
    assert "+430 MiB" in page.inner_text(".frame-detail")
