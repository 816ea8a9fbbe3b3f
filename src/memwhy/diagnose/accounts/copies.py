"""Builds the accounts for copy-on-write: forked workers' own copies of their parent's pages.

No process's RSS shows this growth. It shows as shared pages that become private.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.accounts.account import Account
from memwhy.diagnose.estimate import Work, estimate
from memwhy.diagnose.series.floor import MIN_STEPS, is_majority
from memwhy.diagnose.series.phases import evenly, working_life
from memwhy.model.recording import Process
from memwhy.model.series import Series
from memwhy.units import MIB

# A forked Python copies a few MiB of its interpreter's own objects as it gets going.
MIN_COPIED_BYTES = 8 * MIB


def _copied(process: Process) -> Series:
    """Return the bytes copied over time: pages that left the shared ones and joined the private."""
    private, inherited = process.detail.private, process.detail.inherited
    sizes = np.minimum(private.low - private.low[0], inherited.low[0] - inherited.low)
    copied = Series.of_points(private.start_s, sizes)
    # smaps is costly to read, so a large job has few readings. A copy is never undone, so it is
    # safe to interpolate.
    return working_life(evenly(copied) if len(copied) > MIN_STEPS else copied)


def families(job: Job) -> Iterator[dict[Process, Series]]:
    """Yield the forks of each role that copied much, each with its copied bytes over time."""
    found: dict[tuple[str, str], dict[Process, Series]] = defaultdict(dict)
    for process in job.processes:
        if process.is_fork and len(process.detail.private + process.detail.inherited) > 1:
            found[process.host, process.group][process] = _copied(process)
    for copies in found.values():
        if sum(each.low[-1] for each in copies.values()) >= MIN_COPIED_BYTES * np.sqrt(len(copies)):
            yield copies


def _of_family(job: Job, copies: dict[Process, Series]) -> list[Account]:
    """Return the accounts of the forks that copy for most of their lives, with no end in sight."""
    growing = [
        Account(process=worker, kind=Kind.COPIED, size=size, rate=rate.without_slight_slowing())
        for worker, size in copies.items()
        if (rate := estimate(size, Work(), NOISE_BYTES)) and rate.still_to_come is None
        if is_majority(rate.lasted_s, worker.end_s - worker.start_s)
    ]
    # The job's total must have grown too: when a parent ends or frees its copy, pages become
    # private with no copying at all.
    gains = (Stretch.of(x.rate).gain(job.host_of(x.process).job.total) for x in growing[:1])
    return growing if is_majority(sum(gains), sum(each.rate.growth for each in growing)) else []


def accounts(job: Job) -> list[Account]:
    return [account for copies in families(job) for account in _of_family(job, copies)]
