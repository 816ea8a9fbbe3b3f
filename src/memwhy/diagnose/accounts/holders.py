"""Gives a process's heap its holders, and each holder that needs one an account of its own.

A container's capacity bounds only the bytes that it alone keeps. A holder whose counts rise is an
account however little of that shows in the process's size.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from memwhy.diagnose.accounting.attribution import by_line, line_of
from memwhy.diagnose.accounting.holders import Walk, key_of, walks_of
from memwhy.diagnose.accounting.ledger import Kind, ledger_of
from memwhy.diagnose.accounts.account import Account, Doubt, Evidence
from memwhy.diagnose.accounts.bounds import TOLERANCE, bound_of, has_room, unless_outgrown
from memwhy.diagnose.accounts.private import FREE_KINDS
from memwhy.diagnose.accounts.walks import Seen, seen_in
from memwhy.diagnose.estimate import Work, estimate
from memwhy.diagnose.series.floor import MINOR_SHARE, is_majority
from memwhy.diagnose.series.phases import evenly
from memwhy.holder import CENSUS_GAUGE, SHARED, STATIC_TABLE, Holder
from memwhy.model.gauges import Census
from memwhy.model.recording import Process
from memwhy.model.series import Series
from memwhy.model.sites import Site
from memwhy.units import KIB

# A few entries may come and go at any time.
COUNTED_NOISE_BYTES = 4 * KIB
# The last reading of a length may be this long before the end of its process.
READ_S = 3
HEAP_KINDS = (Kind.TRACED, Kind.UNEXPLAINED)
_BESIDE_A_BOUND = Doubt(
    "beside a container that is filling up to its limit",
    "It may end when that container is full: {longer} to see.",
)
_SHARED_ENTRIES = Doubt(
    "in a container with a limit, whose entries have other references too",
    "It is a leak if it goes on once the container is full: {longer} to see.",
)


def _retained(process: Process, key: Hashable, walks: Sequence[Walk]) -> Series:
    """What a holder with no length has gained, by its rate at each walk from the first that found
    it. That walk agreed with one before it, and a later census that gained nothing ends it."""
    walks = walks[next(index for index, walk in enumerate(walks) if walk.holder(key)) :]
    census = process.gauge(CENSUS_GAUGE, Census).live
    before_s = census.between(0, walks[0].start_s).start_s[-2:][:1]
    edges_s = [min([*before_s, walks[0].start_s]), *(walk.end_s for walk in walks)]
    rates = [(walk.holder(key) or Holder(state="unsure")).rate for walk in walks]
    later_s = census.between(walks[-1].answered_s, np.inf).start_s[1:]
    sizes = np.cumsum([0, *(np.diff(edges_s) * rates), *(0 * later_s)])
    return evenly(Series.of_points(np.append(edges_s, later_s), sizes))


def _by_length(holder: Holder, walks: Sequence[Walk], entries: Series) -> Series:
    """Its entries' bytes, from the start of the walk after which its length was first read."""
    pace, first_s = holder.entries_per_second or 1, float(entries.start_s[0])
    start_s = max(
        (walk.start_s for walk in walks if 0 <= walk.start_s < first_s), default=first_s - 1
    )
    counts = np.append(entries.low[0] - pace * (first_s - start_s), entries.low)
    return evenly(
        Series.of_points(np.append(start_s, entries.start_s), counts * holder.rate / pace)
    )


