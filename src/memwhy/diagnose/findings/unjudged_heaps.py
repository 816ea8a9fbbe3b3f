"""Builds the blind spots of managed runtimes.

A garbage-collected heap can be judged only by what its collections leave. This module explains each
heap that cannot be judged yet, and passes on the remarks of the runtimes' probes.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from memwhy import runtimes
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import ledger_of
from memwhy.diagnose.accounting.lifetimes import is_bounded_by_its_life
from memwhy.diagnose.accounting.sites import name_line
from memwhy.diagnose.accounts.promotion import promotion_rate
from memwhy.diagnose.accounts.runtime_heaps import judged_heaps, needs_more_collections
from memwhy.diagnose.findings.growth.common import pace_phrase
from memwhy.diagnose.findings.next_steps import longer_run, with_command
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import BlindSpot, Finding
from memwhy.runtimes import Caveat, ManagedHeap
from memwhy.runtimes.collections import late_gain
from memwhy.units import format_size

# A job may have hundreds of processes with the same kind of remark.
MOST_REMARKS = 3


def _advice_with_profiler(job: Job, heap: ManagedHeap, step: str) -> str:
    """Return `step` as a sentence, with the runtime's profiler as an alternative if it has one."""
    if heap.profiler:
        return with_command(job, f"Run `{heap.profiler}` to count what is live, or {step}.")
    return f"{step[0].upper()}{step[1:]}."


def _leading_line(heap: ManagedHeap) -> str:
    """Return a sentence on the top line of the heap's allocation profile, or "" if there is
    none."""
    site = max(heap.sites, key=heap.sites.__getitem__, default=None)
    if not (site and site.caller and (place := name_line(site.caller))):
        return ""
    return f" In its profile, {place} in `{site.caller.function}` leads."


def _too_few_collections(job: Job, heap: ManagedHeap) -> Caveat:
    """Explain a heap with too few collections, and estimate how long a run would show enough."""
    used, gain_bytes = heap.used, late_gain(heap.used)
    life_s = float(used.start_s[-1] - used.start_s[0])
    wait_s = (heap.due_bytes - used.low[-1]) * life_s / 2 / gain_bytes if gain_bytes > 0 else 0
    # `wait_s` is the time to the next collection, and a comparison needs two more of them.
    step = longer_run(job, life_s + 2 * min(wait_s, heap.most_wait_s))
    return Caveat(
        f"Too few collections of the {heap.words} ({format_size(used.low[-1])}) were seen to tell "
        f"garbage from a leak.{_leading_line(heap)}",
        _advice_with_profiler(job, heap, f"{step} under the same load"),
    )


def _only_promoted(job: Job, heap: ManagedHeap, rate: float) -> Caveat:
    """Explain a heap whose old generation fills at `rate`, and has not been collected."""
    step = "give it enough work to make" if job.ends_by_itself else "record until it has made"
    return Caveat(
        f"{pace_phrase(job, rate, heap.words)} outlives its young collections. That is the most "
        "that can be leaking. It may all be garbage, which only an old collection frees.",
        _advice_with_profiler(job, heap, f"{step} two of those"),
    )


def _unjudged_heaps(job: Job, process: Process) -> Iterator[Caveat]:
    """Yield an explanation for each heap of this process that cannot be judged."""
    work = job.work_of(process)
    yield from (heap.hidden for heap in ledger_of(process).heaps if heap.hidden)
    for heap in judged_heaps(process):
        rate = promotion_rate(heap, work)
        # In a job that finished, a little promoted memory is just part of its peak.
        least_bytes = heap.noise_bytes if job.has_succeeded(process) else 0
        if rate * (process.end_s - process.start_s) > least_bytes:
            yield _only_promoted(job, heap, rate)
        elif needs_more_collections(heap, work):
            yield _too_few_collections(job, heap)


def hidden_heaps(job: Job, findings: Sequence[Finding]) -> list[BlindSpot]:
    """Return a blind spot for each heap that could be filling unseen.

    Processes that ended with a step of the job, or whose death a finding explains, are skipped:
    their heaps can fill no further.
    """
    victims = {id_ for finding in findings for id_ in finding.victims}
    hidden = defaultdict(list)
    for process in (each for each in job.processes if ledger_of(each).heaps):
        if process.id not in victims and not is_bounded_by_its_life(job, process):
            for unseen in _unjudged_heaps(job, process):
                hidden[unseen].append(process)
    return [
        BlindSpot(f"{name_processes(processes)}: {unseen.summary}", unseen.advice)
        for unseen, processes in hidden.items()
    ]


def remarks(job: Job) -> list[BlindSpot]:
    """Return the first few remarks of the runtimes' probes, starting with the largest process."""
    ranked = sorted(job.processes, key=lambda process: -process.peak_rss_bytes)
    found = dict.fromkeys(each for process in ranked for each in runtimes.remarks_on(process))
    return [BlindSpot(each.summary, each.advice) for each in found][:MOST_REMARKS]
