"""Adjusts a report to what pasted text can and cannot show.

Text from another tool is diagnosed as if it were a recording. This module then withdraws the
figures that the text does not support, and adds the blind spots that only text has.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings import pasted_container
from memwhy.diagnose.findings.next_steps import way_to_stacks
from memwhy.diagnose.report.pasted_summary import with_percentages
from memwhy.model.pasted import HOST_SLACK, SHARE_WHOLE_BYTES
from memwhy.model.recording import Recording
from memwhy.model.report import BlindSpot, Finding, Report
from memwhy.model.thread import Thread, name_lines
from memwhy.runtimes.jvm.counters import counters_of
from memwhy.units import count_of, format_size

# The sentence that `verdict` adds, to be removed where the text supports no total.
_PEAK_SENTENCE = re.compile(r" The job peaked at [\d.]+ \w+\.")
# What each kind of size cannot tell, by `Pasted.measure`.
_MEASURE_CAVEATS = {
    "RSS": "RSS does not tell the heap from mapped files or shared memory",
    "working set": "A working set includes files that were read lately, and every process inside",
    "peak": "Slurm samples a job only now and then, and can miss a short peak. Under cgroup v2 it "
    "also counts page cache, unless `no_file_cache` is set",
    "use": "A host's use does not say which process holds it",
    "rise": "A host's use does not say which process holds it",
    "heap": "This shows the Java heap, and not the rest of the process",
    "committed": "Committed memory need not be resident, and Native Memory Tracking does not see "
    "what native libraries allocate",
    "share": "`jstat -gcutil` gives shares of the old generation, whose size may itself change; "
    "`jstat -gc` gives sizes",
}


def _measure_blind_spot(job: Job) -> BlindSpot:
    """Return the blind spot that says what the text's kind of size cannot tell."""
    largest = max(job.processes, key=lambda process: process.peak_rss_bytes)
    measure, sized = job.recording.pasted.measure, [p for p in job.processes if len(p.memory)]
    summary = (
        _MEASURE_CAVEATS.get(measure) if measure != "RSS" or "rss-only" in largest.gaps else None
    )
    if summary and measure == "RSS" and len(sized) > 1:
        summary += (
            ", so the total is the sum of PSS"
            if all(len(each.detail) for each in sized)
            else ", and a sum of RSS counts a shared page in every process that maps it"
        )
    summary = f"{summary or 'Pasted text has no stacks'}."
    if job.is_long_enough and not job.recording.in_steps:
        summary += " Growth was judged by the clock, as the text does not show when the job worked."
    return BlindSpot(summary, f"For kinds of memory and for lines, {way_to_stacks(job, largest)}.")


def _blind_spots(job: Job) -> Iterator[BlindSpot]:
    """Yield the assumptions made in reading the text, the parts not read, and what it cannot
    tell."""
    pasted = job.recording.pasted
    yield from (BlindSpot(*assumption) for assumption in pasted.assumptions)
    for each in (each for each in pasted.unread if each.reason):
        what = f"What starts on {name_lines([each.lines])}" if each.lines[0] else "Part of the text"
        yield BlindSpot(f"{what} was not read: {each.reason}", "The verdict leaves it out.")
    if pasted.skipped_lines and not pasted.lines:
        verb = "were skipped. The first" if pasted.skipped_lines > 1 else "was skipped. It"
        yield BlindSpot(
            f"{count_of(pasted.skipped_lines, 'line')} with figures {verb} starts with "
            f"{pasted.first_skipped.strip()!r}.",
            "If those show memory, paste them with their header, or name them with `--column`.",
        )
    if job.processes and (job.points > 1 or not pasted.deaths):
        yield _measure_blind_spot(job)


def _in_percentages(job: Job, finding: Finding) -> Finding:
    """Rewrite a finding that was made from percentages, without the byte figures, which are not
    real."""
    process = job.recording.processes[finding.processes[0]]
    old = counters_of(with_percentages(job, process)).old_used
    fifth = len(old) // 5 + 1
    first, last = (part.min() / SHARE_WHOLE_BYTES for part in (old.low[:fifth], old.low[-fifth:]))
    return Finding(
        severity=finding.severity,
        kind=finding.kind,
        memory=finding.memory,
        processes=finding.processes,
        began_seconds=finding.began_seconds,
        summary=f"{process.label} keeps more after its collections: the least that its old "
        f"generation holds went from {first:.0%} to {last:.0%} in "
        f"{job.length(job.recording.duration_s)}.",
        advice=finding.advice,
    )


def _without_old_collections(job: Job, report: Report) -> Report:
    """Explain an inconclusive GC log whose heap rises, but that has only young collections.

    Those leave the old generation's garbage in place, so the rise does not prove a leak.
    """
    old_used = max((counters_of(each).old_used for each in job.processes), key=len)
    if report.verdict != "inconclusive" or old_used.at(math.inf) <= old_used.at(-math.inf):
        return report
    summary = (
        "What young collections leave of the Java heap rises, but the log has no collection of the "
        "old generation, so this may be garbage. Give a log with several mixed or full "
        "collections: `jcmd PID GC.run` forces one."
    )
    return replace(report, summary=summary)


def _without_times(report: Report) -> Report:
    """Withdraw the times of a series that has only steps. Its rates are then per step."""
    findings = (
        replace(
            each,
            began_seconds=None,
            bytes_per_second=None,
            rate_interval=None,
            bytes_per_step=each.bytes_per_second,
        )
        for each in report.findings
    )
    return replace(
        report,
        findings=tuple(findings),
        duration_seconds=None,
        peak_seconds=None,
        detection_floor_bytes_per_second=None,
        detection_floor_bytes_per_step=report.detection_floor_bytes_per_second,
    )


