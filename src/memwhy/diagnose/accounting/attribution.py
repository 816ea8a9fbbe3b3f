"""Attributes growth over an interval to allocation sites, and to the source lines that they share.

Growth is measured on a series' floor, its minimum over a short window, so that temporaries do not
count.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from memwhy.diagnose.series.rate import Rate
from memwhy.model.series import Array, Series, Shares
from memwhy.model.sites import Site

# An interval is cut into an early, a middle and a late part at these points. A line gains
# throughout if both outer parts bring OUTER_SHARE of its growth. A steady one brings twice that.
CUTS = (0, 0.4, 0.6, 1)
OUTER_SHARE = 0.2
# The window for a floor is this share of the interval, or longer under a sawtooth, but
# never longer than the parts are on average.
FLOOR_SHARE = 1 / 8
# Readings miss the very bottom of a sawtooth, so its floor seems to move by part of its height. A
# gain is firm only if the line's deepest fall is under this multiple of it.
SAWTOOTH_FACTOR = 2


def line_of(site: Site) -> Hashable:
    """Return a key that is equal for stacks that allocate on the same line, or in the same
    function.

    Totals by line stay true when the recorder folds small stacks together, which those by stack do
    not.
    """
    place = site.place
    if place is None:
        return None
    if place.line:
        return place.file, place.line
    return place.library, place.function or place.address


def by_line(sizes: Mapping[Site, float]) -> dict[Hashable, float]:
    """Sum sizes by `line_of` their sites."""
    totals: dict[Hashable, float] = defaultdict(float)
    for site, size in sizes.items():
        totals[line_of(site)] += size
    return totals


def sizes_in_row(shares: Shares, row: int) -> dict[Site, float]:
    """Return each site's least size in one reading, or nothing if there is no such reading."""
    is_read = 0 <= row < len(shares)
    return dict(zip(shares.sites, shares.low[row].tolist(), strict=True)) if is_read else {}


def gains_over(before: Mapping[Site, float], after: Mapping[Site, float]) -> dict[Site, float]:
    """Return how much more each site has `after`, for those that have more."""
    gains = {site: size - before.get(site, 0) for site, size in after.items()}
    return {site: gain for site, gain in gains.items() if gain > 0}


def lines_of(shares: Shares, columns: Iterable[int]) -> dict[Hashable, list[int]]:
    """Group the columns of a table by `line_of` their sites."""
    lines = defaultdict(list)
    for column in columns:
        lines[line_of(shares.sites[column])].append(column)
    return lines


@dataclass(frozen=True)
class Stretch:
    """An interval over which to measure gains. A floor is the minimum over `floor_s` seconds."""

    start_s: float
    end_s: float
    floor_s: float = 0

    @classmethod
    def of(cls, rate: Rate) -> "Stretch":
        """Return the interval of a rate, with a window long enough to ride out its cycles."""
        length_s = rate.end_s - rate.start_s
        floor_s = min(max(rate.spacing_s, length_s * FLOOR_SHARE), length_s / (len(CUTS) - 1))
        return cls(rate.start_s, rate.end_s, floor_s)

    def gains(self, times_s: Array, values: Array) -> Array:
        """Return how far each column's floor rose in the early, the middle and the late part."""
        if not len(times_s):
            return np.zeros((len(CUTS) - 1, *values.shape[1:]))
        last = max(0, int(np.searchsorted(times_s, self.end_s, "right")) - 1)
        latest_s = min(self.end_s, float(times_s[last])) - self.floor_s
        starts_s = np.interp(CUTS, (0, 1), (min(self.start_s, latest_s), latest_s))
        firsts = np.minimum(np.searchsorted(times_s, starts_s), last)
        stops = np.maximum(np.searchsorted(times_s, starts_s + self.floor_s, "right"), firsts + 1)
        floors = [values[first:stop].min(axis=0) for first, stop in zip(firsts, stops, strict=True)]
        # The first and last floors are closer together than the interval's ends, so the gains are
        # scaled up, by at most two.
        seen_s = float(np.ptp(times_s[firsts]))
        scale = min(2.0, (self.end_s - self.start_s) / seen_s) if seen_s and self.floor_s else 1
        return np.diff(np.array(floors, float), axis=0) * scale

    def gain(self, series: Series) -> float:
        """Return how far the floor of a series rose over the interval."""
        return float(self.gains(series.start_s, series.low).sum())

    def steady_gain(self, series: Series) -> float:
        """Return the gain if there was some both early and late, and otherwise 0."""
        early, middle, late = self.gains(series.start_s, series.low)
        return float(early + middle + late) if min(early, late) > 0 else 0


@dataclass(frozen=True)
class SiteGains:
    """The bytes that one process's sites gained over an interval."""

    sites: Mapping[Site, float]  # on lines that gained throughout
    passing: Mapping[Site, float]  # on lines that gained for only part of the time
    drained: float  # the bytes lost by lines that fell throughout
    firm: Mapping[Site, float]  # those of `sites` whose gain stands out from their own swings

    @property
    def total(self) -> float:
        return sum(self.sites.values())

    @property
    def all_sites(self) -> dict[Site, float]:
        return {**self.passing, **self.sites}


def site_gains(shares: Shares, columns: Iterable[int], stretch: Stretch) -> SiteGains:
    """Measure each line's gain over the interval, and divide it among the line's sites."""
    lines = list(lines_of(shares, columns).values())
    if not lines:
        return SiteGains({}, {}, 0, {})
    totals = np.stack([shares.low[:, line].sum(axis=1, dtype=float) for line in lines], axis=1)
    gains = stretch.gains(shares.start_s, totals)
    own = stretch.gains(shares.start_s, shares.low.astype(float)).sum(axis=0).clip(min=0)
    steady: dict[Site, float] = {}
    passing: dict[Site, float] = {}
    firm: dict[Site, float] = {}
    drained = 0.0
    during = totals[(shares.start_s >= stretch.start_s) & (shares.start_s <= stretch.end_s)]
    falls = (np.maximum.accumulate(during) - during).max(axis=0, initial=0)
    for line, (early, middle, late), fall in zip(lines, gains.T, falls, strict=True):
        gain = float(early + middle + late)
        is_throughout = min(early / gain, late / gain) >= OUTER_SHARE if gain else False
        if gain < 0 and is_throughout:
            drained -= gain
        elif gain > 0:
            weights = own[line] if own[line].any() else shares.low[-1, line] + 1
            portions = zip(line, weights / weights.sum() * gain, strict=True)
            found = {shares.sites[column]: float(size) for column, size in portions if size > 0}
            (steady if is_throughout else passing).update(found)
            if is_throughout and fall < SAWTOOTH_FACTOR * gain:
                firm.update(found)
    return SiteGains(steady, passing, drained, firm)
