"""Estimates the live size of a generational Java heap from its counters.

A young collection promotes whatever is reachable then, so what it leaves is only an upper bound.
Only a collection of the old generation shows how much of that was garbage.
"""

from typing import NamedTuple

import numpy as np

from memwhy.model.series import Array, Series
from memwhy.runtimes.collections import (
    IN_USE_SHARE,
    LOADING_S,
    MANY_COLLECTIONS,
    START_UP_SHARE,
    SURVIVING_SHARE,
    at_changes,
)
from memwhy.runtimes.curves import values_at
from memwhy.runtimes.jvm.counters import Counters

# After G1 has marked, one more young collection comes before the first that frees old regions.
YOUNG_AFTER_MARKING = 2
# With fewer old GCs than this, each may by chance have come at a busy time.
FEW_CYCLES = 4
# A concurrent cycle may leave unswept this share of the most garbage that a GC has freed.
UNSWEPT_SHARE = 0.5
# From this share of its maximum on, the old generation takes no more.
OLD_FULL_SHARE = 0.99


class LiveEstimate(NamedTuple):
    """The estimate: sizes after old GCs, and after young ones, which are only an upper bound."""

    left: Series  # up to the last time that an old GC confirmed it
    promoted: Series
    garbage_bytes: float = 0  # that an old GC may miss, because it was in use just then


def _without_garbage(old: Series, loaded_s: float = -np.inf) -> Series | None:
    """Return the old generation's size minus its estimated garbage.

    The garbage that a GC frees is assumed to have built up evenly since the GC before, and to keep
    doing so after the last. Return None if GCs freed so much that only their troughs count. A large
    load before `loaded_s` is left out of that test, as it survives whether or not the rest does.
    """
    changes = np.diff(old.low)
    falls = np.flatnonzero(changes < 0)
    if not len(falls):
        return old
    rises, is_later = changes.clip(min=0), old.start_s[1:] > loaded_s
    early, later = rises[~is_later].sum(), rises[is_later].sum()
    promoted = later if 2 * early > later else early + later
    if -changes[falls].sum() > (1 - SURVIVING_SHARE) * promoted:
        return None
    # A GC that lowered the size also promoted the usual amount, so it freed that much more.
    taken = (changes < 0) * (np.median(changes[changes > 0]) - changes)
    collected = np.concatenate([[0], taken.cumsum()])
    knots = np.concatenate([[0], falls + 1])
    since_s = old.start_s - old.start_s[0]
    made = np.interp(since_s, since_s[knots], collected[knots])
    made *= np.maximum(1, since_s / max(since_s[knots[-1]], 1e-3))
    return Series.of_points(old.start_s, old.low - made + collected)


def _burst_bytes(left: Series) -> float:
    """Return twice what the last few GCs added beyond their usual pace.

    Large requests promote in bursts, and set off the very GCs that then find their objects in use.
    """
    loaded_s = min(left.start_s[0] + LOADING_S, left.start_s[-1])
    first_s = max(loaded_s, left.start_s[-2 * MANY_COLLECTIONS :][0])
    cuts_s = np.linspace(first_s, left.start_s[-1], MANY_COLLECTIONS)
    gains = np.diff(np.interp(cuts_s, left.start_s, left.low))
    return 2 * float(gains.sum() - np.median(gains) * len(gains))


def _cycles(counters: Counters, times_s: Array) -> list[range]:
    """Return, for each old GC that has taken effect, the indexes in `times_s` up to the next."""
    sizes = counters.old_used
    # Pasted text may lack all counts, or G1's. Only an old GC lowers the old generation.
    falls = Series.of_points(
        sizes.start_s, np.cumsum(np.diff(sizes.low, prepend=0) < 0, dtype=float)
    )
    full = counters.full_collections
    if not counters.old_collections:
        full = (full + falls) or falls
    old = counters.old_collections or full
    starts, full_starts = (
        np.flatnonzero(
            np.diff(values_at(Series.of_points(x.start_s, x.high), times_s), prepend=x.low[0])
        )
        for x in (old, full)
    )
    last_s = times_s[-1 - YOUNG_AFTER_MARKING] if len(times_s) > YOUNG_AFTER_MARKING else -np.inf
    spans = map(range, starts, [*starts[1:], len(times_s)])
    return [each for each in spans if each.start in full_starts or times_s[each.start] <= last_s]


def _lowest_of_each(promoted: Series, cycles: list[range]) -> Series:
    lowest = [each.start + int(np.argmin(promoted.low[each])) for each in cycles]
    return Series.of_points(promoted.start_s[lowest], promoted.low[lowest])


def _rises_evenly(sizes: Series) -> bool:
    """True if every step rises, at over half the fastest rate. The first may be faster still, as it
    includes what the program loads."""
    paces = np.diff(sizes.low) / np.diff(sizes.start_s)
    return bool(paces.min() > max(0, paces[1:].max() / 2))


def _kept(counters: Counters) -> Series:
    """Return the size of the spaces that hold what survives a GC.

    Once the old generation is full, the rest stays in eden, and a leak would seem to have stopped.
    """
    kept, old = (counters.old_used + counters.survivors) or counters.old_used, counters.old_used
    is_full = old.low >= OLD_FULL_SHARE * (counters.old_maximum.peak or np.inf)
    if not (is_full.any() and counters.used):
        return kept
    low = np.where(is_full, counters.used.low, kept.low)
    return Series(kept.start_s, kept.end_s, low, np.maximum(low, kept.high))


def live_in(counters: Counters) -> LiveEstimate:
    """Estimate the live heap over time from the counters of a generational collector."""
    kept = _kept(counters)
    if not counters.collections:  # pasted text may have sizes alone
        return LiveEstimate(_without_garbage(at_changes(kept, kept)) or kept, Series())
    promoted = at_changes(kept, counters.collections)
    if not promoted:
        return LiveEstimate(promoted, Series())
    if not (cycles := _cycles(counters, promoted.start_s)):
        return LiveEstimate(Series(), promoted)
    # What was promoted after the last old GC is untested, and must not outweigh what that GC freed.
    tested_s = promoted.start_s[min(cycles[-1].start + YOUNG_AFTER_MARKING, len(promoted) - 1)]
    tested, old = (
        each.between(-np.inf, tested_s)
        for each in (promoted, at_changes(counters.old_used, counters.collections))
    )
    loaded_s = tested.start_s[0] + START_UP_SHARE * np.ptp(tested.start_s)
    if (live := _without_garbage(old, loaded_s)) is not None:
        left = Series.of_points(old.start_s, tested.low - old.low + live.low)
        return LiveEstimate(left, promoted, _burst_bytes(left))
    left = _lowest_of_each(promoted, cycles)
    # The first reading bounds what was live then, so an even rise that continues from it is real.
    first = int(promoted.start_s[0] < left.start_s[0])
    whole = Series.of_points(
        np.append(promoted.start_s[:first], left.start_s), np.append(promoted.low[:first], left.low)
    )
    is_by_full = np.ptp(counters.full_collections.low) if counters.old_collections else True
    if len(cycles) >= FEW_CYCLES - bool(is_by_full) and _rises_evenly(whole):
        return LiveEstimate(whole, promoted)
    if len(cycles) >= 2 * MANY_COLLECTIONS:  # so many show the noise by their own scatter
        return LiveEstimate(left, promoted)
    freed = [promoted.low[max(0, each.start - 1)] for each in cycles] - left.low
    share = IN_USE_SHARE if is_by_full else 1 if len(cycles) < FEW_CYCLES else UNSWEPT_SHARE
    return LiveEstimate(left, promoted, share * float(freed.max()))
