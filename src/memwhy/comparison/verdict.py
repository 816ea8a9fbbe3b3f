"""Gathers the differences, and gives the verdict."""

from collections import Counter
from collections.abc import Sequence

from memwhy.comparison.changes import other_changes
from memwhy.comparison.cured import outcomes
from memwhy.comparison.gpus import gpu_peak_change, is_notable
from memwhy.comparison.groups import (
    CHANGED_SHARE,
    LEAST_PEAK_BYTES,
    WHOLE_JOB,
    Pair,
    changes_of,
    pairs_of,
)
from memwhy.comparison.hosts import host_change, host_kinds
from memwhy.comparison.peaks import cause_of, peak_change
from memwhy.comparison.problems import problems_only_in
from memwhy.comparison.side import Side
from memwhy.comparison.sites import site_changes
from memwhy.comparison.standing import doubt_beside
from memwhy.model.comparison import Comparison, ComparisonVerdict, HostChange, PeakChange
from memwhy.units import format_change, format_size

# A helper's change must add up to this share of the job. A lone process has no spread to go by.
LEAST_JOB_SHARE = 0.02
_MEASURES = {"level": "", "peak": " at its peak", "gpu": " of GPU memory"}

Answer = tuple[ComparisonVerdict, str]


def counted_pairs(pairs: Sequence[Pair]) -> list[Pair]:
    """The changes that bear on the verdict."""
    job_bytes = sum((p.change.before_bytes or 0) * p.change.before_size for p in pairs)
    counted = []
    for pair in pairs:
        role = pair.after or pair.before
        if pair.change.change in ("higher", "lower"):
            least_bytes = LEAST_JOB_SHARE * job_bytes
        elif pair.change.change != "same" and role and not role.is_brief:
            least_bytes = max(LEAST_PEAK_BYTES, CHANGED_SHARE * job_bytes)
        else:
            continue
        counted += [pair] * (abs(pair.total_bytes) >= least_bytes)
    return counted


def _phrase(pair: Pair) -> str:
    group = pair.change
    before, after = group.before_bytes or 0, group.after_bytes or 0
    each = " an instance" * (max(group.before_size, group.after_size) > 1)
    if group.change in ("added", "removed"):
        word = "new, and takes" if after else "gone, and took"
        return f"{group.name} is {word} {format_size(before + after)}{each}."
    factor = f" ({after / before:.3g} times)" if before else ""
    name = group.name.capitalize() if group.name == WHOLE_JOB else group.name
    return (
        f"{name} went from {format_size(before)} to {format_size(after)}"
        f"{_MEASURES[group.measure]}{each}{factor}."
    )


def _by_groups(pairs: Sequence[Pair]) -> Answer:
    if not any(pair.change.change not in ("added", "removed") for pair in pairs):
        return "inconclusive", "The two sides have no process in common."
    counted = counted_pairs(pairs)
    net_bytes = sum(pair.total_bytes for pair in counted)
    if not counted:
        return "same", "No group of processes changed by over 10% and beyond its noise."
    if abs(net_bytes) < CHANGED_SHARE * max(abs(pair.total_bytes) for pair in counted):
        return "same", "Memory moved between groups of processes, and the total stayed."
    lead = max(counted, key=lambda pair: pair.total_bytes * net_bytes)
    return "regression" if net_bytes > 0 else "improvement", _phrase(lead)


def _by_gpu_peak(peak: PeakChange) -> Answer:
    before, after = format_size(peak.before_bytes), format_size(peak.after_bytes)
    summary = f"The job's GPU memory went from {before} to {after} at its peak.{cause_of(peak)}"
    return "regression" if peak.after_bytes > peak.before_bytes else "improvement", summary


