"""Builds the `fragmentation` finding: free heap piles up while the live bytes do not."""

from dataclasses import replace

import numpy as np

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.accounts.account import Account
from memwhy.diagnose.findings.growth.common import gain_phrase, growth_finding
from memwhy.diagnose.judge import JudgedCause
from memwhy.holder import allocator_of
from memwhy.model.report import Finding
from memwhy.model.sites import Site
from memwhy.units import format_size

# By the account's `owner`, which says where the free space lies. The last entry is completed from
# `_RELEASE_SETTINGS`.
_CURES = {
    "the main heap": "Small live blocks pin the free space around them. Set "
    "`MALLOC_MMAP_THRESHOLD_=131072` so that large blocks go back to the kernel, or call "
    "`malloc_trim(0)` now and then.",
    "per-thread arenas": "Each thread's arena keeps what that thread has freed. Set "
    "`MALLOC_ARENA_MAX=1` or 2 so that threads reuse each other's free space, or call "
    "`malloc_trim(0)` now and then.",
    "Python's arenas": "A few long-lived objects pin arenas that are otherwise empty. Keep the "
    "survivors in an array or other compact form, or do each batch in a worker process.",
    "the allocator's pools": "The allocator keeps what was freed, or a few live blocks pin its "
    "pages. Allocate long-lived blocks apart from passing ones, or have it give pages back sooner"
    "{setting}.",
}
# From each allocator's own documentation. None frees a page that has a live block in it.
_RELEASE_SETTINGS = {
    "jemalloc": " with `MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0`",
    "tcmalloc": " with `TCMALLOC_RELEASE_RATE=10`, or `TCMALLOC_AGGRESSIVE_DECOMMIT=1`",
    "mimalloc": " with `MIMALLOC_PURGE_DELAY=0`, or before 2.1 `MIMALLOC_DECOMMIT_DELAY=0`",
}


def _sites_active_during(account: Account) -> dict[Site, float]:
    """Return the largest rise of each site since the free heap began to grow.

    The blocks that pin a heap are small, so the heap walks may have no sample of one. The lines
    that allocated during the growth are then the best lead.
    """
    site_table = account.process.sites
    during = site_table.high[site_table.index_at(account.rate.start_s) :]
    rises = (during - np.minimum.accumulate(during)).max(axis=0, initial=0)
    gains = zip(site_table.sites, rises.tolist(), strict=True)
    return {site: size for site, size in gains if size and site.place and not site.is_import}


def free_space_finding(job: Job, cause: JudgedCause) -> Finding:
    """Return the finding, with the cure for the allocator that holds the free space."""
    first = cause.accounts[0]
    size = format_size(sum(each.rate.total_growth for each in cause.accounts))
    how = " (inferred, as its live blocks do not grow)" if first.is_inferred else ""
    summary = (
        f"{gain_phrase(job, cause.accounts, 'heap')} that is free but not given back{how}: "
        f"{size} lies unused in {first.owner}."
    )
    allocator = next(filter(None, map(allocator_of, first.process.libraries)), "")
    advice = _CURES[first.owner or ""].format(setting=_RELEASE_SETTINGS.get(allocator, ""))
    finding = growth_finding(job, cause, kind="fragmentation", summary=summary, advice=advice)
    suspects = ((each.process, _sites_active_during(each)) for each in cause.accounts)
    return replace(finding, sites=finding.sites or report_sites(suspects))
