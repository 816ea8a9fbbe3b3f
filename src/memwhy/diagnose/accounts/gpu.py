"""What each process holds on a GPU, or a whole device where the driver hides that."""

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
# Above this share at the start, someone else may be using the device too.
IDLE_SHARE = 0.05
WHOLE_DEVICE = "the whole device"
_WHOSE = Doubt("and who holds that is hidden", "")


def in_use(series: Series) -> Series:
    """From the first memory that it got to the last."""
    times_s = series.start_s[series.high > 0]
    return series.between(times_s.min(initial=float("inf")), times_s.max(initial=0))


def _of_device(job: Job, gpu: Gpu) -> Iterator[Account]:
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
            doubt=None if was_idle else _WHOSE,
            members=tuple(suspects[1:]),
            gpu=gpu,
        )


def _until_near_the_end(process: Process, size: Series, work: Work, noise: float) -> Rate | None:
    """Where nothing shows when a process began to shut down, a level stretch at its end may be
    just that. It shows that growth is over only if it is longer than the growth was."""
    life = working_life(size)
    if not (process.has_ended and process.shutdown_s is None and life):
        return None
    top_s = last_rise_s(life, noise / 2)
    rate = estimate(life.between(life.start_s[0], top_s), work, noise)
    if rate and rate.is_steady and life.start_s[-1] - top_s < rate.lasted_s:
        return Rate.uneven(rate.total_growth, rate.onset_s, rate.end_s)
    return None


def rate_of(process: Process, size: Series, work: Work, noise: float = NOISE_BYTES) -> Rate | None:
    rate = estimate(size, work, noise)
    if not rate or rate.still_to_come is not None:
        return _until_near_the_end(process, size, work, noise) or rate
    return rate


def accounts(job: Job) -> Iterator[Account]:
    """Of what only the driver has a figure for. A share whose GPU is not known may be any."""
    split = {(share.process.id, share.gpu) for share in job.cuda_shares}
    for gpu in job.gpus:
        if is_hidden(gpu) and not gpu.held and all(gpu is not each for _, each in split):
            yield from _of_device(job, gpu)
        for id_, held in gpu.held.items():
            process, size = job.recording.processes[id_], in_use(held)
            is_split = not split.isdisjoint([(id_, gpu), (id_, None)])
            if not is_split and (rate := rate_of(process, size, job.work_of(process))):
                yield Account(process=process, kind=Kind.GPU, size=size, rate=rate, gpu=gpu)
