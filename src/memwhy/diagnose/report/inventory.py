"""Builds the report's lists of processes, hosts and groups.

A group is the processes with one role. Its entry says what one more would cost, and how many more
would fit.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from memwhy.diagnose.accounting.composition import (
    combined,
    libraries_of,
    memory_by_kind,
    own_cost_bytes,
    settled_s,
)
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.report import gpu_inventory
from memwhy.model.recording import Host, Process
from memwhy.model.report import Group, ReportedHost, ReportedProcess
from memwhy.model.series import Series, median
from memwhy.statuses import exit_code_of

# Added to each end, so that a process which starts just as another ends counts as overlapping it.
_OVERLAP_S = 1e-6


def _bytes_at(series: Series, time_s: float) -> int | None:
    return round(series.at(time_s)) if len(series) else None


def process_of(process: Process) -> ReportedProcess:
    """Return the process's entry, with its sizes as they were once it had settled."""
    return ReportedProcess(
        id=process.id,
        host=process.host,
        pid=process.pid,
        label=process.label,
        group=process.group,
        command=process.command,
        peak_rss_bytes=process.peak_rss_bytes or None,
        traced=process.traced,
        exit_code=None if process.status is None else exit_code_of(process.status),
        signal=process.signal,
        left_running=process.is_left_running,
        rss_bytes=_bytes_at(process.rss, settled_s(process)),
        pss_bytes=_bytes_at(process.detail.pss, settled_s(process)),
        memory=memory_by_kind(process, settled_s(process)),
        libraries=libraries_of(process),
    )


def host_of(job: Job, host: Host) -> ReportedHost:
    """Return the host's entry, with its memory as it stood at the job's peak."""
    peak = job.peaks[host.name]
    total_bytes = next((limit.value for limit in host.limits if limit.source == "host"), None)
    columns = host.usage.available, host.usage.free, host.usage.cached, host.usage.shared
    figures = (_bytes_at(column, peak.time_s) for column in columns)
    return ReportedHost(host.name, peak.size_bytes, total_bytes, *figures)


def _most_at_once(processes: list[Process]) -> list[Process]:
    """Return the largest set of these processes that were alive at the same time."""
    changes = sorted(
        [(p.start_s, 1) for p in processes] + [(p.end_s + _OVERLAP_S, -1) for p in processes]
    )
    time_s = changes[int(np.argmax(np.cumsum([change for _, change in changes])))][0]
    return [
        process for process in processes if process.start_s <= time_s <= process.end_s + _OVERLAP_S
    ]


def _peak_cost_bytes(process: Process) -> float:
    """Return the memory that the process takes for itself alone, at its largest.

    Any part of the kernel's peak RSS that no sample saw is counted as its own.
    """
    rss, private = process.rss, process.private
    peak_s = float(private.start_s[private.high.argmax()])
    unseen_bytes = max(0.0, process.peak_rss_bytes - rss.peak)
    at_peak_bytes = own_cost_bytes(process, peak_s) + private.peak - private.at(peak_s)
    return max(own_cost_bytes(process, settled_s(process)), at_peak_bytes + unseen_bytes)


def _more_that_fit(job: Job, processes: list[Process]) -> int | None:
    """Return how many more such processes fit under the hosts' limits, or None if that is unknown.

    The estimate assumes that all of them, old and new, reach their peaks at once.
    """
    peaks = {process: _peak_cost_bytes(process) for process in processes}
    cost_bytes, fits = max(peaks.values()), []
    concurrent = _most_at_once(processes)
    for host in dict.fromkeys(process.host for process in concurrent):
        on_host = [process for process in concurrent if process.host == host]
        time_s = settled_s(on_host[-1])
        if cost_bytes and (ceiling := job.tightest(host, time_s)):
            rise_bytes = sum(peaks[each] - own_cost_bytes(each, time_s) for each in on_host)
            fits.append(int(max(0, ceiling.room_at(time_s) - rise_bytes) // cost_bytes))
    return sum(fits) if fits else None


def groups_of(job: Job, reported: Mapping[str, ReportedProcess]) -> Iterator[Group]:
    """Yield an entry for each role. `reported` has each process's entry, by id."""
    roles = defaultdict(list)
    for process in job.processes:
        roles[process.group].append(process)
    for name, processes in roles.items():
        measured = [process for process in processes if len(process.private)]
        costs = [own_cost_bytes(process, settled_s(process)) for process in measured]
        cost_bytes = median(costs)
        concurrent = [reported[process.id] for process in _most_at_once(processes)]
        memory: Counter[str] = Counter()
        for each in concurrent:
            memory.update(each.memory)
        pss_sizes = [each.pss_bytes for each in concurrent if each.pss_bytes is not None]
        gpu_costs = gpu_inventory.marginal_gpu_bytes(job, measured)
        fits = [_more_that_fit(job, measured) if cost_bytes else None]
        fits.append(gpu_inventory.more_that_fit(measured, gpu_costs))
        yield Group(
            name=name,
            size=len(concurrent),
            marginal_bytes=round(cost_bytes) if costs else None,
            marginal_gpu_bytes=round(max(gpu_costs.values())) if gpu_costs else None,
            more_that_fit=min((fit for fit in fits if fit is not None), default=None),
            pss_bytes=sum(pss_sizes) if len(pss_sizes) == len(concurrent) else None,
            memory=dict(memory),
            libraries=combined(library for each in concurrent for library in each.libraries),
        )
