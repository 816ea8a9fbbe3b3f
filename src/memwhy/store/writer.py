"""Writes one recorder's files: the lasting log of spans, and the tails, which have each reading."""

import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from memwhy.store import layout, records
from memwhy.store.ageing.room import Room
from memwhy.store.ageing.spans import Share, Shares, ShareSpan, Span, longest_ms, share_row
from memwhy.store.blocks import RECORDS_PER_BLOCK, BlockWriter
from memwhy.store.records import JOB, Record, Row, ShareRow

__all__ = ["Share", "Shares", "Writer"]

TAIL_MS = 60_000
# What is kept in memory for another try while the disk refuses it.
MAX_UNWRITTEN_READINGS, MAX_UNWRITTEN_FACTS = 2000, 100_000


@dataclass
class _File:
    """One file, the records that wait for the next flush, and what it has defined already."""

    name: str
    facts: list[Record]
    rows: defaultdict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    share_rows: defaultdict[str, list[ShareRow]] = field(default_factory=lambda: defaultdict(list))
    unwritten: list[Record] = field(default_factory=list)
    sites: set[int] = field(default_factory=set)
    blocks: BlockWriter | None = None
    size_bytes: int = 0

    def flush(self, folder: str) -> None:
        self.unwritten += [records.ReadingsRecord(gauge=g, rows=r) for g, r in self.rows.items()]
        self.unwritten += [
            records.SharesRecord(gauge=g, rows=r) for g, r in self.share_rows.items()
        ]
        self.rows.clear()
        self.share_rows.clear()
        try:
            self.blocks = self.blocks or BlockWriter(os.path.join(folder, self.name))
            for waiting in (self.facts, self.unwritten):
                # In pieces, so that a long wait for the disk does not make each try cost more.
                while waiting:
                    self.blocks.write(waiting[:RECORDS_PER_BLOCK])
                    del waiting[:RECORDS_PER_BLOCK]
        except OSError:
            del self.facts[MAX_UNWRITTEN_FACTS:], self.unwritten[:-MAX_UNWRITTEN_READINGS]
            raise
        self.size_bytes = self.blocks.size_bytes

    def close(self) -> None:
        """The next flush opens it again."""
        if self.blocks:
            self.blocks.close()
        self.blocks = None


class Writer:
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
        self.room = Room(folder, max_size_bytes, self._log.close)
        self._tail_number = 0
        self._tail_start_ms = self._tail_start_bytes = 0
        self._tail = _File(f"{layout.TAIL_PREFIX}0", [start])
        self._spans: dict[int, dict[str, Span | ShareSpan]] = defaultdict(dict)
        self._first_ms: dict[int, int] = {JOB: 0}

    def move_to(self, folder: str) -> None:
        """Copies of the files are now in `folder`, and are the ones to append to."""
        self.room.abandon_compaction()
        self.room.folder = folder
        self._log.close()
        self._tail.close()
        if isinstance(self.error, FileNotFoundError):
            self.error = None

    def declare(self, gauge: str, names: Sequence[str]) -> None:
        columns = records.ColumnsRecord(gauge=gauge, names=list(names))
        for facts in (self._preamble, self._log.facts, self._tail.facts):
            facts.append(columns)

    def fact(self, record: Record, sites: Iterable[int] = ()) -> None:
        self._define(self._log, sites)
        self._log.facts.append(record)

    def redefine_site(self, site: int) -> None:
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
        span = self._spans[subject].get(gauge)
        age_ms = now_ms - self._first_ms.setdefault(subject, now_ms)
        if span and now_ms - span.start_ms < longest_ms(age_ms, now_ms, 0, self.room.squeeze):
            span.end_ms = now_ms
            return span
        if span:
            self._write_span(self._log, subject, gauge)
        return None

    def reading(self, subject: int, gauge: str, now_ms: int, values: list[int]) -> None:
        self._tail.rows[gauge].append(Row(subject, now_ms, now_ms, values))
        span = self._open_span(subject, gauge, now_ms)
        if isinstance(span, Span):
            span.add(values, values)
        else:
            self._spans[subject][gauge] = Span(now_ms, now_ms, values, values)

    def shares(self, subject: int, gauge: str, now_ms: int, shares: Shares) -> None:
        self._define(self._tail, shares)
        row = share_row(subject, now_ms, now_ms, shares, shares.values())
        self._tail.share_rows[gauge].append(row)
        span = self._open_span(subject, gauge, now_ms)
        if isinstance(span, ShareSpan):
            span.add(shares, shares)
        else:
            self._spans[subject][gauge] = ShareSpan(now_ms, now_ms, shares, shares)

    def sites_in_open_spans(self) -> set[int]:
        spans = [span for gauges in self._spans.values() for span in gauges.values()]
        return {site for span in spans if isinstance(span, ShareSpan) for site in span.high}

    def end_subject(self, subject: int) -> None:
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
        """The new tail starts with the spans that the log still lacks, so a kill leaves no gap."""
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
        self._flush(self._log)
        is_full = self._tail.size_bytes > max(self.room.tail_bytes, 2 * self._tail_start_bytes)
        if self._flush(self._tail) and (is_full or now_ms - self._tail_start_ms >= TAIL_MS):
            self._rotate_tail(now_ms)

    def make_room(self, now_ms: int) -> None:
        """Follows a flush. Removes old tails, and takes the log's compaction a step further."""
        is_whole = not (self._log.facts or self._log.unwritten or self._tail.facts)
        self.room.advance(now_ms, self._log.size_bytes, is_whole)

    def close(self, finish: records.FinishRecord) -> None:
        self.room.abandon_compaction()
        for subject in list(self._spans):
            self.end_subject(subject)
        finish.gaps += ["over-size"] * self.room.is_exceeded
        for file in (self._tail, self._log):
            self._flush(file)
            finish.gaps += ["write-failed"] * bool(self.error and "write-failed" not in finish.gaps)
            file.facts.append(finish)
            self._flush(file)
            file.close()
