"""Divides a run by the statement that its main thread is in, at the outermost level that varies."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.peak import HELD_KINDS, held_at_own_peak, own_peak_s
from memwhy.diagnose.accounting.positions import Reading, readings_of, users_frames
from memwhy.diagnose.accounting.sites import caller_of
from memwhy.model.recording import Process
from memwhy.model.report import Stage
from memwhy.model.sites import Frame, Site

MOST_STAGES, MOST_SPANS = 12, 64
# A statement is a stage if it takes this share of the time, or changes memory by this share of the
# peak. One that takes the larger share is the whole run, and its own statements are the stages.
LEAST_TIME_SHARE, LEAST_BYTES_SHARE, WHOLE_SHARE = 0.1, 0.04, 0.8


def _line(frame: Frame) -> Hashable:
    return frame.file, frame.line


def _outer_lines(readings: Sequence[Reading]) -> list[Hashable]:
    """The calls that nearly all the work is inside, such as that of `main()`."""
    stacks = [users_frames(each.site) for each in readings if not each.site.is_import]
    outer: list[Hashable] = []
    while inner := [_line(each[len(outer)]) for each in stacks if len(each) > len(outer) + 1]:
        usual = max(set(inner), key=inner.count)
        if inner.count(usual) < WHOLE_SHARE * len(stacks):
            break
        stacks = [each for each in stacks if usual in map(_line, each[len(outer) :][:1])]
        outer.append(usual)
    return outer


class _Statements:
    def __init__(self, process: Process, readings: Sequence[Reading]) -> None:
        self._process, self._readings, self._outer = process, readings, _outer_lines(readings)
        self.frames: dict[Hashable, Frame] = {}
        self.calls: dict[Hashable, str] = {}
        self.visits: dict[Hashable, list[list[Reading]]] = defaultdict(list)
        for line, visit in groupby(readings, lambda each: self.line_of(each.site)):
            self.visits[line].append([*visit])
        self.columns: dict[Hashable, list[int]] = defaultdict(list)
        for column in process.sites.columns(*HELD_KINDS):
            self.columns[self.line_of(process.sites.sites[column])].append(column)

    def line_of(self, site: Site) -> Hashable:
        """The statement that a stack is inside. Imports and what lies outside the work are None."""
        frames, depth = users_frames(site), len(self._outer)
        is_inside = [*map(_line, frames[:depth])] == self._outer and len(frames) > depth
        if not is_inside or site.is_import:
            return None
        line = _line(frames[depth])
        self.frames[line] = frames[depth]
        if called := next(iter([*frames[depth + 1 :], *site.public_calls]), None):
            self.calls.setdefault(line, called.function or "")
        return line

    def _spans(self, line: Hashable) -> list[tuple[float, float]]:
        """One that was too brief to be read ran when its blocks appeared."""
        if visits := self.visits.get(line):
            return [(visit[0].time_s, visit[-1].time_s) for visit in visits]
        own = self._process.sites.series(self.columns.get(line, []))
        risen_s = own.start_s[own.high > 0]
        time_s = float(risen_s[0]) if len(risen_s) else own_peak_s(self._process)
        return [(time_s, time_s)]

    def _left_bytes(self, line: Hashable, end_s: float) -> float:
        """What its own stacks held just after it, or with no tracer what RSS gained during it."""
        if self._process.sites:
            own = self._process.sites.series(self.columns.get(line, []))
            later_s = (each.time_s for each in self._readings if each.time_s > end_s)
            after = own.between(next(later_s, end_s), np.inf).low[:2]
            return float(after.max()) if len(after) else 0
        return sum(visit[-1].rss_bytes - visit[0].rss_bytes for visit in self.visits.get(line, ()))

    def stage(self, line: Hashable, peak_line: Hashable) -> Stage:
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


def _worth(stage: Stage, process: Process) -> float:
    """From 1 on, it is worth listing."""
    by_bytes = abs(stage.left_bytes) / (LEAST_BYTES_SHARE * process.peak_rss_bytes)
    by_time = stage.seconds / (LEAST_TIME_SHARE * (process.end_s - process.start_s))
    return max(by_bytes, by_time, float(stage.peak_bytes == process.peak_rss_bytes))


def _each_without_later(stages: Sequence[Stage]) -> Iterator[Stage]:
    """Brief stages between the same two readings all have the size that the last of them left."""
    for place, stage in enumerate(stages):
        later = (each for each in stages[place + 1 :] if each.spans == stage.spans)
        later_bytes = 0 if stage.seconds else sum(max(0, each.left_bytes) for each in later)
        yield replace(stage, peak_bytes=max(stage.left_bytes, stage.peak_bytes - later_bytes))


def stages_of(job: Job, peak_sites: Mapping[Process, Site]) -> tuple[Stage, ...]:
    """Of the largest process that has positions, in their order. `peak_sites` has the stack on
    which each process came to its peak."""
    process = max(job.processes, key=lambda x: (bool(x.positions), x.peak_rss_bytes), default=None)
    if not (process and process.positions and process.peak_rss_bytes):
        return ()
    statements = _Statements(process, readings_of(process))
    for site in held_at_own_peak(process):
        statements.line_of(site)
    peak_line = statements.line_of(peak_sites[process]) if process in peak_sites else None
    stages = [statements.stage(line, peak_line) for line in statements.frames]
    stages = sorted(
        (x for x in stages if _worth(x, process) >= 1), key=lambda x: -_worth(x, process)
    )
    shown = sorted(stages[:MOST_STAGES], key=lambda each: (each.spans[0][0], each.caller.line or 0))
    return tuple(_each_without_later(shown)) if len(shown) > 1 else ()