def _counted(process: Process, work: Work, allowed: Mapping[str, int]) -> Iterator[Account]:
    """Garbage in cycles comes and goes with the collector, and a static table has a fixed size."""
    walks = [  # a part of a run has the walks of the whole
        walk
        for walk in walks_of(process)
        if not process.start_s <= walk.start_s < work.start_s and walk.end_s <= process.end_s
    ]
    life_s = min(process.end_s, work.end_s) - process.start_s
    latest = {key_of(holder): (holder, walk) for walk in walks for holder in walk.holders}
    for key, (holder, walk) in latest.items():
        bound = bound_of(holder, allowed)
        is_fixed = STATIC_TABLE in holder.traits or (holder.capacity is not None and not bound)
        if holder.state not in ("kept", "lost") or is_fixed:
            continue
        is_lost, is_confirmed = holder.state == "lost", sum(bool(x.holder(key)) for x in walks) > 1
        if (lengths := walk.entries.get(key)) and (holder.entries_per_second or 0) > 0:
            size = _by_length(holder, walks, lengths.entries)
            # Its readings stop when it is freed or replaced.
            is_recent = size.end_s[-1] - process.start_s + READ_S > (1 - MINOR_SHARE) * life_s
        else:
            size = _retained(process, key, walks)
            # Bytes that something keeps are no count, so one answer may be passing work.
            is_recent = (is_confirmed or is_lost) and is_majority(
                size.end_s[-1] - process.start_s, life_s
            )
        if is_recent and (rate := estimate(size, work, COUNTED_NOISE_BYTES)):
            # What its lines had allocated by the walk is carried on to the end of the evidence.
            sites, since_bytes = walk.sites.get(key, {}), rate.mid * (rate.end_s - walk.end_s)
            yield Account(
                process=process,
                kind=Kind.HOLDER,
                size=size,
                rate=rate,
                owner="".join(holder.path[:1]) or None,
                sites={
                    x: rate.growth * part / sum(sites.values()) for x, part in sites.items() if part
                },
                holders=Seen(
                    process, walk, [replace(holder, bytes_per_second=rate.mid)]
                ).described(),
                evidence=Evidence.LOST if is_lost and is_confirmed else Evidence.COUNTS,
                bound=bound and unless_outgrown(bound, since_bytes, size.peak),
            )


def _own_sites(heap: Account, filling: Seen, share: float) -> dict[Site, float]:
    """Of each line's gain, what these containers keep. If the walk recorded no lines, the largest
    line goes to the part that has most of the growth."""
    walk, lines = filling.walk, by_line(heap.sites)
    own, every = (
        sum((Counter(by_line(walk.sites.get(key, {}))) for key in keys), Counter[Hashable]())
        for keys in (map(key_of, filling.holders), walk.sites)
    )
    largest = max(lines, key=lines.__getitem__, default=None)
    guessed = {x: float((x == largest) == is_majority(share, 1)) for x in lines if len(lines) > 1}
    shares = {line: own[line] / (every[line] or 1) for line in lines} if own else guessed
    return {site: size * shares.get(line_of(site), share) for site, size in heap.sites.items()}


def _with_holders(heap: Account, seen: Seen) -> Account:
    first = seen.holders[0]
    evidence = Evidence.LOST if first.state == "lost" else heap.evidence
    doubt = _SHARED_ENTRIES if has_room(first) and SHARED in first.traits else heap.doubt
    return replace(heap, holders=seen.described(), evidence=evidence, doubt=doubt)


def _split(heap: Account, seen: Seen, allowed: Mapping[str, int]) -> list[Account]:
    """An account for the bounded containers that are filling, and one for any other growth."""
    bounds = {holder: bound for holder in seen.holders if (bound := bound_of(holder, allowed))}
    filling = seen._replace(holders=list(bounds), rate=0)
    share, since_s = filling.whole_rate / seen.whole_rate, max(0.0, heap.rate.end_s - seen.time_s)
    bound, room_bytes = (
        next(iter(bounds.values()), None),
        sum(x.room_bytes for x in bounds.values()),
    )
    gained_bytes, whole_bytes = share * heap.rate.pace * since_s, heap.rate.total_growth
    bound = bound and unless_outgrown(
        bound._replace(room_bytes=room_bytes), gained_bytes, whole_bytes
    )
    named = [holder for holder in seen.holders if holder not in bounds and holder.state != "unsure"]
    if not bound:  # any that were filling at the walk have been full for long
        return [_with_holders(heap, seen._replace(holders=named) if bounds and named else seen)]
    named_share = sum(holder.rate for holder in named) / seen.whole_rate
    rest_share = 1 - share if 1 - share - named_share > TOLERANCE else named_share
    share /= share + rest_share
    sites = _own_sites(heap, filling, share)
    own = heap.portion(share, sites)
    own = replace(own, kind=Kind.HOLDER, owner=bound.name, holders=filling.described(), bound=bound)
    rest = heap.portion(1 - share, {x: size - sites[x] for x, size in heap.sites.items()})
    if named:
        others = seen._replace(holders=named, rate=rest_share * seen.whole_rate)
        return [own, _with_holders(rest, others)]
    return [own, replace(rest, doubt=_BESIDE_A_BOUND)] if rest_share else [own]


