"""Turns bytes by allocation site into the report's list: similar stacks merged, largest first."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from memwhy.device import TENSOR_SITES
from memwhy.diagnose.accounting.attribution import line_of
from memwhy.diagnose.accounting.ledger import cached_weakly, package_of
from memwhy.diagnose.accounting.lines import sample_interval_bytes
from memwhy.diagnose.accounting.positions import with_waiting_lines
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.recording import Process
from memwhy.model.report import Caller, ReportedSite, StackFrame
from memwhy.model.sites import Frame, Site

# The list has at most this many sites, each with at least this share of the bytes.
MAX_SITES = 10
MIN_SHARE = 0.02
# Blocks are alike within this share of their size. A site has several sizes if this share of its
# bytes is in blocks that are not.
ALIKE_SHARE, MIXED_SHARE = 0.1, 0.15
# A block that is this many sampling intervals long is always traced, and at its exact size.
EXACT_INTERVALS = 8
# Over more blocks than this, slight differences in size add up to a part of a block.
MAX_COUNTED_BLOCKS = 16
# This keeps `exp` from overflowing. The variance is already negligible here.
MAX_EXPONENT = 50
# A source line that only waits.
_WAIT = re.compile(r"[\w.]*\b(sleep|wait|join)\(")


@dataclass
class _MergedSites:
    """The sites that are reported as one, with their bytes by site and by process."""

    sizes: dict[Site, float] = field(default_factory=lambda: defaultdict(float))
    processes: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    variance: float = 0  # of the size, from sampling
    mixed: set[Site] = field(default_factory=set)  # its stacks with blocks of several sizes

    @property
    def size(self) -> float:
        return sum(self.sizes.values())

    @property
    def main(self) -> Site:
        """The site to show: the largest, with a whole stack preferred to a folded one."""
        return max(self.sizes, key=lambda site: (not site.is_folded, self.sizes[site]))

    @property
    def has_several_sizes(self) -> bool:
        """Whether a notable part of its bytes is in blocks unlike the main stack's."""
        usual_bytes = self.main.block_bytes or 0
        others = (
            size
            for site, size in self.sizes.items()
            if site in self.mixed
            or not math.isclose(site.block_bytes or usual_bytes, usual_bytes, rel_tol=ALIKE_SHARE)
        )
        return sum(others) > MIXED_SHARE * self.size


@cached_weakly
def _mixed_sites(process: Process) -> set[Site]:
    """Return the sites of large blocks whose totals show that the blocks differ in size.

    A site records only one block's size. Large blocks are all traced, so if they are alike their
    total is always a multiple of that size.
    """
    shares, least_bytes = process.sites, EXACT_INTERVALS * process.heap.interval.peak
    mixed = set()
    for column in shares.columns("block") if least_bytes else ():
        site, totals = shares.sites[column], shares.reserved[:, column]
        block_bytes = site.block_bytes or 0
        if block_bytes > least_bytes and not site.is_folded:
            counts = totals[totals < MAX_COUNTED_BLOCKS * block_bytes] / block_bytes
            if (np.abs(counts - counts.round()) > ALIKE_SHARE).any():
                mixed.add(site)
    return mixed


def _by_package(site: Site) -> Hashable:
    return line_of(site), package_of(site)


def _by_file(site: Site) -> Hashable:
    place = site.place
    return place and (place.file or place.library)


def _by_function(site: Site) -> Hashable:
    if site.is_import:
        return line_of(site)
    frame = site.cuda_call or next((frame for frame in site.stack if not frame.is_plumbing), None)
    return _by_package(site), site.name, frame and (frame.function or frame.library)


def _merge(
    held: Iterable[tuple[Process, Mapping[Site, float]]], key: Callable[[Site], Hashable]
) -> list[_MergedSites]:
    """Merge the processes' sites that have the same `key`, largest first."""
    merged: dict[Hashable, _MergedSites] = defaultdict(_MergedSites)
    key_of = cache(key)  # ranks share their sites
    for process, sizes in held:
        interval_bytes = sample_interval_bytes(process, any(site.is_on_device for site in sizes))
        for site, size in sizes.items():
            entry = merged[key_of(site)]
            entry.sizes[site] += size
            entry.processes[process.id] += size
            if site.has_several_sizes or site in _mixed_sites(process):
                entry.mixed.add(site)
            if interval_bytes:
                block = site.block_bytes or 1
                # A block is sampled with probability 1 - exp(-block / interval).
                intervals = min(block / interval_bytes, MAX_EXPONENT)
                entry.variance += size * block / math.expm1(intervals)
    return sorted(merged.values(), key=lambda entry: entry.size, reverse=True)


