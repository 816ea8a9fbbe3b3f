"""A process's ledger: a table over time whose columns, one for each kind of memory, add up to RSS.

Each source of evidence claims some of the process's anonymous pages. The surest claims are met
first, none beyond what is left, and the rest is `unexplained`. So sampled sites can never hold more
than the process has, and no page is counted twice.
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
# The kinds of site that the tracer records for private allocations.
ALLOCATED_KINDS = ("block", "object", "mapping", "reservation")


class Kind(StrEnum):
    """A kind of memory. Claims are met in this order."""

    RECLAIMABLE = "reclaimable"  # given back with MADV_FREE
    STACKS = "stacks"
    RUNTIME = "runtime"  # a garbage-collected heap
    TRACED = "traced"  # live allocations that the tracer sampled
    POOL = "pool"  # a library's own allocator
    FREE_HEAP = "free-heap"
    UNEXPLAINED = "unexplained"
    FILE = "file"
    SHARED = "shared"
    # The rest are kinds of account that have no column: parts of one, or memory of another sort.
    HOLDER = "holder"
    ONCE = "once"  # allocated by code that runs once, such as an import
    RESERVE = "reserve"  # a buffer that was allocated at once and is touched gradually
    FREE_ARENAS = "free-arenas"  # free space in Python's own allocator
    COPIED = "copied"  # a fork's copy-on-write pages
    SEGMENTS = "segments"
    PROCESSES = "processes"
    DESCRIPTORS = "descriptors"
    GPU = "gpu"
    GPU_CACHE = "gpu-cache"


class LedgerPart(NamedTuple):
    """A column of the ledger."""

    kind: Kind
    name: str | None = None  # of a runtime's heap, or of a pool


Table = dict[LedgerPart, Array]
RECLAIMABLE, STACKS, TRACED = (
    LedgerPart(Kind.RECLAIMABLE),
    LedgerPart(Kind.STACKS),
    LedgerPart(Kind.TRACED),
)
FREE_HEAP, UNEXPLAINED = LedgerPart(Kind.FREE_HEAP), LedgerPart(Kind.UNEXPLAINED)
FILE, SHARED = LedgerPart(Kind.FILE), LedgerPart(Kind.SHARED)


def cached_weakly(compute: Callable[[K], T]) -> Callable[[K], T]:
    """Cache a function of one argument for as long as that argument lives.

    A result must not refer to its argument, or neither would ever be freed.
    """
    results: WeakKeyDictionary[K, T] = WeakKeyDictionary()

    @wraps(compute)
    def remembered(key: K) -> T:
        if key not in results:
            results[key] = compute(key)
        return results[key]

    return remembered


def settle(
    total: Array, claims: Mapping[LedgerPart, Array | float], rest: LedgerPart = UNEXPLAINED
) -> Table:
    """Meet the claims in the order of `Kind`, and give what is left to `rest`.

    The result adds up to the total, and has nothing negative.
    """
    table: Table = {}
    left = np.maximum(total, 0)
    for part in sorted(claims, key=lambda each: list(Kind).index(each.kind)):
        table[part] = np.clip(claims[part], 0, left)
        left = left - table[part]
    return table | {rest: left}


def between_readings(series: Series, times_s: Array) -> Array:
    """Interpolate a series at these times. An empty one gives zeros."""
    return np.interp(times_s, series.start_s, series.low) if len(series) else 0 * times_s


def high_at(series: Series, time_s: float) -> float:
    """Return `high` of the span at that time, or 0 if the series is empty."""
    return float(series.high[series.index_at(time_s)]) if len(series) else 0


def package_of(site: Site) -> str | None:
    """Return the installed package that allocated beneath the user's line, if one did."""
    return site.owner.package if site.owner else None


@cached_weakly
def part_of(site: Site) -> LedgerPart | None:
    """Return a site's column. None if it is not anonymous memory, or is in a runtime's heap."""
    if runtimes.heap_of(site):
        return None
    if site.kind == "pool":
        return LedgerPart(Kind.POOL, site.name or package_of(site))
    return TRACED if site.kind in ALLOCATED_KINDS else None


class Ledger:
    """The claims on one process's memory. Get it with `ledger_of`, which caches it."""

    def __init__(self, process: Process) -> None:
        self._memory, self._detail = process.memory, process.detail
        self.heaps = runtimes.heaps_of(process)
        self.site_columns: dict[LedgerPart, list[int]] = defaultdict(list)
        for column, site in enumerate(process.sites.sites):
            if part := part_of(site):
                self.site_columns[part].append(column)
        claims = {RECLAIMABLE: process.detail.lazy_free, STACKS: process.detail.stacks}
        claims |= self._heaps_in("anonymous")
        claims |= {part: process.sites.series(own) for part, own in self.site_columns.items()}
        claims[FREE_HEAP] = process.gauge("malloc", Malloc).free or process.heap.free.known()
        # Each claim has the times of its own readings. A source that was never read makes no claim.
        self.claims = {part: series for part, series in claims.items() if len(series)}

    def _heaps_in(self, pages: str) -> dict[LedgerPart, Series]:
        return {
            LedgerPart(Kind.RUNTIME, h.name): h.resident for h in self.heaps if h.pages == pages
        }

    def divide(
        self,
        times_s: Array,
        anonymous: Array,
        file: Array,
        shared: Array,
        known: Mapping[LedgerPart, float] | None = None,
    ) -> Table:
        """Divide the given sizes among the columns. `known` overrides the claims from readings."""
        claims: dict[LedgerPart, Array | float] = {
            part: between_readings(series, times_s) for part, series in self.claims.items()
        }
        in_shared = {p: between_readings(s, times_s) for p, s in self._heaps_in("shared").items()}
        table = settle(anonymous, {**claims, **(known or {})})
        return table | settle(shared, in_shared, SHARED) | {FILE: file}

    def at(self, times_s: Array) -> Table:
        """Return the table for the process's own sizes at these times."""
        memory = self._memory
        kinds = memory.anonymous, memory.file, memory.shared
        anonymous, file, shared = (between_readings(series, times_s) for series in kinds)
        return self.divide(times_s, anonymous, file, shared)

    def own_shares(self, times_s: Array) -> tuple[Array, Array, Array]:
        """Return PSS as a fraction of RSS at these times, for anonymous, file and shared pages.

        PSS is read less often than RSS, so callers scale a recent RSS by these fractions.
        """
        detail, memory = self._detail, self._memory
        if not len(detail.pss + detail.anonymous_pss + detail.shared_pss):
            return (np.ones(len(times_s)),) * 3
        anonymous, shared = detail.anonymous_pss.high, detail.shared_pss.high
        wholes = (detail.private + detail.inherited) or memory.anonymous, memory.file, memory.shared
        rows = detail.pss.indexes_at(times_s)

        def share(own: Array, whole: Series) -> Array:
            size = between_readings(whole, detail.end_s)
            return np.where(size > 0, own / np.maximum(size, 1), 1).clip(0, 1)[rows]

        first, second, third = map(
            share, (anonymous, detail.pss.high - anonymous - shared, shared), wholes
        )
        return first, second, third


ledger_of = cached_weakly(Ledger)
