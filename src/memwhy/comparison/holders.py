"""Compares the holders of two runs: the variables and containers that keep memory alive.

Holders are matched by name, and read at the moments at which the breakdown's sizes were taken. Only
large or growing holders are recorded, so one that a run lacks is unknown there, not empty.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from statistics import fmean

from memwhy.comparison.groups import RolePair
from memwhy.comparison.shifts import CHANGED_SHARE, LEAST_BYTES
from memwhy.comparison.side import MeasuredRole, Measurement, Side
from memwhy.diagnose.accounting.holders import key_of
from memwhy.diagnose.accounting.sites import caller_of
from memwhy.diagnose.report.retained import Holding, Retained, holdings_at_peak
from memwhy.model.comparison import Breakdown, HolderChange, HolderSide, SiteChange

MOST_HOLDERS = 10


def _role_holdings(side: Side, role: MeasuredRole, measurement: Measurement) -> Iterator[Holding]:
    """Yield the holders of a role's processes, at the time that each is measured."""
    for process in role.processes:
        if measurement.measure != "gpu" and (retained := Retained(side.job, process)):
            yield from retained.at(role.time_s(process, measurement))


def _gpu_holdings(side: Side) -> Iterator[Holding]:
    """Yield the holders of GPU memory, at each process's peak on each device."""
    for share in side.job.cuda_shares:
        if retained := Retained(side.job, share.process, share.device.index):
            most = share.usage.most
            yield from retained.at(float(most.start_s[most.high.argmax()]))


def _mean_holding(holdings: Sequence[Holding]) -> HolderSide | None:
    """Return one holder's mean over the processes that have it."""
    if not holdings:
        return None
    return HolderSide(
        retained_bytes=round(fmean(each.size_bytes for each in holdings)),
        bytes_per_second=fmean(each.bytes_per_second for each in holdings),
        processes=tuple(each.process.id for each in holdings),
    )


def _total_bytes(side: HolderSide | None) -> int:
    return side.retained_bytes * len(side.processes) if side else 0


def _has_changed(holder: HolderChange) -> bool:
    sides = holder.before, holder.after
    old, new = (each.retained_bytes if each else 0 for each in sides)
    least_bytes = 0 if any(each and each.bytes_per_second for each in sides) else LEAST_BYTES
    return abs(new - old) > max(least_bytes, CHANGED_SHARE * min(old, new))


def _is_real_difference(
    holdings: Sequence[Holding], lines: Sequence[SiteChange], is_other_read: bool
) -> bool:
    """Whether to report a holder that only one run shows.

    The other run may have it too, and not have been read at the right time. So the holder must
    grow, or keep what a changed line allocates. If its lines are unknown, it is enough that the
    other run's holders were read.
    """
    callers = {caller_of(x.caller) for each in holdings for x in each.sites if x.caller}
    if any(each.bytes_per_second for each in holdings):
        return True
    return any(line.caller in callers for line in lines) if callers else is_other_read


def _changes(
    old: Sequence[Holding], new: Sequence[Holding], lines: Sequence[SiteChange]
) -> tuple[HolderChange, ...]:
    sides: dict[Hashable, tuple[list[Holding], list[Holding]]] = defaultdict(lambda: ([], []))
    for side, holdings in enumerate((old, new)):
        for each in holdings:
            sides[key_of(each.holder)][side].append(each)
    changes = []
    for before, after in sides.values():
        holder = (after or before)[0].holder
        change = HolderChange(
            state=holder.state,
            path=holder.path,
            container_type=holder.container_type,
            before=_mean_holding(before),
            after=_mean_holding(after),
        )
        is_known = (before and after) or _is_real_difference(
            before or after, lines, bool(old and new)
        )
        if is_known and _has_changed(change):
            changes.append(change)
    changes.sort(key=lambda each: -abs(_total_bytes(each.after) - _total_bytes(each.before)))
    return tuple(changes[:MOST_HOLDERS])


def holder_changes(
    breakdown: Breakdown, pairs: Sequence[RolePair], before: Side, after: Side
) -> tuple[HolderChange, ...]:
    """Return the holders that changed most, in the processes that `breakdown` is about."""
    own = [pair for pair in pairs if pair.change.name in breakdown.groups]
    if breakdown.subject == "peak":
        old, new = (holdings_at_peak(side.job, side.report) for side in (before, after))
    elif breakdown.subject == "gpu-peak":
        old, new = [*_gpu_holdings(before)], [*_gpu_holdings(after)]
    else:
        old = [x for p in own if p.before for x in _role_holdings(before, p.before, p.measurement)]
        new = [x for p in own if p.after for x in _role_holdings(after, p.after, p.measurement)]
    return _changes(old, new, breakdown.sites)
