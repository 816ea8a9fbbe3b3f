"""`leak` of `stack`: threads pile up, each with the part of its stack that it has touched."""

from dataclasses import replace

from memwhy import runtimes
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.findings.growth.common import describe, gain_phrase
from memwhy.diagnose.judge import Cause
from memwhy.diagnose.series.floor import LEAST_STEPS
from memwhy.model.report import Finding


def of_stacks(job: Job, cause: Cause) -> Finding:
    accounts = cause.accounts
    first = sum(each.process.memory.threads.at(each.rate.start_s) for each in accounts)
    last = sum(each.process.memory.threads.at(each.rate.end_s) for each in accounts)
    gain = gain_phrase(job, accounts, "stack")
    if last - first >= LEAST_STEPS:
        name = runtimes.thread_name(accounts[0].process)
        which = f"`{name}` threads" if name else "threads"
        summary = f"{gain} as {which} pile up, from {first:,.0f} to {last:,.0f}."
        advice = "End and join each thread when its work is done, or use a pool of fixed size."
    else:
        summary = f"{gain}, though no more threads are running."
        advice = (
            "A thread that has ended keeps its stack until it is joined: join or detach each one, "
            "and if none is started, look for recursion that never returns."
        )
    finding = describe(job, cause, kind="leak", summary=summary, advice=advice)
    per_thread = (finding.growth_bytes or 0) / max(1.0, last - first)
    sites = report_sites(((each.process, each.sites) for each in accounts), per_thread)
    return replace(finding, sites=sites)
