"""What pasted text can and cannot show."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from memwhy.diagnose.accounting.job import ENOUGH_S, ENOUGH_STEPS, Job
from memwhy.diagnose.findings import pasted_container
from memwhy.diagnose.findings.next_steps import way_to_stacks
from memwhy.model.pasted import HOST_SLACK, SHARE_WHOLE_BYTES
from memwhy.model.recording import Process, Recording
from memwhy.model.report import BlindSpot, Finding, Report
from memwhy.model.thread import Thread, name_lines
from memwhy.runtimes.jvm.counters import GAUGE, counters_of
from memwhy.units import count_of, format_size, format_time

SHOWN_CATEGORIES = 6
_PEAK = re.compile(r" The job peaked at [\d.]+ \w+\.")
# What a size leaves open, by `Pasted.measure`.
_MEASURES = {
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


def _without_limit(job: Job) -> str:
    """A scheduler's job of several tasks, whose request the text does not show."""
    for id_, tasks in job.recording.pasted.tasks.items():
        label, largest = job.recording.processes[id_].label, format_size(tasks.largest_bytes)
        if tasks.count is None:
            return (
                f"The largest task of {label} peaked at {largest}; `NTasks` would say of how many. "
            )
        most = format_size(tasks.count * tasks.largest_bytes)
        return (
            f"{label} took up to {most}: the largest of its {tasks.count:,} tasks took {largest}. "
        )
    return ""


def _fullest(job: Job) -> str:
    """The container or the job that is nearest to its own limit."""
    processes, states = job.recording.processes, job.recording.pasted.states
    own = {each.limit.process: each.limit for each in job.ceilings if each.limit.process}
    sized = [processes[id_] for id_ in own if processes[id_].peak_rss_bytes]
    if not sized:
        return _without_limit(job)
    process = max(sized, key=lambda each: each.peak_rss_bytes / own[each.id].value)
    size_bytes, limit_bytes = process.peak_rss_bytes, own[process.id].value
    verb = "peaked at" if job.recording.pasted.measure == "peak" or job.points > 1 else "uses"
    state = f" ({states[process.id]})" if process.id in states else ""
    share = size_bytes / limit_bytes
    use = f"{format_size(size_bytes)} of its {format_size(limit_bytes)} limit ({share:.0%})"
    tasks = job.recording.pasted.tasks.get(process.id)
    if tasks is None:
        return f"{process.label}{state} {verb} {use}. "
    if tasks.count is None:
        return (
            f"The largest task of {process.label}{state} peaked at {format_size(size_bytes)}. The "
            f"text does not say how many tasks shared its {format_size(limit_bytes)} limit: add "
            "`NTasks,NNodes` to `sacct -o`. "
        )
    return (
        f"{process.label}{state} took up to {use}: MaxRSS, {format_size(tasks.largest_bytes)}, is "
        f"only the largest of {tasks.count:,} tasks that shared that limit. "
    )


def _true_total(job: Job) -> str:
    sized = [process for process in job.processes if len(process.memory)]
    if len(sized) < 2 or not all(len(process.detail) for process in sized):
        return ""
    total_bytes = sum(process.detail.pss.peak for process in sized)
    return f"{len(sized):,} processes hold {format_size(total_bytes)}, by the sum of their PSS. "


def _by_category(job: Job) -> str:
    pasted = job.recording.pasted
    largest = sorted(pasted.categories.items(), key=lambda each: -each[1])[:SHOWN_CATEGORIES]
    listed = ", ".join(f"{name} {format_size(size_bytes)}" for name, size_bytes in largest)
    if pasted.measure != "committed":
        return f"By label, the largest sizes are: {listed}. " if listed else ""
    total = format_size(max(process.peak_rss_bytes for process in job.processes))
    return f"The JVM has committed {total}{': ' if listed else ''}{listed}. "


