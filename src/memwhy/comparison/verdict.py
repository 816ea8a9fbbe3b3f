"""Compares two runs, and gives the verdict: regression, improvement, same or inconclusive.

A problem that is new or worse decides first. Next comes a rise in size, then a problem that has
gone or slowed, and then any other change in size. A verdict that rests on a run that failed, or was
not recorded whole, becomes inconclusive.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from memwhy.comparison import breakdown
from memwhy.comparison.changes import other_changes
from memwhy.comparison.cured import outcomes
from memwhy.comparison.gpus import gpu_peak_change, is_notable
from memwhy.comparison.groups import (
    SAME_LENGTH_FACTOR,
    WHOLE_JOB,
    RolePair,
    changes_of,
    pairs_of,
    whole_jobs,
)
from memwhy.comparison.holders import holder_changes
from memwhy.comparison.hosts import host_change, host_kinds
from memwhy.comparison.peaks import cause_of, peak_change
from memwhy.comparison.problems import SharedLeak, problems_only_in, shared_leaks
from memwhy.comparison.shifts import CHANGED_SHARE, LEAST_PEAK_BYTES
from memwhy.comparison.side import Side
from memwhy.comparison.sites import site_changes
from memwhy.comparison.validity import why_invalid_beside
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.comparison import (
    Breakdown,
    Comparison,
    ComparisonVerdict,
    HostChange,
    PeakChange,
    Subject,
)
from memwhy.model.naming import name_processes
from memwhy.model.report import Finding
from memwhy.units import format_change, format_rate_range, format_size

# A group's change counts only from this share of the job. Otherwise a small helper process, which
# has no spread between instances to measure its noise by, could decide the verdict.
LEAST_JOB_SHARE = 0.02
_MEASURES = {"level": "", "peak": " at its peak", "gpu": " of GPU memory"}


class Judgement(NamedTuple):
    """A verdict and its summary, and which figures to break down for it."""

    verdict: ComparisonVerdict
    summary: str
    subject: Subject = "groups"  # whose figures the summary gives
    pairs: Sequence[RolePair] = ()  # if groups are the subject


def counted_pairs(pairs: Sequence[RolePair]) -> list[RolePair]:
    """Return the pairs whose change is large enough to bear on the verdict."""
    job_bytes = sum(pair.change.before_total_bytes or 0 for pair in pairs)
    counted = []
    for pair in pairs:
        role = pair.after or pair.before
        if pair.change.change in ("higher", "lower"):
            least_bytes = LEAST_JOB_SHARE * job_bytes
        elif pair.change.change != "same" and role and not role.is_brief:
            least_bytes = max(LEAST_PEAK_BYTES, CHANGED_SHARE * job_bytes)
        else:
            continue
        if abs(pair.total_bytes) >= least_bytes:
            counted.append(pair)
    return counted


def _from_to(before_bytes: float | None, after_bytes: float | None) -> str:
    return f"from {format_size(before_bytes or 0)} to {format_size(after_bytes or 0)}"


def _factor(before_bytes: float, after_bytes: float) -> str:
    return f" ({after_bytes / before_bytes:.3g} times)" if before_bytes else ""


def _group_phrase(pair: RolePair) -> str:
    """Return a sentence on how one group's size changed."""
    group, shift, measure = pair.change, pair.shift, _MEASURES[pair.change.measure]
    is_several = max(group.before_size, group.after_size) > 1
    if group.change in ("added", "removed"):
        word = "new, and takes" if group.change == "added" else "gone, and took"
        in_all = f" in its {pair.size:,} instances" if is_several else ""
        return f"{group.name} is {word} {format_size(abs(pair.total_bytes))}{in_all}."
    went = f"went {_from_to(shift.before, shift.after)}{measure}"
    factor = _factor(shift.before, shift.after)
    if not is_several:
        return f"{group.name} {went}{factor}."
    totals = _from_to(group.before_total_bytes, group.after_total_bytes)
    if shift.statistic == "median":
        return f"{group.name} {went} an instance{factor}, and {totals} in all."
    return (
        f"The {shift.statistic} instance of {group.name} {went}{factor}, and all of them {totals}."
    )


