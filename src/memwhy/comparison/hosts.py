"""The host's own totals, which decide only where no processes are listed."""

from memwhy.comparison.groups import changes_of
from memwhy.model.comparison import HostChange
from memwhy.model.recording import Recording

_KINDS = {"heap": "anonymous", "shared": "shared", "kernel": "kernel", "file": "cached"}


def _last(recording: Recording, name: str) -> int | None:
    columns = [host.usage.series(name) for host in recording.hosts]
    return int(sum(each.low[-1] for each in columns)) if all(map(len, columns)) else None


def _used_bytes(recording: Recording) -> int | None:
    """What the kernel cannot give to new work."""
    limits = [limit for host in recording.hosts for limit in host.limits if limit.source == "host"]
    available = _last(recording, "available")
    if limits and available is not None:
        return sum(limit.value for limit in limits) - available
    parts = [_last(recording, name) for name in ("used", "anonymous", "shared", "kernel")]
    return sum(filter(None, parts)) or None


def host_change(before: Recording, after: Recording) -> HostChange:
    available = [_last(each, "available") for each in (before, after)]
    return HostChange(_used_bytes(before), _used_bytes(after), available[0], available[1])


def host_kinds(before: Recording, after: Recording) -> dict[str, int]:
    sides = [
        {kind: size for kind, name in _KINDS.items() if (size := _last(each, name)) is not None}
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