def _without_sizes(job: Job) -> str:
    states = job.recording.pasted.states
    if taken_bytes := job.recording.pasted.preallocated_bytes:
        return (
            f"TensorFlow set aside up to {format_size(taken_bytes)} of a GPU, as it does whatever "
            "it needs, and no refusal shows. With `TF_FORCE_GPU_ALLOW_GROWTH=true` it takes memory "
            "only as it is used."
        )
    if not states:
        return "No death for want of memory shows, and no sizes do."
    id_ = next((id_ for id_, state in states.items() if state.endswith("137")), next(iter(states)))
    killed = (
        " That is a SIGKILL, which a failed liveness probe also gives. The node's `dmesg` would "
        "show a kill for memory."
    ) * states[id_].endswith("137")
    return f"{job.recording.processes[id_].label} shows `{states[id_]}`, and no sizes.{killed}"


def _with_shares(job: Job, process: Process) -> Process:
    """With the percentages that its text gave, if any, in place of its heap's sizes."""
    shares = job.recording.pasted.shares.get(process.id)
    return process if shares is None else replace(process, gauges={GAUGE: shares})


def _too_few_collections(job: Job) -> str:
    process = max(job.processes, key=lambda each: len(counters_of(each)))
    old = counters_of(_with_shares(job, process)).old_used
    last_bytes = old.at(job.recording.duration_s)
    is_share = job.recording.pasted.measure == "share"
    held = f"{last_bytes / SHARE_WHOLE_BYTES:.0%}" if is_share else format_size(last_bytes)
    if job.recording.pasted.has_old_collections is not None:
        count = count_of(len(old), "collection")
        return (
            f"The last of {count} left {held}, and they are too few to judge. Give more of the log."
        )
    return (
        f"The old generation's use is {held}, and too few of its collections show in "
        f"{count_of(len(old), 'sample')} to judge. Let `jstat -gc -t PID 10s` run over several."
    )


def too_little(job: Job) -> str:
    (host,) = job.hosts.values()
    if not (job.processes or job.gpus or len(host.usage)):
        count = sum(len({**each.pip, **each.conda}) for each in host.environments)
        return f"This lists {count_of(count, 'package')}, and no memory. Use `memwhy compare`."
    if job.recording.pasted.measure in ("heap", "share"):
        return _too_few_collections(job)
    if not (job.points or job.gpus or len(host.usage)):
        return _without_sizes(job)
    if job.is_one_look:
        what = "A peak" if job.recording.pasted.measure == "peak" else "One snapshot"
        figures = _by_category(job) or _fullest(job) or _true_total(job)
        return f"{figures}{what} shows how much is used, but not whether it grows."
    span = "" if job.recording.in_steps else f" over {format_time(job.recording.duration_s)}"
    return (
        f"{_fullest(job)}{count_of(job.points, 'sample')}{span} are too few to judge: take "
        f"{ENOUGH_STEPS} or more, over at least {ENOUGH_S} s."
    )


def _unseen(job: Job) -> BlindSpot:
    largest = max(job.processes, key=lambda process: process.peak_rss_bytes)
    measure, sized = job.recording.pasted.measure, [p for p in job.processes if len(p.memory)]
    summary = _MEASURES.get(measure) if measure != "RSS" or "rss-only" in largest.gaps else None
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


def blind_spots(job: Job) -> Iterator[BlindSpot]:
    pasted = job.recording.pasted
    if job.recording.mode != "pasted":
        return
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
        yield _unseen(job)


