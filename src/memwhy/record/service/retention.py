"""Decides which processes get records of their own, and writes their starts and ends.

A build may start a million processes. Those that live under a second are only totalled by
name, unless they are the command itself, are ranks, die badly, or set the job's peak.
"""

import os
import signal
import time
from collections import Counter
from collections.abc import Callable

import msgspec

from memwhy.record.collectors.collector import Collectors
from memwhy.record.collectors.inspector import Inspector
from memwhy.record.processes.member import Member
from memwhy.store import records
from memwhy.store.writer import Writer

BRIEF_MS = 1000
MAX_BRIEF_NAMES = 200
MAX_BRIEF_EXCEPTIONS = 2000
# A brief process is kept if it is this much larger than every process before it.
RECORD_SIZE_FACTOR = 1.25
RECORD_SIZE_BYTES = 32 << 20
# The ordinary ends of a pipeline's writer, and of a helper that is no longer needed.
HARMLESS_SIGNALS = (signal.SIGPIPE, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID", "RANK")


def died_badly(status: int | None) -> bool:
    return (
        status is not None
        and os.WIFSIGNALED(status)
        and os.WTERMSIG(status) not in HARMLESS_SIGNALS
    )


def _was_refused(member: Member) -> bool:
    return bool(member.refusal and member.exit_status)


def _shutdown_ms(member: Member) -> int | None:
    header = member.image.read_header() if member.image else None
    if not (header and header.shutdown_ns):
        return None
    return max(0, round(((member.exit_s or time.monotonic()) - header.shutdown_ns / 1e9) * 1000))


def _is_rank(member: Member) -> bool:
    """A rank's helpers inherit its variables, so the launcher must have just set them."""
    launcher = member.info.launcher
    is_inherited = member.parent is not None and member.parent.info.launcher == launcher
    return not is_inherited and any(name in launcher for name in RANK_VARIABLES)


class Retention:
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

    def keep(self, member: Member) -> None:
        if member.backlog is None:
            return
        backlog, member.backlog = member.backlog, None
        parent = member.parent
        while parent and not parent.is_kept:
            parent = parent.parent
        member.info.parent = parent.key if parent else None
        self.update(member)
        for action in backlog:
            action()
        self._on_keep()

    def consider(self, member: Member, now_ms: int) -> None:
        if member.is_kept:
            self._largest_bytes = max(self._largest_bytes, member.peak_rss_bytes)
        elif (
            member.info.is_root
            or member.was_found_running
            or now_ms - member.info.start_ms >= BRIEF_MS
        ):
            self.keep(member)

    def update(self, member: Member) -> None:
        """Write what has changed about who the process is."""
        if not member.is_kept:
            return
        self._inspector.note_header(member)
        self._inspector.note_program(member)
        if member.info != member.written_info:
            member.written_info = msgspec.structs.replace(member.info, gaps=[*member.info.gaps])
            self._writer.fact(member.written_info)
        limit_bytes = member.handle.address_space_limit() if member.exit_s is None else None
        if limit_bytes and limit_bytes != member.address_limit_bytes:
            member.address_limit_bytes = limit_bytes
            self._writer.fact(
                records.LimitRecord(source="address-space", value=limit_bytes, key=member.key)
            )

    def _allow_exception(self) -> bool:
        self._exceptions_left -= 1
        return self._exceptions_left >= 0

    def _deserves_exception(self, member: Member) -> bool:
        least_bytes = max(RECORD_SIZE_BYTES, self._largest_bytes * RECORD_SIZE_FACTOR)
        is_largest = member.peak_rss_bytes > least_bytes and not member.info.is_fork
        is_notable = (
            member.has_window
            or _is_rank(member)
            or died_badly(member.exit_status)
            or _was_refused(member)
        )
        return bool(is_largest or is_notable) and self._allow_exception()

    def end(self, member: Member, end_ms: int) -> None:
        if member.info.is_root or (not member.is_kept and self._deserves_exception(member)):
            self.keep(member)
        self._collectors.each(lambda collector: collector.note_end(member))
        if member.is_kept:
            self._largest_bytes = max(self._largest_bytes, member.peak_rss_bytes)
            self.update(member)
            if member.refusal and _was_refused(member):
                self._writer.fact(member.refusal, filter(None, [member.refusal.site]))
            survivors = member.image.survivors() if member.image else None
            ended = records.EndedRecord(
                key=member.key,
                time_ms=end_ms,
                status=member.exit_status,
                peak_rss_bytes=member.peak_rss_bytes,
                shared_bytes=member.image.shared_bytes() if member.image else 0,
                survivors=survivors,
                shutdown_ms=_shutdown_ms(member),
            )
            self._writer.end_subject(member.key)
            self._writer.fact(ended, survivors or ())
        else:
            self.count_brief(member.info.name, member.peak_rss_bytes)
        member.drop_image()
        member.handle.close()
        member.backlog = None if member.is_kept else []
        member.smaps = None

    def end_unseen(
        self,
        info: records.ProcessRecord,
        ended: records.EndedRecord,
        refusal: records.RefusalRecord | None,
    ) -> None:
        """A process that came and went between two looks."""
        if info.is_root or ((refusal or died_badly(ended.status)) and self._allow_exception()):
            for record in filter(None, (info, refusal, ended)):
                self._writer.fact(record)

    def count_brief(self, name: str, peak_bytes: int) -> None:
        if name not in self._brief_counts and len(self._brief_counts) >= MAX_BRIEF_NAMES:
            name = "others"
        self._brief_counts[name] += 1
        self._brief_peaks[name] = max(self._brief_peaks[name], peak_bytes)

    def write_brief(self) -> None:
        for name, count in self._brief_counts.items():
            peak_bytes = self._brief_peaks[name]
            self._writer.fact(
                records.BriefRecord(name=name, count=count, peak_rss_bytes=peak_bytes)
            )
        self._brief_counts.clear()
        self._brief_peaks.clear()
