"""Which of a process's traced lines really gain, beyond what sampling gives by chance."""

from collections.abc import Mapping

import numpy as np

from memwhy import runtimes
from memwhy.diagnose.accounting.attribution import Stretch, lines_of, site_gains
from memwhy.diagnose.accounting.ledger import TRACED, Kind, between_readings, ledger_of
from memwhy.diagnose.series.trend import WINDOWS, Shape, Trend, find_trend
from memwhy.model.recording import Process
from memwhy.model.series import Shares
from memwhy.model.sites import Site
from memwhy.units import MIB

# An allocator takes memory from the kernel in pieces of up to this size, so less proves nothing.
LEAST_GROWTH_BYTES = MIB
# A cause names the growth if it accounts for this share of it.
MAIN_SHARE = 0.5
SIGNIFICANT_ERRORS = 3
# Blocks of this many sampling intervals are all sampled, so their total has no error.
EXACT_INTERVALS = 4
MOST_LINES_TRIED = 4
# A buffer is a reserve if it had nearly all its size while under this share of it was touched.
# One that grows by doubling is half touched as soon as it is made.
RESERVE_TOUCHED_SHARE = 0.4


def sample_interval_bytes(process: Process) -> float:
    intervals = process.heap.interval.high
    return float(np.median(intervals)) if len(intervals) else 0


def start_up_sites(shares: Shares) -> set[Site]:
    """Those that import, load classes or compile. A folded site has lost the frames that would
    show it, so it goes with the whole stacks of its line."""
    found = {site for site in shares.sites if site.is_import or runtimes.is_start_up(site)}
    for columns in lines_of(shares, range(len(shares.sites))).values() if found else ():
        sites = {shares.sites[column]: float(shares.high[:, column].max()) for column in columns}
        whole = {site: size for site, size in sites.items() if not site.is_folded}
        if sum(whole[site] for site in found & whole.keys()) > MAIN_SHARE * sum(whole.values()):
            found |= sites.keys() - whole.keys()
    return found


def is_programs_buffer(site: Site) -> bool:
    """A library that maps memory itself is most likely an allocator, whose reserve has no end."""
    if site.kind != "mapping":
        return site.kind == "block"
    first = site.stack[0] if site.stack else None
    name = (first.library or "").rpartition("/")[2] if first else ""
    return bool(first) and (".so" not in name or name.startswith(("mmap.", "libpython")))


def _is_reserve(process: Process, column: int) -> bool:
    """Whether its buffers were allocated at once, and are being touched little by little."""
    resident, reserved = process.sites.low[:, column], process.sites.reserved[:, column]
    if (reserved - resident).max() <= LEAST_GROWTH_BYTES:
        return False
    when_made = resident[np.argmax(reserved >= 0.9 * reserved.max())]
    is_gradual = when_made < RESERVE_TOUCHED_SHARE * resident.max()
    return bool(is_gradual) and is_programs_buffer(process.sites.sites[column])


class Lines:
    def __init__(self, process: Process, until_s: float) -> None:
        self._process, self._shares, self._until_s = process, process.sites, until_s
        traced = ledger_of(process).site_columns.get(TRACED, [])
        self.reserves = [column for column in traced if _is_reserve(process, column)]
        self._columns = [column for column in traced if column not in self.reserves]
        self.start_up = start_up_sites(process.sites)
        self._interval_bytes = sample_interval_bytes(process)

    def _error_bytes(self, columns: list[int], level_bytes: float) -> float:
        """The standard error of the difference between two independent samplings of a line."""
        smallest = min(self._shares.sites[column].block_bytes or 0 for column in columns)
        is_exact = smallest > EXACT_INTERVALS * self._interval_bytes
        return 0 if is_exact else float(np.sqrt(2 * level_bytes * self._interval_bytes))

    def _beyond_chance(self, sites: Mapping[Site, float], trend: Trend) -> dict[Site, float]:
        """The samples of a full cache come and go, so its total wanders."""
        shares, kept = self._shares, dict[Site, float]()
        for columns in lines_of(shares, self._columns).values():
            if own := {s: sites[s] for s in (shares.sites[c] for c in columns) if s in sites}:
                sizes = shares.series(columns).between(trend.start_s, trend.end_s).low
                wandering = np.sqrt(2 * np.sum(np.diff(sizes).clip(max=0) ** 2))
                error = min(wandering, self._error_bytes(columns, min(sizes, default=0)))
                if sum(own.values()) > SIGNIFICANT_ERRORS * error:
                    kept |= own
        return kept

    def gained(self, trend: Trend) -> dict[Site, float]:
        """The lines that gained throughout, or if those are not enough, all that gained."""
        gains = site_gains(self._shares, self._columns, Stretch.of(trend))
        enough = (1 + MAIN_SHARE) / 2 * min(trend.growth, sum(gains.all_sites.values()))
        telling = (each for each in (gains.firm, gains.sites) if sum(each.values()) >= enough)
        return self._beyond_chance(next(telling, gains.all_sites), trend)

    def _trend(self, columns: list[int]) -> Trend | None:
        series = self._shares.series(columns).between(-np.inf, self._until_s)
        if not len(series):
            return None
        error = self._error_bytes(columns, float(np.median(series.low[-3:])))
        trend = find_trend(series, max(2 * LEAST_GROWTH_BYTES, SIGNIFICANT_ERRORS * error))
        is_clear = trend and (trend.steps or trend.rate_error < trend.rate)
        return trend if trend and is_clear and trend.shape is Shape.GROWING else None

    def _has_room(self, trend: Trend, gain_bytes: float) -> bool:
        """Whether the process's pages could hold that gain. If not, its frees were not seen."""
        process, ledger = self._process, ledger_of(self._process)
        during = process.private.between(trend.start_s, trend.end_s)
        if not len(during):
            return False
        swing_bytes = float(np.ptp(during.low))
        if process.is_fork:  # it may be replacing blocks that it inherited, which have no samples
            return swing_bytes >= MAIN_SHARE * gain_bytes
        ends_s = np.array([trend.start_s, trend.end_s])
        table = ledger.at(ends_s)
        slack = sum(s[0] for p, s in table.items() if p.kind in (Kind.FREE_HEAP, Kind.UNEXPLAINED))
        claimed = between_readings(ledger.claims[TRACED], ends_s)[1]
        is_overdrawn = claimed > during.peak + MAIN_SHARE * gain_bytes
        return not is_overdrawn and slack + swing_bytes >= MAIN_SHARE * gain_bytes

    def hidden(self) -> tuple[Trend, Mapping[Site, float]] | None:
        """Lines that keep gaining, though something larger hides that in the process's size."""
        shares = self._shares
        if len(shares) < 2 or not self._columns:
            return None
        early_s = shares.start_s[-1] - WINDOWS[0] * float(np.ptp(shares.start_s))
        lines = [columns for line, columns in lines_of(shares, self._columns).items() if line]
        reach = [(series := shares.series(each)).peak - series.at(early_s) for each in lines]
        columns = [
            column
            for index in np.argsort(reach)[::-1][:MOST_LINES_TRIED]
            if reach[index] >= 2 * LEAST_GROWTH_BYTES and self._trend(lines[index])
            for column in lines[index]
        ]
        trend = self._trend(columns) if columns else None
        if trend is None or not self._has_room(trend, trend.growth):
            return None
        stretch = Stretch.of(trend)
        if site_gains(shares, self._columns, stretch).drained > MAIN_SHARE * trend.growth:
            return None  # the memory only moved from one line to another
        return trend, site_gains(shares, columns, stretch).all_sites