def _in_shares(job: Job, finding: Finding) -> Finding:
    """Bytes would be invented, so the finding keeps only what percentages can say."""
    process = job.recording.processes[finding.processes[0]]
    old = counters_of(_with_shares(job, process)).old_used
    first, last = (
        part.min() / SHARE_WHOLE_BYTES
        for part in (old.low[: len(old) // 5 + 1], old.low[-(len(old) // 5 + 1) :])
    )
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
    """Young collections leave the old generation's garbage, so a rise in it proves no leak."""
    left = max((counters_of(each).old_used for each in job.processes), key=len)
    if report.verdict != "inconclusive" or len(left) < 2 or left.low[-1] <= left.low[0]:
        return report
    summary = (
        "What young collections leave of the Java heap rises, but the log has no collection of the "
        "old generation, so this may be garbage. Give a log with several mixed or full "
        "collections: `jcmd PID GC.run` forces one."
    )
    return replace(report, summary=summary)


def _unjudged(report: Report, summary: str) -> Report:
    return replace(
        report,
        verdict="inconclusive",
        summary=summary,
        detection_floor_bytes_per_second=None,
        detection_floor_bytes_per_step=None,
    )


def _within_host(job: Job, report: Report) -> Report:
    host_bytes = report.hosts[0].total_bytes or job.recording.pasted.host_bytes
    if not host_bytes or (report.peak_bytes or 0) <= HOST_SLACK * host_bytes:
        return report
    largest_bytes = max(process.peak_rss_bytes for process in job.processes)
    if largest_bytes > HOST_SLACK * host_bytes and not job.recording.pasted.lines:
        summary = (
            f"One process would hold more than the host's {format_size(host_bytes)}, so a figure "
            "was misread, and nothing is judged. Give the unit with `--unit`."
        )
        report = _unjudged(replace(report, findings=()), summary)
    spot = BlindSpot(
        f"The sizes add up to more than the host's {format_size(host_bytes)}, so no total is "
        "given. They count shared pages again and again, or are of several runs or hosts.",
        "Put a sentence between runs. `smem` counts each shared page once.",
    )
    return replace(
        report,
        summary=_PEAK.sub("", report.summary),
        peak_bytes=None,
        peak_seconds=None,
        peak_parts=(),
        request_bytes=None,
        request_per_rank_bytes=None,
        hosts=tuple(replace(host, peak_bytes=None) for host in report.hosts),
        blind_spots=(spot, *report.blind_spots),
    )


def _with_thread(report: Report, thread: Thread) -> Report:
    """Where no run has a problem, what changed between them is the answer."""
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
    """Takes back what this text cannot support, and adds what only a text has."""
    pasted = job.recording.pasted
    if job.recording.mode != "pasted":
        return report
    report = _within_host(job, _by_measure(job, report, diagnose))
    if pasted.has_old_collections is False:
        report = _without_old_collections(job, report)
    for note in pasted_container.find(job):
        is_first = job.is_one_look and not report.findings
        summary = note.summary if is_first else report.summary
        report = replace(report, summary=summary, findings=(*report.findings, note))
    if report.verdict == "healthy" and any(each.is_refused for each in pasted.unread):
        summary = "Part of the text could not be read, and no problem showed in the rest."
        report = _unjudged(report, summary)
    return _with_thread(report, pasted.thread) if pasted.thread else report


def _by_measure(job: Job, report: Report, diagnose: Callable[[Recording], Report]) -> Report:
    recording = job.recording
    pasted = recording.pasted
    if pasted.shares and job.points < 2 and not pasted.deaths:
        (host,) = recording.hosts
        scaled = tuple(_with_shares(job, each) for each in host.processes)
        hosts = (replace(host, processes=scaled),)
        judged = diagnose(
            replace(recording, hosts=hosts, pasted=replace(pasted, shares={}, thread=None))
        )
        findings = tuple(_in_shares(job, each) for each in judged.findings)
        is_told = any(each.summary in judged.summary for each in judged.findings)
        summary = findings[0].summary if is_told else judged.summary
        # The floor is in the bytes that stand for the shares.
        summary = summary.partition(" Any steady leak")[0]
        return replace(report, verdict=judged.verdict, summary=summary, findings=findings)
    if pasted.measure == "rise":
        summary = _PEAK.sub("", report.summary)
        report = replace(report, summary=summary, peak_bytes=None, peak_seconds=None, peak_parts=())
    if pasted.measure in ("rise", "use", "size", "heap", "committed"):
        return replace(report, request_bytes=None, request_per_rank_bytes=None)
    return report
