"""`gpu-hoarding`: one process holds most of a GPU, and one that comes later is left with little."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings.gpu.gpu_cures import cure_for
from memwhy.model.gpu import Gpu, Outsider
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.units import format_size, format_time

MOST_SHARE = 0.5
# A process that does not fail is starved only if the device is this full while it is there...
FULL_SHARE = 0.9
# ...and it has under this share of what the holder has.
LITTLE_SHARE = 1 / 3
# A failure is laid to the GPU only if the process was there this shortly before.
NEAR_S = 5
# The recorder takes this long to be sure that a process is not the job's.
SETTLING_S = 2
FOR_OUTSIDERS = "End that process if it is yours, or pick a free GPU with CUDA_VISIBLE_DEVICES."
FOR_UNSEEN = "Find it with `nvidia-smi` on the host, or pick a free GPU with CUDA_VISIBLE_DEVICES."
_ORDERLY_SIGNALS = (1, 2, 9, 13, 15)


@dataclass(frozen=True)
class _Starved:
    gpu: Gpu
    process: Process
    holder: Process | Outsider
    holder_bytes: float
    taken_s: float
    has_failed: bool
    is_measured: bool = True


def _has_failed(process: Process) -> bool:
    return bool(process.status) and process.signal not in _ORDERLY_SIGNALS


def _times_there(gpu: Gpu, process: Process) -> np.ndarray:
    own = gpu.held.get(process.id)
    if own and own.peak:
        return own.start_s[own.high > 0]
    return np.linspace(gpu.opened.get(process.id, process.start_s), process.end_s, 9)


def _is_served_elsewhere(job: Job, gpu: Gpu, process: Process, room_bytes: float) -> bool:
    """Ranks leave a small context on GPU 0, and work on their own."""
    others = (each for each in job.host_of(process).gpus if each is not gpu)
    return any(
        (own := other.held.get(process.id))
        and own.peak
        and own.peak + other.free.at(float(own.start_s[np.argmax(own.high)])) > 2 * room_bytes
        for other in others
    )


def _holder(job: Job, gpu: Gpu, process: Process, time_s: float) -> _Starved | None:
    most_bytes, has_failed = MOST_SHARE * (gpu.total_bytes or 0), _has_failed(process)
    for id_, held in gpu.held.items():
        holder = job.recording.processes[id_]
        is_there = held.start_s[0] <= time_s <= holder.end_s + 0.1
        if holder is not process and is_there and held.at(time_s) > most_bytes:
            taken_s = float(held.start_s[np.argmax(held.high > most_bytes)])
            return _Starved(gpu, process, holder, held.at(time_s), taken_s, has_failed)
    for outsider in gpu.outsiders:
        size_bytes = min(
            outsider.size_bytes * 1.1,
            gpu.outside.between(time_s - 1, time_s + SETTLING_S).peak or gpu.outside.at(time_s),
        )
        if outsider.since_s <= time_s and outsider.size_bytes > most_bytes < size_bytes:
            return _Starved(gpu, process, outsider, size_bytes, outsider.since_s, has_failed)
    return None


def _likely_holder(job: Job, gpu: Gpu, process: Process, time_s: float) -> _Starved | None:
    """Without figures for each process: the only one that had the device open as it filled."""
    most_bytes = MOST_SHARE * (gpu.total_bytes or 0)
    is_filled = gpu.used.high - gpu.used.low[0] > most_bytes
    taken_s = float(gpu.used.start_s[np.argmax(is_filled)])
    present = [id_ for id_, opened_s in gpu.opened.items() if opened_s <= taken_s + 0.5]
    if not is_filled.any() or len(present) != 1 or present[0] in (*gpu.held, process.id):
        return None
    holder, size_bytes = job.recording.processes[present[0]], gpu.used.at(taken_s + 1)
    if not taken_s < time_s <= holder.end_s:
        return None
    return _Starved(gpu, process, holder, size_bytes, taken_s, _has_failed(process), False)


def _starved(job: Job, gpu: Gpu, process: Process) -> _Starved | None:
    times_s = _times_there(gpu, process)
    first_s, middle_s, last_s = (float(times_s[n]) for n in (0, len(times_s) // 2, -1))
    found = _holder(job, gpu, process, first_s) or _likely_holder(job, gpu, process, first_s)
    if found is None:
        return None
    own = gpu.held.get(process.id)
    own_bytes = own.peak if own else 0
    time_s = last_s if found.has_failed else middle_s
    still = _holder(job, gpu, process, time_s) if found.is_measured else found
    if not still or _is_served_elsewhere(job, gpu, process, own_bytes + gpu.free.at(time_s)):
        return None
    if found.has_failed and process.end_s - last_s <= NEAR_S:
        return found
    is_full = gpu.free.at(time_s) <= (1 - FULL_SHARE) * (gpu.total_bytes or 0)
    # CUDA opens every GPU that it can see, so opening one does not show a wish to use it.
    wants_it = own_bytes or not found.is_measured
    is_little = own_bytes < LITTLE_SHARE * found.holder_bytes
    return found if is_full and is_little and wants_it else None


def _in_use(job: Job, case: _Starved) -> str:
    """How little of what it took the holder's framework has used, where that is known."""
    sentences = (
        f" {x.device.framework} reserved {format_size(x.reserved.peak)} there, and uses "
        f"{format_size(x.usage.most.peak)} of it at most."
        for x in job.cuda_shares
        if x.process is case.holder and x.gpu is case.gpu and x.reserved
    )
    return next(sentences, "")


