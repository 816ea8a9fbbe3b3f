"""Every kind of finding, in the order in which they are looked for."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from memwhy import runtimes
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings import (
    duplicated,
    file_cache,
    levelled_off,
    out_of_memory,
    pasted_death,
    short_run,
    spike,
    unshared_window,
)
from memwhy.diagnose.findings.gpu import gpu_growth, gpu_hoarding
from memwhy.diagnose.findings.growth import (
    children,
    copy_on_write,
    filling_reserve,
    fragmentation,
    leak,
    restarts,
    runtime_heaps,
    shared,
    start_up,
    threads,
)
from memwhy.diagnose.findings.holders import with_counted, with_holders
from memwhy.diagnose.findings.next_steps import UNSETTLED
from memwhy.model.report import Finding

Finder = Callable[[Job], Iterable[Finding]]

# These need a run that is long enough for a trend.
OF_GROWTH: tuple[Finder, ...] = (
    leak.find,
    runtime_heaps.find,
    threads.find,
    children.find,
    shared.find,
    fragmentation.find,
    copy_on_write.find,
    filling_reserve.find,
    start_up.find,
    restarts.find,
    gpu_growth.find,
)
OF_ANY_RUN: tuple[Finder, ...] = (
    unshared_window.find,
    gpu_hoarding.find,
)


def _explained(findings: Iterable[Finding]) -> set[str]:
    return {id_ for finding in findings if finding.memory != "gpu" for id_ in finding.processes}


def _is_creep(finding: Finding) -> bool:
    """Growth too slow to do harm says nothing of what else its process did."""
    return finding.severity == "note" and finding.kind in ("leak", "fragmentation")


def _is_own_event(peak: Finding, findings: Iterable[Finding]) -> bool:
    """A spike is told beside a leak only if another line made it, and it outweighs the leak."""
    lines = {site.caller for site in peak.sites[:1]}
    return all(
        each.kind == "leak"
        and (each.growth_bytes or 0) < (peak.growth_bytes or 0)
        and lines - {site.caller for site in each.sites}
        for each in findings
        if not (_is_creep(each) or _explained([each]).isdisjoint(peak.processes))
        if each.kind not in ("levelled-off", "file-cache", "duplicated")
    )


def _of_run(job: Job) -> list[Finding]:
    found = [finding for find in OF_GROWTH * job.is_long_enough for finding in find(job)]
    problems = [finding for finding in found if finding.severity == "problem"]
    lost = list(short_run.find_leaks(job, _explained(problems)))
    settled = _explained(lost)
    found = [
        finding
        for finding in found
        if finding.severity == "problem" or not settled.issuperset(finding.processes)
    ]
    found = out_of_memory.lead_with(list(out_of_memory.find(job)), found + lost)
    explained = _explained(finding for finding in found if not _is_creep(finding))
    if job.is_long_enough:
        creeping = _explained(filter(_is_creep, found))
        found += [*levelled_off.find(job, explained, creeping), *file_cache.find(job)]
        found += [note for note in duplicated.find(job) if explained.isdisjoint(note.processes)]
        found += [note for note in spike.find(job) if _is_own_event(note, found)]
    else:
        found += [note for note in spike.find(job) if explained.isdisjoint(note.processes)]
        found += short_run.find_growth(job, _explained(found))
    return found + [finding for find in OF_ANY_RUN for finding in find(job)]


def _with_warning(job: Job, finding: Finding) -> Finding:
    is_native = finding.memory in ("heap", "shared", "stack")
    processes = (job.recording.processes[id_] for id_ in finding.processes)
    warning = next(filter(None, map(runtimes.warning_for, processes)), None)
    if warning and is_native and finding.severity == "problem":
        return replace(finding, advice=f"{finding.advice} {warning}")
    return finding


def _importance(finding: Finding) -> tuple[bool, bool, float]:
    is_problem = finding.severity == "problem"
    size = (finding.bytes_per_second if is_problem else None) or finding.growth_bytes
    return is_problem, finding.kind in ("out-of-memory", "gpu-hoarding", UNSETTLED), size or 0


def findings_of(job: Job) -> list[Finding]:
    """The most important first."""
    if job.is_one_look:
        is_live = job.recording.mode == "ps"
        found = [*gpu_hoarding.find(job), *duplicated.find(job)] if is_live else []
    else:
        parts = [part for finding in _of_run(job) for part in with_holders(job, finding)]
        found = [_with_warning(job, part) for part in with_counted(job, parts)]
    return [*pasted_death.find(job), *sorted(found, key=_importance, reverse=True)]
