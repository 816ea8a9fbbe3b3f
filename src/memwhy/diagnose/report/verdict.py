"""Gathers the findings, and gives the verdict."""

import math
from dataclasses import replace

import numpy as np

from memwhy.diagnose.accounting.job import ENOUGH_S, ENOUGH_STEPS, Job
from memwhy.diagnose.accounting.peak import holders
from memwhy.diagnose.accounting.sites import report_sites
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
    java_heap,
    leak,
    shared,
    threads,
)
from memwhy.diagnose.report import gpu_inventory, inventory, pasted
from memwhy.diagnose.report.blind_spots import blind_spots_of
from memwhy.diagnose.report.elsewhere import unseen_parts
from memwhy.diagnose.report.ending import ending_of
from memwhy.diagnose.series.trend import LEAST_POINTS
from memwhy.model import report as model
from memwhy.model.recording import Recording
from memwhy.model.report import Finding, Report, Verdict
from memwhy.units import MIB, count_of, format_size

GROWTH_KINDS = (
    leak,
    java_heap,
    threads,
    children,
    shared,
    fragmentation,
    copy_on_write,
    filling_reserve,
    gpu_growth,
)


# Runs differ, and the kernel's own memory for the job counts against most limits too.
REQUEST_FACTOR = 1.2
JAVACPP_WARNING = (
    "JavaCPP is loaded, and its own cap on RSS (org.bytedeco.javacpp.maxPhysicalBytes) may come "
    "before any other limit"
)


def _explained(findings: list[Finding]) -> set[str]:
    telling = [finding for finding in findings if finding.kind != "grew" or finding.sites]
    return {id_ for finding in telling if finding.memory != "gpu" for id_ in finding.processes}


def _findings(job: Job) -> list[Finding]:
    if job.is_one_look:
        return (
            [*gpu_hoarding.find(job), *duplicated.find(job)] if job.recording.mode == "ps" else []
        )
    kinds = GROWTH_KINDS if job.is_long_enough else ()
    found = [finding for kind in kinds for finding in kind.find(job)]
    problems = [finding for finding in found if finding.severity == "problem"]
    found += short_run.find_leaks(job, _explained(problems))
    found = out_of_memory.lead_with(list(out_of_memory.find(job)), found)
    explained = _explained(found)
    if job.is_long_enough:
        found += [*levelled_off.find(job, explained), *file_cache.find(job)]
        found += [note for note in spike.find(job) if not explained & set(note.processes)]
        found += [note for note in duplicated.find(job) if not explained & set(note.processes)]
    else:
        found += short_run.find_growth(job, explained)
    found += [*unshared_window.find(job), *gpu_hoarding.find(job)]
    found = [_with_javacpp_warning(job, each) for each in found]

    def importance(finding: Finding) -> tuple[bool, bool, float]:
        is_problem = finding.severity == "problem"
        size = finding.bytes_per_second if is_problem else finding.growth_bytes
        return is_problem, finding.kind in ("out-of-memory", "gpu-hoarding"), size or 0

    return sorted(found, key=importance, reverse=True)


def _verdict(job: Job, findings: list[Finding], peak_bytes: int | None) -> tuple[Verdict, str]:
    if findings and findings[0].severity == "problem":
        return "problem", findings[0].summary
    duration = job.length(job.recording.duration_s)
    peak = f"The job peaked at {format_size(peak_bytes)}." if peak_bytes else ""
    if job.recording.mode == "ps":
        count = count_of(len(job.processes), "process")
        total = format_size(peak_bytes or 0)
        return "inconclusive", f"{total} in {count}, with each shared page counted once."
    if job.recording.mode == "pasted" and (job.is_one_look or not job.is_long_enough):
        return "inconclusive", pasted.too_little(job)
    if any(unseen_parts(job)):
        return (
            "inconclusive",
            "Part of the job could not be seen, and no problem showed in the rest.",
        )
    if not job.is_long_enough:
        needed = f"{ENOUGH_S} s, or {ENOUGH_STEPS} marked steps"
        return (
            "inconclusive",
            f"{duration} is too short to judge: that takes {needed}. {peak}".strip(),
        )
    if max(len(host.job) for host in job.hosts.values()) < LEAST_POINTS:
        return "inconclusive", f"Too few readings were recorded to judge. {peak}".strip()
    if request_bytes := _request_bytes(job):
        each = " on each host" * (len(job.hosts) > 1)
        peak = f"{peak.removesuffix('.')}: ask for {format_size(request_bytes)}{each}."
    return "healthy", f"No problem in {duration}. {peak}".strip()


