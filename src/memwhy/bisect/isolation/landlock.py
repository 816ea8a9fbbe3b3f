"""Makes folders read-only for a process and its descendants, where mounts are not allowed.

Landlock (Linux 5.13) needs no privilege, and containers permit it. Its rules can only allow, and
each covers everything below its folder. So writing is allowed in each neighbour on the way from
the root to a protected folder. The folders on that way can then gain or lose no entry themselves.
"""

import ctypes
import os
import stat
import struct
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

# These are the same on every architecture. libc has no wrappers for them.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
ASK_VERSION, PATH_BENEATH, PR_SET_NO_NEW_PRIVS = 1, 1, 38
WRITE_FILE, REFER, TRUNCATE = 1 << 1, 1 << 13, 1 << 14
# Removing a file or a folder, and making each kind of file.
CHANGE_ENTRIES = sum(1 << bit for bit in range(4, 13))


def _call(name: str, *arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result


@cache
def version() -> int:
    """Of the kernel's Landlock interface, or 0 if it has none or a sandbox forbids it."""
    try:
        return _call("syscall", CREATE_RULESET, None, 0, ASK_VERSION)
    except OSError:
        return 0


def _write_rights() -> int:
    by_version = {1: WRITE_FILE | CHANGE_ENTRIES, 2: REFER, 3: TRUNCATE}
    return sum(rights for first, rights in by_version.items() if first <= version())


def on_the_way_to(protected: Sequence[Path]) -> set[Path]:
    """The folders that hold a protected one, and so cannot gain or lose an entry."""
    parents = {parent for each in protected for parent in each.parents}
    return {parent for parent in parents if not any(map(parent.is_relative_to, protected))}


def _neighbours(protected: Sequence[Path]) -> Iterator[Path]:
    for folder in on_the_way_to(protected):
        try:
            yield from folder.iterdir()
        except OSError:
            continue  # what cannot be listed stays read-only


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def restrict(read_only: Sequence[str], writable: Sequence[str]) -> None:
    """For a forked child. `writable` folders may lie inside those that are `read_only`."""
    if not read_only:
        return
    protected = [Path(each) for each in read_only if os.path.lexists(each)]
    # A rule belongs to an inode, so one on a bind mount of these would open the original too.
    closed = {_identity(each.lstat()) for each in (*protected, *on_the_way_to(protected))}
    rights = _write_rights()
    ruleset = _call("syscall", CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    for path in (*_neighbours(protected), *map(Path, writable)):
        try:
            fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except OSError:
            continue
        status = os.fstat(fd)
        allowed = rights if stat.S_ISDIR(status.st_mode) else rights & (WRITE_FILE | TRUNCATE)
        if _identity(status) not in closed and not stat.S_ISLNK(status.st_mode):
            _call("syscall", ADD_RULE, ruleset, PATH_BENEATH, struct.pack("=Qi", allowed, fd), 0)
        os.close(fd)
    _call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
