"""Prepares the data of the page's charts, for `assets/timeline.js`.

Every series is resampled onto one even grid of intervals, keeping the maximum in each. A process's
memory is split into layers by the kinds in its ledger, such as traced, files and shared.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from signal import Signals
from typing import Any

import numpy as np

from memwhy.diagnose.accounting.cuda import CudaShare
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import between_readings, ledger_of, settle
from memwhy.diagnose.decide import State
from memwhy.diagnose.findings.growth.common import pace_phrase
from memwhy.diagnose.judge import causes_of
from memwhy.diagnose.report.history import highest_in_each, site_claims
from memwhy.model.gpu import Gpu
from memwhy.model.naming import name_limit, name_with_pid
from memwhy.model.recording import Process
from memwhy.model.report import Finding, Report
from memwhy.model.series import Array, Series
from memwhy.render.description.clock import time_of_day, utc_offset_s
from memwhy.render.description.report import CRASHES
from memwhy.render.description.variables import stage_name
from memwhy.render.mask import AnyMask
from memwhy.render.text import printable

# The grid is as fine as it can be with this many points over all processes, for a page of 2 MB.
POINTS, LEAST_TIMES, MOST_TIMES = 60_000, 40, 1200
MOST_PROCESSES, MOST_MARKS, MOST_NAMED_LIMITS = 4096, 300, 4
LEAST_SAMPLES = 3  # for a chart to be drawn at all
UNIT_BYTES = 16 << 10  # sizes are rounded to this, to keep the page small
# The job's total and the sum of its processes' layers are out of step if they differ by this share.
# That lasts for this long at most.
MISALIGNED_SHARE, MISALIGNED_S = 0.1, 1
UNEXPLAINED_LAYER = "unexplained"
SIGNAL_NAMES = {each.value: each.name for each in Signals}
_RANK = re.compile(r"rank \d+")

Layers = dict[str, Array]  # keyed by the ledger's kind, or by "kind:name"


def _packed(values: Array) -> list[int]:
    """Return the sizes in units of `UNIT_BYTES`, delta-encoded, which is shorter as JSON."""
    return [int(each) for each in np.diff(np.round(values / UNIT_BYTES), prepend=0)]


def _layer(kind: str, name: str | None) -> str:
    return f"{kind}:{printable(name)}" if name else str(kind)


def _realign(layers: Layers, mapped_files: Array, total: Array, reach: int) -> None:
    """Repair, in place, the intervals whose layers fall far short of the job's total.

    The total is sampled a moment after the processes, and so lingers after they end. Such an
    interval takes the layers of a neighbour that fits better: one of the `reach` before it, or the
    next.
    """
    sums = np.sum(
        [mapped_files, *(each for name, each in layers.items() if name != "file")], axis=0
    )
    sources = np.arange(len(total))
    for index in np.flatnonzero(total - sums > MISALIGNED_SHARE * total):
        neighbours = (
            each
            for each in (*range(index - 1, index - reach - 1, -1), index + 1)
            if 0 <= each < len(total)
        )
        sources[index] = next(
            (each for each in neighbours if 2 * sums[each] > total[index] + sums[index]), index
        )
    for column in (*layers.values(), mapped_files):
        column[:] = column[sources]


class _Timeline:
    """Resamples one job onto a grid of `count` intervals.

    Call `process` for each process before `whole_job`, which uses the sums that those calls build
    up.
    """

    def __init__(self, job: Job, report: Report, mask: AnyMask, count: int) -> None:
        self._job, self._report, self._mask = job, report, mask
        self._recording = job.recording
        self.edges_s = np.linspace(0, job.recording.duration_s, count + 1)
        self._sums: Layers = defaultdict(lambda: np.zeros(count))
        self._mapped_files = np.zeros(count)
        findings = report.findings[::-1]  # so that the most important one overwrites the others
        self._findings = {id_: each for each in findings for id_ in each.processes}
        self._victims = {id_: "out of memory" for each in findings for id_ in each.victims}
        self._rates: dict[tuple[str, str], float] = defaultdict(float)
        for cause in causes_of(job.while_running):
            for account, decision in cause.decisions.items():
                if decision.state > State.SETTLED:
                    self._rates[account.process.id, account.memory] += account.rate.mid

    def _interval_at(self, time_s: float) -> int:
        """Return the index of the grid's interval that contains a time."""
        return int(np.searchsorted(self.edges_s[1:-1], time_s, "right"))

    def _layers(self, process: Process, first: int, last: int) -> Layers:
        """Return the process's layers over the intervals from `first` to `last`, inclusive.

        Each shared page is divided among the processes that map it, so that processes can be
        summed.
        """
        edges_s, memory, ledger = self.edges_s[first : last + 2], process.memory, ledger_of(process)
        sizes = [
            highest_in_each(each, edges_s)
            for each in (memory.anonymous, memory.file, memory.shared)
        ]
        for peak in process.peaks if self._recording.mode == "run" else ():
            # The kernel's high-water mark shows a peak that no sample caught.
            index = min(max(self._interval_at(peak.time_s), first), last) - first
            if peak.rss_bytes > np.sum(sizes, axis=0)[: index + 1].max():
                sizes[0][index] = peak.rss_bytes - sizes[1][index] - sizes[2][index]
        shares = ledger.own_shares(edges_s[1:])
        anonymous, file, shared = (each * share for each, share in zip(sizes, shares, strict=True))
        self._mapped_files[first : last + 1] += sizes[1]
        claims = {part: between_readings(each, edges_s[1:]) for part, each in ledger.claims.items()}
        claims |= site_claims(process, edges_s, sizes[0])
        table = ledger.divide(edges_s[1:], anonymous, file, shared) | settle(anonymous, claims)
        return {_layer(*part): column for part, column in table.items() if column.any()}

    def _death(self, process: Process) -> str | None:
        return CRASHES.get(process.signal or 0) or self._victims.get(process.id)

    def _named_for(self, process: Process) -> str | None:
        """Return why a finding names the process: its own growth rate, or else the finding's
        kind."""
        if not (finding := self._findings.get(process.id)):
            return None
        rate = self._rates.get((process.id, finding.memory))
        return f"gains {pace_phrase(self._job, rate, '')}" if rate else finding.kind

    def process(self, process: Process, is_suspect: bool) -> dict[str, Any]:
        """Return the process's entry, and add its layers to the job's sums."""
        first, last = map(self._interval_at, (process.memory.start_s[0], process.memory.end_s[-1]))
        layers = self._layers(process, first, last)
        for name, column in layers.items():
            self._sums[name][first : last + 1] += column
        return {
            "id": process.id,
            "label": printable(self._mask.text(name_with_pid(process))),
            "group": printable(self._mask.text(process.group)),
            "host": printable(process.host),
            "start": round(process.start_s, 3),
            "end": round(min(process.end_s, self._recording.duration_s), 3),
            "short": printable(
                process.label if _RANK.fullmatch(process.label) else f"{process.pid}"
            ),
            "death": self._death(process),
            "named": self._named_for(process),
            "suspect": is_suspect,
            "first": first,
            "last": last,
            "layers": {name: _packed(column) for name, column in layers.items()},
        }

    def whole_job(self) -> dict[str, list[int]]:
        """Return the summed layers, scaled to the job's own total.

        At the peak they match the report.
        """
        report, hosts, sums = self._report, self._recording.hosts, self._sums
        total = np.sum([highest_in_each(host.job.total, self.edges_s) for host in hosts], axis=0)
        total = np.minimum(total, report.peak_bytes or np.inf).round()
        reach = math.ceil(MISALIGNED_S / self.edges_s[1])
        _realign(sums, self._mapped_files, total, reach)
        # Shared segments that the job created count whether or not a process maps them.
        segments = np.sum(
            [highest_in_each(host.job.segments, self.edges_s) for host in hosts], axis=0
        )
        sums["shared"] = np.maximum(sums["shared"], segments)
        # A file's page counts in full, even if a process outside the job maps it too.
        left = np.maximum(0, total - np.sum([*sums.values()], axis=0))
        sums["file"] = np.minimum(self._mapped_files, sums["file"] + left)
        factor = np.minimum(1, total / np.maximum(1, np.sum([*sums.values()], axis=0)))
        layers = defaultdict(
            lambda: 0 * total, {each: np.floor(factor * sums[each]) for each in sums}
        )
        if report.peak_bytes and report.peak_seconds is not None:
            index = self._interval_at(report.peak_seconds)
            total[index] = report.peak_bytes
            for column in layers.values() if report.peak_parts else ():
                column[index] = 0
            for part in report.peak_parts:
                layers[_layer(part.kind, part.name)][index] = part.bytes
        layers[UNEXPLAINED_LAYER] += total - np.sum([*layers.values()], axis=0)
        return {
            name: column.astype(int).tolist() for name, column in layers.items() if column.any()
        }

    def limits(self) -> Iterator[dict[str, Any]]:
        """Yield the limits to draw, starting with those that a finding names.

        A limit on one process may count something other than RSS, so it comes with its own series.
        """
        named = [finding.limit for finding in self._report.findings if finding.limit]
        counts = {each.limit.id: each.use for each in self._job.ceilings if each.limit.process}
        for limit in sorted(
            self._report.limits, key=lambda each: (each.id not in named, each.value)
        ):
            is_named = limit.id in named[:MOST_NAMED_LIMITS]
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

    def _gpus_of(self, finding: Finding) -> list[int]:
        """Return the indexes, in `gpus`, of the devices on which a finding's memory grows."""
        ids, devices = set(finding.processes), self._devices()
        used = [
            index
            for index, (gpu, shares) in enumerate(devices)
            if ids & {*(gpu.opened if gpu else ()), *(each.process.id for each in shares)}
        ]
        limited = [
            each for each in used if (gpu := devices[each][0]) and gpu.limit_id == finding.limit
        ]
        return limited or used

    def onsets(self) -> Iterable[dict[str, Any]]:
        """Return a marker for the time at which each problem began."""
        return (
            {
                "time": finding.began_seconds,
                "label": f"growing since {time_of_day(self._recording, finding.began_seconds)}",
                "processes": finding.processes,
                "gpus": self._gpus_of(finding) if finding.memory == "gpu" else None,
            }
            for finding in self._report.findings
            if finding.began_seconds is not None and finding.severity == "problem"
        )

    def _devices(self) -> list[tuple[Gpu | None, list[CudaShare]]]:
        """Return each GPU in use with its processes' shares. One that the driver omits is None."""
        shares = self._job.cuda_shares
        listed: list[tuple[Gpu | None, list[CudaShare]]] = [
            (gpu, [each for each in shares if each.gpu is gpu])
            for gpu in self._job.gpus
            if gpu.opened
        ]
        return listed + [(None, [each]) for each in shares if not each.gpu]

    def gpus(self) -> Iterator[dict[str, Any]]:
        """Yield each GPU's entry: its total use, and each process's memory and tensors on it."""

        def packed(series: Series) -> list[int]:
            return _packed(highest_in_each(series, self.edges_s))

        for gpu, shares in self._devices():
            host, label = (
                (gpu.host, gpu.label) if gpu else (shares[0].process.host, shares[0].label)
            )
            held = {each.process.id: each.reserved or each.usage.most for each in shares}
            held |= {id_: series for id_, series in gpu.held.items() if series} if gpu else {}
            yield {
                "label": printable(f"{label} on {host}"),
                "host": printable(host),
                "total": gpu.total_bytes if gpu else None,
                "used": packed(gpu.used) if gpu else [],
                "held": {id_: packed(series) for id_, series in held.items()},
                "tensors": {
                    each.process.id: packed(each.usage.most)
                    for each in shares
                    if each.device.framework
                },
            }

    def ending(self) -> str | None:
        """Return a label for how the job died, unless a process's own marker already says so."""
        ending, processes = self._report.ending, self._job.processes
        if ending.how not in ("failed", "interrupted", "out-of-memory"):
            return None
        if any(self._death(each) for each in processes if len(each.memory) and each.is_root):
            return None
        if ending.how == "out-of-memory":
            return None if any(map(self._death, processes)) else "out of memory"
        return (
            f"the job: {SIGNAL_NAMES.get(ending.signal, ending.signal)}" if ending.signal else None
        )

    def clock(self) -> dict[str, Any] | None:
        """Return the start time and each change of UTC offset, or None if the clock is unknown.

        The charts then use the same time zone as the report's text, wherever the page is opened.
        """
        recording = self._recording
        if recording.in_steps or not recording.started_wall_s:
            return None
        offsets = [(float(each), utc_offset_s(recording, each)) for each in self.edges_s]
        changes = [next(alike) for _, alike in groupby(offsets, key=itemgetter(1))]
        return {"start": recording.started_wall_s, "offsets": changes}


