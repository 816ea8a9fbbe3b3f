"""Measures shared memory that exists whether or not any process maps it: files in /dev/shm, memfds
and System V segments."""

import os
from typing import NamedTuple

from memwhy.probes import proc

BLOCK_BYTES = 512  # the unit of st_blocks


class ShmSegment(NamedTuple):
    id: bytes  # device and inode, as smaps writes them
    name: str
    size_bytes: int
    resident_bytes: int


def stat_file(path: bytes, name: bytes | None = None) -> ShmSegment | None:
    """Measure a file on a tmpfs, or return None if it is gone. `name` is shown in place of its
    path."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    inode = b"%02x:%02x %d" % (os.major(status.st_dev), os.minor(status.st_dev), status.st_ino)
    return ShmSegment(
        inode, proc.text(name or path), status.st_size, status.st_blocks * BLOCK_BYTES
    )


def open_nameless_files(folder: str) -> list[ShmSegment]:
    """Return the memfds and unlinked /dev/shm files that a process keeps alive by a descriptor."""
    segments = []
    try:
        for fd in os.listdir(os.fsencode(f"{folder}/fd")):
            link = os.fsencode(f"{folder}/fd/") + fd
            name = os.readlink(link)
            if name.startswith((b"/memfd:", b"/dev/shm/")) and name.endswith(b" (deleted)"):
                segments.append(stat_file(link, name))
    except OSError:
        pass
    return [segment for segment in segments if segment]


def system_v_segments() -> dict[ShmSegment, int]:
    """Return each System V segment, with the pid that created it."""
    header, *lines = (proc.read("/proc/sysvipc/shm") or b"\n").splitlines()
    rows = [dict(zip(header.split(), line.split(), strict=False)) for line in lines]
    return {
        ShmSegment(
            b"sysv " + row[b"shmid"],
            f"System V segment {int(row[b'shmid'])}",
            int(row[b"size"]),
            int(row.get(b"rss", 0)) + int(row.get(b"swap", 0)),
        ): int(row[b"cpid"])
        for row in rows
    }
