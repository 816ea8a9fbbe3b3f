"""What the page's charts draw: the ledger, and every other series, on one even grid of times."""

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
from memwhy.render.mask import NoMask
from memwhy.render.text import printable

# The grid is as fine as it can be with this many points over all processes, in a page of 2 MB.
POINTS, LEAST_TIMES, MOST_TIMES = 60_000, 40, 1200
MOST_PROCESSES, MOST_MARKS, MOST_COUNTS = 4096, 300, 4
UNIT_BYTES = 16 << 10
# The job's total and its processes' layers are out of step if they differ by this share, and are so
# for this long at most.
MISALIGNED_SHARE, MISALIGNED_S = 0.1, 1
REST = "unexplained"
SIGNAL_NAMES = {each.value: each.name for each in Signals}
_RANK = re.compile(r"rank \d+")

Layers = dict[str, Array]  # by a kind of the ledger, then a colon and its name if it has one


def _packed(values: Array) -> list[int]:
    """Each as its difference from the one before, which is shorter to write."""
    return [int(each) for each in np.diff(np.round(values / UNIT_BYTES), prepend=0)]


def _layer(kind: str, name: str | None) -> str:
    return f"{kind}:{printable(name)}" if name else str(kind)


def _realign(layers: Layers, mapped_files: Array, total: Array, reach: int) -> None:
    """The job's total is read a moment after its processes, and stands a little after they end.
    An interval whose layers fall far short of it takes those of a neighbour that do not: one of so
    many before it, or the next."""
    sums = np.sum([mapped_files, *(x for name, x in layers.items() if name != "file")], axis=0)
    sources = np.arange(len(total))
    for at in np.flatnonzero(total - sums > MISALIGNED_SHARE * total):
        beside = (x for x in (*range(at - 1, at - reach - 1, -1), at + 1) if 0 <= x < len(total))
        sources[at] = next((x for x in beside if 2 * sums[x] > total[at] + sums[at]), at)
    for column in (*layers.values(), mapped_files):
        column[:] = column[sources]


class _Timeline:
    def __init__(self, job: Job, report: Report, mask: NoMask, count: int) -> None:
        self._job, self._report, self._mask = job, report, mask
        self._recording = job.recording
        self.edges_s = np.linspace(0, job.recording.duration_s, count + 1)
        self._sums: Layers = defaultdict(lambda: np.zeros(count))
        self._mapped_files = np.zeros(count)
        findings = report.findings[::-1]  # so that the most important one has the last word
        self._findings = {id_: each for each in findings for id_ in each.processes}
        self._victims = {id_: "out of memory" for each in findings for id_ in each.victims}
        self._rates: dict[tuple[str, str], float] = defaultdict(float)
        for cause in causes_of(job.while_running):
            for account, decision in cause.decisions.items():
                if decision.state > State.SETTLED:
                    self._rates[account.process.id, account.memory] += account.rate.mid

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
        claims = {part: between_readings(x, edges_s[1:]) for part, x in ledger.claims.items()}
        claims |= site_claims(process, edges_s, sizes[0])
        table = ledger.divide(edges_s[1:], anonymous, file, shared) | settle(anonymous, claims)
        return {_layer(*part): column for part, column in table.items() if column.any()}

    def _death(self, process: Process) -> str | None:
        return CRASHES.get(process.signal or 0) or self._victims.get(process.id)

    def _named_for(self, process: Process) -> str | None:
        """Why a finding names it, with its own rate where it grows."""
        if not (finding := self._findings.get(process.id)):
            return None
        rate = self._rates.get((process.id, finding.memory))
        return f"gains {pace_phrase(self._job, rate, '')}" if rate else finding.kind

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
        """The processes' layers, fitted to the job's own total. At the peak it is the report's."""
        report, hosts, sums = self._report, self._recording.hosts, self._sums
        total = np.sum([highest_in_each(host.job.total, self.edges_s) for host in hosts], axis=0)
        total = np.minimum(total, report.peak_bytes or np.inf).round()
        reach = math.ceil(MISALIGNED_S / self.edges_s[1])
        _realign(sums, self._mapped_files, total, reach)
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

    def _gpus_of(self, finding: Finding) -> list[int]:
        """The places among `gpus` of the devices on which a finding's memory grows."""
        ids, devices = set(finding.processes), self._devices()
        own = [
            place
            for place, (gpu, shares) in enumerate(devices)
            if ids & {*(gpu.opened if gpu else ()), *(each.process.id for each in shares)}
        ]
        limited = [x for x in own if (gpu := devices[x][0]) and gpu.limit_id == finding.limit]
        return limited or own

    def onsets(self) -> Iterable[dict[str, Any]]:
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
        """With its processes' shares. One that the driver does not list has only a share."""
        shares = self._job.cuda_shares
        listed: list[tuple[Gpu | None, list[CudaShare]]] = [
            (gpu, [each for each in shares if each.gpu is gpu])
            for gpu in self._job.gpus
            if gpu.opened
        ]
        return listed + [(None, [each]) for each in shares if not each.gpu]

    def gpus(self) -> Iterator[dict[str, Any]]:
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
                    x.process.id: packed(x.usage.most) for x in shares if x.device.framework
                },
            }

    def ending(self) -> str | None:
        """How the job died, if no process's own mark says so."""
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
        """The zone is that of the report's words, wherever the page is opened."""
        recording = self._recording
        if recording.in_steps or not recording.started_wall_s:
            return None
        offsets = [(float(x), utc_offset_s(recording, x)) for x in self.edges_s]
        changes = [next(alike) for _, alike in groupby(offsets, key=itemgetter(1))]
        return {"start": recording.started_wall_s, "offsets": changes}


def timeline_of(job: Job, report: Report, mask: NoMask, parts: int = 1) -> dict[str, Any] | None:
    """`parts` is how many timelines share the page."""
    recording = job.recording
    measured = [process for process in job.processes if len(process.memory)]
    has_sizes = measured or job.gpus or any(len(host.job.total) for host in recording.hosts)
    if job.points < 3 or not has_sizes or not recording.duration_s > 0:
        return None
    suspects = {id_ for f in report.findings if f.severity == "problem" for id_ in f.processes}
    ranked = sorted(measured, key=lambda p: (p.id not in suspects, -p.peak_rss_bytes))
    shown = set(ranked[:MOST_PROCESSES])
    count = int(np.clip(POINTS // parts // max(1, len(shown)), LEAST_TIMES, MOST_TIMES))
    timeline = _Timeline(job, report, mask, min(count, 2 * job.points))
    edges_s = timeline.edges_s
    processes = [timeline.process(each, each.id in suspects) for each in measured if each in shown]
    # A leak is in repeated work, whose statements are no stages of the job.
    has_leak = any(x.severity == "problem" and x.kind == "leak" for x in report.findings)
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
