"""Reaches the report's verdict: `problem`, `inconclusive` or `healthy`.

A job is `healthy` only if it has no problem, and none of the doubts listed here applies.
"""

from collections.abc import Iterator, Sequence

from memwhy import statuses
from memwhy.diagnose.accounting import pauses
from memwhy.diagnose.accounting.holders import walks_of
from memwhy.diagnose.accounting.job import ENOUGH_S, ENOUGH_STEPS, Job
from memwhy.diagnose.accounting.lifetimes import MAJOR_LIFE_SHARE
from memwhy.diagnose.accounting.service_life import is_server, loading_s
from memwhy.diagnose.accounts.bounds import is_name_of
from memwhy.diagnose.findings.next_steps import UNSETTLED
from memwhy.diagnose.findings.unjudged_heaps import hidden_heaps, remarks
from memwhy.diagnose.report.elsewhere import unseen_parts
from memwhy.diagnose.report.pasted_summary import summary_of_too_little
from memwhy.diagnose.series.floor import MINOR_SHARE, is_majority
from memwhy.diagnose.series.phases import MIN_POINTS
from memwhy.model.ending import Ending
from memwhy.model.recording import Process
from memwhy.model.report import BlindSpot, Finding, Verdict
from memwhy.units import count_of, format_size

_NO_CPU_TIMES = BlindSpot(
    "This recording has no CPU times, so growth was judged by the clock: a job that went idle "
    "looks as if it had levelled off.",
    "Record the job again to have its growth measured against its work.",
)


def _unused_allowances(job: Job) -> Iterator[BlindSpot]:
    """Yield a blind spot for each name in `--allow` that matches no role and no holder."""
    roles = {name for process in job.processes for name in (process.group, process.label)}
    places: list[tuple[Process, int | None]] = [(process, None) for process in job.processes]
    places += [(share.process, share.device.index) for share in job.cuda_shares]
    for name in job.allowed.keys() - roles:
        holders = (
            holder for place in places for walk in walks_of(*place) for holder in walk.holders
        )
        if not any(is_name_of(name, holder) for holder in holders):
            groups = ", ".join(
                f"`{group}`" for group in dict.fromkeys(p.group for p in job.processes)
            )
            yield BlindSpot(
                f"`--allow` names `{name}`, which is no role, and no holder that was seen to grow.",
                f"Spell a holder as `Kept by` does. The roles are {groups}.",
            )


def blind_spots(job: Job, findings: Sequence[Finding]) -> Iterator[BlindSpot]:
    """Yield the blind spots that bear on the verdict itself."""
    if not job.is_one_look:
        yield from hidden_heaps(job, findings)
        yield from remarks(job)
    has_work = job.has_enough_steps or any(len(each.memory.cpu_ms) for each in job.processes)
    if job.recording.mode in ("run", "watch") and job.is_long_enough and not has_work:
        yield _NO_CPU_TIMES
    yield from _unused_allowances(job)


def _may_have_run_out(job: Job, ending: Ending) -> bool:
    """True if the job failed with a kill or a crash, which may be an OOM that left no evidence."""
    signals = {ending.signal, *(process.signal for process in job.processes)}
    return ending.how == "failed" and bool(signals & {statuses.SIGKILL, *statuses.CRASHES})


def _stopped_alone(job: Job) -> Iterator[str]:
    """Yield a doubt for each large process that was stopped for long while others ran."""
    for process in pauses.sizeable(job.processes):
        stopped_s = sum(end_s - start_s for start_s, end_s in pauses.stops_of(process))
        if stopped_s > MINOR_SHARE * (process.end_s - process.start_s):
            yield (
                f"{process.label} was stopped for {job.length(stopped_s)} while others ran, and "
                "memory that stands still then proves nothing."
            )


def _too_short(job: Job) -> Iterator[str]:
    """Yield a doubt if the recording, or the work within it, is too short to judge.

    This applies only to a job that was not seen to finish, whose peak is therefore unknown.
    """
    needed = f"too short to judge: that takes {ENOUGH_S} s, or {ENOUGH_STEPS} marked steps."
    works = {process: job.work_of(process) for process in pauses.sizeable(job.processes)}
    last_s = max((min(work.end_s, process.end_s) for process, work in works.items()), default=0)
    # Work starts once a server's first workers are up. Workers that start in the second half are
    # replacements, which run beside others that already serve.
    half_s = MAJOR_LIFE_SHARE * job.recording.duration_s
    first_s = min((work.start_s for work in works.values()), default=-ENOUGH_S)
    servers = (work for p, work in works.items() if is_server(p) and p.start_s < half_s)
    worked_s = last_s - max([first_s, *(work.start_s for work in servers)])
    if not job.is_long_enough:
        yield f"{job.length(job.recording.duration_s)} is {needed}"
    if job.points < MIN_POINTS:
        yield "Too few readings were recorded to judge."
    for process in works:
        if is_majority(loading_s(process, process.end_s - ENOUGH_S), ENOUGH_S):
            yield f"{process.label} was still importing its code, so its work has yet to show."
    # Start-up does not count as work: the same job would be too short on a machine that imports
    # faster.
    is_brief = worked_s < min(ENOUGH_S, half_s)
    if is_brief and job.recording.mode == "run" and not job.has_enough_steps:
        left = job.length(worked_s)
        yield f"Starting up and shutting down left only {left} of work, which is {needed}"


def _doubts(job: Job, findings: Sequence[Finding], ending: Ending) -> Iterator[str]:
    """Yield each reason why the job cannot be called healthy, the most basic first."""
    if job.recording.mode == "pasted" and (job.is_one_look or not job.is_long_enough):
        yield summary_of_too_little(job)
    if any(unseen_parts(job)):
        yield "Part of the job could not be seen, and no problem showed in the rest."
    if not all(host.is_covered for host in job.hosts.values()):
        yield "The readings stop before the job does, and no problem showed until then."
    is_left_running = any(process.is_left_running for process in job.processes)
    if ending.how != "success" or is_left_running or job.recording.period:
        yield from _too_short(job)
    yield from (finding.summary for finding in findings if finding.kind == UNSETTLED)
    yield from _stopped_alone(job)
    if hidden_heaps(job, findings):
        yield "No problem showed, but a heap that could be filling cannot be judged yet."
    if _may_have_run_out(job, ending):
        yield "Its memory showed no problem until then, but nothing shows why it died."


def verdict_of(
    job: Job, findings: Sequence[Finding], ending: Ending, peak_bytes: int | None
) -> tuple[Verdict, str]:
    """Return the verdict and its summary. `findings` must have the most important first."""

    def joined(*sentences: str | None) -> str:
        return " ".join(filter(None, sentences))

    if findings and findings[0].severity == "problem":
        summary_has_ending = findings[0].kind == "out-of-memory"
        return "problem", joined(
            findings[0].summary, None if summary_has_ending else ending.summary
        )
    if job.recording.mode == "ps":
        count = count_of(len(job.processes), "process")
        total = format_size(peak_bytes or 0)
        return "inconclusive", f"{total} in {count}, with each shared page counted once."
    peak = f"The job peaked at {format_size(peak_bytes)}." if peak_bytes else None
    if doubt := next(_doubts(job, findings, ending), None):
        is_recorded = job.recording.mode != "pasted"
        return "inconclusive", joined(ending.summary, doubt, peak if is_recorded else None)
    duration = job.length(job.recording.duration_s)
    return "healthy", joined(f"No problem in {duration}.", ending.summary, peak)
