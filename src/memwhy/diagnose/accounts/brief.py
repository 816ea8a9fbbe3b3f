"""Evidence that needs no curve: the tracer's view of a process's peak, and of its exit.

A very short process is judged by what it held at its peak. And a leak and a loader grow alike until
Python shuts down, but then the loader's data is freed and the leaked blocks are not.
"""

from dataclasses import replace

from memwhy.diagnose.accounting.attribution import by_line, line_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounting.peak import held_at_own_peak, scaled_to
from memwhy.diagnose.accounting.pools import with_pools
from memwhy.diagnose.accounts.account import Account, Evidence
from memwhy.diagnose.series.floor import MIN_STEPS, is_majority
from memwhy.diagnose.series.phases import MIN_POINTS
from memwhy.diagnose.series.rate import Rate
from memwhy.model.recording import Process
from memwhy.model.series import POLL_SKEW_S
from memwhy.model.sites import Site
from memwhy.units import MIB

# Libraries keep tables of their own to the end, but not this much for one line of the job.
MIN_BYTES, MIN_BLOCKS = 8 * MIB, 2000
# A leak repeats a few stacks. Code that builds a large table goes through many.
FEW_STACKS = 6


def has_curve(job: Job, process: Process) -> bool:
    """Whether the process has enough readings to estimate a trend from."""
    return job.is_long_enough or len(process.memory) >= 2 * MIN_POINTS


def _is_once(site: Site, size_bytes: float) -> bool:
    """Whether a site allocates only once: an import, straight-line code, a pool or a few blocks."""
    is_few_blocks = size_bytes < MIN_STEPS * (site.block_bytes or 0)
    return site.is_import or site.is_straight_line or site.kind == "pool" or is_few_blocks


def _at_peak(process: Process) -> list[Account]:
    """Return an account for what repeated code held at the peak of a process with few readings."""
    held = with_pools(held_at_own_peak(process))
    sites = {site: size for site, size in held.items() if not _is_once(site, size)}
    size_bytes = (
        sum(sites.values()) if process.traced else process.private.peak - process.private.at(0)
    )
    if size_bytes < MIN_BYTES:
        return []
    rate = Rate.uneven(size_bytes, process.start_s, process.end_s + POLL_SKEW_S)
    kind = Kind.TRACED if sites else Kind.UNEXPLAINED
    return [Account(process=process, kind=kind, size=process.private, rate=rate, sites=sites)]


def _never_freed(process: Process) -> dict[Site, float]:
    """Return the sites of a line that left thousands of blocks after Python's shutdown."""
    survivors = process.survivors or {}
    own = (x for x in survivors if x.caller and x.caller.is_python and not x.is_import)
    sizes = {site: float(survivors[site][0]) for site in own}
    lines = by_line(sizes)
    line = max(lines, key=lines.__getitem__, default=None)
    sizes = {site: size for site, size in sizes.items() if line_of(site) == line}
    stacks = sorted(size for site, size in sizes.items() if not site.is_folded)
    is_leak = (
        sum(survivors[site][1] for site in sizes) >= MIN_BLOCKS
        and is_majority(sum(stacks[-FEW_STACKS:]), sum(sizes.values()))
        and sum(sizes.values()) >= MIN_BYTES
    )
    return scaled_to(sizes, process.peak_rss_bytes) if is_leak else {}


def with_last_moments(job: Job, process: Process, accounts: list[Account]) -> list[Account]:
    """Mark a traced account as lost if most of its growth outlived Python's shutdown.

    For a process with too few readings, `accounts` is first replaced by one for its peak.
    """
    lost = _never_freed(process)

    def with_evidence(account: Account) -> Account:
        is_lost = account.kind is Kind.TRACED and is_majority(
            sum(lost.values()), account.rate.growth
        )
        return replace(account, evidence=Evidence.LOST) if is_lost else account

    return [*map(with_evidence, accounts if has_curve(job, process) else _at_peak(process))]
