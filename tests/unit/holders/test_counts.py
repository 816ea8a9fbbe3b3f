"""Tests growth counts between censuses, the schedule of censuses, and the names of cache limits."""

import pytest

from memwhy.holders.counts import CensusTotals, GrowthCounts, TypeTally, has_lost_entries
from memwhy.holders.heap import LengthChange
from memwhy.holders.objects.python.limits import is_plain_limit, names_its_container
from memwhy.holders.paths import Length
from memwhy.record.collectors.rising import Rise
from memwhy.record.collectors.schedule import Schedule, count_budget_s
from memwhy.record.helpers.walker import ScanOutcome


def counts_of(live_bytes=(9, 9, 9), nodes=(5, 5, 5), grown=((), (), ())):
    counts = GrowthCounts()
    for time_s, (size, count, addresses) in enumerate(zip(live_bytes, nodes, grown, strict=True)):
        changes = [LengthChange(each, 1, 2) for each in addresses]
        counts.add(CensusTotals(time_s, size, {7: TypeTally(count, 48 * count)}), changes)
    return counts


@pytest.mark.parametrize(
    ("evidence", "is_growth"),
    [
        ({}, False),
        ({"grown": ((), (1,), (2,))}, False),
        ({"grown": ((), (1,), (2, 1))}, True),
        ({"nodes": (5, 9, 7)}, False),
        ({"nodes": (5, 6, 7)}, True),
        ({"live_bytes": (9, 9, 12)}, False),
        ({"live_bytes": (9, 10, 12)}, True),
    ],
)
def test_growth_needs_a_gain_in_two_spans_in_a_row(evidence, is_growth):
    assert counts_of(**evidence).shows_growth == is_growth


def test_steady_growth_ranks_before_a_larger_one_off_gain():
    assert counts_of(grown=((), (1,), (2, 1))).grown == [1, 2]


@pytest.mark.parametrize(
    ("after", "has_lost"),
    [
        (Length(4, oldest=(1, 2, 3, 4), newest=(4,)), False),  # appended
        (Length(4, oldest=(4, 1, 2, 3), newest=(3,)), False),  # put in front
        (Length(5, oldest=(4, 1, 2, 3, 5), newest=(5,)), False),  # sorted
        (Length(4, oldest=(2, 3, 4, 5), newest=(5,)), True),  # a queue that falls behind
        (Length(2, oldest=(1, 2), newest=(2,)), True),
        (Length(9, holes=1), True),
    ],
)
def test_a_removal_shows_even_while_the_length_rises(after, has_lost):
    assert has_lost_entries(Length(3, oldest=(1, 2, 3), newest=(3,)), after) == has_lost


def test_a_watched_container_remembers_a_removal_and_is_forgotten_when_it_dies():
    readings, counts = iter([Length(3), Length(2), Length(5), None]), GrowthCounts()
    counts.watch({1: lambda: next(readings)})
    seen = [counts.removals] + [counts.poll() or counts.removals for _ in range(3)]
    assert seen == [{}, {1: True}, {1: True}, {}]


@pytest.mark.parametrize(
    "name",
    ["max_entries", "_max_entries", "capacity", "limit", "maxsize", "MAX_ITEMS", "cacheSize"],
)
def test_these_names_are_limits(name):
    assert is_plain_limit(name, "Store")


@pytest.mark.parametrize(
    "name", ["size", "count", "batch_size", "max_retries", "rate_limit", "max_workers", "max_age"]
)
def test_these_names_are_not_limits(name):
    assert not (is_plain_limit(name, "Store") or names_its_container(name, "_entries"))


def test_a_limit_may_name_its_container():
    assert names_its_container("max_sessions", "_sessions")
    assert not names_its_container("max_sessions", "audit")


def look_times(outcomes, due):
    """Return when each look is due, if the looks have these outcomes."""
    schedule, times_s = Schedule(seen_s=0), []
    for outcome in outcomes:
        times_s.append(max([0, *times_s[-1:], due(schedule, times_s[-1] if times_s else 0)]))
        schedule.note(outcome, times_s[-1], 0.1, has_named=outcome == ScanOutcome.ANSWERED)
    return times_s


FIRST_ANSWER = [ScanOutcome.COUNTED, ScanOutcome.WALKED, ScanOutcome.ANSWERED]


def test_the_schedule_restarts_after_a_long_start_up():
    rise = Rise(since_s=0, span_s=1, bytes_per_second=1e6)
    times_s = look_times(
        [ScanOutcome.STARTING] * 40 + FIRST_ANSWER,
        lambda each, now_s: each.fast_due_s(rise, now_s, 1),
    )
    assert times_s[-1] - times_s[39] < 5


def test_walks_of_a_fast_rise_grow_rarer_once_it_is_answered():
    rise = Rise(since_s=0, span_s=1, bytes_per_second=1e6)
    outcomes = FIRST_ANSWER + [ScanOutcome.ANSWERED] * 17
    assert look_times(outcomes, lambda each, now_s: each.fast_due_s(rise, now_s, 1))[-1] > 1800


def test_a_slow_leak_has_two_answers_within_a_minute_and_a_quiet_job_few_counts():
    leak = [ScanOutcome.COUNTED, *FIRST_ANSWER, ScanOutcome.ANSWERED]
    assert look_times(leak, lambda each, _: each.count_due_s())[-1] < 40
    quiet = [ScanOutcome.COUNTED] + [ScanOutcome.QUIET] * 9
    assert look_times(quiet, lambda each, _: each.count_due_s())[-1] > 600


def test_a_leak_that_begins_after_a_quiet_time_is_answered_as_quickly():
    outcomes = [ScanOutcome.COUNTED, *[ScanOutcome.QUIET] * 6, *FIRST_ANSWER]
    *_, seen_s, _, answered_s = look_times(outcomes, lambda each, _: each.count_due_s())
    assert answered_s - seen_s < 10


def test_counts_settle_at_well_under_half_a_percent_of_a_core():
    assert count_budget_s(3600) < 0.0035 * 3600


def test_a_recycled_worker_is_not_first_counted_late_in_its_life():
    worker = Schedule(seen_s=100, life_s=20)
    assert [worker.is_too_late(100 + age_s) for age_s in (5, 15, 45)] == [False, True, False]
    worker.note(ScanOutcome.COUNTED, 105, 0.1, has_named=False)
    assert not worker.is_too_late(115)
