"""The detection floor: the slowest steady leak that would have shown.

It is found by trial. A leak is added to each recorded series, and made faster until `estimate` and
`decide` no longer pass it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from memwhy.diagnose.accounting.holders import walks_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import FREE_HEAP, Kind, ledger_of
from memwhy.diagnose.accounting.lifetimes import is_bounded_by_its_life
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.accounts import brief, gpu, runtime_heaps
from memwhy.diagnose.accounts.account import Account, Evidence
from memwhy.diagnose.decide import FAR_REACH, NEAR_REACH, State, horizon_s
from memwhy.diagnose.estimate import estimate
from memwhy.diagnose.judge import judge, limits_on
from memwhy.diagnose.series.floor import MINOR_SHARE
from memwhy.diagnose.series.rate import Rate
from memwhy.diagnose.series.trend import WINDOWS
from memwhy.holder import CENSUS_GAUGE
from memwhy.model.gauges import Census
from memwhy.model.recording import Process
from memwhy.model.series import LOOK_S, Series

# Each trial's leak is this many times as fast as the one before.
STEP_FACTOR = 1.5
# The first is just fast enough to matter, and to stand out from the noise.
FIRST_FACTOR = 1.01


class Floor(NamedTuple):
    rate: float  # in bytes a second, or a step
    span_s: float  # a run that is many times as long as this has a floor that many times as low


class _Subject(NamedTuple):
    """A series in which a leak could lie, as the account that it would make."""

    account: Account
    noise_bytes: float
    slack_bytes: float = 0  # that a leak could take before the series shows it


def _is_counted(process: Process) -> bool:
    """Whether a census, after its start, of its whole heap would have found a container or blocks that gain."""
    conclusive = process.gauge(CENSUS_GAUGE, Census).conclusive
    ledger, life_s = ledger_of(process), process.end_s - process.start_s
    counted_s = conclusive.end_s[conclusive.high > 0].max(initial=0) - process.start_s
    pools = (size.peak for part, size in ledger.claims.items() if part.kind is Kind.POOL)
    is_readable = not (ledger.heaps or any(pools) or "foreign-malloc" in process.gaps)
    is_unsure = any(
        x.state == "unsure" for walk in walks_of(process)[-1:] for x in walk.holders[:1]
    )
    return life_s - counted_s < WINDOWS[0] * life_s and is_readable and not is_unsure


def _subjects(job: Job, process: Process) -> Iterator[_Subject]:
    whole_life = Rate.uneven(1, process.start_s, process.end_s + LOOK_S)
    account = Account(process=process, kind=Kind.UNEXPLAINED, size=process.private, rate=whole_life)
    if _is_counted(process):
        size = Series.of_points(process.memory.start_s, 0 * process.memory.start_s)
        yield _Subject(replace(account, size=size, evidence=Evidence.COUNTS), 1)
    elif process.private:
        # With no samples, a leak that fills free heap shows nowhere.
        free = ledger_of(process).claims.get(FREE_HEAP, Series())
        yield _Subject(account, NOISE_BYTES, free.at(process.end_s) * (not process.traced))
    for heap in runtime_heaps.judged_heaps(process):
        size = runtime_heaps.live_of(heap)
        own = replace(account, kind=Kind.RUNTIME, owner=heap.name, size=size)
        yield _Subject(own, runtime_heaps.NOISE_BYTES)
    for device in (each for each in job.gpus if process.id in each.held):
        size = gpu.in_use(device.held[process.id])
        yield _Subject(replace(account, kind=Kind.GPU, size=size, gpu=device), gpu.NOISE_BYTES)


def _shows(job: Job, subject: _Subject, bytes_per_second: float) -> bool:
    account, size = subject.account, subject.account.size
    leaked = (bytes_per_second * (size.start_s - size.start_s[0]) - subject.slack_bytes).clip(0)
    size = replace(size, low=size.low + leaked, high=size.high + leaked)
    rate = estimate(size, job.work_of(account.process), subject.noise_bytes)
    cause = rate and judge(job, [replace(account, size=size, rate=rate)])
    return bool(cause and cause.decision.state >= State.UNSETTLED)


def _floor(job: Job, subject: _Subject, least: Floor) -> Floor:
    """At least `least`. A series that is too short for any leak to show in it has only its peak."""
    account = subject.account
    cause, life_s = judge(job, [account]), account.rate.lasted_s
    limits = limits_on(job, account, cause.size_bytes, cause.room_bytes)
    ahead_s = max(horizon_s(account, account.rate, limits), life_s)
    mattering = FIRST_FACTOR * min(limits.size_bytes, limits.room_bytes) / ahead_s
    rate = max(least.rate, mattering, FIRST_FACTOR * subject.noise_bytes / life_s)
    if brief.has_curve(job, account.process):
        most = NEAR_REACH * max(cause.size_bytes, brief.LEAST_BYTES) / life_s
        while account.size and rate < most and not _shows(job, subject, rate):
            rate *= STEP_FACTOR
    else:
        rate = max(rate, brief.LEAST_BYTES / life_s)
    return Floor(rate, max(ahead_s / FAR_REACH, life_s)) if rate > least.rate else least


def _was_at_work(process: Process) -> bool:
    """A shell that waits for its child can leak nothing."""
    cpu_ms = process.memory.cpu_ms
    return not cpu_ms or cpu_ms.peak > cpu_ms.at((process.start_s + process.end_s) / 2)


def detection_floor(job: Job) -> Floor:
    """That of whichever of the job's lasting processes hides most."""
    least_s = MINOR_SHARE * job.recording.duration_s
    lasting = [
        process
        for process in job.processes
        if process.end_s - process.start_s >= least_s and not is_bounded_by_its_life(job, process)
    ]
    duration_s = max(job.recording.duration_s, LOOK_S)
    floor = Floor(0, duration_s)
    for process in [*filter(_was_at_work, lasting)] or lasting or job.processes:
        for subject in _subjects(job, process):
            floor = _floor(job, subject, floor)
    return floor if floor.rate else Floor(brief.LEAST_BYTES / duration_s, duration_s)