def _finding(job: Job, cases: Sequence[_Starved]) -> Finding:
    first = min(cases, key=lambda case: case.gpu.opened[case.process.id])
    gpu, holder = first.gpu, first.holder
    starved = list(dict.fromkeys(case.process for case in cases))
    gpus = " and ".join(dict.fromkeys(case.gpu.label for case in cases))
    share = f"{first.holder_bytes / (gpu.total_bytes or 1):.0%}"
    came_s = gpu.opened[first.process.id]
    holds = f"holds {share} of {gpus}"
    if isinstance(holder, Outsider) and holder.pid is None:
        holds = f"{holder.name.capitalize()}, probably in another container, {holds}"
    elif isinstance(holder, Outsider):
        holds = f"{holder.name} (pid {holder.pid}), which is outside the job, {holds}"
    elif first.is_measured:
        holds = f"{holder.label} {holds}"
    else:
        holds = f"{holder.label} probably {holds}, which filled while only it had that open"
    names = name_processes(starved)
    if first.taken_s < first.process.start_s:
        order = f", and took it before {names} started, which"
    elif first.taken_s < came_s:
        order = f", and took it {format_time(came_s - first.taken_s)} before {names} came, which"
    else:
        order = f", and {names}"
    own = gpu.held.get(first.process.id)
    fate = (
        f"got {format_size(own.peak)}"
        if own and own.peak
        else f"found {format_size(gpu.free.at(came_s))} free"
    )
    has_failed = any(case.has_failed for case in cases)
    ours = [holder] if isinstance(holder, Process) else []
    return Finding(
        severity="problem" if first.is_measured or has_failed else "note",
        kind="gpu-hoarding",
        memory="gpu",
        processes=tuple(process.id for process in [*ours, *starved]),
        victims=tuple(dict.fromkeys(case.process.id for case in cases if case.has_failed)),
        growth_bytes=round(first.holder_bytes),
        limit=gpu.limit_id,
        summary=f"{holds}{order} {fate}{' and failed' * has_failed}.{_in_use(job, first)}",
        advice=cure_for(holder)
        if isinstance(holder, Process)
        else FOR_OUTSIDERS
        if holder.pid
        else FOR_UNSEEN,
    )


def find(job: Job) -> Iterator[Finding]:
    by_holder: dict[object, list[_Starved]] = defaultdict(list)
    for gpu in job.gpus:
        for id_ in gpu.opened if gpu.total_bytes and len(gpu.used) else ():
            if case := _starved(job, gpu, job.recording.processes[id_]):
                holder = case.holder
                by_holder[holder if isinstance(holder, Process) else holder.pid].append(case)
    yield from (_finding(job, cases) for cases in by_holder.values())
