"""Compares the hosts' own totals, as `free` or /proc/meminfo gives them.

They decide a verdict only for pasted text that lists no processes.
"""

from collections.abc import Callable

from memwhy.comparison.groups import changes_of
from memwhy.model.comparison import HostChange
from memwhy.model.gauges import HostUsage
from memwhy.model.recording import Recording
from memwhy.model.series import Series

_Column = Callable[[HostUsage], Series]
_UNRECLAIMABLE: dict[str, _Column] = {
    "heap": lambda usage: usage.anonymous,
    "shared": lambda usage: usage.shared,
    "kernel": lambda usage: usage.kernel,
}
_KINDS: dict[str, _Column] = _UNRECLAIMABLE | {"file": lambda usage: usage.cached}


def _last(recording: Recording, column: _Column) -> int | None:
    """Return a column's last reading, summed over the hosts, or None if any host lacks it."""
    columns = [column(host.usage) for host in recording.hosts]
    return int(sum(each.low[-1] for each in columns)) if all(map(len, columns)) else None


def _used_bytes(recording: Recording) -> int | None:
    """Return the memory that the kernel cannot give to new work, at the last reading."""
    limits = [limit for host in recording.hosts for limit in host.limits if limit.source == "host"]
    available = _last(recording, lambda usage: usage.available)
    if limits and available is not None:
        return sum(limit.value for limit in limits) - available
    parts = [_last(recording, column) for column in _UNRECLAIMABLE.values()]
    parts.append(_last(recording, lambda usage: usage.used))
    return sum(filter(None, parts)) or None


def host_change(before: Recording, after: Recording) -> HostChange:
    available = [_last(each, lambda usage: usage.available) for each in (before, after)]
    return HostChange(_used_bytes(before), _used_bytes(after), available[0], available[1])


def host_kinds(before: Recording, after: Recording) -> dict[str, int]:
    """Return the change in each kind of memory that both sides give, the largest first."""
    sides = [
        {kind: size for kind, column in _KINDS.items() if (size := _last(each, column)) is not None}
        for each in (before, after)
    ]
    old, new = ({kind: side[kind] for kind in sides[0] if kind in sides[1]} for side in sides)
    kinds = changes_of(old, new)
    host = host_change(before, after)
    if "heap" not in kinds and host.before_used_bytes and host.after_used_bytes:
        # `free` does not tell the heap from the kernel's own memory, which is usually small.
        rest_bytes = host.after_used_bytes - host.before_used_bytes - kinds.get("shared", 0)
        kinds = changes_of({}, kinds | {"heap": rest_bytes})
    return kinds
