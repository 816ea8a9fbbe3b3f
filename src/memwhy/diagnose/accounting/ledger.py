"""One table over time for a process, whose columns add up to what is resident.

Each source of evidence claims some of the process's anonymous pages. The surest claims are met
first, none beyond what is left, and the rest is `unexplained`. So sampled sites can never hold
more than the process has, and no page is counted twice.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from enum import StrEnum
from functools import wraps
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from memwhy import runtimes
from memwhy.model.gauges import Malloc
from memwhy.model.recording import Process
from memwhy.model.series import Array, Series
from memwhy.model.sites import Site

K = TypeVar("K")
T = TypeVar("T")
ALLOCATED_KINDS = ("block", "object", "mapping", "reservation")


class Kind(StrEnum):
    RECLAIMABLE = "reclaimable"
    STACKS = "stacks"
    RUNTIME = "runtime"
    TRACED = "traced"
    POOL = "pool"
    FREE_HEAP = "free-heap"
    UNEXPLAINED = "unexplained"
    FILE = "file"
    SHARED = "shared"
    # The rest are kinds of account that have no column: parts of one, or memory of another sort.
    HOLDER = "holder"
    ONCE = "once"
    RESERVE = "reserve"
    FREE_ARENAS = "free-arenas"
    COPIED = "copied"
    SEGMENTS = "segments"
    PROCESSES = "processes"
    DESCRIPTORS = "descriptors"
    GPU = "gpu"
    GPU_CACHE = "gpu-cache"


class Part(NamedTuple):
    kind: Kind
    name: str | None = None  # of a runtime's heap, or of a pool


Table = dict[Part, Array]
RECLAIMABLE, STACKS, TRACED = Part(Kind.RECLAIMABLE), Part(Kind.STACKS), Part(Kind.TRACED)
FREE_HEAP, UNEXPLAINED = Part(Kind.FREE_HEAP), Part(Kind.UNEXPLAINED)
FILE, SHARED = Part(Kind.FILE), Part(Kind.SHARED)


def cached_weakly(compute: Callable[[K], T]) -> Callable[[K], T]:
    """Keeps each result for as long as its argument lives. A result must not refer to it."""
    results: WeakKeyDictionary[K, T] = WeakKeyDictionary()

    @wraps(compute)
    def remembered(key: K) -> T:
        if key not in results:
            results[key] = compute(key)
        return results[key]

    return remembered


def settle(total: Array, claims: Mapping[Part, Array | float], rest: Part = UNEXPLAINED) -> Table:
    """Meets the claims in their order. The result adds up to the total, with nothing negative."""
    table: Table = {}
    left = np.maximum(total, 0)
    for part in sorted(claims, key=lambda each: list(Kind).index(each.kind)):
        table[part] = np.clip(claims[part], 0, left)
        left = left - table[part]
    return table | {rest: left}


def between_readings(series: Series, times_s: Array) -> Array:
    return np.interp(times_s, series.start_s, series.low) if len(series) else 0 * times_s


@cached_weakly
def part_of(site: Site) -> Part | None:
    """None if its memory is not anonymous, or is in a runtime's own column already."""
    if runtimes.heap_of(site):
        return None
    if site.kind == "pool":
        return Part(Kind.POOL, site.name or (site.owner.package if site.owner else None))
    return TRACED if site.kind in ALLOCATED_KINDS else None


class Ledger:
    def __init__(self, process: Process) -> None:
        self._memory, self._detail = process.memory, process.detail
        self.heaps = runtimes.heaps_of(process)
        self.site_columns: dict[Part, list[int]] = defaultdict(list)
        for column, site in enumerate(process.sites.sites):
            if part := part_of(site):
                self.site_columns[part].append(column)
        claims = {RECLAIMABLE: process.detail.lazy_free, STACKS: process.detail.stacks}
        claims |= self._heaps_in("anonymous")
        claims |= {part: process.sites.series(own) for part, own in self.site_columns.items()}
        claims[FREE_HEAP] = process.gauge("malloc", Malloc).free or process.heap.free.known()
        # Each on the times of its own readings. One that was never read makes no claim.
        self.claims = {part: series for part, series in claims.items() if len(series)}

    def _heaps_in(self, pages: str) -> dict[Part, Series]:
        return {Part(Kind.RUNTIME, h.name): h.resident for h in self.heaps if h.pages == pages}

    def divide(
        self,
        times_s: Array,
        anonymous: Array,
        file: Array,
        shared: Array,
        known: Mapping[Part, float] | None = None,
    ) -> Table:
        """The table for these sizes. Claims that are `known` better replace the readings'."""
        claims: dict[Part, Array | float] = {
            part: between_readings(series, times_s) for part, series in self.claims.items()
        }
        in_shared = {p: between_readings(s, times_s) for p, s in self._heaps_in("shared").items()}
        table = settle(anonymous, {**claims, **(known or {})})
        return table | settle(shared, in_shared, SHARED) | {FILE: file}

    def at(self, times_s: Array) -> Table:
        memory = self._memory
        kinds = memory.anonymous, memory.file, memory.shared
        anonymous, file, shared = (between_readings(series, times_s) for series in kinds)
        return self.divide(times_s, anonymous, file, shared)

    def own_shares(self, times_s: Array) -> tuple[Array, Array, Array]:
        """What part of its anonymous, file and shared pages is its own, with each page divided
        among those that map it. Shares are read less often than sizes, so they scale the sizes."""
        detail, memory = self._detail, self._memory
        if not len(detail.pss + detail.anonymous_pss + detail.shared_pss):
            return (np.ones(len(times_s)),) * 3
        anonymous, shared = detail.anonymous_pss.high, detail.shared_pss.high
        wholes = (detail.private + detail.inherited) or memory.anonymous, memory.file, memory.shared
        rows = np.maximum(0, np.searchsorted(detail.start_s, times_s, "right") - 1)

        def share(own: Array, whole: Series) -> Array:
            size = between_readings(whole, detail.end_s)
            return np.where(size > 0, own / np.maximum(size, 1), 1).clip(0, 1)[rows]

        first, second, third = map(
            share, (anonymous, detail.pss.high - anonymous - shared, shared), wholes
        )
        return first, second, third


ledger_of = cached_weakly(Ledger)
