"""Splits the growth of a process's GPU memory into tensors, the framework's cache, and the rest."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from memwhy.device import DIRECT_SITES, TENSOR_SITES
from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounting.cuda import CudaShare
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.accounting.peak import scaled_to
from memwhy.diagnose.accounts import gpu, heap
from memwhy.diagnose.accounts.account import Account, AccountBound, Cap, Doubt
from memwhy.diagnose.accounts.lines import TracedLines
from memwhy.diagnose.accounts.private import SECOND_SHARE
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.series import Series

# A variable must grow over this many snapshots to be named as the holder.
MIN_SNAPSHOTS = 3
# PyTorch empties its cache when the device is full, so the cache ends no job by itself.
_RELEASED_ON_DEMAND = AccountBound(Cap.CACHE, "", 0, 0)
_LARGER_STEPS = Doubt(
    "and that may be kept tensors or ever larger steps",
    "`memwhy run` sees what is left between steps, which tells them apart.",
)


def _series_account(
    job: Job, share: CudaShare, kind: Kind, size: Series, noise_bytes: float = gpu.NOISE_BYTES
) -> Account | None:
    process = share.process
    if not (rate := gpu.rate_of(process, size, job.work_of(process), noise_bytes)):
        return None
    return Account(process=process, kind=kind, size=size, rate=rate, gpu=share.gpu, cuda=share)


def _with_lines(account: Account, share: CudaShare, kind: str) -> Account:
    """Add the sites of `kind` that gained, and whether they are repeated work."""
    lines, rate = TracedLines(account.process, (share, kind)), account.rate
    sites = scaled_to(lines.gained(rate), rate.growth)
    once_bytes = sum(sites[site] for site in lines.run_once(sites, rate) & sites.keys())
    return replace(account, sites=sites, is_repeated=not is_majority(once_bytes, rate.growth))


def _beyond(whole: Account | None, part: Series) -> Account | None:
    """Return what an account gains beyond one of its parts, if that is enough to count."""
    share = 1 - max(0, Stretch.of(whole.rate).gain(part)) / whole.rate.growth if whole else 0
    is_enough = whole and share >= SECOND_SHARE and share * whole.rate.growth >= gpu.NOISE_BYTES
    return whole.portion(share, {}) if whole and is_enough else None


def _with_snapshot_holder(account: Account, share: CudaShare) -> Account:
    """Name an account's holder from the snapshots, if no walk named one.

    A variable that is rebound at each step can escape the walks, which compare two censuses. The
    snapshots at each new high still name it, if it had more each time and explains the growth.
    """
    rate = account.rate
    snapshots = [each for each in share.snapshots() if rate.start_s <= each.time_s <= rate.end_s]
    if (
        any(each.state != "unsure" for each in account.holders[:1])
        or len(snapshots) < MIN_SNAPSHOTS
    ):
        return account
    span_s = snapshots[-1].time_s - snapshots[0].time_s
    for holder in snapshots[-1].body.holders:
        sizes = [
            sum(x.retained_bytes or 0 for x in snapshot.body.holders if x.path[0] == holder.path[0])
            for snapshot in snapshots
        ]
        pace = (sizes[-1] - sizes[0]) / span_s
        if all(0 < a < b for a, b in pairwise(sizes)) and is_majority(pace, rate.mid):
            own = replace(holder, bytes_per_second=pace, processes=(account.process.id,))
            return replace(account, holders=(replace(own, share=min(1.0, pace / rate.mid)),))
    return account


def _framework_accounts(job: Job, share: CudaShare) -> Iterator[Account]:
    """Yield the accounts for a framework's tensors, by holder, and for its cache."""
    usage, process = share.usage, share.process
    tensors = _series_account(job, share, Kind.TRACED, usage.least, NOISE_BYTES)
    cache = _series_account(job, share, Kind.GPU_CACHE, share.reserved)
    # With no tracer a reading falls anywhere in a step, and that noise may hide a leak of tensors.
    # A cache that grows along with their highs is then taken as their growth, with a doubt.
    is_needed = cache and is_majority(Stretch.of(cache.rate).gain(usage.most), cache.rate.growth)
    if cache and is_needed and not (tensors or share.device.is_traced):
        tensors, cache = replace(cache, kind=Kind.TRACED, doubt=_LARGER_STEPS), None
    sized = [_with_lines(tensors, share, TENSOR_SITES)] if tensors else []
    for each in heap.divided(process, job.work_of(process), sized, job.allowed, share.device.index):
        yield replace(_with_snapshot_holder(each, share), gpu=share.gpu, cuda=share)
    is_due_to_tensors = tensors and cache and is_majority(tensors.rate.mid, cache.rate.mid)
    if not is_due_to_tensors and (cache := _beyond(cache, usage.least)):
        yield replace(cache, bound=_RELEASED_ON_DEMAND)


def accounts(job: Job, share: CudaShare) -> Iterator[Account]:
    """Yield the growing accounts of one process on one CUDA device."""
    if share.device.framework:
        own = [*_framework_accounts(job, share)]
        yield from own
        whole = _series_account(job, share, Kind.GPU, gpu.in_use(share.driver))
        # With cudaMallocAsync the driver's pool grows in steps, ahead of what PyTorch reports.
        is_theirs = whole and is_majority(sum(each.rate.mid for each in own), whole.rate.mid)
        rest = None if is_theirs else _beyond(whole, share.reserved or share.usage.most)
    else:
        rest = _series_account(job, share, Kind.GPU, gpu.in_use(share.driver or share.usage.least))
    if rest:
        yield _with_lines(rest, share, DIRECT_SITES)
