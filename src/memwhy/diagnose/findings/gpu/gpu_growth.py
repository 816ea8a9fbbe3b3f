"""Builds the `leak` finding for GPU memory, and the note for a cache that warms up."""

from collections import defaultdict
from collections.abc import Iterator

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounts.account import Account
from memwhy.diagnose.accounts.gpu import WHOLE_DEVICE, in_use
from memwhy.diagnose.decide import severity_of
from memwhy.diagnose.findings.gpu.gpu_cures import frameworks_of
from memwhy.diagnose.findings.growth.common import (
    gain_phrase,
    growth_finding,
    pace_phrase,
    size_phrase,
    with_unexplained,
)
from memwhy.diagnose.judge import JudgedCause, growing_accounts
from memwhy.diagnose.series.phases import working_life
from memwhy.model.naming import name_processes
from memwhy.model.report import Finding
from memwhy.units import MIB

# A smaller warm-up is not worth a note.
LEAST_NOTED_BYTES = 64 * MIB


_PROFILERS = {
    "PyTorch": "`memwhy run` gives the lines of its tensors.",
    "JAX": "`jax.profiler.save_device_memory_profile` gives their lines.",
    "TensorFlow": "TensorFlow's profiler lists them, in its Memory Profile tool.",
}


def _advice(account: Account) -> str:
    """Return general advice. If a holder is known, its own cure replaces this later."""
    framework = account.cuda.device.framework if account.cuda else None
    if account.sites:
        if account.kind is Kind.GPU:
            return "What is allocated here is never freed. Call `cudaFree` once it has been used."
        return "Something keeps the tensors that this line makes. Drop each once its step is done."
    if framework and account.kind is Kind.GPU:
        return (
            f"{framework}'s tensors do not explain it. Look for streams, communicators, CUDA "
            "graphs or another library's handles that are made again and again."
        )
    profiler = next((_PROFILERS[each] for each in frameworks_of(account.process)), None)
    return "Look for arrays, models or handles that are kept from step to step. " + (
        profiler or "The driver does not say which line allocated them."
    )


def leak_finding(job: Job, cause: JudgedCause) -> Finding:
    """Return the finding for growth on a GPU: of tensors, of other memory, or of the whole
    device."""
    accounts, first = cause.accounts, cause.accounts[0]
    devices = list(dict.fromkeys(each.gpu for each in accounts if each.gpu))
    where = first.cuda.label if first.cuda else devices[0].label
    where = f"{len(devices)} GPUs" if len(devices) > 1 else where
    what = "memory" if first.kind is Kind.GPU else "tensors"
    summary, advice = f"{gain_phrase(job, accounts, what)} on {where}.", _advice(first)
    if first.owner == WHOLE_DEVICE:
        users = [job.recording.processes[id_] for id_ in devices[0].opened]
        while_open = f", while {name_processes(users)} had it open" if users else ""
        pace = pace_phrase(job, sum(each.rate.mid for each in accounts), "memory")
        summary = f"{where} as a whole gains {pace}{while_open}."
        advice = (
            "Which process holds it is hidden here, and it may be one outside the job: check with "
            "`nvidia-smi` on the host, then look for arrays that are kept from step to step."
        )
    finding = growth_finding(job, cause, kind="leak", summary=summary, advice=advice)
    return with_unexplained(finding, cause) if first.sites else finding


def _levelled_off(job: Job, rises: list[tuple[str, float, float]]) -> Finding:
    """Return the note for these rises, each a process id with its first and its peak bytes."""
    ids, firsts, tops = zip(*rises, strict=True)
    names = name_processes([job.recording.processes[id_] for id_ in ids])
    return Finding(
        severity=severity_of("levelled-off"),
        kind="levelled-off",
        memory="gpu",
        processes=tuple(dict.fromkeys(ids)),
        growth_bytes=round(sum(tops) - sum(firsts)),
        ceiling_bytes=round(sum(tops)),
        summary=f"{names} grew from {size_phrase(firsts).removesuffix(' each')} to "
        f"{size_phrase(tops)} of GPU memory and then stopped.",
        advice="That is how a caching allocator warms up: it is no leak.",
    )


def find_warm_ups(job: Job) -> Iterator[Finding]:
    """Yield a note for each role whose GPU memory rose and then stopped."""
    accounts = growing_accounts(job)
    growing = {
        (each.gpu, each.process)
        for each in accounts
        if each.bound or each.rate.still_to_come is None
    }
    rises = defaultdict(list)
    for gpu in job.gpus:
        for id_, held in gpu.held.items():
            process = job.recording.processes[id_]
            life = working_life(job.work_of(process).in_service(in_use(held)))
            rise_bytes = life.peak - life.at(0)
            if rise_bytes >= LEAST_NOTED_BYTES and (gpu, process) not in growing:
                rises[process.group].append((id_, life.at(0), life.peak))
    return (_levelled_off(job, found) for found in rises.values())
