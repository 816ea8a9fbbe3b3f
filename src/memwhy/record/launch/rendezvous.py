"""Lets the supervisors of one job on one host, such as those of MPI ranks, share a recorder.

They meet in a workspace whose name is derived from the run. The first to take its lock listens on a
socket there, and hands that to the recorder. If anything goes wrong, a supervisor records alone.
"""

import os
import time

from memwhy.errors import MemwhyError
from memwhy.record.launch import workspace
from memwhy.store import layout

SOCKET, FOLDER = "supervisors", "folder"
LOCK_WAIT_S, LOCK_POLL_S = 10, 0.005
BACKLOG = 4096


class RecorderAccess:
    """The folders and descriptors through which one supervisor reaches its recorder. Only the
    supervisor that `leads` starts the recorder.

    `folder` is the recorder's. `place` is the workspace, and the descriptor of its FIFO of events.
    """

    def __init__(self, folder: str, place: tuple[str, int] | None, leads: bool = True) -> None:
        self.folder = folder
        self.workspace = place[0] if place else None
        self.events = place[1] if place else None
        self.leads = leads
        self.started, self.started_wall = time.monotonic(), time.time()
        self.line: int | None = None  # a socket to a shared recorder
        self.listener: int | None = None


def lock(path: str) -> int | None:
    """Lock a workspace, waiting at most LOCK_WAIT_S. Return a descriptor whose closing releases the
    lock, or None if the folder has been removed."""
    import fcntl

    fd, deadline = os.open(path, os.O_RDONLY | os.O_DIRECTORY), time.monotonic() + LOCK_WAIT_S
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(fd), os.stat(path)):
                return fd
        except BlockingIOError:
            if time.monotonic() < deadline:
                time.sleep(LOCK_POLL_S)
                continue
            os.close(fd)
            raise
        except FileNotFoundError:
            pass
        os.close(fd)
        return None


def _connect_or_lead(path: str, run: str) -> RecorderAccess:
    """Connect to the workspace's recorder, or become the leader if there is none. The caller holds
    the lock."""
    import socket

    place, address = (path, workspace.open_events(path)), f"{path}/{SOCKET}"
    with socket.socket(socket.AF_UNIX) as line, socket.socket(socket.AF_UNIX) as listener:
        line.setblocking(False)
        if line.connect_ex(address) == 0:
            access = RecorderAccess(os.readlink(f"{path}/{FOLDER}"), place, leads=False)
        else:
            # Left by a killed recorder.
            for name in {SOCKET, FOLDER}.intersection(os.listdir(path)):
                os.unlink(f"{path}/{name}")
            listener.bind(address)
            listener.listen(BACKLOG)
            line.connect(address)
            access = RecorderAccess(layout.create_recorder_in(run), place)
            os.symlink(access.folder, f"{path}/{FOLDER}")
            access.listener = listener.detach()
        access.line = line.detach()
    return access


def _join_shared(run: str, settings: object) -> RecorderAccess:
    """Find or create the workspace of this run's supervisors that have the same settings."""
    from hashlib import sha256

    # A recorder reads one host's /proc, and knows processes by the pids of one namespace.
    key = (os.path.realpath(run), os.uname().nodename, os.readlink("/proc/self/ns/pid"), settings)
    name = sha256(ascii(key).encode()).hexdigest()[:16]
    while True:
        path = workspace.private_folder(workspace.parents()[0], name)
        try:
            lock_fd = lock(path)
        except FileNotFoundError:
            continue  # the recorder has just closed
        if lock_fd is not None:
            try:
                return _connect_or_lead(path, run)
            finally:
                os.close(lock_fd)


def find_recorder(
    run: str, is_shared: bool, trace: bool, limit_bytes: int | None
) -> RecorderAccess:
    """Return the way to a shared recorder if `is_shared` and that works, or else to a private
    one."""
    if is_shared:
        try:
            return _join_shared(run, (trace, limit_bytes))
        except (OSError, MemwhyError):
            pass
    return RecorderAccess(layout.create_recorder_in(run), workspace.create() if trace else None)
