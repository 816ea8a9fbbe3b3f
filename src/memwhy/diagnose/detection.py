"""The detection floor: the slowest steady leak that would have shown.

It is found by trial. A leak is added to what was recorded, and made faster until the accounts that
are built from that are no longer passed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounting.holders import Walk, walks_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import FREE_HEAP, Kind, ledger_of
from memwhy.diagnose.accounting.lifetimes import is_bounded_by_its_life, is_recycled
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.accounting.service_life import is_server
from memwhy.diagnose.accounts import brief, gpu, of_private_memory, promotion, runtime_heaps
from memwhy.diagnose.accounts.account import Account, Evidence
from memwhy.diagnose.accounts.bounds import with_declared_bound
from memwhy.diagnose.accounts.private import has_other_malloc
from memwhy.diagnose.decide import FAR_REACH, NEAR_REACH, State, horizon_s
from memwhy.diagnose.estimate import estimate
from memwhy.diagnose.judge import judge, limits_on
from memwhy.diagnose.series.floor import LEAST_STEPS, MINOR_SHARE
from memwhy.diagnose.series.rate import Rate
from memwhy.diagnose.series.trend import WINDOWS
from memwhy.holder import CENSUS_GAUGE
from memwhy.model.gauges import Census
from memwhy.model.recording import Process
from memwhy.model.series import LOOK_S, Series
from memwhy.units import DAY_S

# The first trial's leak is just fast enough to matter, and each next one this many times as fast.
FIRST_FACTOR, STEP_FACTOR = 1.01, 1.5


class Floor(NamedTuple):
    rate: float  # in bytes a second, or a step
    span_s: float  # a run that is many times as long as this has a floor that many times as low


class _Subject(NamedTuple):
    """Somewhere a leak could lie."""

    account: Account  # that it would be part of
    noise_bytes: float
    with_leak: Callable[[float], list[Account]]  # the accounts that one of this rate would give


def _unbounded_rate(walk: Walk) -> float:
    return sum(each.rate for each in walk.holders if each.capacity is None)


def _is_counted(process: Process) -> bool:
    """Whether censuses of its whole heap would have found a container or blocks that gain. They
    must have come after any large rise, and have left no growth unexplained."""
    census, ledger = process.gauge(CENSUS_GAUGE, Census).conclusive, ledger_of(process)
    pools = (size.peak for part, size in ledger.claims.items() if part.kind is Kind.POOL)
    if not census.at(np.inf) or ledger.heaps or any(pools) or has_other_malloc(process):
        return False
    first_s, last_s = float(census.start_s[-LEAST_STEPS:][0]), float(census.end_s[-1])
    is_late = process.end_s - last_s < WINDOWS[0] * (process.end_s - process.start_s)
    since = Stretch(first_s, process.end_s, MINOR_SHARE * (process.end_s - first_s))
    latest = (walk for walk in walks_of(process)[-1:] if walk.answered_s + LOOK_S >= last_s)
    return (
        is_late
        and since.gain(process.private) < NOISE_BYTES
        and sum(map(_unbounded_rate, latest)) * DAY_S < process.peak_rss_bytes
    )


def _in_process(job: Job, process: Process, rate: float) -> list[Account]:
    """The leak has no samples and no holder, which is the hardest kind to see. If the process has
    none either, a leak first fills its free heap."""
    memory, free = process.memory, ledger_of(process).claims.get(FREE_HEAP, Series())
    unseen_bytes = 0 if process.traced else free.at(process.end_s)
    sizes = (rate * (memory.start_s - memory.start_s[0]) - unseen_bytes).clip(0)
    leaked = np.outer(sizes, np.array(memory.names) == "anonymous")
    memory = replace(memory, low=memory.low + leaked, high=memory.high + leaked)
    accounts = of_private_memory(job, replace(process, memory=memory))
    return [with_declared_bound(job, account) for account in accounts]


def _in_series(job: Job, account: Account, noise_bytes: float, rate: float) -> list[Account]:
    leaked = rate * (account.size.start_s - account.process.start_s)
    size = replace(account.size, low=account.size.low + leaked, high=account.size.high + leaked)
    found = estimate(size, job.work_of(account.process), noise_bytes)
    return [replace(account, size=size, rate=found)] if found else []


def _subjects(job: Job, process: Process) -> Iterator[_Subject]:
    def of_series(noise_bytes: float, account: Account) -> _Subject:
        return _Subject(account, noise_bytes, partial(_in_series, job, account, noise_bytes))

    whole_life = Rate.uneven(1, process.start_s, process.end_s + LOOK_S)
    account = Account(process=process, kind=Kind.UNEXPLAINED, size=process.private, rate=whole_life)
    if _is_counted(process):
        no_entries = Series.of_points(process.memory.start_s, 0 * process.memory.start_s)
        yield of_series(1, replace(account, size=no_entries, evidence=Evidence.COUNTS))
    elif process.private:
        yield _Subject(account, NOISE_BYTES, partial(_in_process, job, process))
    for heap in runtime_heaps.judged_heaps(process):
        own = replace(account, kind=Kind.RUNTIME, owner=heap.name, size=runtime_heaps.live_of(heap))
        yield of_series(promotion.unseen_bytes(heap), own)
    counted = [x for x in job.cuda_shares if x.process is process and x.device.framework]
    for device in (each for each in job.gpus if process.id in each.held and not counted):
        own = replace(account, kind=Kind.GPU, size=gpu.in_use(device.held[process.id]), gpu=device)
        yield of_series(gpu.NOISE_BYTES, own)
    for share in counted:
        own = replace(account, kind=Kind.GPU, size=share.usage.least, gpu=share.gpu, cuda=share)
        yield of_series(NOISE_BYTES, own)


def _shown_rate(job: Job, subject: _Subject, rate: float) -> float:
    """The growth that shows once this leak is added, or 0. It has any drift in it that was already
    there, which may be a leak just below the floor."""
    found = subject.with_leak(rate)
    return sum(x.rate.mid for x in found if judge(job, [x]).decision.state >= State.UNSETTLED)


def _least_shown_rate(job: Job, subject: _Subject, rate: float, most: float) -> float:
    """A faster leak may be charged to another account than a slower one, so both are tried."""
    while rate < most:
        if (shown := _shown_rate(job, subject, rate)) and _shown_rate(job, subject, 2 * rate):
            return max(rate, shown)
        rate *= STEP_FACTOR
    return rate


def _floor(job: Job, subject: _Subject, least: Floor) -> Floor:
    """At least `least`. A process with too few readings for a curve has only its peak."""
    account = subject.account
    cause, life_s = judge(job, [account]), account.rate.lasted_s
    limits = limits_on(job, account, cause.size_bytes, cause.room_bytes)
    ahead_s = max(horizon_s(account, account.rate, limits), life_s)
    mattering = min(limits.size_bytes, limits.room_bytes) / ahead_s
    rate = max(least.rate, FIRST_FACTOR * max(mattering, subject.noise_bytes / life_s))
    if brief.has_curve(job, account.process):
        most = NEAR_REACH * max(cause.size_bytes, brief.LEAST_BYTES) / life_s
        rate = _least_shown_rate(job, subject, rate, most)
    else:
        rate = max(rate, brief.LEAST_BYTES / life_s)
    return Floor(rate, max(ahead_s / FAR_REACH, life_s)) if rate > least.rate else least


def _was_at_work(process: Process) -> bool:
    """A shell that waits for its child can leak nothing."""
    cpu_ms = process.memory.cpu_ms
    return not cpu_ms or cpu_ms.peak > cpu_ms.at((process.start_s + process.end_s) / 2)


def _hardest_to_see(job: Job) -> list[Process]:
    """Of each role's lasting processes, one that was not counted, and whose size swings most."""

    def obscurity(process: Process) -> tuple[bool, float]:
        return not _is_counted(process), float(np.abs(np.diff(process.private.low)).sum())

    least_s = MINOR_SHARE * job.recording.duration_s
    lasting = [
        process
        for process in job.processes
        if process.end_s - process.start_s >= least_s and not is_bounded_by_its_life(job, process)
    ]
    chosen = [*filter(_was_at_work, lasting)] or lasting or job.processes
    return list({process.group: process for process in sorted(chosen, key=obscurity)}.values())


def _in_recycled(workers: Sequence[Process]) -> float:
    """Only a holder shows a leak in a server's recycled workers, and one that was found may have
    yet to be proven. Where none was counted, a leak could take a worker's size in its life."""
    if not any(each.gauge(CENSUS_GAUGE, Census).conclusive.peak for each in workers):
        return min(each.peak_rss_bytes / max(LOOK_S, each.end_s - each.start_s) for each in workers)
    walks = (walk for each in workers for walk in walks_of(each))
    return LEAST_STEPS * max(map(_unbounded_rate, walks), default=0)


def detection_floor(job: Job) -> Floor:
    duration_s = max(job.recording.duration_s, LOOK_S)
    roles = (
        [each for each in group if is_server(each) and is_recycled(job, each)]
        for group in job.groups.values()
        if not job.ends_by_itself
    )
    floor = Floor(max(map(_in_recycled, filter(None, roles)), default=0), duration_s)
    for process in _hardest_to_see(job):
        for subject in _subjects(job, process):
            floor = _floor(job, subject, floor)
    return floor if floor.rate else Floor(brief.LEAST_BYTES / duration_s, duration_s)