def _peak_bytes(job: Job) -> int | None:
    """Hosts need not peak together, and their clocks may differ by a little."""
    peaks = [peak.size_bytes for peak in job.peaks.values() if peak.size_bytes]
    totals = [total for host in job.hosts.values() if len(total := host.job.total)]
    if len(peaks) < 2 or not totals:
        return max(peaks, default=None)
    times_s = np.unique(
        np.concatenate([max(totals, key=len).start_s, [p.time_s for p in job.peaks.values()]])
    )
    together = sum(np.interp(times_s, total.start_s, total.high, 0, 0) for total in totals)
    return max(*peaks, int(np.max(together)))


def _request_bytes(job: Job) -> int | None:
    """What to ask a scheduler for on each host, as its own limit would count."""
    counts = [peak.size_bytes or 0 for peak in job.peaks.values()]
    counts += [int(each.use.peak) for each in job.ceilings if each.limit.source == "scheduler"]
    wanted_bytes = REQUEST_FACTOR * max(counts)
    step_bytes = max(16 * MIB, 1 << max(0, int(wanted_bytes).bit_length() - 4))
    return math.ceil(wanted_bytes / step_bytes) * step_bytes or None


def _with_javacpp_warning(job: Job, finding: Finding) -> Finding:
    processes = [job.recording.processes[id_] for id_ in finding.processes]
    is_loaded = any("jnijavacpp" in path for process in processes for path in process.libraries)
    if not is_loaded or finding.severity != "problem" or finding.memory in ("java-heap", "gpu"):
        return finding
    return replace(finding, advice=f"{finding.advice.removesuffix('.')}; {JAVACPP_WARNING}.")


def diagnose(recording: Recording) -> Report:
    return diagnose_job(Job(recording))


def diagnose_job(job: Job) -> Report:
    recording = job.recording
    findings, peak_bytes = [*pasted_death.find(job), *_findings(job)], _peak_bytes(job)
    verdict, summary = _verdict(job, findings, peak_bytes)
    hosts = recording.hosts
    processes = {process.id: inventory.process_of(process) for process in job.processes}
    return Report(
        verdict=verdict,
        summary=summary,
        command=recording.command,
        duration_seconds=None if recording.in_steps else recording.duration_s,
        ending=ending_of(recording, findings),
        peak_bytes=peak_bytes,
        request_bytes=_request_bytes(job) if verdict == "healthy" else None,
        findings=tuple(findings),
        blind_spots=(
            *blind_spots_of(job),
            *gpu_inventory.blind_spots(job),
            *pasted.blind_spots(job),
        ),
        gpus=tuple(map(gpu_inventory.reported_gpu, job.gpus)),
        peak_sites=report_sites(
            held for host in hosts for held in holders(host, job.peaks[host.name])
        ),
        hosts=tuple(inventory.host_of(job, host) for host in hosts),
        limits=tuple(ceiling.limit for ceiling in job.ceilings),
        processes=tuple(processes.values()),
        groups=tuple(inventory.groups_of(job, processes)),
        segments=tuple(
            model.ReportedSegment(
                host.name, each.name, each.size_bytes, each.resident_bytes, each.processes
            )
            for host in hosts
            for each in sorted(host.segments, key=lambda segment: -segment.resident_bytes)
        ),
    )
