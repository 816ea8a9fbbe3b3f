"""The one change that a verdict is about, by part of the ledger and by line."""

from collections import Counter
from collections.abc import Iterator, Sequence

from memwhy.comparison.groups import Pair
from memwhy.comparison.side import HEAP_KINDS, PartName, Side
from memwhy.comparison.sites import Held, held_at_gpu_peaks, held_at_peak, noise_bytes, site_changes
from memwhy.model.comparison import Breakdown, PeakChange, Subject
from memwhy.model.report import PeakPart

# What instances that were added to a group, or taken from it, would have cost before.
INSTANCES: PartName = ("instances", None)
_TRACED: PartName = ("traced", None)
_UNEXPLAINED: PartName = ("unexplained", None)


def _parts(changes: Counter[PartName], total_bytes: int, is_traced: bool) -> tuple[PeakPart, ...]:
    """The largest first, and it takes up the rounding. Unless both sides were traced, the parts
    of the heap would only show which side was."""
    merged = Counter[PartName]()
    for (kind, name), size in changes.items():
        merged[("heap", None) if kind in HEAP_KINDS and not is_traced else (kind, name)] += size
    ranked = sorted(merged, key=lambda part: -abs(merged[part]))
    for part in ranked[:1]:
        merged[part] += total_bytes - merged.total()
    return tuple(
        PeakPart(kind, merged[kind, name], name) for kind, name in ranked if merged[kind, name]
    )


def held_in(pairs: Sequence[Pair], is_total: bool = True) -> Iterator[Held]:
    """Weighted to add up to the groups' totals, or else to the mean of an instance."""
    for pair in (each for each in pairs if each.is_traced):
        for side, role in enumerate((pair.before, pair.after)):
            for process in role.processes if role else ():
                assert role
                weight = (pair.size if is_total else 1) / len(role.processes)
                yield Held(side, process, role.held(process, pair.yardstick), weight, role)


def of_groups(pairs: Sequence[Pair]) -> Breakdown:
    """`pairs` have one measure, and are counted with all their instances."""
    changes = Counter[PartName]()
    for pair in pairs:
        old, new = (x.parts(pair.yardstick) if x else {} for x in (pair.before, pair.after))
        for part in {**old, **new}:
            changes[part] += round((new.get(part, 0) - old.get(part, 0)) * pair.size)
        if old and new:
            more = pair.change.after_size - pair.change.before_size
            changes[INSTANCES] += round(more * sum(old.values()))
    held, traced, rest = [*held_in(pairs)], changes[_TRACED], changes[_UNEXPLAINED]
    # What samples miss is unexplained, so their error shows in both of these parts.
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


def _of(subject: Subject, peak: PeakChange, parts: tuple[PeakPart, ...]) -> Breakdown:
    sizes = {"before_bytes": peak.before_bytes, "after_bytes": peak.after_bytes}
    return Breakdown(subject=subject, groups=(), parts=parts, sites=peak.sites, **sizes)


def of_peak(peak: PeakChange, before: Side, after: Side) -> Breakdown:
    changes = Counter[PartName]()
    for sign, side in ((-1, before), (1, after)):
        whole = [PeakPart("unexplained", side.report.peak_bytes or 0)]
        for part in side.report.peak_parts or whole:
            changes[part.kind, part.name] += sign * part.bytes
    is_traced = all(any(each.traced for each in side.job.processes) for side in (before, after))
    return _of("peak", peak, _parts(changes, peak.after_bytes - peak.before_bytes, is_traced))


def of_gpu_peak(peak: PeakChange) -> Breakdown:
    parts = (PeakPart(f"gpu-{kind}", size) for kind, size in peak.parts.items() if size)
    return _of("gpu-peak", peak, tuple(parts))


def of_host(before_bytes: int, after_bytes: int, kinds: dict[str, int]) -> Breakdown:
    """Of the memory in use, which the file cache is no part of."""
    changes = Counter[PartName]({(x, None): size for x, size in kinds.items() if x != "file"})
    changes["other", None] = after_bytes - before_bytes - changes.total()
    parts = _parts(changes, after_bytes - before_bytes, is_traced=False)
    sizes = {"before_bytes": before_bytes, "after_bytes": after_bytes}
    return Breakdown(subject="host", groups=(), parts=parts, sites=(), **sizes)


def held_for(breakdown: Breakdown, pairs: Sequence[Pair], before: Side, after: Side) -> list[Held]:
    """Every stack behind its `sites`."""
    if breakdown.subject == "peak":
        return held_at_peak(before, after)
    if breakdown.subject == "gpu-peak":
        return held_at_gpu_peaks(before, after)
    return [*held_in([pair for pair in pairs if pair.change.name in breakdown.groups])]
