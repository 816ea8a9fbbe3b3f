"""Groups a job's growing accounts by cause, and has `decide` rule on each.

An account is one owner's part of one process's memory. Ranks that leak on the same line have an
account each, but use up the job's room together.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from memwhy.diagnose.accounting.holders import walks_of
from memwhy.diagnose.accounting.job import Job, died
from memwhy.diagnose.accounting.ledger import Kind, cached_weakly
from memwhy.diagnose.accounting.lifetimes import MAJOR_LIFE_SHARE, is_bounded_by_its_life
from memwhy.diagnose.accounting.limits import Ceiling
from memwhy.diagnose.accounting.service_life import is_server
from memwhy.diagnose.accounts import accounts_of
from memwhy.diagnose.accounts.account import Account
from memwhy.diagnose.accounts.headroom import nearest
from memwhy.diagnose.decide import NEAR_HORIZON_FACTOR, Circumstances, Decision, Fate, decide
from memwhy.diagnose.series.trend import WINDOWS
from memwhy.model.recording import Process

# To be more than a stage, growth must last half of its process's life, clamped to these bounds in
# seconds. The upper bound in marked steps is enough too.
MIN_LASTING, MAX_LASTING = 5, 8


@dataclass(frozen=True)
class JudgedCause:
    """The accounts of all the processes that grow for one reason, each with its decision."""

    decisions: dict[Account, Decision]
    ceiling: Ceiling | None  # the limit that they reach first
    room_bytes: float  # left under that limit
    size_bytes: float  # of the job, or of its part on their GPUs

    @property
    def accounts(self) -> list[Account]:
        return list(self.decisions)

    @property
    def decision(self) -> Decision:
        """The worst of the decisions."""
        return max(self.decisions.values(), key=lambda each: each.state)


def _fate(job: Job, process: Process) -> Fate:
    if is_bounded_by_its_life(job, process):
        return Fate.REPLACED
    if job.has_succeeded(process):
        return Fate.FINISHED
    return Fate.RUNS_ON if job.runs_on(process) else Fate.FAILED


def _lasting_s(job: Job, account: Account) -> float:
    """Return how long an account's growth must go on to be more than a one-off stage."""
    process, rate = account.process, account.rate
    life_s = rate.end_s + rate.idle_s - process.start_s
    lasting_s = float(np.clip(MAJOR_LIFE_SHARE * life_s, MIN_LASTING, MAX_LASTING))
    # A young process of a long job may only be starting.
    if not died(process):
        lasting_s = max(lasting_s, WINDOWS[-1] * job.host_of(process).end_s)
    if job.has_enough_steps and (steps := job.steps_during(rate)):
        return min(lasting_s, MAX_LASTING * (rate.end_s - rate.start_s) / steps)
    return lasting_s


def _counted_share(job: Job, accounts: Sequence[Account]) -> float:
    """Return the share of a role's processes in which these accounts' counts were looked for.

    Only a few of a server's like workers are counted, and they stand for the rest.
    """
    first = accounts[0].process
    if not (is_server(first) and all(each.kind is Kind.HOLDER for each in accounts)):
        return 1
    middle_s = (accounts[0].rate.start_s + accounts[0].rate.end_s) / 2
    peers = [x for x in job.groups[first.host, first.group] if x.start_s <= middle_s <= x.end_s]
    return max(1, sum(bool(walks_of(each)) for each in peers)) / max(1, len(peers))


def _size_bytes(job: Job, accounts: Sequence[Account]) -> float:
    """Return the size that the accounts' growth must not double: usually the job's peak."""
    if accounts[0].memory == "gpu":
        gpus = {account.gpu for account in accounts if account.gpu}
        sizes = (sum(held.peak for held in gpu.held.values()) or gpu.used.peak for gpu in gpus)
        return sum(sizes) or sum(account.size.peak for account in accounts)
    hosts = {account.process.host for account in accounts}
    peak_bytes = sum(job.peaks[host].size_bytes or 0 for host in hosts)
    size_bytes = peak_bytes * _counted_share(job, accounts)
    # A leak on the user's own line in a small worker matters however large the other processes are.
    if all(any(site.caller for site in each.largest_sites[:1]) for each in accounts):
        return min(
            size_bytes, NEAR_HORIZON_FACTOR * sum(each.process.peak_rss_bytes for each in accounts)
        )
    return size_bytes or sum(account.size.peak for account in accounts)


def limits_on(job: Job, account: Account, size_bytes: float, room_bytes: float) -> Circumstances:
    """Gather the facts that `decide` needs for one account."""
    process = account.process
    if account.carried_s:  # growth over successive workers is judged as one life that goes on
        return Circumstances(size_bytes=size_bytes, room_bytes=room_bytes)
    return Circumstances(
        size_bytes=size_bytes,
        room_bytes=room_bytes,
        time_left_s=job.time_left_s(process, account.rate.end_s),
        fate=_fate(job, process),
        is_too_short=not job.is_long_enough,
        lasting_s=_lasting_s(job, account),
        start_s=max(process.start_s, min(job.work_of(process).start_s, account.rate.onset_s)),
    )


def judge(job: Job, accounts: Sequence[Account]) -> JudgedCause:
    """Decide the accounts of one cause. Each gets a share of the job's room by its rate."""
    rate = sum(account.rate.mid for account in accounts)
    is_recycled = all(x.carried_s and is_bounded_by_its_life(job, x.process) for x in accounts)
    ceiling, seconds = nearest([] if is_recycled else job.ceilings, accounts) or (None, math.inf)
    size_bytes, decisions = _size_bytes(job, accounts), {}
    for each in accounts:
        limits = limits_on(job, each, size_bytes * each.rate.mid / rate, seconds * each.rate.mid)
        decisions[each] = decide(each, each.rate, limits)
    return JudgedCause(decisions, ceiling, seconds * rate, size_bytes)


@cached_weakly
def causes_of(job: Job) -> list[JudgedCause]:
    """Return every growing account of the job, grouped by cause and decided."""
    groups: dict[Hashable, list[Account]] = defaultdict(list)
    for account in accounts_of(job):
        is_over = is_bounded_by_its_life(job, account.process) and not account.carried_s
        groups[account.cause, is_over].append(account)
    return [judge(job, accounts) for accounts in groups.values()]


def growing_accounts(job: Job) -> list[Account]:
    return [account for cause in causes_of(job) for account in cause.accounts]
