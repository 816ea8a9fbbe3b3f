"""Matches sites across versions, in which lines and addresses have moved."""

import math
import posixpath
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from memwhy.comparison.groups import Pair, library_name
from memwhy.comparison.side import Role, Side
from memwhy.diagnose.accounting.lines import sample_interval_bytes
from memwhy.diagnose.accounting.peak import holders
from memwhy.diagnose.accounting.pools import with_pools
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.model.comparison import SiteChange
from memwhy.model.recording import Process
from memwhy.model.report import ReportedSite
from memwhy.model.sites import Site
from memwhy.units import MIB

MOST_SITES = 10
LEAST_BYTES, LEAST_SHARE, ERRORS = MIB // 2, 0.02, 3


class _Held(NamedTuple):
    side: int  # 0 is before
    process: Process
    sizes: Mapping[Site, float]
    role: Role | None = None  # if sizes are to be per instance


@dataclass
class _Tally:
    """Bytes per instance, before and after."""

    sizes: list[float] = field(default_factory=lambda: [0.0, 0.0])
    held: list[tuple[float, Process, Site]] = field(default_factory=list)
    variance: float = 0
    rate: float = 0

    @property
    def change(self) -> float:
        return self.sizes[1] - self.sizes[0]


def _function(site: Site) -> Hashable:
    place = site.place
    if place is None:
        return None
    return library_name(place.library or posixpath.basename(place.file or "")), place.function


def _text(site: Site) -> str | None:
    return site.place.source if site.place else None


def line_key(site: Site) -> Hashable:
    """The same in two runs of one program, wherever each was kept."""
    return _function(site), site.place and site.place.line, _text(site)


def name_line(site: ReportedSite) -> str:
    if site.caller:
        line = f":{site.caller.line}" * bool(site.caller.line)
        return f"{posixpath.basename(site.caller.file)}{line} in {site.caller.function or '?'}"
    return site.package or next(
        (f.function for f in site.stack if f.function and not f.folded), "a library"
    )


def _tallies(held: Sequence[_Held]) -> dict[Hashable, _Tally]:
    lines: tuple[set[Hashable], set[Hashable]] = (set(), set())
    for each in held:
        lines[each.side].update((_function(site), _text(site)) for site in each.sizes)
    unedited = lines[0] & lines[1]

    def key(site: Site) -> Hashable:
        """A line is known by its text. Those that were edited are known by their function."""
        line = _function(site), _text(site)
        return line if line in unedited else line[0]

    tallies: dict[Hashable, _Tally] = defaultdict(_Tally)
    for side, process, sizes, role in held:
        count = len(role.processes) if role else 1
        interval_bytes = sample_interval_bytes(process, any(site.is_on_device for site in sizes))
        for site, size in sizes.items():
            if site.stack:
                tally = tallies[key(site)]
                tally.sizes[side] += size / count
                tally.held.append(((2 * side - 1) * size / count, process, site))
                is_exact = (site.block_bytes or 0) > 4 * interval_bytes
                tally.variance += 0 if is_exact else size * interval_bytes / count**2
    for side, role in {(each.side, each.role) for each in held}:
        for site, rate in role.site_rates().items() if role and not role.in_steps else ():
            tallies[key(site)].rate += (2 * side - 1) * rate
    return tallies


def _callee(site: Site) -> Hashable:
    frame = site.cuda_call or next((f for f in site.stack if not f.is_plumbing), None)
    return site.owner and site.owner.package, frame and frame.function


def _reported(tally: _Tally) -> SiteChange:
    """Shown by the stack, among those of the line, that accounts for most of the change."""
    sign = math.copysign(1, tally.change)
    by_callee: dict[Hashable, float] = defaultdict(float)
    for size, _, site in tally.held:
        by_callee[_callee(site)] += sign * size
    callee = max(by_callee, key=by_callee.__getitem__)
    (main, *_) = report_sites(
        (process, {site: sign * size})
        for size, process, site in tally.held
        if sign * size > 0 and _callee(site) == callee
    )
    main = replace(main, bytes=round(tally.change), error_bytes=round(2 * tally.variance**0.5))
    return SiteChange(
        **vars(main),
        before_bytes=round(tally.sizes[0]),
        after_bytes=round(tally.sizes[1]),
        bytes_per_second=tally.rate,
    )


def _changes(held: Sequence[_Held], is_improvement: bool) -> tuple[SiteChange, ...]:
    tallies = [
        tally
        for tally in _tallies(held).values()
        if abs(tally.change) > max(LEAST_BYTES, ERRORS * tally.variance**0.5)
    ]
    least_bytes = LEAST_SHARE * max((abs(tally.change) for tally in tallies), default=0)
    tallies.sort(key=lambda tally: ((tally.change < 0) != is_improvement, -abs(tally.change)))
    return tuple(_reported(t) for t in tallies if abs(t.change) >= least_bytes)[:MOST_SITES]


def site_changes(pairs: Sequence[Pair], is_improvement: bool) -> tuple[SiteChange, ...]:
    """For each instance."""
    held = [
        _Held(side, process, role.held(process, pair.change.measure == "peak", pair.age_s), role)
        for pair in pairs
        if pair.before and pair.after
        if all(process.traced for process in pair.before.processes[:1] + pair.after.processes[:1])
        for side, role in enumerate((pair.before, pair.after))
        for process in role.processes
    ]
    return _changes(held, is_improvement)


def _of_both_sides(held: Sequence[_Held], is_lower: bool) -> tuple[SiteChange, ...]:
    """With stacks on one side only, every line would seem to have come or gone."""
    return _changes(held, is_lower) if len({each.side for each in held if each.sizes}) == 2 else ()


def gpu_site_changes(before: Side, after: Side, is_lower: bool) -> tuple[SiteChange, ...]:
    """For the whole job, with each process at its own peak on each device."""
    held = [
        _Held(side, share.process, share.held_at_peak())
        for side, job in enumerate((before.job, after.job))
        for share in job.cuda_shares
    ]
    return _of_both_sides(held, is_lower)


def peak_site_changes(before: Side, after: Side, is_lower: bool) -> tuple[SiteChange, ...]:
    """For the whole job, at its peak."""
    held = [
        _Held(side, process, with_pools(sizes))
        for side, job in enumerate((before.job, after.job))
        for host in job.hosts.values()
        for process, sizes in holders(host, job.peaks[host.name])
    ]
    return _of_both_sides(held, is_lower)
