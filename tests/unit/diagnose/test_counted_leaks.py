"""A leak that is too slow to show in a process's size is found by counting its container's
entries."""

import numpy as np
import pytest
from support.synthetic import T, process, recording

from memwhy.diagnose import diagnose
from memwhy.model.notes import Note
from memwhy.model.series import Readings

ANSWERED_S = 15
AUDIT = {
    "state": "kept",
    "path": ["AUDIT"],
    "container_type": "list",
    "entries": 60,
    "entries_per_second": 4,
    "bytes_per_second": 12_000,
}
LOST = {"state": "lost", "bytes_per_second": 12_000}


def report_of(*walks, entries=None, removed=0, until_s=60, is_server=False, gone=None, **fields):
    """Diagnose a process of flat size.

    Each walk is (time, holder), and `entries` a function of time.
    """
    series = [] if entries is None else [0]
    notes = tuple(
        Note("holders", at, {"began_ago_s": 4, "ended_ago_s": 0, "holders": [x], "series": series})
        for at, x in walks
    )
    if is_server:
        notes += (Note("lifecycle", 1, "ready"),)
    gauges = fields.pop("gauges", {})
    if entries is not None:
        times = T[(T >= ANSWERED_S) & (until_s >= T)]
        columns = {"entries": entries(times), "removed": np.full_like(times, removed)}
        if gone is not None:
            columns["gone"] = gone & (times == times[-1])
        values = np.stack([*columns.values()], axis=1)
        gauges["entries-0"] = Readings(tuple(columns), times, times, values, values)
    return diagnose(recording(process(200, cpu_ms=50 * T, notes=notes, gauges=gauges, **fields)))


def test_a_list_that_gains_and_never_loses_is_a_leak_though_the_size_is_flat():
    [leak] = report_of((ANSWERED_S, AUDIT), entries=lambda t: 4 * t).findings
    assert (leak.severity, leak.holders[0].path) == ("problem", ("AUDIT",))
    assert leak.bytes_per_second == pytest.approx(12_000, rel=0.01)


@pytest.mark.parametrize(
    "entries", [lambda t: np.minimum(4 * t, 140), lambda t: 150 * (1 - np.exp(-t / 25))]
)
def test_a_container_that_levels_off_is_not_a_leak(entries):
    assert not report_of((ANSWERED_S, AUDIT), entries=entries).findings


def in_waves(phase, depth=0.5):
    """Return the length of a container that gains an entry for each request, under a slow wave."""
    turn = 2 * np.pi / 100
    return lambda t: 4 * (t + depth * (np.cos(phase) - np.cos(turn * t + phase)) / turn)


@pytest.mark.parametrize("kind", ["list", "dict"])
@pytest.mark.parametrize("phase", np.arange(0, 6.3, 0.5))
def test_a_servers_leak_is_a_problem_wherever_its_load_is_in_a_wave(kind, phase):
    holder = AUDIT | {"container_type": kind}
    [leak] = report_of((ANSWERED_S, holder), entries=in_waves(phase), is_server=True).findings
    assert leak.severity == "problem"


def test_a_servers_list_still_leaks_when_its_clients_are_starved():
    def entries(t):
        return np.minimum(4 * t, 140 + 0.5 * t)

    assert report_of((ANSWERED_S, AUDIT), entries=entries, is_server=True).verdict == "problem"


@pytest.mark.parametrize(
    ("kind", "entries"),
    [("list", lambda t: np.minimum(4 * t, 140)), ("dict", lambda t: 150 * (1 - np.exp(-t / 15)))],
)
def test_a_servers_container_that_levels_off_is_not_a_leak(kind, entries):
    holder = AUDIT | {"container_type": kind}
    assert not report_of((ANSWERED_S, holder), entries=entries, is_server=True).findings


@pytest.mark.parametrize("gone", [True, None])  # older recordings do not say
def test_a_container_that_was_replaced_is_not_a_leak(gone):
    report = report_of((ANSWERED_S, AUDIT), entries=lambda t: 4 * t, until_s=48, gone=gone)
    assert not report.findings


def test_a_leak_stands_while_its_readings_wait_for_a_slow_walk():
    report = report_of((ANSWERED_S, AUDIT), entries=lambda t: 4 * t, until_s=48, gone=False)
    assert report.verdict == "problem"


def test_a_variable_rebound_to_a_longer_list_is_not_a_leak():
    assert not report_of((55, AUDIT), entries=lambda t: 60 + 0 * t).findings


def test_a_variable_that_has_been_as_large_before_is_not_a_leak():
    def rows(size_bytes):
        return AUDIT | {"entries_per_second": None, "retained_bytes": size_bytes}

    def verdict(*sizes_bytes):
        return report_of(*zip((20, 40, 58), map(rows, sizes_bytes), strict=True)).verdict

    assert verdict(100_000, 340_000, 580_000) == "problem"
    assert verdict(580_000, 340_000, 580_000) == "healthy"


@pytest.mark.parametrize("rates", [(None, 12_000, 12_000), (120_000, 15_000, 7_000)])
def test_a_rebound_variable_that_has_risen_by_chance_is_not_a_leak(rates):
    found = zip((20, 40, 58), rates, strict=True)
    walks = [(at, AUDIT | {"bytes_per_second": rate}) for at, rate in found if rate]
    assert report_of(*walks).verdict == "healthy"


def test_a_container_with_removals_is_only_a_note_as_entries_may_expire():
    [note] = report_of((ANSWERED_S, AUDIT), entries=lambda t: 4 * t, removed=1).findings
    assert (note.severity, note.holders[0].has_removals) == ("note", True)


def test_a_container_with_a_capacity_is_not_a_leak():
    assert not report_of((ANSWERED_S, AUDIT | {"capacity": 900}), entries=lambda t: 4 * t).findings


def test_a_static_table_that_fills_is_not_a_leak():
    table = {"state": "kept", "path": ["datacache"], "bytes_per_second": 25_000}
    assert report_of((15, table), (50, table)).findings
    table["traits"] = ["static-table"]
    assert not report_of((15, table), (50, table)).findings


@pytest.mark.parametrize("heap_rate", [0, 25_000])
def test_a_holder_that_was_never_weighed_gains_no_more_than_its_heap(heap_rate):
    times = np.array([5.0, 11, 15, 46, 50])
    live = (200e6 + heap_rate * times)[:, None]
    census = {"census": Readings(("live",), times, times, live, live)}
    native = {"state": "kept", "path": ["connection"], "bytes_per_second": 250_000}
    report = report_of((15, native), (50, native), gauges=census)
    assert [each.bytes_per_second for each in report.findings] == pytest.approx(
        [heap_rate] if heap_rate else [], rel=0.1
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"status": 0, "has_ended": True},
        {"status": 1 << 8, "has_ended": True},
        {"settings": {"SLURM_JOB_END_TIME": "600"}},
    ],
)
def test_a_slow_leak_is_harmless_in_a_job_that_has_ended_or_soon_will(fields):
    assert report_of((ANSWERED_S, AUDIT), entries=lambda t: 4 * t, **fields).verdict == "healthy"


def test_lost_blocks_are_a_leak_only_if_two_walks_agree_on_the_rate():
    assert report_of((15, LOST), (50, LOST)).verdict == "problem"
    assert report_of((50, LOST)).verdict != "problem"
    assert report_of((15, LOST), (50, LOST | {"bytes_per_second": 900})).verdict == "healthy"