def timeline_of(job: Job, report: Report, mask: AnyMask, parts: int = 1) -> dict[str, Any] | None:
    """Return the data of one timeline, or None if there is too little to draw.

    `parts` is the number of timelines on the page, which share its budget of points.
    """
    recording = job.recording
    measured = [process for process in job.processes if len(process.memory)]
    has_sizes = measured or job.gpus or any(len(host.job.total) for host in recording.hosts)
    if job.points < LEAST_SAMPLES or not has_sizes or not recording.duration_s > 0:
        return None
    suspects = {id_ for f in report.findings if f.severity == "problem" for id_ in f.processes}
    ranked = sorted(measured, key=lambda p: (p.id not in suspects, -p.peak_rss_bytes))
    shown = set(ranked[:MOST_PROCESSES])
    count = int(np.clip(POINTS // parts // max(1, len(shown)), LEAST_TIMES, MOST_TIMES))
    timeline = _Timeline(job, report, mask, min(count, 2 * job.points))
    edges_s = timeline.edges_s
    processes = [timeline.process(each, each.id in suspects) for each in measured if each in shown]
    # A leak is in repeated work, whose statements are no stages of the job.
    has_leak = any(each.severity == "problem" and each.kind == "leak" for each in report.findings)
    stages = () if has_leak else report.stages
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
        "gpus": list(timeline.gpus()),
        "clock": timeline.clock(),
        "ending": timeline.ending(),
        "limits": list(timeline.limits()),
        "onsets": list(timeline.onsets()),
        "stages": [
            {
                "label": printable(mask.text(stage_name(stage))),
                "process": stage.process,
                "spans": stage.spans,
            }
            for stage in stages
        ],
        "marks": [
            (round(time_s, 3), printable(mask.mark(name)))
            for time_s, name in marks[:: len(marks) // MOST_MARKS + 1]
        ],
    }
