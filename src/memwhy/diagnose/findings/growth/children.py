"""Builds the `leak` finding for child processes that pile up, though none of them grows."""

from dataclasses import replace

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings.growth.common import growth_finding, makers_of, pace_phrase
from memwhy.diagnose.judge import JudgedCause
from memwhy.model.report import Finding


def children_finding(job: Job, cause: JudgedCause) -> Finding:
    """Return the finding, with the lines that started the children as its sites."""
    account = cause.accounts[0]
    counts = job.host_of(account.process).job.processes
    first, last = counts.at(account.rate.start_s), counts.at(account.rate.end_s)
    pace = pace_phrase(job, sum(each.rate.mid for each in cause.accounts), "memory")
    finding = growth_finding(
        job,
        cause,
        kind="leak",
        summary=f"Processes of {account.owner} pile up and add {pace}: the job went from "
        f"{first:,.0f} to {last:,.0f} processes.",
        advice="End each child and wait for it when it is done, or reuse a pool of fixed size.",
    )
    return replace(finding, sites=makers_of(account, "spawn", last - first))
