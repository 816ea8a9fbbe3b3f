"""Bounds that the job declares, or that the user gives with `--allow`. One that has been outgrown
bounds nothing."""

from collections.abc import Mapping
from dataclasses import replace

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.accounts.account import Account, Bound, Cap
from memwhy.holder import SHARED, Holder
from memwhy.runtimes.servers import declared_bound

# A walk's rate and the process's differ by up to this share, even where one holder has it all. A
# bound is outgrown when growth has passed it by this share of the whole.
TOLERANCE = 0.15
# A server has set itself up by this age. What it holds then is no part of its cache.
SET_UP_S = 2


def is_name_of(name: str, holder: Holder) -> bool:
    """The module or the object in front of a holder's name may be left out."""
    return any(f".{each}".endswith(f".{name}") for each in holder.path[:1])


def has_room(holder: Holder) -> bool:
    """Whether its container has a capacity, and is on its way there."""
    return None not in (holder.capacity, holder.entries) and (holder.entries_per_second or 0) > 0


def bound_of(holder: Holder, allowed: Mapping[str, int]) -> Bound | None:
    """As it stood at the walk. A capacity bounds nothing that something else refers to as well."""
    for name in (each for each in allowed if holder.state == "kept" and is_name_of(each, holder)):
        return Bound(Cap.ALLOWED, name, allowed[name], allowed[name] - (holder.retained_bytes or 0))
    if not has_room(holder) or SHARED in holder.traits:
        return None
    capacity, entry_bytes = holder.capacity or 0, holder.rate / (holder.entries_per_second or 1)
    return Bound(
        Cap.CAPACITY, holder.path[0], capacity, (capacity - (holder.entries or 0)) * entry_bytes
    )


def unless_outgrown(bound: Bound, gained_bytes: float, size_bytes: float) -> Bound | None:
    room_bytes = bound.room_bytes - gained_bytes
    is_outgrown = -room_bytes > TOLERANCE * size_bytes + NOISE_BYTES
    return None if is_outgrown else bound._replace(room_bytes=max(0.0, room_bytes))


def _of_server(job: Job, account: Account) -> Bound | None:
    process, declared = account.process, declared_bound(account.process)
    if not declared or account.memory != declared.memory:
        return None
    used = process.memory.shared if declared.memory == "shared" else process.private
    # One that was found running may have filled its cache before.
    is_new = job.recording.mode == "run" or process.start_s > 0
    gained_bytes = used.at(account.rate.end_s) - is_new * used.at(process.start_s + SET_UP_S)
    bound = Bound(Cap.SETTING, declared.setting, declared.size_bytes, declared.size_bytes)
    return unless_outgrown(bound, gained_bytes, used.peak)


def _of_role(job: Job, account: Account) -> Bound | None:
    process = account.process
    name = next((each for each in (process.label, process.group) if each in job.allowed), None)
    if name is None or account.memory in ("gpu", "processes"):
        return None
    bound = Bound(Cap.ALLOWED, name, job.allowed[name], job.allowed[name])
    return unless_outgrown(bound, process.rss.at(account.rate.end_s), 0)


def with_declared_bound(job: Job, account: Account) -> Account:
    return replace(
        account, bound=_of_server(job, account) or account.bound or _of_role(job, account)
    )
