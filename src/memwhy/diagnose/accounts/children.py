"""Builds the account for child processes that pile up, even though none of them grows."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from memwhy.diagnose.accounting.composition import own_cost_bytes
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import Kind
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.accounting.peak import TOGETHER_S
from memwhy.diagnose.accounts.account import Account
from memwhy.diagnose.estimate import Work, estimate
from memwhy.model.recording import Host

# Fewer processes than this that start one after another are a service starting up, not a leak.
MIN_PROCESSES = 5


def accounts(job: Job, host: Host) -> Iterator[Account]:
    """Yield an account if the number of processes on a host keeps rising.

    It belongs to the parent that started most of them, and its owner is their commonest role.
    """
    if not (rate := estimate(host.job.processes, Work(), MIN_PROCESSES)):
        return
    late_s = rate.end_s - TOGETHER_S
    piled = [
        p for p in host.processes if rate.onset_s <= p.start_s < rate.end_s and p.end_s >= late_s
    ]
    names = Counter(process.group for process in piled)
    # Many different programs that start once each are also a start-up, unless there are very many.
    if max(names.values(), default=0) < MIN_PROCESSES and len(piled) < MIN_PROCESSES**2:
        return
    each_bytes = float(np.mean([own_cost_bytes(process, rate.end_s) for process in piled]))
    starters = Counter(process.parent for process in piled if process.parent).most_common()
    parents = (job.recording.processes[id_] for id_, _ in starters)
    first, *members = dict.fromkeys([*(each for each in parents if each not in piled), *piled])
    if each_bytes * rate.growth >= NOISE_BYTES:
        yield Account(
            process=first,
            kind=Kind.PROCESSES,
            size=host.job.total,
            rate=rate.scaled(each_bytes),
            owner=names.most_common(1)[0][0],
            members=tuple(members),
        )
