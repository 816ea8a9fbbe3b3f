"""Pairs the processes of two runs by role, and says whether each role's size has changed.

A role, or group, is the processes that do one job, such as a server's workers. Each process is an
instance of it. Roles are matched by name, since pids differ between runs.
"""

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
from memwhy.comparison.side import MeasuredRole, Measurement, Side
from memwhy.diagnose.accounting.composition import libraries_of
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.comparison import GroupChange, Measure
from memwhy.model.series import median

# Two runs count as equally long if neither is longer than this many times the other.
SAME_LENGTH_FACTOR = 1.15
# A library is listed only if its resident size changed by more than this.
LEAST_LISTED_BYTES = 256 << 10

# The name of the one group that stands for all processes, where they are too brief to pair.
WHOLE_JOB = "the job"


@dataclass(frozen=True, eq=False)
class RolePair:
    """One role in both runs, and how it changed. A side is None if that run lacks the role."""

    before: MeasuredRole | None
    after: MeasuredRole | None
    change: GroupChange
    measurement: Measurement
    shift: Shift
    mean_change_bytes: float

    @property
    def size(self) -> int:
        """The number of instances in the second run, or in the first if the role has gone."""
        return self.change.after_size or self.change.before_size

    @property
    def total_bytes(self) -> float:
        """The bytes that the change adds to the job, apart from any change in the count."""
        return self.mean_change_bytes * self.size

    @property
    def is_traced(self) -> bool:
        roles = [role for role in (self.before, self.after) if role]
        return bool(roles) and all(role.processes[0].traced for role in roles)


def _unversioned(name: str) -> str:
    return re.sub(r"[-_.v]*\d+", "", name)


