"""Tells the work of one library call from a leak inside it, in a job that ran to its end.

A call that the script makes only once, such as `load_workbook()` or `model.fit()`, may grow for
minutes. The stack cannot show whether it builds its result or leaks in a loop, but the holder can.
"""

from dataclasses import replace

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounts.account import COUNTED_S, Account, Doubt, Evidence
from memwhy.diagnose.series.floor import is_majority
from memwhy.holder import ON_STACK, Holder

_MAY_BE_ITS_RESULT = Doubt(
    "inside one call, which may only be building its result",
    "To tell, make that call several times in a loop and drop each result: only a leak adds up.",
)


def _is_calls_own(holder: Holder, account: Account) -> bool:
    """Whether the holder is a local variable inside the call, and so ends when that returns.

    The script's own variables outlive the call, and so does the object whose method it is.
    """
    variable, _, place = holder.path[0].partition(" in ")
    function = place.removesuffix("()").rpartition(".")[2]
    scripts = {frame.function for site in account.sites for frame in site.call_path}
    is_local = holder.types[:1] == ("frame",) and function not in {"", *scripts}
    return variable.startswith(ON_STACK) or (is_local and variable.partition(".")[0] != "self")


def judged_by_holder(job: Job, account: Account) -> Account:
    """Mark the growth of a single call as a stage, or as doubtful, unless it is shown to leak.

    Lost blocks, cycles and a container that outlives the call and keeps gaining all show a leak.
    """
    once_bytes = sum(size for site, size in account.sites.items() if site.is_straight_line)
    is_one_call = is_majority(once_bytes, max(account.rate.growth, sum(account.sites.values())))
    holder = next(iter(account.holders), Holder(state="unsure"))
    is_lost = account.evidence is Evidence.LOST or holder.state == "cycle"
    if is_lost or account.bound or not (is_one_call and job.has_succeeded(account.process)):
        return account
    # A walk may take this long to name a holder, so that a briefer call need not have one.
    is_brief = account.rate.lasted_s < COUNTED_S
    if _is_calls_own(holder, account) if holder.state == "kept" else is_brief:
        return replace(account, is_repeated=False)
    return replace(account, doubt=_MAY_BE_ITS_RESULT) if holder.entries is None else account
