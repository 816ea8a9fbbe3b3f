"""Builds accounts from the GPU driver's figures: per process, or per device if those are hidden.

`tensors` does better where a process's own allocator could be read.
"""

from collections.abc import Iterator

from memwhy.diagnose.accounting.gpu_visibility import is_hidden, unclaimed
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounts.account import Account, Doubt
from memwhy.diagnose.estimate import Work, estimate
from memwhy.diagnose.series.phases import last_rise_s, working_life
from memwhy.diagnose.series.rate import Rate
from memwhy.model.gpu import Gpu
from memwhy.model.recording import Process
from memwhy.model.series import Series
from memwhy.units import MIB

# Drivers hand out memory in pieces of 2 MiB, and frameworks ask for 20 MiB at a time.
NOISE_BYTES = 16 * MIB
# If more than this share was in use at the start, someone else may be using the device too.
IDLE_SHARE = 0.05
WHOLE_DEVICE = "the whole device"
_HOLDER_HIDDEN = Doubt("and who holds that is hidden", "")


def in_use(series: Series) -> Series:
    """Cut a series to the time from its first nonzero reading to its last."""
    times_s = series.start_s[series.high > 0]
    return series.between(times_s.min(initial=float("inf")), times_s.max(initial=0))


def _device_accounts(job: Job, gpu: Gpu) -> Iterator[Account]:
    """Yield an account for a whole GPU that grows. It is in doubt unless the job had it alone."""
    size, users = unclaimed(gpu), [job.recording.processes[id_] for id_ in gpu.opened]
    roots = [
        each for each in job.hosts[gpu.host].processes if each.is_root and not gpu.shows_opening
    ]
    rate, suspects = estimate(size, Work(), NOISE_BYTES), users or roots
    if rate and rate.is_steady and suspects:
        is_alone = users and not (gpu.outsiders or gpu.hides_neighbours)
        was_idle = is_alone and gpu.used.low[0] < IDLE_SHARE * (gpu.total_bytes or 0)
        yield Account(
            process=suspects[0],
            kind=Kind.GPU,
            size=size,
            rate=rate,
            owner=WHOLE_DEVICE,
            doubt=None if was_idle else _HOLDER_HIDDEN,
            members=tuple(suspects[1:]),
            gpu=gpu,
        )


def _until_near_the_end(process: Process, size: Series, work: Work, noise: float) -> Rate | None:
    """Return uneven growth if steady growth levelled off only shortly before the process ended.

    Where no shutdown was seen, a level end may be just that. It shows that growth is over only if
    it lasted longer than the growth did.
    """
    life = working_life(size)
    if not (process.has_ended and process.shutdown_s is None and life):
        return None
    top_s = last_rise_s(life, noise / 2)
    rate = estimate(life.between(life.start_s[0], top_s), work, noise)
    if rate and rate.is_steady and life.start_s[-1] - top_s < rate.lasted_s:
        return Rate.uneven(rate.total_growth, rate.onset_s, rate.end_s)
    return None


def rate_of(process: Process, size: Series, work: Work, noise: float = NOISE_BYTES) -> Rate | None:
    """Estimate the growth of GPU memory, allowing for a level stretch during shutdown."""
    rate = estimate(size, work, noise)
    if not rate or rate.still_to_come is not None:
        return _until_near_the_end(process, size, work, noise) or rate
    return rate


def accounts(job: Job) -> Iterator[Account]:
    """Yield the accounts for GPU memory that only the driver has a figure for.

    A process with its own figures for an unidentified GPU is skipped on every GPU, as it may be
    any.
    """
    split = {(share.process.id, share.gpu) for share in job.cuda_shares}
    for gpu in job.gpus:
        if is_hidden(gpu) and not gpu.held and all(gpu is not each for _, each in split):
            yield from _device_accounts(job, gpu)
        for id_, held in gpu.held.items():
            process, size = job.recording.processes[id_], in_use(held)
            is_split = not split.isdisjoint([(id_, gpu), (id_, None)])
            if not is_split and (rate := rate_of(process, size, job.work_of(process))):
                yield Account(process=process, kind=Kind.GPU, size=size, rate=rate, gpu=gpu)