def _peak_phrase(peak: PeakChange) -> str:
    sizes = peak.before_bytes, peak.after_bytes
    return f"The job's peak went {_from_to(*sizes)}{_factor(*sizes)}.{cause_of(peak)}"


def _by_peak(peak: PeakChange) -> Judgement:
    is_higher = peak.after_bytes > peak.before_bytes
    return Judgement("regression" if is_higher else "improvement", _peak_phrase(peak), "peak")


def _peak_sign(peak: PeakChange, pairs: Sequence[RolePair], before: Side, after: Side) -> int:
    """Return 1 if the job's peak rose, -1 if it fell, and otherwise 0.

    A move does not count if it may come from another number of instances, or from a longer run of
    the same growth.
    """
    matched = [(pair.before, pair.after) for pair in pairs if pair.before and pair.after]
    short_s, long_s = sorted(side.recording.duration_s for side in (before, after))
    is_growing = any(old.rate or new.rate for old, new in matched)
    has_moved_itself = any(pair.change.measure == "peak" for pair in counted_pairs(pairs))
    is_alike = (
        before.recording.mode == after.recording.mode == "run"
        and all(old.size == new.size for old, new in matched)
        and (has_moved_itself or not (is_growing and long_s > SAME_LENGTH_FACTOR * short_s))
    )
    return whole_jobs(peak.before_bytes, peak.after_bytes).shift.sign if is_alike else 0


def _by_groups(pairs: Sequence[RolePair], peak: PeakChange | None, peak_sign: int) -> Judgement:
    """Judge by the groups' sizes.

    The job's peak leads if it has moved, unless the groups' levels explain most of that.
    """
    if not any(pair.change.change not in ("added", "removed") for pair in pairs):
        return Judgement("inconclusive", "The two sides have no process in common.")
    counted = counted_pairs(pairs)
    net_bytes = sum(pair.total_bytes for pair in counted)
    has_moved = bool(counted) and abs(net_bytes) >= CHANGED_SHARE * max(
        abs(pair.total_bytes) for pair in counted
    )
    if not has_moved:
        if peak and peak_sign:
            return _by_peak(peak)
        if counted:
            return Judgement(
                "same", "Memory moved between groups of processes, and the total stayed."
            )
        return Judgement("same", "No group of processes changed by over 10% and beyond its noise.")
    lead = max(counted, key=lambda pair: pair.total_bytes * net_bytes)
    if peak and peak_sign * net_bytes > 0 and lead.change.measure != "gpu":
        is_level = is_majority(abs(net_bytes), abs(peak.after_bytes - peak.before_bytes))
        if lead.change.measure == "peak" or not is_level:
            return _by_peak(peak)
    alike = [pair for pair in counted if pair.change.measure == lead.change.measure]
    return Judgement(
        "regression" if net_bytes > 0 else "improvement", _group_phrase(lead), "groups", alike
    )


def _by_gpu_peak(peak: PeakChange) -> Judgement:
    went = _from_to(peak.before_bytes, peak.after_bytes)
    summary = f"The job's GPU memory went {went} at its peak.{cause_of(peak)}"
    is_higher = peak.after_bytes > peak.before_bytes
    return Judgement("regression" if is_higher else "improvement", summary, "gpu-peak")


def _by_host(host: HostChange, memory: dict[str, int]) -> Judgement:
    """Judge by the host's memory in use. `memory` is its change by kind."""
    before, after = host.before_used_bytes, host.after_used_bytes
    if not (before and after):
        return Judgement("inconclusive", "There are no figures of memory that both sides have.")
    went = f"The host's memory in use went {_from_to(before, after)}"
    if abs(after - before) <= CHANGED_SHARE * min(before, after):
        return Judgement("same", f"{went}, which is within 10%.")
    kind = max(memory.keys() - {"file"}, key=lambda name: memory[name] * (after - before))
    why = " That counts as cache, but cannot be reclaimed." if kind == "shared" else ""
    summary = f"{went}, led by {kind} memory ({format_change(memory[kind])}).{why}"
    return Judgement("regression" if after > before else "improvement", summary, "host")


