"""Builds the `leak` finding for a garbage-collected heap."""

from dataclasses import replace

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import ledger_of
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.accounts.tasks import piling_tasks
from memwhy.diagnose.findings.growth.common import gain_phrase, growth_finding
from memwhy.diagnose.judge import JudgedCause
from memwhy.model.report import Finding

# The advice names at most this many places where tasks pile up.
SHOWN_PLACES = 3


def heap_finding(job: Job, cause: JudgedCause) -> Finding:
    """Return the finding for objects that survive collections.

    If the runtime's lightweight threads pile up too, the finding is about those instead.
    """
    first = cause.accounts[0]
    heap = next(each for each in ledger_of(first.process).heaps if each.name == first.owner)
    gain = gain_phrase(job, cause.accounts, heap.words)
    summary, advice = f"{gain} that survives its collections.", heap.cure
    rates = piling_tasks(heap, job.work_of(first.process))
    if piling := [*rates]:
        times_s = first.rate.onset_s, first.rate.end_s
        before, after = (sum(each.count.at(time_s) for each in heap.tasks) for time_s in times_s)
        summary = f"{gain} as {piling[0].noun} pile up, from {before:,.0f} to {after:,.0f}."
        shown = piling[:SHOWN_PLACES]
        cures: dict[str, list[str]] = {}
        for each in shown:
            cures.setdefault(each.cure, []).append(
                f"{each.count.at(times_s[1]):,.0f} {each.words}."
            )
        advice = " ".join(" ".join([*places, cure]) for cure, places in cures.items())
    finding = growth_finding(
        job, cause, kind="leak", memory=heap.memory, summary=summary, advice=advice
    )
    if piling and piling[0].site in first.sites:
        counts = {each.site: round(rate.growth) for each, rate in rates.items()}
        task_bytes = first.rate.growth / max(1, sum(counts.values()))
        finding = replace(finding, sites=report_sites([(first.process, counts)], task_bytes))
    return replace(finding, holders=heap.holders)
