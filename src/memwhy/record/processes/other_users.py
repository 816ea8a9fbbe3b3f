"""Keeps the tracer working in a process of the job that has switched to another user.

The workspace, where tracers create their tables, is private to the user who ran memwhy. A POSIX
access control list opens it to that one other user, and only for adding files.
"""

import os
import stat
import struct
from collections.abc import Iterable

from memwhy.record.launch import workspace
from memwhy.record.processes.tracked_process import TrackedProcess
from memwhy.store import layout

GAP = "other-user"
# From the kernel's posix_acl_xattr.h.
_VERSION, _NOBODY = struct.pack("<I", 2), 0xFFFFFFFF
_ENTRY = struct.Struct("<HHI")
_OWNER, _USER, _GROUP, _MASK, _OTHERS = 0x01, 0x02, 0x04, 0x10, 0x20


def _set_acl(path: str, uids: set[int], owners_rights: int, rights: int) -> None:
    """Set an ACL that gives `rights` to these users, and nothing to the group or to others."""
    entries = [(_OWNER, owners_rights, _NOBODY), *((_USER, rights, uid) for uid in sorted(uids))]
    entries += [(_GROUP, 0, _NOBODY), (_MASK, rights, _NOBODY), (_OTHERS, 0, _NOBODY)]
    listed = _VERSION + b"".join(_ENTRY.pack(*entry) for entry in entries)
    os.setxattr(path, "system.posix_acl_access", listed, follow_symlinks=False)


def _chown_table(table: str, uid: int) -> None:
    """Make `uid` the owner of a table, as the tracer opens its table again each time that it grows.
    Only a regular file with one link is changed, since the job can plant others."""
    fd = os.open(table, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(fd)
        if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
            os.fchown(fd, uid, -1)
    finally:
        os.close(fd)


class OtherUsers:
    """Grants access to the folder `tables` as processes of the job change their user."""

    def __init__(self, tables: str) -> None:
        self._tables = tables
        self._own_uid = os.geteuid()
        self._uids: set[int] = set()
        self._granted: dict[int, tuple[int, str | None]] = {}  # by pid: the user, and the table

    def _admit(self, uid: int) -> None:
        """Let a user write events and marks, and create tables."""
        uids, read_write = self._uids | {uid}, os.R_OK | os.W_OK
        for name in (workspace.EVENTS, layout.MARKS):
            _set_acl(os.path.join(self._tables, name), uids, read_write, read_write)
        os.chmod(self._tables, os.stat(self._tables).st_mode | stat.S_ISVTX)
        _set_acl(self._tables, uids, read_write | os.X_OK, os.W_OK | os.X_OK)
        self._uids = uids

    def grant_access(self, processes: Iterable[TrackedProcess]) -> None:
        """Give each process that runs as another user its access, or note a gap if that fails."""
        earlier, self._granted = self._granted, {}
        for process in processes:
            uid = process.handle.effective_uid
            if uid is None or uid in (self._own_uid, 0):
                continue
            table = process.image.table.path if process.image else None
            self._granted[process.handle.pid] = uid, table
            if earlier.get(process.handle.pid) == (uid, table):
                continue
            try:
                if uid not in self._uids:
                    self._admit(uid)
                if table:
                    _chown_table(table, uid)
            except FileNotFoundError:
                pass  # the process has called exec, and has a new table by now
            except OSError:
                process.add_gap(GAP)
