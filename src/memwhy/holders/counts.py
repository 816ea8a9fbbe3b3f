"""What gains from census to census, and whether the containers that do ever lose an entry.

A leak that is far too slow to show in a process's size shows here at once. A census is cheaper
than a walk, so these counts also say whether a walk is worth its cost.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from memwhy.holders.heap import LengthChange
from memwhy.holders.paths import Length

MAX_WATCHED = 16
# What has gained in this many spans in a row gains steadily.
STEADY_SPANS = 2
# Before a walk has named any holder, this many of the steady containers are watched.
MAX_SUSPECTS = 4


class Tally(NamedTuple):
    objects: int
    size_bytes: int


class Census(NamedTuple):
    time_s: float
    live_bytes: int
    types: Mapping[int, Tally]  # by the address of the type


def _rises(values: Iterable[int]) -> bool:
    return all(later > earlier for earlier, later in pairwise(values))


def has_lost_entries(before: Length, after: Length) -> bool:
    """A queue that gains more than it loses still changes at both ends. Sorting does too, but
    leaves the oldest entry near the front."""
    if after.entries < before.entries or after.holes > before.holes:
        return True
    has_moved_on = before.oldest and after.oldest and before.oldest[0] not in after.oldest
    return bool(has_moved_on) and before.newest != after.newest


@dataclass
class Watched:
    read: Callable[[], Length | None]
    latest: Length
    has_removals: bool | None = None  # until it has been read twice


class Counts:
    def __init__(self) -> None:
        self.censuses: deque[Census] = deque(maxlen=STEADY_SPANS + 1)
        self.began_s = 0.0  # the time of the first census
        self.watched: dict[int, Watched] = {}
        self.grown: list[int] = []  # the containers that gained in the last span, best first
        self._streaks: dict[int, int] = {}

    def add(self, census: Census, changes: Sequence[LengthChange]) -> None:
        """`changes` are the largest gains since the census before, largest first."""
        self.began_s = self.began_s if self.censuses else census.time_s
        self.censuses.append(census)
        self._streaks = {each.address: self._streaks.get(each.address, 0) + 1 for each in changes}
        self.grown = sorted(self._streaks, key=lambda each: self._streaks[each] < STEADY_SPANS)

    @property
    def steady(self) -> list[int]:
        """Those of them that gained the most, among the ones that gain steadily."""
        return [each for each in self.grown if self._streaks[each] >= STEADY_SPANS][:MAX_SUSPECTS]

    def type_gains(self) -> dict[int, Tally]:
        """Over the censuses that are kept, of the types that gained objects in every span.
        Those that gained the most bytes come first."""
        gains = {}
        for kind, last in self.censuses[-1].types.items():
            tallies = [each.types.get(kind, Tally(0, 0)) for each in self.censuses]
            if _rises(each.objects for each in tallies):
                first = tallies[0]
                gains[kind] = Tally(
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
        """Watches the first few of these containers, and then those that it watched before."""
        earlier, self.watched = self.watched, {}
        for address in [*dict.fromkeys([*readers, *earlier])][:MAX_WATCHED]:
            if address in earlier:
                self.watched[address] = earlier[address]
            elif length := readers[address]():
                self.watched[address] = Watched(readers[address], length)

    def poll(self) -> None:
        """Reads the watched containers, and forgets those that are gone."""
        for address, each in list(self.watched.items()):
            if length := each.read():
                each.has_removals = each.has_removals or has_lost_entries(each.latest, length)
                each.latest = length
            else:
                del self.watched[address]

    @property
    def removals(self) -> dict[int, bool]:
        pairs = ((address, each.has_removals) for address, each in self.watched.items())
        return {address: seen for address, seen in pairs if seen is not None}
