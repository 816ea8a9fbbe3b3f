"""Tests of when a cause pages and when it is resolved, on made-up verdicts."""

from dataclasses import replace

import pytest
from support.synthetic import process, recording

from memwhy.alerts.incidents import FORGET_AFTER_S, Incidents
from memwhy.alerts.live_status import live_status_of
from memwhy.alerts.metrics import MOST_HOLDERS, Metrics
from memwhy.holder import SAME_OBJECTS, Holder
from memwhy.model.report import Caller, Finding, ReportedSite

WORKERS = (process(100, label=name, group=name[:-1]) for name in ("web1", "web2", "cron1"))
QUIET = live_status_of(recording(*WORKERS, is_live=True))


def leak(*names, line=None, process_id="web1", **fields):
    caller = Caller("/srv/shop.py", line, None, None)
    sites = (ReportedSite(1, None, None, None, caller, None, None, None, (), ()),) if line else ()
    kept = (Holder(state="kept", path=(name,), share=1 / len(names)) for name in names)
    usual = {"severity": "problem", "kind": "leak", "holders": tuple(kept), "began_seconds": 0}
    return Finding(
        memory="heap",
        processes=(process_id,),
        bytes_per_second=1000,
        summary="It leaks.",
        advice="",
        sites=sites,
        **(usual | fields),
    )


def status(findings, age_s=600, **fields):
    report = replace(QUIET.report, findings=tuple(findings), duration_seconds=age_s)
    return replace(QUIET, report=report, **fields)


def story(*stretches, hold_s=300, pages_again=True):
    """Each stretch is its length and the findings that each verdict in it has, 10 s apart."""
    incidents, now_s, told = Incidents(hold_s, pages_again), 0, []
    for length_s, *findings in stretches:
        for _ in range(length_s // 10):
            changes = incidents.update(status(findings, 600 + now_s), now_s)
            told += [("page", now_s)] * len(changes.paged)
            told += [("resolved", now_s)] * len(changes.resolved)
            now_s += 10
    return told


def test_a_problem_pages_once_it_has_lasted_and_is_resolved_once_it_has_stayed_away():
    assert story((1000, leak("AUDIT")), (1000,)) == [("page", 300), ("resolved", 1290)]


def test_brief_problems_do_not_add_up_to_a_page():
    assert story(*[(60, leak("CATALOG")), (120,)] * 20) == []


def test_one_missed_verdict_neither_starts_the_hold_anew_nor_resolves_a_page():
    [(event, time_s)] = story(*[(200, leak("AUDIT")), (10,)] * 5)
    assert (event, 300 <= time_s <= 340) == ("page", True)


def test_a_cause_in_doubt_is_neither_paged_nor_resolved():
    doubt = leak("AUDIT", severity="note", kind="grew")
    assert story((1000, doubt)) == []
    assert story((400, leak("AUDIT")), (1000, doubt)) == [("page", 300)]


@pytest.mark.parametrize(("ahead_s", "told"), [(500, [("page", 0)]), (5000, [])])
def test_a_problem_pages_at_once_if_the_limit_is_nearer_than_the_growth_has_lasted(ahead_s, told):
    assert story((100, leak("AUDIT", seconds_to_limit=ahead_s))) == told


def pages(*findings, **options):
    stretches = ((10, each) for each in findings)
    return [event for event, _ in story(*stretches, hold_s=0, **options)].count("page")


def test_a_cause_that_becomes_clearer_or_moves_to_another_worker_pages_once():
    assert pages(leak(), leak(line=7), leak("AUDIT", line=7), leak("AUDIT", process_id="web2")) == 1


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (leak("CATALOG", line=7), leak("AUDIT", line=7)),
        (leak("CATALOG"), leak("CATALOG", "AUDIT")),
        (leak(line=7), leak(line=12)),
        (leak(), leak(process_id="cron1")),
    ],
)
def test_a_new_cause_pages_again(first, second):
    assert pages(first, second) == 2


def test_holders_that_keep_the_same_objects_are_one_cause():
    first, second = leak("by_id", "by_name").holders
    both = leak(holders=(first, replace(second, traits=(SAME_OBJECTS,))))
    assert pages(both, leak("by_name"), leak("by_id")) == 1


def test_a_cause_that_returns_pages_again_if_its_end_was_announced_or_long_ago():
    def count(gap_s, pages_again):
        stretches = (400, leak("AUDIT")), (gap_s,), (400, leak("AUDIT"))
        return [event for event, _ in story(*stretches, pages_again=pages_again)].count("page")

    assert [count(400, True), count(400, False), count(FORGET_AFTER_S + 10, False)] == [2, 1, 2]


def test_the_finding_of_a_process_that_has_ended_is_resolved_and_stays_so():
    incidents, told = Incidents(0, pages_again=True), []
    for now_s in range(0, 2 * FORGET_AFTER_S, 60):
        running = QUIET.running if now_s < 100 else frozenset()
        changes = incidents.update(status([leak("AUDIT")], running=running), now_s)
        told += [*changes.paged.values(), *changes.resolved]
    assert told == [told[0]] * 2


def test_metrics_have_a_bounded_number_of_holders_with_their_latest_lengths():
    findings = [leak(f"LIST{number}") for number in range(50)]
    [first] = findings[0].holders
    findings[0] = replace(findings[0], holders=(replace(first, entries=5, processes=("web1",)),))
    (metrics := Metrics("", None)).publish(
        status(findings, lengths={("web1", ("kept", ("LIST0",))): 80})
    )
    samples = {each.name: each.samples for each in metrics.collect()}
    assert len(samples["memwhy_holder_growth_bytes_per_second"]) == MOST_HOLDERS
    [entries] = samples["memwhy_holder_entries"]
    assert (entries.labels, entries.value) == ({"holder": "LIST0"}, 80)
