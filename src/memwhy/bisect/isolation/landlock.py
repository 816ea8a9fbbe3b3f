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

# These system calls have the same numbers on every architecture, and libc has no wrappers for them.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
ASK_VERSION, PATH_BENEATH, PR_SET_NO_NEW_PRIVS = 1, 1, 38
WRITE_FILE, REFER, TRUNCATE = 1 << 1, 1 << 13, 1 << 14
# The rights to remove a file or a folder, and to make each kind of file.
CHANGE_ENTRIES = sum(1 << bit for bit in range(4, 13))


def _call(name: str, *arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result


@cache
def version() -> int:
    """Return the kernel's Landlock ABI version, or 0 if it has none or a sandbox forbids it."""
    try:
        return _call("syscall", CREATE_RULESET, None, 0, ASK_VERSION)
    except OSError:
        return 0


def _write_rights() -> int:
    """Return every right to change files that this kernel's Landlock knows."""
    by_version = {1: WRITE_FILE | CHANGE_ENTRIES, 2: REFER, 3: TRUNCATE}
    return sum(rights for first, rights in by_version.items() if first <= version())


def ancestors_of(protected: Sequence[Path]) -> set[Path]:
    """Return the folders above the protected ones. These cannot gain or lose an entry."""
    parents = {parent for each in protected for parent in each.parents}
    return {parent for parent in parents if not any(map(parent.is_relative_to, protected))}


def _neighbours(protected: Sequence[Path]) -> Iterator[Path]:
    """Yield every entry of the folders above the protected ones."""
    for folder in ancestors_of(protected):
        try:
            yield from folder.iterdir()
        except OSError:
            continue  # the entries of a folder that cannot be listed stay read-only


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def restrict(read_only: Sequence[str], writable: Sequence[str]) -> None:
    """Forbid the calling process, for good, to change anything in the `read_only` folders.

    `writable` folders are exceptions inside those. Call this in a forked child.
    """
    if not read_only:
        return
    protected = [Path(each) for each in read_only if os.path.lexists(each)]
    # A rule belongs to an inode, so a rule on a bind mount of these would open the original too.
    closed = {_identity(each.lstat()) for each in (*protected, *ancestors_of(protected))}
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
