"""Matches holders by name, at the moments at which the two sides' sizes were taken."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from statistics import fmean

from memwhy.comparison.groups import Pair
from memwhy.comparison.shifts import CHANGED_SHARE, LEAST_BYTES
from memwhy.comparison.side import Role, Side, Yardstick
from memwhy.diagnose.accounting.holders import key_of
from memwhy.diagnose.accounting.sites import caller_of
from memwhy.diagnose.report.retained import Holding, Retained, holdings_at_peak
from memwhy.model.comparison import Breakdown, HolderChange, HolderSide, SiteChange

MOST_HOLDERS = 10


def _of_role(side: Side, role: Role, yardstick: Yardstick) -> Iterator[Holding]:
    for process in role.processes:
        if yardstick.measure != "gpu" and (retained := Retained(side.job, process)):
            yield from retained.at(role.time_s(process, yardstick))


def _on_gpus(side: Side) -> Iterator[Holding]:
    for share in side.job.cuda_shares:
        if retained := Retained(side.job, share.process, share.device.index):
            most = share.usage.most
            yield from retained.at(float(most.start_s[most.high.argmax()]))


def _side(found: Sequence[Holding]) -> HolderSide | None:
    if not found:
        return None
    return HolderSide(
        retained_bytes=round(fmean(each.size_bytes for each in found)),
        bytes_per_second=fmean(each.bytes_per_second for each in found),
        processes=tuple(each.process.id for each in found),
    )


def _total_bytes(side: HolderSide | None) -> int:
    return side.retained_bytes * len(side.processes) if side else 0


def _has_changed(holder: HolderChange) -> bool:
    sides = holder.before, holder.after
    old, new = (each.retained_bytes if each else 0 for each in sides)
    least_bytes = 0 if any(each and each.bytes_per_second for each in sides) else LEAST_BYTES
    return abs(new - old) > max(least_bytes, CHANGED_SHARE * min(old, new))


def _is_news(found: Sequence[Holding], lines: Sequence[SiteChange], is_other_read: bool) -> bool:
    """Of a holder that only one side shows. The other may have it too, and not have been read at
    the right time, so it must grow or keep what a changed line makes."""
    callers = {caller_of(x.caller) for each in found for x in each.sites if x.caller}
    if any(each.bytes_per_second for each in found):
        return True
    return any(line.caller in callers for line in lines) if callers else is_other_read


def _changes(
    old: Sequence[Holding], new: Sequence[Holding], lines: Sequence[SiteChange]
) -> tuple[HolderChange, ...]:
    sides: dict[Hashable, tuple[list[Holding], list[Holding]]] = defaultdict(lambda: ([], []))
    for side, found in enumerate((old, new)):
        for each in found:
            sides[key_of(each.holder)][side].append(each)
    changes = []
    for before, after in sides.values():
        holder = (after or before)[0].holder
        change = HolderChange(
            state=holder.state,
            path=holder.path,
            container_type=holder.container_type,
            before=_side(before),
            after=_side(after),
        )
        is_known = (before and after) or _is_news(before or after, lines, bool(old and new))
        if is_known and _has_changed(change):
            changes.append(change)
    changes.sort(key=lambda each: -abs(_total_bytes(each.after) - _total_bytes(each.before)))
    return tuple(changes[:MOST_HOLDERS])


def holder_changes(
    breakdown: Breakdown, pairs: Sequence[Pair], before: Side, after: Side
) -> tuple[HolderChange, ...]:
    own = [pair for pair in pairs if pair.change.name in breakdown.groups]
    if breakdown.subject == "peak":
        old, new = (holdings_at_peak(side.job, side.report) for side in (before, after))
    elif breakdown.subject == "gpu-peak":
        old, new = [*_on_gpus(before)], [*_on_gpus(after)]
    else:
        old = [x for p in own if p.before for x in _of_role(before, p.before, p.yardstick)]
        new = [x for p in own if p.after for x in _of_role(after, p.after, p.yardstick)]
    return _changes(old, new, breakdown.sites)
