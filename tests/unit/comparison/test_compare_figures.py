"""A comparison gives one figure for each fact, and its parts add up."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT
from support.synthetic import MIB, T, process, recording, site

from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.model.notes import Note
from memwhy.render.comparison import comparison_sections
from memwhy.render.terminal import plain_text
from memwhy.sources import load

TABLE, LEAKED, BRIEF = site(3), site(7), site(9)


def worker(number=0, table=90, rate=0, spike=0, untraced=10, file=0, times=T, **fields):
    """Sizes are in MiB, and `rate` is in MiB a second."""
    sites = {TABLE: table + 0 * times, LEAKED: rate * times, BRIEF: spike * (abs(times - 30) < 1)}
    names = {"label": f"worker {number}", "group": "worker"}
    sizes = untraced + sum(sites.values())
    return process(sizes, sites, times=times, file=file, cpu_ms=500 * times, **names, **fields)


def side(*processes):
    return Side(recording(*processes))


def text_of(comparison):
    return " ".join(plain_text(comparison_sections(comparison)).split())


def lines_of(breakdown):
    return {each.caller.line: each.bytes / MIB for each in breakdown.sites}


def test_two_of_16_workers_begin_to_leak():
    before = side(*map(worker, range(16)))
    after = side(*(worker(n, rate=1.5 * (n < 2)) for n in range(16)))
    comparison = compare(before, after)
    (group,), breakdown = comparison.groups, comparison.breakdown
    assert (comparison.verdict, group.change, group.statistic) == (
        "regression",
        "higher",
        "largest",
    )
    assert group.before_bytes == group.after_bytes
    change_bytes = group.after_total_bytes - group.before_total_bytes
    assert change_bytes == 2 * (group.after_largest_bytes - group.before_largest_bytes)
    assert (breakdown.parts[0].kind, breakdown.parts[0].bytes) == (
        "traced",
        pytest.approx(change_bytes),
    )
    assert lines_of(breakdown) == {7: pytest.approx(change_bytes / MIB)}
    text = text_of(comparison)
    assert " same" not in text
    assert "worker (all 16): from none to 3 MiB/s" in text
    assert text.count("Made of") == 1


@pytest.mark.parametrize(("grown", "statistic"), [([60], "largest"), ([24] * 7, "mean")])
def test_a_few_larger_instances_are_a_regression_with_no_leak(grown, statistic):
    before = side(*map(worker, range(16)))
    after = side(*(worker(n, table=90 + sum(grown[n : n + 1])) for n in range(16)))
    comparison = compare(before, after)
    assert comparison.verdict == "regression"
    assert comparison.summary.startswith(f"The {statistic} instance of worker went from 100 MiB")
    assert compare(after, before).verdict == "improvement"


def test_work_that_moves_between_instances_is_the_same():
    before, after = (
        side(*(worker(n, x) for n, x in enumerate(y))) for y in ([90] * 5, [50, 90, 90, 90, 130])
    )
    assert compare(before, after).verdict == "same"


def test_a_start_up_is_no_growth():
    loading = 60 * (T / 3).clip(max=1)
    job = process(20 + loading, {TABLE: loading}, cpu_ms=1000 * T.clip(max=3))
    (group,) = compare(side(job), side(job)).groups
    assert group.before_bytes_per_second == group.after_bytes_per_second == 0


@pytest.mark.parametrize(("old", "new"), [(3.9, 5.6), (0.5, 5.6)])
def test_a_leak_that_speeds_up_is_reported_as_faster_and_not_as_new(old, new):
    before, after = (side(worker(table=4000, rate=10 * rate)) for rate in (old, new))
    comparison = compare(before, after)
    assert (comparison.verdict, comparison.new_problems) == ("regression", ())
    assert comparison.worse_problems == after.report.findings[:1]
    assert f"faster: from {10 * old:.0f} MiB/s to 56 MiB/s" in comparison.summary
    back = compare(after, before)
    assert (back.verdict, back.gone_problems) == ("improvement", ())
    assert "not cured" in back.summary


def test_a_faster_leak_counts_though_the_sizes_hide_it():
    before, after = (side(worker(table=1000, rate=rate)) for rate in (3.9, 5.6))
    comparison = compare(before, after)
    assert (comparison.verdict, comparison.groups[0].change) == ("regression", "same")


def test_the_same_leak_on_a_faster_machine_is_no_regression():
    def run(speed):
        job = worker(rate=2 * speed, times=T / speed, status=0, has_ended=True, is_root=True)
        return Side(replace(recording(job), status=0))

    assert [each.kind for each in run(2).report.findings] == ["leak"]
    assert not compare(run(1), run(2)).worse_problems


def test_runs_of_two_lengths_say_at_which_age_they_are_compared():
    comparison = compare(side(worker(rate=2)), side(worker(rate=4, times=3 * T)))
    (group,) = comparison.groups
    assert group.after_bytes - group.before_bytes == pytest.approx(
        2 * group.age_seconds * MIB, rel=0.02
    )
    assert "The runs differ in length" in text_of(comparison)
    assert text_of(comparison).count("job.py:7") == 1


def test_a_leak_on_another_line_is_new():
    other = process(100 + 5 * T, {site(20, function="other"): 5 * T}, group="worker")
    assert compare(side(worker(rate=0.5)), side(other)).summary.startswith("A new problem")


def test_a_peak_that_rose_far_more_than_the_level_is_the_headline():
    comparison = compare(side(worker(table=30)), side(worker(table=39, spike=421)))
    assert comparison.summary.startswith("The job's peak went from 40 MiB to 470 MiB")
    assert lines_of(comparison.breakdown) == {9: 421, 3: 9}


@pytest.mark.parametrize("brief_line", [9, 11])
def test_the_line_that_added_most_to_the_peak_comes_first(brief_line):
    def job(each, spike):
        sites = {site(line): each + 0 * T for line in (10, 11, 12)}
        sites[site(brief_line)] = spike * (abs(T - 30) < 0.5)
        return side(process(20 + sum(sites.values()), sites))

    comparison = compare(job(10, 0), job(60, 705))
    assert first_line_in(text_of(comparison)) == brief_line
    assert comparison.breakdown.sites[0].bytes >= 705 * MIB


def first_line_in(text):
    return int(text.partition("Made by job.py:")[2].split()[0])


def test_peaks_that_now_come_together_are_a_regression():
    def job(second_s):
        sizes = (100 + 400 * (abs(T - time_s) < 1) for time_s in (20, second_s))
        return side(*(process(x, label=f"w{n}", group="w") for n, x in enumerate(sizes)))

    comparison = compare(job(40), job(20))
    assert comparison.summary.startswith("The job's peak went from 600 MiB to 1 GiB")


def walked(rate):
    held = {
        "state": "kept",
        "path": ["AUDIT"],
        "retained_bytes": round(57 * rate * MIB),
        "bytes_per_second": rate * MIB,
    }
    return (Note("holders", 58, {"began_ago_s": 8, "ended_ago_s": 1, "holders": [held]}),)


def test_a_holder_changes_by_as_much_as_its_line():
    before, after = (side(worker(rate=rate, notes=walked(rate))) for rate in (2, 5))
    comparison = compare(before, after)
    (holder,) = comparison.holders
    change_bytes = holder.after.retained_bytes - holder.before.retained_bytes
    assert change_bytes == pytest.approx(comparison.breakdown.sites[0].bytes, rel=0.01)
    assert holder.after.bytes_per_second == pytest.approx(5 * MIB)


def test_a_holder_that_was_not_read_is_unknown():
    comparison = compare(side(worker()), side(worker(rate=5, notes=walked(5))))
    assert [(each.path, each.before) for each in comparison.holders] == [(("AUDIT",), None)]
    assert "AUDIT not seen" in text_of(comparison)


WORKERS = st.lists(
    st.fixed_dictionaries(
        {
            "table": st.integers(10, 400),
            "rate": st.sampled_from([0, 0, 2, 5]),
            "spike": st.sampled_from([0, 0, 0, 700]),
            "untraced": st.integers(1, 200),
            "file": st.integers(0, 50),
        }
    ),
    min_size=1,
    max_size=3,
)


@settings(max_examples=25)
@given(WORKERS, WORKERS)
def test_the_parts_add_up_to_the_change(old, new):
    times = np.linspace(0, 60, 61)
    before, after = (
        side(*(worker(n, times=times, **each) for n, each in enumerate(x))) for x in (old, new)
    )
    comparison = compare(before, after)
    (group,), breakdown = comparison.groups, comparison.breakdown
    mean_bytes = group.after_total_bytes / len(new) - group.before_total_bytes / len(old)
    assert sum(group.memory.values()) == pytest.approx(mean_bytes, abs=8)
    assert (breakdown is None) == (comparison.verdict == "same")
    if not breakdown:
        return
    whole = comparison.peak if breakdown.subject == "peak" else None
    sizes = (whole.before_bytes, whole.after_bytes) if whole else None
    sizes = sizes or (group.before_total_bytes, group.after_total_bytes)
    assert (breakdown.before_bytes, breakdown.after_bytes) == sizes
    parts = {part.kind: part.bytes for part in breakdown.parts}
    assert sum(parts.values()) == sizes[1] - sizes[0]
    # Each part is also what went into it, so none has only taken up a remainder.
    first, second = (sum(each["untraced"] for each in x) * MIB for x in (old, new))
    expected = second - first if whole else second - first / len(old) * len(new)
    # At the job's peak, a process's lines may be those of its next reading, a second later.
    ahead_bytes = sum(each["rate"] for each in old + new) * MIB if whole else 0
    assert parts.get("unexplained", 0) == pytest.approx(expected, abs=ahead_bytes + MIB / 100)
    listed_bytes = sum(each.bytes for each in breakdown.sites)
    unlisted_bytes = (
        ahead_bytes + MIB + 0.04 * max((abs(x.bytes) for x in breakdown.sites), default=0)
    )
    assert parts.get("traced", 0) == pytest.approx(listed_bytes, abs=unlisted_bytes)


@pytest.mark.parametrize(
    "names",
    [
        ("jvm.clean", "jvm.heap"),
        ("soak.flask", "soak.flask-leaks"),
        ("slow.43-mb-an-hour", "slow.5-mb-an-hour"),
        ("field-pandas-read-csv.fixed", "field-pandas-read-csv.leaky"),
    ],
    ids=" ".join,
)
def test_the_growth_of_real_runs_is_what_their_reports_say(names):
    sides = [Side(load([str(ROOT / "benchmarks/corpus" / x / "recording")])) for x in names]
    comparison = compare(*sides)
    (name,) = comparison.breakdown.groups
    (group,) = (each for each in comparison.groups if each.name == name)
    reported = [sum(f.bytes_per_second or 0 for f in each.report.findings) for each in sides]
    rates = group.before_bytes_per_second, group.after_bytes_per_second
    assert rates == pytest.approx(reported, rel=0.05, abs=0.05 * max(reported))
