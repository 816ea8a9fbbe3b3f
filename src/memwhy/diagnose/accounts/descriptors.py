"""File descriptors that pile up. This account counts descriptors, where the others count bytes."""

import numpy as np

from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounts.account import Account, Evidence
from memwhy.diagnose.estimate import Work, estimate
from memwhy.model.recording import Process
from memwhy.model.series import Column, Readings
from memwhy.runtimes.interface import FULL_SHARE

# A pool of connections that follows its load moves by fewer than this, or this share of the limit.
LEAST_DESCRIPTORS, LEAST_SHARE = 64, 1 / 8


class Descriptors(Readings):
    open = Column()
    sockets = Column()
    files = Column()
    pipes = Column()
    limit = Column()


def descriptors_of(process: Process) -> Descriptors:
    return process.gauge("descriptors", Descriptors)


def limit_of(process: Process) -> float:
    limits = descriptors_of(process).limit.known()
    return float(limits.low[-1]) if limits else np.inf


def account_of(process: Process, work: Work) -> Account | None:
    counts, limit = descriptors_of(process).open, limit_of(process)
    # A count that stays at its limit has only been stopped.
    if len(counts) and counts.low[-1] >= FULL_SHARE * limit:
        counts = counts.between(
            -np.inf, counts.start_s[np.argmax(counts.low >= FULL_SHARE * limit)]
        )
    rate = estimate(counts, work, min(LEAST_DESCRIPTORS, LEAST_SHARE * limit))
    if not (rate and rate.is_steady):
        return None
    return Account(
        process=process, kind=Kind.DESCRIPTORS, size=counts, rate=rate, evidence=Evidence.COUNTS
    )
