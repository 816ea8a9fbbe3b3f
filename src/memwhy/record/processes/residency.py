"""Measures how much of each large block and mapping is resident, now and at the process's peak.

The tracer knows only the size that was asked for, and untouched pages cost nothing. It lists each
large allocation as a *span*, whose pages are looked up here in /proc/PID/pagemap.
"""

from collections import Counter, defaultdict
from contextlib import closing
from typing import NamedTuple

from memwhy.probes.pagemap import IS_OFFERED, EvenPages, Pagemap, Range
from memwhy.probes.proc import Handle
from memwhy.probes.tracer import table
from memwhy.probes.tracer.table import Span

# A Python arena up to this size is pymalloc's.
MAX_ARENA_BYTES = 2 << 20


class PartialSpan(NamedTuple):
    """A span that is not known to be fully resident. Sizes are scaled by the sample's weight."""

    slot: int  # of its site in the tracer's table
    missing_bytes: float  # when it was last measured; all of it if it never was
    most_bytes: float  # how much of that may have been touched since
    was_measured: bool = True


class _SpanReading(NamedTuple):
    """The resident share of a span, and whether that had risen since the reading before."""

    share: float
    is_rising: bool


def _without_exit_size(span: Span) -> Span:
    """Return the span as it was while the process ran. The tracer fills in one field at exit."""
    return (*span[:4], 0, span[5]) if span[4] else span


class Residency:
    """The measurements of one process's spans."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self.even_pages = EvenPages()  # from the last smaps, for a kernel with no pagemap
        self._raw = b""  # the table's spans at the last reading
        # Those of them to measure again, by index. The others are fully resident, and stay so.
        self._unsettled: dict[int, Span] = {}
        self._weights: Counter[int] = Counter()  # of all of them, by their site's slot
        self._latest: dict[Span, _SpanReading] = {}
        # The number of the tracer's latest peak, and the first readings after that peak.
        self._after_peak: tuple[int, dict[Span, _SpanReading]] = (-1, {})

    def _take_changes(self, raw: bytes) -> None:
        """Make `raw` the last reading, in a time that goes by the number of spans that changed."""
        raw = raw.ljust(len(self._raw), b"\0")  # a wild write may have lowered the count
        for index, span in table.changed_spans(self._raw, raw).items():
            if table.is_sound(old := table.span_at(self._raw, index)):
                self._weights[old[5]] -= old[2]
            if table.is_sound(span):
                self._weights[span[5]] += span[2]
                self._unsettled[index] = span
            else:
                self._unsettled.pop(index, None)
        self._raw = raw

    def _resident_bytes(self, header: table.Header, ranges: list[Range]) -> list[int]:
        folder, has_forked = self._handle.folder, bool(header.has_forked)
        with closing(Pagemap(folder, has_forked) if IS_OFFERED else self.even_pages) as pagemap:
            return pagemap.resident_bytes_of(ranges)

    def measure(
        self, header: table.Header, sites: list[table.TableSite], raw_spans: bytes
    ) -> dict[int, float]:
        """Measure the spans, and return the share of each site's spans that is not resident, by the
        site's slot. Raise OSError if pagemap cannot be read."""
        self._take_changes(raw_spans)
        kinds = {each.slot: each.kind for each in sites if each.span_bytes}
        due = []
        for index, span in [*self._unsettled.items()]:
            kind = kinds.get(span[5])  # None if the span is newer than `sites`
            if span[1] > MAX_ARENA_BYTES or kind not in ("pymalloc", None):
                due.append((span, index))
            elif kind:  # unlike a free-threaded Python, pymalloc fills an arena before the next
                del self._unsettled[index]
        due.sort()
        ranges = [(span[0], span[1], kinds.get(span[5]) == "shared") for span, _ in due]
        resident = self._resident_bytes(header, ranges)
        untouched: dict[int, float] = defaultdict(float)
        readings = {}
        for (span, index), resident_bytes in zip(due, resident, strict=True):
            _, size_bytes, weight_bytes, _, _, slot = span
            share = resident_bytes / size_bytes
            if share < 1 and weight_bytes:
                untouched[slot] += weight_bytes * (1 - share)
            # A block stays in memory until it is freed. A mapping's pages may be given back.
            elif kinds.get(slot) == "block" and IS_OFFERED:
                del self._unsettled[index]
            before = self._latest.get(span)
            readings[span] = _SpanReading(share, not before or share > before.share)
        self._latest = readings
        if self._after_peak[0] != header.peak_epoch:
            self._after_peak = header.peak_epoch, readings
        return {slot: missing / self._weights[slot] for slot, missing in untouched.items()}

    def _partial_spans(
        self, spans: set[Span], exact: dict[Span, _SpanReading]
    ) -> list[PartialSpan]:
        """Return the spans that are not fully resident. The readings in `exact` are taken as final.

        The spans that are likeliest to have been touched since come first: programs mostly fill one
        block before they ask for the next, and a span that was idle between two readings mostly
        stays so.
        """
        ranked = []
        settled = table.spans_in(self._raw).difference(self._unsettled.values())
        for span in filter(table.is_sound, spans):
            _, size_bytes, weight_bytes, born_ns, exit_bytes, slot = span
            known = _without_exit_size(span)
            reading = exact.get(known) or self._latest.get(known)
            if not reading and known in settled:
                continue
            share = reading.share if reading else 0
            if exit_bytes and known not in exact:
                share = min(1, exit_bytes / size_bytes)
            missing_bytes = weight_bytes * (1 - share)
            most_bytes = 0 if exit_bytes or known in exact else missing_bytes
            partial = PartialSpan(slot, missing_bytes, most_bytes, bool(reading or exit_bytes))
            ranked.append((bool(reading and not reading.is_rising), born_ns, partial))
        return [partial for _, _, partial in sorted(ranked) if partial.missing_bytes]

    def now(self, spans: set[Span]) -> list[PartialSpan]:
        """Return those of `spans` that were not fully resident when they were last measured."""
        return self._partial_spans(spans, {})

    def at_peak(self, header: table.Header, spans: set[Span]) -> list[PartialSpan]:
        """Return the live spans that were not fully resident at the peak. The tracer measured the
        others as they were released."""
        epoch, readings = self._after_peak
        older = {span for span in spans if span[3] <= header.peak_ns}
        return self._partial_spans(older, readings if epoch == header.peak_epoch else {})
