"""How much of each large block and mapping is in memory: now, and when the process was largest."""

from collections import defaultdict
from contextlib import closing
from typing import NamedTuple

from memwhy.probes.pagemap import IS_OFFERED, EvenPages, Pagemap
from memwhy.probes.proc import Handle
from memwhy.probes.tracer import table
from memwhy.probes.tracer.table import Span

MAX_ARENA_BYTES = 2 << 20


class Unsure(NamedTuple):
    """A span that is not known to be whole in memory, in the bytes that it stands for."""

    slot: int
    missing_bytes: float  # when it was last measured; all of it if it never was
    most_bytes: float  # how much of that may have been touched since
    was_measured: bool = True


class _Reading(NamedTuple):
    share: float
    is_rising: bool


def _as_born(span: Span) -> Span:
    """The tracer fills in one field at exit."""
    return (*span[:4], 0, span[5]) if span[4] else span


class Residency:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self.even_pages = EvenPages()  # from the last smaps, for a kernel with no pagemap
        self._full_blocks: set[Span] = set()
        self._latest: dict[Span, _Reading] = {}
        # The first readings after the peak of this epoch.
        self._after_peak: tuple[int, dict[Span, _Reading]] = (-1, {})

    def measure(
        self, header: table.Header, sites: list[table.Site], spans: set[Span]
    ) -> dict[int, float]:
        """For each slot, the share of its spans that is not in memory."""
        kinds = {each.slot: each.kind for each in sites if each.span_bytes}
        untouched: dict[int, float] = defaultdict(float)
        readings = {}
        full_blocks = self._full_blocks & spans
        unknown = sorted(
            span
            for span in filter(table.is_sound, spans - full_blocks)
            # Unlike a free-threaded Python, pymalloc fills an arena before it opens the next.
            if span[1] > MAX_ARENA_BYTES or kinds.get(span[5], "pymalloc") != "pymalloc"
        )
        ranges = [(span[0], span[1], kinds.get(span[5]) == "shared") for span in unknown]
        folder, has_forked = self._handle.folder, bool(header.has_forked)
        with closing(Pagemap(folder, has_forked) if IS_OFFERED else self.even_pages) as pagemap:
            resident = pagemap.resident_bytes_of(ranges)
        for span, resident_bytes in zip(unknown, resident, strict=True):
            _, size_bytes, weight_bytes, _, _, slot = span
            share = resident_bytes / size_bytes
            if share < 1 and weight_bytes:
                untouched[slot] += weight_bytes * (1 - share)
            # A block stays in memory until it is freed. A mapping's pages may be given back.
            elif kinds.get(slot) == "block" and IS_OFFERED:
                full_blocks.add(span)
            before = self._latest.get(span)
            readings[span] = _Reading(share, not before or share > before.share)
        self._full_blocks, self._latest = full_blocks, readings
        if self._after_peak[0] != header.peak_epoch:
            self._after_peak = header.peak_epoch, readings
        weights: dict[int, int] = defaultdict(int)
        for span in filter(table.is_sound, spans if untouched else ()):
            weights[span[5]] += span[2]
        return {slot: missing / weights[slot] for slot, missing in untouched.items()}

    def _unsure(self, spans: set[Span], exact: dict[Span, _Reading]) -> list[Unsure]:
        """Those that are likeliest to have been touched come first: programs mostly fill one block
        before they ask for the next, and what lay idle between two readings mostly stays so."""
        ranked = []
        for span in filter(table.is_sound, spans):
            _, size_bytes, weight_bytes, born_ns, exit_bytes, slot = span
            known = _as_born(span)
            reading = exact.get(known) or self._latest.get(known)
            if not reading and known in self._full_blocks:
                continue
            share = reading.share if reading else 0
            if exit_bytes and known not in exact:
                share = min(1, exit_bytes / size_bytes)
            missing_bytes = weight_bytes * (1 - share)
            most_bytes = 0 if exit_bytes or known in exact else missing_bytes
            unsure = Unsure(slot, missing_bytes, most_bytes, bool(reading or exit_bytes))
            ranked.append((bool(reading and not reading.is_rising), born_ns, unsure))
        return [unsure for _, _, unsure in sorted(ranked) if unsure.missing_bytes]

    def now(self, spans: set[Span]) -> list[Unsure]:
        return self._unsure(spans, {})

    def at_peak(self, header: table.Header, spans: set[Span]) -> list[Unsure]:
        """Of those that live on. The tracer measured the others as they were released."""
        epoch, readings = self._after_peak
        older = {span for span in spans if span[3] <= header.peak_ns}
        return self._unsure(older, readings if epoch == header.peak_epoch else {})
