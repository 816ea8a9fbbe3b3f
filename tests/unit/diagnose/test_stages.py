"""Only repeated work can leak. A stage that runs once belongs to the peak."""

from dataclasses import replace

import numpy as np
import pytest
from support.synthetic import MIB, T, process, recording

from memwhy.diagnose import diagnose
from memwhy.model.notes import Note
from memwhy.model.sites import Frame, Site
from memwhy.probes.code.loops import looped_lines

TABLES = 8


def fetched_from(line, is_looped):
    """Return a site in `fetch()`, called from this line of the script."""
    inner = Frame("fetch", "/home/job.py", 3, origin="user", is_looped=is_looped and False)
    outer = Frame("<module>", "/home/job.py", line, origin="user", is_looped=is_looped)
    return Site("block", (inner, outer), block_bytes=4096)


def report_of(sites, times=T, status=0, notes=(), **options):
    sizes = 40 + sum(sites.values())
    job = process(sizes, sites, times=times, cpu_ms=500 * times, notes=notes)
    job = replace(job, status=status, has_ended=True, is_root=True)
    return diagnose(replace(recording(job, **options), status=status))


def tables(fill_share, is_looped):
    """Return sites that load one table each in turn, each during `fill_share` of its turn."""
    turns = T / T[-1] * TABLES
    return {
        fetched_from(10 + n, is_looped): 30 * ((turns - n) / fill_share).clip(0, 1)
        for n in range(TABLES)
    }


@pytest.mark.parametrize("length_s", [2, 20, 200, 2000])
@pytest.mark.parametrize("fill_share", [0.01, 1])
def test_a_script_that_loads_tables_is_healthy_at_any_speed(length_s, fill_share):
    report = report_of(tables(fill_share, is_looped=False), T * length_s / 60)
    assert (report.verdict, report.request_bytes) == ("healthy", 352 * MIB)


def test_sudden_steps_are_stages_even_without_source_code():
    assert report_of(tables(0.01, is_looped=None)).verdict == "healthy"


def test_a_step_is_a_leak_if_its_blocks_are_of_every_age():
    sites = tables(0.01, is_looped=None)
    ages = Note("ages", 59, {"span_s": 59, "born_bytes": [[MIB] * 8] * TABLES}, tuple(sites))
    assert report_of(sites, notes=(ages,)).verdict == "problem"


def test_growth_that_passes_from_loop_to_loop_is_a_leak():
    assert report_of(tables(1, is_looped=True)).verdict == "problem"


def one_call(holder=None, times=T, site=None, **options):
    """Diagnose a script whose one call gains throughout, and is walked twice if it has a holder."""
    found = {"state": "kept", "bytes_per_second": 4 * MIB} | (holder or {})
    body = {"began_ago_s": 10, "ended_ago_s": 0, "holders": [found]}
    notes = tuple(Note("holders", at, body) for at in (35, 50) if holder)
    return report_of({site or fetched_from(10, False): 4 * T}, times, notes=notes, **options)


def a_list(name, root):
    counts = {"container_type": "list", "entries": 900, "entries_per_second": 18}
    return {"path": [name], "types": [root, "list"], **counts}


TREES = a_list("trees in Forest.fit()", "frame")


@pytest.mark.parametrize(
    ("holder", "verdict"),
    [
        (TREES, "healthy"),
        (a_list("a local variable of the main thread > list", "native memory"), "healthy"),
        (a_list("self.outputs in Trainer.fit()", "frame"), "problem"),
        (a_list("trainer.outputs in fetch()", "frame"), "problem"),  # the script's own function
        (a_list("library.CACHE", "module"), "problem"),
        ({"state": "lost"}, "problem"),
        ({"path": ["model"], "types": ["module", "native memory"]}, "inconclusive"),
        (a_list("db > cache", "module") | {"entries_per_second": 0}, "inconclusive"),
        (None, "inconclusive"),
    ],
)
def test_one_long_call_of_a_finished_job_is_judged_by_its_holder(holder, verdict):
    assert one_call(holder).verdict == verdict