def _with_counts(heap: Account, counted: Sequence[Account]) -> Account:
    """Counts are surer than sizes, where they explain most of the heap's growth."""
    counted_rate = sum(account.rate.mid for account in counted)
    if not is_majority(counted_rate, heap.rate.mid):
        return heap
    first = max(counted, key=lambda account: account.rate.mid)
    is_as_long = is_majority(
        first.rate.end_s - first.rate.start_s, heap.rate.end_s - heap.rate.start_s
    )
    is_clearer = first.rate.is_steady and is_as_long and not (heap.rate.is_steady and heap.rate.low)
    return replace(
        heap,
        kind=Kind.TRACED,
        rate=first.rate.scaled(counted_rate / first.rate.mid) if is_clearer else heap.rate,
        sites=heap.sites or first.sites,
        holders=heap.holders or first.holders,
        evidence=max(heap.evidence, first.evidence, key=list(Evidence).index),
        doubt=None if first.rate.is_steady else heap.doubt,
        is_slack=False,
    )


def _is_part_of(counted: Account, sized: Account) -> bool:
    """Whether a growth that shows in the process's size has this holder's in it already."""
    least_share = MINOR_SHARE if sized.rate.is_steady else 1 / 2
    is_then = sized.rate.end_s > counted.rate.start_s and sized.kind not in FREE_KINDS
    is_alike = bool(counted.bound) == (sized.kind is Kind.HOLDER)
    return is_then and is_alike and counted.rate.mid > least_share * sized.rate.mid


def _pinned_by(free: Account) -> Account:
    """Free space with the holders and lines of the blocks that were born while it grew."""
    walks = [walk for walk in walks_of(free.process) if walk.end_s > free.rate.onset_s]
    found = [
        (holder, walk) for walk in walks for holder in walk.holders if holder.state != "unsure"
    ]
    found = [pair for pair in found if STATIC_TABLE not in pair[0].traits]
    if not found:
        return free
    holder, walk = max(found, key=lambda pair: (key_of(pair[0]) in pair[1].sites, pair[0].rate))
    sites: Mapping[Site, float] = walk.sites.get(key_of(holder), {})
    return replace(free, holders=Seen(free.process, walk, [holder]).described(), sites=sites)


def _parts(account: Account, allowed: Mapping[str, int]) -> list[Account]:
    if account.kind in FREE_KINDS:
        return [_pinned_by(account)]
    rate = account.rate.mid * (1 - account.pinned_share)
    seen = account.kind in HEAP_KINDS and seen_in(account.process, account.rate.onset_s, rate)
    return _split(account, seen, allowed) if seen else [account]


def divided(
    process: Process, work: Work, sized: Sequence[Account], allowed: Mapping[str, int]
) -> Iterator[Account]:
    # What a runtime's own heap refers to cannot be walked, so its holders would be guesses.
    counted = [] if ledger_of(process).heaps else list(_counted(process, work, allowed))
    for part in (each for account in sized for each in _parts(account, allowed)):
        own = [each for each in counted if _is_part_of(each, part)]
        counted = [each for each in counted if each not in own]
        yield _with_counts(part, own) if part.kind in HEAP_KINDS else part
    yield from counted
