"""Matches processes by role, and says whether their instances have changed."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from memwhy.comparison.shifts import (
    LEAST_BYTES,
    Shift,
    median_shift,
    peak_shift,
    shift_of,
)
from memwhy.comparison.side import Role, Side, Yardstick
from memwhy.diagnose.accounting.composition import libraries_of
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.comparison import GroupChange, Measure
from memwhy.model.series import median

SAME_LENGTH_FACTOR = 1.15
LEAST_LISTED_BYTES = 256 << 10

WHOLE_JOB = "the job"


@dataclass(frozen=True, eq=False)
class Pair:
    before: Role | None
    after: Role | None
    change: GroupChange
    yardstick: Yardstick
    shift: Shift
    mean_change_bytes: float

    @property
    def size(self) -> int:
        return self.change.after_size or self.change.before_size

    @property
    def total_bytes(self) -> float:
        """What the change adds to the job, leaving aside any change in the number of instances."""
        return self.mean_change_bytes * self.size

    @property
    def is_traced(self) -> bool:
        roles = [role for role in (self.before, self.after) if role]
        return bool(roles) and all(role.processes[0].traced for role in roles)


def _unversioned(name: str) -> str:
    return re.sub(r"[-_.v]*\d+", "", name)


def _matched(before: Side, after: Side) -> Iterator[tuple[Role | None, Role | None]]:
    """A role's name may hold a version, or the name of a script that was renamed."""
    old, new = dict(before.roles), dict(after.roles)
    keys: list[Callable[[Role], object]] = [
        lambda role: role.name,
        lambda role: _unversioned(role.name),
        lambda role: (_unversioned(role.name).split()[:1], role.name.endswith(" worker")),
        lambda role: role.name.startswith("ranks"),
        lambda role: all(process.is_root for process in role.processes),
    ]
    for key in keys:
        for role in list(new.values()):
            rivals = [each for each in new.values() if key(each) == key(role)]
            found = [each for each in old.values() if key(each) == key(role)]
            if key(role) and len(found) == len(rivals) == 1:
                yield old.pop(found[0].name), new.pop(role.name)
    if len(before.roles) == len(after.roles) == len(old) == 1:
        yield old.popitem()[1], new.popitem()[1]
    yield from ((role, None) for role in old.values())
    yield from ((None, role) for role in new.values())


def _common_age_s(old: Role, new: Role) -> float | None:
    """Of two runs that both grow, the longer is larger, and that is no change."""
    short_s, long_s = sorted((old.life_s, new.life_s))
    is_uneven = long_s > SAME_LENGTH_FACTOR * short_s > 0 and old.in_steps == new.in_steps
    if not is_uneven:
        return None
    short, level = old if old.life_s < new.life_s else new, Yardstick(measure="level")
    return median(short.time_s(p, level) - p.start_s for p in short.processes)


def _measured(old: Role, new: Role) -> tuple[Yardstick, Shift]:
    """The measure that tells most of the change: the settled level, the peak or GPU memory."""
    by_rss, age_s = not (old.has_kinds and new.has_kinds), _common_age_s(old, new)
    level = Yardstick(measure="level", sharers=max(old.size, new.size), by_rss=by_rss)
    peak, gpu = replace(level, measure="peak"), replace(level, measure="gpu")
    if old.is_brief or new.is_brief:
        return peak, shift_of(old.sizes(peak), new.sizes(peak))
    swing_bytes = max(LEAST_BYTES, min(old.swing_bytes, new.swing_bytes))

    def shift(yardstick: Yardstick) -> Shift:
        least_bytes = swing_bytes if yardstick.measure == "level" else LEAST_BYTES
        return shift_of(old.sizes(yardstick), new.sizes(yardstick), least_bytes)

    def mean_change(yardstick: Yardstick) -> float:
        return fmean(new.sizes(yardstick)) - fmean(old.sizes(yardstick))

    settled, at_peak = shift(level), peak_shift(old.sizes(peak), new.sizes(peak))
    peak_sign = at_peak.sign if old.is_run and new.is_run else 0
    # It is the peak that must fit, so a lower level does not make up for a higher peak.
    if peak_sign > 0 > settled.sign:
        return peak, at_peak
    is_mostly_peak = not is_majority(abs(mean_change(level)), abs(mean_change(peak)))
    if peak_sign and peak_sign == settled.sign and is_mostly_peak:
        return peak, at_peak
    for yardstick in (level, gpu):
        aged = replace(yardstick, age_s=age_s)
        at_end, at_age = shift(yardstick), shift(aged)
        # A slower run reaches its level later, and a longer one grows further: neither counts.
        if at_end.sign and at_end.sign == at_age.sign:
            return (aged, at_age) if old.has_risen or new.has_risen else (yardstick, at_end)
    if settled.sign:
        aged = replace(level, age_s=age_s)
        return aged, replace(shift(aged), is_void=True)
    if peak_sign:
        return peak, at_peak
    if old.rate and new.rate:
        level = replace(level, age_s=age_s)
    return level, replace(shift(level), is_void=True)


def changes_of(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, int]:
    """The largest first."""
    changes = {
        name: round(after.get(name, 0) - before.get(name, 0)) for name in {**before, **after}
    }
    return dict(sorted(changes.items(), key=lambda item: -abs(item[1])))


