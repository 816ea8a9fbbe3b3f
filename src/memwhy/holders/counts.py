"""Tracks which types and containers grow from census to census, and whether they lose entries.

A leak that is far too slow to show in a process's RSS shows in these counts at once. A census is
cheaper than a walk, so the counts also decide whether a walk is worth its cost.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from memwhy.holders.heap import LengthChange
from memwhy.holders.paths import Length

# Each watched container costs a page or two at every poll.
MAX_WATCHED = 16
# A span is the time between two censuses. Growth in this many spans in a row is steady.
STEADY_SPANS = 2
# Before a walk has named any holder, this many of the steady containers are watched.
MAX_SUSPECTS = 4


class TypeTally(NamedTuple):
    """The instances of one type."""

    objects: int
    size_bytes: int


class CensusTotals(NamedTuple):
    """The totals of one census."""

    time_s: float
    live_bytes: int
    types: Mapping[int, TypeTally]  # by the address of the type


def _rises(values: Iterable[int]) -> bool:
    return all(later > earlier for earlier, later in pairwise(values))


def has_lost_entries(before: Length, after: Length) -> bool:
    """Whether entries were removed from a container between two readings.

    A queue that gains more than it loses still changes at both ends. Sorting does too, but leaves
    the oldest entry near the front.
    """
    if after.entries < before.entries or after.holes > before.holes:
        return True
    has_moved_on = before.oldest and after.oldest and before.oldest[0] not in after.oldest
    return bool(has_moved_on) and before.newest != after.newest


@dataclass
class WatchedContainer:
    """A container whose length is polled between censuses."""

    read: Callable[[], Length | None]
    latest: Length
    has_removals: bool | None = None  # None until it has been read twice


class GrowthCounts:
    """The last few censuses of one process, and the containers that are watched between them."""

    def __init__(self) -> None:
        self.censuses: deque[CensusTotals] = deque(maxlen=STEADY_SPANS + 1)
        self.began_s = 0.0  # the time of the first census
        self.watched: dict[int, WatchedContainer] = {}
        self.grown: list[int] = []  # containers that gained in the last span, steady ones first
        self._streaks: dict[int, int] = {}  # by container, the spans in a row with a gain

    def add(self, census: CensusTotals, changes: Sequence[LengthChange]) -> None:
        """Add a census. `changes` are the largest gains since the one before, largest first."""
        self.began_s = self.began_s if self.censuses else census.time_s
        self.censuses.append(census)
        self._streaks = {each.address: self._streaks.get(each.address, 0) + 1 for each in changes}
        self.grown = sorted(self._streaks, key=lambda each: self._streaks[each] < STEADY_SPANS)

    @property
    def steady(self) -> list[int]:
        """The addresses of the few containers that gained the most, of those that gain steadily."""
        return [each for each in self.grown if self._streaks[each] >= STEADY_SPANS][:MAX_SUSPECTS]

    def type_gains(self) -> dict[int, TypeTally]:
        """Return the gain over the kept censuses of each type that gained objects in every span, by
        the type's address. The largest gain in bytes comes first."""
        gains = {}
        for kind, last in self.censuses[-1].types.items():
            tallies = [each.types.get(kind, TypeTally(0, 0)) for each in self.censuses]
            if _rises(each.objects for each in tallies):
                first = tallies[0]
                gains[kind] = TypeTally(
                    last.objects - first.objects, last.size_bytes - first.size_bytes
                )
        return dict(sorted(gains.items(), key=lambda item: -item[1].size_bytes))

    @property
    def has_enough_censuses(self) -> bool:
        return len(self.censuses) > STEADY_SPANS

    @property
    def shows_growth(self) -> bool:
        """Whether anything has gained steadily."""
        if not self.has_enough_censuses:
            return False
        is_larger = _rises(each.live_bytes for each in self.censuses)
        return is_larger or bool(self.steady or self.type_gains())

    @property
    def is_quiet(self) -> bool:
        """Whether the last span added nothing."""
        sizes = [each.live_bytes for each in self.censuses][-2:]
        return len(sizes) > 1 and not (self.grown or _rises(sizes))

    def watch(self, readers: Mapping[int, Callable[[], Length | None]]) -> None:
        """Watch these containers, given a function that reads each. Those that were watched before
        stay, as far as there is room."""
        earlier, self.watched = self.watched, {}
        for address in [*dict.fromkeys([*readers, *earlier])][:MAX_WATCHED]:
            if address in earlier:
                self.watched[address] = earlier[address]
            elif length := readers[address]():
                self.watched[address] = WatchedContainer(readers[address], length)

    def poll(self) -> None:
        """Read the watched containers, and forget those that are gone."""
        for address, each in list(self.watched.items()):
            if length := each.read():
                each.has_removals = each.has_removals or has_lost_entries(each.latest, length)
                each.latest = length
            else:
                del self.watched[address]

    @property
    def removals(self) -> dict[int, bool]:
        """Whether each container has lost an entry, for those that were read at least twice."""
        pairs = ((address, each.has_removals) for address, each in self.watched.items())
        return {address: seen for address, seen in pairs if seen is not None}
