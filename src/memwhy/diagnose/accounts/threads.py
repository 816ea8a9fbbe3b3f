"""Builds the account for threads that pile up, with their touched stacks and their own heap."""

from dataclasses import replace

from memwhy.diagnose.accounting.attribution import Stretch, line_of, site_gains
from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.accounts.account import POOL_SWING, Account
from memwhy.diagnose.accounts.private import SECOND_SHARE
from memwhy.diagnose.estimate import Work, estimate
from memwhy.diagnose.series.floor import MIN_STEPS
from memwhy.model.recording import Process

_MAINS = ("main", "<module>")


def _by_count(process: Process, work: Work) -> Account | None:
    """Return an account from the count of threads, for when larger growth hides their stacks."""
    stacks, rate = process.detail.stacks, estimate(process.memory.threads, work, POOL_SWING)
    if not (
        rate and rate.is_steady and (gain_bytes := Stretch.of(rate).gain(stacks)) > NOISE_BYTES
    ):
        return None
    rate = rate.scaled(gain_bytes / rate.growth)
    return Account(process=process, kind=Kind.STACKS, size=stacks, rate=rate)


def _with_their_heap(stacks: Account, heap: Account) -> list[Account]:
    """Move the heap's growth into the threads' account, except for the main thread's own lines.

    Returns the threads' account, and then one for those lines if they are large enough.
    """
    makers = stacks.process.makers
    starts = {line_of(makers.sites[column]) for column in makers.columns("thread")}
    others = {
        site: size
        for site, size in heap.sites.items()
        if site.caller and line_of(site) not in starts
        if any(frame.function in _MAINS for frame in site.stack)
    }
    rest = heap.portion(sum(others.values()) / (sum(heap.sites.values()) or 1), others)
    whole = stacks.rate.mid + heap.rate.mid
    kept = [rest] if rest.rate.mid >= SECOND_SHARE * whole else []
    return [stacks.portion((whole - sum(x.rate.mid for x in kept)) / stacks.rate.mid, {}), *kept]


def with_threads(process: Process, work: Work, accounts: list[Account]) -> list[Account]:
    """Return a process's accounts, with one for piling threads added or completed.

    That account's `sites` are counts of the threads that each line started, and not bytes.
    """
    by_kind = {account.kind: account for account in accounts}
    stacks, heap = by_kind.get(Kind.STACKS), by_kind.get(Kind.TRACED)
    others = [account for account in accounts if account is not stacks]
    if stacks and heap and Stretch.of(stacks.rate).gain(process.memory.threads) >= MIN_STEPS:
        stacks, *rest = _with_their_heap(stacks, heap)
        others = [account for account in others if account is not heap] + rest
    if not (stacks := stacks or _by_count(process, work)):
        return accounts
    started = site_gains(process.makers, process.makers.columns("thread"), Stretch.of(stacks.rate))
    return [*others, replace(stacks, sites=started.sites or started.passing)]
