"""The evidence that each verdict needs, and that the suggested memory request is never too low."""

import runpy
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT
from support.synthetic import MIB, T, host, process, recording, site

from memwhy.diagnose import diagnose
from memwhy.model.recording import Limit, Peak, Recording

LINE = site(14)
CURVES = runpy.run_path(str(ROOT / "benchmarks" / "curves.py"))
BUSY = 500 * T


def traced(gained, **fields):
    return process(100 + gained, {LINE: gained}, **({"cpu_ms": BUSY} | fields))


def ended(*processes, status=0, **options):
    done = [replace(each, status=status, has_ended=True, is_root=True) for each in processes]
    return diagnose(replace(recording(*done, **options), status=status))


@pytest.mark.parametrize("shape", CURVES["SHAPES"], ids=lambda shape: shape.__name__)
def test_each_shape_of_a_multi_day_curve_gets_the_right_verdict(shape, tmp_path):
    rngs = map(np.random.default_rng, range(2))
    assert [CURVES["fault"](shape, rng, tmp_path / "curve.csv") for rng in rngs] == [None] * 2


@given(st.floats(0, 0.95), st.floats(50, 2000), st.integers(0, 2**32))
def test_a_leak_is_found_wherever_it_begins(share, gain, seed):
    times = np.linspace(0, 3600, 900)
    onset_s, noise = share * 3600, np.random.default_rng(seed).normal(0, 0.2, len(times))
    rate = gain / (3600 - onset_s)
    job = process(100 + rate * (times - onset_s).clip(min=0) + noise, times=times)
    (leak,) = diagnose(recording(job, limits=[Limit("user", 4000 * MIB)])).findings
    assert (leak.severity, leak.kind) == ("problem", "leak")
    in_the_noise_s = np.ptp(noise) / rate
    assert leak.began_seconds == pytest.approx(onset_s, abs=max(72, 2 * in_the_noise_s))
    assert leak.bytes_per_second == pytest.approx(rate * MIB, rel=0.1)
    assert leak.seconds_to_limit == pytest.approx((3900 - gain) / rate, rel=0.1)


def test_one_worker_of_eight_that_climbs_for_days():
    times = T * 7200
    workers = [process(500, label=f"w{n}", times=times) for n in range(7)]
    report = diagnose(recording(*workers, process(500 + T * 400 / 60, times=times)))
    assert (report.verdict, report.findings[0].processes) == ("problem", ("job",))


@pytest.mark.parametrize(("limit", "verdict"), [(650, "problem"), (6000, "inconclusive")])
def test_growth_that_slows_without_a_ceiling_is_never_healthy(limit, verdict):
    job = traced(117 * np.log1p(T))
    assert ended(job, limits=[Limit("user", limit * MIB)]).verdict == verdict


@pytest.mark.parametrize(("limit", "verdict"), [(495, "problem"), (600, "healthy")])
def test_a_known_ceiling_is_a_problem_only_above_a_limit(limit, verdict):
    report = ended(traced(400 * (1 - np.exp(-T / 16))), limits=[Limit("user", limit * MIB)])
    assert report.verdict == verdict


@pytest.mark.parametrize(
    ("cpu_ms", "verdict"), [(BUSY, "healthy"), (np.minimum(BUSY, 500 * 30), "inconclusive")]
)
def test_growth_has_levelled_off_only_if_the_work_went_on(cpu_ms, verdict):
    assert ended(traced(5 * np.minimum(T, 30), cpu_ms=cpu_ms)).verdict == verdict


def test_growth_that_comes_and_goes_with_the_work_is_a_leak():
    worked = (T - 15).clip(0, 25)
    (leak,) = ended(traced(5 * worked, cpu_ms=500 * worked)).findings
    assert (leak.severity, leak.began_seconds) == ("problem", pytest.approx(15, abs=1))
    assert leak.bytes_per_second == pytest.approx(5 * MIB, rel=0.05)


def test_a_job_that_loads_at_once_and_then_waits_is_healthy():
    loaded = np.minimum(T, 4)
    assert ended(traced(100 * loaded, cpu_ms=900 * loaded)).verdict == "healthy"


def test_a_recording_without_cpu_times_says_that_it_was_judged_by_the_clock():
    job = process(100 + 5 * np.minimum(T, 30))
    assert any("clock" in spot.summary for spot in diagnose(recording(job)).blind_spots)
    assert not any("clock" in spot.summary for spot in ended(traced(0 * T)).blind_spots)


@given(st.integers(0, 2**32))
def test_marked_steps_show_a_leak_however_unevenly_they_come(seed):
    ends_s = np.random.default_rng(seed).lognormal(0, 1, 20).cumsum()
    steps = np.searchsorted(ends_s * 59 / ends_s[-1], T)
    assert ended(traced(4.0 * steps), job={"steps": steps}).verdict == "problem"