def library_name(path: str) -> str:
    """Without what differs between builds of one library."""
    name = posixpath.basename(path.removesuffix(" (deleted)"))
    return re.sub(r"(\.cpython-.*|\.abi3|-[0-9a-f]{8}\b.*|[-.\d]*)\.so[.\d]*$", ".so", name)


def _libraries(role: Role) -> Counter[str]:
    sizes = Counter[str]()
    for process in role.processes:
        for each in libraries_of(process):
            size_bytes = each.shared_bytes + each.private_bytes
            sizes[library_name(each.path)] += size_bytes // len(role.processes)
    return sizes


def _rate(role: Role | None) -> float | None:
    """A run that is too short to tell growth from loading has none that is known."""
    is_known = role and role.life_s and role.is_long_enough and not role.in_steps
    return role.rate if role and is_known else None


def _memory(old: Role, new: Role, yardstick: Yardstick) -> dict[str, int]:
    if yardstick.measure == "peak":
        return changes_of(old.kinds(yardstick), new.kinds(yardstick))
    if yardstick.by_rss:
        return {}
    host, gpu = (replace(yardstick, measure=each) for each in ("level", "gpu"))
    before, after = (
        role.kinds(host) | (role.kinds(gpu) if any(role.sizes(gpu)) else {}) for role in (old, new)
    )
    return changes_of(before, after)


def _library_changes(old: Role, new: Role) -> dict[str, int]:
    files = [_libraries(old), _libraries(new)]
    # Only a process's largest files are recorded, so one that is missing may be just smaller.
    unlisted = max(LEAST_LISTED_BYTES, *(min(sizes.values(), default=0) for sizes in files))
    changes = changes_of(*files).items() if all(files) else ()
    return {name: size for name, size in changes if abs(size) > unlisted}


def _group(
    name: str, yardstick: Yardstick, shift: Shift, old: Sequence[float], new: Sequence[float]
) -> GroupChange:
    """With one instance for each size, and nothing yet that needs its roles."""
    change: Literal["higher", "lower", "same", "added", "removed"]
    if old and new:
        change = "higher" if shift.sign > 0 else "lower" if shift.sign else "same"
    else:
        change = "added" if new else "removed"
    return GroupChange(
        name=name,
        before_name=name if old else None,
        change=change,
        measure=yardstick.measure,
        statistic=shift.statistic,
        age_seconds=None,
        before_bytes=round(median(old)) if old else None,
        after_bytes=round(median(new)) if new else None,
        before_largest_bytes=round(max(old)) if old else None,
        after_largest_bytes=round(max(new)) if new else None,
        before_total_bytes=round(sum(old)) if old else None,
        after_total_bytes=round(sum(new)) if new else None,
        noise_bytes=round(shift.noise) if old and new else None,
        before_size=len(old),
        after_size=len(new),
        before_bytes_per_second=None,
        after_bytes_per_second=None,
        memory={},
        libraries={},
    )


def _pair(old: Role | None, new: Role | None) -> Pair:
    role = next(filter(None, (new, old)))
    if old and new:
        yardstick, shift = _measured(old, new)
    else:
        measure: Measure = "peak" if role.is_brief else "level"
        yardstick = Yardstick(measure=measure, sharers=role.size, by_rss=not role.has_kinds)
        shift = median_shift(role.sizes(yardstick), role.sizes(yardstick))
    before, after = (each.sizes(yardstick) if each else [] for each in (old, new))
    # Workers that replace each other outnumber the instances that run at once.
    group = replace(
        _group(role.name, yardstick, shift, before, after),
        before_name=old.name if old else None,
        age_seconds=None if role.in_steps else yardstick.age_s,
        before_total_bytes=round(fmean(before) * old.size) if old else None,
        after_total_bytes=round(fmean(after) * new.size) if new else None,
        before_size=old.size if old else 0,
        after_size=new.size if new else 0,
        before_bytes_per_second=_rate(old),
        after_bytes_per_second=_rate(new),
        memory=_memory(old, new, yardstick) if old and new else {},
        libraries=_library_changes(old, new) if old and new else {},
    )
    return Pair(old, new, group, yardstick, shift, fmean(after or [0]) - fmean(before or [0]))


def whole_jobs(before_bytes: int, after_bytes: int) -> Pair:
    """Their peaks, as one group."""
    yardstick, shift = Yardstick(measure="peak"), peak_shift([before_bytes], [after_bytes])
    group = _group(WHOLE_JOB, yardstick, shift, [before_bytes], [after_bytes])
    return Pair(None, None, group, yardstick, shift, shift.change)


def pairs_of(before: Side, after: Side) -> list[Pair]:
    old, new = before.report.peak_bytes, after.report.peak_bytes
    are_runs = before.recording.mode == after.recording.mode == "run"
    if old and new and are_runs and (before.is_fleeting or after.is_fleeting):
        return [whole_jobs(old, new)]
    pairs = [_pair(old, new) for old, new in _matched(before, after)]
    return sorted(pairs, key=lambda pair: (pair.change.change == "same", -abs(pair.total_bytes)))
