"""Builds the `leak` finding for thread stacks. Each keeps the pages that its thread has touched."""

from dataclasses import replace

from memwhy import runtimes
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.findings.growth.common import gain_phrase, growth_finding
from memwhy.diagnose.judge import JudgedCause
from memwhy.diagnose.series.floor import MIN_STEPS
from memwhy.model.report import Finding


def stacks_finding(job: Job, cause: JudgedCause) -> Finding:
    """Return the finding, for threads that pile up or that end and are never joined."""
    accounts = cause.accounts
    first_count = sum(each.process.memory.threads.at(each.rate.start_s) for each in accounts)
    last_count = sum(each.process.memory.threads.at(each.rate.end_s) for each in accounts)
    gain = gain_phrase(job, accounts, "stack")
    if last_count - first_count >= MIN_STEPS:
        name = runtimes.thread_name(accounts[0].process)
        which = f"`{name}` threads" if name else "threads"
        summary = f"{gain} as {which} pile up, from {first_count:,.0f} to {last_count:,.0f}."
        advice = "End and join each thread when its work is done, or use a pool of fixed size."
    else:
        summary = f"{gain}, though no more threads are running."
        advice = (
            "A thread that has ended keeps its stack until it is joined: join or detach each one, "
            "and if none is started, look for recursion that never returns."
        )
    finding = growth_finding(job, cause, kind="leak", summary=summary, advice=advice)
    thread_bytes = (finding.growth_bytes or 0) / max(1.0, last_count - first_count)
    sites = report_sites(((each.process, each.sites) for each in accounts), thread_bytes)
    return replace(finding, sites=sites)
