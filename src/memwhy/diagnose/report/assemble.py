"""The entry point of diagnosis: builds the `Report` of a recording from the other modules here."""

from dataclasses import replace

from memwhy.diagnose.accounting import pools
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.job_ledger import job_peak, parts_at_peak
from memwhy.diagnose.accounting.peak import sites_at_host_peak
from memwhy.diagnose.accounting.sites import caller_of, report_sites
from memwhy.diagnose.detection import detection_floor
from memwhy.diagnose.findings.catalogue import findings_of
from memwhy.diagnose.findings.growth.common import pace_phrase
from memwhy.diagnose.findings.holders import blind
from memwhy.diagnose.report import (
    explanation,
    gpu_inventory,
    gpu_shares,
    inventory,
    pasted,
    peak_holders,
    stages,
    verdict,
)
from memwhy.diagnose.report.blind_spots import blind_spots_of
from memwhy.diagnose.report.ending import ending_of
from memwhy.diagnose.report.request import explanation_of_request, requests
from memwhy.model.recording import Recording
from memwhy.model.report import Finding, Report, ReportedSegment
from memwhy.units import format_time


def _on_recorded_clock(job: Job, finding: Finding) -> Finding:
    """Convert the finding's start from running time, which leaves out pauses, to recorded time."""
    began_s = finding.began_seconds
    return (
        finding
        if began_s is None
        else replace(finding, began_seconds=job.clock.recorded_s(began_s))
    )


def diagnose(recording: Recording) -> Report:
    """Return the report on a recording."""
    return diagnose_job(Job(recording))


def diagnose_job(job: Job, explains: bool = False) -> Report:
    """Return the report on a job. With `explains`, it also lists every account, for `--explain`."""
    recording, hosts = job.recording, job.recording.hosts
    # Growth is judged with the time that the job spent stopped, as by SIGSTOP, cut out.
    running = job.while_running
    findings = [_on_recorded_clock(job, finding) for finding in findings_of(running)]
    peak_bytes, peak_s = job_peak(job)
    ending = ending_of(recording, findings)
    outcome, summary = verdict.verdict_of(running, findings, ending, peak_bytes)
    floor_rate = detection_floor(running).rate if outcome == "healthy" else None
    if floor_rate:
        summary += f" Any steady leak above {pace_phrase(job, floor_rate, '')} would have shown."
    if job.clock.pauses:
        summary += f" It was stopped for {format_time(job.clock.paused_s)}, which does not count."
    request_bytes, request_per_rank_bytes = requests(job, findings, ending, outcome)
    processes = {process.id: inventory.process_of(process) for process in job.processes}
    peak_parts = parts_at_peak(job, peak_bytes or 0)
    at_peak = peak_holders.at_peak(job, peak_bytes or 0)
    report = Report(
        verdict=outcome,
        summary=summary,
        detection_floor_bytes_per_second=floor_rate,
        command=recording.command,
        duration_seconds=recording.duration_s,
        ending=ending,
        peak_bytes=peak_bytes,
        peak_seconds=peak_s if peak_bytes else None,
        peak_parts=peak_parts,
        peak_caller=caller_of(at_peak.caller) if at_peak.caller else None,
        peak_holders=at_peak.holders,
        is_peak_seen=at_peak.is_seen,
        deletions=at_peak.deletions,
        stages=stages.stages_of(job, at_peak.sites),
        request_bytes=request_bytes,
        request_explanation=explanation_of_request(job, findings, ending, request_bytes),
        request_per_rank_bytes=request_per_rank_bytes,
        findings=tuple(findings),
        blind_spots=(
            *blind_spots_of(job),
            *blind.blind_spots(job, findings),
            *pools.blind_spots(peak_parts, at_peak.holders),
            *verdict.blind_spots(running, findings),
            *gpu_inventory.blind_spots(job),
            *gpu_shares.blind_spots(job),
        ),
        gpus=tuple(map(gpu_inventory.reported_gpu, job.gpus)),
        gpu_shares=tuple(map(gpu_shares.reported_share, job.cuda_shares)),
        peak_sites=report_sites(
            held for host in hosts for held in sites_at_host_peak(host, job.peaks[host.name])
        ),
        accounts=tuple(explanation.accounts_of(running)) if explains else (),
        hosts=tuple(inventory.host_of(job, host) for host in hosts),
        limits=tuple(ceiling.limit for ceiling in job.ceilings),
        processes=tuple(processes.values()),
        groups=tuple(inventory.groups_of(job, processes)),
        segments=tuple(
            ReportedSegment(
                host.name, each.name, each.size_bytes, each.resident_bytes, each.processes
            )
            for host in hosts
            for each in sorted(host.segments, key=lambda segment: -segment.resident_bytes)
        ),
    )
    return pasted.amended(job, report, diagnose)
