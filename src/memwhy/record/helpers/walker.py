"""Runs the helper process that scans heaps, so that no heap can stall or crash the recorder.

A *scan* takes a census of a heap's live blocks, and if they grow, walks the pointers to find what
holds them. A *subject* is one process's heap, or its tensors on one GPU. This module has the
messages and the recorder's side. `walk_service.py` is the helper's side.
"""

import os
import resource
import signal
import socket
from contextlib import suppress
from enum import StrEnum
from typing import NamedTuple

import msgspec

from memwhy.holder import Holder, Snapshot, TypeGrowth
from memwhy.holders.objects.device_counters import DeviceCounter
from memwhy.record.launch import oom_score, spawn

SOCKET_FD = 3
MAX_MESSAGE_BYTES = 192 << 10


class ScanOutcome(StrEnum):
    """How far a scan got."""

    STARTING = "starting"  # the process is still importing, so no census was taken
    MANAGED = "managed"  # its objects are in a runtime's own heap, so no census was taken
    QUIET = "quiet"  # nothing has grown since the last census
    COUNTED = "counted"  # something has grown, or this was the first census
    WALKED = "walked"  # a first walk was made, which a second has to confirm
    ANSWERED = "answered"  # two walks have been compared
    SNAPSHOT = "snapshot"
    FAILED = "failed"


class ScanRequest(msgspec.Struct, tag=True, kw_only=True):
    """Asks for one scan. A subject's first request comes with the descriptor of its memory."""

    subject: int
    pid: int
    folder: str  # in /proc
    table: str | None  # the path of the tracer's table
    room_bytes: int  # the most memory that the scan may take
    device: int | None  # the GPU whose tensors to scan, in place of the heap
    must_walk: bool = False
    is_snapshot: bool = False  # find what holds the memory now, and not what has grown
    started_ns: int = 0  # on the wall clock: the process loaded no code before this
    next_series: int = 0  # the lowest series number that the process has not used


class DropRequest(msgspec.Struct, tag=True):
    """Tells the helper to forget a subject."""

    subject: int


class ScanResult(msgspec.Struct, tag=True, kw_only=True):
    """The reply to a `ScanRequest`. The fields from `span_s` on are set only by an answer or a
    snapshot."""

    subject: int
    outcome: ScanOutcome
    cpu_s: float = 0
    failure: str = ""  # the cause, if it failed
    live_bytes: int = 0  # by its census
    free_bytes: int = 0  # in the allocators' heaps
    has_other_malloc: bool = False  # glibc's free heap is measured more often, and in another way
    is_conclusive: bool = False  # steady growth would have been named by now
    span_s: tuple[float, float] = (0, 0)  # the period compared, by time.monotonic()
    holders: list[Holder] = []
    series: list[int | None] = []  # for each holder, the number under which its length is sent
    allocations: list[tuple[int, int, int]] = []  # a holder's index, a site's hash, and bytes
    types: list[TypeGrowth] = []
    counters: list[DeviceCounter] = []
    snapshot: Snapshot | None = None  # taken at the end of `span_s`


class LengthReading(NamedTuple):
    """One reading of a container, in the order of its gauge's columns."""

    entries: int
    has_removals: bool
    is_gone: bool = False  # it was freed or replaced, so the reading before was its last


class ContainerLengths(msgspec.Struct, tag=True):
    """The lengths of a subject's growing containers, which the helper sends unasked."""

    subject: int
    readings: dict[int, LengthReading]  # by the number of the series


class Walker:
    """Starts a helper and talks to it. No call blocks. `has_ended` says that the helper has
    died."""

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

    def send(self, request: ScanRequest | DropRequest, memory_fd: int | None = None) -> None:
        fds = [] if memory_fd is None else [memory_fd]
        try:
            socket.send_fds(self._socket, [msgspec.json.encode(request)], fds)
        except OSError:
            self.has_ended = True

    def replies(self) -> list[ScanResult | ContainerLengths]:
        """Return the messages that have arrived."""
        found: list[ScanResult | ContainerLengths] = []
        with suppress(BlockingIOError):
            with suppress(ConnectionError):
                while message := self._socket.recv(MAX_MESSAGE_BYTES):
                    found.append(msgspec.json.decode(message, type=ScanResult | ContainerLengths))
            self.has_ended = True
        return found

    def stop(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._socket.close()


def main() -> None:
    from memwhy.record.helpers.walk_service import serve

    oom_score.prefer_as_victim()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core would hold the job's data
    with suppress(ConnectionError):
        serve(socket.socket(fileno=SOCKET_FD))
