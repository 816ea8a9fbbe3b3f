"""Builds the `out-of-memory` finding of a recorded job: a process died at a memory limit.

The victim is often not the process that used up the memory, so the finding also names the largest
process, and the one that grew the most before the death.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from signal import SIGKILL

from memwhy.diagnose.accounting.attribution import gains_over
from memwhy.diagnose.accounting.deaths import DeathAtLimit, deaths_on
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import ledger_of
from memwhy.diagnose.accounting.peak import held_at, held_at_end
from memwhy.diagnose.accounting.sites import name_line, report_sites
from memwhy.diagnose.decide import severity_of
from memwhy.diagnose.findings.next_steps import UNSETTLED
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.naming import name_limit, name_processes
from memwhy.model.recording import Process, Refusal
from memwhy.model.report import Finding, ReportedSite
from memwhy.model.series import Series
from memwhy.model.sites import Site
from memwhy.runtimes.interface import NEAR_S
from memwhy.units import format_size

_ADVICE_BY_LIMIT = {
    "address-space": "It counts reserved addresses, not use: if the sites are as expected, raise "
    "`ulimit -v`, or use fewer threads and set `MALLOC_ARENA_MAX=2`.",
    "mappings": "Unmap what is no longer needed or map larger pieces; `sysctl vm.max_map_count` "
    "raises the limit.",
    "shm": "Make /dev/shm larger (`docker run --shm-size`), or keep less in it: fewer DataLoader "
    "workers, smaller batches, and segments unlinked when done.",
}
_REQUEST_TOO_LARGE = "That one request is larger than the limit. Check how its size is worked out."
_VICTIM_GREW = "Bound what these lines keep, or ask for more memory if all of it is needed."
_ANOTHER_GREW = (
    "Start with the process that grew, not the one that died: bound what its lines keep, or ask "
    "for more memory if all of it is needed."
)


def _refusal(death: DeathAtLimit) -> Refusal | None:
    """Return the failed allocation that ended the process.

    Return None if it was killed instead, or met the limit of a runtime or of /dev/shm.
    """
    is_refused = not death.ceiling.bound and death.process.signal != SIGKILL
    return death.process.refusal if is_refused and death.ceiling.limit.source != "shm" else None


def was_or_were(victims: Sequence[Process]) -> str:
    return "were" if len(victims) > 1 else "was"


def _death_phrase(deaths: list[DeathAtLimit]) -> str:
    """Return who died, how and at which limit, with no full stop."""
    first, victims = deaths[0], [death.process for death in deaths]
    limit, bound = first.ceiling.limit, first.ceiling.bound
    who, was = name_processes(victims), was_or_were(victims)
    if bound:
        value = format_size(limit.value) if limit.unit == "bytes" else f"{limit.value:,}"
        return f"{who} {bound.death.format(was=was)} ({value}, `{bound.setting}`)"
    how = "killed by the kernel"
    if not first.is_certain:
        how = "probably killed by the kernel: the recording stops abruptly"
    elif limit.source == "shm":
        how = "killed by SIGBUS"
    elif refusal := _refusal(first):
        how = f"refused {format_size(refusal.size_bytes) if refusal.size_bytes else 'a thread'}"
    return f"{who} {was} {how} at the {name_limit(limit)}"


def _counted(process: Process, source: str) -> Series:
    """Return the process's size as a limit of this `source` counts it."""
    return process.memory.shared if source == "shm" else process.rss


def _size_at(process: Process, time_s: float, source: str) -> float:
    """Return the process's size at `time_s`, as a limit of this `source` counts it.

    A process that ended about then counts at its peak RSS, which the last sample may have missed.
    """
    if process.end_s <= time_s + NEAR_S and source != "shm":
        return process.peak_rss_bytes
    series = _counted(process, source)
    return series.between(time_s - NEAR_S, time_s).peak or series.at(time_s)


def _lately_s(process: Process, time_s: float) -> float:
    """Return the start of the second half of its life up to `time_s`, which is past start-up."""
    return (process.start_s + time_s) / 2


