"""Builds a job's growing accounts, with one module for each source of evidence.

An account is one owner's part of a process's memory: see `account`. A builder estimates its growth,
and leaves the verdict to `decide`. This package may import `estimate` and `accounting`.
"""

from collections.abc import Iterator

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounts import (
    bounds,
    brief,
    children,
    copies,
    generations,
    gpu,
    heap,
    private,
    runtime_heaps,
    shared,
    single_call,
    starting,
    tensors,
    threads,
)
from memwhy.diagnose.accounts.account import Account
from memwhy.model.recording import Process


def of_private_memory(job: Job, process: Process) -> Iterator[Account]:
    """Return the accounts of a process's anonymous memory, split by kind and then by holder."""
    work = job.work_of(process)
    sized = threads.with_threads(process, work, private.accounts(process, work))
    sized = brief.with_last_moments(job, process, sized)
    divided = heap.divided(process, work, sized, job.allowed)
    return (single_call.judged_by_holder(job, account) for account in divided)


def _of_this_run(job: Job) -> list[Account]:
    """Run every builder, and add the declared bounds and the doubts of start-up."""
    found: list[Account] = []
    for process in job.processes:
        found += of_private_memory(job, process)
        found += runtime_heaps.accounts(process, job.work_of(process))
    for host in job.hosts.values():
        found += [*children.accounts(job, host), *shared.accounts(job, host)]
    found += [*copies.accounts(job), *gpu.accounts(job)]
    found += [account for share in job.cuda_shares for account in tensors.accounts(job, share)]
    return [starting.with_doubt(job, bounds.with_declared_bound(job, x)) for x in found]


def accounts_of(job: Job) -> list[Account]:
    """Return all of a job's growing accounts, with the evidence from earlier workers and runs."""
    return generations.carried_over(job, _of_this_run)
