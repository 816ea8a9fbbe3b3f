"""A container with a capacity, such as a cache, excuses only the growth that it alone keeps."""

import pytest
from support.synthetic import MIB, T, process, recording, site

from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.diagnose import diagnose
from memwhy.model.notes import Note

CACHED, LEAKED = site(22), site(40)


def holder(name, mib_per_second, capacity=None, traits=()):
    return {
        "state": "kept",
        "path": [name],
        "container_type": "collections.deque" if capacity else "list",
        "bytes_per_second": mib_per_second * MIB,
        "entries": 580,
        "entries_per_second": 10,
        "capacity": capacity,
        "traits": list(traits),
    }


def recording_of(rates, *holders, allocations=()):
    """Record sites that grow at `rates`, in MiB/s.

    Each allocation is (holder index, site index).
    """
    sites = {line: rate * T for line, rate in rates.items()}
    body = {"began_ago_s": 3, "ended_ago_s": 1, "holders": list(holders)}
    body["allocations"] = [{"holder": a, "site": b, "size_bytes": MIB} for a, b in allocations]
    walk = Note("holders", 58, body, tuple(rates))
    return recording(process(20 + sum(sites.values()), sites, cpu_ms=500 * T, notes=(walk,)))


def report_of(rates, *holders, allocations=()):
    return diagnose(recording_of(rates, *holders, allocations=allocations))


def test_compare_sees_a_small_leak_come_and_go_beside_a_filling_cache():
    cache = holder("cache", 5, capacity=2000)
    healthy = Side(recording_of({CACHED: 5}, cache))
    leaking = Side(recording_of({CACHED: 5, LEAKED: 0.3}, cache, holder("history", 0.3)))
    worse, better = compare(healthy, leaking), compare(leaking, healthy)
    assert (worse.verdict, better.verdict) == ("regression", "improvement")
    assert worse.new_problems == better.gone_problems == leaking.report.findings[:1]


def test_a_filling_cache_alone_is_healthy():
    report = report_of({CACHED: 5}, holder("cache", 5, capacity=2000))
    assert (report.verdict, [each.kind for each in report.findings]) == (
        "healthy",
        ["filling-reserve"],
    )


def test_a_small_leak_beside_a_filling_cache_gets_its_own_line_holder_and_rate():
    holders = holder("cache", 5, capacity=2000), holder("history", 0.6)
    leak, cache = report_of({CACHED: 5, LEAKED: 0.6}, *holders).findings
    assert (leak.severity, leak.kind, cache.kind) == ("problem", "leak", "filling-reserve")
    assert (leak.holders[0].path, leak.sites[0].caller.line) == (("history",), 40)
    assert leak.bytes_per_second == pytest.approx(0.6 * MIB, rel=0.05)


@pytest.mark.parametrize("lines", [(22, 40), (40, 22)])
def test_holders_of_equal_rates_get_the_lines_that_the_walk_recorded(lines):
    holders = holder("cache", 2, capacity=2000), holder("history", 2)
    rates = {site(line): 2 for line in lines}
    findings = report_of(rates, *holders, allocations=[(0, 0), (1, 1)]).findings
    assert [each.sites[0].caller.line for each in findings] == [lines[1], lines[0]]
    assert findings[0].holders[0].allocated_at == f"job.py:{lines[1]}"


def test_a_bounded_container_bounds_nothing_that_an_unbounded_one_keeps_too():
    second = holder("recent", 5, capacity=2000, traits=["same-objects"])
    [leak] = report_of({LEAKED: 5}, holder("history", 5), second).findings
    assert (leak.severity, leak.kind) == ("problem", "leak")
    assert [(each.path, each.share) for each in leak.holders] == [
        (("history",), 1),
        (("recent",), 1),
    ]


def test_two_unbounded_holders_of_the_same_objects_are_both_in_the_cure():
    second = holder("index", 5, traits=["same-objects"])
    [leak] = report_of({LEAKED: 5}, holder("history", 5), second).findings
    assert "`history` and `index`" in leak.advice


@pytest.mark.parametrize(("gaps", "why"), [(("holders:waiting",), "walked twice"), ((), "agreed")])
def test_a_leak_with_no_holder_says_why(gaps, why):
    walks = (
        () if gaps else (Note("holders", 58, {"began_ago_s": 3, "ended_ago_s": 1, "holders": []}),)
    )
    job = process(20 + 5 * T, {LEAKED: 5 * T}, cpu_ms=500 * T, gaps=gaps, notes=walks)
    assert any(why in each.summary for each in diagnose(recording(job)).blind_spots)


def test_growth_that_no_holder_explains_is_not_excused():
    report = report_of({CACHED: 2, LEAKED: 3}, holder("cache", 2, capacity=2000))
    assert report.verdict != "healthy"


def test_entries_with_a_second_reference_are_not_excused():
    report = report_of({CACHED: 5}, holder("recent", 5, capacity=2000, traits=["shared"]))
    assert (report.verdict, "other references" in report.summary) == ("inconclusive", True)


def test_a_holders_share_is_of_all_the_growth():
    (leak,) = report_of({LEAKED: 5}, holder("history", 3)).findings
    assert leak.holders[0].share == pytest.approx(0.6, abs=0.02)


def test_a_walk_with_an_impossible_rate_excuses_nothing():
    (finding,) = report_of({CACHED: 2}, holder("cache", 1e302, capacity=5000)).findings
    assert (finding.kind, finding.holders) == ("leak", ())
