"""`leak` of `shared`: ever more shared memory is made, mapped or not."""

from dataclasses import replace

from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounts.private import growing_region
from memwhy.diagnose.findings.growth.common import (
    describe,
    gain_phrase,
    makers_of,
    pace_phrase,
    with_unexplained,
)
from memwhy.diagnose.judge import Cause
from memwhy.diagnose.series.floor import LEAST_STEPS
from memwhy.model.report import Finding

_MAPPED = (
    "New shared mappings are made and none is unmapped: find what should call munmap, or free the "
    "pinned buffers that a GPU library keeps in them."
)
_PINNED = (
    "This is pinned host memory, which cannot be swapped out: free it with cudaFreeHost, or drop "
    "the tensors that `pin_memory()` made, or reuse one buffer."
)


def of_segments(job: Job, cause: Cause) -> Finding:
    account = cause.accounts[0]
    host = job.host_of(account.process)
    made = Stretch.of(account.rate).gain(host.job.segment_count)
    newest = host.segments[-1].name if host.segments else "in /dev/shm"
    what = f"{made:,.0f} more segments, such as {newest}" if made >= LEAST_STEPS else newest
    pace = pace_phrase(job, sum(each.rate.mid for each in cause.accounts), "shared memory")
    finding = describe(
        job,
        cause,
        kind="leak",
        summary=f"The job leaves {pace}: {what}.",
        advice="Closing or unmapping a segment does not free it: have its last user unlink it "
        "(`shm_unlink`, `SharedMemory.unlink` or `IPC_RMID`) and close its descriptor.",
    )
    return replace(finding, sites=makers_of(account, "segment", made))


def of_mappings(job: Job, cause: Cause) -> Finding:
    first = cause.accounts[0]
    region = growing_region(first.process, first.rate, "shared-region") or ""
    name = region.replace("/dev/zero (deleted)", "anonymous shared mappings")
    # Each process gains all of the pages that it shares with the others.
    own = [each.portion(1 / each.share, each.sites) for each in cause.accounts]
    summary = f"{gain_phrase(job, own, 'shared memory')}{f', in {name}' if name else ''}."
    advice = _PINNED if any(site.cuda_call for site in first.sites) else _MAPPED
    return with_unexplained(
        describe(job, cause, kind="leak", summary=summary, advice=advice), cause
    )
