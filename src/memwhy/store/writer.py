"""Writes one recorder's files.

The log is permanent. It has the facts, and the readings summarised as spans (the extremes over an
interval). The tails have every reading, about a minute to a file, and old ones are removed.
"""

import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from memwhy.store import layout, records
from memwhy.store.ageing.room import DiskBudget
from memwhy.store.ageing.spans import Share, Shares, ShareSpan, Span, longest_ms, share_row
from memwhy.store.blocks import RECORDS_PER_BLOCK, BlockWriter
from memwhy.store.records import JOB, Record, Row, ShareRow

__all__ = ["Share", "Shares", "Writer"]

TAIL_MS = 60_000
# The most records that wait in memory for a retry while writes fail, as on a full disk.
MAX_UNWRITTEN_READINGS, MAX_UNWRITTEN_FACTS = 2000, 100_000


@dataclass
class _File:
    """One file, the records that wait for its next flush, and the sites defined in it so far."""

    name: str
    facts: list[Record]
    rows: defaultdict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    share_rows: defaultdict[str, list[ShareRow]] = field(default_factory=lambda: defaultdict(list))
    unwritten: list[Record] = field(default_factory=list)
    sites: set[int] = field(default_factory=set)
    blocks: BlockWriter | None = None
    size_bytes: int = 0

    def flush(self, folder: str) -> None:
        """Append the waiting records. On OSError they are kept for a retry, up to the limits."""
        self.unwritten += [records.ReadingsRecord(gauge=g, rows=r) for g, r in self.rows.items()]
        self.unwritten += [
            records.SharesRecord(gauge=g, rows=r) for g, r in self.share_rows.items()
        ]
        self.rows.clear()
        self.share_rows.clear()
        try:
            self.blocks = self.blocks or BlockWriter(os.path.join(folder, self.name))
            for waiting in (self.facts, self.unwritten):
                # One block at a time, so that a retry costs the same however long the backlog is.
                while waiting:
                    self.blocks.write(waiting[:RECORDS_PER_BLOCK])
                    del waiting[:RECORDS_PER_BLOCK]
        except OSError:
            del self.facts[MAX_UNWRITTEN_FACTS:], self.unwritten[:-MAX_UNWRITTEN_READINGS]
            raise
        self.size_bytes = self.blocks.size_bytes

    def close(self) -> None:
        """Close the descriptor. The next flush opens the file again."""
        if self.blocks:
            self.blocks.close()
        self.blocks = None


