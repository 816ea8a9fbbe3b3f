"""Builds the `gpu-hoarding` finding: one process holds most of a GPU, and starves a later one.

The holder may belong to the job or not. Where the driver gives no figure for each process, the
holder is inferred from who had the device open as it filled.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from signal import SIGKILL, SIGPIPE

import numpy as np

from memwhy.diagnose.accounting.job import STOP_SIGNALS, Job
from memwhy.diagnose.decide import severity_of
from memwhy.diagnose.findings.gpu.gpu_cures import hoarding_cure
from memwhy.model.gpu import Gpu, Outsider
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.units import format_size, format_time

# A process hoards a GPU if it holds more than this share of it.
HOARDED_SHARE = 0.5
# A process that does not fail is starved only if the device is this full while it is there...
FULL_SHARE = 0.9
# ...and it has under this share of what the holder has.
LITTLE_SHARE = 1 / 3
# A failure is blamed on the GPU only if the process used it this shortly before it ended.
NEAR_S = 5
# The recorder takes this long to be sure that a process is not the job's.
SETTLING_S = 2
# A process with no figure of its own is checked at this many times while it has the device open.
CHECKED_TIMES = 9
# Margins for samples that were not taken at the same moment.
EXIT_MARGIN_S, OPEN_MARGIN_S = 0.1, 0.5
# An outsider is credited with at most this factor times its own largest size.
OUTSIDER_SLACK = 1.1
_OUTSIDER_ADVICE = "End that process if it is yours, or pick a free GPU with CUDA_VISIBLE_DEVICES."
_UNKNOWN_OUTSIDER_ADVICE = (
    "Find it with `nvidia-smi` on the host, or pick a free GPU with CUDA_VISIBLE_DEVICES."
)
# These come from outside, and not from a failed allocation.
_ORDERLY_SIGNALS = (*STOP_SIGNALS, SIGKILL, SIGPIPE)


@dataclass(frozen=True)
class _Starvation:
    """One process's shortage on one GPU, and who held the memory from `taken_s` on.

    `is_measured` is False if the holder was inferred, as the driver gave no figure for it.
    """

    gpu: Gpu
    process: Process
    holder: Process | Outsider
    holder_bytes: float
    taken_s: float
    has_failed: bool
    is_measured: bool = True


def _has_failed(process: Process) -> bool:
    return bool(process.status) and process.signal not in _ORDERLY_SIGNALS


def _times_on_gpu(gpu: Gpu, process: Process) -> np.ndarray:
    """Return the times at which the process held memory on the GPU, or else had it open."""
    usage = gpu.held.get(process.id)
    if usage and usage.peak:
        return usage.start_s[usage.high > 0]
    return np.linspace(gpu.opened.get(process.id, process.start_s), process.end_s, CHECKED_TIMES)


def _is_served_elsewhere(job: Job, gpu: Gpu, process: Process, room_bytes: float) -> bool:
    """True if another GPU has over twice the room for this process.

    Ranks often leave a small context on GPU 0 and work on their own GPU, which is not starvation.
    """
    others = (each for each in job.host_of(process).gpus if each is not gpu)
    return any(
        (usage := other.held.get(process.id))
        and usage.peak
        and usage.peak + other.free.at(float(usage.start_s[np.argmax(usage.high)])) > 2 * room_bytes
        for other in others
    )


def _measured_holder(job: Job, gpu: Gpu, process: Process, time_s: float) -> _Starvation | None:
    """Return the case in which another process hoards the GPU at `time_s`, by the driver's
    figures."""
    hoard_bytes, has_failed = HOARDED_SHARE * (gpu.total_bytes or 0), _has_failed(process)
    for id_, held in gpu.held.items():
        holder = job.recording.processes[id_]
        is_there = held.start_s[0] <= time_s <= holder.end_s + EXIT_MARGIN_S
        if holder is not process and is_there and held.at(time_s) > hoard_bytes:
            taken_s = float(held.start_s[np.argmax(held.high > hoard_bytes)])
            return _Starvation(gpu, process, holder, held.at(time_s), taken_s, has_failed)
    for outsider in gpu.outsiders:
        size_bytes = min(
            outsider.size_bytes * OUTSIDER_SLACK,
            gpu.outside.between(time_s - 1, time_s + SETTLING_S).peak or gpu.outside.at(time_s),
        )
        if outsider.since_s <= time_s and outsider.size_bytes > hoard_bytes < size_bytes:
            return _Starvation(gpu, process, outsider, size_bytes, outsider.since_s, has_failed)
    return None


def _inferred_holder(job: Job, gpu: Gpu, process: Process, time_s: float) -> _Starvation | None:
    """Return the case in which only one other process had the GPU open as it filled."""
    hoard_bytes = HOARDED_SHARE * (gpu.total_bytes or 0)
    is_filled = gpu.used.high - gpu.used.low[0] > hoard_bytes
    taken_s = float(gpu.used.start_s[np.argmax(is_filled)])
    present = [id_ for id_, opened_s in gpu.opened.items() if opened_s <= taken_s + OPEN_MARGIN_S]
    if not is_filled.any() or len(present) != 1 or present[0] in (*gpu.held, process.id):
        return None
    holder, size_bytes = job.recording.processes[present[0]], gpu.used.at(taken_s + 1)
    if not taken_s < time_s <= holder.end_s:
        return None
    return _Starvation(gpu, process, holder, size_bytes, taken_s, _has_failed(process), False)


def _starvation_of(job: Job, gpu: Gpu, process: Process) -> _Starvation | None:
    """Return how the process was starved on this GPU, or None if it was not.

    Another process must hoard the GPU from the time that this one arrives. This one must then
    either fail, or be left with little on a full device.
    """
    times_s = _times_on_gpu(gpu, process)
    first_s, middle_s, last_s = (float(times_s[n]) for n in (0, len(times_s) // 2, -1))
    case = _measured_holder(job, gpu, process, first_s) or _inferred_holder(
        job, gpu, process, first_s
    )
    if case is None:
        return None
    usage = gpu.held.get(process.id)
    own_bytes = usage.peak if usage else 0
    time_s = last_s if case.has_failed else middle_s
    still_held = _measured_holder(job, gpu, process, time_s) if case.is_measured else case
    if not still_held or _is_served_elsewhere(job, gpu, process, own_bytes + gpu.free.at(time_s)):
        return None
    if case.has_failed and process.end_s - last_s <= NEAR_S:
        return case
    is_full = gpu.free.at(time_s) <= (1 - FULL_SHARE) * (gpu.total_bytes or 0)
    # CUDA opens every GPU that it can see, so opening one does not show a wish to use it.
    wants_it = own_bytes or not case.is_measured
    is_little = own_bytes < LITTLE_SHARE * case.holder_bytes
    return case if is_full and is_little and wants_it else None


def _actual_use_sentence(job: Job, case: _Starvation) -> str:
    """Return a sentence on how little of its reservation the holder's framework uses, if known."""
    sentences = (
        f" {share.device.framework} reserved {format_size(share.reserved.peak)} there, and uses "
        f"{format_size(share.usage.most.peak)} of it at most."
        for share in job.cuda_shares
        if share.process is case.holder and share.gpu is case.gpu and share.reserved
    )
    return next(sentences, "")


