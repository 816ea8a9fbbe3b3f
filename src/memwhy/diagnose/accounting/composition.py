"""What a process's memory is made of, once it has settled."""

import functools
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from memwhy.diagnose.accounting.peak import held_at
from memwhy.diagnose.series.trend import working_life
from memwhy.model.recording import Process
from memwhy.model.report import Library
from memwhy.model.series import Series
from memwhy.model.sites import Site

SETTLED_SHARE = 0.25


@functools.lru_cache(maxsize=4096)
def settled_s(process: Process) -> float:
    """A time at which it had started up and had not begun to shut down."""
    life = working_life(process.private)
    if len(life) < 2:
        return float(life.start_s[0]) if len(life) else process.end_s
    late = life.between(float(life.start_s[-1] - SETTLED_SHARE * np.ptp(life.start_s)), np.inf)
    return float(late.start_s[np.argsort(late.low)[len(late) // 2]])


def _java_part(site: Site) -> str | None:
    names = [frame.function or "" for frame in site.stack]
    if any(name.startswith("Unsafe_AllocateMemory") for name in names):
        return "java-direct"
    return "java-jni" if any(name.startswith("Java_") for name in names) else None


def _java_parts(process: Process, time_s: float, anonymous_bytes: float) -> dict[str, float]:
    committed = process.jvm.committed.at(time_s)
    parts: dict[str, float] = defaultdict(float)
    parts["java-heap"] = min(committed, process.detail.low_anonymous.at(time_s) or anonymous_bytes)
    parts["java-metaspace"] = process.jvm.metaspace.at(time_s)
    for site, size in held_at(process, time_s).items():
        if site.kind != "shared" and (part := _java_part(site)):
            parts[part] += size
    return parts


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
    if len(process.jvm):
        java = _java_parts(process, time_s, parts["heap"])
        # ZGC keeps its heap in shared memory.
        if any((site.name or "").startswith("/memfd:java_heap") for site in process.regions.sites):
            other_bytes = min(parts["shared"], detail.shared_resident.at(time_s))
            parts["heap"] += parts["shared"] - other_bytes
            java["java-heap"], parts["shared"] = parts["shared"] - other_bytes, other_bytes
        parts |= java | {"heap": max(0.0, parts["heap"] - sum(java.values()))}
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
