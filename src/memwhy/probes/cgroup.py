"""Finds and reads the memory cgroup, v1 or v2, that limits a process, and the cgroups that may
freeze it."""

import functools
import os
import re
from dataclasses import dataclass, field, replace
from itertools import starmap

from memwhy.probes import proc

# v1 spells "no limit" as a number near 2**63.
UNLIMITED_BYTES = 1 << 60


@dataclass(frozen=True)
class Cgroup:
    """The cgroup whose limit a process would meet first."""

    folder: str
    version: int
    limit_bytes: int | None  # where the OOM killer runs; None if there is only a throttle
    # The cgroup whose memory.high slows the job down first. Its `limit_bytes` is that figure.
    throttle: "Cgroup | None" = None
    # The process's own cgroup, which is below `folder` if the limit is an ancestor's.
    inner_folder: str | None = field(default=None, compare=False)

    def usage(self) -> tuple[int, int] | None:
        """Return the bytes in use as the limit counts them, and the part that the kernel could not
        reclaim."""
        stat = _read_fields(f"{self.folder}/memory.stat")
        if self.version == 2:
            used = _read_number(f"{self.folder}/memory.current")
            reclaimable = sum(
                stat.get(n, 0) for n in ("active_file", "inactive_file", "slab_reclaimable")
            )
        else:
            used = _read_number(f"{self.folder}/memory.usage_in_bytes")
            reclaimable = stat.get("total_active_file", 0) + stat.get("total_inactive_file", 0)
            # v1 does not split up kernel memory. Where large, it is cached names and inodes.
            reclaimable += _read_number(f"{self.folder}/memory.kmem.usage_in_bytes") or 0
        return None if used is None else (used, max(0, used - reclaimable))

    def swap_room_bytes(self) -> int | None:
        """Return how much more the cgroup may swap out, or None if only the host limits that."""
        rooms = []
        folder = self.inner_folder or self.folder
        if self.version == 1:  # v1 limits memory and swap together
            both_bytes = _read_number(f"{self.folder}/memory.memsw.limit_in_bytes")
            swapped_bytes = _read_fields(f"{self.folder}/memory.stat").get("total_swap", 0)
            if _read_number(f"{folder}/memory.swappiness") == 0:
                rooms.append(0)
            elif both_bytes and self.limit_bytes and both_bytes < UNLIMITED_BYTES:
                rooms.append(both_bytes - self.limit_bytes - swapped_bytes)
        while self.version == 2 and os.path.exists(f"{folder}/memory.max"):
            if (most_bytes := _read_number(f"{folder}/memory.swap.max")) is not None:
                rooms.append(most_bytes - (_read_number(f"{folder}/memory.swap.current") or 0))
            folder = os.path.dirname(folder)
        return max(0, min(rooms)) if rooms else None

    def events(self) -> dict[str, int]:
        """Return the counts of events, such as `oom_kill`. v1 counts a kill only in its victim's
        own cgroup."""
        if self.version == 2:
            return _read_fields(f"{self.folder}/memory.events")
        folders = {self.folder, self.inner_folder or self.folder}
        kills = [_read_fields(f"{folder}/memory.oom_control").get("oom_kill") for folder in folders]
        return {"oom_kill": sum(filter(None, kills))} if set(kills) != {None} else {}


def _read_fields(path: str) -> dict[str, int]:
    pairs = re.findall(rb"^(\w+) (\d+)$", proc.read(path) or b"", re.MULTILINE)
    return {name.decode(): int(value) for name, value in pairs}


def _read_number(path: str) -> int | None:
    data = (proc.read(path) or b"").strip()
    return int(data) if data.isdigit() else None


