"""Reads the memory limits that apply to the whole job on this host, and how near to them it is."""

import os
import re
from typing import NamedTuple

from memwhy.probes import cgroup, proc
from memwhy.store import records
from memwhy.units import MIB, format_size

# The user is warned when this share of a limit is in use.
NEAR_SHARE = 0.9
# A host or cgroup that is nearly full is others' doing, unless the job holds this share of it.
OWN_SHARE = 0.25
UNKNOWN = -1


class HostReading(NamedTuple):
    """One reading of the host and the job's cgroup. Sizes are bytes, and the rest are counts of
    events. A figure that the kernel does not give is UNKNOWN."""

    available: int
    free: int
    shared: int
    cached: int
    dev_shm: int
    oom_kills: int
    cgroup_used: int
    cgroup_held: int  # what the kernel could not reclaim
    cgroup_oom_kills: int
    cgroup_ooms: int  # times that it was full, with nothing left to reclaim
    throttle_held: int  # of the cgroup with the memory.high
    throttle_events: int
    cgroup_swap_free: int  # what it may still swap out, once it is at its limit


def _dev_shm() -> tuple[int, int]:
    """Return the size of /dev/shm and the bytes in use there."""
    try:
        shm = os.statvfs("/dev/shm")
    except OSError:
        return 0, 0
    return shm.f_blocks * shm.f_frsize, (shm.f_blocks - shm.f_bfree) * shm.f_frsize


class HostMemory:
    """The host's memory, and that of the cgroup `limited_by`."""

    def __init__(self, limited_by: cgroup.Cgroup | None) -> None:
        self._cgroup = limited_by
        self._throttle = limited_by and limited_by.throttle
        self.free_bytes = 0  # under the host's and the cgroups' limits, at the last `usage`
        self._whole_bytes = proc.read_meminfo().get("MemTotal", 0)
        if limited_by and limited_by.limit_bytes:
            self._whole_bytes = min(self._whole_bytes, limited_by.limit_bytes)
        per_node = os.environ.get("SLURM_MEM_PER_NODE", "")
        self._scheduler_bytes = int(per_node) * MIB if per_node.isdecimal() else None

    def limits(self, given_bytes: int | None) -> list[records.LimitRecord]:
        """Return a record for each limit in force. `given_bytes` is the user's `--limit`."""
        values = {
            "host": proc.read_meminfo().get("MemTotal"),
            "cgroup": self._cgroup.limit_bytes if self._cgroup else None,
            "cgroup-high": self._throttle.limit_bytes if self._throttle else None,
            "user": given_bytes,
            "shm": _dev_shm()[0],
        }
        limits = [
            records.LimitRecord(source=name, value=value) for name, value in values.items() if value
        ]
        if count := proc.read("/proc/sys/vm/max_map_count"):
            limits.append(records.LimitRecord(source="mappings", value=int(count), unit="count"))
        return limits

    def room_bytes(self, job_bytes: int, given_bytes: int | None) -> int:
        """Return how much the job can grow before it meets any limit, `--limit` and Slurm's
        included."""
        limits_bytes = filter(None, (given_bytes, self._scheduler_bytes))
        return max(0, min([self.free_bytes, *(each - job_bytes for each in limits_bytes)]))

    def warning(self, job_bytes: int, given_bytes: int | None) -> str | None:
        """Return a sentence for the user if the job is near a limit."""
        uses = [(job_bytes, given_bytes), (job_bytes, self._scheduler_bytes)]
        if job_bytes > OWN_SHARE * self._whole_bytes:
            uses.append((self._whole_bytes - self.free_bytes, self._whole_bytes))
        for used_bytes, limit_bytes in uses:
            if limit_bytes and used_bytes > NEAR_SHARE * limit_bytes:
                return (
                    f"{format_size(used_bytes)} of the {format_size(limit_bytes)} limit is in use."
                )
        return None

    def _cgroup_usage(self, group: cgroup.Cgroup | None) -> tuple[int, int, dict[str, int]]:
        """Return a cgroup's used bytes, unreclaimable bytes and event counts, and lower
        `free_bytes` to its headroom."""
        usage = group and group.usage()
        if group and usage and group.limit_bytes:
            self.free_bytes = max(0, min(self.free_bytes, group.limit_bytes - usage[1]))
        return *(usage or (UNKNOWN, UNKNOWN)), group.events() if group else {}

    def _swap_free_bytes(self, meminfo: dict[str, int]) -> int:
        """Return how much more the job's cgroup may swap out."""
        if not self._cgroup or "SwapFree" not in meminfo:
            return UNKNOWN
        host_bytes = meminfo["SwapFree"]
        own_bytes = self._cgroup.swap_room_bytes() if host_bytes else None
        return host_bytes if own_bytes is None else min(own_bytes, host_bytes)

    def usage(self) -> HostReading:
        """Take a reading, and update `free_bytes`."""
        meminfo = proc.read_meminfo()
        self.free_bytes = meminfo.get("MemAvailable", meminfo.get("MemFree", 0))
        kills = re.search(rb"\noom_kill (\d+)", proc.read("/proc/vmstat") or b"")
        used, held, events = self._cgroup_usage(self._cgroup)
        _, throttle_held, throttle_events = self._cgroup_usage(self._throttle)
        cached = [meminfo[name] for name in ("Active(file)", "Inactive(file)") if name in meminfo]
        return HostReading(
            available=meminfo.get("MemAvailable", UNKNOWN),
            free=meminfo.get("MemFree", UNKNOWN),
            shared=meminfo.get("Shmem", UNKNOWN),
            cached=sum(cached) if cached else UNKNOWN,
            dev_shm=_dev_shm()[1],
            oom_kills=int(kills[1]) if kills else UNKNOWN,
            cgroup_used=used,
            cgroup_held=held,
            cgroup_oom_kills=events.get("oom_kill", UNKNOWN),
            cgroup_ooms=events.get("oom", UNKNOWN),
            throttle_held=throttle_held,
            throttle_events=throttle_events.get("high", UNKNOWN),
            cgroup_swap_free=self._swap_free_bytes(meminfo),
        )
