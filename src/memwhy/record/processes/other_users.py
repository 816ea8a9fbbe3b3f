"""Lets the tracer go on in a process of the job that has become another user.

An access control list opens the workspace to that one user, and only for adding files.
"""

import os
import stat
import struct
from collections.abc import Iterable

from memwhy.record.launch import workspace
from memwhy.record.processes.member import Member
from memwhy.store import layout

GAP = "other-user"
# From the kernel's posix_acl_xattr.h.
_VERSION, _NOBODY = struct.pack("<I", 2), 0xFFFFFFFF
_ENTRY = struct.Struct("<HHI")
_OWNER, _USER, _GROUP, _MASK, _OTHERS = 0x01, 0x02, 0x04, 0x10, 0x20


def _allow(path: str, uids: set[int], owners_rights: int, rights: int) -> None:
    entries = [(_OWNER, owners_rights, _NOBODY), *((_USER, rights, uid) for uid in sorted(uids))]
    entries += [(_GROUP, 0, _NOBODY), (_MASK, rights, _NOBODY), (_OTHERS, 0, _NOBODY)]
    listed = _VERSION + b"".join(_ENTRY.pack(*entry) for entry in entries)
    os.setxattr(path, "system.posix_acl_access", listed, follow_symlinks=False)


def _hand_over(table: str, uid: int) -> None:
    """A table is opened anew each time that it grows."""
    fd = os.open(table, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        found = os.fstat(fd)
        if stat.S_ISREG(found.st_mode) and found.st_nlink == 1:
            os.fchown(fd, uid, -1)
    finally:
        os.close(fd)


class OtherUsers:
    def __init__(self, tables: str) -> None:
        self._tables = tables
        self._own_uid = os.geteuid()
        self._uids: set[int] = set()
        self._served: dict[int, tuple[int, str | None]] = {}  # by pid: the user, and the table

    def _admit(self, uid: int) -> None:
        uids, read_write = self._uids | {uid}, os.R_OK | os.W_OK
        for name in (workspace.EVENTS, layout.MARKS):
            _allow(os.path.join(self._tables, name), uids, read_write, read_write)
        os.chmod(self._tables, os.stat(self._tables).st_mode | stat.S_ISVTX)
        _allow(self._tables, uids, read_write | os.X_OK, os.W_OK | os.X_OK)
        self._uids = uids

    def look(self, members: Iterable[Member]) -> None:
        earlier, self._served = self._served, {}
        for member in members:
            uid = member.handle.effective_uid
            if uid is None or uid in (self._own_uid, 0):
                continue
            table = member.image.table.path if member.image else None
            self._served[member.handle.pid] = uid, table
            if earlier.get(member.handle.pid) == (uid, table):
                continue
            try:
                if uid not in self._uids:
                    self._admit(uid)
                if table:
                    _hand_over(table, uid)
            except FileNotFoundError:
                pass  # it has called exec, and has a new table by now
            except OSError:
                if GAP not in member.info.gaps:
                    member.info.gaps.append(GAP)
