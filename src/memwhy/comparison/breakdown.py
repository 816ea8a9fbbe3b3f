"""Breaks down the one change that a comparison's verdict is about, by kind of memory and by line.

The change is that of some groups of processes, the job's peak, its GPU peak or the host. There is
one `of_` function for each. The parts of a breakdown always add up to the change.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from memwhy.comparison.groups import RolePair
from memwhy.comparison.side import HEAP_KINDS, PartName, Side
from memwhy.comparison.sites import (
    SiteSizes,
    held_at_gpu_peaks,
    held_at_peak,
    noise_bytes,
    site_changes,
)
from memwhy.model.comparison import Breakdown, PeakChange, Subject
from memwhy.model.report import PeakPart

# The part that comes from a change in a group's number of instances, at their earlier size.
INSTANCES: PartName = ("instances", None)
_TRACED: PartName = ("traced", None)
_UNEXPLAINED: PartName = ("unexplained", None)


def _parts(changes: Counter[PartName], total_bytes: int, is_traced: bool) -> tuple[PeakPart, ...]:
    """Return the changes as parts that add up to `total_bytes`, the largest first.

    The largest absorbs the rounding. Unless both sides were traced, the parts of the heap are
    merged, since they would only show which side was.
    """
    merged = Counter[PartName]()
    for (kind, name), size in changes.items():
        merged[("heap", None) if kind in HEAP_KINDS and not is_traced else (kind, name)] += size
    ranked = sorted(merged, key=lambda part: -abs(merged[part]))
    for part in ranked[:1]:
        merged[part] += total_bytes - merged.total()
    return tuple(
        PeakPart(kind, merged[kind, name], name) for kind, name in ranked if merged[kind, name]
    )


def held_in(pairs: Sequence[RolePair], is_total: bool = True) -> Iterator[SiteSizes]:
    """Yield the bytes by site of each process in the traced pairs.

    They are weighted to add up to the groups' totals or, unless `is_total`, to the mean instance.
    """
    for pair in (each for each in pairs if each.is_traced):
        for side, role in enumerate((pair.before, pair.after)):
            for process in role.processes if role else ():
                assert role
                weight = (pair.size if is_total else 1) / len(role.processes)
                yield SiteSizes(side, process, role.held(process, pair.measurement), weight, role)


def of_groups(pairs: Sequence[RolePair]) -> Breakdown:
    """Break down the change in these groups, over all instances. They must share one measure."""
    changes = Counter[PartName]()
    for pair in pairs:
        old, new = (x.parts(pair.measurement) if x else {} for x in (pair.before, pair.after))
        for part in {**old, **new}:
            changes[part] += round((new.get(part, 0) - old.get(part, 0)) * pair.size)
        if old and new:
            more = pair.change.after_size - pair.change.before_size
            changes[INSTANCES] += round(more * sum(old.values()))
    held, traced, rest = [*held_in(pairs)], changes[_TRACED], changes[_UNEXPLAINED]
    # Memory that the samples miss counts as unexplained, so sampling error moves bytes between
    # these two parts. A part that is within that error is merged into the other.
    if traced and rest and min(abs(traced), abs(rest)) < noise_bytes(held):
        smaller, larger = sorted((_TRACED, _UNEXPLAINED), key=lambda part: abs(changes[part]))
        changes[larger] += changes.pop(smaller)
    before_bytes = sum(pair.change.before_total_bytes or 0 for pair in pairs)
    after_bytes = sum(pair.change.after_total_bytes or 0 for pair in pairs)
    return Breakdown(
        subject="groups",
        groups=tuple(pair.change.name for pair in pairs),
        before_bytes=before_bytes,
        after_bytes=after_bytes,
        parts=_parts(changes, after_bytes - before_bytes, all(pair.is_traced for pair in pairs)),
        sites=site_changes(held, is_lower=after_bytes < before_bytes),
    )


def _peak_breakdown(subject: Subject, peak: PeakChange, parts: tuple[PeakPart, ...]) -> Breakdown:
    sizes = {"before_bytes": peak.before_bytes, "after_bytes": peak.after_bytes}
    return Breakdown(subject=subject, groups=(), parts=parts, sites=peak.sites, **sizes)


def of_peak(peak: PeakChange, before: Side, after: Side) -> Breakdown:
    """Break down the change in the job's peak."""
    changes = Counter[PartName]()
    for sign, side in ((-1, before), (1, after)):
        whole = [PeakPart("unexplained", side.report.peak_bytes or 0)]
        for part in side.report.peak_parts or whole:
            changes[part.kind, part.name] += sign * part.bytes
    is_traced = all(any(each.traced for each in side.job.processes) for side in (before, after))
    return _peak_breakdown(
        "peak", peak, _parts(changes, peak.after_bytes - peak.before_bytes, is_traced)
    )


def of_gpu_peak(peak: PeakChange) -> Breakdown:
    """Break down the change in the job's peak of GPU memory."""
    parts = (PeakPart(f"gpu-{kind}", size) for kind, size in peak.parts.items() if size)
    return _peak_breakdown("gpu-peak", peak, tuple(parts))


def of_host(before_bytes: int, after_bytes: int, kinds: dict[str, int]) -> Breakdown:
    """Break down the change in the host's memory in use, which excludes the file cache."""
    changes = Counter[PartName]({(x, None): size for x, size in kinds.items() if x != "file"})
    changes["other", None] = after_bytes - before_bytes - changes.total()
    parts = _parts(changes, after_bytes - before_bytes, is_traced=False)
    sizes = {"before_bytes": before_bytes, "after_bytes": after_bytes}
    return Breakdown(subject="host", groups=(), parts=parts, sites=(), **sizes)


def held_for(
    breakdown: Breakdown, pairs: Sequence[RolePair], before: Side, after: Side
) -> list[SiteSizes]:
    """Return the bytes by site that the breakdown's `sites` were chosen from."""
    if breakdown.subject == "peak":
        return held_at_peak(before, after)
    if breakdown.subject == "gpu-peak":
        return held_at_gpu_peaks(before, after)
    return [*held_in([pair for pair in pairs if pair.change.name in breakdown.groups])]
