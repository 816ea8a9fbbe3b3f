"""Allocators that a library brings with it. Such a pool is mapped by whichever call needs it
first, and then serves every later one, so its memory is never charged to that first call."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import numpy as np

from memwhy import runtimes
from memwhy.model.report import BlindSpot, PeakHolder, PeakPart
from memwhy.model.series import Shares
from memwhy.model.sites import Site
from memwhy.units import format_size

# A pool hides enough to be worth a word from this share of the peak.
NOTABLE_SHARE = 0.2
# By their functions' names, for a program that has one linked in.
_ALLOCATORS = {
    "jemalloc": re.compile(r"(_rjem_)?je_|_rjem_|(os_)?pages_(map|commit)|extent_alloc_"),
    "mimalloc": re.compile(r"_?mi_|unix_mmap"),
    "tcmalloc": re.compile(r"tcmalloc::|TCMalloc_|\w*MmapSysAllocator"),
}
_CURES = {
    # Arrow's docs, under "Memory Management".
    "arrow": "`pyarrow.total_allocated_bytes()` gives the part that is in use, and "
    "`pyarrow.default_memory_pool().release_unused()` gives back the rest.",
    # Polars' own jemalloc reads this variable.
    "polars": "`_RJEM_MALLOC_CONF=dirty_decay_ms:0,muzzy_decay_ms:0` keeps it from holding free "
    "memory.",
    "mimalloc in python": "To get its lines, unset `PYTHONMALLOC`.",
    "mimalloc in libpython": "To get its lines, unset `PYTHONMALLOC`.",
    "openblas": "OpenBLAS keeps a buffer for each thread: `OPENBLAS_NUM_THREADS` sets how many.",
}
_CURE = "To get its lines, use a build that takes its memory from the system's malloc."


def _library_name(path: str) -> str:
    return re.sub(r"([-.][0-9a-f]{8})?\.so.*", "", path.rpartition("/")[2])


def pool_name(site: Site) -> str | None:
    """Whose pool this is, if it is one: its package, or else its library or its allocator."""
    first = site.stack[0] if site.stack else None
    if site.kind not in ("mapping", "reservation") or not first or not first.library:
        return None
    library = _library_name(first.library)
    if "openblas" in library:
        return "OpenBLAS"
    if first.origin in ("package", "system") and ".so" in first.library:
        return re.sub(r"^polars-.*", "polars", first.package or library)
    names = [frame.function or "" for frame in site.stack if frame.address == first.address]
    known = (name for name, own in _ALLOCATORS.items() if any(map(own.match, names)))
    return next((f"{name} in {library}" for name in known), None)


@cache
def _pool(name: str) -> Site:
    return Site("pool", name=name)


def with_pools(sizes: Mapping[Site, float]) -> dict[Site, float]:
    """Each pool becomes one named site with no stack. A runtime's heap is mapped in the same way,
    and is left out, as the ledger has it already."""
    merged: dict[Site, float] = defaultdict(float)
    for site, size in sizes.items():
        if site.kind == "block" or not runtimes.heap_of(site):
            merged[_pool(name) if (name := pool_name(site)) else site] += size
    return dict(merged)


def without_first_users(
    shares: Shares, gains: Mapping[Site, float], start_s: float
) -> dict[Site, float]:
    """A line that has the pool map more as it grows is one that fills it. Any other came first."""
    if not any(map(pool_name, gains)):
        return dict(gains)
    mapped = shares.reserved[shares.index_at(start_s) :]
    more = dict(zip(shares.sites, (np.diff(mapped, axis=0) > 0).sum(axis=0), strict=True))
    own = {site: size for site, size in gains.items() if more[site] > 1 or not pool_name(site)}
    return own | with_pools({site: size for site, size in gains.items() if site not in own})


def cure_for(name: str) -> str:
    return next((cure for key, cure in _CURES.items() if key in name.lower()), _CURE)


def blind_spots(parts: Sequence[PeakPart], holders: Sequence[PeakHolder]) -> Iterator[BlindSpot]:
    """A pool hides nothing if the variables that have its buffers are known."""
    peak_bytes = sum(part.bytes for part in parts)
    traced_bytes = sum(part.bytes for part in parts if part.kind == "traced")
    pooled_bytes = max(0, sum(holder.bytes for holder in holders) - traced_bytes)
    for part in parts:
        is_notable = part.bytes - pooled_bytes >= NOTABLE_SHARE * peak_bytes
        if part.kind == "pool" and part.name and is_notable:
            yield BlindSpot(
                f"{format_size(part.bytes)} of the peak has no line, as {part.name} takes it from "
                "a pool of its own.",
                cure_for(part.name),
            )
