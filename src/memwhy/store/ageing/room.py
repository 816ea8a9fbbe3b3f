"""Keeps a recorder's folder within its share of the run's size limit.

The tails, which have every reading, are kept for an hour if they fit. The log, which covers the
whole run, is compacted a slice at a time between polls.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import NamedTuple

from memwhy.store import layout
from memwhy.store.ageing import spans
from memwhy.store.ageing.compaction import compact

# The default limit for a run, and the least that one recorder gets of it. A month of 16 processes
# takes a twentieth of the former, and a second month adds little.
DEFAULT_RUN_BYTES, MIN_DEFAULT_BYTES = 512 << 20, 32 << 20
# How long tails are kept.
DETAIL_MS = 3_600_000
# Shares of the folder's limit: the log's size at which compaction starts, and which it aims for;
# one tail; and the marks. A log exists twice while it is compacted. Older tails get the rest.
FULL_LOG_SHARE, COMPACTED_LOG_SHARE, TAIL_SHARE, MARKS_SHARE = 0.4, 0.3, 0.07, 0.04
# Even with room to spare, the log is compacted after this much growth, to keep it quick to read.
GROWTH_FACTOR, LEAST_GROWTH_BYTES = 1.5, 1 << 20
# A full log must grow by this factor before another try. If the last compaction left it full, it is
# mostly facts, which cannot be merged.
STUCK_GROWTH_FACTOR = 1.2
SLICE_S = 0.02  # of compaction at a time, so that polls stay on schedule
SURVEY_MS = 5000  # between counts of the run's recorders


class _Tail(NamedTuple):
    name: str
    end_ms: int
    size_bytes: int


def _size_bytes(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


class DiskBudget:
    """The disk budget of one recorder's folder.

    `run_bytes` is the limit for the whole run, or None for the default. `reopen_log` is called
    after the log has been replaced. `squeeze` rises when spans must be longer than usual for the
    log to fit, and `is_exceeded` is set if the log has passed the limit all the same.
    """

    def __init__(self, folder: str, run_bytes: int | None, reopen_log: Callable[[], None]) -> None:
        self.folder = folder
        self.squeeze = 0
        self.is_exceeded = False
        self._run_bytes = run_bytes
        self._reopen_log = reopen_log
        self._limit_bytes = run_bytes or DEFAULT_RUN_BYTES
        self._symbols_bytes = self._compacted_bytes = 0
        self._surveyed_ms = -SURVEY_MS
        self._tails: deque[_Tail] = deque()
        self._tails_bytes = 0
        self._compaction: Generator[None, None, None] | None = None

    @property
    def marks_bytes(self) -> int:
        return int(MARKS_SHARE * self._limit_bytes)

    @property
    def tail_bytes(self) -> int:
        return int(TAIL_SHARE * self._limit_bytes)

    def _survey(self) -> None:
        """Work out this folder's limit: a run's recorders divide the run's evenly."""
        with suppress(OSError):
            names = os.listdir(os.path.dirname(self.folder))
            recorders = max(1, sum("." in name for name in names))
            default_bytes = max(MIN_DEFAULT_BYTES, DEFAULT_RUN_BYTES // recorders)
            self._limit_bytes = self._run_bytes // recorders if self._run_bytes else default_bytes
        self._symbols_bytes = _size_bytes(os.path.join(self.folder, layout.SYMBOLS))

    def add_tail(self, name: str, end_ms: int, size_bytes: int) -> None:
        """Register a tail that is complete, so that it can be removed later."""
        self._tails.append(_Tail(name, end_ms, size_bytes))
        self._tails_bytes += size_bytes

    def _drop_tails(self, now_ms: int, room_bytes: int) -> None:
        while self._tails and (
            self._tails[0].end_ms < now_ms - DETAIL_MS or self._tails_bytes > room_bytes
        ):
            oldest = self._tails.popleft()
            self._tails_bytes -= oldest.size_bytes
            with suppress(OSError):
                os.unlink(os.path.join(self.folder, oldest.name))

    def _wants_compaction(self, now_ms: int, log_bytes: int, room_bytes: int) -> bool:
        if log_bytes > FULL_LOG_SHARE * room_bytes:
            return log_bytes > STUCK_GROWTH_FACTOR * self._compacted_bytes
        growth_bytes = max(LEAST_GROWTH_BYTES, (GROWTH_FACTOR - 1) * self._compacted_bytes)
        return now_ms > 2 * DETAIL_MS and log_bytes > self._compacted_bytes + growth_bytes

    def _compact(self, now_ms: int, room_bytes: int) -> Generator[None, None, None]:
        """Compact the log, with longer spans each time, until it fits or cannot shrink."""
        path = os.path.join(self.folder, layout.LOG)
        self._compacted_bytes = _size_bytes(path)  # so that a failure is not retried at once
        while True:
            yield from compact(path, now_ms, self.squeeze)
            self._reopen_log()
            self._compacted_bytes = _size_bytes(path)
            is_small = self._compacted_bytes <= COMPACTED_LOG_SHARE * room_bytes
            if is_small or self.squeeze == spans.MAX_SQUEEZE:
                return
            self.squeeze += 1

    def abandon_compaction(self) -> None:
        if self._compaction:
            self._compaction.close()
        self._compaction = None

    def advance(self, now_ms: int, log_bytes: int, is_log_whole: bool) -> None:
        """Remove old tails, and compact the log for up to `SLICE_S`.

        Unless `is_log_whole`, the log has unwritten spans, so the tails that cover them are kept.
        """
        if now_ms - self._surveyed_ms >= SURVEY_MS:
            self._surveyed_ms = now_ms
            self._survey()
        room_bytes = self._limit_bytes - self._symbols_bytes
        self.is_exceeded |= log_bytes > room_bytes
        if is_log_whole:
            reserved_bytes = 2 * log_bytes + 2 * self.tail_bytes + self.marks_bytes
            self._drop_tails(now_ms, room_bytes - reserved_bytes)
        if not self._compaction and self._wants_compaction(now_ms, log_bytes, room_bytes):
            self._compaction = self._compact(now_ms, room_bytes)
        compaction, self._compaction = self._compaction, None
        deadline = time.monotonic() + SLICE_S
        with suppress(OSError):  # no room for the copy, and the log stays as it is
            for _ in compaction or ():
                if time.monotonic() > deadline:
                    self._compaction = compaction
                    break
