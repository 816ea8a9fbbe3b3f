"""Decides which processes are *kept*, with records of their own, and writes their starts and ends.

A build may start a million processes. Those that live under a second are *brief*, and are only
totalled by name. A brief process is kept all the same if it is the command itself, is a rank, dies
badly, or sets the job's peak.
"""

import os
import signal
import time
from collections import Counter
from collections.abc import Callable

import msgspec

from memwhy.record.collectors.collector import Collectors
from memwhy.record.collectors.inspector import Inspector
from memwhy.record.processes.tracked_process import TrackedProcess
from memwhy.store import records
from memwhy.store.writer import Writer

BRIEF_MS = 1000
# Further names are totalled together.
MAX_BRIEF_NAMES = 200
# The most brief processes that are kept in one run.
MAX_BRIEF_EXCEPTIONS = 2000
# A brief process is kept if it is larger than this size, and than every earlier process by this
# factor.
RECORD_SIZE_FACTOR = 1.25
RECORD_SIZE_BYTES = 32 << 20
# These are the ordinary ends of a pipeline's writer, and of a helper that is no longer needed.
HARMLESS_SIGNALS = (signal.SIGPIPE, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID", "RANK")


def died_badly(status: int | None) -> bool:
    """Whether a wait status shows death by a signal that is not an ordinary way to stop."""
    return (
        status is not None
        and os.WIFSIGNALED(status)
        and os.WTERMSIG(status) not in HARMLESS_SIGNALS
    )


def _was_refused(process: TrackedProcess) -> bool:
    """Whether an allocation failed in the process, and the process then failed too."""
    return bool(process.refusal and process.exit_status)


def _shutdown_ms(process: TrackedProcess) -> int | None:
    """Return how long before its exit the process's Python began to shut down, if it did."""
    header = process.image.read_header() if process.image else None
    if not (header and header.shutdown_ns):
        return None
    return max(0, round(((process.exit_s or time.monotonic()) - header.shutdown_ns / 1e9) * 1000))


def _is_rank(process: TrackedProcess) -> bool:
    """Whether a launcher started the process as a rank. A rank's children inherit its variables, so
    they count only if they differ from the parent's."""
    launcher = process.info.launcher
    is_inherited = process.parent is not None and process.parent.info.launcher == launcher
    return not is_inherited and any(name in launcher for name in RANK_VARIABLES)


class Retention:
    """Keeps or totals each process. `on_keep` is called for every process that is kept."""

    def __init__(
        self,
        writer: Writer,
        inspector: Inspector,
        collectors: Collectors,
        on_keep: Callable[[], None],
    ) -> None:
        self._writer = writer
        self._inspector = inspector
        self._collectors = collectors
        self._on_keep = on_keep
        self._brief_counts: Counter[str] = Counter()
        self._brief_peaks: Counter[str] = Counter()
        self._exceptions_left = MAX_BRIEF_EXCEPTIONS
        self._largest_bytes = 0

    def keep(self, process: TrackedProcess) -> None:
        """Give the process records of its own, and write the readings that were held back."""
        if process.backlog is None:
            return
        backlog, process.backlog = process.backlog, None
        parent = process.parent
        while parent and not parent.is_kept:
            parent = parent.parent
        process.info.parent = parent.key if parent else None
        self.update(process)
        for action in backlog:
            action()
        self._on_keep()

    def consider(self, process: TrackedProcess, now_ms: int) -> None:
        """Keep a running process if it is the command, predates the run, or is no longer brief."""
        if process.is_kept:
            self._largest_bytes = max(self._largest_bytes, process.peak_rss_bytes)
        elif (
            process.info.is_root
            or process.was_found_running
            or now_ms - process.info.start_ms >= BRIEF_MS
        ):
            self.keep(process)

    def update(self, process: TrackedProcess) -> None:
        """Write a kept process's identity and address-space limit again, if they have changed."""
        if not process.is_kept:
            return
        self._inspector.note_header(process)
        self._inspector.note_program(process)
        if process.info != process.written_info:
            process.written_info = msgspec.structs.replace(process.info, gaps=[*process.info.gaps])
            self._writer.fact(process.written_info)
        limit_bytes = process.handle.address_space_limit() if process.exit_s is None else None
        if limit_bytes and limit_bytes != process.address_limit_bytes:
            process.address_limit_bytes = limit_bytes
            self._writer.fact(
                records.LimitRecord(source="address-space", value=limit_bytes, key=process.key)
            )

    def _allow_exception(self) -> bool:
        """Count one more brief process as kept. Return False if too many have been."""
        self._exceptions_left -= 1
        return self._exceptions_left >= 0

    def _deserves_exception(self, process: TrackedProcess) -> bool:
        """Whether a brief process that has ended is to be kept."""
        least_bytes = max(RECORD_SIZE_BYTES, self._largest_bytes * RECORD_SIZE_FACTOR)
        is_largest = process.peak_rss_bytes > least_bytes and not process.info.is_fork
        is_notable = (
            process.has_window
            or _is_rank(process)
            or died_badly(process.exit_status)
            or _was_refused(process)
        )
        return bool(is_largest or is_notable) and self._allow_exception()

    def end(self, process: TrackedProcess, end_ms: int) -> None:
        """Write the end of a process, or add it to the totals if it was brief, and release its
        files."""
        if process.info.is_root or (not process.is_kept and self._deserves_exception(process)):
            self.keep(process)
        self._collectors.each(lambda collector: collector.note_end(process))
        if process.is_kept:
            self._largest_bytes = max(self._largest_bytes, process.peak_rss_bytes)
            self._inspector.note_end()
            self.update(process)
            if process.refusal and _was_refused(process):
                self._writer.fact(process.refusal, filter(None, [process.refusal.site]))
            survivors = process.image.survivors() if process.image else None
            ended = records.EndedRecord(
                key=process.key,
                time_ms=end_ms,
                status=process.exit_status,
                peak_rss_bytes=process.peak_rss_bytes,
                shared_bytes=process.image.shared_bytes() if process.image else 0,
                survivors=survivors,
                shutdown_ms=_shutdown_ms(process),
            )
            self._writer.end_subject(process.key)
            self._writer.fact(ended, survivors or ())
        else:
            self.count_brief(process.info.name, process.peak_rss_bytes)
        process.drop_image()
        process.handle.close()
        process.backlog = None if process.is_kept else []
        process.smaps = None

    def count_brief(self, name: str, peak_bytes: int) -> None:
        """Add a brief process to the totals of its name."""
        if name not in self._brief_counts and len(self._brief_counts) >= MAX_BRIEF_NAMES:
            name = "others"
        self._brief_counts[name] += 1
        self._brief_peaks[name] = max(self._brief_peaks[name], peak_bytes)

    def write_brief(self) -> None:
        """Write the totals of the brief processes, and start them again from zero."""
        for name, count in self._brief_counts.items():
            peak_bytes = self._brief_peaks[name]
            self._writer.fact(
                records.BriefRecord(name=name, count=count, peak_rss_bytes=peak_bytes)
            )
        self._brief_counts.clear()
        self._brief_peaks.clear()