def _growth_bytes(process: Process, time_s: float, source: str) -> float:
    """Return how much the process had lately grown at `time_s`."""
    earlier_bytes = _counted(process, source).at(_lately_s(process, time_s))
    return max(0.0, _size_at(process, time_s, source) - earlier_bytes)


def sites_led_by(
    process: Process, first: Mapping[Site, float], held: Mapping[Site, float]
) -> tuple[ReportedSite, ...]:
    """Return the largest site of `first`, followed by the other lines of `held`.

    `first` has the site that asked for the last of the memory, and `held` the bytes of every site.
    """
    leading = report_sites([(process, first)])[:1]
    lines = [site.caller for site in leading if site.caller]
    table = report_sites([(process, held)])
    return (*leading, *(site for site in table if site.caller not in lines and site not in leading))


def _with_facts(finding: Finding, facts: Sequence[str]) -> Finding:
    """Add clauses to the sentence on how the processes died."""
    how = finding.summary.removesuffix(".")
    return replace(finding, summary=f"{how}; {', and '.join(facts)}.") if facts else finding


def _with_refused_request(
    finding: Finding, death: DeathAtLimit, refusal: Refusal, site: Site
) -> Finding:
    """Complete the finding with the line whose allocation failed, and what was held by then.

    Memory that the process took afterwards, as to print a backtrace, is not part of the cause.
    """
    process, held = death.process, held_at_end(death.process)
    sites = sites_led_by(process, {site: refusal.size_bytes + held.get(site, 0)}, held)
    held_bytes = max(sum(held.values()), process.rss.between(0, refusal.time_s).at(refusal.time_s))
    facts = [f"{line} asked for it"] if sites and (line := name_line(sites[0].caller)) else []
    if held_bytes:
        facts.append(f"{format_size(held_bytes)} was already held")
    limit = death.ceiling.limit
    is_too_large = limit.unit == "bytes" and refusal.size_bytes > limit.value
    return replace(
        _with_facts(finding, facts),
        advice=_REQUEST_TOO_LARGE if is_too_large else finding.advice,
        sites=tuple(replace(each, error_bytes=None) for each in sites[:1]) + sites[1:],
    )


def _with_runtime_heap(finding: Finding, process: Process, name: str) -> Finding:
    """Complete the finding with the sites and holders of the runtime's heap of this name."""
    heap = next((each for each in ledger_of(process).heaps if each.name == name), None)
    if heap is None:
        return replace(finding, memory=name)
    sites = {site: share * heap.resident.peak for site, share in heap.sites.items()}
    return replace(
        finding, memory=heap.memory, sites=report_sites([(process, sites)]), holders=heap.holders
    )


def _with_recent_growth(job: Job, finding: Finding, deaths: list[DeathAtLimit]) -> Finding:
    """Complete the finding with the largest process at the first death, and the one that grew
    most."""
    limit, victims = deaths[0].ceiling.limit, [death.process for death in deaths]
    source, time_s = limit.source, victims[0].end_s
    alive = [
        p for p in job.host_of(victims[0]).processes if p.start_s <= time_s <= p.end_s + NEAR_S / 2
    ]
    alive = victims[:1] if limit.process or source == "mappings" or not alive else alive
    largest = max(alive, key=lambda process: _size_at(process, time_s, source))
    grower = max(alive, key=lambda process: _growth_bytes(process, time_s, source))
    held = held_at(grower, time_s) if grower.end_s > time_s + NEAR_S else held_at_end(grower)
    gained = gains_over(held_at(grower, _lately_s(grower, time_s)), held)
    growing, sites = report_sites([(grower, gained)])[:1], report_sites([(grower, held)])
    leading = [site for site in sites if site.caller in [each.caller for each in growing]][:1]
    facts = []
    if held_bytes := _size_at(largest, time_s, source):
        facts += [
            f"{'it' if victims == [largest] else largest.label} held {format_size(held_bytes)}"
        ]
    if growth_bytes := _growth_bytes(grower, time_s, source):
        who = "" if grower is largest else f"{grower.label} "
        is_one_line = growing and is_majority(growing[0].bytes, growth_bytes)
        line = name_line(growing[0].caller) if is_one_line else None
        where = f" at {line}" if line else ""
        facts += [f"{who}had lately grown by {format_size(growth_bytes)}{where}"]
    return replace(
        _with_facts(finding, facts),
        processes=tuple(dict.fromkeys([*finding.processes, grower.id, largest.id])),
        growth_bytes=round(growth_bytes) or None,
        advice=finding.advice if grower in victims or source in _ADVICE_BY_LIMIT else _ANOTHER_GREW,
        sites=(*(leading or growing), *(site for site in sites if site not in leading)),
    )


