"""Tells the work of one library call from a leak inside it, in a job that ran to its end.

A call that the script makes only once, such as `load_workbook()` or `model.fit()`, may grow for
minutes. The stack cannot show whether it builds its result or leaks in a loop, but the holder can.
"""

import posixpath
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

from memwhy.diagnose.accounting.holders import variable_and_function
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.positions import users_frames
from memwhy.diagnose.accounts.account import COUNTED_S, Account, Doubt, Evidence
from memwhy.diagnose.series.floor import MIN_STEPS, is_majority
from memwhy.holder import ON_STACK, Holder
from memwhy.model.sites import Site

_MAY_BE_ITS_RESULT = Doubt(
    "inside one call, which may only be building its result",
    "To tell, make that call several times in a loop and drop each result: only a leak adds up.",
)


def _is_under_one_call(site: Site) -> bool:
    """Whether the script enters the library only once, though that may call the script back."""
    outer = takewhile(lambda frame: frame.origin != "package", reversed(site.stack))
    return replace(site, stack=tuple(outer)[::-1]).is_straight_line


def _is_from_launcher(site: Site) -> bool:
    """Whether the script only launches an installed program, so its one call is all the work."""
    scripts = (frame.file or "" for frame in users_frames(site)[:1])
    return any(posixpath.dirname(path).endswith("/bin") for path in scripts)


def _is_mostly(account: Account, is_wanted: Callable[[Site], bool]) -> bool:
    wanted_bytes = sum(size for site, size in account.sites.items() if is_wanted(site))
    return is_majority(wanted_bytes, max(account.rate.growth, sum(account.sites.values())))


def _is_calls_own(holder: Holder, account: Account) -> bool:
    """Whether the holder is a local variable inside the call, and so ends when that returns.

    The script's own variables outlive the call, and so does the object whose method it is.
    """
    variable, function = variable_and_function(holder)
    scripts = {frame.function for site in account.sites for frame in users_frames(site)}
    is_local = holder.types[:1] == ("frame",) and function not in {"", *scripts}
    return variable.startswith(ON_STACK) or (is_local and variable.partition(".")[0] != "self")


def judged_by_holder(job: Job, account: Account) -> Account:
    """Mark the growth of a single call as a stage, or as doubtful, unless it is shown to leak.

    Lost blocks, cycles and a container that outlives the call and keeps gaining all show a leak.
    A call in which the job marks steps is a loop by the user's own word.
    """
    holder, process = next(iter(account.holders), Holder(state="unsure")), account.process
    is_lost = account.evidence is Evidence.LOST or holder.state == "cycle"
    if is_lost or account.bound or not job.has_succeeded(process):
        return account
    is_loop = job.steps_during(account.rate) >= MIN_STEPS or _is_mostly(account, _is_from_launcher)
    if is_loop or not _is_mostly(account, _is_under_one_call):
        return account
    stage = replace(account, is_repeated=False)
    doubted = replace(account, doubt=_MAY_BE_ITS_RESULT)
    if _is_calls_own(holder, account):
        return stage
    is_gaining = (holder.entries_per_second or 0) > 0
    if is_gaining or not _is_mostly(account, lambda site: site.is_straight_line):
        return account
    # Only a call that is most of the job, and long enough to be counted, may be its main loop.
    lasted_s, life_s = account.rate.lasted_s, process.end_s - process.start_s
    return doubted if lasted_s >= COUNTED_S and is_majority(lasted_s, life_s) else stage
