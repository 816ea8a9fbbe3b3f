"""Finds the lines of code whose live memory differs between two runs.

Line numbers and addresses move between versions, so a site is matched by its function and its
source text. Sizes come from samples, so a change counts only beyond its sampling error.
"""

import math
import posixpath
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from memwhy.comparison.groups import library_name
from memwhy.comparison.side import MeasuredRole, Side
from memwhy.diagnose.accounting.lines import sample_interval_bytes
from memwhy.diagnose.accounting.peak import sites_at_host_peak
from memwhy.diagnose.accounting.pools import with_pools
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.model.comparison import SiteChange
from memwhy.model.recording import Process
from memwhy.model.report import ReportedSite
from memwhy.model.sites import Site
from memwhy.units import MIB

MOST_SITES = 10
# A line is listed if it changed by this many bytes, by this share of the largest change, and by
# this many standard errors.
LEAST_BYTES, LEAST_SHARE, STANDARD_ERRORS = MIB // 2, 0.02, 3
# A block of this many sampling intervals is almost always sampled, so its size has no error.
EXACT_INTERVALS = 4


class SiteSizes(NamedTuple):
    """The live bytes of each site of one process, in one of the two runs."""

    side: int  # 0 for the first run, and 1 for the second
    process: Process
    sizes: Mapping[Site, float]
    weight: float = 1  # how many times each of these bytes counts
    role: MeasuredRole | None = None  # given if the sites' rates of growth are wanted too


@dataclass
class _Tally:
    """One line's bytes, before and after."""

    sizes: list[float] = field(default_factory=lambda: [0.0, 0.0])
    held: list[tuple[float, Process, Site]] = field(default_factory=list)
    # The sampling variance of each process, grouped by family. Forks of one parent start from its
    # sampler's state, so their errors add up in full. Families are independent.
    variances: dict[Hashable, dict[str, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )
    rate: float = 0

    @property
    def change(self) -> float:
        return self.sizes[1] - self.sizes[0]

    @property
    def error(self) -> float:
        """The standard error of the change."""
        return math.hypot(*(sum(map(math.sqrt, x.values())) for x in self.variances.values()))


def _function(site: Site) -> Hashable:
    """Return the file or library, and the function, that a site is shown by."""
    place = site.place
    if place is None:
        return None
    return library_name(place.library or posixpath.basename(place.file or "")), place.function


def _source_text(site: Site) -> str | None:
    return site.place.source if site.place else None


def line_key(site: Site) -> Hashable:
    """Return a key that is the same for a line in two runs of one program, in any folder."""
    return _function(site), site.place and site.place.line, _source_text(site)


def name_line(site: ReportedSite) -> str:
    """Return a short name for a site, such as "job.py:7 in work"."""
    if site.caller:
        line = f":{site.caller.line}" if site.caller.line else ""
        return f"{posixpath.basename(site.caller.file)}{line} in {site.caller.function or '?'}"
    return site.package or next(
        (f.function for f in site.stack if f.function and not f.folded), "a library"
    )


def _tallies(held: Sequence[SiteSizes]) -> dict[Hashable, _Tally]:
    """Add up both runs' bytes for each line."""
    lines: tuple[set[Hashable], set[Hashable]] = (set(), set())
    for each in held:
        lines[each.side].update((_function(site), _source_text(site)) for site in each.sizes)
    unedited = lines[0] & lines[1]

    def key(site: Site) -> Hashable:
        """Key a line by its text if both runs have that text, and else by its function alone."""
        line = _function(site), _source_text(site)
        return line if line in unedited else line[0]

    tallies: dict[Hashable, _Tally] = defaultdict(_Tally)
    for side, process, sizes, weight, _ in held:
        interval_bytes = sample_interval_bytes(process, any(site.is_on_device for site in sizes))
        family = side, process.is_fork, process.parent if process.is_fork else process.id
        for site, size in sizes.items():
            if site.stack:
                tally = tallies[key(site)]
                tally.sizes[side] += size * weight
                tally.held.append(((2 * side - 1) * size * weight, process, site))
                is_exact = (site.block_bytes or 0) > EXACT_INTERVALS * interval_bytes
                variance = 0 if is_exact else size * interval_bytes * weight**2
                tally.variances[family][process.id] += variance
    for side, role, weight in {(each.side, each.role, each.weight) for each in held}:
        for site, rate in role.site_rates().items() if role and not role.in_steps else ():
            tallies[key(site)].rate += (2 * side - 1) * rate * weight
    return tallies


def _callee(site: Site) -> Hashable:
    """Return the package and function that a site's line calls to allocate."""
    frame = site.cuda_call or next((f for f in site.stack if not f.is_plumbing), None)
    return site.owner and site.owner.package, frame and frame.function


def _reported(tally: _Tally) -> SiteChange:
    """Return a line's change, shown by whichever of its stacks accounts for most of it."""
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
    main = replace(main, bytes=round(tally.change), error_bytes=round(2 * tally.error))
    return SiteChange(
        **vars(main),
        before_bytes=round(tally.sizes[0]),
        after_bytes=round(tally.sizes[1]),
        bytes_per_second=tally.rate,
    )


def site_changes(held: Sequence[SiteSizes], is_lower: bool) -> tuple[SiteChange, ...]:
    """Return the lines that changed most. Those that fell come first if `is_lower`."""
    tallies = [
        tally
        for tally in _tallies(held).values()
        if abs(tally.change) > max(LEAST_BYTES, STANDARD_ERRORS * tally.error)
    ]
    least_bytes = LEAST_SHARE * max((abs(tally.change) for tally in tallies), default=0)
    tallies.sort(key=lambda tally: ((tally.change < 0) != is_lower, -abs(tally.change)))
    return tuple(_reported(t) for t in tallies if abs(t.change) >= least_bytes)[:MOST_SITES]


def noise_bytes(held: Sequence[SiteSizes]) -> float:
    """Return how far sampling alone could move the sum of all lines."""
    return STANDARD_ERRORS * math.hypot(*(tally.error for tally in _tallies(held).values()))


def _if_both_traced(held: list[SiteSizes]) -> list[SiteSizes]:
    """Return `held`, or nothing if only one run has stacks: every line would seem new or gone."""
    return held if len({each.side for each in held if each.sizes}) == 2 else []


def held_at_gpu_peaks(before: Side, after: Side) -> list[SiteSizes]:
    """Return both runs' GPU bytes by site, with each process at its peak on each device."""
    held = [
        SiteSizes(side, share.process, share.held_at_peak())
        for side, job in enumerate((before.job, after.job))
        for share in job.cuda_shares
    ]
    return _if_both_traced(held)


def held_at_peak(before: Side, after: Side) -> list[SiteSizes]:
    """Return both runs' bytes by site, at the peak of each job."""
    held = [
        SiteSizes(side, process, with_pools(sizes))
        for side, job in enumerate((before.job, after.job))
        for host in job.hosts.values()
        for process, sizes in sites_at_host_peak(host, job.peaks[host.name])
    ]
    return _if_both_traced(held)
