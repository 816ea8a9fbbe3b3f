"""Chooses the series that shows a finding best, and reduces it to a sparkline."""

from collections.abc import Iterator

import numpy as np

from memwhy import runtimes
from memwhy.diagnose.accounting.spikes import without_spike
from memwhy.diagnose.accounts.runtime_heaps import live_of
from memwhy.diagnose.series.phases import working_life
from memwhy.model.naming import name_with_pid
from memwhy.model.recording import Process, Recording
from memwhy.model.report import Finding
from memwhy.model.series import Series
from memwhy.render.parts import Curve
from memwhy.units import format_size

SHOWN_PROCESSES, CURVE_POINTS, LEAST_READINGS = 4, 8, 4
# A sparkline spans at least this share of its maximum, so that noise on a flat series looks flat.
LEAST_HEIGHT_SHARE = 0.05


def curve_of(name: str, series: Series, points: int = CURVE_POINTS) -> Curve:
    """Return the series as a sparkline of evenly spaced points."""
    times_s = np.linspace(series.start_s[0], series.start_s[-1], points)
    values = np.array([series.at(time_s) for time_s in times_s])
    height = max(float(np.ptp(values)), LEAST_HEIGHT_SHARE * float(values.max()), 1)
    heights = ((values - values.min()) / height).tolist()
    return Curve(name, format_size(series.low[0]), heights, format_size(series.low[-1]))


def _process_series(process: Process, memory: str) -> Series:
    """Return the live size of the runtime's heap called `memory`, or else the process's RSS."""
    heaps = (heap for heap in runtimes.heaps_of(process) if heap.name == memory)
    # A spike would flatten the growth, and gets its own note.
    return next(filter(None, map(live_of, heaps)), without_spike(process, process.rss))


def _series(finding: Finding, recording: Recording) -> Iterator[tuple[str, Series]]:
    """Yield the name and the series of each curve to show: the job's, a GPU's or the processes'."""
    processes = [recording.processes[id_] for id_ in finding.processes]
    if not processes or finding.kind == "unshared-window":
        return
    host = next(host for host in recording.hosts if host.name == processes[0].host)
    if finding.memory in ("processes", "shared") or finding.kind == "copy-on-write":
        yield "whole job", host.job.total
        return
    series = {process: _process_series(process, finding.memory) for process in processes}
    if finding.memory == "gpu":
        gpu = next((each for each in host.gpus if each.limit_id == finding.limit), None)
        series = {each: gpu.held[each.id] for each in processes if gpu and each.id in gpu.held}
        yield from [(gpu.label, gpu.used)] if gpu and not series else []
    shown = sorted(series, key=lambda process: -series[process].peak)[:SHOWN_PROCESSES]
    if len(shown) == len(series):  # if some are left out, the order stays by size
        shown.sort(key=lambda process: process.label)
    for process in shown:
        name = name_with_pid(process)
        where = f" on {process.host}" if len(recording.hosts) > 1 else ""
        yield (process.label if name in finding.summary else name) + where, series[process]


def curves_of(finding: Finding, recording: Recording) -> Iterator[Curve]:
    """Yield the sparklines of a finding."""
    for name, series in _series(finding, recording):
        if len(series) >= LEAST_READINGS:
            yield curve_of(name, working_life(series))  # without the drop at shutdown