def _finding(job: Job, cases: Sequence[_Starvation]) -> Finding:
    """Return one finding for the processes that one holder starved, worded for the first to
    arrive."""
    first = min(cases, key=lambda case: case.gpu.opened[case.process.id])
    gpu, holder = first.gpu, first.holder
    starved = list(dict.fromkeys(case.process for case in cases))
    gpus = " and ".join(dict.fromkeys(case.gpu.label for case in cases))
    share = f"{first.holder_bytes / (gpu.total_bytes or 1):.0%}"
    opened_s = gpu.opened[first.process.id]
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
    elif first.taken_s < opened_s:
        order = f", and took it {format_time(opened_s - first.taken_s)} before {names} came, which"
    else:
        order = f", and {names}"
    usage = gpu.held.get(first.process.id)
    fate = (
        f"got {format_size(usage.peak)}"
        if usage and usage.peak
        else f"found {format_size(gpu.free.at(opened_s))} free"
    )
    has_failed = any(case.has_failed for case in cases)
    outcome = " and failed" if has_failed else ""
    if isinstance(holder, Process):
        advice = hoarding_cure(holder)
    else:
        advice = _OUTSIDER_ADVICE if holder.pid else _UNKNOWN_OUTSIDER_ADVICE
    own_holders = [holder] if isinstance(holder, Process) else []
    return Finding(
        severity=severity_of("gpu-hoarding", is_sure=first.is_measured or has_failed),
        kind="gpu-hoarding",
        memory="gpu",
        processes=tuple(process.id for process in [*own_holders, *starved]),
        victims=tuple(dict.fromkeys(case.process.id for case in cases if case.has_failed)),
        growth_bytes=round(first.holder_bytes),
        limit=gpu.limit_id,
        summary=f"{holds}{order} {fate}{outcome}.{_actual_use_sentence(job, first)}",
        advice=advice,
    )


def find(job: Job) -> Iterator[Finding]:
    """Yield a finding for each process that hoards a GPU and starves others."""
    by_holder: dict[object, list[_Starvation]] = defaultdict(list)
    for gpu in job.gpus:
        for id_ in gpu.opened if gpu.total_bytes and len(gpu.used) else ():
            if case := _starvation_of(job, gpu, job.recording.processes[id_]):
                holder = case.holder
                by_holder[holder if isinstance(holder, Process) else holder.pid].append(case)
    yield from (_finding(job, cases) for cases in by_holder.values())
