"""`out-of-memory`: a process died at a limit. The victim is often not the one that filled it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from memwhy.diagnose.accounting.deaths import NEAR_S, SIGKILL, fatal_limit
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.peak import held_at, held_at_own_peak
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.model.naming import name_limit, name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding, ReportedLimit
from memwhy.model.sites import Site
from memwhy.units import format_size

_OWN_LIMITS = ("address-space", "mappings", "java-heap")
_HOW = {
    "ray": "killed by Ray's memory monitor",
    "shm": "killed by SIGBUS",
    "java-heap": "out of Java heap",
}
_ADVICE = {
    "address-space": "It counts reserved addresses, not use: if the sites are as expected, raise "
    "`ulimit -v`, or use fewer threads and set MALLOC_ARENA_MAX=2.",
    "mappings": "Unmap what is no longer needed or map larger pieces; `sysctl vm.max_map_count` "
    "raises the limit.",
    "shm": "Make /dev/shm larger (`docker run --shm-size`), or keep less in it: fewer DataLoader "
    "workers, smaller batches, and segments unlinked when done.",
    "java-heap": "Run with -XX:+HeapDumpOnOutOfMemoryError and look at what retains most in the "
    "heap dump; raise -Xmx only if all of it is needed.",
}
_USUAL_ADVICE = (
    "Start with the process that grew, which need not be the one that died: bound what its "
    "sites keep, or ask for more memory if all of it is needed."
)


def _size_at(process: Process, time_s: float, source: str) -> float:
    if process.end_s <= time_s + NEAR_S and source != "shm":
        return process.peak_rss_bytes
    series = process.memory.shared if source == "shm" else process.rss
    return series.between(time_s - NEAR_S, time_s).peak or series.at(time_s)


def _sites_before(process: Process, time_s: float) -> Mapping[Site, float]:
    """The tracer's last word counts too: the end may have come between two readings."""
    if process.end_s > time_s + NEAR_S:
        return held_at(process, time_s)
    last = process.peaks[-1].sites if process.peaks else {}
    return max(held_at_own_peak(process), last, key=lambda sizes: sum(sizes.values()))


def _growth_bytes(process: Process, time_s: float, source: str) -> float:
    """Since the middle of its life, so that what it loaded at the start does not count."""
    series = process.memory.shared if source == "shm" else process.rss
    return max(0.0, _size_at(process, time_s, source) - series.at((process.start_s + time_s) / 2))


def _how(limit: ReportedLimit, victims: list[Process]) -> str:
    how, refusal = _HOW.get(limit.source, "killed by the kernel"), victims[0].refusal
    if refusal and limit.source not in _HOW and victims[0].signal != SIGKILL:
        how = f"refused {format_size(refusal.size_bytes) if refusal.size_bytes else 'a thread'}"
    verb = "was" if len(victims) == 1 else "were"
    return f"{name_processes(victims)} {verb} {how} at the {name_limit(limit)}"


def _finding(job: Job, limit: ReportedLimit, victims: list[Process]) -> Finding:
    source, time_s = limit.source, min(victim.end_s for victim in victims)
    present = [
        p for p in job.host_of(victims[0]).processes if p.start_s <= time_s <= p.end_s + NEAR_S / 2
    ]
    present = victims if source in _OWN_LIMITS or not present else present
    holder = max(present, key=lambda process: _size_at(process, time_s, source))
    grower = max(present, key=lambda process: _growth_bytes(process, time_s, source))
    growth_bytes = _growth_bytes(grower, time_s, source)
    summary = _how(limit, victims)
    if held_bytes := _size_at(holder, time_s, source):
        summary += (
            f"; {'it' if victims == [holder] else holder.label} held {format_size(held_bytes)}"
        )
    if growth_bytes:
        who = "" if grower is holder else f"{grower.label} "
        summary += f", and {who}had lately grown by {format_size(growth_bytes)}"
    sites = _sites_before(grower, time_s)
    earlier = held_at(grower, (grower.start_s + time_s) / 2)
    gained = {
        site: size - earlier.get(site, 0)
        for site, size in sites.items()
        if size > earlier.get(site, 0)
    }
    return Finding(
        severity="problem",
        kind="out-of-memory",
        memory={"shm": "shared", "java-heap": "java-heap"}.get(source, "heap"),
        processes=tuple(dict.fromkeys(process.id for process in [*victims, grower, holder])),
        victims=tuple(victim.id for victim in victims),
        growth_bytes=round(growth_bytes) or None,
        limit=limit.id,
        seconds_to_limit=0,
        summary=f"{summary}.",
        advice=_ADVICE.get(source, _USUAL_ADVICE),
        sites=() if source == "java-heap" else report_sites([(grower, gained or sites)]),
    )


def find(job: Job) -> Iterator[Finding]:
    deaths = defaultdict(list)
    for process in job.processes:
        if limit := fatal_limit(job, process):
            deaths[limit.host, limit.source].append((limit, process))
    for found in deaths.values():
        yield _finding(job, found[0][0], [process for _, process in found])


def lead_with(deaths: list[Finding], others: list[Finding]) -> list[Finding]:
    """A leak that ended in a death is that death's cause, and no second problem."""
    merged = []
    for death in deaths:
        causes = [
            finding
            for finding in others
            if finding.kind == "leak" and finding.severity == "problem" and finding.memory != "gpu"
            if set(finding.processes) & set(death.processes)
        ]
        others = [finding for finding in others if finding not in causes[:1]]
        merged.append(_with_cause(death, causes[0]) if causes else death)
    return merged + others


def _with_cause(death: Finding, leak: Finding) -> Finding:
    how = death.summary.partition("; ")[0].removesuffix(".")
    return replace(
        leak,
        kind=death.kind,
        processes=tuple(dict.fromkeys(death.processes + leak.processes)),
        victims=death.victims,
        limit=death.limit,
        seconds_to_limit=0,
        summary=f"{how}, after a leak: {leak.summary}",
    )
