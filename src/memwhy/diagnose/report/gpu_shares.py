"""Splits each process's memory on a GPU into tensors, the framework's cache and the rest."""

from collections.abc import Iterator
from dataclasses import replace

from memwhy.diagnose.accounting.cuda import CudaShare
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.peak import scaled_to
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import BlindSpot, GpuShare


def reported_share(share: CudaShare) -> GpuShare:
    """Return the report's entry for one process on one CUDA device, at its peak."""
    process, framework, note = share.process, share.device.framework, share.snapshot()
    used_bytes, driver_bytes = int(share.usage.most.peak), int(share.driver.peak)
    framework_bytes = max(used_bytes, int(share.reserved.peak)) if framework else 0
    other_bytes = max(0, driver_bytes - framework_bytes) if share.driver else None
    return GpuShare(
        process=process.id,
        device=share.device.index,
        gpu=share.gpu.uuid if share.gpu else None,
        label=share.label,
        framework=framework,
        tensor_bytes=used_bytes if framework else None,
        cache_bytes=framework_bytes - used_bytes if share.reserved else None,
        other_bytes=other_bytes if framework else max(used_bytes, driver_bytes),
        sites=report_sites(
            [(process, scaled_to(share.held_at_peak(), max(used_bytes, driver_bytes)))]
        ),
        looked_seconds=note.time_s - note.body.ago_s if note else None,
        roles=note.body.roles if note else {},
        holders=tuple(
            replace(holder, processes=(process.id,))
            for holder in (note.body.holders if note else ())
        ),
    )


def _has_unknown_allocator(job: Job, process: Process) -> bool:
    """True if a traced process has PyTorch on a GPU, and the tracer saw none of its tensors."""
    shares = [each for each in job.all_cuda_shares if each.process is process]
    is_on_gpu = bool(shares) or any(process.id in gpu.held for gpu in job.gpus)
    has_pytorch = any("/libc10_cuda" in path for path in process.libraries)
    has_traced_tensors = any(each.device.is_traced and each.device.framework for each in shares)
    return process.traced and has_pytorch and is_on_gpu and not has_traced_tensors


def blind_spots(job: Job) -> Iterator[BlindSpot]:
    """Yield blind spots for frameworks whose figures contradict the driver, or were not traced."""
    if doubted := [each.process for each in job.all_cuda_shares if each not in job.cuda_shares]:
        yield BlindSpot(
            f"The framework in {name_processes(doubted)} seems to have far more GPU memory than "
            "the driver says, so its tensors, lines and holders are left out.",
            "Managed memory and a second driver interface can do that. If the job uses neither, "
            "please report it, with the versions of the driver and the framework.",
        )
    if unknown := [each for each in job.processes if _has_unknown_allocator(job, each)]:
        yield BlindSpot(
            f"No tensor of {name_processes(unknown)} was reported in a way that memwhy knows, so "
            "any that it has on a GPU have no lines.",
            "That takes PyTorch's caching allocator, as a shared library. "
            "`torch.cuda.memory._record_memory_history()` gives lines from inside the job.",
        )
