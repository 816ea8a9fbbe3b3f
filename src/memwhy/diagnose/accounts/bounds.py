"""Finds the bound on an account: a container's capacity, a server's setting, or `--allow`.

A bound that the account has already outgrown is ignored.
"""

import shlex
from collections.abc import Mapping
from dataclasses import replace

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.lines import NOISE_BYTES
from memwhy.diagnose.accounts.account import Account, AccountBound, Cap, Doubt
from memwhy.holder import SHARED, Holder
from memwhy.runtimes.servers import declared_bound

# A walk's rate and the process's differ by up to this share, even where one holder has it all. A
# bound is outgrown when growth has passed it by this share of the whole.
TOLERANCE = 0.15
# A server has set itself up by this age. What it holds then is not part of its cache.
SET_UP_S = 2


def is_name_of(name: str, holder: Holder) -> bool:
    """Whether `name` names a holder. The module or object in front of it may be left out."""
    return any(f".{each}".endswith(f".{name}") for each in holder.path[:1])


def has_room(holder: Holder) -> bool:
    """Whether the holder's container has a capacity, and is still growing towards it."""
    return None not in (holder.capacity, holder.entries) and (holder.entries_per_second or 0) > 0


def bound_of(holder: Holder, allowed: Mapping[str, int]) -> AccountBound | None:
    """Return a holder's bound as it stood at the walk, from `--allow` or from its capacity.

    A capacity is no bound if something else also refers to the entries, as eviction would not free
    them.
    """
    for name in (each for each in allowed if holder.state == "kept" and is_name_of(each, holder)):
        return AccountBound(
            Cap.ALLOWED, name, allowed[name], allowed[name] - (holder.retained_bytes or 0)
        )
    if not has_room(holder) or SHARED in holder.traits:
        return None
    capacity, entry_bytes = holder.capacity or 0, holder.rate / (holder.entries_per_second or 1)
    return AccountBound(
        Cap.CAPACITY, holder.path[0], capacity, (capacity - (holder.entries or 0)) * entry_bytes
    )


def unless_outgrown(
    bound: AccountBound, gained_bytes: float, size_bytes: float
) -> AccountBound | None:
    """Return the bound with `gained_bytes` taken off its room, or None if it was clearly passed.

    The tolerance is a share of `size_bytes`.
    """
    room_bytes = bound.room_bytes - gained_bytes
    is_outgrown = -room_bytes > TOLERANCE * size_bytes + NOISE_BYTES
    return None if is_outgrown else bound._replace(room_bytes=max(0.0, room_bytes))


def _server_bound(job: Job, account: Account) -> AccountBound | None:
    """Return the bound that a server's own setting puts on its cache."""
    process, declared = account.process, declared_bound(account.process)
    if not declared or account.memory != declared.memory:
        return None
    used = process.memory.shared if declared.memory == "shared" else process.private
    # A server that was already running when it was found may have filled its cache before.
    base_bytes = used.at(process.start_s + SET_UP_S) if job.saw_start_of(process) else 0
    gained_bytes = used.at(account.rate.end_s) - base_bytes
    bound = AccountBound(Cap.SETTING, declared.setting, declared.size_bytes, declared.size_bytes)
    return unless_outgrown(bound, gained_bytes, used.peak)


def _role_bound(job: Job, account: Account) -> AccountBound | None:
    """Return the bound that `--allow` puts on a whole process, by its label or its role."""
    process = account.process
    name = next((each for each in (process.label, process.group) if each in job.allowed), None)
    if name is None or account.memory in ("gpu", "processes"):
        return None
    bound = AccountBound(Cap.ALLOWED, name, job.allowed[name], job.allowed[name])
    return unless_outgrown(bound, process.rss.at(account.rate.end_s), 0)


def with_declared_bound(job: Job, account: Account) -> Account:
    """Set an account's bound to a server's setting, or else its own, or else its role's.

    Growth in a server whose setting could not be read is in doubt.
    """
    bound = _server_bound(job, account) or account.bound or _role_bound(job, account)
    setting, role = account.process.facts.get("unread-bound"), account.process.group
    if setting and account.memory == "heap" and role not in job.allowed:
        option = shlex.quote(f"{role}=SIZE").replace("{", "{{").replace("}", "}}")
        doubt = Doubt(
            f"which may be a cache that fills up to its `{setting}`",
            "The server has overwritten its command line, so its setting could not be read. If it "
            f"has one, add `--allow {option}`.",
        )
        return replace(account, bound=bound, doubt=doubt)
    return replace(account, bound=bound)
