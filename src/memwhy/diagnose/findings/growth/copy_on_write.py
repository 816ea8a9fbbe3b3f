"""`copy-on-write`: forked workers make their own copies of their parent's pages.

No process's RSS shows it. What does is that pages which were shared become private.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounting.growth import Growth
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.lifetimes import is_bounded_by_its_life
from memwhy.diagnose.accounting.lines import MAIN_SHARE
from memwhy.diagnose.findings.growth.common import describe, pace_phrase
from memwhy.diagnose.findings.growth.fragmentation import as_going_on
from memwhy.diagnose.findings.growth.judgement import judge
from memwhy.diagnose.series.phases import working_life
from memwhy.diagnose.series.trend import WINDOWS, find_trend
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.model.series import Series
from memwhy.units import MIB, format_size

# A forked Python copies a few MiB of its interpreter's own objects as it gets going.
LEAST_COPIED_BYTES = 8 * MIB
LEAST_READINGS, EVEN_POINTS = 4, 32
ADVICE = (
    "Even reading a Python object writes to its reference count. Keep the shared data in one "
    "numpy array, Arrow table or mapped file, and call `gc.freeze()` before the fork."
)
NATIVE_ADVICE = (
    "Keep the data that the workers write apart from what they only read, or put it in a shared "
    "mapping."
)


def _copied(process: Process) -> Series:
    """Pages count as copied if they left the shared ones and as many joined the private ones."""
    private, inherited = process.detail.private, process.detail.inherited
    copied = np.minimum(private.low - private.low[0], inherited.low[0] - inherited.low)
    # These readings are costly, so a large job has few. Copies are never undone between them.
    if LEAST_READINGS <= len(copied) < EVEN_POINTS:
        times_s = np.linspace(private.start_s[0], private.start_s[-1], EVEN_POINTS)
        return Series.of_points(times_s, np.interp(times_s, private.start_s, copied))
    return Series.of_points(private.start_s, copied)


def _family(job: Job, workers: list[Process]) -> Iterator[Finding]:
    copies = {worker: working_life(_copied(worker)) for worker in workers}
    copied_bytes = sum(float(series.low[-1]) for series in copies.values())
    if copied_bytes < LEAST_COPIED_BYTES * len(workers) ** 0.5:
        return
    total = job.host_of(workers[0]).job.total
    growths = [
        Growth(worker, trend, {}, ceiling_bytes=worker.private.at(trend.end_s))
        for worker, series in copies.items()
        if (trend := find_trend(series, MIB, WINDOWS[:2]))
        and trend.still_to_come is None
        and not is_bounded_by_its_life(job, worker)
    ]
    advice = ADVICE if workers[0].interpreter or workers[0].python else NATIVE_ADVICE
    names = name_processes(workers)
    if growths:
        # When a parent ends or frees its copy, pages become private with no copying at all.
        copying = sum(growth.trend.growth for growth in growths)
        if Stretch.of(growths[0].trend).gain(total) < MAIN_SHARE * copying:
            return
        rate = pace_phrase(
            job, sum(growth.trend.rate for growth in growths), "their parent's pages"
        )
        ceiling = format_size(sum(growth.ceiling_bytes or 0 for growth in growths))
        summary = (
            f"Forked workers copy {rate}, which no RSS shows, and can "
            f"reach {ceiling}: {name_processes([growth.process for growth in growths])}."
        )
        finding = describe(
            job, growths, kind="copy-on-write", memory="heap", summary=summary, advice=advice
        )
        if judged := list(judge(job, list(map(as_going_on, growths)), finding)):
            yield from judged
            return
    first_s = min(worker.start_s for worker in workers)
    if total.between(first_s, np.inf).peak - total.at(first_s) < MAIN_SHARE * copied_bytes / len(
        workers
    ):
        return
    yield Finding(
        severity="note",
        kind="copy-on-write",
        memory="heap",
        processes=tuple(worker.id for worker in workers),
        growth_bytes=round(copied_bytes),
        summary=f"Forked workers copied {format_size(copied_bytes)} of their parent's pages, "
        f"and then stopped: {names}.",
        advice=advice,
    )


def find(job: Job) -> Iterator[Finding]:
    families = defaultdict(list)
    for process in job.processes:
        if process.is_fork and len(process.detail.private + process.detail.inherited) > 1:
            families[process.host, process.group].append(process)
    for workers in families.values():
        yield from _family(job, workers)
