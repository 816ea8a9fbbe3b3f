"""Walks one growing process a few times, in a short-lived process that gives way to the job."""

import os
import resource
import signal
import sys
import time
from contextlib import suppress

import msgspec

from memwhy.holder import Holder
from memwhy.holders.sources.memory import Unreadable
from memwhy.record.launch import sacrifice, spawn

MEMORY_FD = 3
ANSWERS = 2  # a third would seldom differ, and the next helper comes soon enough
LATER_GAP_FACTOR = 1.5
# A look is not worth its cost before the process has gained this much. If that takes this many
# gaps, it has stopped growing.
LEAST_GAIN_BYTES, PATIENCE_GAPS = 128 << 10, 4
POLL_S = 0.2
MAX_CPU_S = 900
MAX_ANSWER_BYTES = 1 << 16


class Order(msgspec.Struct, kw_only=True):
    """Times are those of `time.monotonic`."""

    pid: int
    folder: str
    table: str | None
    since_s: float
    gap_s: float
    room_bytes: int


class Answer(msgspec.Struct, kw_only=True):
    span_s: tuple[float, float] = (0, 0)
    holders: list[Holder] = []
    failure: str | None = None


class Walker:
    """The recorder's side. It takes over the descriptor of the process's memory."""

    def __init__(self, order: Order, memory_fd: int) -> None:
        self.cpu_s: float | None = None  # once it has ended
        self.has_crashed = False
        self._unread = b""
        ours = [memory_fd]
        try:
            self._pipe, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            ours.append(writing)
            encoded = msgspec.json.encode(order).decode()
            descriptors = {1: writing, MEMORY_FD: memory_fd}
            self._pid = spawn.start_helper(__name__, encoded, descriptors=descriptors)
        finally:
            for fd in ours:
                os.close(fd)

    def _reap(self, options: int) -> None:
        pid, status, usage = os.wait4(self._pid, options)
        if pid:
            self.cpu_s, self.has_crashed = usage.ru_utime + usage.ru_stime, bool(status)

    def stop(self) -> None:
        if self.cpu_s is None:
            os.kill(self._pid, signal.SIGKILL)
            self._reap(0)
            self.has_crashed = False

    def answers(self) -> list[Answer]:
        """Those that have come since. Not to be called again once it has been seen to end."""
        if self.cpu_s is None:
            self._reap(os.WNOHANG)
        with suppress(BlockingIOError):
            self._unread += os.read(self._pipe, ANSWERS * MAX_ANSWER_BYTES)
        if self.cpu_s is not None:
            os.close(self._pipe)
        *lines, self._unread = self._unread.split(b"\n")
        return [msgspec.json.decode(line, type=Answer) for line in lines]


def _tell(answer: Answer) -> None:
    os.write(1, msgspec.json.encode(answer) + b"\n")


def _inquire(order: Order) -> None:
    from memwhy.holders.inquiry import Inquiry

    with Inquiry(order.pid, order.table, MEMORY_FD, order.folder) as inquiry:
        gap_s, answers = order.gap_s, 0
        while True:
            began_s, size_bytes = time.monotonic(), inquiry.resident_bytes()[1]
            holders = inquiry.look(order.room_bytes)
            if holders is not None and inquiry.answer:
                _tell(Answer(span_s=inquiry.answer.span_s, holders=holders))
                answers, gap_s = answers + 1, gap_s * LATER_GAP_FACTOR
            if answers == ANSWERS:
                return
            time.sleep(max(0, began_s + gap_s - time.monotonic()))
            last_s = time.monotonic() + PATIENCE_GAPS * gap_s
            while inquiry.resident_bytes()[1] < size_bytes + LEAST_GAIN_BYTES:
                if time.monotonic() > last_s or not inquiry.resident_bytes()[0]:
                    return
                time.sleep(POLL_S)


def main() -> None:
    os.nice(5)
    sacrifice.volunteer()
    _, most_s = resource.getrlimit(resource.RLIMIT_CPU)
    if most_s == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_S, MAX_CPU_S))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core would hold the job's data
    os.set_blocking(1, True)
    try:
        _inquire(msgspec.json.decode(sys.argv[1], type=Order))
    except Unreadable as error:
        _tell(Answer(failure=error.cause))
