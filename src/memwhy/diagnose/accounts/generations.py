"""Adds up the evidence on a holder over the successive processes of one role.

A worker that is recycled, or a service that restarts, may not live long enough to tell a leak from
a warm-up. But if the same container grows throughout life after life, it leaks.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from memwhy.diagnose.accounting.holders import key_of, walks_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.service_life import is_server
from memwhy.diagnose.accounts.account import COUNTED_S, Account, Evidence
from memwhy.diagnose.series.floor import MIN_STEPS
from memwhy.errors import MemwhyError
from memwhy.holder import CENSUS_GAUGE, Holder
from memwhy.model.gauges import Census
from memwhy.model.recording import EarlierRun, Process
from memwhy.model.series import POLL_SKEW_S

Builder = Callable[[Job], list[Account]]


class _Life(NamedTuple):
    """One process's life, in which a holder grew for `grew_s` seconds."""

    key: Hashable  # of the role and the holder
    grew_s: float


def _is_worker(job: Job, process: Process, holder: Holder) -> bool:
    """Whether the holder belongs to a long-running worker, and not to a task.

    A program that runs to its end is a task, and so is a function whose local variable is the
    holder. Their data is meant to end with them.
    """
    is_pooled = process.is_fork or "--multiprocessing-fork" in process.command
    return not job.has_succeeded(process) or (
        (is_pooled or is_server(process)) and holder.types[:1] != ("frame",)
    )


def _key(job: Job, account: Account) -> Hashable | None:
    """Return the key by which an account is matched with other lives, or None if it is not.

    It must be a service's account that grew until its process's end, in a holder that never gave
    anything back. A job that came to its own end was bounded by its recycling.
    """
    holder, rate, process = next(iter(account.holders), None), account.rate, account.process
    if not holder or account.bound or account.doubt or not rate.is_steady or job.ends_by_itself:
        return None
    is_open = holder.state == "lost" or (holder.has_removals is False and holder.capacity is None)
    is_lasting = is_open and not rate.idle_s and _is_worker(job, process, holder)
    return (process.group, account.memory, key_of(holder)) if is_lasting else None


def _lives(job: Job, accounts: Iterable[Account]) -> list[_Life]:
    return [_Life(key, each.rate.lasted_s) for each in accounts if (key := _key(job, each))]


@lru_cache
def _lives_in(run: EarlierRun, build: Builder) -> list[_Life]:
    """Read and diagnose an earlier run, and return its lives. One that is unreadable has none."""
    try:
        job = Job(run.read()).while_running
    except MemwhyError:
        return []
    return _lives(job, build(job))


def _has_stopped(job: Job, account: Account) -> bool:
    """Whether several later lives had a census in which this holder did not grow.

    Most lives have no census, and say nothing either way.
    """
    process, key = account.process, key_of(account.holders[0])
    later = (x for x in job.groups[process.host, process.group] if x.start_s > process.start_s)
    counted = (each for each in later if each.gauge(CENSUS_GAUGE, Census).conclusive.peak)
    return (
        sum(not any(walk.holder(key) for walk in walks_of(x, account.device)) for x in counted)
        >= MIN_STEPS
    )


def _was_replaced_after_proof(job: Job, account: Account) -> bool:
    """Whether a server's worker lived long enough to prove the leak, and has a successor."""
    process = account.process
    starts_s = (each.start_s for each in job.groups[process.host, process.group])
    is_replaced = process.has_ended and max(starts_s) + POLL_SKEW_S >= process.end_s
    return is_replaced and is_server(process) and account.rate.lasted_s >= COUNTED_S


def _with_earlier_lives(job: Job, peers: Sequence[Account], build: Builder) -> Iterator[Account]:
    """Yield one holder's accounts, with the earlier lives' duration carried into the latest.

    Earlier runs are read only if no life in this one is long enough by itself.
    """
    last_start_s = max(each.process.start_s for each in peers)
    earlier = [each for each in peers if each.process.end_s <= last_start_s]
    lives, key = _lives(job, earlier), _key(job, peers[0])
    if all(each.rate.lasted_s < COUNTED_S for each in peers):
        runs = job.recording.earlier_runs
        lives += [life for run in runs for life in _lives_in(run, build) if life.key == key]
    carried_s = sum(life.grew_s for life in lives)
    is_proven = any(_was_replaced_after_proof(job, each) for each in peers)
    for each in peers:
        is_enough = len(lives) + 1 >= MIN_STEPS and each.rate.lasted_s + carried_s >= COUNTED_S
        if (is_enough or is_proven) and each not in earlier and not _has_stopped(job, each):
            evidence = Evidence.LOST if each.evidence is Evidence.LOST else Evidence.COUNTS
            yield replace(each, carried_s=carried_s or each.rate.lasted_s, evidence=evidence)
        else:
            yield each


def carried_over(job: Job, build: Builder) -> list[Account]:
    """Return the accounts that `build` gives, with evidence from earlier lives added."""
    accounts, groups = build(job), defaultdict(list)
    for account in accounts:
        groups[_key(job, account)].append(account)
    others = groups.pop(None, [])
    return [
        *(x for peers in groups.values() for x in _with_earlier_lives(job, peers, build)),
        *others,
    ]
