"""Writes a finding for each cause of growth that `diagnose.judge` has decided on.

A cause is a set of accounts that grow for one reason, and an account is one owner's part of a
process's memory. Each module here words one kind of account. None of them decides whether the
growth is a problem.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from memwhy.diagnose.accounting.holders import is_tensor_bookkeeping, key_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.accounts.account import Account, Cap
from memwhy.diagnose.decide import State
from memwhy.diagnose.findings.gpu import gpu_cache, gpu_growth
from memwhy.diagnose.findings.growth import (
    bounded,
    children,
    copy_on_write,
    fragmentation,
    leak,
    runtime_heap,
    shared,
    threads,
)
from memwhy.diagnose.findings.growth.common import doubt_phrase
from memwhy.diagnose.findings.holders import with_cure
from memwhy.diagnose.findings.next_steps import UNSETTLED, longer_run
from memwhy.diagnose.judge import JudgedCause, causes_of
from memwhy.model.report import Finding

_BUILDERS: dict[Kind, Callable[[Job, JudgedCause], Finding]] = {
    Kind.TRACED: leak.traced_finding,
    Kind.HOLDER: leak.traced_finding,
    Kind.ONCE: leak.one_time_work_finding,
    Kind.UNEXPLAINED: leak.unexplained_finding,
    Kind.RUNTIME: runtime_heap.heap_finding,
    Kind.FREE_HEAP: fragmentation.free_space_finding,
    Kind.FREE_ARENAS: fragmentation.free_space_finding,
    Kind.STACKS: threads.stacks_finding,
    Kind.PROCESSES: children.children_finding,
    Kind.SEGMENTS: shared.segments_finding,
    Kind.SHARED: shared.mappings_finding,
    Kind.COPIED: copy_on_write.copies_finding,
}


def _is_filling(account: Account) -> bool:
    """True if the account has a bound, unless that is a full container whose growth is slowing."""
    bound = account.bound
    is_full = bound and bound.cap is Cap.CAPACITY and not bound.room_bytes
    return bool(bound) and not (is_full and account.rate.is_slowing)


def _is_worth_reporting(cause: JudgedCause) -> bool:
    """True if the cause gets a finding here.

    Growth that slows to a ceiling, or has filled its container, gets a `levelled-off` note instead.
    """
    if cause.decision.state is State.BOUNDED:
        return any(
            _is_filling(each) and each.rate.total_growth >= NOISE_BYTES for each in cause.accounts
        )
    if cause.decision.state is State.HARMLESS:
        return any(
            each.rate.is_steady and each.is_repeated and each.has_firm_evidence
            for each in cause.accounts
        )
    return cause.decision.state > State.HARMLESS


def _with_limit(job: Job, cause: JudgedCause, finding: Finding) -> Finding:
    """Add the limit that the growth would reach first, and the time until then."""
    if not cause.ceiling or cause.decision.state is State.BOUNDED:
        return finding
    pace = sum(account.rate.pace for account in cause.accounts)
    seconds = None if job.recording.in_steps or pace <= 0 else cause.room_bytes / pace
    return replace(finding, limit=cause.ceiling.limit.id, seconds_to_limit=seconds)


def _with_decision(job: Job, cause: JudgedCause, finding: Finding) -> Finding:
    """Qualify the finding if the growth is harmless or in doubt. The cure is kept either way."""
    decision = cause.decision
    if decision.state is State.HARMLESS:
        advice = f"At this pace it does no harm for a long time. {finding.advice}"
        return replace(finding, advice=advice.strip())
    if not decision.doubt:
        return finding
    rate = max(cause.decisions, key=lambda account: cause.decisions[account].state).rate
    reason = doubt_phrase(job, decision.doubt, rate)
    advice = f"{finding.advice} {decision.doubt.advice.format(longer=longer_run(job))}"
    summary = f"{finding.summary.removesuffix('.')}, {reason}."
    return replace(finding, kind=UNSETTLED, summary=summary, advice=advice.strip())


def _is_covered_by(cause: JudgedCause, other: JudgedCause) -> bool:
    """True if `other` is a larger growth, at least as severe, that lists one of this cause's
    holders.

    That happens when this cause is a container's share of `other`, or when `other` is GPU memory
    and this cause is the host-side objects of the same tensors.
    """
    own_holders, other_holders = (
        {
            (account.process, key_of(holder))
            for account in each.accounts
            for holder in account.holders
        }
        for each in (cause, other)
    )
    first, other_first = cause.accounts[0], other.accounts[0]
    is_part = first.kind is Kind.HOLDER and other_first.kind is not Kind.HOLDER
    if first.memory != other_first.memory:
        is_part = other_first.memory == "gpu" and first.rate.mid < other_first.rate.mid
        own_holders |= (
            other_holders if any(map(is_tensor_bookkeeping, first.holders[:1])) else set()
        )
    return (
        is_part
        and bool(own_holders & other_holders)
        and other.decision.state >= cause.decision.state
    )


def _builder_for(cause: JudgedCause) -> Callable[[Job, JudgedCause], Finding]:
    """Return the function that words this kind of cause."""
    first = cause.accounts[0]
    if first.kind is Kind.GPU_CACHE:
        return gpu_cache.cache_finding
    if first.bound and cause.decision.state in (State.BOUNDED, State.OVER_LIMIT):
        return bounded.bounded_finding
    return (
        gpu_growth.leak_finding
        if first.memory == "gpu"
        else _BUILDERS.get(first.kind, bounded.bounded_finding)
    )


def find(job: Job) -> Iterator[Finding]:
    """Yield a finding, with its limit and cure, for each cause worth reporting."""
    reported = [*filter(_is_worth_reporting, causes_of(job))]
    for cause in (each for each in reported if not any(_is_covered_by(each, x) for x in reported)):
        finding = _builder_for(cause)(job, cause)
        finding = with_cure(job, _with_limit(job, cause, finding), cause.accounts[0].largest_sites)
        yield _with_decision(job, cause, finding)
