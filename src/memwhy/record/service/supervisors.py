"""The recorder's side of its supervisors. They talk in lines, over sockets."""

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
from memwhy.record.service.recorder import Settings

READ_BYTES = 1 << 16
# A supervisor that takes longer is stopped, or busy passing on a signal.
OPEN_WAIT_S = 0.2


@dataclass(eq=False)
class Supervisor:
    line: socket.socket
    heard: bytes = b""
    pid: int = 0
    job_pid: int = 0
    has_finished: bool = False
    is_gone: bool = False
    descriptors: list[int] = field(default_factory=list)

    def say(self, message: str) -> None:
        try:
            self.line.send(f"{message}\n".encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except OSError:
            pass

    def interrupt(self, message: str) -> None:
        """While its job runs, a supervisor listens only when a signal has woken it."""
        self.say(message)
        if self.pid and not self.is_gone:
            with suppress(OSError):
                os.kill(self.pid, signal.SIGCHLD)


class Supervisors:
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

    def _add(self, line: socket.socket) -> None:
        self.present.append(supervisor := Supervisor(line))
        self._selector.register(line, selectors.EVENT_READ, supervisor)

    def wait(self, limit_s: float | None) -> None:
        for key, _ in self._selector.select(limit_s):
            try:
                if key.data is None and self.listener:
                    self._add(self.listener.accept()[0])
                    continue
                data, descriptors, _, _ = socket.recv_fds(key.data.line, READ_BYTES, 1)
                key.data.descriptors += descriptors
                for fd in descriptors:
                    os.set_inheritable(fd, False)
            except OSError:
                data = b""
            if key.data:
                key.data.heard += data
                key.data.is_gone = not data
                if not data:
                    self._selector.unregister(key.fileobj)

    def first_settings(self) -> Settings:
        while not (said := [each.heard for each in self.present[:1] if b"\n" in each.heard]):
            if self.present and self.present[0].is_gone:
                os._exit(1)
            self.wait(None)
        return Settings(**json.loads(said[0].partition(b"\n")[0]))

    def open_memory(self, pid: int) -> int:
        """A descriptor of /proc/PID/mem, from the supervisor that is the process's ancestor."""
        family, each = set(), pid
        while each and (found := proc.read_stat(each)):
            family.add(each := found.parent_pid)
        for supervisor in self.present:
            if supervisor.pid in family and not supervisor.is_gone:
                answer = f"{link.OPEN_MEMORY} {pid}"
                supervisor.interrupt(answer)
                deadline = time.monotonic() + OPEN_WAIT_S
                while f"{answer}\n".encode() not in supervisor.heard:
                    if (left_s := deadline - time.monotonic()) <= 0:
                        break
                    self.wait(left_s)
                supervisor.heard = supervisor.heard.replace(f"{answer}\n".encode(), b"")
                while supervisor.descriptors:  # a late answer to an earlier question may be there
                    fd = supervisor.descriptors.pop()
                    if proc.read_link(f"/proc/self/fd/{fd}") == f"/proc/{pid}/mem":
                        return fd
                    os.close(fd)
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    def drop(self, supervisor: Supervisor) -> None:
        self.present.remove(supervisor)
        if not supervisor.is_gone:
            self._selector.unregister(supervisor.line)
        supervisor.line.close()
        for fd in supervisor.descriptors:
            os.close(fd)
