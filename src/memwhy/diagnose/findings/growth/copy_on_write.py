"""Builds the `copy-on-write` finding: forked workers write to their parent's pages, and so copy
them.

No process's RSS shows this, as a page counts there whether it is shared or copied.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounts.copies import families
from memwhy.diagnose.decide import State, severity_of
from memwhy.diagnose.findings.growth.common import growth_finding, pace_phrase
from memwhy.diagnose.judge import JudgedCause, causes_of
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.units import format_size

KIND = "copy-on-write"
PYTHON_ADVICE = (
    "Even reading a Python object writes to its reference count. Keep the shared data in one "
    "numpy array, Arrow table or mapped file, and call `gc.freeze()` before the fork."
)
NATIVE_ADVICE = (
    "Keep the data that the workers write apart from what they only read, or put it in a shared "
    "mapping."
)


def _advice(worker: Process) -> str:
    return PYTHON_ADVICE if worker.interpreter or worker.python else NATIVE_ADVICE


def copies_finding(job: Job, cause: JudgedCause) -> Finding:
    """Return the finding for workers that are still copying."""
    accounts = cause.accounts
    pace = pace_phrase(job, sum(each.rate.mid for each in accounts), "their parent's pages")
    ceiling_bytes = sum(each.process.private.at(each.rate.end_s) for each in accounts)
    summary = (
        f"Forked workers copy {pace}, which no RSS shows, and can reach "
        f"{format_size(ceiling_bytes)}: {name_processes([each.process for each in accounts])}."
    )
    finding = growth_finding(
        job, cause, kind=KIND, summary=summary, advice=_advice(accounts[0].process)
    )
    return replace(finding, ceiling_bytes=round(ceiling_bytes))


def find_stopped(job: Job) -> Iterator[Finding]:
    """Yield a note for each set of workers that has stopped copying, if the job's total shows
    it."""
    growing = (each for each in causes_of(job) if each.decision.state >= State.HARMLESS)
    copying = {
        account.process
        for cause in growing
        for account in cause.accounts
        if account.kind is Kind.COPIED
    }
    for copies in families(job):
        workers, copied_bytes = list(copies), sum(float(each.low[-1]) for each in copies.values())
        total, first_s = job.host_of(workers[0]).job.total, min(each.start_s for each in workers)
        rise_bytes = total.between(first_s, np.inf).peak - total.at(first_s)
        if is_majority(rise_bytes, copied_bytes / len(workers)) and copying.isdisjoint(workers):
            yield Finding(
                severity=severity_of(KIND),
                kind=KIND,
                memory="heap",
                processes=tuple(worker.id for worker in workers),
                growth_bytes=round(copied_bytes),
                summary=f"Forked workers copied {format_size(copied_bytes)} of their parent's "
                f"pages, and then stopped: {name_processes(workers)}.",
                advice=_advice(workers[0]),
            )
