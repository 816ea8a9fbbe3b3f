"""Matches processes by role, and says whether an instance has changed."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from memwhy.comparison.side import Role, Side
from memwhy.diagnose.accounting.composition import libraries_of
from memwhy.model.comparison import GroupChange
from memwhy.model.series import median
from memwhy.units import MIB

CHANGED_SHARE = 0.1
# Two runs of the smallest program differ by up to this much, as addresses and arenas fall.
LEAST_BYTES = 2 * MIB
# A peak depends on when a collector happened to run, so it must move further to count.
PEAK_SHARE, LEAST_PEAK_BYTES = 0.25, 16 * MIB
SAME_LENGTH_FACTOR = 1.15
# The standard error of a median, in median absolute deviations, for a normal spread.
ERRORS, ERROR_PER_DEVIATION = 2, 1.86
LEAST_LISTED_BYTES = 256 << 10

WHOLE_JOB = "the job"

Measure = Literal["level", "peak", "gpu"]


@dataclass(frozen=True)
class Pair:
    before: Role | None
    after: Role | None
    change: GroupChange
    age_s: float | None = None

    @property
    def total_bytes(self) -> float:
        """What the change adds to the job."""
        change = self.change
        size = change.after_size or change.before_size
        return ((change.after_bytes or 0) - (change.before_bytes or 0)) * size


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


def _error(values: Sequence[float]) -> float:
    deviation = median(abs(value - median(values)) for value in values)
    return ERROR_PER_DEVIATION * deviation / np.sqrt(len(values)) if len(values) > 2 else 0


@dataclass(frozen=True)
class _Shift:
    measure: Measure
    before: float
    after: float
    noise: float
    share: float

    @classmethod
    def of(
        cls,
        measure: Measure,
        old: Sequence[float],
        new: Sequence[float],
        least_bytes: float = LEAST_BYTES,
        share: float = CHANGED_SHARE,
    ) -> "_Shift":
        noise = max(least_bytes, ERRORS * float(np.hypot(_error(old), _error(new))))
        return cls(measure, median(old), median(new), noise, share)

    @property
    def sign(self) -> int:
        change = self.after - self.before
        is_changed = abs(change) > max(self.noise, self.share * min(self.before, self.after))
        return int(np.sign(change)) * is_changed


def _common_age_s(old: Role, new: Role) -> float | None:
    """Of two runs that both grow, the longer is larger, and that is no change."""
    short_s, long_s = sorted((old.life_s, new.life_s))
    is_uneven = long_s > SAME_LENGTH_FACTOR * short_s > 0 and old.in_steps == new.in_steps
    if not is_uneven:
        return None
    short = old if old.life_s < new.life_s else new
    return median(short.time_s(p, None) - p.start_s for p in short.processes)


def _shift(old: Role, new: Role, age_s: float | None) -> tuple[_Shift, float | None]:
    if old.is_brief or new.is_brief:
        return _Shift.of("peak", old.peaks(), new.peaks()), None
    sharers, by_rss = max(old.size, new.size), not (old.has_kinds and new.has_kinds)
    least = max(LEAST_BYTES, min(old.swing_bytes, new.swing_bytes))

    def levels(age_s: float | None) -> list[_Shift]:
        host = (role.levels(sharers, age_s, by_rss) for role in (old, new))
        gpu = (role.gpu_levels(age_s) for role in (old, new))
        return [
            _Shift.of("level", next(host), next(host), least),
            _Shift.of("gpu", next(gpu), next(gpu)),
        ]

    settled, aged = levels(None), levels(age_s)
    peak = _Shift.of("peak", old.peaks(), new.peaks(), LEAST_PEAK_BYTES, PEAK_SHARE)
    # It is the peak that must fit, so a lower level does not make up for a higher peak.
    if peak.sign > 0 > settled[0].sign and old.is_run and new.is_run:
        return peak, None
    for at_end, at_age in zip(settled, aged, strict=True):
        # A slower run reaches its level later, and a longer one grows further: neither counts.
        if at_end.sign and at_end.sign == at_age.sign:
            is_growing = age_s is not None and bool(old.rate or new.rate)
            return (at_age, age_s) if is_growing else (at_end, None)
    is_from_growth = age_s is not None and bool(settled[0].sign)
    if peak.sign and old.is_run and new.is_run and not is_from_growth:
        return peak, None
    if settled[0].sign:
        return _Shift("level", aged[0].before, aged[0].after, np.inf, 0), age_s
    return settled[0], None


def changes_of(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, int]:
    """The largest first."""
    changes = {
        name: round(after.get(name, 0) - before.get(name, 0)) for name in {**before, **after}
    }
    return dict(sorted(changes.items(), key=lambda item: -abs(item[1])))


def _kinds(role: Role, sharers: int, age_s: float | None) -> dict[str, float]:
    each = [role.kinds(process, sharers, age_s) for process in role.processes]
    kinds = {kind: median(one.get(kind, 0) for one in each) for kind in each[0]}
    return kinds | ({"gpu": size} if (size := median(role.gpu_levels(age_s))) else {})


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
    return role.rate if role and role.life_s and not role.in_steps else None


def _pair(old: Role | None, new: Role | None) -> Pair:
    memory: dict[str, int] = {}
    libraries: dict[str, int] = {}
    change: Literal["higher", "lower", "same", "added", "removed"]
    if old and new:
        shift, age_s = _shift(old, new, _common_age_s(old, new))
        change = "higher" if shift.sign > 0 else "lower" if shift.sign else "same"
        if shift.measure == "peak":
            memory = {"heap": round(shift.after - shift.before)}
        elif old.has_kinds and new.has_kinds:
            sharers = max(old.size, new.size)
            memory = changes_of(_kinds(old, sharers, age_s), _kinds(new, sharers, age_s))
        files = [_libraries(old), _libraries(new)]
        # Only a process's largest files are recorded, so one that is missing may be just smaller.
        unlisted = max(LEAST_LISTED_BYTES, *(min(sizes.values(), default=0) for sizes in files))
        changes = changes_of(*files).items() if all(files) else ()
        libraries = {name: size for name, size in changes if abs(size) > unlisted}
    else:
        (role,) = filter(None, (old, new))
        sizes = role.peaks() if role.is_brief else role.levels(role.size, None, not role.has_kinds)
        shift, age_s = _Shift.of("peak" if role.is_brief else "level", sizes, sizes), None
        change = "added" if new else "removed"
    group = GroupChange(
        name=next(filter(None, (new, old))).name,
        before_name=old.name if old else None,
        change=change,
        measure=shift.measure,
        before_bytes=round(shift.before) if old else None,
        after_bytes=round(shift.after) if new else None,
        noise_bytes=round(shift.noise) if old and new and np.isfinite(shift.noise) else None,
        before_size=old.size if old else 0,
        after_size=new.size if new else 0,
        before_bytes_per_second=_rate(old),
        after_bytes_per_second=_rate(new),
        memory=memory,
        libraries=libraries,
    )
    return Pair(old, new, group, age_s)


def _whole_jobs(before_bytes: int, after_bytes: int) -> Pair:
    shift = _Shift.of("peak", [before_bytes], [after_bytes], LEAST_PEAK_BYTES, PEAK_SHARE)
    group = GroupChange(
        name=WHOLE_JOB,
        before_name=WHOLE_JOB,
        change="higher" if shift.sign > 0 else "lower" if shift.sign else "same",
        measure="peak",
        before_bytes=before_bytes,
        after_bytes=after_bytes,
        noise_bytes=round(shift.noise),
        before_size=1,
        after_size=1,
        before_bytes_per_second=None,
        after_bytes_per_second=None,
        memory={},
        libraries={},
    )
    return Pair(None, None, group)


def pairs_of(before: Side, after: Side) -> list[Pair]:
    old, new = before.report.peak_bytes, after.report.peak_bytes
    are_runs = before.recording.mode == after.recording.mode == "run"
    if old and new and are_runs and (before.is_fleeting or after.is_fleeting):
        return [_whole_jobs(old, new)]
    pairs = [_pair(old, new) for old, new in _matched(before, after)]
    return sorted(pairs, key=lambda pair: (pair.change.change == "same", -abs(pair.total_bytes)))
