"""Reports file descriptor leaks: sockets, files or pipes that pile up toward `ulimit -n`.

The count of open descriptors is judged by the same rules as a size in bytes.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounts.account import Account
from memwhy.diagnose.accounts.descriptors import account_of, descriptors_of, limit_of
from memwhy.diagnose.decide import Decision, State, decide
from memwhy.diagnose.findings.growth.common import doubt_phrase
from memwhy.diagnose.findings.next_steps import UNSETTLED, longer_run
from memwhy.diagnose.judge import limits_on
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.naming import name_processes
from memwhy.model.report import Finding
from memwhy.runtimes.interface import FULL_SHARE
from memwhy.units import DAY_S, format_time

# `ulimit -n` may be a million, but this many leaked descriptors matter under any limit: each takes
# kernel memory, and a connection takes a port.
SIGNIFICANT_COUNT = 4096
# A time to the limit beyond this is not worth reporting.
HORIZON_S = 365 * DAY_S
_CURES = {
    "sockets": "Close each connection and response when you are done with it, or share one client.",
    "files": "Close each file when you are done with it.",
    "pipes": "Close each child's pipes when you are done with it, and wait for it.",
}
_ANY_KIND = "descriptors"


class _DescriptorLeak(NamedTuple):
    """One process's growing descriptor count, and the decision on it."""

    account: Account
    decision: Decision


def _descriptor_leaks(job: Job) -> Iterator[_DescriptorLeak]:
    """Yield a leak for each process whose descriptor count keeps growing."""
    for process in job.processes:
        if account := account_of(process, job.work_of(process)):
            count, limit = account.size.at(account.rate.end_s), limit_of(process)
            limits = limits_on(job, account, max(count, SIGNIFICANT_COUNT), limit - count)
            if (decision := decide(account, account.rate, limits)).state >= State.HARMLESS:
                yield _DescriptorLeak(account, decision)


def _leaking_kind(account: Account) -> str:
    """Return the kind of descriptor that makes up most of the growth, or else "descriptors"."""
    counts, stretch = descriptors_of(account.process), Stretch.of(account.rate)
    gains = {kind: stretch.gain(getattr(counts, kind)) for kind in _CURES}
    return next(
        (kind for kind in _CURES if is_majority(gains[kind], account.rate.growth)), _ANY_KIND
    )


def _seconds_to_limit(account: Account) -> float | None:
    """Return the time until the process reaches `ulimit -n`, or None if that is over a year."""
    room = max(0, limit_of(account.process) - account.size.at(account.rate.end_s))
    return room / account.rate.pace if room < HORIZON_S * account.rate.pace else None


def _growth_phrase(account: Account) -> str:
    """Return a clause such as "open sockets pile up, from 20 to 900 descriptors"."""
    rate, limit = account.rate, limit_of(account.process)
    first, last = account.size.at(rate.onset_s), account.size.at(rate.end_s)
    story = f"open {_leaking_kind(account)} pile up, from {first:,.0f} to {last:,.0f} descriptors"
    if last >= FULL_SHARE * limit:
        return f"{story}, and have reached `ulimit -n` ({limit:,.0f})"
    if (left_s := _seconds_to_limit(account)) is None:
        return story
    return f"{story}, and would reach `ulimit -n` ({limit:,.0f}) in {format_time(left_s)}"


def _advice(account: Account) -> str:
    process = account.process
    cure = _CURES.get(_leaking_kind(account), "Close each one when you are done with it.")
    return f"{cure} `ls -l /proc/{'PID' if process.has_ended else process.pid}/fd` lists them."


def _finding(job: Job, leaks: list[_DescriptorLeak]) -> Finding:
    """Return one finding for processes that leak alike, in the words of the worst of them."""
    account, decision = max(leaks, key=lambda each: (each.decision.state, each.account.rate.mid))
    processes = [each.account.process for each in leaks]
    summary = f"In {name_processes(processes, with_pid=True)}, {_growth_phrase(account)}"
    kind, advice = "leak", _advice(account)
    if doubt := decision.doubt:
        kind = UNSETTLED
        summary += f". The count rises {doubt_phrase(job, doubt, account.rate)}"
        advice += f" A pool that is filling does so too: {longer_run(job)} to see which."
    return Finding(
        severity=decision.severity,
        kind=kind,
        memory=_ANY_KIND,
        processes=tuple(process.id for process in processes),
        began_seconds=account.rate.onset_s,
        seconds_to_limit=_seconds_to_limit(account),
        summary=f"{summary}.",
        advice=advice,
    )


def with_descriptor_leaks(job: Job, findings: list[Finding]) -> list[Finding]:
    """Return `findings` with the job's descriptor leaks added.

    Where a process leaks memory too, the descriptors are most likely part of that leak, so they
    only add a sentence to its advice. Other processes get a finding for each role and kind.
    """
    findings, standalone = list(findings), defaultdict(list)
    amended: set[int] = set()
    for leak in _descriptor_leaks(job):
        process = leak.account.process
        memory_leaks = (
            index
            for index, each in enumerate(findings)
            if (each.kind, each.severity) == ("leak", "problem") and process.id in each.processes
        )
        if (index := next(memory_leaks, None)) is None:
            standalone[process.group, _leaking_kind(leak.account)].append(leak)
        elif index not in amended:
            amended.add(index)
            advice = f"{findings[index].advice} Its {_growth_phrase(leak.account)}."
            findings[index] = replace(findings[index], advice=advice)
    return [*findings, *(_finding(job, leaks) for leaks in standalone.values())]
