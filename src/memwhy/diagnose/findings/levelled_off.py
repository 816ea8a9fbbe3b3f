"""`levelled-off`: memory grew, and then stopped, slowed, was given back or was recycled."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from memwhy.diagnose.accounting.attribution import by_line
from memwhy.diagnose.accounting.growth import MAIN_SHARE, Cause
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.lifetimes import has_finished, is_recycled
from memwhy.diagnose.accounting.peak import held_at
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.findings.growth.common import size_phrase
from memwhy.diagnose.findings.next_steps import longer_run
from memwhy.diagnose.series.trend import LEAST_POINTS, Shape, working_life
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.model.series import Series
from memwhy.model.sites import Site
from memwhy.units import MIB

# Every program grows as it starts. That needs no note.
START_UP_SHARE = 0.05
LEAST_BYTES = 8 * MIB
# The top is the level that this share of readings stays under, so a spike does not count.
TOP_PERCENTILE = 95
GIVEN_BACK_SHARE = 0.4
# It has not settled if the last fifth of the time still brought this share of the growth.
UNSETTLED_SHARE = 0.1
# Lines this close to the largest swap places by chance, so any of them can join two processes.
TIED_SHARE = 0.8

_ENDINGS = {
    "stopped": (
        "and then stopped",
        "This is no leak: to lower the level, bound what these sites keep.",
    ),
    "given back": ("and gave it back", "This is no leak: the floor does not rise."),
    "recycled": (
        "before being replaced",
        "Replacing the workers bounds this; one that lived longer might go on growing.",
    ),
    "finished": ("and then finished", "It gave the memory back when it ended."),
    "java": (
        "as the JVM filled its own heap",
        "This is no leak: a JVM takes what -Xmx allows before it collects harder, so lower -Xmx "
        "to use less.",
    ),
    "slowing": (
        "at a pace that is slowing",
        "That suggests a cache that is filling: {} to see it stop.",
    ),
    "unsettled": (
        "unevenly, and had not settled by the end",
        "That suggests a job going through stages, not a steady leak: {} to be sure.",
    ),
}


@dataclass(frozen=True)
class _Rise:
    process: Process
    first_bytes: float
    top_bytes: float
    sites: dict[Site, float]
    ending: str


def _late_fall_bytes(life: Series) -> float:
    """How far it is below its top in the later half. A dip on the way up gives nothing back."""
    falls = np.maximum.accumulate(life.low) - life.low
    return float(falls[life.start_s >= (life.start_s[0] + life.start_s[-1]) / 2].max())


def _ending(job: Job, process: Process, rise: Series, growth_bytes: float, hint: str) -> str:
    if is_recycled(job, process):
        return "recycled"
    if has_finished(job, process):
        return "finished"
    if hint:
        return hint
    if _late_fall_bytes(rise) > GIVEN_BACK_SHARE * growth_bytes:
        return "given back"
    life = working_life(process.private)
    late_bytes = life.low[-1] - life.at(life.start_s[-1] - np.ptp(life.start_s) / 5)
    return "unsettled" if late_bytes > UNSETTLED_SHARE * growth_bytes else "stopped"


def _rise(job: Job, process: Process, hint: str) -> _Rise | None:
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
    shares = process.sites
    row = shares.series([]).index_at(float(life.start_s[lowest]))
    before = dict(zip(shares.sites, shares.low[row], strict=True)) if len(shares) else {}
    after = held_at(process, float(life.end_s[reached]))
    sites = {
        site: gain
        for site, size in after.items()
        if site.kind != "shared" and (gain := size - float(before[site])) > 0
    }
    imported_bytes = sum(size for site, size in sites.items() if site.is_import)
    if (
        imported_bytes > MAIN_SHARE * sum(sites.values())
        or growth_bytes - imported_bytes < LEAST_BYTES
    ):
        return None
    ending = _ending(job, process, life, growth_bytes, hint)
    return _Rise(process, float(life.low[lowest]), top, sites, ending)


def _leading_lines(rise: _Rise) -> list[Hashable]:
    lines = by_line(rise.sites)
    least_bytes = TIED_SHARE * max(lines.values(), default=0)
    ranked = sorted(lines, key=lines.__getitem__, reverse=True)
    return [line for line in ranked if line and lines[line] >= least_bytes]


def find(job: Job, explained: Collection[str]) -> Iterator[Finding]:
    hints = {
        growth.process: "java" if growth.cause is Cause.JAVA_HEAP else "slowing"
        for growth in job.growths()
        if growth.cause is Cause.JAVA_HEAP or growth.trend.shape is Shape.SLOWING
    }
    groups: dict[tuple[str, Hashable], list[_Rise]] = defaultdict(list)
    for process in job.processes:
        if process.id not in explained and (rise := _rise(job, process, hints.get(process, ""))):
            is_java = len(process.jvm) and rise.top_bytes < 1.5 * process.jvm.committed.peak
            ending = "java" if is_java else rise.ending
            leading = _leading_lines(rise) or [process.group]
            keys = [(ending, line) for line in leading]
            groups[next((key for key in keys if key in groups), keys[0])].append(rise)
    for (ending, _), rises in groups.items():
        phrase, advice = _ENDINGS[ending]
        first, top = [rise.first_bytes for rise in rises], [rise.top_bytes for rise in rises]
        shown = rises[-1:] if ending in ("recycled", "finished") else rises
        has_stopped = ending in ("stopped", "given back")
        yield Finding(
            severity="note",
            kind="grew" if ending == "unsettled" else "levelled-off",
            memory="java-heap" if ending == "java" else "heap",
            processes=tuple(rise.process.id for rise in rises),
            growth_bytes=round(sum(top) - sum(first)),
            ceiling_bytes=round(sum(map(_top_rss, rises))) if has_stopped else None,
            summary=f"{name_processes([rise.process for rise in rises])} grew from "
            f"{size_phrase(first).removesuffix(' each')} to {size_phrase(top)} {phrase}.",
            advice=advice.format(longer_run(job)),
            sites=() if ending == "java" else report_sites((r.process, r.sites) for r in shown),
        )


def _top_rss(rise: _Rise) -> float:
    rss = rise.process.rss
    return float(np.percentile(rss.high, TOP_PERCENTILE)) if len(rss) else rise.top_bytes
