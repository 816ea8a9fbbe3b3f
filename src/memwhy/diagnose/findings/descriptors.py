"""`leak` of `descriptors`: sockets, files or pipes pile up toward `ulimit -n`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounts.account import Account
from memwhy.diagnose.accounts.descriptors import account_of, descriptors_of, limit_of
from memwhy.diagnose.decide import Decision, State, decide
from memwhy.diagnose.findings.next_steps import UNSETTLED, longer_run
from memwhy.diagnose.judge import limits_on
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.naming import name_processes
from memwhy.model.report import Finding
from memwhy.runtimes.interface import FULL_SHARE
from memwhy.units import DAY_S, format_time

# A limit may be a million. This many more matter under any: each takes the kernel's memory, and a
# connection takes a port.
MATTERING_COUNT = 4096
FAR_S = 365 * DAY_S
_CURES = {
    "sockets": "Close each connection and response when you are done with it, or share one client.",
    "files": "Close each file when you are done with it.",
    "pipes": "Close each child's pipes when you are done with it, and wait for it.",
}
_ANY = "descriptors"


class _Pile(NamedTuple):
    account: Account
    decision: Decision


def _piles(job: Job) -> Iterator[_Pile]:
    for process in job.processes:
        if account := account_of(process, job.work_of(process)):
            count, limit = account.size.at(account.rate.end_s), limit_of(process)
            limits = limits_on(job, account, max(count, MATTERING_COUNT), limit - count)
            if (decision := decide(account, account.rate, limits)).state >= State.HARMLESS:
                yield _Pile(account, decision)


def _kind(account: Account) -> str:
    counts, stretch = descriptors_of(account.process), Stretch.of(account.rate)
    gains = {kind: stretch.gain(getattr(counts, kind)) for kind in _CURES}
    return next((kind for kind in _CURES if is_majority(gains[kind], account.rate.growth)), _ANY)


def _left_s(account: Account) -> float | None:
    """Until it reaches its limit, if that is within a year."""
    room = max(0, limit_of(account.process) - account.size.at(account.rate.end_s))
    return room / account.rate.pace if room < FAR_S * account.rate.pace else None


def _story(account: Account) -> str:
    """Such as "open sockets pile up, from 20 to 900. At this rate ..."."""
    rate, limit = account.rate, limit_of(account.process)
    first, last = account.size.at(rate.onset_s), account.size.at(rate.end_s)
    story = f"open {_kind(account)} pile up, from {first:,.0f} to {last:,.0f} descriptors"
    if last >= FULL_SHARE * limit:
        return f"{story}, and have reached `ulimit -n` ({limit:,.0f})"
    if (left_s := _left_s(account)) is None:
        return story
    return f"{story}, and would reach `ulimit -n` ({limit:,.0f}) in {format_time(left_s)}"


def _advice(account: Account) -> str:
    process = account.process
    cure = _CURES.get(_kind(account), "Close each one when you are done with it.")
    return f"{cure} `ls -l /proc/{'PID' if process.has_ended else process.pid}/fd` lists them."


def _finding(job: Job, piles: list[_Pile]) -> Finding:
    account, decision = max(piles, key=lambda each: (each.decision.state, each.account.rate.mid))
    processes = [each.account.process for each in piles]
    summary = f"In {name_processes(processes, with_pid=True)}, {_story(account)}"
    advice = _advice(account)
    if doubt := decision.doubt:
        lengths = {"lasted": account.rate.lasted_s, "idle": account.rate.idle_s}
        reason = doubt.reason.format(**{name: job.length(x) for name, x in lengths.items()})
        summary += f". The count rises {reason}"
        advice += f" A pool that is filling does so too: {longer_run(job)} to see which."
    return Finding(
        severity=decision.severity,
        kind=UNSETTLED if doubt else "leak",
        memory=_ANY,
        processes=tuple(process.id for process in processes),
        began_seconds=account.rate.onset_s,
        seconds_to_limit=_left_s(account),
        summary=f"{summary}.",
        advice=advice,
    )


def added_to(job: Job, findings: list[Finding]) -> list[Finding]:
    """In a process whose memory leaks too, they are most likely part of that leak, and are told
    with it."""
    findings, apart = list(findings), defaultdict(list)
    told: set[int] = set()
    for pile in _piles(job):
        process = pile.account.process
        leaks = (
            index
            for index, each in enumerate(findings)
            if (each.kind, each.severity) == ("leak", "problem") and process.id in each.processes
        )
        if (index := next(leaks, None)) is None:
            apart[process.group, _kind(pile.account)].append(pile)
        elif index not in told:
            told.add(index)
            advice = f"{findings[index].advice} Its {_story(pile.account)}."
            findings[index] = replace(findings[index], advice=advice)
    return [*findings, *(_finding(job, piles) for piles in apart.values())]
