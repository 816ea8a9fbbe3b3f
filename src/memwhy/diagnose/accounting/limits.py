"""The ceilings that a job can hit. Each counts memory in its own way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounting.growth import Growth
from memwhy.model.recording import Host, Limit, Process
from memwhy.model.report import ReportedLimit
from memwhy.model.series import Series
from memwhy.units import MIB, format_size

RAY_DEFAULT_THRESHOLD = 0.95
FAR_ABOVE_FACTOR, FAR_ABOVE_BYTES = 1.5, 100 * MIB


@dataclass(frozen=True)
class Ceiling:
    limit: ReportedLimit
    # What stands against the limit over time. Page cache that would make way is left out.
    use: Series

    def room_at(self, time_s: float) -> float:
        if not len(self.use):
            return self.limit.value
        return max(0.0, self.limit.value - float(self.use.high[self.use.index_at(time_s)]))


def _taken(left: Series, total_bytes: int) -> Series:
    return Series(left.start_s, left.end_s, total_bytes - left.high, total_bytes - left.low)


def summed_rss(host: Host) -> Series:
    times_s = host.job.total.start_s
    total = np.zeros(len(times_s))
    for rss in (process.rss for process in host.processes):
        if len(rss):
            is_alive = (times_s >= rss.start_s[0]) & (times_s <= rss.end_s[-1] + 0.02)
            total += is_alive * np.interp(times_s, rss.start_s, rss.high)
    return Series.of_points(times_s, total)


def _inferred_limits(host: Host) -> Iterator[Limit]:
    """Those that follow from the job's settings, and from what it runs."""
    given = {limit.source: limit.value for limit in host.limits if not limit.process}
    settings = host.processes[0].settings if host.processes else {}
    per_node, per_cpu, cpus = (
        int(value) if (value := settings.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if scheduler_mib := per_node or per_cpu * cpus:
        yield Limit("scheduler", scheduler_mib * MIB)
    raylet = next((p for p in host.processes if p.group == "raylet"), None)
    if raylet and "host" in given and raylet.settings.get("RAY_memory_monitor_refresh_ms") != "0":
        try:
            threshold = float(raylet.settings.get("RAY_memory_usage_threshold", ""))
        except ValueError:
            threshold = RAY_DEFAULT_THRESHOLD
        if 0 < threshold <= 1:
            yield Limit(
                "ray", int(threshold * min(given["host"], given.get("cgroup", given["host"])))
            )
    for process in host.processes:
        if maximum := process.jvm.maximum.peak:
            yield Limit("java-heap", int(maximum), process=process.id)


def _use(host: Host, limit: Limit, process: Process | None) -> tuple[Series, Series]:
    """What the limit counts, and what of that cannot make way."""
    given = {each.source: each.value for each in host.limits}
    match limit.source:
        case "cgroup":
            return host.usage.cgroup_used, host.usage.cgroup_held
        case "ray" if given.get("cgroup", given["host"]) < given["host"]:
            use = host.usage.cgroup_held
        case "host" | "ray":
            use = _taken(host.usage.available, given["host"])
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
        case "java-heap" if process:
            return process.jvm.used, process.jvm.old_used
        case _:
            use = host.job.total
    return use, use


def _explanation(
    host: Host, source: str, counted: Series, held: Series, true_bytes: int
) -> str | None:
    """Why a limit's count stands far above what the job really uses."""
    if counted.peak < max(FAR_ABOVE_FACTOR * true_bytes, true_bytes + FAR_ABOVE_BYTES):
        return None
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


def ceilings_of(host: Host, peak_bytes: int | None) -> Iterator[Ceiling]:
    processes = {process.id: process for process in host.processes}
    for limit in (*host.limits, *_inferred_limits(host)):
        counted, held = _use(host, limit, processes.get(limit.process or ""))
        peak = int(counted.peak) if len(counted) else None
        if (
            limit.source in ("user", "host")
            and peak_bytes
            and (len(counted) or limit.source == "user")
        ):
            peak = max(peak or 0, peak_bytes)
        id_ = f"{limit.source}:{limit.process or host.name}"
        explanation = _explanation(host, limit.source, counted, held, peak_bytes or 0)
        reported = ReportedLimit(
            id_, host.name, limit.process, limit.source, limit.unit, limit.value, peak, explanation
        )
        yield Ceiling(reported, held)
    for gpu in host.gpus:
        if total := gpu.total_bytes:
            use = _taken(gpu.free, total)
            peak = int(use.peak) if len(use) else None
            yield Ceiling(
                ReportedLimit(gpu.limit_id, host.name, None, "gpu", "bytes", total, peak, None), use
            )


def _pace(ceiling: Ceiling, growths: Sequence[Growth], memory: str) -> float:
    """How fast this growth uses up the limit."""
    limit = ceiling.limit
    if "gpu" in (memory, limit.source):
        return sum(g.trend.rate for g in growths if g.gpu and g.gpu.limit_id == limit.id)
    growths = [
        growth
        for growth in growths
        if growth.process.host == limit.host and limit.process in (None, growth.process.id)
    ]
    if not growths or (memory == "java-heap") != (limit.source == "java-heap"):
        return 0
    rate = sum(growth.trend.rate for growth in growths)
    if limit.source not in ("shm", "mappings", "address-space"):
        return rate
    # These count something other than resident memory, so their own series gives the pace.
    stretch = Stretch.of(growths[0].trend)
    own = stretch.steady_gain(ceiling.use) / (stretch.end_s - stretch.start_s)
    if limit.source == "shm":
        return min(own, rate) if memory == "shared" else 0
    return max(own, rate) if limit.source == "address-space" else own


def nearest(
    ceilings: Sequence[Ceiling], growths: Sequence[Growth], memory: str
) -> tuple[Ceiling, float] | None:
    """The limit that this growth reaches first, and how many seconds after the evidence ends."""
    end_s = max(growth.trend.end_s for growth in growths)
    by_host: dict[str, list[Growth]] = {}
    for growth in growths:
        by_host.setdefault(growth.process.host, []).append(growth)
    paces = [(each, _pace(each, by_host.get(each.limit.host, ()), memory)) for each in ceilings]
    times = [(ceiling, ceiling.room_at(end_s) / pace) for ceiling, pace in paces if pace > 0]
    return min(times, key=lambda pair: pair[1], default=None)