@pytest.mark.parametrize(("seconds", "verdict"), [(1.5, "healthy"), (5, "inconclusive")])
def test_growth_at_the_very_end_of_a_job_that_succeeds(seconds, verdict):
    assert ended(traced(60 * (T - 60 + seconds).clip(min=0))).verdict == verdict


def test_brief_growth_is_a_problem_if_the_limit_is_as_near():
    job = traced(60 * (T - 55).clip(min=0))
    assert ended(job, limits=[Limit("user", 600 * MIB)]).verdict == "problem"


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({"gaps": ("unfinished",)}, "inconclusive"),
        ({"gaps": ("readings-stop",)}, "inconclusive"),
        ({"gaps": ("unfinished",), "is_live": True}, "healthy"),
    ],
)
def test_readings_must_reach_the_end_or_the_present(fields, verdict):
    assert diagnose(Recording((host(traced(0 * T), **fields),))).verdict == verdict


@pytest.mark.parametrize(
    ("status", "verdict", "words"),
    [(9, "inconclusive", "SIGKILL"), (11, "inconclusive", "SIGSEGV"), (768, "healthy", "status 3")],
)
def test_the_summary_says_how_a_job_ended(status, verdict, words):
    report = ended(traced(0 * T), status=status)
    assert report.verdict == verdict
    assert words in report.summary


def ranks(peaks, noticed_s):
    return [
        process(
            24,
            label=f"rank {n}",
            group="ranks",
            peak_rss_bytes=peak * MIB,
            peaks=(Peak(time_s, peak * MIB, {}),),
        )
        for n, (peak, time_s) in enumerate(zip(peaks, noticed_s, strict=True))
    ]


def test_brief_peaks_count_as_simultaneous():
    report = ended(*ranks([124] * 4, [30, 30.5, 31, 40]))
    assert 4 * 124 * MIB <= report.request_bytes < 1.5 * 4 * 124 * MIB


def test_peaks_that_the_readings_show_apart_do_not_add_up():
    turns = [process(24 + 300 * (n == T // 15), label=f"rank {n}") for n in range(4)]
    assert ended(*turns).request_bytes < 1.5 * (300 + 4 * 24) * MIB


def test_each_rank_is_given_what_the_largest_needs():
    report = ended(*ranks([520, 120, 120], [59] * 3))
    assert 520 * MIB < report.request_per_rank_bytes < 700 * MIB
    assert ended(traced(0 * T)).request_per_rank_bytes is None


def test_the_number_of_ranks_that_fit_goes_by_their_peaks():
    report = ended(*ranks([341] * 4, [30] * 4), limits=[Limit("user", 24 * 1024 * MIB)])
    assert report.groups[0].more_that_fit == 24 * 1024 // 341 - 4


def test_a_run_that_was_cut_short_gives_its_ceiling_or_no_request():
    filling = process(20 + 2 * T, {LINE: 2 * T}, reserved={LINE: 1536})
    assert ended(filling, status=15, stopped_s=60).request_bytes > 1556 * MIB
    assert ended(traced(0 * T), status=15, stopped_s=60).request_bytes is None


@given(st.integers(0, 2**32))
def test_any_curve_gets_a_report_whose_rates_are_positive(seed):
    rng = np.random.default_rng(seed)
    times = rng.exponential(1, rng.integers(2, 200)).round(rng.integers(3)).cumsum() + 1
    times = np.unique(np.append(times, 0))

    def curve():
        moves = rng.standard_t(2, len(times)) + rng.normal()
        return np.abs((moves * (rng.uniform(size=len(times)) < rng.uniform())).cumsum()) * 9

    steps = {"steps": np.floor(np.sort(curve()) * rng.integers(2))}
    job = process(curve(), {LINE: curve()}, times=times, shared=curve(), cpu_ms=np.sort(curve()))
    rates = [each.bytes_per_second for each in ended(job, job=steps).findings]
    assert all(rate is None or 0 < rate < np.inf for rate in rates)


def test_a_brief_rise_is_not_said_to_be_harmless_at_its_pace():
    times = np.linspace(56.5, 60, 71)
    last_step = process(10 + 70 * np.ceil((times - 56.5) / 0.8), label="as", times=times)
    report = diagnose(recording(process(3000), last_step))
    assert "leak" not in [each.kind for each in report.findings]


@pytest.mark.parametrize(
    ("steps_mib", "verdict"), [((9, 9, 9, 9), "problem"), ((3, 16, 3, 14), "inconclusive")]
)
def test_a_finished_program_leaks_in_a_few_steps_only_if_they_are_alike(steps_mib, verdict):
    sizes = 5 + sum(size * (19 + 13 * n < T) for n, size in enumerate(steps_mib))
    job = process(sizes, cpu_ms=900 * T, status=0, has_ended=True, is_root=True)
    assert diagnose(replace(recording(job), status=0)).verdict == verdict
