"""The recorder's end of its connections to the supervisors, which are the parents of the jobs.

Messages are lines of text on Unix sockets. `launch/link.py` is the other end.
"""

import errno
import json  # unlike msgspec, it passes on file names that are not UTF-8
import os
import selectors
import signal
import socket
import stat
import time
from contextlib import suppress
from dataclasses import dataclass, field

from memwhy.probes import proc
from memwhy.record.launch import link
from memwhy.record.service.settings import Settings

READ_BYTES = 1 << 16
# The wait for a supervisor to open a process's memory. One that takes longer is stopped, or busy
# passing on a signal.
OPEN_WAIT_S = 0.2


@dataclass(eq=False)
class Supervisor:
    """The connection to one supervisor."""

    connection: socket.socket
    unread: bytes = b""  # received, and not yet handled
    pid: int = 0
    job_pid: int = 0
    has_finished: bool = False  # its job has ended, and it awaits the recorder's answer
    is_gone: bool = False  # it has closed the connection
    descriptors: list[int] = field(default_factory=list)  # that it has sent

    def send(self, message: str) -> None:
        """Send a line without blocking. The line is dropped if it cannot be sent."""
        try:
            self.connection.send(f"{message}\n".encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except OSError:
            pass

    def interrupt(self, message: str) -> None:
        """Send a line, and wake the supervisor to read it. While its job runs, a supervisor waits
        only for signals."""
        self.send(message)
        if self.pid and not self.is_gone:
            with suppress(OSError):
                os.kill(self.pid, signal.SIGCHLD)


class Supervisors:
    """All the connections. A private recorder has one, on its stdin. A shared recorder inherits a
    listening socket."""

    def __init__(self) -> None:
        self.present: list[Supervisor] = []
        self.listener: socket.socket | None = None
        self._selector = selectors.PollSelector()
        if stat.S_ISSOCK(os.fstat(0).st_mode):
            self._add(socket.socket(fileno=0))
        else:
            self.listener = socket.socket(fileno=link.LISTENER_FD)
            self.listener.setblocking(False)
            self.listener.set_inheritable(False)
            self._selector.register(self.listener, selectors.EVENT_READ)

    def _add(self, connection: socket.socket) -> None:
        self.present.append(supervisor := Supervisor(connection))
        self._selector.register(connection, selectors.EVENT_READ, supervisor)

    def wait(self, limit_s: float | None) -> None:
        """Wait for at most `limit_s`, then accept new supervisors and buffer what has been sent."""
        for key, _ in self._selector.select(limit_s):
            try:
                if key.data is None and self.listener:
                    self._add(self.listener.accept()[0])
                    continue
                data, descriptors, _, _ = socket.recv_fds(key.data.connection, READ_BYTES, 1)
                key.data.descriptors += descriptors
                for fd in descriptors:
                    os.set_inheritable(fd, False)
            except OSError:
                data = b""
            if key.data:
                key.data.unread += data
                key.data.is_gone = not data
                if not data:
                    self._selector.unregister(key.fileobj)

    def first_settings(self) -> Settings:
        """Wait for the first supervisor's first line, which has the settings. Exit if it has
        gone."""
        while not (received := [each.unread for each in self.present[:1] if b"\n" in each.unread]):
            if self.present and self.present[0].is_gone:
                os._exit(1)
            self.wait(None)
        return Settings(**json.loads(received[0].partition(b"\n")[0]))

    def open_memory(self, pid: int) -> int:
        """Return a descriptor of /proc/PID/mem, opened by the supervisor that is the process's
        ancestor. Raise PermissionError if none comes in time."""
        ancestors, each = set(), pid
        while each and (found := proc.read_stat(each)):
            ancestors.add(each := found.parent_pid)
        for supervisor in self.present:
            if supervisor.pid in ancestors and not supervisor.is_gone:
                answer = f"{link.OPEN_MEMORY} {pid}"
                supervisor.interrupt(answer)
                deadline = time.monotonic() + OPEN_WAIT_S
                while f"{answer}\n".encode() not in supervisor.unread:
                    if (left_s := deadline - time.monotonic()) <= 0:
                        break
                    self.wait(left_s)
                supervisor.unread = supervisor.unread.replace(f"{answer}\n".encode(), b"")
                while supervisor.descriptors:  # a late answer to an earlier question may be there
                    fd = supervisor.descriptors.pop()
                    if proc.read_link(f"/proc/self/fd/{fd}") == f"/proc/{pid}/mem":
                        return fd
                    os.close(fd)
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    def drop(self, supervisor: Supervisor) -> None:
        """Close a connection, and forget it."""
        self.present.remove(supervisor)
        if not supervisor.is_gone:
            self._selector.unregister(supervisor.connection)
        supervisor.connection.close()
        for fd in supervisor.descriptors:
            os.close(fd)
