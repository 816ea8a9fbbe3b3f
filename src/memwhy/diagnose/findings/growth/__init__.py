"""A decision in, words and a cure out. Nothing here judges."""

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
from memwhy.diagnose.findings.holders import with_cure
from memwhy.diagnose.findings.next_steps import UNSETTLED, longer_run
from memwhy.diagnose.judge import Cause, causes_of
from memwhy.model.report import Finding

_WORDS: dict[Kind, Callable[[Job, Cause], Finding]] = {
    Kind.TRACED: leak.of_lines,
    Kind.HOLDER: leak.of_lines,
    Kind.ONCE: leak.of_stages,
    Kind.UNEXPLAINED: leak.of_unexplained,
    Kind.RUNTIME: runtime_heap.of_heap,
    Kind.FREE_HEAP: fragmentation.of_free_space,
    Kind.FREE_ARENAS: fragmentation.of_free_space,
    Kind.STACKS: threads.of_stacks,
    Kind.PROCESSES: children.of_pile,
    Kind.SEGMENTS: shared.of_segments,
    Kind.SHARED: shared.of_mappings,
    Kind.COPIED: copy_on_write.of_copies,
}


def _is_measured(account: Account) -> bool:
    """Bytes that only walks found, in no container and not lost, are too little to go on."""
    is_counted = any(each.entries is not None or each.state == "lost" for each in account.holders)
    return is_counted or account.kind is not Kind.HOLDER


def _is_filling(account: Account) -> bool:
    bound = account.bound
    is_full = bound and bound.cap is Cap.CAPACITY and not bound.room_bytes
    return bool(bound) and not (is_full and account.rate.is_slowing)


def _is_worth_telling(cause: Cause) -> bool:
    """Growth that slows to a ceiling, or has filled its container, gets a `levelled-off` note."""
    if cause.decision.state is State.BOUNDED:
        return any(_is_filling(x) and x.rate.total_growth >= NOISE_BYTES for x in cause.accounts)
    if cause.decision.state is State.HARMLESS:
        return any(x.rate.is_steady and x.is_repeated and _is_measured(x) for x in cause.accounts)
    return cause.decision.state > State.HARMLESS


def _with_limit(job: Job, cause: Cause, finding: Finding) -> Finding:
    if not cause.ceiling or cause.decision.state is State.BOUNDED:
        return finding
    pace = sum(account.rate.pace for account in cause.accounts)
    seconds = None if job.recording.in_steps or pace <= 0 else cause.room_bytes / pace
    return replace(finding, limit=cause.ceiling.limit.id, seconds_to_limit=seconds)


def _with_decision(job: Job, cause: Cause, finding: Finding) -> Finding:
    """The cure stays, whatever the verdict."""
    decision = cause.decision
    if decision.state is State.HARMLESS:
        advice = f"At this pace it does no harm for a long time. {finding.advice}"
        return replace(finding, advice=advice.strip())
    if not decision.doubt:
        return finding
    rate = max(cause.decisions, key=lambda account: cause.decisions[account].state).rate
    reason = decision.doubt.reason.format(
        lasted=job.length(rate.lasted_s), idle=job.length(rate.idle_s)
    )
    advice = f"{finding.advice} {decision.doubt.advice.format(longer=longer_run(job))}"
    summary = f"{finding.summary.removesuffix('.')}, {reason}."
    return replace(finding, kind=UNSETTLED, summary=summary, advice=advice.strip())


def _is_named_in(cause: Cause, other: Cause) -> bool:
    """Whether a holder is listed in a larger growth that is at least as bad: as a counted part of
    it, or as what keeps tensors on a GPU, whose objects are on the host."""
    own, others = (
        {(x.process, key_of(h)) for x in c.accounts for h in x.holders} for c in (cause, other)
    )
    first, theirs = cause.accounts[0], other.accounts[0]
    is_part = first.kind is Kind.HOLDER and theirs.kind is not Kind.HOLDER
    if first.memory != theirs.memory:
        is_part = theirs.memory == "gpu" and first.rate.mid < theirs.rate.mid
        own |= others if any(map(is_tensor_bookkeeping, first.holders[:1])) else set()
    return is_part and bool(own & others) and other.decision.state >= cause.decision.state


def _words_for(cause: Cause) -> Callable[[Job, Cause], Finding]:
    first = cause.accounts[0]
    if first.kind is Kind.GPU_CACHE:
        return gpu_cache.of_cache
    if first.bound and cause.decision.state in (State.BOUNDED, State.OVER_LIMIT):
        return bounded.of_bound
    return gpu_growth.of_gpu if first.memory == "gpu" else _WORDS.get(first.kind, bounded.of_bound)


def find(job: Job) -> Iterator[Finding]:
    told = [*filter(_is_worth_telling, causes_of(job))]
    for cause in (each for each in told if not any(_is_named_in(each, x) for x in told)):
        finding = _words_for(cause)(job, cause)
        finding = with_cure(job, _with_limit(job, cause, finding), cause.accounts[0].largest_sites)
        yield _with_decision(job, cause, finding)
