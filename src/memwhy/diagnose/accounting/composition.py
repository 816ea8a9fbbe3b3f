"""Breaks a process's steady-state memory down by kind and by library, for the report's lists."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from memwhy import runtimes
from memwhy.diagnose.accounting.attribution import sizes_in_row
from memwhy.diagnose.accounting.ledger import Kind, cached_weakly, ledger_of
from memwhy.diagnose.accounting.peak import held_at
from memwhy.diagnose.series.phases import working_life
from memwhy.model.recording import Process
from memwhy.model.report import Library
from memwhy.model.sites import Site

# The steady state is looked for in this last share of a process's working life.
SETTLED_SHARE = 0.25
_NAMES = {Kind.STACKS: "stack", Kind.FILE: "file", Kind.SHARED: "shared"}


@cached_weakly
def settled_s(process: Process) -> float:
    """Return a typical moment after start-up and before shutdown: that of the median late size."""
    life = working_life(process.private)
    if not life:
        return process.end_s
    late = life.between(float(life.start_s[-1] - SETTLED_SHARE * np.ptp(life.start_s)), np.inf)
    return float(late.start_s[np.argsort(late.low)[len(late) // 2]])


def own_cost_bytes(process: Process, time_s: float) -> float:
    """Return the bytes that the process's exit would free.

    Libraries do not count, nor do pages that a fork still shares with its parent.
    """
    anonymous = process.private.at(time_s)
    if not process.is_fork:
        return anonymous
    inherited = process.detail.inherited
    return max(0.0, anonymous - inherited.at(time_s)) if len(inherited) else 0


@cached_weakly
def _has_named_kind(site: Site) -> bool:
    """Cached, since matching a stack against every runtime is slow and ranks share their sites."""
    return bool(runtimes.kinds_of({site: 1}))


def memory_by_kind(process: Process, time_s: float) -> dict[str, int]:
    """Return a process's PSS by kind (heap, stack, file and so on) at one time.

    Each shared page is divided among those that map it, so that processes can be added up.
    """
    if not len(process.memory) or "rss-only" in process.gaps:
        return {}
    memory, detail = process.memory, process.detail
    sizes = memory.anonymous.at(time_s), memory.file.at(time_s), memory.shared.at(time_s)
    if detail:
        anonymous, shared = detail.anonymous_pss.at(time_s), detail.shared_pss.at(time_s)
        sizes = anonymous, max(0.0, detail.pss.at(time_s) - anonymous - shared), shared
    table = ledger_of(process).divide(np.array([time_s]), *np.reshape(sizes, (-1, 1)))
    parts: dict[str, float] = defaultdict(float, swapped=memory.swapped.at(time_s))
    for part, (size,) in table.items():
        parts[(part.kind is Kind.RUNTIME and part.name) or _NAMES.get(part.kind, "heap")] += size
    # These kinds are not columns of the ledger, so each is carved out of the kind that contains it.
    held = {site: size for site, size in held_at(process, time_s).items() if _has_named_kind(site)}
    named = [("heap", *pair) for pair in runtimes.kinds_of(held).items()]
    named += [("file", "cuda-driver", round(detail.gpu_driver.at(time_s)))]
    named += [("shared", "cuda-pinned", round(detail.gpu_pinned.at(time_s)))]
    for whole, name, size in (each for each in named if each[-1]):
        parts[name] = min(size, parts[whole])
        parts[whole] -= parts[name]
    return {kind: round(size) for kind, size in parts.items()}


def libraries_of(process: Process) -> tuple[Library, ...]:
    """Return the process's mapped files in its steady state, largest first."""
    regions = process.regions
    sizes = sizes_in_row(regions, regions.index_at(settled_s(process)))
    return _by_path(
        (site.name, int(size), 0) if site.kind == "file-region" else (site.name, 0, int(size))
        for site, size in sizes.items()
        if site.name and site.name[0] == "/" and site.kind != "shared-region"
    )


def combined(libraries: Iterable[Library]) -> tuple[Library, ...]:
    """Merge several processes' libraries, counting shared pages once."""
    return _by_path((each.path, each.shared_bytes, each.private_bytes) for each in libraries)


def _by_path(parts: Iterable[tuple[str, int, int]]) -> tuple[Library, ...]:
    """Total (path, shared, private) by path, largest first.

    A file's own pages are in memory once, while each process has its own copy of those that it
    changed.
    """
    totals: dict[str, tuple[int, int]] = {}
    for path, shared_bytes, private_bytes in parts:
        before = totals.get(path, (0, 0))
        totals[path] = max(before[0], shared_bytes), before[1] + private_bytes
    ranked = sorted(totals.items(), key=lambda item: (-sum(item[1]), item[0]))
    return tuple(Library(path, *sizes) for path, sizes in ranked if any(sizes))
