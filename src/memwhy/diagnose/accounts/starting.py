"""Casts doubt on growth in a service that has not begun to serve, which may only be loading."""

from dataclasses import replace

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.service_life import is_awaited, loading_s
from memwhy.diagnose.accounts.account import Account, Doubt
from memwhy.diagnose.series.floor import is_majority
from memwhy.lifecycle import LONGEST_START_UP_S

_NOT_READY = Doubt(
    "but it is still starting up",
    "What a service loads before it serves belongs to the peak: record until it has served for a "
    "while.",
)


def _is_importing(account: Account) -> bool:
    """Whether most of an account's growth is under an import, or it has no sites to tell by.

    That marks a worker that loads its application. Other forks of a server inherit the listener
    too.
    """
    sizes = account.sites
    importing_bytes = sum(size for site, size in sizes.items() if site.is_under_import)
    return not sizes or is_majority(importing_bytes, sum(sizes.values()))


def with_doubt(job: Job, account: Account) -> Account:
    """Add a doubt to the account if its process belongs to a service that is not ready yet."""
    process = account.process
    is_young = process.end_s - process.start_s < LONGEST_START_UP_S
    is_loading = is_awaited(process) and process.is_fork and _is_importing(account)
    is_loading |= is_majority(loading_s(process, account.rate.onset_s), account.rate.lasted_s)
    is_starting = is_young and (is_loading or is_awaited(job.host_of(process)))
    return (
        replace(account, doubt=_NOT_READY) if is_starting and job.is_service(process) else account
    )
