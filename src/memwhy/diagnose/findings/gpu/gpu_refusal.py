"""Builds the `out-of-memory` finding for a GPU allocation that failed in a recorded job.

It names the line that asked and what held the device. `refusal_causes` explains why it failed.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from memwhy.device import DeviceRefusal
from memwhy.diagnose.accounting.cuda import CudaShare
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.sites import name_line
from memwhy.diagnose.decide import severity_of
from memwhy.diagnose.findings.gpu import refusal_causes
from memwhy.diagnose.findings.gpu.gpu_cures import has_expandable_segments
from memwhy.diagnose.findings.out_of_memory import sites_led_by
from memwhy.diagnose.series.floor import is_majority
from memwhy.holder import Holder
from memwhy.model.notes import Note
from memwhy.model.pasted import Death
from memwhy.model.report import Finding
from memwhy.model.sites import Site
from memwhy.runtimes.interface import AFTER_REFUSAL_S
from memwhy.units import format_size

# The advice for a program that calls CUDA itself, with no framework.
_DIRECT_CUDA_ADVICE = (
    "Free what these lines keep, use smaller buffers, or use a GPU with more memory."
)


def _as_pytorch_error(share: CudaShare, refusal: DeviceRefusal, time_s: float) -> Death:
    """Return the refusal with the figures that PyTorch's own error message would give.

    The driver is polled too seldom to catch the moment itself. So the free bytes are worked out
    from what the allocator had reserved, plus the process's usual overhead beyond that.
    """
    reserved_bytes = refusal.reserved_bytes or refusal.used_bytes
    parts = {"allocated": refusal.used_bytes, "cached": reserved_bytes - refusal.used_bytes}
    gpu, driver, reserved = share.gpu, share.driver, share.reserved or share.usage.most
    if gpu and gpu.free and driver:
        overhead = np.interp(reserved.start_s, driver.start_s, driver.low) - reserved.low
        parts["own"] = reserved_bytes + max(0, round(float(np.median(overhead))))
        parts["free"] = max(0, round(gpu.free.at(time_s) + driver.at(time_s) - parts["own"]))
    return Death(
        killer="cuda",
        source="gpu",
        limit_bytes=gpu.total_bytes if gpu else None,
        used_bytes=reserved_bytes,
        parts=parts,
        asked_bytes=refusal.size_bytes,
    )


def _explanation(
    job: Job, share: CudaShare, refusal: DeviceRefusal, time_s: float
) -> tuple[str, str]:
    """Return a sentence on the cause, and the cure."""
    if not share.device.framework:
        return f"Its earlier calls held {format_size(refusal.used_bytes)}.", _DIRECT_CUDA_ADVICE
    figures = _as_pytorch_error(share, refusal, time_s)
    return refusal_causes.cause_of(job, figures, has_expandable_segments(share.process))


def _holders(share: CudaShare, refusal: DeviceRefusal) -> tuple[Holder, ...]:
    """Return the holders in the last snapshot of the tensors, if it saw most of the bytes in
    use."""
    note = share.snapshot()
    is_representative = note and is_majority(note.body.size_bytes, refusal.used_bytes)
    holders = note.body.holders if note and is_representative else ()
    return tuple(replace(each, processes=(share.process.id,)) for each in holders)


def _finding(
    job: Job, share: CudaShare, note: Note[DeviceRefusal], held: Mapping[Site, float]
) -> Finding:
    """Return the finding for one process's refusal. `held` has each site's bytes at that time."""
    process, refusal, time_s = share.process, note.body, note.time_s - note.body.ago_s
    requesting_site = note.sites[0]
    sites = sites_led_by(
        process, {requesting_site: refusal.size_bytes + held.get(requesting_site, 0)}, held
    )
    line = name_line(sites[0].caller) if sites else None
    has_failed = bool(process.status) and process.end_s - time_s <= AFTER_REFUSAL_S
    total_bytes = share.gpu.total_bytes if share.gpu else None
    clauses = [
        f"{process.label} was refused {format_size(refusal.size_bytes)} on {share.label}",
        f" ({format_size(total_bytes)})" if total_bytes else "",
        f" at {line}" if line else "",
        f", the last of {refusal.count:,} refusals" if refusal.count > 1 else "",
        "" if has_failed else ", and went on",
    ]
    cause, cure = _explanation(job, share, refusal, time_s)
    return Finding(
        severity=severity_of("out-of-memory"),
        kind="out-of-memory",
        memory="gpu",
        processes=(process.id,),
        victims=(process.id,) if has_failed else (),
        limit=share.gpu.limit_id if share.gpu and total_bytes else None,
        seconds_to_limit=0,
        summary=f"{''.join(clauses)}; {cause[0].lower()}{cause[1:]}",
        advice=cure,
        sites=sites,
        holders=_holders(share, refusal),
    )


def find(job: Job) -> Iterator[Finding]:
    """Yield a finding for each role, worded for its first process to be refused.

    A memory pool on top of the CUDA runtime frees its cache and retries. So a refusal outside a
    known framework counts only if the process then failed.
    """
    by_role = defaultdict(list)
    for share in job.cuda_shares:
        if refusal := share.last_refusal():
            finding = _finding(job, share, *refusal)
            if share.device.framework or finding.victims:
                by_role[share.process.group].append((refusal[0].time_s, finding))
    for timed in by_role.values():
        findings = [finding for _, finding in sorted(timed, key=lambda pair: pair[0])]
        processes = tuple(dict.fromkeys(id_ for each in findings for id_ in each.processes))
        victims = tuple(dict.fromkeys(id_ for each in findings for id_ in each.victims))
        yield replace(findings[0], processes=processes, victims=victims)