def _leak_phrase(leak: SharedLeak) -> str:
    """Return a sentence on how the rate of a leak that both runs have changed."""
    sides = leak.before, leak.after
    run_s = max(each.side.recording.duration_s for each in sides)
    is_mean = leak.before.count != leak.after.count
    old, new = (each.rate(leak.by_step) / (each.count if is_mean else 1) for each in sides)
    if leak.by_step:
        rates = f"{_from_to(old, new)} a step"
    else:
        rates = f"from {format_rate_range(old, new, run_s)}"
    ids = dict.fromkeys(id_ for each in leak.after.findings for id_ in each.processes)
    names = name_processes([leak.after.side.recording.processes[id_] for id_ in ids])
    scope = " for the mean instance" if is_mean else " in all" if len(ids) > 1 else ""
    how = "faster" if leak.sign > 0 else "slower, but not cured"
    return f"A leak that both runs have is {how}: {rates}{scope}, in {names}."


def _with_subject(
    answer: Judgement,
    by_size: Judgement,
    findings: Sequence[Finding],
    pairs: Sequence[RolePair],
    has_gpu_peak: bool,
) -> Judgement:
    """Return a verdict that rests on `findings`, with the sizes to break down for it.

    Those are the peak's if it has moved most, and else those of the groups that have the findings
    or have changed.
    """
    if findings[0].memory == "gpu" and has_gpu_peak:
        return answer._replace(subject="gpu-peak")
    if by_size.subject == "peak" and by_size.verdict == answer.verdict:
        return answer._replace(summary=f"{answer.summary} {by_size.summary}", subject="peak")
    ids = {id_ for finding in findings for id_ in finding.processes}
    own = [
        pair
        for pair in pairs
        if pair in by_size.pairs
        or any(p.id in ids for role in (pair.before, pair.after) if role for p in role.processes)
    ]
    return answer._replace(pairs=[x for x in own if x.change.measure == own[0].change.measure])


def _why_unfounded(before: Side, after: Side, verdict: str, has_gone: bool) -> str | None:
    """Return why the verdict does not follow from these runs, or None if it does.

    A run that failed took at least what was seen, so it can still be the worse of the two.
    `has_gone` is whether a problem of the first run is absent from the second.
    """
    sides = {"first": (before, after), "second": (after, before)}
    if verdict == "regression":
        del sides["second"]
    elif verdict == "improvement" and after.report.ending.how == "out-of-memory":
        return "The second run ran out of memory, so what it needs is not known."
    elif verdict == "improvement" and has_gone:
        del sides["first"]
    for which, pair in reversed(sides.items()):
        if why := why_invalid_beside(*pair):
            return f"The {which} run's figures do not count. {why}"
    return None


def _by_size(
    before: Side, after: Side, pairs: Sequence[RolePair], peak: PeakChange | None
) -> tuple[Judgement, dict[str, int]]:
    """Judge by sizes alone. Also returns the change by kind of memory."""
    if (before.roles and after.roles) or any(each.change.name == WHOLE_JOB for each in pairs):
        kinds = Counter[str]()
        for pair in pairs:
            kinds.update(pair.change.memory)
        peak_sign = _peak_sign(peak, pairs, before, after) if peak else 0
        return _by_groups(pairs, peak, peak_sign), changes_of({}, kinds)
    if "pasted" not in (before.recording.mode, after.recording.mode):
        # The host's totals would be those of other people's work.
        return Judgement("inconclusive", "One side has no process that was measured."), {}
    memory = host_kinds(before.recording, after.recording)
    return _by_host(host_change(before.recording, after.recording), memory), memory


def _breakdown(
    answer: Judgement, comparison: Comparison, before: Side, after: Side
) -> Breakdown | None:
    used = comparison.host.before_used_bytes, comparison.host.after_used_bytes
    if answer.subject == "peak" and comparison.peak:
        return breakdown.of_peak(comparison.peak, before, after)
    if answer.subject == "gpu-peak" and comparison.gpu_peak:
        return breakdown.of_gpu_peak(comparison.gpu_peak)
    if answer.subject == "host" and used[0] and used[1]:
        return breakdown.of_host(used[0], used[1], comparison.memory)
    return breakdown.of_groups(answer.pairs) if answer.pairs else None


