"""Runs every finder over a job, drops findings that repeat another, and ranks the rest.

The order of the calls matters: deaths and growth come first, and a process that they explain gets
no note about the same memory.
"""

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


def _explained_ids(findings: Iterable[Finding]) -> set[str]:
    """Return the ids of the processes whose host memory these findings already explain."""
    return {id_ for finding in findings if finding.memory != "gpu" for id_ in finding.processes}


def _is_harmless_growth(finding: Finding) -> bool:
    """True for growth too slow to do harm, which does not explain anything else in its process."""
    return finding.severity == "note" and finding.kind in ("leak", "fragmentation")


def _is_separate_spike(spike_note: Finding, findings: Iterable[Finding]) -> bool:
    """True if a spike deserves a note beside the other findings about its processes.

    Each of those must be a leak that is smaller than the spike and comes from another line.
    """
    lines = {site.caller for site in spike_note.sites[:1]}
    return all(
        other.kind == "leak"
        and (other.growth_bytes or 0) < (spike_note.growth_bytes or 0)
        and lines - {site.caller for site in other.sites}
        for other in findings
        if not (
            _is_harmless_growth(other) or _explained_ids([other]).isdisjoint(spike_note.processes)
        )
    )


def _steady_state_notes(job: Job, findings: list[Finding]) -> list[Finding]:
    """Return notes on memory that is no longer growing. The run must be long enough to judge."""
    stopped = [*copy_on_write.find_stopped(job), *bounded.full_segments(job)]
    explained = _explained_ids(each for each in findings + stopped if not _is_harmless_growth(each))
    return [
        *stopped,
        *restarts.find(job),
        *gpu_growth.find_warm_ups(job),
        *levelled_off.find(job, explained, _explained_ids(filter(_is_harmless_growth, findings))),
        *file_cache.find(job),
        *(note for note in duplicated.find(job) if explained.isdisjoint(note.processes)),
    ]


def _findings_over_time(job: Job) -> list[Finding]:
    """Return the unranked findings of a job that has more than one sample."""
    deaths = [with_cure(job, with_holders(job, each)) for each in out_of_memory.find(job)]
    findings = out_of_memory.merge_with_causes(
        [*deaths, *gpu_refusal.find(job)], list(growth.find(job))
    )
    findings += [with_cure(job, note) for note in garbage.find(job, findings)]
    notes = _steady_state_notes(job, findings) if job.is_long_enough else []
    notes += [note for note in spike.find(job) if _is_separate_spike(note, findings)]
    findings += [with_cure(job, with_holders(job, note)) for note in notes]
    findings = descriptors.with_descriptor_leaks(job, findings)
    return [*findings, *unshared_window.find(job), *gpu_hoarding.find(job)]


def _with_runtimes_advice(job: Job, finding: Finding) -> Finding:
    """Fill the job's command into the advice, and add a runtime's warning to a native problem."""
    finding = replace(finding, advice=with_command(job, finding.advice))
    is_native = finding.memory in ("heap", "shared", "stack")
    processes = (job.recording.processes[id_] for id_ in finding.processes)
    warning = next(filter(None, map(runtimes.warning_for, processes)), None)
    if warning and is_native and finding.severity == "problem":
        return replace(finding, advice=f"{finding.advice} {warning}")
    return finding


def _importance(finding: Finding) -> tuple[bool, bool, float]:
    """Return a sort key: problems first, then deaths, hoarding and open causes, then by size."""
    is_problem = finding.severity == "problem"
    size = (finding.bytes_per_second if is_problem else None) or finding.growth_bytes
    return is_problem, finding.kind in ("out-of-memory", "gpu-hoarding", UNSETTLED), size or 0


def findings_of(job: Job) -> list[Finding]:
    """Return all of the job's findings, the most important first."""
    if job.is_one_look:
        is_live = job.recording.mode == "ps"
        findings = [*gpu_hoarding.find(job), *duplicated.find(job)] if is_live else []
    else:
        findings = [
            with_remedies(job, _with_runtimes_advice(job, finding))
            for finding in _findings_over_time(job)
        ]
    return [*pasted_death.find(job), *sorted(findings, key=_importance, reverse=True)]
