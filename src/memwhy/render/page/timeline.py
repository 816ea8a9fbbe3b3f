"""What the page's charts draw: the ledger, and every other series, on one even grid of times."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import ledger_of
from memwhy.diagnose.report.history import highest_in_each
from memwhy.model.naming import name_limit, name_with_pid
from memwhy.model.recording import Process
from memwhy.model.report import Report
from memwhy.model.series import Array
from memwhy.render.description.clock import time_of_day
from memwhy.render.description.report import CRASHES
from memwhy.render.description.variables import stage_name
from memwhy.render.mask import NoMask
from memwhy.render.text import printable

# The grid is as fine as it can be with this many points over all processes, in a page of 2 MB.
POINTS, LEAST_TIMES, MOST_TIMES = 60_000, 40, 1200
MOST_PROCESSES, MOST_MARKS, MOST_COUNTS = 4096, 300, 4
UNIT_BYTES = 16 << 10
REST = "unexplained"

Layers = dict[str, Array]  # by a kind of the ledger, then a colon and its name if it has one


def _packed(values: Array) -> list[int]:
    """Each as its difference from the one before, which is shorter to write."""
    return [int(each) for each in np.diff(np.round(values / UNIT_BYTES), prepend=0)]


def _layer(kind: str, name: str | None) -> str:
    return f"{kind}:{printable(name)}" if name else str(kind)


class _Timeline:
    def __init__(self, job: Job, report: Report, mask: NoMask, count: int) -> None:
        self._job, self._report, self._mask = job, report, mask
        self._recording = job.recording
        self.edges_s = np.linspace(0, job.recording.duration_s, count + 1)
        self._sums: Layers = defaultdict(lambda: np.zeros(count))
        self._mapped_files = np.zeros(count)

    def _place(self, time_s: float) -> int:
        """The interval of the grid in which a time lies."""
        return int(np.searchsorted(self.edges_s[1:-1], time_s, "right"))

    def _layers(self, process: Process, first: int, last: int) -> Layers:
        """Each shared page is divided among those that map it, so processes can be added up."""
        edges_s, memory, ledger = self.edges_s[first : last + 2], process.memory, ledger_of(process)
        sizes = [
            highest_in_each(x, edges_s) for x in (memory.anonymous, memory.file, memory.shared)
        ]
        for peak in process.peaks if self._recording.mode == "run" else ():
            # The kernel saw it, if no reading did.
            at = min(max(self._place(peak.time_s), first), last) - first
            if peak.rss_bytes > np.sum(sizes, axis=0)[: at + 1].max():
                sizes[0][at] = peak.rss_bytes - sizes[1][at] - sizes[2][at]
        shares = ledger.own_shares(edges_s[1:])
        anonymous, file, shared = (x * share for x, share in zip(sizes, shares, strict=True))
        self._mapped_files[first : last + 1] += sizes[1]
        # Its sites are emptied as it ends, a moment before its pages are.
        traced_s = process.sites.end_s[process.sites.high.any(axis=1)]
        times_s = np.minimum(edges_s[1:], traced_s[-1] if len(traced_s) else np.inf)
        table = ledger.divide(times_s, anonymous, file, shared)
        return {_layer(*part): column for part, column in table.items() if column.any()}

    def process(self, process: Process, is_suspect: bool) -> dict[str, Any]:
        first, last = map(self._place, (process.memory.start_s[0], process.memory.end_s[-1]))
        layers = self._layers(process, first, last)
        for name, column in layers.items():
            self._sums[name][first : last + 1] += column
        return {
            "id": process.id,
            "label": printable(self._mask.text(name_with_pid(process))),
            "group": printable(self._mask.text(process.group)),
            "host": printable(process.host),
            "start": round(process.start_s, 3),
            "end": round(process.end_s, 3),
            "death": CRASHES.get(process.signal or 0),
            "suspect": is_suspect,
            "first": first,
            "last": last,
            "layers": {name: _packed(column) for name, column in layers.items()},
        }

    def whole_job(self) -> dict[str, list[int]]:
        """The processes' layers, fitted to the job's own total. At the peak it is the report's."""
        report, hosts, sums = self._report, self._recording.hosts, self._sums
        total = np.sum([highest_in_each(host.job.total, self.edges_s) for host in hosts], axis=0)
        total = np.minimum(total, report.peak_bytes or np.inf).round()
        # What the job made counts whether or not a process maps it.
        made = np.sum([highest_in_each(host.job.segments, self.edges_s) for host in hosts], axis=0)
        sums["shared"] = np.maximum(sums["shared"], made)
        # So does all of a file's page that others outside the job map too.
        left = np.maximum(0, total - np.sum([*sums.values()], axis=0))
        sums["file"] = np.minimum(self._mapped_files, sums["file"] + left)
        factor = np.minimum(1, total / np.maximum(1, np.sum([*sums.values()], axis=0)))
        layers = defaultdict(lambda: 0 * total, {x: np.floor(factor * sums[x]) for x in sums})
        if report.peak_bytes and report.peak_seconds is not None:
            at = self._place(report.peak_seconds)
            total[at] = report.peak_bytes
            for column in layers.values() if report.peak_parts else ():
                column[at] = 0
            for part in report.peak_parts:
                layers[_layer(part.kind, part.name)][at] = part.bytes
        layers[REST] += total - np.sum([*layers.values()], axis=0)
        return {
            name: column.astype(int).tolist() for name, column in layers.items() if column.any()
        }

    def limits(self) -> Iterator[dict[str, Any]]:
        """Those that a finding names come first. One of a single process counts in its own way."""
        named = [finding.limit for finding in self._report.findings if finding.limit]
        counts = {each.limit.id: each.use for each in self._job.ceilings if each.limit.process}
        for limit in sorted(self._report.limits, key=lambda x: (x.id not in named, x.value)):
            is_named = limit.id in named[:MOST_COUNTS]
            is_on_all = not limit.process and limit.source != "shm"
            if limit.unit == "bytes" and limit.source != "gpu" and (is_named or is_on_all):
                count = counts.get(limit.id)
                yield {
                    "host": printable(limit.host),
                    "process": limit.process,
                    "name": name_limit(limit).replace("`", ""),
                    "value": limit.value,
                    "count": _packed(highest_in_each(count, self.edges_s)) if count else None,
                }

    def onsets(self) -> Iterable[dict[str, Any]]:
        return (
            {
                "time": finding.began_seconds,
                "label": f"growing since {time_of_day(self._recording, finding.began_seconds)}",
                "processes": finding.processes,
            }
            for finding in self._report.findings
            if finding.began_seconds is not None and finding.severity == "problem"
        )


