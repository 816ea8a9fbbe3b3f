"""Builds the `leak` findings for shared memory: segments left behind, and growing mappings."""

from dataclasses import replace

from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounts.private import growing_region
from memwhy.diagnose.findings.growth.common import (
    gain_phrase,
    growth_finding,
    makers_of,
    pace_phrase,
    with_unexplained,
)
from memwhy.diagnose.judge import JudgedCause
from memwhy.diagnose.series.floor import MIN_STEPS
from memwhy.model.report import Finding

_MAPPED_ADVICE = (
    "New shared mappings are made and none is unmapped: find what should call munmap, or free the "
    "pinned buffers that a GPU library keeps in them."
)
_PINNED_ADVICE = (
    "This is pinned host memory, which cannot be swapped out: free it with cudaFreeHost, or drop "
    "the tensors that `pin_memory()` made, or reuse one buffer."
)


def segments_finding(job: Job, cause: JudgedCause) -> Finding:
    """Return the finding for segments that are never unlinked, with the lines that created them."""
    account = cause.accounts[0]
    host = job.host_of(account.process)
    new_segments = Stretch.of(account.rate).gain(host.job.segment_count)
    newest = host.segments[-1].name if host.segments else "in /dev/shm"
    what = (
        f"{new_segments:,.0f} more segments, such as {newest}"
        if new_segments >= MIN_STEPS
        else newest
    )
    pace = pace_phrase(job, sum(each.rate.mid for each in cause.accounts), "shared memory")
    finding = growth_finding(
        job,
        cause,
        kind="leak",
        summary=f"The job leaves {pace}: {what}.",
        advice="Closing or unmapping a segment does not free it: have its last user unlink it "
        "(`shm_unlink`, `SharedMemory.unlink` or `IPC_RMID`) and close its descriptor.",
    )
    return replace(finding, sites=makers_of(account, "segment", new_segments))


def mappings_finding(job: Job, cause: JudgedCause) -> Finding:
    """Return the finding for shared mappings that are never unmapped, such as CUDA's pinned
    memory."""
    first = cause.accounts[0]
    region = growing_region(first.process, first.rate, "shared-region") or ""
    name = region.replace("/dev/zero (deleted)", "anonymous shared mappings")
    # An account has only its process's share of the pages, but the process's RSS gains them all.
    unshared = [each.portion(1 / each.share, each.sites) for each in cause.accounts]
    summary = f"{gain_phrase(job, unshared, 'shared memory')}{f', in {name}' if name else ''}."
    advice = _PINNED_ADVICE if any(site.cuda_call for site in first.sites) else _MAPPED_ADVICE
    return with_unexplained(
        growth_finding(job, cause, kind="leak", summary=summary, advice=advice), cause
    )
