"""Chooses the heap walk that best explains a growth, and works out each holder's share of it.

A walk follows pointers to find the holders that grew: the containers or variables that keep new
blocks alive.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from memwhy.diagnose.accounting.cuda import CudaShare
from memwhy.diagnose.accounting.holders import RecordedWalk, key_of, walks_of
from memwhy.diagnose.accounting.ledger import between_readings
from memwhy.diagnose.series.floor import is_majority
from memwhy.diagnose.series.phases import working_life
from memwhy.holder import SAME_OBJECTS, Holder
from memwhy.model.recording import Process
from memwhy.model.series import Series

# A holder that shows in only one of this many walks held temporary data.
COMPARED_WALKS = 3
# A walk that names less than this share of the growth has missed its main cause.
MIN_NAMED_SHARE = 1 / 3
# A walk that ends this near the process's end may have read names that were being torn down.
SHUTDOWN_S = 1


class WalkedProcess(NamedTuple):
    """The holders that one walk found for a growth."""

    process: Process
    walk: RecordedWalk
    holders: Sequence[Holder]  # those of the walk's holders that bear on the growth
    rate: float = 0  # of the growth that the holders should explain

    @property
    def time_s(self) -> float:
        return self.walk.end_s

    @property
    def whole_rate(self) -> float:
        """The rate that shares are taken of. A walk may find more than the process gained."""
        return max(self.rate, sum(holder.rate for holder in self.holders))

    def described(self) -> tuple[Holder, ...]:
        """Return each holder with its share and process, followed by any with the same objects."""
        return tuple(
            replace(each, share=holder.rate / (self.whole_rate or 1), processes=(self.process.id,))
            for holder in self.holders
            for each in (holder, *self.walk.co_holders.get(key_of(holder), ()))
        )


def _named_rate(holders: Sequence[Holder]) -> float:
    return sum(holder.rate for holder in holders if holder.state != "unsure")


def with_remainder(holders: Sequence[Holder], rate: float) -> list[Holder]:
    """Sort holders by rate, adding an `unsure` one if they explain little of the growth."""
    missing = rate - sum(holder.rate for holder in holders)
    is_short = not holders or missing > (1 - MIN_NAMED_SHARE) * rate
    rest = [Holder(state="unsure", bytes_per_second=max(1, missing))] if is_short else []
    return sorted([*holders, *rest], key=lambda holder: -holder.rate)


def _rate_during(size: Series, walk: RecordedWalk, rate: float) -> float:
    """Return the growth's rate, or the process's during this walk if it grew more slowly then."""
    first, last = between_readings(size, np.array([walk.start_s, walk.end_s]))
    own_rate = float(last - first) / (walk.end_s - walk.start_s) if last > first else rate
    return min(rate, own_rate)


def walk_evidence(
    process: Process, began_s: float, rate: float, cuda: CudaShare | None = None
) -> WalkedProcess | None:
    """Return the holders for a growth of `rate` since `began_s`, or None if no walk covers it.

    They are from the latest walk that explains the growth, or else simply the latest.
    """
    size, device = (cuda.usage.least, cuda.device.index) if cuda else (process.private, None)
    walks = [
        WalkedProcess(process, walk, walk.holders, _rate_during(size, walk, rate))
        for walk in walks_of(process, device)
        if is_majority(walk.end_s - began_s, walk.end_s - walk.start_s)
    ]
    if not walks:
        return None
    explaining = [each for each in walks if _named_rate(each.holders) > MIN_NAMED_SHARE * rate]
    if process.has_ended and len(life := working_life(size)):
        last_s = min(life.end_s[-1], process.end_s - SHUTDOWN_S)
        explaining = [each for each in explaining if each.walk.answered_s < last_s] or explaining
    *earlier, latest = (explaining or walks)[-COMPARED_WALKS:]
    known = {key_of(holder) for each in earlier for holder in each.holders}
    lasting = [holder for holder in latest.holders if key_of(holder) in known]
    is_enough = len(earlier) == COMPARED_WALKS - 1 and _named_rate(lasting) > MIN_NAMED_SHARE * rate
    return latest._replace(holders=with_remainder(lasting if is_enough else latest.holders, rate))


def merged(accounts: Sequence[tuple[Sequence[Holder], float]]) -> tuple[Holder, ...]:
    """Merge the holders of several accounts, each given with its rate, and share out the sum.

    The result is largest first, with each holder followed by those that keep the same objects.
    """
    groups: dict[Hashable, list[tuple[float, Holder]]] = defaultdict(list)
    co_holders: dict[Hashable, dict[Hashable, Holder]] = defaultdict(dict)
    total = sum(rate for holders, rate in accounts if holders)
    for holders, rate in accounts:
        key = None
        for holder in holders:
            if SAME_OBJECTS in holder.traits:
                co_holders[key][key_of(holder)] = holder
            else:
                groups[key := key_of(holder)].append((holder.share * rate / total, holder))
    shares = {key: sum(share for share, _ in group) for key, group in groups.items()}
    found = []
    for key in sorted(groups, key=lambda key: -shares[key]):
        largest = max((holder for _, holder in groups[key]), key=lambda holder: holder.rate)
        ids = tuple(dict.fromkeys(id_ for _, each in groups[key] for id_ in each.processes))
        for holder in (largest, *co_holders[key].values()):
            found.append(replace(holder, share=round(shares[key], 3), processes=ids))
    return tuple(found)