@pytest.mark.parametrize(
    ("holder", "is_looped", "verdict"),
    [
        (TREES, False, "healthy"),
        (TREES, True, "problem"),
        ({"path": ["total"]}, False, "problem"),
        (None, False, "problem"),
    ],
)
def test_a_callback_is_part_of_a_stage_only_if_the_call_keeps_its_results(
    holder, is_looped, verdict
):
    callback = Frame("<lambda>", "/home/job.py", 10, origin="user", is_looped=is_looped)
    library = Frame("fit", "/site-packages/forest.py", 80, origin="package", package="forest")
    site = Site("block", (callback, library, *fetched_from(10, is_looped).stack), block_bytes=4096)
    assert one_call(holder, site=site).verdict == verdict


@pytest.mark.parametrize(("entries", "verdict"), [(None, "inconclusive"), (900, "problem")])
def test_an_uncounted_holder_may_be_part_of_far_larger_stages(entries, verdict):
    table = {"state": "kept", "path": ["table"], "entries": entries, "bytes_per_second": MIB / 4}
    body = {"began_ago_s": 10, "ended_ago_s": 0, "holders": [table]}
    notes = tuple(Note("holders", at, body) for at in (20, 35, 55))
    report = report_of(tables(1, is_looped=False), status=15, stopped_s=60, notes=notes)
    assert report.verdict == verdict


@pytest.mark.parametrize("length_s", [3, 20])
def test_one_call_that_is_too_brief_to_be_counted_is_a_stage(length_s):
    report = one_call(times=T * length_s / 60)
    assert (report.verdict, report.request_bytes) == ("healthy", 352 * MIB)


def test_a_long_call_that_is_the_lesser_part_of_the_job_is_a_stage():
    sites = {fetched_from(9, False): 50 + 0 * T, fetched_from(10, False): 12 * (T - 40).clip(0)}
    assert report_of(sites, T * 10).verdict == "healthy"


def test_an_installed_programs_main_is_no_single_call():
    launcher = Frame("<module>", "/venv/bin/tool", 8, origin="user", is_looped=False)
    assert one_call(TREES, site=Site("block", (launcher,), block_bytes=4096)).verdict == "problem"


def test_a_call_in_which_steps_are_marked_is_a_loop():
    assert one_call(TREES, job={"steps": np.floor(T)}).verdict == "problem"


@pytest.mark.parametrize("holder", [TREES, None])
def test_one_call_that_gains_until_it_is_stopped_may_loop_inside(holder):
    assert one_call(holder, status=15, stopped_s=60).verdict == "problem"


def test_a_job_that_is_stopped_among_its_stages_has_not_shown_its_peak():
    report = report_of(tables(1, is_looped=False), status=15, stopped_s=60)
    assert (report.verdict, report.request_bytes) == ("inconclusive", None)
    assert "record for 3 min" in report.findings[0].advice


@pytest.mark.parametrize("readings", [3, 100])
def test_a_short_job_that_gains_in_a_loop_is_not_told_to_record_for_longer(readings):
    times = np.linspace(0, readings / 20, readings)
    report = report_of({fetched_from(10, is_looped=True): 100 * times / times[-1]}, times)
    assert report.verdict == "inconclusive"
    assert "give it more work" in report.findings[0].advice


def test_a_job_that_is_stopped_early_is_inconclusive():
    report = report_of({fetched_from(10, False): 50 + 0 * T}, T / 10, status=15, stopped_s=6)
    assert (report.verdict, report.detection_floor_bytes_per_second) == ("inconclusive", None)


def test_the_lines_inside_loops():
    source = (
        "a = f()\nfor x in a:\n    g(x)\nb = [\n    h(x) for x in a]\nwhile b: b.pop()\nc = 1\n"
    )
    assert looped_lines(source) == {2, 3, 4, 5, 6}
    assert looped_lines("print 'two'") is None
