"""Finds the limit that growing accounts reach first. Each limit counts memory in its own way."""

from collections.abc import Sequence

import numpy as np

from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounting.ledger import ledger_of
from memwhy.diagnose.accounting.limits import Ceiling
from memwhy.diagnose.accounts.account import Account
from memwhy.units import KIB

# glibc gives a block of this size a mapping of its own.
MAPPED_BLOCK_BYTES = 128 * KIB


def _takes_up(source: str, accounts: Sequence[Account], memory: str) -> bool:
    """Whether this growth uses up a limit on threads or on mappings.

    Such a limit's count may also be rising for some other cause, which must not be blamed on this
    one.
    """
    if source != "mappings" or memory != "heap":
        return memory == "stack" or (source == "mappings" and memory == "shared")
    sites = [site for account in accounts for site in account.sites]
    return not sites or any(
        site.kind not in ("block", "object") or (site.block_bytes or 0) >= MAPPED_BLOCK_BYTES
        for site in sites
    )


def _pace(ceiling: Ceiling, accounts: Sequence[Account], memory: str) -> float:
    """Return how fast the accounts use up a limit, in its own units a second. 0 if they do not."""
    limit = ceiling.limit
    if "gpu" in (memory, limit.source):
        return sum(x.rate.mid for x in accounts if x.gpu and x.gpu.limit_id == limit.id)
    accounts = [
        account
        for account in accounts
        if account.process.host == limit.host and limit.process in (None, account.process.id)
    ]
    if not accounts or ceiling.heap not in (None, memory):
        return 0
    rate = sum(account.rate.mid for account in accounts)
    if limit.source not in ("shm", "address-space") and limit.unit == "bytes":
        return rate * (ceiling.bound.counted_share if ceiling.bound else 1)
    if limit.unit != "bytes" and not _takes_up(limit.source, accounts, memory):
        return 0
    # These count something other than resident memory, so their own series gives the pace.
    stretch = Stretch.of(accounts[0].rate)
    own = stretch.steady_gain(ceiling.use) / (stretch.end_s - stretch.start_s)
    if limit.source == "shm":
        return min(own, rate) if memory == "shared" else 0
    return max(own, rate) if limit.source == "address-space" else own


def _untouched_bytes(account: Account, own: Ceiling) -> float:
    """Return how much more a runtime's heap can take before its own limit ends the process."""
    heaps = (heap for heap in ledger_of(account.process).heaps if heap.name == own.heap)
    is_hard = bool(own.bound and own.bound.death)
    return own.limit.value - sum(heap.resident.peak for heap in heaps) if is_hard else np.inf


def nearest(
    ceilings: Sequence[Ceiling], accounts: Sequence[Account]
) -> tuple[Ceiling, float] | None:
    """Return the limit that the accounts reach first, and the seconds until then, or None.

    The seconds count from the end of the evidence.
    """
    memory, end_s = accounts[0].memory, max(account.rate.end_s for account in accounts)
    by_host: dict[str, list[Account]] = {}
    for account in accounts:
        by_host.setdefault(account.process.host, []).append(account)
    # A runtime's heap stops at its own limit. A wider limit comes first only if it has less room
    # than the heap has yet to touch.
    own = {each.limit.process: each for each in ceilings if each.heap == memory}
    untouched_bytes = sum(
        _untouched_bytes(account, own[account.process.id]) if account.process.id in own else np.inf
        for account in accounts
    )
    reachable = [each for each in ceilings if each.heap or each.room_at(end_s) < untouched_bytes]
    paces = [(each, _pace(each, by_host.get(each.limit.host, ()), memory)) for each in reachable]
    times = [(ceiling, ceiling.room_at(end_s) / pace) for ceiling, pace in paces if pace > 0]
    return min(times, key=lambda pair: pair[1], default=None)
