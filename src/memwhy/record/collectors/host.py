"""The limits that apply to the whole job on this host, and how near to them it is."""

import os
import re
from typing import NamedTuple

from memwhy.probes import cgroup, proc
from memwhy.store import records
from memwhy.units import MIB, format_size

NEAR_SHARE = 0.9
# Unless the job holds this much of a host or cgroup that is nearly full, that is others' doing.
OWN_SHARE = 0.25


class Usage(NamedTuple):
    """Bytes, but for the counts of kills. A cgroup's figures are -1 where none limits the job."""

    available: int
    free: int
    shared: int
    cached: int
    dev_shm: int
    oom_kills: int
    cgroup_used: int
    cgroup_held: int  # what the kernel could not reclaim
    cgroup_oom_kills: int


def _dev_shm() -> tuple[int, int]:
    try:
        shm = os.statvfs("/dev/shm")
    except OSError:
        return 0, 0
    return shm.f_blocks * shm.f_frsize, (shm.f_blocks - shm.f_bfree) * shm.f_frsize


class Host:
    def __init__(self, limited_by: cgroup.Cgroup | None) -> None:
        self._cgroup = limited_by
        self.free_bytes = 0
        self._whole_bytes = proc.read_meminfo().get("MemTotal", 0)
        if limited_by:
            self._whole_bytes = min(self._whole_bytes, limited_by.limit_bytes)
        per_node = os.environ.get("SLURM_MEM_PER_NODE", "")
        self._scheduler_bytes = int(per_node) * MIB if per_node.isdecimal() else None

    def limits(self, given_bytes: int | None) -> list[records.Limit]:
        values = {
            "host": proc.read_meminfo().get("MemTotal"),
            "cgroup": self._cgroup.limit_bytes if self._cgroup else None,
            "user": given_bytes,
            "shm": _dev_shm()[0],
        }
        limits = [
            records.Limit(source=name, value=value) for name, value in values.items() if value
        ]
        if count := proc.read("/proc/sys/vm/max_map_count"):
            limits.append(records.Limit(source="mappings", value=int(count), unit="count"))
        return limits

    def warning(self, job_bytes: int, given_bytes: int | None) -> str | None:
        uses = [(job_bytes, given_bytes), (job_bytes, self._scheduler_bytes)]
        if job_bytes > OWN_SHARE * self._whole_bytes:
            uses.append((self._whole_bytes - self.free_bytes, self._whole_bytes))
        for used_bytes, limit_bytes in uses:
            if limit_bytes and used_bytes > NEAR_SHARE * limit_bytes:
                return (
                    f"{format_size(used_bytes)} of the {format_size(limit_bytes)} limit is in use."
                )
        return None

    def usage(self) -> Usage:
        meminfo = proc.read_meminfo()
        self.free_bytes = available = meminfo.get("MemAvailable", 0)
        kills = re.search(rb"\noom_kill (\d+)", proc.read("/proc/vmstat") or b"")
        used = held = cgroup_kills = -1
        if self._cgroup:
            (used, held), cgroup_kills = self._cgroup.usage(), self._cgroup.oom_kills()
            self.free_bytes = max(0, min(available, self._cgroup.limit_bytes - held))
        return Usage(
            available=available,
            free=meminfo.get("MemFree", 0),
            shared=meminfo.get("Shmem", 0),
            cached=meminfo.get("Active(file)", 0) + meminfo.get("Inactive(file)", 0),
            dev_shm=_dev_shm()[1],
            oom_kills=int(kills[1]) if kills else 0,
            cgroup_used=used,
            cgroup_held=held,
            cgroup_oom_kills=cgroup_kills,
        )
