"""Builds the list that `report --explain` prints: every account, with its evidence and its rule.

An account is one owner's part of a process's memory. The ledger divides a process's resident memory
into columns by kind. Growing accounts take their bytes from those columns, and what is left of each
column is listed as settled, so that the list adds up to the process.
"""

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
    LedgerPart,
    ledger_of,
)
from memwhy.diagnose.accounting.lines import of_every_age
from memwhy.diagnose.accounting.sites import name_line
from memwhy.diagnose.accounts.account import Account
from memwhy.diagnose.decide import Decision
from memwhy.diagnose.judge import causes_of
from memwhy.diagnose.series.phases import working_life
from memwhy.model.recording import Process
from memwhy.model.report import ReportedAccount
from memwhy.units import format_size

# The ledger columns from which each kind of account takes its bytes, in order. Any other kind uses
# the column of its own name, or is not part of its process's resident memory.
_COLUMNS = {
    **dict.fromkeys((Kind.TRACED, Kind.HOLDER, Kind.ONCE, Kind.RESERVE), (TRACED, UNEXPLAINED)),
    Kind.FREE_ARENAS: (UNEXPLAINED,),
    Kind.FREE_HEAP: (FREE_HEAP, UNEXPLAINED),
    Kind.SEGMENTS: (SHARED,),
}
_SETTLED_RULE = "it ends level, or in a cycle that it has been through before"
_RULES_BY_KIND = dict.fromkeys(
    (Kind.FILE, Kind.RECLAIMABLE), "the kernel can take these pages back"
)


def _evidence(job: Job, account: Account) -> str:
    """Return the account's evidence as a list of phrases, such as "by size, steady for 2 min"."""
    rate, bound, top_sites = account.rate, account.bound, [*account.largest_sites[:1]]
    facts = [f"by {account.evidence}", f"{rate.shape} for {job.length(rate.lasted_s)}"]
    facts += [f"in {rate.steps} steps"] if rate.steps else []
    facts += [
        "with survivors of every age" for site in top_sites if site in of_every_age(account.process)
    ]
    facts += [f"kept by {each.path[0]}" for each in account.holders[:1] if each.path]
    facts += [f"from {line}" for site in top_sites if (line := name_line(site.caller))]
    facts += [f"{format_size(bound.room_bytes)} left of its bound"] if bound else []
    return ", ".join(facts)


def _take_bytes(remaining: dict[LedgerPart, float], account: Account) -> float:
    """Subtract the account's bytes from the `remaining` columns, and return how many it got.

    The account asks for what it gained, or for all that its holder retains if that is more.
    """
    retained = (each.retained_bytes or 0 for each in account.holders[:1])
    wanted_bytes, taken_bytes = max([account.rate.total_growth, *retained]), 0.0
    own_columns = [
        part
        for part in remaining
        if part.kind is account.kind and part.name in (None, account.owner)
    ]
    for part in _COLUMNS.get(account.kind, own_columns):
        part_bytes = min(wanted_bytes - taken_bytes, remaining.get(part, 0))
        remaining[part], taken_bytes = remaining.get(part, 0) - part_bytes, taken_bytes + part_bytes
    return taken_bytes


def _process_accounts(
    job: Job, process: Process, decisions: Mapping[Account, Decision]
) -> Iterator[ReportedAccount]:
    """Yield the process's judged accounts, and then the rest of each column, largest first."""
    life = working_life(job.work_of(process).in_service(process.private))
    table = ledger_of(process).at(np.array([life.start_s.max(initial=process.start_s)]))
    remaining = {part: float(size) for part, (size,) in table.items()}
    for account, decision in decisions.items():
        yield ReportedAccount(
            process=process.id,
            kind=account.kind,
            owner=account.owner,
            bytes=round(_take_bytes(remaining, account)),
            bytes_per_second=account.rate.mid,
            evidence=_evidence(job, account),
            state=decision.state.name.lower().replace("_", "-"),
            rule=decision.rule,
        )
    for part in sorted(filter(remaining.__getitem__, remaining), key=lambda part: -remaining[part]):
        yield ReportedAccount(
            process=process.id,
            kind=part.kind,
            owner=part.name,
            bytes=round(remaining[part]),
            bytes_per_second=None,
            evidence="by size",
            state="settled",
            rule=_RULES_BY_KIND.get(part.kind, _SETTLED_RULE),
        )


def accounts_of(job: Job, ids: Container[str] | None = None) -> Iterator[ReportedAccount]:
    """Yield the accounts of every process, or only of those whose id is in `ids`.

    A process's accounts add up to what it had resident when its work ended.
    """
    by_process: dict[Process, dict[Account, Decision]] = defaultdict(dict)
    for cause in causes_of(job):
        for account, decision in cause.decisions.items():
            by_process[account.process][account] = decision
    for process in job.processes:
        if ids is None or process.id in ids:
            yield from _process_accounts(job, process, by_process[process])