def timeline_of(job: Job, report: Report, mask: NoMask, parts: int = 1) -> dict[str, Any] | None:
    """`parts` is how many timelines share the page."""
    recording = job.recording
    measured = [process for process in job.processes if len(process.memory)]
    if job.points < 3 or not recording.duration_s > 0:
        return None
    suspects = {id_ for f in report.findings if f.severity == "problem" for id_ in f.processes}
    ranked = sorted(measured, key=lambda p: (p.id not in suspects, -p.peak_rss_bytes))
    shown = set(ranked[:MOST_PROCESSES])
    count = int(np.clip(POINTS // parts // max(1, len(shown)), LEAST_TIMES, MOST_TIMES))
    timeline = _Timeline(job, report, mask, min(count, 2 * job.points))
    edges_s = timeline.edges_s
    processes = [timeline.process(each, each.id in suspects) for each in measured if each in shown]
    marks = max((host.marks for host in recording.hosts), key=len)
    return {
        "unit": UNIT_BYTES,
        "step": edges_s[1],
        "count": len(edges_s) - 1,
        "inSteps": recording.in_steps,
        # Pasted figures are whatever their tool measured, and may count a page many times.
        "measure": recording.pasted.measure if recording.mode == "pasted" else None,
        "isTraced": any(process.traced for process in measured),
        "job": timeline.whole_job(),
        "peakTime": report.peak_seconds,
        "processes": processes,
        "hosts": [printable(host.name) for host in recording.hosts],
        "gpus": [
            {
                "label": printable(f"{gpu.label} on {gpu.host}"),
                "host": printable(gpu.host),
                "total": gpu.total_bytes,
                "used": _packed(highest_in_each(gpu.used, edges_s)),
                "held": {i: _packed(highest_in_each(s, edges_s)) for i, s in gpu.held.items()},
            }
            for gpu in job.gpus
            if gpu.opened
        ],
        "limits": list(timeline.limits()),
        "onsets": list(timeline.onsets()),
        "stages": [
            {"label": printable(mask.text(stage_name(stage))), "spans": stage.spans}
            for stage in report.stages
        ],
        "marks": [
            (round(time_s, 3), printable(mask.mark(name)))
            for time_s, name in marks[:: len(marks) // MOST_MARKS + 1]
        ],
    }
