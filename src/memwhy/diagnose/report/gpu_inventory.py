"""Builds the report's list of GPUs, their blind spots, and how many more processes would fit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from memwhy.diagnose.accounting.composition import settled_s
from memwhy.diagnose.accounting.gpu_visibility import is_hidden
from memwhy.diagnose.accounting.job import Job
from memwhy.model.gpu import UNSEEN, Gpu
from memwhy.model.recording import Process
from memwhy.model.report import BlindSpot, GpuOutsider, ReportedGpu
from memwhy.model.series import median
from memwhy.units import format_size, format_time

# A blind spot lists at most this many processes or GPUs.
SHOWN_ITEMS = 4


def reported_gpu(gpu: Gpu) -> ReportedGpu:
    """Return the GPU's entry. A process whose figure the driver withholds has None for its size."""
    unknown = dict.fromkeys(gpu.opened if is_hidden(gpu) else ())
    return ReportedGpu(
        host=gpu.host,
        uuid=gpu.uuid,
        name=gpu.name,
        label=gpu.label,
        total_bytes=gpu.total_bytes,
        peak_bytes=int(gpu.used.peak) if len(gpu.used) else None,
        processes=unknown | {id_: int(held.peak) for id_, held in gpu.held.items()},
        opened=dict(gpu.opened),
        outsiders=tuple(
            GpuOutsider(outsider.pid, outsider.name, outsider.size_bytes)
            for outsider in gpu.outsiders
        ),
    )


def _openers_clause(job: Job, gpu: Gpu) -> str:
    """Return a clause that lists who opened the GPU and when, or "" if no one did."""
    by_time = sorted(gpu.opened.items(), key=lambda item: item[1])
    names = [
        f"{job.recording.processes[id_].label} at {format_time(time_s)}"
        for id_, time_s in by_time[:SHOWN_ITEMS]
    ]
    more = f" and {len(by_time) - len(names)} more" if len(by_time) > len(names) else ""
    return f"; it was opened by {', '.join(names)}{more}" if names else ""


def blind_spots(job: Job) -> Iterator[BlindSpot]:
    """Yield blind spots for GPU memory with no visible owner, and for GPUs known only in total."""
    unseen = [
        f"{format_size(each.size_bytes)} of {gpu.label}"
        for gpu in job.gpus
        for each in gpu.outsiders
        if each.pid is None and gpu.opened and not is_hidden(gpu)
    ]
    if unseen:
        yield BlindSpot(
            f"Up to {', '.join(unseen[:SHOWN_ITEMS])} belongs to {UNSEEN}: a process in another "
            "container, or managed memory, which the driver charges to nobody.",
            "Run `nvidia-smi` on the host, or use `docker run --pid=host`, to see each process.",
        )
    by_openings = defaultdict(list)
    for gpu in filter(is_hidden, job.gpus):
        by_openings[gpu.host, frozenset(gpu.opened)].append(gpu)
    for gpus in by_openings.values():
        yield BlindSpot(
            f"Only the total is known for {', '.join(gpu.label for gpu in gpus)}, as the driver "
            "withholds each process's figure or gives pids from another namespace"
            f"{_openers_clause(job, gpus[0])}.",
            "In a container, `docker run --pid=host` or `hostPID: true` shows each process. "
            "Under WSL the figures do not exist.",
        )


def marginal_gpu_bytes(job: Job, processes: Sequence[Process]) -> dict[Gpu, float]:
    """Return what one more process like these would take, on each GPU that they use."""
    costs = {}
    for gpu in job.gpus:
        sizes = [
            gpu.held[process.id].at(settled_s(process)) or gpu.held[process.id].peak
            for process in processes
            if process.id in gpu.held
        ]
        if any(sizes):
            costs[gpu] = median(sizes)
    return costs


def more_that_fit(processes: Sequence[Process], costs: dict[Gpu, float]) -> int | None:
    """Return how many more such processes would fit on the GPUs, or None if that is unknown.

    A new one needs room on every GPU if each of these uses them all, and otherwise on any one.
    """
    fits = []
    for gpu, cost_bytes in costs.items():
        users = [process for process in processes if process.id in gpu.held]
        if len(gpu.free) and cost_bytes:
            fits.append(int(min(gpu.free.at(settled_s(user)) for user in users) // cost_bytes))
    use_all = all(process.id in gpu.held for gpu in costs for process in processes)
    return (min(fits) if use_all else sum(fits)) if fits else None