def _by_host(host: HostChange, memory: dict[str, int]) -> Answer:
    before, after = host.before_used_bytes, host.after_used_bytes
    if not (before and after):
        return "inconclusive", "There are no figures of memory that both sides have."
    went = f"The host's memory in use went from {format_size(before)} to {format_size(after)}"
    if abs(after - before) <= CHANGED_SHARE * min(before, after):
        return "same", f"{went}, which is within 10%."
    kind = max(memory.keys() - {"file"}, key=lambda name: memory[name] * (after - before))
    why = " That counts as cache, but cannot be reclaimed." * (kind == "shared")
    summary = f"{went}, led by {kind} memory ({format_change(memory[kind])}).{why}"
    return "regression" if after > before else "improvement", summary


def _unfounded(before: Side, after: Side, verdict: str, has_gone: bool) -> str | None:
    """Why the verdict does not follow. What a failed run took, it took: that much is sure."""
    sides = {"first": (before, after), "second": (after, before)}
    if verdict == "regression":
        del sides["second"]
    elif verdict == "improvement" and after.report.ending.how == "out-of-memory":
        return "The second run ran out of memory, so what it needs is not known."
    elif verdict == "improvement" and has_gone:
        del sides["first"]
    for which, pair in reversed(sides.items()):
        if why := doubt_beside(*pair):
            return f"The {which} run's figures do not count. {why}"
    return None


def compare(before: Side, after: Side) -> Comparison:
    pairs, host = pairs_of(before, after), host_change(before.recording, after.recording)
    if (before.roles and after.roles) or any(each.change.name == WHOLE_JOB for each in pairs):
        kinds = Counter[str]()
        for pair in pairs:
            kinds.update(pair.change.memory)
        memory, (verdict, summary) = changes_of({}, kinds), _by_groups(pairs)
    elif "pasted" not in (before.recording.mode, after.recording.mode):
        # The host's totals would be those of other people's work.
        memory, verdict, summary = {}, "inconclusive", "One side has no process that was measured."
    else:
        memory = host_kinds(before.recording, after.recording)
        verdict, summary = _by_host(host, memory)
    gpu_peak = gpu_peak_change(before, after)
    if gpu_peak and is_notable(gpu_peak) and verdict == "same":
        verdict, summary = _by_gpu_peak(gpu_peak)
    new, gone = tuple(problems_only_in(after, before)), tuple(problems_only_in(before, after))
    earlier = [each for each in before.report.findings if each.severity == "problem"]
    problems = () if after.job.is_one_look else tuple(outcomes(earlier, before, after))
    if new:
        verdict, summary = "regression", f"A new problem: {new[0].summary}"
    elif gone and verdict != "regression":
        is_cured = any(x.summary == gone[0].summary and x.outcome == "cured" for x in problems)
        start = "This problem has gone" if is_cured else "This problem does not show as it did"
        verdict, summary = "improvement", f"{start}: {gone[0].summary}"
    sites = site_changes(pairs, verdict == "improvement")
    peak = peak_change(before, after)
    is_by_peak = any(pair.change.measure == "peak" for pair in counted_pairs(pairs)[:1])
    if peak and verdict == "regression" and is_by_peak and not new:
        summary += cause_of(peak)
    if why := _unfounded(before, after, verdict, bool(gone)):
        verdict, summary, sites, peak, new, gone = "inconclusive", why, (), None, (), ()
    elif verdict == "regression" and (why := doubt_beside(after, before)):
        summary += f" {why}"
    changes = other_changes(before.recording, after.recording, sites)
    has_packages = all(side.recording.hosts[0].environments for side in (before, after))
    if verdict == "inconclusive" and has_packages and not (pairs or why):
        differ = f"{len(changes):,} of them differ" if changes else "they are the same"
        summary = f"With no figures of memory, only the packages were compared: {differ}."
    return Comparison(
        verdict=verdict,
        summary=summary,
        groups=tuple(pair.change for pair in pairs),
        memory=memory,
        sites=sites,
        peak=peak,
        changes=changes,
        new_problems=new,
        gone_problems=gone,
        host=host,
        problems=problems,
        gpu_peak=None if why and verdict == "inconclusive" else gpu_peak,
    )
