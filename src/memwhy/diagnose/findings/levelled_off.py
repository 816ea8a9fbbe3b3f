"""`levelled-off`: memory grew, and then stopped, was given back or was recycled."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from memwhy.diagnose.accounting.attribution import by_line
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import Kind, ledger_of
from memwhy.diagnose.accounting.lifetimes import has_finished, is_recycled
from memwhy.diagnose.accounting.lines import MAIN_SHARE, start_up_sites
from memwhy.diagnose.accounting.peak import held_at
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.findings.growth.common import size_phrase
from memwhy.diagnose.series.phases import LEAST_POINTS, working_life
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.model.series import Array, Series
from memwhy.model.sites import Site
from memwhy.units import MIB

# Every program grows as it starts. That needs no note.
START_UP_SHARE = 0.05
LEAST_BYTES = 8 * MIB
# The top is the level that this share of readings stays under, so a spike does not count.
TOP_PERCENTILE = 95
GIVEN_BACK_SHARE = 0.4
# Lines this close to the largest swap places by chance, so any of them can join two processes.
TIED_SHARE = 0.8

_ENDINGS = {
    "stopped": (
        "and then stopped",
        "This is no leak. To use less, keep less of what this line makes.",
    ),
    "given back": ("and gave it back", "This is no leak: it returns to the same level."),
    "recycled": (
        "before being replaced",
        "Replacing the workers bounds this; one that lived longer might go on growing.",
    ),
    "finished": ("and then finished", "It gave the memory back when it ended."),
    "collected": (
        "as its runtime filled its own heap",
        "This is no leak: a runtime takes what its heap's limit allows before it collects harder. "
        "Lower that limit to use less.",
    ),
}


@dataclass(frozen=True)
class _Rise:
    process: Process
    first_bytes: float
    top_bytes: float
    sites: dict[Site, float]
    ending: str
    memory: str = "heap"


def _late_fall_bytes(life: Series) -> float:
    """How far it is below its top in the later half. A dip on the way up gives nothing back."""
    falls = np.maximum.accumulate(life.low) - life.low
    return float(falls[life.start_s >= (life.start_s[0] + life.start_s[-1]) / 2].max())


def _ending(job: Job, process: Process, life: Series, growth_bytes: float) -> str:
    if is_recycled(job, process):
        return "recycled"
    if has_finished(job, process):
        return "finished"
    return "given back" if _late_fall_bytes(life) > GIVEN_BACK_SHARE * growth_bytes else "stopped"


def _filled_heap(process: Process, span_s: Array, growth_bytes: float) -> str | None:
    """The runtime's heap that took most of the growth, if one did."""
    for part, sizes in ledger_of(process).at(span_s).items():
        if part.kind is Kind.RUNTIME and sizes[1] - sizes[0] >= MAIN_SHARE * growth_bytes:
            return part.name
    return None


def _rise(job: Job, process: Process) -> _Rise | None:
    start_s = process.start_s + START_UP_SHARE * (process.end_s - process.start_s)
    life = working_life(process.private).between(start_s, np.inf)
    if len(life) < LEAST_POINTS // 2:
        return None
    top = float(np.percentile(life.high, TOP_PERCENTILE))
    reached = int(np.argmax(life.high >= top))
    lowest = int(np.argmin(life.low[: reached + 1]))
    growth_bytes = top - float(life.low[lowest])
    if growth_bytes < LEAST_BYTES:
        return None
    if heap := _filled_heap(process, life.start_s[[lowest, reached]], growth_bytes):
        return _Rise(process, float(life.low[lowest]), top, {}, "collected", heap)
    shares = process.sites
    row = shares.series([]).index_at(float(life.start_s[lowest]))
    before = dict(zip(shares.sites, shares.low[row], strict=True)) if len(shares) else {}
    after = held_at(process, float(life.end_s[reached]))
    sites = {
        site: gain
        for site, size in after.items()
        if site.kind != "shared" and (gain := size - float(before[site])) > 0
    }
    loading = start_up_sites(shares)
    imported_bytes = sum(size for site, size in sites.items() if site in loading)
    if (
        imported_bytes > MAIN_SHARE * sum(sites.values())
        or growth_bytes - imported_bytes < LEAST_BYTES
    ):
        return None
    ending = _ending(job, process, life, growth_bytes)
    return _Rise(process, float(life.low[lowest]), top, sites, ending)


def _leading_lines(rise: _Rise) -> list[Hashable]:
    lines = by_line(rise.sites)
    least_bytes = TIED_SHARE * max(lines.values(), default=0)
    ranked = sorted(lines, key=lines.__getitem__, reverse=True)
    return [line for line in ranked if line and lines[line] >= least_bytes]


def find(job: Job, explained: Collection[str]) -> Iterator[Finding]:
    to_come = {growth.process: growth.trend.still_to_come or 0 for growth in job.growths()}
    groups: dict[tuple[str, Hashable], list[_Rise]] = defaultdict(list)
    for process in job.processes:
        if process.id not in explained and (rise := _rise(job, process)):
            leading = _leading_lines(rise) or [process.group]
            keys = [(rise.ending, line) for line in leading]
            groups[next((key for key in keys if key in groups), keys[0])].append(rise)
    for (ending, _), rises in groups.items():
        phrase, advice = _ENDINGS[ending]
        first, top = [rise.first_bytes for rise in rises], [rise.top_bytes for rise in rises]
        shown = rises[-1:] if ending in ("recycled", "finished") else rises
        has_stopped = ending in ("stopped", "given back")
        ceiling_bytes = sum(_top_rss(rise) + to_come.get(rise.process, 0) for rise in rises)
        yield Finding(
            severity="note",
            kind="levelled-off",
            memory=rises[0].memory,
            processes=tuple(rise.process.id for rise in rises),
            growth_bytes=round(sum(top) - sum(first)),
            ceiling_bytes=round(ceiling_bytes) if has_stopped else None,
            summary=f"{name_processes([rise.process for rise in rises])} grew from "
            f"{size_phrase(first).removesuffix(' each')} to {size_phrase(top)} {phrase}.",
            advice=advice,
            sites=report_sites((r.process, r.sites) for r in shown),
        )


def _top_rss(rise: _Rise) -> float:
    rss = rise.process.rss
    return float(np.percentile(rss.high, TOP_PERCENTILE)) if len(rss) else rise.top_bytes
