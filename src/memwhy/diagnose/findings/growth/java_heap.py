"""`leak` of `java-heap`: what survives each collection keeps rising. RSS may hardly move."""

from collections.abc import Iterator

import numpy as np

from memwhy.diagnose.accounting.growth import Growth
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.lifetimes import is_bounded_by_its_life
from memwhy.diagnose.findings.growth.common import by_cause, describe, gain_phrase, judge
from memwhy.diagnose.series.trend import WINDOWS, Shape, find_trend
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.model.series import Series
from memwhy.units import MIB

# Classes and compiled code settle by a few MiB.
LEAST_BYTES = 8 * MIB
# Where collections take back more than this share of what was promoted, the floor shows by itself.
MOST_GARBAGE_SHARE = 1 / 3


def _without_garbage(old: Series) -> Series | None:
    """What a collection takes back is taken to have piled up evenly since the one before, and to
    go on so after the last. None unless there were some, and they took back little."""
    changes = np.diff(old.low)
    falls = np.flatnonzero(changes < 0)
    if not len(falls) or -changes[falls].sum() > MOST_GARBAGE_SHARE * changes.clip(min=0).sum():
        return None
    # A collection that lowered it also promoted what each one does.
    taken = (changes < 0) * (np.median(changes[changes > 0]) - changes)
    collected = np.concatenate([[0], taken.cumsum()])
    knots = np.concatenate([[0], falls + 1])
    # The counter moves only at collections, so the garbage is dated by those too.
    has_moved = np.diff(old.low, prepend=old.low[0]) != 0
    since_s = np.maximum.accumulate((old.start_s - old.start_s[0]) * has_moved)
    made = np.interp(since_s, since_s[knots], collected[knots])
    made *= np.maximum(1, since_s / max(since_s[knots[-1]], 1e-3))
    return Series.of_points(old.start_s, old.low - made + collected)


def _growth(process: Process) -> Growth | None:
    """The first collection of the old generation leaves a dip, which can pass for a pause."""
    old = process.jvm.old_used
    live = _without_garbage(old)
    trend = find_trend(live, LEAST_BYTES, WINDOWS[:1]) if live else None
    if not (trend and trend.shape is Shape.GROWING):
        trend = find_trend(old, LEAST_BYTES)
    return Growth(process, trend, {}) if trend and trend.shape is Shape.GROWING else None


def find(job: Job) -> Iterator[Finding]:
    found = [
        g for g in map(_growth, job.processes) if g and not is_bounded_by_its_life(job, g.process)
    ]
    for growths in by_cause(found):
        finding = describe(
            job,
            growths,
            kind="leak",
            memory="java-heap",
            summary=f"{gain_phrase(growths, 'Java heap')} that survives its collections.",
            advice="Take a heap dump with `jcmd PID GC.heap_dump FILE`, and look at what retains "
            "most; garbage that waits for the first full collection looks the same.",
        )
        yield judge(job, growths, finding)
