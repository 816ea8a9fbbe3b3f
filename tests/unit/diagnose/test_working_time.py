"""Growth is judged over the time that a process works: not its imports, shutdown or time
stopped."""

from dataclasses import replace

import numpy as np
import pytest
from support.synthetic import MIB, T, process, recording, site

from memwhy.diagnose import diagnose
from memwhy.model.gpu import Gpu
from memwhy.model.series import Series
from memwhy.model.sites import Frame, Site

LINE = site(14)
IMPORT = Site("block", (Frame("<module>", "/home/job.py", 1, origin="user", source="import big"),))


def finished(job, **options):
    done = replace(job, status=0, has_ended=True, is_root=True)
    return diagnose(replace(recording(done, **options), status=0))


def slow_job(gained, imports_s=28, **fields):
    sites = {IMPORT: 200 * (T / imports_s).clip(max=1), LINE: gained}
    return process(10 + sum(sites.values()), sites, cpu_ms=100 * T, **fields)


def ramp(rate, start_s, end_s):
    return rate * (T.clip(start_s, end_s) - start_s)


def gpu_with(held):
    series = Series.of_points(T, held * MIB)
    return (Gpu("node", "GPU-1", "card", "GPU 0", 16384 * MIB, used=series, held={"job": series}),)


def test_a_leak_between_slow_imports_and_a_slow_shutdown():
    report = finished(slow_job(ramp(2, 28, 43), shutdown_s=47))
    (leak,) = report.findings
    assert (report.verdict, leak.sites[0].caller.line) == ("problem", 14)
    assert leak.bytes_per_second == pytest.approx(2 * MIB, rel=0.1)


def test_a_rise_that_ends_well_before_the_shutdown_is_healthy():
    assert finished(slow_job(ramp(10, 28, 32), shutdown_s=52)).verdict == "healthy"


def test_growth_during_all_the_work_is_not_excused_as_a_last_stage():
    assert finished(slow_job(ramp(20, 58, 60), imports_s=58)).verdict == "inconclusive"


def test_a_run_that_is_nearly_all_imports_is_too_short_unless_it_finished():
    job = slow_job(0 * T, imports_s=20, shutdown_s=34)
    assert finished(job).verdict == "healthy"
    report = finished(job, stopped_s=34)
    assert (report.verdict, "of work, which is too short" in report.summary) == (
        "inconclusive",
        True,
    )


def test_a_late_import_is_no_start_up():
    sites = {IMPORT: 5 + ramp(100, 55, 56), LINE: 50 + 0 * T}
    assert finished(process(10 + sum(sites.values()), sites, cpu_ms=900 * T)).verdict == "healthy"


@pytest.mark.parametrize(("shutdown_s", "verdict"), [(47, "problem"), (None, "inconclusive")])
def test_a_gpu_leak_up_to_the_last_step_is_no_warm_up(shutdown_s, verdict):
    job = process(300, cpu_ms=100 * T, shutdown_s=shutdown_s)
    report = finished(job, gpus=gpu_with(300 + ramp(10, 0, 43)))
    assert (report.verdict, "warms up" in report.findings[0].advice) == (verdict, False)


@pytest.mark.parametrize("shutdown_s", [55, None])
def test_a_gpu_cache_that_fills_early_is_a_warm_up(shutdown_s):
    job = process(300, cpu_ms=100 * T, shutdown_s=shutdown_s)
    report = finished(job, gpus=gpu_with(300 + ramp(40, 0, 10)))
    assert (report.verdict, "warms up" in report.findings[0].advice) == ("healthy", True)


def stopped_between(start_s, end_s, gained_of, **fields):
    running_s = T - ramp(1, start_s, end_s)
    gained, is_stopped = gained_of(running_s), (start_s < T) & (end_s >= T)
    return process(
        100 + gained, {LINE: gained}, cpu_ms=500 * running_s, stopped=is_stopped, **fields
    )


@pytest.mark.parametrize("stop", [(15, 60), (10, 50), (20, 58)])
def test_a_leak_keeps_its_rate_however_long_it_is_stopped(stop):
    report = diagnose(recording(stopped_between(*stop, lambda running_s: 5 * running_s)))
    assert report.verdict == "problem"
    assert report.findings[0].bytes_per_second == pytest.approx(5 * MIB, rel=0.05)


@pytest.mark.parametrize(("stop", "verdict"), [((4, 60), "inconclusive"), ((20, 50), "healthy")])
def test_stopped_time_does_not_count_toward_a_long_enough_run(stop, verdict):
    report = diagnose(recording(stopped_between(*stop, np.zeros_like)))
    assert (report.verdict, "which does not count" in report.summary) == (verdict, True)


def test_one_stopped_process_among_running_ones_is_not_healthy():
    stopped = stopped_between(4, 60, lambda running_s: 5 * running_s, label="rank 1")
    report = diagnose(recording(stopped, process(100, label="rank 0", cpu_ms=900 * T)))
    assert (report.verdict, "rank 1 was stopped" in report.summary) == ("inconclusive", True)
