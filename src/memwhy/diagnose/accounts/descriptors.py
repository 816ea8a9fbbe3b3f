"""Builds the account for file descriptors that pile up. It is in descriptors, and not in bytes."""

import numpy as np

from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounts.account import POOL_SWING, Account, Evidence
from memwhy.diagnose.estimate import Work, estimate
from memwhy.diagnose.series.phases import working_life
from memwhy.model.recording import Process
from memwhy.model.series import Column, Readings
from memwhy.runtimes.interface import FULL_SHARE

# Under a low `ulimit -n`, this share of it is already more than a pool's swing.
MIN_SHARE = 1 / 8


class DescriptorGauge(Readings):
    """The gauge of a process's open descriptors: in all, by kind, and their limit."""

    open = Column()
    sockets = Column()
    files = Column()
    pipes = Column()
    limit = Column()


def descriptors_of(process: Process) -> DescriptorGauge:
    return process.gauge("descriptors", DescriptorGauge)


def limit_of(process: Process) -> float:
    """Return the process's latest limit on open descriptors, or infinity."""
    limits = descriptors_of(process).limit.known()
    return float(limits.low[-1]) if limits else np.inf


def account_of(process: Process, work: Work) -> Account | None:
    """Return an account if the number of open descriptors rises steadily."""
    counts, limit = working_life(descriptors_of(process).open), limit_of(process)
    # A count that stays at its limit has not levelled off by itself, so only the rise is tested.
    if len(counts) and counts.low[-1] >= FULL_SHARE * limit:
        counts = counts.between(
            -np.inf, counts.start_s[np.argmax(counts.low >= FULL_SHARE * limit)]
        )
    rate = estimate(counts, work, min(POOL_SWING, MIN_SHARE * limit))
    if not (rate and rate.is_steady):
        return None
    return Account(
        process=process, kind=Kind.DESCRIPTORS, size=counts, rate=rate, evidence=Evidence.COUNTS
    )
