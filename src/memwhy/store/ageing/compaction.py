"""Rewrites a log with its old spans merged into longer ones. Other records are copied unchanged."""

import os
from collections import defaultdict
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

from memwhy.store import records
from memwhy.store.ageing import spans
from memwhy.store.blocks import RECORDS_PER_BLOCK, BlockReader, BlockWriter
from memwhy.store.records import JOB, Record, Row, ShareRow

DRAFT_SUFFIX = ".new"
ROWS_PER_BLOCK = 512
# These bound the recorder's memory during a compaction. Past the first, fewer rows are merged. Past
# the second, a gauge's waiting rows are merged early.
MAX_WAITING_GAUGES, MAX_WAITING_ROWS = 20_000, 16


class _Merger:
    """Takes a log's rows in order, and merges neighbours of one gauge and subject."""

    def __init__(self, now_ms: int, squeeze: int) -> None:
        self._now_ms, self._squeeze = now_ms, squeeze
        self._first_ms: dict[int, int] = {JOB: 0}
        # By gauge and subject, the consecutive rows that will be merged into one.
        self._waiting: dict[tuple[str, int], list[Any]] = {}
        self._done: dict[tuple[str, type], list[Any]] = defaultdict(list)
        self.done_rows = 0

    def _fits(self, first: Row | ShareRow, last: Row | ShareRow) -> bool:
        """Whether one span from `first` to `last` is short enough for its age."""
        ago_ms = max(0, self._now_ms - last.end_ms)
        age_ms = first.start_ms - self._first_ms[first.subject]
        longest_ms = spans.longest_ms(age_ms, self._now_ms, ago_ms, self._squeeze)
        if isinstance(first, ShareRow) and longest_ms > spans.FRESH_SPAN_MS:
            longest_ms = min(
                longest_ms * spans.SITES_FACTOR, max(longest_ms, ago_ms // spans.SITE_SPANS_PER_AGO)
            )
        return first.start_ms <= last.start_ms and last.end_ms - first.start_ms <= longest_ms

    @staticmethod
    def _merge_rows(rows: list[Any]) -> Any:
        if len(rows) == 1:
            return rows[0]
        return spans.merged(rows) if isinstance(rows[0], Row) else spans.merged_shares(rows)

    def _close(self, key: tuple[str, int]) -> None:
        row = self._merge_rows(self._waiting.pop(key))
        self._done[key[0], type(row)].append(row)
        self.done_rows += 1

    def add(self, gauge: str, row: Row | ShareRow) -> None:
        key = (gauge, row.subject)
        self._first_ms.setdefault(row.subject, row.start_ms)
        if key in self._waiting and not self._fits(self._waiting[key][0], row):
            self._close(key)
        rows = self._waiting.setdefault(key, [])
        rows.append(row)
        if len(rows) > MAX_WAITING_ROWS:
            rows[:] = [self._merge_rows(rows)]
        if len(self._waiting) > MAX_WAITING_GAUGES:
            self._close(next(iter(self._waiting)))

    def close_some(self) -> bool:
        """Finish up to a block of waiting rows, and return whether there is anything to `take`."""
        for key in list(self._waiting)[:ROWS_PER_BLOCK]:
            self._close(key)
        return bool(self.done_rows)

    def take(self) -> list[Record]:
        """Remove the finished rows, and return them as records."""
        done, self._done, self.done_rows = self._done, defaultdict(list), 0
        return [
            (records.ReadingsRecord if kind is Row else records.SharesRecord)(
                gauge=gauge, rows=rows
            )
            for (gauge, kind), rows in done.items()
        ]


def compact(path: str, now_ms: int, squeeze: int) -> Generator[None, None, None]:
    """Compact the log at `path`, yielding after each small piece of work.

    The log may be appended to while the generator is paused. When it ends, the new log has replaced
    the old one atomically. If it is closed sooner, nothing has changed. For `squeeze`, see
    `spans.longest_ms`.
    """
    draft_path = path + DRAFT_SUFFIX
    try:
        with closing(BlockWriter(draft_path, is_draft=True)) as draft:
            merger, old = _Merger(now_ms, squeeze), BlockReader(path, read_on=True)
            # Nothing yields after the copy's last read, so no append can be missed.
            yield from _copy(old, merger, draft)
            while merger.close_some():
                draft.write(merger.take())
            if old.is_damaged:
                draft.mark_damage()
            draft.sync()
        os.replace(draft_path, path)
    finally:
        with suppress(OSError):
            os.unlink(draft_path)


def _copy(old: BlockReader, merger: _Merger, draft: BlockWriter) -> Generator[None, None, None]:
    """Copy a log to the draft, with its rows going through the merger. Yields between blocks."""
    facts: list[Record] = []
    for record in old:
        if isinstance(record, records.ReadingsRecord | records.SharesRecord):
            for row in record.rows:
                merger.add(record.gauge, row)
            yield
        else:
            facts.append(record)
        # The `start` record has the first block to itself, so that it is quick to find.
        is_full = len(facts) >= RECORDS_PER_BLOCK or merger.done_rows >= ROWS_PER_BLOCK
        if is_full or isinstance(record, records.StartRecord):
            draft.write(facts)
            draft.write(merger.take())
            facts = []
            yield
    draft.write(facts)