def _unescape(text: str) -> str:
    """Undo the octal escapes in a path from mountinfo."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)


def _memberships(folder: str, controller: str) -> list[tuple[int, str]]:
    """Return the version and path of a process's cgroups for one controller. v1 comes first: on a
    hybrid system, the v2 tree lacks a controller that v1 has."""
    lines = os.fsdecode(proc.read(f"{folder}/cgroup") or b"").splitlines()
    entries = [line.split(":", 2) for line in lines if line.count(":") >= 2]
    v1 = [(1, path) for _, controllers, path in entries if controller in controllers.split(",")]
    v2 = [(2, path) for number, _, path in entries if number == "0"]
    return v1 + v2


def _find_mount(folder: str, controller: str, version: int, path: str) -> tuple[str, str] | None:
    """Return the mount point of a cgroup's hierarchy, and the cgroup's folder in it. A container
    mounts only its own subtree."""
    for line in os.fsdecode(proc.read(f"{folder}/mountinfo") or b"").splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split() or ["", ""]
        if (
            kind == "cgroup2"
            if version == 2
            else kind == "cgroup" and controller in options.split(",")
        ):
            root, point = map(_unescape, mount.split()[3:5])
            relative = os.path.relpath(path, root)
            if not relative.startswith(".."):
                return point, os.path.normpath(os.path.join(point, relative))
    return None


def _lowest_limit(limits: list[tuple[int | None, str, int]]) -> Cgroup | None:
    """Return the cgroup with the lowest of these limits, each a size, a folder and a version. Of
    equal limits the outermost wins, as the most counts against it."""
    real = [(size, len(folder), folder, v) for size, folder, v in limits if size is not None]
    size_bytes, _, folder, version = min(real, default=(UNLIMITED_BYTES, 0, "", 0))
    return Cgroup(folder, version, size_bytes) if size_bytes < UNLIMITED_BYTES else None


def tightest(folder: str, top: str = "/") -> Cgroup | None:
    """Return the cgroup with the lowest limit among `folder` and its ancestors up to `top`."""
    folders = [folder]
    while folders[-1] not in (top, "/", ""):
        folders.append(os.path.dirname(folders[-1]))
    limits = [(_read_number(f"{each}/memory.max"), each, 2) for each in folders]
    limits += [(_read_number(f"{each}/memory.limit_in_bytes"), each, 1) for each in folders]
    # In a container the ancestors are out of sight, but v1 tells their least limit.
    inherited = _read_fields(f"{folders[-1]}/memory.stat").get("hierarchical_memory_limit")
    hard = _lowest_limit([*limits, (inherited, folders[-1], 1)])
    throttle = _lowest_limit([(_read_number(f"{each}/memory.high"), each, 2) for each in folders])
    if hard is None:
        return throttle and Cgroup(throttle.folder, 2, None, throttle)
    is_first = throttle and (throttle.limit_bytes or 0) < (hard.limit_bytes or 0)
    return replace(hard, throttle=throttle if is_first else None, inner_folder=folder)


def find(process_folder: str = "/proc/self", own_folder: str = "/proc/self") -> Cgroup | None:
    """Return the cgroup that limits a process, if any does. The process's /proc folder says which
    cgroup it is in, and our own mounts say where that is."""
    memberships = _memberships(process_folder, "memory")
    mounted = _find_mount(own_folder, "memory", *memberships[0]) if memberships else None
    return tightest(mounted[1], mounted[0]) if mounted else None


@functools.lru_cache(maxsize=64)  # a job's processes mostly share their cgroups
def _freezer_file(version: int, path: str) -> str | None:
    mounted = _find_mount("/proc/self", "freezer", version, path)
    file = mounted and os.path.join(
        mounted[1], "freezer.state" if version == 1 else "cgroup.events"
    )
    return file if file and os.path.exists(file) else None


def freezer_files(process_folder: str) -> tuple[str, ...]:
    """Return the files that say whether a process is frozen, as by `docker pause`."""
    return tuple(filter(None, starmap(_freezer_file, _memberships(process_folder, "freezer"))))


def is_frozen(freezer_file: str) -> bool:
    return bool(re.search(rb"^(FROZEN|frozen 1)$", proc.read(freezer_file) or b"", re.MULTILINE))


def members(folder: str) -> set[int]:
    """Return the pids in a cgroup and in all below it."""
    lists = (proc.read(f"{each}/cgroup.procs") or b"" for each, _, _ in os.walk(folder))
    return {int(pid) for listed in lists for pid in listed.split() if pid.isdigit()}
