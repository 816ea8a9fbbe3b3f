"""The *workspace*: a private, local folder that holds the tracers' tables and their FIFO of events
while the job runs."""

import errno
import os
import stat
import time

from memwhy.errors import CANNOT_RECORD, MemwhyError
from memwhy.probes.tracer import seccomp
from memwhy.store import layout

EVENTS = "events"
# A container's /dev/shm is often 64 MiB, and the job may need all of it.
ROOMY_SHM_BYTES = 1 << 30
# A younger workspace is never taken for abandoned: its supervisor may not have opened the FIFO yet.
STALE_AFTER_S = 2
MAX_PATH_BYTES = 300  # the tracer's buffer


def _prefix() -> str:
    return f"memwhy-{os.geteuid()}-"


def parents() -> list[str]:
    """Return the folders in which a workspace may be created, the best first."""
    temporary = os.environ.get("TMPDIR", "")
    on_disk = ["/tmp", "/var/tmp"]
    if os.path.isabs(temporary) and len(os.fsencode(temporary)) < MAX_PATH_BYTES:
        on_disk.append(temporary)  # last: on a cluster it may be a network file system
    try:
        shm = os.statvfs("/dev/shm")
    except OSError:
        return on_disk
    is_roomy = shm.f_bavail * shm.f_frsize >= ROOMY_SHM_BYTES
    return ["/dev/shm", *on_disk] if is_roomy else [*on_disk, "/dev/shm"]


def _is_private_folder(path: str) -> bool:
    """Whether a path is a folder that this user owns and that is closed to others."""
    status = os.lstat(path)
    # Once a user of the job has been let in, the group's bits show that user's rights.
    forbidden = 0o047 if status.st_mode & stat.S_ISVTX else 0o077
    is_private = stat.S_ISDIR(status.st_mode) and not status.st_mode & forbidden
    return is_private and status.st_uid == os.geteuid()


def private_folder(parent: str, name: str) -> str:
    """Create or reuse a folder that only this user can write to. Raises MemwhyError."""
    path = os.path.join(parent, _prefix() + name)
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        if _is_private_folder(path):
            return path
        cause = "another user can write to it"
    except OSError as error:
        cause = str(error.strerror)
    raise MemwhyError(f"cannot use {path}: {cause}. Remove it, or pass --no-trace.", CANNOT_RECORD)


def open_events(path: str) -> int:
    """Create a workspace's files, and return a descriptor of its FIFO."""
    try:
        os.mkfifo(f"{path}/{EVENTS}", 0o600)
    except FileExistsError:
        pass
    layout.claim(path, layout.MARKS)
    seccomp.note_own_filters(path)
    return os.open(f"{path}/{EVENTS}", os.O_RDWR | os.O_NONBLOCK)


def pass_on_marks(path: str, folder: str) -> None:
    """Move marks from the workspace to the recording. `memwhy.mark` writes to the workspace when
    the job can no longer reach the recording's own file."""
    spare = os.path.join(path, layout.MARKS)
    if os.path.exists(spare) and os.path.getsize(spare):
        with open(spare, "r+b") as source, open(os.path.join(folder, layout.MARKS), "ab") as marks:
            lines = source.read()
            source.truncate(0)
            marks.write(lines)


def create() -> tuple[str, int] | None:
    """Create a workspace. Return its path and the reading end of its FIFO, or None if no place is
    writable."""
    for parent in parents():
        path = os.path.join(parent, _prefix() + os.urandom(6).hex())
        try:
            os.mkdir(path, 0o700)
            return path, open_events(path)
        except OSError:
            remove(path)
    return None


def remove(path: str) -> None:
    for _ in range(3):  # a process that was left running may be adding its table
        try:
            for name in os.listdir(path):
                os.unlink(os.path.join(path, name))
            os.rmdir(path)
        except OSError:
            continue
        return


def _is_abandoned(path: str) -> bool:
    """Whether nobody reads a workspace's FIFO. Its supervisor and recorder hold that open for as
    long as either lives."""
    fifo = f"{path}/{EVENTS}"
    try:
        if _is_private_folder(path) and time.time() - os.lstat(fifo).st_ctime > STALE_AFTER_S:
            os.close(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))
    except OSError as error:
        return error.errno == errno.ENXIO
    return False


def remove_abandoned() -> None:
    """Delete the workspaces of earlier runs whose supervisor and recorder were both killed."""
    for parent in parents():
        try:
            names = [name for name in os.listdir(parent) if name.startswith(_prefix())]
        except OSError:
            continue
        for name in names:
            if _is_abandoned(path := os.path.join(parent, name)):
                remove(path)
