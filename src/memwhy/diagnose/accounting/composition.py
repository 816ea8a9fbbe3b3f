"""What a process's memory is made of, once it has settled."""

from collections.abc import Iterable

import numpy as np

from memwhy import runtimes
from memwhy.diagnose.accounting.ledger import Kind, Part, ledger_of, once_a_process
from memwhy.diagnose.accounting.peak import held_at
from memwhy.diagnose.series.phases import working_life
from memwhy.model.recording import Process
from memwhy.model.report import Library
from memwhy.model.series import Series

SETTLED_SHARE = 0.25


@once_a_process
def settled_s(process: Process) -> float:
    """A time at which it had started up and had not begun to shut down."""
    life = working_life(process.private)
    if len(life) < 2:
        return float(life.start_s[0]) if len(life) else process.end_s
    late = life.between(float(life.start_s[-1] - SETTLED_SHARE * np.ptp(life.start_s)), np.inf)
    return float(late.start_s[np.argsort(late.low)[len(late) // 2]])


def own_cost_bytes(process: Process, time_s: float) -> float:
    """What would be freed if it ended: not its libraries, nor what it shares with its parent."""
    anonymous = process.private.at(time_s)
    if not process.is_fork:
        return anonymous
    inherited = process.detail.inherited
    return max(0.0, anonymous - inherited.at(time_s)) if len(inherited) else 0


def resident_kinds(process: Process) -> dict[str, Series]:
    memory = process.memory
    return {
        "heap": memory.anonymous,
        "file": memory.file,
        "shared": memory.shared,
        "swapped": memory.swapped,
    }


def memory_by_kind(process: Process, time_s: float) -> dict[str, int]:
    """Each shared page is divided among those that map it, so processes can be added up."""
    if not len(process.memory) or "rss-only" in process.gaps:
        return {}
    detail = process.detail
    parts = {kind: series.at(time_s) for kind, series in resident_kinds(process).items()}
    if len(process.detail):
        total, anonymous, shared = (
            detail.pss.at(time_s),
            detail.anonymous_pss.at(time_s),
            detail.shared_pss.at(time_s),
        )
        stacks = min(detail.stacks.at(time_s), anonymous)
        parts |= {"heap": anonymous - stacks, "stack": stacks, "shared": shared}
        parts["file"] = max(0.0, total - anonymous - shared)
    driver, pinned = detail.gpu_driver.at(time_s), detail.gpu_pinned.at(time_s)
    if driver or pinned:
        parts |= {"cuda-driver": driver, "file": max(0.0, parts["file"] - driver)}
        parts |= {"cuda-pinned": pinned, "shared": max(0.0, parts["shared"] - pinned)}
    ledger = ledger_of(process)
    if ledger.heaps:
        table = ledger.at(np.array([time_s]))
        own: list[tuple[str, str, float]] = [
            (h.name, h.pages, table.get(Part(Kind.RUNTIME, h.name), [0])[0]) for h in ledger.heaps
        ]
        own += [(k, "", size) for k, size in runtimes.kinds_of(held_at(process, time_s)).items()]
        for name, pages, size in own:
            whole = "shared" if pages == "shared" else "heap"
            parts[name] = min(float(size), parts[whole])
            parts[whole] -= parts[name]
    return {kind: round(size) for kind, size in parts.items()}


def libraries_of(process: Process) -> tuple[Library, ...]:
    regions = process.regions
    if not len(regions):
        return ()
    row = regions.low[regions.index_at(settled_s(process))].tolist()
    return _by_path(
        (site.name, int(size), 0) if site.kind == "file-region" else (site.name, 0, int(size))
        for site, size in zip(regions.sites, row, strict=True)
        if site.name and site.name[0] == "/" and site.kind != "shared-region"
    )


def combined(libraries: Iterable[Library]) -> tuple[Library, ...]:
    return _by_path((each.path, each.shared_bytes, each.private_bytes) for each in libraries)


def _by_path(parts: Iterable[tuple[str, int, int]]) -> tuple[Library, ...]:
    """A file's own pages are in memory once, and each process's changes to them once each."""
    totals: dict[str, tuple[int, int]] = {}
    for path, shared_bytes, private_bytes in parts:
        before = totals.get(path, (0, 0))
        totals[path] = max(before[0], shared_bytes), before[1] + private_bytes
    ranked = sorted(totals.items(), key=lambda item: (-sum(item[1]), item[0]))
    return tuple(Library(path, *sizes) for path, sizes in ranked if any(sizes))
