"""The ledger's split of a process's memory always adds up, and growth is attributed by that
split."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.synthetic import MIB, T, process, recording, shares, site

from memwhy.diagnose import diagnose
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.job_ledger import parts_now
from memwhy.diagnose.accounting.ledger import ledger_of
from memwhy.model.recording import Peak
from memwhy.model.sites import Frame, Site

LINE, OTHER = site(14), site(3)
SEEDS = st.integers(0, 2**32)


def contradictory(rng, label="job"):
    """Return a process whose figures are random, and often add up to more than its size."""

    def curve():
        return np.abs(rng.uniform(0, 300) + rng.normal(0, rng.uniform(0, 9), len(T)).cumsum())

    return process(
        curve(),
        {LINE: curve(), OTHER: curve(), site(5, "pool", package="arrow"): curve()},
        label=label,
        file=curve(),
        shared=curve(),
        detail={"stacks": curve() / 9, "lazy_free": curve() / 9},
        heap={"free": curve() - 100},
    )


@given(SEEDS)
def test_a_processs_columns_add_up_to_what_is_resident(seed):
    job = contradictory(np.random.default_rng(seed))
    table = ledger_of(job).at(T)
    assert sum(table.values()) == pytest.approx(job.rss.low)
    assert min(column.min() for column in table.values()) >= 0


@given(SEEDS)
def test_the_jobs_parts_add_up_at_its_peak_and_now(seed):
    rng = np.random.default_rng(seed)
    recorded = recording(contradictory(rng, "a"), contradictory(rng, "b"))
    report = diagnose(recorded)
    assert sum(part.bytes for part in report.peak_parts) == report.peak_bytes
    last_bytes = int(recorded.hosts[0].job.total.high[-1])
    assert sum(part.bytes for part in parts_now(Job(recorded))) == last_bytes


def test_the_peak_names_each_part():
    filled = np.minimum(T / 20, 1) * (T < 50)
    job = process(
        400 * filled,
        {LINE: 200 * filled, site(5, "pool", package="arrow"): 100 * filled},
        file=30,
        detail={"stacks": 10, "lazy_free": 20},
        heap={"free": 40},
    )
    report = diagnose(recording(job))
    assert report.peak_seconds == 20
    assert [(part.kind, part.name, part.bytes // MIB) for part in report.peak_parts] == [
        *(("traced", None, 200), ("pool", "arrow", 100), ("free-heap", None, 40)),
        *(("unexplained", None, 30), ("file", None, 30), ("reclaimable", None, 20)),
        ("stacks", None, 10),
    ]


def test_a_peak_between_readings_has_its_parts_too():
    peak = Peak(30, 400 * MIB, {LINE: 300 * MIB, OTHER: 90 * MIB})
    job = process(100, {OTHER: 90}, peak_rss_bytes=400 * MIB, peaks=(peak,))
    parts = diagnose(recording(job)).peak_parts
    assert [(part.kind, part.bytes // MIB) for part in parts] == [
        ("traced", 390),
        ("unexplained", 10),
    ]


def rates(job):
    problems = (each for each in diagnose(recording(job)).findings if each.severity == "problem")
    return [(each.kind, each.memory, round(each.bytes_per_second / MIB, 1)) for each in problems]


def test_the_free_space_between_leaked_blocks_is_a_share_of_that_leak():
    job = process(20 + 5 * T, {LINE: 3 * T}, detail={"main_heap": 5 * T}, heap={"free": 2 * T})
    assert rates(job) == [("leak", "heap", 5)]
    assert "40% of that is free space" in diagnose(recording(job)).summary


@pytest.mark.parametrize(
    ("line", "expected"),
    [(9, [("leak", "stack", 5)]), (14, [("leak", "heap", 3), ("leak", "stack", 2)])],
)
def test_heap_growth_joins_a_thread_leak_only_if_the_same_line_made_both(line, expected):
    job = process(
        20 + 5 * T,
        {site(line, function="main"): 3 * T},
        threads=1 + 10 * T,
        detail={"stacks": 2 * T},
        makers=shares(T, {site(9, "thread"): 10 * T}, unit=1),
    )
    assert rates(job) == expected


def test_threads_that_pile_up_beneath_a_larger_swing():
    swing = np.random.default_rng(1).uniform(0, 4000, 7).repeat(43)
    job = process(swing + 0.5 * T, threads=1 + 50 * T, detail={"stacks": 2 * T})
    assert ("leak", "stack", 2) in rates(job)


def test_an_allocators_overhead_is_no_second_cause():
    job = process(20 + 5 * T, {LINE: 3 * T}, detail={"main_heap": 5 * T, "thread_heaps": 0})
    assert rates(job) == [("leak", "heap", 5)]


def test_fragmentation_is_inferred_where_free_heap_was_not_measured():
    job = process(20 + 5 * T, {LINE: 10}, detail={"main_heap": 5 * T, "thread_heaps": 0})
    assert rates(job) == [("fragmentation", "heap", 5)]
    assert "inferred" in diagnose(recording(job)).summary


def test_a_custom_allocator_that_grows_with_flat_live_bytes_is_fragmented():
    job = process(20 + 5 * T, {LINE: 10, site(5, "pool"): 5 * T}, gaps=("foreign-malloc",))
    assert rates(job) == [("fragmentation", "heap", 5)]


def test_with_no_evidence_growth_in_mallocs_heap_is_not_called_a_leak():
    regions = shares(T, {Site("anonymous-region", name="[heap]"): 5 * T})
    assert rates(process(20 + 5 * T, regions=regions)) == [("grew", "heap", 5)]


def test_pages_that_the_kernel_may_take_back_are_no_leak():
    job = process(2 + 5 * T, {site(7, "mapping"): 5 * T}, detail={"lazy_free": 5 * T})
    assert diagnose(recording(job)).verdict == "healthy"


@pytest.mark.parametrize("held", [0, 2000])
def test_site_growth_beyond_the_process_size_is_not_a_leak(held):
    job = process(20 + held, {LINE: 15 + 5 * T, OTHER: held})
    assert diagnose(recording(job)).verdict == "healthy"


def test_slow_imports_are_start_up_though_most_of_their_stacks_are_folded():
    loader = Frame("exec_module", "<frozen importlib._bootstrap>", 1, origin="generated")
    whole = Site("block", (loader, *LINE.stack))
    folded = Site("block", LINE.stack, is_folded=True)
    report = diagnose(recording(process(20 + 5 * T, {whole: T, folded: 4 * T})))
    assert report.verdict == "inconclusive"
    assert "starting up" in report.summary


def test_a_leak_over_hundreds_of_lines_is_shown_by_its_file():
    lines = {site(n): 0.02 * T for n in range(1, 301)}
    (leak,) = diagnose(recording(process(20 + 6 * T, lines))).findings
    (only,) = leak.sites
    assert (only.caller.file, only.caller.line) == ("/home/job.py", None)
    assert only.bytes == pytest.approx(leak.growth_bytes, rel=0.01)
