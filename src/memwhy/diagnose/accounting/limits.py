"""Lists the limits that a job can hit, each with the job's use as that limit counts it.

A cgroup counts page cache, Slurm may add up RSS, and `ulimit -v` counts reserved addresses.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from memwhy import runtimes
from memwhy.diagnose.accounting.ledger import high_at
from memwhy.model.recording import Host, Limit, Process
from memwhy.model.report import ReportedLimit
from memwhy.model.series import POLL_SKEW_S, Series
from memwhy.runtimes.curves import taken
from memwhy.runtimes.settings import whole_number
from memwhy.units import MIB, format_size

# A limit's count needs an explanation if it exceeds the job's real use by both of these.
FAR_ABOVE_FACTOR, FAR_ABOVE_BYTES = 1.5, 100 * MIB


@dataclass(frozen=True)
class Ceiling:
    """A limit, with the use that counts against it over time."""

    limit: ReportedLimit
    # Page cache that the kernel would reclaim is left out.
    use: Series
    bound: runtimes.RuntimeLimit | None = None  # if a runtime sets it
    # A cgroup at its limit swaps, and nothing is killed until this is used up too.
    swap_free: Series = field(default_factory=Series)

    @property
    def heap(self) -> str | None:
        """The name of a runtime's heap, if only that heap counts against this limit."""
        return self.bound.heap if self.bound else None

    def room_at(self, time_s: float) -> float:
        """Return how much more the job could take at that time before the limit ends it."""
        value = self.limit.value * (self.bound.fatal_share if self.bound else 1)
        room_bytes = max(0.0, value - high_at(self.use, time_s))
        return room_bytes + max(0.0, self.swap_free.at(time_s))


def summed_rss(host: Host) -> Series:
    """Return the sum of the processes' RSS, in which a shared page counts once for each."""
    times_s = host.job.total.start_s
    total = np.zeros(len(times_s))
    for rss in (process.rss for process in host.processes):
        if len(rss):
            is_alive = (times_s >= rss.start_s[0]) & (times_s <= rss.end_s[-1] + POLL_SKEW_S)
            total += is_alive * np.interp(times_s, rss.start_s, rss.high)
    return Series.of_points(times_s, total)


def _schedulers_limits(host: Host) -> Iterator[Limit]:
    """Yield the memory limit that Slurm's variables give, if any."""
    settings = host.processes[0].settings if host.processes else {}
    per_node, per_cpu, cpus = (
        whole_number(settings.get(f"SLURM_{name}")) or 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if scheduler_mib := per_node or per_cpu * cpus:
        yield Limit("scheduler", scheduler_mib * MIB)


def _use(
    host: Host, limit: Limit, process: Process | None, given: Mapping[str, int]
) -> tuple[Series, Series]:
    """Return the use as a limit counts it, and the part of that which cannot be reclaimed."""
    match limit.source:
        case "cgroup" | "scheduler" if process:
            use = process.rss  # pasted text may give each container or job its own
        case "cgroup-high":
            use = host.usage.throttle_held
        case "cgroup":
            return host.usage.cgroup_used, host.usage.cgroup_held
        case "host":
            use = taken(host.usage.available, limit.value)
        case "scheduler":
            # Where no cgroup enforces it, Slurm polls the processes and adds up their RSS.
            use = host.usage.cgroup_held if "cgroup" in given else summed_rss(host)
        case "shm":
            use = host.usage.dev_shm
        case "mappings":
            counts = (each.detail.mappings for each in host.processes)
            use = max(counts, key=lambda series: series.peak, default=Series())
        case "address-space" if process:
            use = process.memory.virtual
        case _:
            use = host.job.total
    return use, use


def _explanation(
    host: Host, source: str, counted: Series, held: Series, true_bytes: int, swap_bytes: float
) -> str | None:
    """Say that a limit throttled the job or lets it swap, or why its count is so high."""
    if source == "cgroup-high" and (events := host.usage.throttle_events):
        count = int(events.peak - events.low[0])
        return f"The kernel held the job back {count:,} times to keep it below." if count else None
    if counted.peak < max(FAR_ABOVE_FACTOR * true_bytes, true_bytes + FAR_ABOVE_BYTES):
        swaps = f"At its limit the cgroup may swap out {format_size(swap_bytes)} before a kill."
        return swaps if swap_bytes else None
    counts = f"counts {format_size(counted.peak)}, though the job uses {format_size(true_bytes)}"
    if source == "cgroup" and held.peak < counted.peak / FAR_ABOVE_FACTOR:
        return f"The cgroup {counts}: most of the rest is page cache, which makes way when needed."
    if source == "cgroup":
        return f"The cgroup {counts}: the rest is kernel memory, or other processes in it."
    if source == "scheduler" and not any(limit.source == "cgroup" for limit in host.limits):
        return f"If Slurm sums RSS here, it {counts}: a shared page counts in every process."
    if source == "address-space":
        return f"`ulimit -v` {counts}: reserved addresses count, such as thread stacks and arenas."
    return None


def _peak(counted: Series) -> int | None:
    return int(counted.peak) if len(counted) else None


def _reported(host: Host, limit: Limit, peak: int | None, explanation: str | None) -> ReportedLimit:
    id_ = f"{limit.source}:{limit.process or host.name}"
    return ReportedLimit(
        id_, host.name, limit.process, limit.source, limit.unit, limit.value, peak, explanation
    )


def ceilings_of(host: Host, peak_bytes: int | None) -> Iterator[Ceiling]:
    """Yield a host's limits: the system's, the scheduler's, the runtimes' and the GPUs'."""
    processes = {process.id: process for process in host.processes}
    given = {each.source: each.value for each in host.limits}
    for limit in (*host.limits, *_schedulers_limits(host)):
        counted, held = _use(host, limit, processes.get(limit.process or ""), given)
        peak = _peak(counted)
        # These count the job's own memory, whose true peak may lie between two readings.
        if peak_bytes and (limit.source == "user" or (limit.source == "host" and counted)):
            peak = max(peak or 0, peak_bytes)
        swap = host.usage.cgroup_swap_free if limit.source == "cgroup" else Series()
        explanation = _explanation(host, limit.source, counted, held, peak_bytes or 0, swap.peak)
        yield Ceiling(_reported(host, limit, peak, explanation), held, swap_free=swap)
    for bound in runtimes.bounds_of(host):
        reported = _reported(host, bound.limit, _peak(bound.counted), None)
        yield Ceiling(
            replace(reported, title=bound.title, setting=bound.setting), bound.held, bound
        )
    for gpu in host.gpus:
        if total := gpu.total_bytes:
            use = taken(gpu.free, total)
            reported = _reported(host, Limit("gpu", total), _peak(use), None)
            yield Ceiling(replace(reported, id=gpu.limit_id), use)