def _matched(
    before: Side, after: Side
) -> Iterator[tuple[MeasuredRole | None, MeasuredRole | None]]:
    """Yield each role with its match in the other run, or with None.

    A role's name may hold a version, or the name of a script that was renamed. So ever looser keys
    are tried, and a key matches only if it is unique on both sides.
    """
    old, new = dict(before.roles), dict(after.roles)
    keys: list[Callable[[MeasuredRole], object]] = [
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


def _common_age_s(old: MeasuredRole, new: MeasuredRole) -> float | None:
    """Return the age at which to compare a role whose lives differ in length, or else None.

    Of two runs that both grow, the longer ends larger, and that is no change.
    """
    short_s, long_s = sorted((old.life_s, new.life_s))
    is_uneven = long_s > SAME_LENGTH_FACTOR * short_s > 0 and old.in_steps == new.in_steps
    if not is_uneven:
        return None
    short, level = old if old.life_s < new.life_s else new, Measurement(measure="level")
    return median(short.time_s(p, level) - p.start_s for p in short.processes)


def _choose_measure(old: MeasuredRole, new: MeasuredRole) -> tuple[Measurement, Shift]:
    """Choose the measure that best shows a role's change, and return it with the change.

    The measure is the settled level, the peak or GPU memory.
    """
    by_rss, age_s = not (old.has_kinds and new.has_kinds), _common_age_s(old, new)
    level = Measurement(measure="level", sharers=max(old.size, new.size), by_rss=by_rss)
    peak, gpu = replace(level, measure="peak"), replace(level, measure="gpu")
    if old.is_brief or new.is_brief:
        return peak, shift_of(old.sizes(peak), new.sizes(peak))
    swing_bytes = max(LEAST_BYTES, min(old.swing_bytes, new.swing_bytes))

    def shift(measurement: Measurement) -> Shift:
        least_bytes = swing_bytes if measurement.measure == "level" else LEAST_BYTES
        return shift_of(old.sizes(measurement), new.sizes(measurement), least_bytes)

    def mean_change(measurement: Measurement) -> float:
        return fmean(new.sizes(measurement)) - fmean(old.sizes(measurement))

    settled, at_peak = shift(level), peak_shift(old.sizes(peak), new.sizes(peak))
    peak_sign = at_peak.sign if old.is_run and new.is_run else 0
    # The peak is what must fit in memory, so a lower level does not make up for a higher peak.
    if peak_sign > 0 > settled.sign:
        return peak, at_peak
    is_mostly_peak = not is_majority(abs(mean_change(level)), abs(mean_change(peak)))
    if peak_sign and peak_sign == settled.sign and is_mostly_peak:
        return peak, at_peak
    for measurement in (level, gpu):
        aged = replace(measurement, age_s=age_s)
        at_end, at_age = shift(measurement), shift(aged)
        # A slower run reaches its level later, and a longer one grows further: neither counts.
        if at_end.sign and at_end.sign == at_age.sign:
            return (aged, at_age) if old.has_risen or new.has_risen else (measurement, at_end)
    if settled.sign:
        aged = replace(level, age_s=age_s)
        return aged, replace(shift(aged), is_void=True)
    if peak_sign:
        return peak, at_peak
    if old.rate and new.rate:
        level = replace(level, age_s=age_s)
    return level, replace(shift(level), is_void=True)


def changes_of(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, int]:
    """Return the change in each named size, the largest first."""
    changes = {
        name: round(after.get(name, 0) - before.get(name, 0)) for name in {**before, **after}
    }
    return dict(sorted(changes.items(), key=lambda item: -abs(item[1])))


def library_name(path: str) -> str:
    """Return a library's file name without the version, hash or ABI tag of its build."""
    name = posixpath.basename(path.removesuffix(" (deleted)"))
    return re.sub(r"(\.cpython-.*|\.abi3|-[0-9a-f]{8}\b.*|[-.\d]*)\.so[.\d]*$", ".so", name)


def _libraries(role: MeasuredRole) -> Counter[str]:
    """Return the resident bytes of each library in the role's mean instance."""
    sizes = Counter[str]()
    for process in role.processes:
        for each in libraries_of(process):
            size_bytes = each.shared_bytes + each.private_bytes
            sizes[library_name(each.path)] += size_bytes // len(role.processes)
    return sizes


def _rate(role: MeasuredRole | None) -> float | None:
    """Return the growth per second of a role's mean instance.

    Returns None if the run has no times, or is too short to tell growth from loading.
    """
    is_known = role and role.life_s and role.is_long_enough and not role.in_steps
    return role.rate if role and is_known else None


def _memory(old: MeasuredRole, new: MeasuredRole, measurement: Measurement) -> dict[str, int]:
    """Return the change in the mean instance, by kind of memory."""
    if measurement.measure == "peak":
        return changes_of(old.kinds(measurement), new.kinds(measurement))
    if measurement.by_rss:
        return {}
    host, gpu = (replace(measurement, measure=each) for each in ("level", "gpu"))
    before, after = (
        role.kinds(host) | (role.kinds(gpu) if any(role.sizes(gpu)) else {}) for role in (old, new)
    )
    return changes_of(before, after)


def _library_changes(old: MeasuredRole, new: MeasuredRole) -> dict[str, int]:
    """Return the change in the mean instance, by library."""
    files = [_libraries(old), _libraries(new)]
    # Only a process's largest files are recorded, so one that is missing may be just smaller.
    unlisted = max(LEAST_LISTED_BYTES, *(min(sizes.values(), default=0) for sizes in files))
    changes = changes_of(*files).items() if all(files) else ()
    return {name: size for name, size in changes if abs(size) > unlisted}


def _group(
    name: str, measurement: Measurement, shift: Shift, old: Sequence[float], new: Sequence[float]
) -> GroupChange:
    """Return a group's change from its instances' sizes alone. `_pair` fills in the rest."""
    change: Literal["higher", "lower", "same", "added", "removed"]
    if old and new:
        change = "higher" if shift.sign > 0 else "lower" if shift.sign else "same"
    else:
        change = "added" if new else "removed"
    return GroupChange(
        name=name,
        before_name=name if old else None,
        change=change,
        measure=measurement.measure,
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


def _pair(old: MeasuredRole | None, new: MeasuredRole | None) -> RolePair:
    """Measure a role in both runs, or in the one run that has it."""
    role = next(filter(None, (new, old)))
    if old and new:
        measurement, shift = _choose_measure(old, new)
    else:
        measure: Measure = "peak" if role.is_brief else "level"
        measurement = Measurement(measure=measure, sharers=role.size, by_rss=not role.has_kinds)
        shift = median_shift(role.sizes(measurement), role.sizes(measurement))
    before, after = (each.sizes(measurement) if each else [] for each in (old, new))
    # Workers that replace each other outnumber the instances that run at once.
    group = replace(
        _group(role.name, measurement, shift, before, after),
        before_name=old.name if old else None,
        age_seconds=None if role.in_steps else measurement.age_s,
        before_total_bytes=round(fmean(before) * old.size) if old else None,
        after_total_bytes=round(fmean(after) * new.size) if new else None,
        before_size=old.size if old else 0,
        after_size=new.size if new else 0,
        before_bytes_per_second=_rate(old),
        after_bytes_per_second=_rate(new),
        memory=_memory(old, new, measurement) if old and new else {},
        libraries=_library_changes(old, new) if old and new else {},
    )
    return RolePair(old, new, group, measurement, shift, fmean(after or [0]) - fmean(before or [0]))


def whole_jobs(before_bytes: int, after_bytes: int) -> RolePair:
    """Return a pair that treats each job as one process, with these peaks."""
    measurement, shift = Measurement(measure="peak"), peak_shift([before_bytes], [after_bytes])
    group = _group(WHOLE_JOB, measurement, shift, [before_bytes], [after_bytes])
    return RolePair(None, None, group, measurement, shift, shift.change)


def pairs_of(before: Side, after: Side) -> list[RolePair]:
    """Return the roles of two runs in pairs, the largest change first."""
    old, new = before.report.peak_bytes, after.report.peak_bytes
    are_runs = before.recording.mode == after.recording.mode == "run"
    if old and new and are_runs and (before.is_fleeting or after.is_fleeting):
        return [whole_jobs(old, new)]
    pairs = [_pair(old, new) for old, new in _matched(before, after)]
    return sorted(pairs, key=lambda pair: (pair.change.change == "same", -abs(pair.total_bytes)))
