"""Recognises pools: allocators that a library brings with it, such as Arrow's or OpenBLAS's.

A pool is mapped by whichever call needs it first, and then serves every later call. So its memory
is charged to the pool by name, and never to that first call.
"""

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

# A pool is reported as a blind spot from this share of the peak on.
NOTABLE_SHARE = 0.2
# Allocators by the names of their functions, for a program that links one statically.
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
_DEFAULT_CURE = "To get its lines, use a build that takes its memory from the system's malloc."


def _library_name(path: str) -> str:
    return re.sub(r"([-.][0-9a-f]{8})?\.so.*", "", path.rpartition("/")[2])


def pool_name(site: Site) -> str | None:
    """Return the package, library or allocator whose pool a site maps, if it maps one."""
    if site.kind not in ("mapping", "reservation") or not (site.stack and site.stack[0].library):
        return None
    first, path = site.stack[0], site.stack[0].library
    library = _library_name(path)
    if "openblas" in library:
        return "OpenBLAS"
    if first.origin in ("package", "system") and ".so" in path:
        return re.sub(r"^polars-.*", "polars", first.package or library)
    names = [frame.function or "" for frame in site.stack if frame.address == first.address]
    known = (name for name, own in _ALLOCATORS.items() if any(map(own.match, names)))
    return next((f"{name} in {library}" for name in known), None)


@cache
def _pool(name: str) -> Site:
    return Site("pool", name=name)


def with_pools(sizes: Mapping[Site, float]) -> dict[Site, float]:
    """Merge the sites of each pool into one named site with no stack.

    Mappings of a runtime's heap are dropped, since the ledger counts that heap already.
    """
    merged: dict[Site, float] = defaultdict(float)
    for site, size in sizes.items():
        if site.kind == "block" or not runtimes.heap_of(site):
            merged[_pool(name) if (name := pool_name(site)) else site] += size
    return dict(merged)


def without_first_users(
    shares: Shares, gains: Mapping[Site, float], start_s: float
) -> dict[Site, float]:
    """Charge each pool's gain to the pool, except on lines that expanded it repeatedly.

    Such a line is filling the pool. Any other line was only the first to use it.
    """
    if not any(map(pool_name, gains)):
        return dict(gains)
    mapped = shares.reserved[shares.index_at(start_s) :]
    expansions = dict(zip(shares.sites, (np.diff(mapped, axis=0) > 0).sum(axis=0), strict=True))
    own = {
        site: size for site, size in gains.items() if expansions[site] > 1 or not pool_name(site)
    }
    return own | with_pools({site: size for site, size in gains.items() if site not in own})


def cure_for(name: str) -> str:
    """Return advice on seeing inside a pool, or on making it give memory back."""
    return next((cure for key, cure in _CURES.items() if key in name.lower()), _DEFAULT_CURE)


def blind_spots(parts: Sequence[PeakPart], holders: Sequence[PeakHolder]) -> Iterator[BlindSpot]:
    """Yield a blind spot for each large pool, unless the variables with its buffers are known."""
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