def _without_total(report: Report) -> Report:
    """Withdraw the job's peak, and the request that rests on it."""
    return replace(
        report,
        summary=_PEAK_SENTENCE.sub("", report.summary),
        peak_bytes=None,
        peak_seconds=None,
        peak_parts=(),
        request_bytes=None,
        request_per_rank_bytes=None,
    )


def _as_inconclusive(report: Report, summary: str) -> Report:
    """Return the report as inconclusive, with this summary and no detection floor."""
    return replace(
        report,
        verdict="inconclusive",
        summary=summary,
        detection_floor_bytes_per_second=None,
        detection_floor_bytes_per_step=None,
    )


def _checked_against_host(job: Job, report: Report) -> Report:
    """Withdraw the job's total if it exceeds the host's memory, and the verdict if one process
    does."""
    host_bytes = report.hosts[0].total_bytes or job.recording.pasted.host_bytes
    if not host_bytes or (report.peak_bytes or 0) <= HOST_SLACK * host_bytes:
        return report
    largest_bytes = max(process.peak_rss_bytes for process in job.processes)
    if largest_bytes > HOST_SLACK * host_bytes and not job.recording.pasted.lines:
        summary = (
            f"One process would hold more than the host's {format_size(host_bytes)}, so a figure "
            "was misread, and nothing is judged. Give the unit with `--unit`."
        )
        report = _as_inconclusive(replace(report, findings=()), summary)
    spot = BlindSpot(
        f"The sizes add up to more than the host's {format_size(host_bytes)}, so no total is "
        "given. They count shared pages again and again, or are of several runs or hosts.",
        "Put a sentence between runs. `smem` counts each shared page once.",
    )
    return replace(
        _without_total(report),
        hosts=tuple(replace(host, peak_bytes=None) for host in report.hosts),
        blind_spots=(spot, *report.blind_spots),
    )


def _with_thread(report: Report, thread: Thread) -> Report:
    """Attach a discussion thread's runs to the report.

    If there are several and none has a problem, the summary says what changed between them.
    """
    if len(thread.runs) == 1:
        advice = report.findings[0].advice if report.verdict == "problem" else None
        run = replace(thread.runs[0], verdict=report.verdict, summary=report.summary)
        thread = replace(thread, runs=(replace(run, advice=advice, peak_bytes=report.peak_bytes),))
    elif report.verdict != "problem":
        changed = max(
            thread.comparisons,
            key=lambda each: (
                each.verdict in ("regression", "improvement"),
                each.verdict == "same",
            ),
            default=None,
        )
        summary = f"The text has {len(thread.runs)} parts, which were read apart."
        if changed:
            summary += (
                f" From part {changed.before + 1} to part {changed.after + 1}: {changed.summary}"
            )
        if not changed or thread.runs[thread.lead].summary == report.summary:
            summary += f" Part {thread.lead + 1}: {report.summary}"
        report = replace(report, summary=summary)
    return replace(report, thread=thread)


def amended(job: Job, report: Report, diagnose: Callable[[Recording], Report]) -> Report:
    """Return the report without what the pasted text cannot support, and with what only text has.

    The report of a real recording is returned unchanged. `diagnose` is passed in because the module
    that defines it imports this one.
    """
    pasted = job.recording.pasted
    if job.recording.mode != "pasted":
        return report
    report = replace(report, blind_spots=(*report.blind_spots, *_blind_spots(job)))
    if job.recording.in_steps:
        report = _without_times(report)
    report = _checked_against_host(job, _adjusted_for_measure(job, report, diagnose))
    if pasted.has_old_collections is False:
        report = _without_old_collections(job, report)
    for note in pasted_container.find(job):
        is_first = job.is_one_look and not report.findings
        summary = note.summary if is_first else report.summary
        report = replace(report, summary=summary, findings=(*report.findings, note))
    if report.verdict == "healthy" and any(each.is_refused for each in pasted.unread):
        summary = "Part of the text could not be read, and no problem showed in the rest."
        report = _as_inconclusive(report, summary)
    return _with_thread(report, pasted.thread) if pasted.thread else report


def _adjusted_for_measure(
    job: Job, report: Report, diagnose: Callable[[Recording], Report]
) -> Report:
    """Withdraw the figures that the text's kind of size does not support.

    A heap that is known only in percentages is diagnosed again, with those scaled to bytes.
    """
    recording = job.recording
    pasted = recording.pasted
    if pasted.shares and job.is_one_look and not pasted.deaths:
        (host,) = recording.hosts
        scaled = tuple(with_percentages(job, each) for each in host.processes)
        hosts = (replace(host, processes=scaled),)
        judged = diagnose(
            replace(recording, hosts=hosts, pasted=replace(pasted, shares={}, thread=None))
        )
        findings = tuple(_in_percentages(job, each) for each in judged.findings)
        summary_is_finding = any(each.summary in judged.summary for each in judged.findings)
        summary = findings[0].summary if summary_is_finding else judged.summary
        # The detection floor would be in the scaled bytes, which are not real.
        summary = summary.partition(" Any steady leak")[0]
        return replace(report, verdict=judged.verdict, summary=summary, findings=findings)
    if pasted.measure == "rise":
        return _without_total(report)
    if pasted.measure in ("use", "size", "heap", "committed"):
        return replace(report, request_bytes=None, request_per_rank_bytes=None)
    return report
