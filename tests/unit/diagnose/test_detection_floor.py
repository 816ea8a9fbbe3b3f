"""The detection floor, the slowest leak that a healthy verdict rules out, and `check`'s use of
it."""

from dataclasses import replace

import numpy as np
import pytest
from support.synthetic import MIB, T, process, readings, recording, site

from memwhy.comparison.gate import FAILED, PASSED, UNDECIDED, check
from memwhy.comparison.side import Side
from memwhy.diagnose import diagnose
from memwhy.model.series import Readings
from memwhy.units import DAY_S, parse_rate, parse_time

HEALTHY_SHAPES = {
    "flat": lambda rng, t: rng.normal(0, 0.5, len(t)),
    "garbage": lambda rng, t: rng.uniform(5, 200) * (t * rng.uniform(4, 40) % 1),
    "wave": lambda rng, t: rng.uniform(20, 300) * np.sin(t * rng.uniform(10, 30)) ** 2,
    "warm-up": lambda rng, t: 300 * (1 - np.exp(-t / rng.uniform(0.02, 0.15))),
    "late step": lambda rng, t: 200 * (t > rng.uniform(0.5, 0.85)),
    "shrinking": lambda rng, t: 100 * (1 - t),
}


@pytest.mark.parametrize("shape", HEALTHY_SHAPES)
def test_a_leak_at_twice_the_floor_is_not_healthy_under_other_noise(shape):
    verdicts = []
    for rng in map(np.random.default_rng, range(20)):
        times = T * rng.choice([1, 60, 1440])
        sizes = rng.uniform(100, 2000) + HEALTHY_SHAPES[shape](rng, T / T[-1])
        first, second = (sizes + rng.normal(0, 0.1, len(T)) for _ in range(2))
        floor = diagnose(recording(process(first, times=times))).detection_floor_bytes_per_second
        if floor:
            leaky = process(second + 2 * floor / MIB * times, times=times)
            verdicts.append(diagnose(recording(leaky)).verdict)
    assert len(verdicts) >= 15
    assert verdicts.count("healthy") <= 0.05 * len(verdicts)


def counted(conclusive=1, until_s=40, **fields):
    """Return a process of flat size whose objects were counted until `until_s`."""
    census = readings(Readings, np.array([3.0, 7, until_s]), live=200, conclusive=conclusive / MIB)
    return process(200, cpu_ms=50 * T, gauges={"census": census}, **fields)


def floor_of(*processes):
    return diagnose(recording(*processes)).detection_floor_bytes_per_second


def test_object_counts_lower_the_floor_to_a_doubling_in_a_day():
    assert floor_of(counted()) == pytest.approx(200 * MIB / DAY_S, rel=0.02)
    assert floor_of(counted(), process(1, label="sh", cpu_ms=0)) < 3000


@pytest.mark.parametrize(
    "processes",
    [
        [counted(conclusive=0)],
        [counted(until_s=9)],
        [counted(gaps=("foreign-malloc",))],
        [counted(), process(20, label="other", cpu_ms=50 * T)],
    ],
)
def test_without_usable_counts_the_floor_comes_from_the_size(processes):
    assert floor_of(*processes) > 2 * MIB / T[-1]


def test_a_finished_job_has_a_floor_in_its_summary():
    job = replace(counted(), status=0, has_ended=True, is_root=True)
    report = diagnose(replace(recording(job), status=0))
    assert report.detection_floor_bytes_per_second == pytest.approx(200 * MIB / 6000, rel=0.02)
    assert "Any steady leak above 2 MiB a minute would have shown" in report.summary


def test_freeing_everything_at_exit_does_not_hide_a_rise_between_the_censuses():
    sizes = np.where(T[-1] > T, 200 + 100 * ((T - 20) / 2).clip(0, 1), 50)
    job = replace(process(sizes, cpu_ms=50 * T), gauges=counted().gauges, status=0, has_ended=True)
    sized = replace(job, gauges={})
    assert floor_of(job) == floor_of(sized)


def gate(job, rate):
    return check(Side(recording(job)), None, None, parse_rate(rate))


def test_harmless_growth_can_still_fail_the_check():
    creep = process(9000 + 0.2 * T, {site(7): 0.2 * T, site(2): 8990}, cpu_ms=50 * T)
    failed = gate(creep, "10M/h")
    assert (failed.status, failed.reasons[0].sites[0].caller.line) == (FAILED, 7)
    assert gate(creep, "10M/s").status == PASSED


def test_a_limit_below_the_floor_says_how_long_to_record():
    assert gate(counted(), "20M/h").status == PASSED
    undecided = gate(process(200, cpu_ms=50 * T), "10M/h")
    assert undecided.status == UNDECIDED
    length_s = parse_time(undecided.reasons[-1].text.removeprefix("Record for ").split(" or")[0])
    assert gate(process(200, times=T * length_s / 60, cpu_ms=50 * T), "10M/h").status == PASSED


@pytest.mark.parametrize(
    ("text", "rate"),
    [("36M/h", 36 * MIB / 3600), ("1 KB / s", 1000), ("86.4GB/day", 1e6), ("6M/10min", MIB / 100)],
)
def test_rates_as_people_type_them(text, rate):
    assert parse_rate(text) == pytest.approx(rate)


@pytest.mark.parametrize("text", ["10M", "10M/", "/h", "0/h", "-1M/h", "10M/fortnight", "1M/0s"])
def test_malformed_rates_are_rejected(text):
    with pytest.raises(ValueError, match="is not a rate"):
        parse_rate(text)