def compare(before: Side, after: Side) -> Comparison:
    """Return the differences between two runs, and the verdict on them."""
    pairs, peak = pairs_of(before, after), peak_change(before, after)
    by_size, memory = _by_size(before, after, pairs, peak)
    gpu_peak = gpu_peak_change(before, after)
    if gpu_peak and is_notable(gpu_peak):
        by_gpu = _by_gpu_peak(gpu_peak)
        is_of_gpu = any(pair.change.measure == "gpu" for pair in by_size.pairs)
        if by_size.verdict == "same" or (is_of_gpu and by_gpu.verdict == by_size.verdict):
            by_size = by_gpu
    new, gone = tuple(problems_only_in(after, before)), tuple(problems_only_in(before, after))
    leaks = [*shared_leaks(before, after)]
    faster = [leak for leak in leaks if leak.sign > 0 and leak.after.is_problem]
    slower = [leak for leak in leaks if leak.sign < 0 and leak.before.is_problem]
    worse = tuple(x for leak in faster for x in leak.after.findings if x.severity == "problem")
    earlier = [each for each in before.report.findings if each.severity == "problem"]
    problems = () if after.job.is_one_look else tuple(outcomes(earlier, before, after))
    answer = by_size
    if new or worse:
        summary = f"A new problem: {new[0].summary}" if new else _leak_phrase(faster[0])
        answer = _with_subject(
            Judgement("regression", summary), by_size, new or worse, pairs, bool(gpu_peak)
        )
    elif gone and by_size.verdict != "regression":
        is_cured = any(x.summary == gone[0].summary and x.outcome == "cured" for x in problems)
        start = "This problem has gone" if is_cured else "This problem does not show as it did"
        answer = Judgement("improvement", f"{start}: {gone[0].summary}")
        answer = _with_subject(answer, by_size, gone, pairs, bool(gpu_peak))
    elif slower and by_size.verdict != "regression":
        answer = Judgement("improvement", _leak_phrase(slower[0]))
        answer = _with_subject(answer, by_size, slower[0].before.findings, pairs, bool(gpu_peak))
    matched = [pair for pair in pairs if pair.before and pair.after]
    held = [*breakdown.held_in(matched, is_total=False)]
    sites = site_changes(held, is_lower=answer.verdict == "improvement")
    if why := _why_unfounded(before, after, answer.verdict, bool(gone)):
        answer, sites, peak, gpu_peak = Judgement("inconclusive", why), (), None, None
        new = gone = worse = ()
    elif answer.verdict == "regression" and (caveat := why_invalid_beside(after, before)):
        answer = answer._replace(summary=f"{answer.summary} {caveat}")
    lengths_s = [side.report.duration_seconds or 0 for side in (before, after)]
    comparison = Comparison(
        verdict=answer.verdict,
        summary=answer.summary,
        groups=tuple(pair.change for pair in pairs),
        memory=memory,
        sites=sites,
        peak=peak,
        changes=(),
        new_problems=new,
        gone_problems=gone,
        host=host_change(before.recording, after.recording),
        problems=problems,
        gpu_peak=gpu_peak,
        worse_problems=worse,
        duration_seconds=max(lengths_s) or None,
    )
    parts = _breakdown(answer, comparison, before, after)
    holders = holder_changes(parts, pairs, before, after) if parts else ()
    changed = (*sites, *(parts.sites if parts else ()))
    changes, summary = other_changes(before.recording, after.recording, changed), answer.summary
    has_packages = all(side.recording.hosts[0].environments for side in (before, after))
    if answer.verdict == "inconclusive" and has_packages and not (pairs or why):
        differ = f"{len(changes):,} of them differ" if changes else "they are the same"
        summary = f"With no figures of memory, only the packages were compared: {differ}."
    return replace(comparison, summary=summary, changes=changes, breakdown=parts, holders=holders)
