"""Finds the detection floor of a healthy job: the slowest steady leak that would have shown.

It is found by trial. A synthetic leak is added to what was recorded, and made faster until the
accounts that are built from the result are no longer judged healthy.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import NamedTuple

import numpy as np

from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounting.holders import RecordedWalk, walks_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import FREE_HEAP, Kind, ledger_of
from memwhy.diagnose.accounting.lifetimes import is_bounded_by_its_life, is_recycled
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.accounting.service_life import is_server
from memwhy.diagnose.accounts import brief, gpu, of_private_memory, promotion, runtime_heaps
from memwhy.diagnose.accounts.account import COUNTED_S, Account, Evidence
from memwhy.diagnose.accounts.bounds import with_declared_bound
from memwhy.diagnose.accounts.private import has_other_malloc
from memwhy.diagnose.decide import FAR_HORIZON_FACTOR, NEAR_HORIZON_FACTOR, State, horizon_s
from memwhy.diagnose.estimate import estimate
from memwhy.diagnose.judge import judge, limits_on
from memwhy.diagnose.series.floor import MIN_STEPS, MINOR_SHARE, deepest_fall
from memwhy.diagnose.series.phases import working_life
from memwhy.diagnose.series.rate import Rate
from memwhy.diagnose.series.trend import WINDOWS
from memwhy.holder import CENSUS_GAUGE
from memwhy.model.gauges import Census
from memwhy.model.recording import Process
from memwhy.model.series import POLL_SKEW_S, Series
from memwhy.units import DAY_S

# The first trial's leak is just fast enough to matter, and each next one this many times as fast.
FIRST_FACTOR, STEP_FACTOR = 1.01, 1.5


class DetectionFloor(NamedTuple):
    """A detection floor, and the length of evidence that it rests on."""

    rate: float  # in bytes a second, or a step
    span_s: float  # a run that is N times as long as this has a floor N times as low


class _LeakTarget(NamedTuple):
    """A place where a leak could be: a process's heap, a runtime's heap or a GPU."""

    account: Account  # the account that the leak would be part of
    noise_bytes: float
    # Builds the accounts with a leak of this rate added.
    with_leak: Callable[[float], list[Account]]


def _has_suspect(process: Process, walk: RecordedWalk) -> bool:
    """Whether a walk's holders with no capacity would double the process in a day."""
    rate = sum(each.rate for each in walk.holders if each.capacity is None)
    return rate * DAY_S >= process.peak_rss_bytes


def _fell_within_one_request(census: Census) -> bool:
    """Whether the last censuses came close together, while much temporary data was alive.

    A holder is named only if it gains between each two. One large request can take up all the time
    between two of them, and a leak of the other requests then gains nothing.
    """
    is_close = np.ptp(census.start_s[-MIN_STEPS:]) < COUNTED_S
    return bool(is_close and deepest_fall(census.live.low[-MIN_STEPS:]) > NOISE_BYTES)


def _is_counted(job: Job, process: Process) -> bool:
    """Whether censuses of the whole heap would have found a growing container or lost blocks.

    The censuses must be recent, must have come after start-up and after any large rise, and must
    have left no growth unexplained. They cannot see into a runtime's heap, a library's pool or
    another malloc.
    """
    census, ledger = process.gauge(CENSUS_GAUGE, Census), ledger_of(process)
    pools = (size.peak for part, size in ledger.claims.items() if part.kind is Kind.POOL)
    if not census.conclusive.at(np.inf) or ledger.heaps or any(pools) or has_other_malloc(process):
        return False
    first_s, last_s = float(census.start_s[-MIN_STEPS:][0]), float(census.end_s[-1])
    is_late = process.end_s - last_s < WINDOWS[0] * (process.end_s - process.start_s)
    since = Stretch(first_s, process.end_s, MINOR_SHARE * (process.end_s - first_s))
    latest = (walk for walk in walks_of(process)[-1:] if walk.answered_s + POLL_SKEW_S >= last_s)
    return (
        is_late
        and first_s > job.work_of(process).start_s
        and since.gain(working_life(process.private)) < NOISE_BYTES
        and not _fell_within_one_request(census)
        and not any(_has_suspect(process, walk) for walk in latest)
    )


def _with_leak_in_process(job: Job, process: Process, rate: float) -> list[Account]:
    """Return a process's accounts with a leak of `rate` added to its anonymous memory.

    The leak has no samples and no holder, which is the hardest kind to see. In an untraced process
    it first fills the free heap, and so shows only after that.
    """
    memory, free = process.memory, ledger_of(process).claims.get(FREE_HEAP, Series())
    unseen_bytes = 0 if process.traced else free.at(process.end_s)
    sizes = (rate * (memory.start_s - memory.start_s[0]) - unseen_bytes).clip(0)
    leaked = np.outer(sizes, np.array(memory.names) == "anonymous")
    memory = replace(memory, low=memory.low + leaked, high=memory.high + leaked)
    accounts = of_private_memory(job, replace(process, memory=memory))
    return [with_declared_bound(job, account) for account in accounts]


def _with_leak_in_series(
    job: Job, account: Account, noise_bytes: float, rate: float
) -> list[Account]:
    """Return the account with a leak of `rate` added to its series, if that shows as growth."""
    leaked = rate * (account.size.start_s - account.process.start_s)
    size = replace(account.size, low=account.size.low + leaked, high=account.size.high + leaked)
    found = estimate(size, job.work_of(account.process), noise_bytes)
    return [replace(account, size=size, rate=found)] if found else []


