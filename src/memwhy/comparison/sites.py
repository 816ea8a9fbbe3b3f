"""Matches sites across versions, in which lines and addresses have moved."""

import math
import posixpath
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from memwhy.comparison.groups import Pair, library_name
from memwhy.diagnose.accounting.lines import sample_interval_bytes
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.model.comparison import SiteChange
from memwhy.model.recording import Process
from memwhy.model.sites import Site
from memwhy.units import MIB

MOST_SITES = 10
LEAST_BYTES, LEAST_SHARE, ERRORS = MIB // 2, 0.02, 3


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


def _tallies(pairs: Sequence[Pair]) -> dict[Hashable, _Tally]:
    held = [
        (side, role, process, role.held(process, pair.change.measure == "peak", pair.age_s))
        for pair in pairs
        if pair.before and pair.after
        if all(process.traced for process in pair.before.processes[:1] + pair.after.processes[:1])
        for side, role in enumerate((pair.before, pair.after))
        for process in role.processes
    ]
    lines: tuple[set[Hashable], set[Hashable]] = (set(), set())
    for side, _, _, sizes in held:
        lines[side].update((_function(site), _text(site)) for site in sizes)
    unedited = lines[0] & lines[1]

    def key(site: Site) -> Hashable:
        """A line is known by its text. Those that were edited are known by their function."""
        line = _function(site), _text(site)
        return line if line in unedited else line[0]

    tallies: dict[Hashable, _Tally] = defaultdict(_Tally)
    for side, role, process, sizes in held:
        count, interval_bytes = len(role.processes), sample_interval_bytes(process)
        for site, size in sizes.items():
            if site.stack:
                tally = tallies[key(site)]
                tally.sizes[side] += size / count
                tally.held.append(((2 * side - 1) * size / count, process, site))
                is_exact = (site.block_bytes or 0) > 4 * interval_bytes
                tally.variance += 0 if is_exact else size * interval_bytes / count**2
    for side, role in {(side, role) for side, role, _, _ in held}:
        for site, rate in role.site_rates().items() if not role.in_steps else ():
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


def site_changes(pairs: Sequence[Pair], is_improvement: bool) -> tuple[SiteChange, ...]:
    tallies = [
        tally
        for tally in _tallies(pairs).values()
        if abs(tally.change) > max(LEAST_BYTES, ERRORS * tally.variance**0.5)
    ]
    least_bytes = LEAST_SHARE * max((abs(tally.change) for tally in tallies), default=0)
    tallies.sort(key=lambda tally: ((tally.change < 0) != is_improvement, -abs(tally.change)))
    return tuple(_reported(t) for t in tallies if abs(t.change) >= least_bytes)[:MOST_SITES]
