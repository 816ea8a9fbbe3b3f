"""Spans, and the rules for their length.

A span summarises consecutive readings by the least and greatest value of each column, so that no
spike is lost. Its subject is the process, or the job, that was read.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from memwhy.store.records import Row, ShareRow

# The bounds on a span's length when it is first written.
MIN_SPAN_MS, FRESH_SPAN_MS = 1000, 60_000
# A span is at most its subject's age divided by this, so that a start-up keeps its shape.
SPANS_PER_AGE = 48
# But it may always be the run's age divided by this, so a process that starts late in a run is kept
# more coarsely than the first ones were.
SPANS_PER_RUN = 1024
# Compaction merges spans up to the time since they ended divided by SPANS_PER_AGO, but never so far
# that a run has fewer than MIN_SPANS: a month must still show its daily cycle.
SPANS_PER_AGO, MIN_SPANS = 96, 512
# Sites take thirty times the room of the other readings, so their old spans are longer.
SITES_FACTOR = 3
# That lengthening stops at the time since the span ended divided by this.
SITE_SPANS_PER_AGO = 3
# Each level of `squeeze` about halves the number of spans. At the last, a span's length is a sixth
# of the time since it ended.
MAX_SQUEEZE = 5
# A span drops its smallest short-lived sites to keep to about this many.
SITES_PER_SPAN = 64
# Short-lived sites always get this many places, and an open span is pruned at this many sites.
MIN_PASSING_SITES, MAX_OPEN_SITES = 8, 4 * SITES_PER_SPAN

Share = tuple[float, float]  # a site's resident and reserved bytes
Shares = dict[int, Share]  # by site id


def longest_ms(age_ms: int, now_ms: int, ago_ms: int = 0, squeeze: int = 0) -> int:
    """Return the greatest length for a span that ended `ago_ms` before `now_ms`.

    Its subject was `age_ms` old then. `squeeze` is 0 unless the log is short of room, and each
    level makes spans longer.
    """
    aged_ms = max(FRESH_SPAN_MS, min(ago_ms // SPANS_PER_AGO, now_ms // MIN_SPANS))
    early_ms = max(age_ms // SPANS_PER_AGE, (now_ms - ago_ms) // SPANS_PER_RUN)
    usual_ms = max(MIN_SPAN_MS, min(early_ms, aged_ms))
    if not squeeze:
        return usual_ms
    return usual_ms * squeeze + (ago_ms << squeeze) // (2 * SPANS_PER_AGO)


@dataclass(slots=True)
class Span:
    """An open span of a gauge with fixed columns."""

    start_ms: int
    end_ms: int
    low: list[int]
    high: list[int]

    @classmethod
    def of(cls, row: Row) -> Self:
        return cls(row.start_ms, row.end_ms, row.low, row.high or row.low)

    def add(self, low: list[int], high: list[int]) -> None:
        self.low = list(map(min, self.low, low))
        self.high = list(map(max, self.high, high))

    def row(self, subject: int) -> Row:
        high = None if self.high == self.low else self.high
        return Row(subject, self.start_ms, self.end_ms, self.low, high)


@dataclass(slots=True)
class ShareSpan:
    """An open span of a gauge by site. `low` has only the sites that were in every reading."""

    start_ms: int
    end_ms: int
    low: Shares
    high: Shares
    _last: Shares | None = None

    @classmethod
    def of(cls, row: ShareRow) -> Self:
        sites = array("I", row.sites)
        low, high, reserved = (
            array("f", each or row.low) for each in (b"", row.high, row.reserved)
        )
        lows = {
            site: share for site, *share in zip(sites, low, reserved, strict=True) if any(share)
        }
        return cls(
            row.start_ms,
            row.end_ms,
            {site: (resident, size) for site, (resident, size) in lows.items()},
            {site: (resident, 0) for site, resident in zip(sites, high, strict=True)},
        )

    def add(self, low: Shares, high: Shares) -> None:
        if low is self._last:
            return
        self._last = low
        self.low = {site: min(share, low[site]) for site, share in self.low.items() if site in low}
        self.high = self.high | {
            site: share for site, share in high.items() if share > self.high.get(site, (0, 0))
        }
        if len(self.high) > MAX_OPEN_SITES:
            self.high = {site: self.high[site] for site in self._largest()}

    def _largest(self) -> list[int]:
        """Return the site ids to keep.

        Sites that held memory throughout always stay, since a leak is made of those. The largest of
        the others fill what room is left.
        """
        passing = sorted(self.high.keys() - self.low.keys(), key=self.high.__getitem__)
        return sorted(
            [*self.low, *passing[-max(SITES_PER_SPAN - len(self.low), MIN_PASSING_SITES) :]]
        )

    def row(self, subject: int) -> ShareRow:
        sites = self._largest()
        low = [self.low.get(site, (0, 0)) for site in sites]
        high = [self.high[site][0] for site in sites]
        return share_row(subject, self.start_ms, self.end_ms, sites, low, high)


def share_row(
    subject: int,
    start_ms: int,
    end_ms: int,
    sites: Iterable[int],
    low: Iterable[Share],
    high: Sequence[float] | None = None,
) -> ShareRow:
    """Pack sites and their sizes into a row. An array that equals `low` is left out."""
    columns: list[Sequence[float]] = list(zip(*low, strict=True)) or [(), ()]
    resident, reserved = (array("f", column).tobytes() for column in columns)
    highest = resident if high is None else array("f", high).tobytes()
    return ShareRow(
        subject,
        start_ms,
        end_ms,
        array("I", sites).tobytes(),
        resident,
        None if highest == resident else highest,
        None if reserved == resident else reserved,
    )


def merged(rows: Sequence[Row]) -> Row:
    """Merge consecutive rows of one subject into one."""
    span = Span.of(rows[0])
    for row in rows[1:]:
        span.add(row.low, row.high or row.low)
    span.end_ms = rows[-1].end_ms
    return span.row(rows[0].subject)


def merged_shares(rows: Sequence[ShareRow]) -> ShareRow:
    """Merge consecutive rows by site of one subject into one."""
    span, *others = map(ShareSpan.of, rows)
    for other in others:
        span.add(other.low, other.high)
    span.end_ms = rows[-1].end_ms
    return span.row(rows[0].subject)