def caller_of(frame: Frame) -> Caller:
    return Caller(frame.file or frame.library or "", frame.line, frame.function, frame.source)


def name_line(place: Frame | Caller | None) -> str | None:
    """Name a line of source, such as "train.py:12". Return None if it is not known."""
    if not (place and place.file and place.line):
        return None
    if place.file.startswith("<"):
        return f"line {place.line} in {place.function}"
    return f"{place.file.rpartition('/')[2]}:{place.line}"


def _reported(entry: _MergedSites, count: int | None) -> ReportedSite:
    """Describe a merged site. `count` is given if it counts threads or the like, not samples."""
    site, caller, owner = entry.main, entry.main.caller, entry.main.owner
    if site.is_import and not is_majority(entry.sizes[site], entry.size):
        owner = site.imported  # the site stands for all that the import loaded
    if site.is_inferred and caller and _WAIT.match(caller.source or ""):
        caller = None  # the line only waited, while the pool's own threads filled it
    calls = (".".join(filter(None, (x.class_name, x.function))) for x in site.public_calls)
    return ReportedSite(
        call=" > ".join(each.removesuffix(".__init__") for each in calls) or None,
        call_package=next((each.package for each in site.public_calls), None),
        is_inferred=site.is_inferred,
        bytes=round(entry.size),
        error_bytes=None if count is not None else round(2 * math.sqrt(entry.variance)),
        block_bytes=site.block_bytes,
        has_several_sizes=entry.has_several_sizes,
        count=count,
        caller=caller_of(caller) if caller else None,
        package=owner.package if owner else None,
        version=owner.version if owner else None,
        object_type=None if site.is_import else site.name,
        is_tensor=site.kind.startswith(TENSOR_SITES.format("")),
        processes=tuple(
            id_
            for id_, size in entry.processes.items()
            if size >= MIN_SHARE * max(entry.processes.values())
        ),
        stack=tuple(
            StackFrame(
                each.function, each.file, each.line, each.library, each.address, each.is_plumbing
            )
            for each in site.stack
        ),
    )


def _of_file(entry: _MergedSites) -> ReportedSite:
    """Describe all of a file's lines as one site with no line, for when none stands out."""
    site = _reported(entry, None)
    if not site.caller or len(set(map(line_of, entry.sizes))) == 1:
        return site
    return replace(site, caller=Caller(site.caller.file, None, None, None))


def report_sites(
    held: Iterable[tuple[Process, Mapping[Site, float]]], bytes_per_count: float | None = None
) -> tuple[ReportedSite, ...]:
    """Return the largest sites of these processes, merged by function, line or file.

    The sizes are bytes or, if `bytes_per_count` is given, counts of threads or the like.
    """
    held = [
        (process, with_waiting_lines(process, {s: size for s, size in sizes.items() if s.stack}))
        for process, sizes in held
    ]
    lines, merged = _merge(held, line_of), _merge(held, _by_function)
    # Growth that is spread over many stacks of one line must still come first.
    for key in (_by_package, line_of):
        if merged and line_of(merged[0].main) != line_of(lines[0].main):
            merged = _merge(held, key)
    total = sum(entry.size for entry in merged)
    least = MIN_SHARE * total
    is_spread = not is_majority(sum(entry.size for entry in lines[:MAX_SITES]), total)
    if is_spread and bytes_per_count is None:
        files = _merge(held, _by_file)[:MAX_SITES]
        return tuple(_of_file(entry) for entry in files if entry.size >= least)
    chosen = [
        entry for rank, entry in enumerate(merged[:MAX_SITES]) if entry.size >= least or not rank
    ]
    if bytes_per_count is None:
        return tuple(_reported(entry, None) for entry in chosen)
    counts = [round(entry.size) for entry in chosen]
    for entry in chosen:
        entry.sizes = {site: count * bytes_per_count for site, count in entry.sizes.items()}
    return tuple(map(_reported, chosen, counts))
