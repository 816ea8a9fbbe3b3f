"""Builds the accounts for shared memory: segments that pile up, and a process's own mappings."""

from collections.abc import Iterator

from memwhy.diagnose.accounting.attribution import Stretch, site_gains
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.accounting.peak import counts_pages_twice
from memwhy.diagnose.accounts.account import Account, AccountBound, Cap
from memwhy.diagnose.accounts.private import growing_region
from memwhy.diagnose.estimate import Work, estimate
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.recording import Host, Process


def _segments_account(host: Host) -> Account | None:
    """Return an account for shared files and System V segments that are made and never removed."""
    rate = estimate(host.job.segments, Work(), NOISE_BYTES)
    if not (rate and is_majority(Stretch.of(rate).steady_gain(host.job.segment_size), rate.growth)):
        return None  # at most, a segment of fixed size is being filled
    stretch, users = Stretch.of(rate), {id_ for each in host.segments for id_ in each.processes}
    makers = [
        process
        for process in host.processes
        if site_gains(process.makers, process.makers.columns("segment"), stretch).sites
    ]
    owners = makers or [p for p in host.processes if p.id in users or p.is_root] or host.processes
    first, *others = owners
    return Account(
        process=first, kind=Kind.SEGMENTS, size=host.job.segments, rate=rate, members=(*others,)
    )


def _mapping_accounts(job: Job, process: Process) -> Iterator[Account]:
    """Yield an account if a process maps ever more, or a bounded one if it fills what it has."""
    detail = process.detail
    # `shared_resident` leaves out a runtime's heap that lies in shared memory.
    size = detail.shared_resident if counts_pages_twice(process) else process.memory.shared
    if not (detail.shared_size and (rate := estimate(size, job.work_of(process), NOISE_BYTES))):
        return
    stretch = Stretch.of(rate)
    region = growing_region(process, rate, "shared-region")
    room_bytes = detail.shared_size.at(rate.end_s) - detail.shared_resident.at(rate.end_s)
    is_new = is_majority(stretch.steady_gain(detail.shared_size), rate.growth)
    yield Account(
        process=process,
        kind=Kind.SHARED,
        size=size,
        rate=rate,
        owner=None if is_new else region,
        sites=site_gains(process.sites, process.sites.columns("shared"), stretch).all_sites,
        bound=None if is_new else AccountBound(Cap.SEGMENT, region or "", 0, max(0.0, room_bytes)),
    )


def accounts(job: Job, host: Host) -> list[Account]:
    """Return a host's accounts for shared memory. A page counts once, however many map it."""
    mapped = [account for process in host.processes for account in _mapping_accounts(job, process)]
    by_rate = sorted(mapped, key=lambda account: account.rate.mid)
    filling = list({each.owner: each for each in by_rate if each.bound}.values())
    if host.processes and (segments := _segments_account(host)):
        return [segments, *filling]
    new = [account for account in mapped if not account.bound]
    growths = [account.rate.growth for account in new]
    added_bytes = max([0, *growths, *(Stretch.of(x.rate).gain(host.job.total) for x in new[:1])])
    return [*(x.portion(min(1.0, added_bytes / sum(growths)), x.sites) for x in new), *filling]