def _finding(job: Job, deaths: list[DeathAtLimit]) -> Finding:
    """Return one finding for deaths at the same kind of limit, given in order of time."""
    first = deaths[0]
    limit, bound = first.ceiling.limit, first.ceiling.bound
    finding = Finding(
        severity=severity_of("out-of-memory"),
        kind="out-of-memory",
        memory={"shm": "shared", "threads": "stack"}.get(limit.source, "heap"),
        processes=tuple(death.process.id for death in deaths),
        victims=tuple(each.process.id for each in deaths if each.process.status or not bound),
        limit=limit.id,
        seconds_to_limit=0,
        summary=f"{_death_phrase(deaths)}.",
        advice=(bound and bound.cure) or _ADVICE_BY_LIMIT.get(limit.source, _VICTIM_GREW),
    )
    if bound and bound.heap:
        return _with_runtime_heap(finding, first.process, bound.heap)
    if bound and limit.unit != "bytes":
        return finding
    refusal = _refusal(first)
    if refusal and refusal.site and refusal.size_bytes:
        return _with_refused_request(finding, first, refusal, refusal.site)
    return _with_recent_growth(job, finding, deaths)


def find(job: Job) -> Iterator[Finding]:
    """Yield a finding for each host and kind of limit.

    Certain and probable deaths are kept apart.
    """
    for host in job.hosts.values():
        by_limit = defaultdict(list)
        for death in sorted(deaths_on(job, host), key=lambda each: each.process.end_s):
            by_limit[death.ceiling.limit.source, death.is_certain].append(death)
        for deaths in by_limit.values():
            yield _finding(job, deaths)


def _could_cause(finding: Finding, death: Finding) -> bool:
    """True if `finding` is growth, in one of the death's processes, that counts against its
    limit."""
    limit_counts_all = death.memory == "heap" and finding.memory != "gpu"
    is_leak = finding.kind == UNSETTLED or (finding.kind, finding.severity) == ("leak", "problem")
    shares_a_process = not set(finding.processes).isdisjoint(death.processes)
    return is_leak and shares_a_process and (limit_counts_all or finding.memory == death.memory)


def merge_with_causes(deaths: list[Finding], others: list[Finding]) -> list[Finding]:
    """Return the deaths, each merged with the leak that caused it, followed by the `others` left.

    A leak that ended in a death is one problem and not two. A finding that left growth in doubt is
    dropped, as the death has settled it.
    """
    merged = []
    for death in deaths:
        causes = [finding for finding in others if _could_cause(finding, death)]
        leaks = [finding for finding in causes if finding.kind == "leak"]
        others = [finding for finding in others if finding not in causes or finding in leaks[1:]]
        merged.append(_with_cause(death, leaks[0]) if leaks else death)
    return merged + others


def _with_cause(death: Finding, leak: Finding) -> Finding:
    """Return the leak's finding, rewritten as the death that it led to."""
    how = death.summary.partition("; ")[0].removesuffix(".")
    return replace(
        leak,
        kind=death.kind,
        processes=tuple(dict.fromkeys(death.processes + leak.processes)),
        victims=death.victims,
        limit=death.limit,
        seconds_to_limit=0,
        summary=f"{how}, after a leak: {leak.summary}",
        holders=leak.holders or death.holders,
    )
