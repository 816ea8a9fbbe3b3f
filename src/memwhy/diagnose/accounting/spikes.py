"""Finds a spike: a process's peak that is brief, and stands far above the rest of its life."""

from dataclasses import dataclass

import numpy as np

from memwhy.diagnose.accounting.ledger import cached_weakly
from memwhy.diagnose.accounting.peak import counts_pages_twice, own_peak_s
from memwhy.diagnose.series.floor import MINOR_SHARE
from memwhy.model.recording import Process
from memwhy.model.series import Series
from memwhy.units import MIB

# A spike stands at least this far above the level that RSS otherwise exceeds for RARE_SHARE of the
# time.
MIN_SPIKE_BYTES, RARE_SHARE = 16 * MIB, 0.1
# Its height above that level must also be this share of the range that RSS otherwise covers, or it
# is only the tip of a slope or a sawtooth.
MIN_SHARE_OF_RANGE = 0.25
# A spike stays above half its height for at most RARE_SHARE of the life. In a short run it may stay
# for BRIEF_S, up to BRIEF_SHARE of the life. The usual size is the one that is exceeded for
# BRIEF_SHARE of the time.
BRIEF_S, BRIEF_SHARE = 5, 0.25
MIN_READINGS = 20
# A reading is on a spike's slope if the next one out is lower by this share of its height.
SLOPE_SHARE = 0.01
# A fall is the process's exit if it is this near the last reading, in time and as a share of life.
EXIT_S, EXIT_SHARE = 1, 0.05


@dataclass(frozen=True)
class Spike:
    """The interval of a spike, from its foot on one side to that on the other."""

    start_s: float  # the last reading before it
    end_s: float  # the first reading after it
    usual_bytes: float  # the process's size otherwise

    def removed_from(self, series: Series) -> Series:
        kept = (series.start_s <= self.start_s) | (series.start_s >= self.end_s)
        return Series(series.start_s[kept], series.end_s[kept], series.low[kept], series.high[kept])


def _exceeded_for(series: Series, share: float) -> float:
    """Return the level above which a series spends that share of its time. Gaps do not count."""
    gaps_s = np.diff(series.start_s)
    spans_s = np.minimum(np.append(gaps_s[:1], gaps_s), np.append(gaps_s, gaps_s[-1:]))
    order = np.argsort(series.low)
    elapsed_s = np.cumsum(spans_s[order])
    return float(series.low[order[np.searchsorted(elapsed_s, (1 - share) * elapsed_s[-1])]])


def _around(rss: Series, time_s: float, level_bytes: float) -> tuple[int, int]:
    """Return the indexes of the nearest readings at or below a level, before and after a time."""
    rows = np.flatnonzero(rss.low <= level_bytes)
    before, after = rows[rss.start_s[rows] <= time_s], rows[rss.start_s[rows] >= time_s]
    return int(before.max(initial=0)), int(after.min(initial=len(rss) - 1))


def _foot(rss: Series, row: int, step: int, least_bytes: float) -> float:
    """Walk down a slope from `row`, in the direction `step`, and return when it flattens."""
    while 0 <= row + step < len(rss) and rss.low[row] - rss.low[row + step] > least_bytes:
        row += step
    return float(rss.start_s[row])


@cached_weakly
def spike_of(process: Process) -> Spike | None:
    """Return the process's spike, or None if its peak is not one."""
    rss = process.rss.between(-np.inf, process.shutdown_s or np.inf)
    peak_bytes = process.peak_rss_bytes
    if len(rss) < MIN_READINGS or counts_pages_twice(process):
        return None
    # The kernel's mark is noticed late, so a reading that saw the peak gives the better time.
    is_read = process.rss.peak + MIN_SPIKE_BYTES > peak_bytes
    top_s = (
        float(process.rss.start_s[process.rss.high.argmax()]) if is_read else own_peak_s(process)
    )
    life_s = float(np.ptp(rss.start_s))
    exit_s = float(rss.start_s[-1]) - min(EXIT_S, EXIT_SHARE * life_s)
    brief_s = max(RARE_SHARE * life_s, min(BRIEF_S, BRIEF_SHARE * life_s))
    reach_s = 2 * brief_s  # a spike is twice as wide at its foot as at half its height
    before = rss.between(top_s - reach_s, top_s).low
    after = rss.between(top_s, min(top_s + reach_s, exit_s)).low
    if is_read and not len(after):  # a process that ends at its largest may have been growing
        return None
    base_bytes = max((float(each.min()) for each in (before, after) if len(each)), default=0)
    height_bytes = peak_bytes - base_bytes
    width_s = float(np.ptp(rss.start_s[[*_around(rss, top_s, base_bytes + height_bytes / 2)]]))
    if height_bytes < MIN_SPIKE_BYTES or width_s > brief_s:
        return None
    first, last = _around(rss, top_s, base_bytes + MINOR_SHARE * height_bytes)
    slope_bytes = SLOPE_SHARE * height_bytes
    start_s, end_s = _foot(rss, first, -1, slope_bytes), _foot(rss, last, 1, slope_bytes)
    rest = Spike(start_s, end_s, base_bytes).removed_from(rss)
    high_bytes, low_bytes = _exceeded_for(rest, RARE_SHARE), _exceeded_for(rest, 1 - RARE_SHARE)
    least_bytes = max(MIN_SPIKE_BYTES, MIN_SHARE_OF_RANGE * (high_bytes - low_bytes))
    if peak_bytes <= high_bytes + least_bytes:
        return None
    return Spike(start_s, end_s, max(base_bytes, _exceeded_for(rest, BRIEF_SHARE)))


def without_spike(process: Process, series: Series) -> Series:
    """Remove the readings during a process's spike from one of its series."""
    spike = spike_of(process)
    return spike.removed_from(series) if spike else series
