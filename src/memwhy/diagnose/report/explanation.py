"""Every account of every process, with its evidence and the rule that decided it."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping

import numpy as np

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import (
    FREE_HEAP,
    SHARED,
    TRACED,
    UNEXPLAINED,
    Kind,
    Part,
    ledger_of,
)
from memwhy.diagnose.accounting.lines import of_every_age
from memwhy.diagnose.accounts.account import Account
from memwhy.diagnose.decide import Decision
from memwhy.diagnose.judge import causes_of
from memwhy.diagnose.series.phases import working_life
from memwhy.model.recording import Process
from memwhy.model.report import ReportedAccount
from memwhy.units import format_size

# The columns of the ledger from which an account's bytes are taken, in that order. An account of
# another kind has the column of that name, or is no part of its process's resident memory.
_COLUMNS = {
    **dict.fromkeys((Kind.TRACED, Kind.HOLDER, Kind.ONCE, Kind.RESERVE), (TRACED, UNEXPLAINED)),
    Kind.FREE_ARENAS: (UNEXPLAINED,),
    Kind.FREE_HEAP: (FREE_HEAP, UNEXPLAINED),
    Kind.SEGMENTS: (SHARED,),
}
_LEVEL = "it ends level, or in a cycle that it has been through before"
_RULES = dict.fromkeys((Kind.FILE, Kind.RECLAIMABLE), "the kernel can take these pages back")


def _evidence(job: Job, account: Account) -> str:
    rate, bound, place = account.rate, account.bound, [*account.largest_sites[:1]]
    facts = [f"by {account.evidence}", f"{rate.shape} for {job.length(rate.lasted_s)}"]
    facts += [f"in {rate.steps} steps"] if rate.steps else []
    facts += ["with survivors of every age" for x in place if x in of_every_age(account.process)]
    facts += [f"kept by {each.path[0]}" for each in account.holders[:1] if each.path]
    lines = (site.caller for site in place if site.caller and site.caller.line)
    facts += [f"from {(each.file or '').rpartition('/')[2]}:{each.line}" for each in lines]
    facts += [f"{format_size(bound.room_bytes)} left of its bound"] if bound else []
    return ", ".join(facts)


def _take(left: dict[Part, float], account: Account) -> float:
    """What it has gained, or all that its holder retains, as far as the columns have it."""
    retained = (each.retained_bytes or 0 for each in account.holders[:1])
    wanted_bytes, taken_bytes = max([account.rate.total_growth, *retained]), 0.0
    own = [
        part for part in left if part.kind is account.kind and part.name in (None, account.owner)
    ]
    for part in _COLUMNS.get(account.kind, own):
        part_bytes = min(wanted_bytes - taken_bytes, left.get(part, 0))
        left[part], taken_bytes = left.get(part, 0) - part_bytes, taken_bytes + part_bytes
    return taken_bytes


def _of_process(
    job: Job, process: Process, decisions: Mapping[Account, Decision]
) -> Iterator[ReportedAccount]:
    life = working_life(job.work_of(process).in_service(process.private))
    table = ledger_of(process).at(np.array([life.start_s.max(initial=process.start_s)]))
    left = {part: float(size) for part, (size,) in table.items()}
    for account, decision in decisions.items():
        yield ReportedAccount(
            process=process.id,
            kind=account.kind,
            owner=account.owner,
            bytes=round(_take(left, account)),
            bytes_per_second=account.rate.mid,
            evidence=_evidence(job, account),
            state=decision.state.name.lower().replace("_", "-"),
            rule=decision.rule,
        )
    for part in sorted(filter(left.__getitem__, left), key=lambda part: -left[part]):
        yield ReportedAccount(
            process=process.id,
            kind=part.kind,
            owner=part.name,
            bytes=round(left[part]),
            bytes_per_second=None,
            evidence="by size",
            state="settled",
            rule=_RULES.get(part.kind, _LEVEL),
        )


def accounts_of(job: Job, ids: Container[str] | None = None) -> Iterator[ReportedAccount]:
    """A process's accounts add up to what it had resident when its work ended. `ids` chooses
    processes."""
    by_process: dict[Process, dict[Account, Decision]] = defaultdict(dict)
    for cause in causes_of(job):
        for account, decision in cause.decisions.items():
            by_process[account.process][account] = decision
    for process in job.processes:
        if ids is None or process.id in ids:
            yield from _of_process(job, process, by_process[process])
