"""Every kind of finding, in the order in which they are looked for."""

from collections.abc import Iterable
from dataclasses import replace

from memwhy import runtimes
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings import (
    descriptors,
    duplicated,
    file_cache,
    garbage,
    growth,
    levelled_off,
    out_of_memory,
    pasted_death,
    spike,
    unshared_window,
)
from memwhy.diagnose.findings.gpu import gpu_growth, gpu_hoarding, gpu_refusal
from memwhy.diagnose.findings.growth import bounded, copy_on_write, restarts
from memwhy.diagnose.findings.holders import with_cure, with_holders
from memwhy.diagnose.findings.next_steps import UNSETTLED, with_command
from memwhy.diagnose.findings.remedies import with_remedies
from memwhy.model.report import Finding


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
    )


def _on_levels(job: Job, found: list[Finding]) -> list[Finding]:
    """Notes on what the job holds, where that does not grow. They need a run of some length."""
    stopped = [*copy_on_write.find_stopped(job), *bounded.full_segments(job)]
    explained = _explained(each for each in found + stopped if not _is_creep(each))
    return [
        *stopped,
        *restarts.find(job),
        *gpu_growth.find_warm_ups(job),
        *levelled_off.find(job, explained, _explained(filter(_is_creep, found))),
        *file_cache.find(job),
        *(note for note in duplicated.find(job) if explained.isdisjoint(note.processes)),
    ]


def _of_run(job: Job) -> list[Finding]:
    deaths = [with_cure(job, with_holders(job, each)) for each in out_of_memory.find(job)]
    found = out_of_memory.lead_with([*deaths, *gpu_refusal.find(job)], list(growth.find(job)))
    found += [with_cure(job, note) for note in garbage.find(job, found)]
    notes = _on_levels(job, found) if job.is_long_enough else []
    notes += [note for note in spike.find(job) if _is_own_event(note, found)]
    found += [with_cure(job, with_holders(job, note)) for note in notes]
    found = descriptors.added_to(job, found)
    return [*found, *unshared_window.find(job), *gpu_hoarding.find(job)]


def _with_runtimes_advice(job: Job, finding: Finding) -> Finding:
    finding = replace(finding, advice=with_command(job, finding.advice))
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
        found = [
            with_remedies(job, _with_runtimes_advice(job, finding)) for finding in _of_run(job)
        ]
    return [*pasted_death.find(job), *sorted(found, key=_importance, reverse=True)]
