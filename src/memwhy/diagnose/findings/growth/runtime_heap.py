"""`leak` in a runtime's own heap: of objects that survive its collections, or of its tasks."""

from dataclasses import replace

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import ledger_of
from memwhy.diagnose.accounts.runtime_heaps import piling_tasks
from memwhy.diagnose.findings.growth.common import describe, gain_phrase
from memwhy.diagnose.judge import Cause
from memwhy.model.report import Finding

SHOWN_STATEMENTS = 3


def of_heap(job: Job, cause: Cause) -> Finding:
    first = cause.accounts[0]
    heap = next(each for each in ledger_of(first.process).heaps if each.name == first.owner)
    gain = gain_phrase(job, cause.accounts, heap.words)
    summary, advice = f"{gain} that survives its collections.", heap.cure
    if piling := [*piling_tasks(heap, job.work_of(first.process))]:
        times_s = first.rate.onset_s, first.rate.end_s
        before, after = (sum(each.count.at(time_s) for each in heap.tasks) for time_s in times_s)
        summary = f"{gain} as {piling[0].noun} pile up, from {before:,.0f} to {after:,.0f}."
        shown = piling[:SHOWN_STATEMENTS]
        places = (f"{each.count.at(times_s[1]):,.0f} {each.words}." for each in shown)
        advice = " ".join([*places, *dict.fromkeys(each.cure for each in shown)])
    finding = describe(job, cause, kind="leak", memory=heap.memory, summary=summary, advice=advice)
    return replace(finding, holders=heap.holders)
