"""Builds an account for each holder whose count rises, however little shows in the process's RSS.

A holder is a container or variable that keeps blocks alive. Walks of the heap find those that grow,
and a container's length is then polled. A length is exact, so it shows a slow leak long before RSS
does.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from memwhy.diagnose.accounting.holders import RecordedWalk, key_of, walks_of
from memwhy.diagnose.accounting.ledger import Kind, ledger_of
from memwhy.diagnose.accounting.service_life import is_server
from memwhy.diagnose.accounts.account import COUNTED_S, Account, Evidence
from memwhy.diagnose.accounts.bounds import bound_of, unless_outgrown
from memwhy.diagnose.accounts.walks import WalkedProcess
from memwhy.diagnose.estimate import Work, estimate, under_changing_load
from memwhy.diagnose.series.floor import MIN_STEPS, MINOR_SHARE, is_majority
from memwhy.diagnose.series.phases import evenly
from memwhy.diagnose.series.rate import Rate
from memwhy.holder import ANY_ELEMENT, CENSUS_GAUGE, STATIC_TABLE, Holder
from memwhy.model.gauges import Census, Entries
from memwhy.model.recording import Process
from memwhy.model.series import Series
from memwhy.units import KIB

# A few entries may come and go at any time, so less growth than this is noise.
NOISE_BYTES = 4 * KIB
# The last reading of a length may be this long before the end of its process.
READ_S = 3
# A container with keys may run out of new ones. Below this share of its mean pace it is taken to be
# doing so, and above it to be in a lull. A sequence has no keys, and must all but stop.
LULL_SHARE = 0.4
SEQUENCES = ("list", "collections.deque")


class CountedHolder(NamedTuple):
    """A holder as the last walk to find it described it, and its bytes over time."""

    holder: Holder
    walk: RecordedWalk
    size: Series
    has_length: bool  # `size` is from its polled length, and not from the walks' rates
    is_confirmed: bool  # the walk before found it too, at half its pace or more
    is_alive: bool = False  # its container had not been freed or replaced at the last reading


def _by_walks(process: Process, key: Hashable, walks: Sequence[RecordedWalk]) -> Series:
    """Estimate the growth of a holder with no length, by integrating its rate at each walk.

    The series starts at the census before the first walk that found it, since a walk reports only
    what gained in two intervals. Censuses after the last walk found no gain, so the series ends
    level there.
    """
    walks = walks[next(index for index, walk in enumerate(walks) if walk.holder(key)) :]
    census = process.gauge(CENSUS_GAUGE, Census).live
    before_s = census.between(0, walks[0].start_s).start_s[-2:][:1]
    edges_s = [min([*before_s, walks[0].start_s]), *(walk.end_s for walk in walks)]
    rates = [(walk.holder(key) or Holder(state="unsure")).rate for walk in walks]
    later_s = census.between(walks[-1].answered_s, np.inf).start_s[1:]
    sizes = np.cumsum([0, *(np.diff(edges_s) * rates), *(0 * later_s)])
    return evenly(Series.of_points(np.append(edges_s, later_s), sizes))


def _by_length(key: Hashable, walks: Sequence[RecordedWalk], entries: Series) -> Series:
    """Convert a container's length over time to bytes.

    The series is extended back to the start of the walk that found the container, at that walk's
    rate.
    """
    found = [
        (x, walk) for walk in walks if (x := walk.holder(key)) and (x.entries_per_second or 0) > 0
    ]
    entry_bytes = np.median([x.rate / (x.entries_per_second or 1) for x, _ in found])
    first_s = float(entries.start_s[0])
    holder, walk = min(found, key=lambda pair: abs(pair[1].answered_s - first_s))
    start_s = float(np.clip(walk.start_s, 0, first_s - 1))
    counts = np.append(
        entries.low[0] - (holder.entries_per_second or 0) * (first_s - start_s), entries.low
    )
    return evenly(Series.of_points(np.append(start_s, entries.start_s), counts * entry_bytes))


def _is_confirmed(key: Hashable, found: Holder, walks: Sequence[RecordedWalk]) -> bool:
    """Whether two walks in a row found the holder growing to a new high.

    The walk before the last must have found at least half the rate, and most of the gain in those
    two must lie above all that the holder retained earlier. That excludes a variable whose size
    goes up and down, which is found only when it has gone up. One that is rebound to a new
    container may do that twice by chance, so it must have kept its pace through a third walk.
    """
    earlier = [walk.holder(key) for walk in walks[:-1]]
    # A kept container's length is polled instead, unless it is rebound or is one of many.
    is_container = found.state == "kept" and found.entries is not None
    if is_container and ANY_ELEMENT not in "".join(found.path[:1]):
        rates = [each.rate if each else 0 for each in (None, *earlier, found)[-MIN_STEPS:]]
        if min(rates) < LULL_SHARE * float(np.mean(rates)):
            return False
    before = earlier.pop() if earlier else None
    if not (before and is_majority(before.rate, found.rate)):
        return False
    high_bytes = max((each.retained_bytes or 0 for each in earlier if each), default=0)
    gained_bytes = sum(
        x.rate * (w.end_s - w.start_s) for x, w in zip((before, found), walks[-2:], strict=True)
    )
    return not found.retained_bytes or is_majority(found.retained_bytes - high_bytes, gained_bytes)


def _is_alive(lengths: Entries) -> bool:
    """Whether a container is known to have outlived the readings of its length."""
    return bool(lengths.gone) and not lengths.gone.peak


def counted_in(process: Process, work: Work, device: int | None = None) -> Iterator[CountedHolder]:
    """Yield each holder that a walk found growing during the process's work.

    Cycles are left out, as they come and go with the GC, and so are static tables, whose size is
    fixed. A process with a runtime's own heap yields nothing, since pointers from that heap cannot
    be followed.
    """
    walks = [  # a recording cut to a period still has all of the run's walks
        walk
        for walk in walks_of(process, device)
        if not process.start_s <= walk.start_s < work.start_s and walk.end_s <= process.end_s
    ]
    latest = {key_of(x): (x, index) for index, walk in enumerate(walks) for x in walk.holders}
    for key, (found, index) in {} if ledger_of(process).heaps else latest.items():
        if found.state in ("kept", "lost") and STATIC_TABLE not in found.traits:
            walk, is_confirmed = walks[index], _is_confirmed(key, found, walks[: index + 1])
            # A container that replaced another under the same name has dropped all of that one's
            # entries.
            series = {
                x.entries[key].start_s[0]: x.entries[key] for x in walks if x.entries.get(key)
            }
            was_replaced = not all(map(_is_alive, [*series.values()][:-1]))
            holder = replace(found, has_removals=True) if was_replaced else found
            # A variable that is rebound to ever longer lists has a rate, though no one list grows.
            lengths = walk.entries.get(key)
            has_gained = lengths and lengths.entries.low[-1] > lengths.entries.low[0]
            if lengths and has_gained and (holder.entries_per_second or 0) > 0:
                size = _by_length(key, walks, lengths.entries)
                yield CountedHolder(holder, walk, size, True, is_confirmed, _is_alive(lengths))
            else:
                yield CountedHolder(
                    holder, walk, _by_walks(process, key, walks), False, is_confirmed
                )


def _is_current(process: Process, work: Work, counted: CountedHolder) -> bool:
    """Whether the evidence on a holder reaches far enough into the process's life.

    A container that was freed or replaced must have lasted until near the end. The readings of one
    that is alive may be late, since they wait for any walk that is under way. A holder with no
    length needs a second walk, or lost blocks, since one walk may have caught temporary data.
    """
    life_s = min(process.end_s, work.end_s) - process.start_s
    seen_s = float(counted.size.end_s[-1]) - process.start_s
    if counted.has_length and not counted.is_alive:
        return seen_s + READ_S > (1 - MINOR_SHARE) * life_s
    is_sure = counted.is_alive or counted.is_confirmed or counted.holder.state == "lost"
    return is_sure and is_majority(seen_s, life_s)


def _rate(size: Series, work: Work) -> Rate | None:
    """Estimate a holder's growth by the clock or, if that is not steady, by CPU time.

    Entries come with requests. When those ease off, growth slows by the clock but not by CPU time.
    """
    rate = estimate(size, work, NOISE_BYTES)
    if rate and rate.is_steady and rate.lasted_s >= COUNTED_S:
        return rate
    by_work = estimate(size, replace(work, steps=work.cpu_ms), NOISE_BYTES)
    return by_work if by_work and by_work.is_steady and by_work.lasted_s >= COUNTED_S else rate


def _rate_in_server(counted: CountedHolder, by_trend: Rate | None) -> Rate | None:
    """Return a container's usual pace, so that a lull in requests is not taken for its end.

    `by_trend` stands if the container has stopped gaining, or has lately gained far faster.
    """
    is_sequence = counted.holder.container_type in SEQUENCES
    usual = under_changing_load(counted.size, MINOR_SHARE if is_sequence else LULL_SHARE)
    if not usual or usual.growth < NOISE_BYTES:
        return by_trend
    return usual if not by_trend or is_majority(usual.mid, by_trend.pace) else by_trend


def _within_heaps_gain(rate: Rate, live: Series) -> Rate:
    """Cap a holder's rate by how far the whole heap's exact size moved in the censuses around it.

    A rate that is estimated from samples also counts temporary blocks, if each census finds a new
    one at the address of the last.
    """
    sizes = live.low[live.index_at(rate.start_s) : live.start_s.searchsorted(rate.end_s) + 1]
    return rate.scaled(min(1.0, float(np.ptp(sizes)) / rate.growth)) if len(sizes) > 1 else rate


def account_of(
    process: Process,
    work: Work,
    counted: CountedHolder,
    allowed: Mapping[str, int],
    device: int | None,
) -> Account | None:
    """Return a holder's account, or None if it is stale, full or not growing.

    With a `device`, the holder keeps tensors there, which no census of the heap counts.
    """
    holder, walk, size = counted.holder, counted.walk, counted.size
    bound = bound_of(holder, allowed)
    if (holder.capacity is not None and not bound) or not _is_current(process, work, counted):
        return None
    rate = _rate(size, work)
    if is_server(process) and not (bound or holder.has_removals):
        rate = _rate_in_server(counted, rate)
    is_estimated = holder.state == "kept" and not (counted.has_length or holder.retained_bytes)
    if rate and is_estimated and device is None:
        rate = _within_heaps_gain(rate, process.gauge(CENSUS_GAUGE, Census).live)
    if not (rate and rate.mid):
        return None
    # The growth is divided among the sites in the proportions that the walk found.
    sites = walk.sites.get(key_of(holder), {})
    is_lost = holder.state == "lost" and counted.is_confirmed
    return Account(
        process=process,
        kind=Kind.HOLDER,
        size=size,
        rate=rate,
        owner="".join(holder.path[:1]) or None,
        sites={x: rate.growth * part / sum(sites.values()) for x, part in sites.items() if part},
        holders=WalkedProcess(
            process, walk, [replace(holder, bytes_per_second=rate.mid)]
        ).described(),
        evidence=Evidence.LOST if is_lost else Evidence.COUNTS,
        bound=bound
        and unless_outgrown(bound, size.at(rate.end_s) - size.at(walk.end_s), size.peak),
    )
