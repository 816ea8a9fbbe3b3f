"""Runs *errands*, the slow work of the runtimes' probes, in a helper process, one at a time.

Such work may wait on the job or parse a large file, and the recorder may do neither. The function
and its result are pickled through memfds.
"""

import os
import pickle
import signal
import sys
import time
from collections import deque
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from memwhy.probes.runtimes.probe import Errand
from memwhy.record.launch import oom_score, spawn

LONGEST_S = 300  # an errand that takes longer is killed
POLL_S = 0.01


class _Running(NamedTuple):
    errand: Errand
    pid: int
    result: BinaryIO
    started_s: float


def _memory_file() -> BinaryIO:
    return open(os.memfd_create("memwhy-errand"), "w+b")


class Errands:
    """The recorder's queue of errands. Each one's `when_done` gets its result, or None if it
    failed."""

    def __init__(self) -> None:
        self._waiting: deque[Errand] = deque()
        self._running: _Running | None = None

    def add(self, errand: Errand) -> None:
        self._waiting.append(errand)

    def _start(self, errand: Errand) -> None:
        with _memory_file() as work:
            pickle.dump(errand.work, work)
            work.seek(0)
            result = _memory_file()
            pid = spawn.start_helper(__name__, descriptors={0: work.fileno(), 1: result.fileno()})
        self._running = _Running(errand, pid, result, time.monotonic())

    def _reap(self, running: _Running, is_overdue: bool) -> None:
        """Deliver the result if the helper has exited. An overdue helper is killed first."""
        if is_overdue:
            os.kill(running.pid, signal.SIGKILL)
        pid, status = os.waitpid(running.pid, 0 if is_overdue else os.WNOHANG)
        if pid:
            self._running = None
            with running.result as file:
                file.seek(0)
                running.errand.when_done(None if status else pickle.load(file))

    def advance(self) -> None:
        """Collect a finished errand and start the next, without blocking."""
        if running := self._running:
            self._reap(running, time.monotonic() - running.started_s > LONGEST_S)
        if self._waiting and not self._running:
            errand = self._waiting.popleft()
            try:
                self._start(errand)
            except OSError:
                errand.when_done(None)

    def finish(self, limit_s: float) -> None:
        """Run the remaining errands for at most `limit_s`, and give up on the rest."""
        deadline = time.monotonic() + limit_s
        while (self._running or self._waiting) and time.monotonic() < deadline:
            self.advance()
            time.sleep(POLL_S)
        if self._running:
            self._reap(self._running, is_overdue=True)


def main() -> None:
    """Call the function that is pickled on stdin, and pickle its result to stdout."""
    with suppress(OSError):
        os.nice(5)
    oom_score.prefer_as_victim()
    pickle.dump(pickle.load(sys.stdin.buffer)(), sys.stdout.buffer)