def _leak_targets(job: Job, process: Process) -> Iterator[_LeakTarget]:
    """Yield each place in a process where a leak could be."""

    def of_series(noise_bytes: float, account: Account) -> _LeakTarget:
        return _LeakTarget(
            account, noise_bytes, partial(_with_leak_in_series, job, account, noise_bytes)
        )

    whole_life = Rate.uneven(1, process.start_s, process.end_s + POLL_SKEW_S)
    account = Account(process=process, kind=Kind.UNEXPLAINED, size=process.private, rate=whole_life)
    if _is_counted(job, process):
        no_entries = Series.of_points(process.memory.start_s, 0 * process.memory.start_s)
        yield of_series(1, replace(account, size=no_entries, evidence=Evidence.COUNTS))
    elif process.private:
        yield _LeakTarget(account, NOISE_BYTES, partial(_with_leak_in_process, job, process))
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


def _shown_rate(job: Job, target: _LeakTarget, rate: float) -> float:
    """Return the growth that would be flagged with this leak added, or 0.

    The result includes any drift that was already there, which may be a real leak just below the
    floor.
    """
    found = target.with_leak(rate)
    return sum(x.rate.mid for x in found if judge(job, [x]).decision.state >= State.UNSETTLED)


def _slowest_shown_rate(job: Job, target: _LeakTarget, rate: float, max_rate: float) -> float:
    """Return the slowest leak that would be flagged, searching from `rate` up to `max_rate`.

    A faster leak may be charged to a different account and be missed, so twice the rate must show
    too.
    """
    while rate < max_rate:
        if (shown := _shown_rate(job, target, rate)) and _shown_rate(job, target, 2 * rate):
            return max(rate, shown)
        rate *= STEP_FACTOR
    return rate


def _floor(job: Job, target: _LeakTarget, known_floor: DetectionFloor) -> DetectionFloor:
    """Return the floor for one place, or `known_floor` if that is higher.

    A process with too few readings for a curve is judged by its peak alone.
    """
    account = target.account
    cause, life_s = judge(job, [account]), account.rate.lasted_s
    limits = limits_on(job, account, cause.size_bytes, cause.room_bytes)
    ahead_s = max(horizon_s(account, account.rate, limits), life_s)
    harmful_rate = min(limits.size_bytes, limits.room_bytes) / ahead_s
    rate = max(known_floor.rate, FIRST_FACTOR * max(harmful_rate, target.noise_bytes / life_s))
    if brief.has_curve(job, account.process):
        max_rate = NEAR_HORIZON_FACTOR * max(cause.size_bytes, brief.MIN_BYTES) / life_s
        rate = _slowest_shown_rate(job, target, rate, max_rate)
    else:
        rate = max(rate, brief.MIN_BYTES / life_s)
    return (
        DetectionFloor(rate, max(ahead_s / FAR_HORIZON_FACTOR, life_s))
        if rate > known_floor.rate
        else known_floor
    )


def _was_at_work(process: Process) -> bool:
    """Whether the process used CPU in the later half of its life. A waiting shell cannot leak."""
    cpu_ms = process.memory.cpu_ms
    return not cpu_ms or cpu_ms.peak > cpu_ms.at((process.start_s + process.end_s) / 2)


def _hardest_to_see(job: Job) -> list[Process]:
    """Return, for each role, the long-lived process in which a leak would be hardest to see.

    That is one with no census if there is any, and of those the one whose size swings most.
    """

    def difficulty(process: Process) -> tuple[bool, float]:
        return not _is_counted(job, process), float(np.abs(np.diff(process.private.low)).sum())

    least_s = MINOR_SHARE * job.recording.duration_s
    lasting = [
        process
        for process in job.processes
        if process.end_s - process.start_s >= least_s and not is_bounded_by_its_life(job, process)
    ]
    chosen = [*filter(_was_at_work, lasting)] or lasting or job.processes
    return list({process.group: process for process in sorted(chosen, key=difficulty)}.values())


def _floor_of_recycled(workers: Sequence[Process]) -> float:
    """Return the floor for a server's workers that are recycled before a curve can show a leak.

    Only a holder can show one. If no worker had a conclusive census, or a holder was found and is
    not proven yet, a leak could take a worker's whole size within its life.
    """
    counted = [each for each in workers if each.gauge(CENSUS_GAUGE, Census).conclusive.peak]
    latest = ((each, walk) for each in counted[-MIN_STEPS:] for walk in walks_of(each))
    if counted and not any(starmap(_has_suspect, latest)):
        return 0
    return min(x.peak_rss_bytes / max(POLL_SKEW_S, x.end_s - x.start_s) for x in workers)


def detection_floor(job: Job) -> DetectionFloor:
    """Return the job's floor, which is the highest among its roles and kinds of memory."""
    duration_s = max(job.recording.duration_s, POLL_SKEW_S)
    roles = (
        [each for each in group if is_server(each) and is_recycled(job, each)]
        for group in job.groups.values()
        if not job.ends_by_itself
    )
    floor = DetectionFloor(max(map(_floor_of_recycled, filter(None, roles)), default=0), duration_s)
    for process in _hardest_to_see(job):
        for target in _leak_targets(job, process):
            floor = _floor(job, target, floor)
    return floor if floor.rate else DetectionFloor(brief.MIN_BYTES / duration_s, duration_s)
