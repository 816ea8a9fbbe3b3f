"""Counts and walks heaps in a helper process, so that no heap can hold up or crash the recorder.

It keeps each process's last census, makes one look at a time as it is told, and in between reads
the lengths of the containers that grow.
"""

import os
import resource
import signal
import socket
from contextlib import suppress
from enum import StrEnum

import msgspec

from memwhy.holder import Holder, Snapshot, TypeGrowth
from memwhy.holders.objects.device_counters import DeviceCounter
from memwhy.record.launch import sacrifice, spawn

SOCKET_FD = 3
MAX_MESSAGE_BYTES = 192 << 10


class Outcome(StrEnum):
    STARTING = "starting"  # it is still importing, so no census was taken
    MANAGED = "managed"  # its objects are in a runtime's own heap, so none was taken
    QUIET = "quiet"  # nothing has gained since the last census
    COUNTED = "counted"  # something has, or this was the first census
    WALKED = "walked"  # once, which needs a second walk to confirm it
    ANSWERED = "answered"
    SNAPSHOT = "snapshot"
    FAILED = "failed"


class Look(msgspec.Struct, tag=True, kw_only=True):
    """The first for a subject comes with the descriptor of its memory."""

    subject: int
    pid: int
    folder: str
    table: str | None
    room_bytes: int
    device: int | None  # whose tensors to look at, in place of the heap
    must_walk: bool
    is_snapshot: bool  # who holds the memory now, and not what has grown
    started_ns: int  # on the wall clock: the process loaded no code before
    next_series: int  # the lowest number that none of the process's containers has had


class Drop(msgspec.Struct, tag=True):
    subject: int


class Looked(msgspec.Struct, tag=True, kw_only=True):
    """The fields from `span_s` on are those of `inquiry.Answer`."""

    subject: int
    outcome: Outcome
    cpu_s: float = 0
    failure: str = ""
    live_bytes: int = 0  # by its census
    free_bytes: int | None = None  # unless malloc is glibc's, which is measured more often
    is_conclusive: bool = False  # a steady gain would have been named by now
    span_s: tuple[float, float] = (0, 0)
    holders: list[Holder] = []
    series: list[int | None] = []  # for each holder, the number under which its length is sent
    allocations: list[tuple[int, int, int]] = []
    types: list[TypeGrowth] = []
    counters: list[DeviceCounter] = []
    snapshot: Snapshot | None = None  # taken at the end of `span_s`


class Lengths(msgspec.Struct, tag=True):
    subject: int
    readings: list[tuple[int, int, bool]]  # a series, its entries, and whether any was removed


class Walker:
    """The recorder's side. No call blocks."""

    def __init__(self) -> None:
        self.has_ended = False
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            try:
                self._pid = spawn.start_helper(__name__, descriptors={SOCKET_FD: theirs.fileno()})
            except OSError:
                self._socket.close()
                raise
        self._socket.setblocking(False)

    def send(self, order: Look | Drop, memory_fd: int | None = None) -> None:
        fds = [] if memory_fd is None else [memory_fd]
        try:
            socket.send_fds(self._socket, [msgspec.json.encode(order)], fds)
        except OSError:
            self.has_ended = True

    def replies(self) -> list[Looked | Lengths]:
        found: list[Looked | Lengths] = []
        with suppress(BlockingIOError):
            with suppress(ConnectionError):
                while message := self._socket.recv(MAX_MESSAGE_BYTES):
                    found.append(msgspec.json.decode(message, type=Looked | Lengths))
            self.has_ended = True
        return found

    def stop(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._socket.close()


def main() -> None:
    from memwhy.record.helpers.walk_service import serve

    sacrifice.volunteer()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core would hold the job's data
    with suppress(ConnectionError):
        serve(socket.socket(fileno=SOCKET_FD))
