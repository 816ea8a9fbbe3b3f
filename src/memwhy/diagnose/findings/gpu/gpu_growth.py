"""`leak` of `gpu` memory, by the rules for the host's, and the note for a cache that fills."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from memwhy.diagnose.accounting.growth import Growth
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings.gpu.gpu_cures import frameworks_of
from memwhy.diagnose.findings.gpu.visibility import is_hidden, unclaimed
from memwhy.diagnose.findings.growth.common import (
    by_cause,
    describe,
    gain_phrase,
    pace_phrase,
    size_phrase,
)
from memwhy.diagnose.findings.growth.judgement import judge
from memwhy.diagnose.series.phases import last_rise_s, working_life
from memwhy.diagnose.series.trend import Shape, Trend, find_trend
from memwhy.model.gpu import Gpu
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.model.series import Series
from memwhy.units import MIB

# Drivers hand out memory in pieces of 2 MiB, and frameworks ask for 20 MiB at a time.
LEAST_BYTES = 16 * MIB
LEAST_NOTED_BYTES = 64 * MIB
# Above this share at the start, someone else may be using the device too.
IDLE_SHARE = 0.05


def _advice(growth: Growth) -> str:
    if "PyTorch" in frameworks_of(growth.process):
        return (
            "Look for tensors that are kept from step to step, such as a loss that is stored "
            "without `.item()`; `torch.cuda.memory._record_memory_history()` gives their lines."
        )
    return (
        "Look for arrays, models or handles that are kept from step to step; the driver does not "
        "say which line allocated them, and a job that is still loading looks the same."
    )


def _in_use(series: Series) -> Series:
    """From the first memory that it got to the last."""
    times_s = series.start_s[series.high > 0]
    return series.between(times_s[0], times_s[-1]) if len(times_s) else Series()


def _of_device(job: Job, gpu: Gpu) -> Iterator[Finding]:
    """All that there is to go by where the figures for each process are hidden."""
    trend = find_trend(unclaimed(gpu), LEAST_BYTES)
    users = [job.recording.processes[id_] for id_ in gpu.opened]
    suspects = users or [process for process in job.hosts[gpu.host].processes if process.is_root]
    if not (trend and trend.shape is Shape.GROWING and suspects):
        return
    growths = [Growth(suspects[0], trend, {}, gpu=gpu)]
    while_open = f", while {name_processes(users)} had it open" if users else ""
    finding = describe(
        job,
        growths,
        kind="leak",
        memory="gpu",
        summary=f"{gpu.label} as a whole gains {pace_phrase(job, trend.rate, 'memory')}"
        f"{while_open}.",
        advice="Which process holds it is hidden here, and it may be one outside the job: check "
        "with `nvidia-smi` on the host, then look for arrays that are kept from step to step.",
    )
    is_alone = not (gpu.outsiders or gpu.hides_neighbours)
    was_idle = is_alone and gpu.used.low[0] < IDLE_SHARE * (gpu.total_bytes or 0)
    finding = replace(finding, processes=tuple(process.id for process in suspects))
    doubt = "and who holds that is hidden", finding.advice
    if users or not gpu.shows_opening:
        yield from judge(job, growths, finding, None if users and was_idle else doubt)


def _until_near_the_end(process: Process, life: Series) -> Trend | None:
    """Where nothing shows when a process began to shut down, a level stretch at its end may be
    just that. It shows that growth is over only if it is longer than the growth was."""
    if not (process.has_ended and process.shutdown_s is None and len(life)):
        return None
    top_s = last_rise_s(life, LEAST_BYTES / 2)
    trend = find_trend(life.between(life.start_s[0], top_s), LEAST_BYTES)
    if trend and trend.shape is Shape.GROWING and life.start_s[-1] - top_s < trend.lasted_s:
        return replace(trend, shape=Shape.UNEVEN)
    return None


def _levelled_off(job: Job, rises: list[tuple[str, float, float]]) -> Finding:
    ids, firsts, tops = zip(*rises, strict=True)
    names = name_processes([job.recording.processes[id_] for id_ in ids])
    return Finding(
        severity="note",
        kind="levelled-off",
        memory="gpu",
        processes=tuple(dict.fromkeys(ids)),
        growth_bytes=round(sum(tops) - sum(firsts)),
        ceiling_bytes=round(sum(tops)),
        summary=f"{names} grew from {size_phrase(firsts).removesuffix(' each')} to "
        f"{size_phrase(tops)} of GPU memory and then stopped.",
        advice="That is how a caching allocator warms up: it is no leak.",
    )


def find(job: Job) -> Iterator[Finding]:
    growing, rises = [], defaultdict(list)
    for gpu in job.gpus:
        if is_hidden(gpu) and not gpu.held:
            yield from _of_device(job, gpu)
        for id_, held in gpu.held.items():
            process = job.recording.processes[id_]
            work = job.work_of(process)
            life = working_life(work.until_shutdown(_in_use(held)))
            trend = work.trend(_in_use(held), LEAST_BYTES)
            if not trend or trend.still_to_come is not None:
                trend = _until_near_the_end(process, life) or trend
            if trend and trend.still_to_come is None:
                growing.append(Growth(process, trend, {}, gpu=gpu))
            elif len(life) and life.peak - life.low[0] >= LEAST_NOTED_BYTES:
                rises[process.group].append((id_, float(life.low[0]), life.peak))
    for growths in by_cause(job, growing):
        devices = list(dict.fromkeys(growth.gpu for growth in growths if growth.gpu))
        where = devices[0].label if len(devices) == 1 else f"{len(devices)} GPUs"
        summary = f"{gain_phrase(job, growths, 'memory')} on {where}."
        finding = describe(
            job, growths, kind="leak", memory="gpu", summary=summary, advice=_advice(growths[0])
        )
        yield from judge(job, growths, finding)
    yield from (_levelled_off(job, found) for found in rises.values())