class Writer:
    """Buffers a recorder's records, and writes them at each `flush`.

    A failed write never raises: the first is kept in `error`, and the records wait for a retry.
    `define_site` gives the record for a site id, which is written to each file that uses the id.
    `max_size_bytes` caps the whole run. A subject is a process's key, or `JOB`.
    """

    def __init__(
        self,
        folder: str,
        start: records.StartRecord,
        define_site: Callable[[int], records.SiteRecord | None],
        max_size_bytes: int | None = None,
    ) -> None:
        self.error: OSError | None = None
        self._define_site = define_site
        self._preamble: list[Record] = [start]
        self._log = _File(layout.LOG, [start])
        self.room = DiskBudget(folder, max_size_bytes, self._log.close)
        self._tail_number = 0
        self._tail_start_ms = self._tail_start_bytes = 0
        self._tail = _File(f"{layout.TAIL_PREFIX}0", [start])
        self._spans: dict[int, dict[str, Span | ShareSpan]] = defaultdict(dict)
        self._first_ms: dict[int, int] = {JOB: 0}

    def move_to(self, folder: str) -> None:
        """Append to the files in `folder` from now on. The caller has copied them there."""
        self.room.abandon_compaction()
        self.room.folder = folder
        self._log.close()
        self._tail.close()
        if isinstance(self.error, FileNotFoundError):
            self.error = None

    def declare(self, gauge: str, names: Sequence[str]) -> None:
        """Name the columns of a gauge, in the log and in every tail from now on."""
        columns = records.ColumnsRecord(gauge=gauge, names=list(names))
        for facts in (self._preamble, self._log.facts, self._tail.facts):
            facts.append(columns)

    def fact(self, record: Record, sites: Iterable[int] = ()) -> None:
        """Add a record to the log, after the definitions of the sites that it refers to."""
        self._define(self._log, sites)
        self._log.facts.append(record)

    def redefine_site(self, site: int) -> None:
        """Have a site's definition written again when it is next used."""
        for file in (self._log, self._tail):
            file.sites.discard(site)

    def _define(self, file: _File, sites: Iterable[int]) -> None:
        for site in set(sites) - file.sites:
            file.sites.add(site)
            if definition := self._define_site(site):
                file.facts.append(definition)

    def _write_span(self, file: _File, subject: int, gauge: str) -> None:
        span = self._spans[subject][gauge]
        if isinstance(span, Span):
            file.rows[gauge].append(span.row(subject))
        else:
            row = span.row(subject)
            self._define(file, array("I", row.sites))
            file.share_rows[gauge].append(row)

    def _open_span(self, subject: int, gauge: str, now_ms: int) -> Span | ShareSpan | None:
        """Extend the gauge's open span to now and return it.

        If it has reached its full length, write it to the log and return None.
        """
        span = self._spans[subject].get(gauge)
        age_ms = now_ms - self._first_ms.setdefault(subject, now_ms)
        if span and now_ms - span.start_ms < longest_ms(age_ms, now_ms, 0, self.room.squeeze):
            span.end_ms = now_ms
            return span
        if span:
            self._write_span(self._log, subject, gauge)
        return None

    def reading(self, subject: int, gauge: str, now_ms: int, values: list[int]) -> None:
        """Add one reading of a gauge, with a value for each declared column."""
        self._tail.rows[gauge].append(Row(subject, now_ms, now_ms, values))
        span = self._open_span(subject, gauge, now_ms)
        if isinstance(span, Span):
            span.add(values, values)
        else:
            self._spans[subject][gauge] = Span(now_ms, now_ms, values, values)

    def shares(self, subject: int, gauge: str, now_ms: int, shares: Shares) -> None:
        """Add one reading of a gauge that has (resident, reserved) bytes by site id."""
        self._define(self._tail, shares)
        row = share_row(subject, now_ms, now_ms, shares, shares.values())
        self._tail.share_rows[gauge].append(row)
        span = self._open_span(subject, gauge, now_ms)
        if isinstance(span, ShareSpan):
            span.add(shares, shares)
        else:
            self._spans[subject][gauge] = ShareSpan(now_ms, now_ms, shares, shares)

    def sites_in_open_spans(self) -> set[int]:
        """Return the site ids that unwritten spans use, which must stay definable."""
        spans = [span for gauges in self._spans.values() for span in gauges.values()]
        return {site for span in spans if isinstance(span, ShareSpan) for site in span.high}

    def end_subject(self, subject: int) -> None:
        """Write the open spans of a process that has ended, and forget it."""
        for gauge in self._spans[subject]:
            self._write_span(self._log, subject, gauge)
        del self._spans[subject]
        self._first_ms.pop(subject, None)

    def _flush(self, file: _File) -> bool:
        try:
            file.flush(self.room.folder)
        except OSError as error:
            self.error = self.error or error
            return False
        return True

    def _rotate_tail(self, now_ms: int) -> None:
        """Start a new tail with the spans that the log lacks, so that a kill leaves no gap."""
        self._tail.close()
        self.room.add_tail(self._tail.name, now_ms, self._tail.size_bytes)
        self._tail_number += 1
        self._tail = _File(f"{layout.TAIL_PREFIX}{self._tail_number}", list(self._preamble))
        for subject, gauges in self._spans.items():
            for gauge in gauges:
                self._write_span(self._tail, subject, gauge)
        self._flush(self._tail)
        self._tail_start_ms, self._tail_start_bytes = now_ms, self._tail.size_bytes

    def flush(self, now_ms: int) -> None:
        """Write the waiting records, and start a new tail if this one is old or large enough."""
        self._flush(self._log)
        is_full = self._tail.size_bytes > max(self.room.tail_bytes, 2 * self._tail_start_bytes)
        if self._flush(self._tail) and (is_full or now_ms - self._tail_start_ms >= TAIL_MS):
            self._rotate_tail(now_ms)

    def make_room(self, now_ms: int) -> None:
        """Remove old tails and do a slice of the log's compaction. Call this after `flush`."""
        is_whole = not (self._log.facts or self._log.unwritten or self._tail.facts)
        self.room.advance(now_ms, self._log.size_bytes, is_whole)

    def close(self, finish: records.FinishRecord) -> None:
        """Write all open spans and then `finish`, with any gaps that the writer knows of added."""
        self.room.abandon_compaction()
        for subject in list(self._spans):
            self.end_subject(subject)
        if self.room.is_exceeded:
            finish.gaps.append("over-size")
        for file in (self._tail, self._log):
            self._flush(file)
            if self.error and "write-failed" not in finish.gaps:
                finish.gaps.append("write-failed")
            file.facts.append(finish)
            self._flush(file)
            file.close()
