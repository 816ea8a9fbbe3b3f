"""Divides a run into stages, such as `load()` and `train()`, each with its time and its memory.

The recorder samples the main thread's Python stack. A stage is one statement, at the outermost
depth of those stacks that varies over the run.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.peak import HELD_KINDS, held_at_own_peak, own_peak_s
from memwhy.diagnose.accounting.positions import StackSample, readings_of, users_frames
from memwhy.diagnose.accounting.sites import caller_of
from memwhy.model.recording import Process
from memwhy.model.report import Stage
from memwhy.model.sites import Frame, Site

MOST_STAGES, MOST_SPANS = 12, 64
# A statement is a stage if it takes this share of the time, or changes memory by this share of the
# peak.
LEAST_TIME_SHARE, LEAST_BYTES_SHARE = 0.1, 0.04
# A call with this share of the samples is the whole run, so its own statements are the stages.
WHOLE_SHARE = 0.8


def _line_key(frame: Frame) -> Hashable:
    return frame.file, frame.line


def _outer_lines(readings: Sequence[StackSample]) -> list[Hashable]:
    """Return the calls that nearly all the work is inside, such as `main()`, outermost first."""
    stacks = [users_frames(each.site) for each in readings if not each.site.is_import]
    outer: list[Hashable] = []
    while inner := [_line_key(each[len(outer)]) for each in stacks if len(each) > len(outer) + 1]:
        commonest = max(set(inner), key=inner.count)
        if inner.count(commonest) < WHOLE_SHARE * len(stacks):
            break
        stacks = [each for each in stacks if commonest in map(_line_key, each[len(outer) :][:1])]
        outer.append(commonest)
    return outer


class _Statements:
    """A process's stack samples and allocation sites, grouped by the statement that they are in.

    Each mapping is keyed by a statement's (file, line).
    """

    def __init__(self, process: Process, readings: Sequence[StackSample]) -> None:
        self._process, self._readings, self._outer = process, readings, _outer_lines(readings)
        self.frames: dict[Hashable, Frame] = {}
        self.calls: dict[Hashable, str] = {}  # the function that each statement calls
        # Each visit is a run of consecutive samples in the statement.
        self.visits: dict[Hashable, list[list[StackSample]]] = defaultdict(list)
        for line, visit in groupby(readings, lambda each: self.register(each.site)):
            self.visits[line].append([*visit])
        # The columns of the process's site table that each statement allocated.
        self.columns: dict[Hashable, list[int]] = defaultdict(list)
        for column in process.sites.columns(*HELD_KINDS):
            self.columns[self.register(process.sites.sites[column])].append(column)

    def register(self, site: Site) -> Hashable:
        """Record the statement that a stack is inside, and return its key.

        Return None for an import, or a stack outside the outer calls.
        """
        frames, depth = users_frames(site), len(self._outer)
        is_inside = [*map(_line_key, frames[:depth])] == self._outer and len(frames) > depth
        if not is_inside or site.is_import:
            return None
        line = _line_key(frames[depth])
        self.frames[line] = frames[depth]
        if called := next(iter([*frames[depth + 1 :], *site.public_calls]), None):
            self.calls.setdefault(line, called.function or "")
        return line

    def _spans(self, line: Hashable) -> list[tuple[float, float]]:
        """Return the start and the end of each visit to the statement.

        One that was too brief to be sampled gets the moment at which its blocks appeared. They are
        read seldom, so a later line that was sampled since the reading before bounds that moment.
        """
        if visits := self.visits.get(line):
            return [(visit[0].time_s, visit[-1].time_s) for visit in visits]
        series = self._process.sites.series(self.columns.get(line, []))
        risen_s = series.start_s[series.high > 0]
        time_s = float(risen_s[0]) if len(risen_s) else own_peak_s(self._process)
        before_s = series.start_s[series.start_s < time_s].max(initial=-np.inf)
        own = self.frames[line]
        for other, frame in self.frames.items():
            is_later = frame.file == own.file and (frame.line or 0) > (own.line or 0)
            if is_later and other in self.visits and self.visits[other][0][0].time_s > before_s:
                time_s = min(time_s, self.visits[other][0][0].time_s)
        return [(time_s, time_s)]

    def _left_bytes(self, line: Hashable, end_s: float) -> float:
        """Return what the statement's sites held just after `end_s`, or with no tracer its RSS
        gain."""
        if self._process.sites:
            series = self._process.sites.series(self.columns.get(line, []))
            later_s = (each.time_s for each in self._readings if each.time_s > end_s)
            after = series.between(next(later_s, end_s), np.inf).low[:2]
            return float(after.max(initial=0))
        return sum(visit[-1].rss_bytes - visit[0].rss_bytes for visit in self.visits.get(line, ()))

    def stage(self, line: Hashable, peak_line: Hashable) -> Stage:
        """Return the statement as a stage. The one at `peak_line` gets the process's true peak."""
        process, spans, rss = self._process, self._spans(line), self._process.rss
        left_bytes = self._left_bytes(line, spans[-1][1])
        readings = [each.rss_bytes for visit in self.visits.get(line, ()) for each in visit]
        sizes = [*readings, *(rss.between(*span).peak for span in spans)]
        sizes.append(readings[0] + left_bytes if readings and len(spans) == 1 else 0)
        peak_bytes = max(sizes) or rss.at(spans[0][0])
        return Stage(
            process=process.id,
            name=self.calls.get(line),
            caller=caller_of(self.frames[line]),
            spans=tuple(spans[:: len(spans) // MOST_SPANS + 1]),
            times=len(spans),
            seconds=sum(end_s - start_s for start_s, end_s in spans),
            peak_bytes=process.peak_rss_bytes
            if line == peak_line
            else round(min(peak_bytes, process.peak_rss_bytes)),
            left_bytes=round(left_bytes),
        )


def _significance(stage: Stage, process: Process) -> float:
    """Return a score for the stage.

    It is worth listing from 1 up, as the peak's stage always is.
    """
    by_bytes = abs(stage.left_bytes) / (LEAST_BYTES_SHARE * process.peak_rss_bytes)
    by_time = stage.seconds / (LEAST_TIME_SHARE * (process.end_s - process.start_s))
    return max(by_bytes, by_time, float(stage.peak_bytes == process.peak_rss_bytes))


def _without_later_allocations(stages: Sequence[Stage]) -> Iterator[Stage]:
    """Yield the stages, each without the memory of later stages in the same sampling interval.

    Brief stages between the same two samples would otherwise all show the size that the last one
    left.
    """
    for index, stage in enumerate(stages):
        later = (each for each in stages[index + 1 :] if each.spans == stage.spans)
        later_bytes = 0 if stage.seconds else sum(max(0, each.left_bytes) for each in later)
        yield replace(stage, peak_bytes=max(stage.left_bytes, stage.peak_bytes - later_bytes))


def stages_of(job: Job, peak_sites: Mapping[Process, Site]) -> tuple[Stage, ...]:
    """Return the stages of the largest process that has stack samples, in order of time.

    `peak_sites` has the stack that took each process to its peak. A run with only one stage gets
    none.
    """
    process = max(
        job.processes, key=lambda each: (bool(each.positions), each.peak_rss_bytes), default=None
    )
    if not (process and process.positions and process.peak_rss_bytes):
        return ()
    statements = _Statements(process, readings_of(process))
    for site in held_at_own_peak(process):
        statements.register(site)
    peak_line = statements.register(peak_sites[process]) if process in peak_sites else None
    stages = [statements.stage(line, peak_line) for line in statements.frames]
    stages = sorted(
        (each for each in stages if _significance(each, process) >= 1),
        key=lambda each: -_significance(each, process),
    )
    shown = sorted(stages[:MOST_STAGES], key=lambda each: (each.spans[0][0], each.caller.line or 0))
    return tuple(_without_later_allocations(shown)) if len(shown) > 1 else ()
