"""What memwhy knows of each runtime: its processes, heaps, limits, fatal errors and cures.

The diagnosis calls the functions here, which ask each of `RUNTIMES` in turn; `interface.py`
describes the questions. To add a runtime, add a file and list its class in `RUNTIMES`. This package
does no I/O, and may import the model.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from memwhy.model import roles
from memwhy.model.recording import Host, Process
from memwhy.model.roles import Launch
from memwhy.model.sites import Site
from memwhy.model.snapshots import SnapshotContents
from memwhy.runtimes.collections import before_shutdown
from memwhy.runtimes.dask import Dask
from memwhy.runtimes.go import Go
from memwhy.runtimes.handles import Handles
from memwhy.runtimes.interface import (
    Caveat,
    KnownSegment,
    ManagedHeap,
    Runtime,
    RuntimeLimit,
    TaskGroup,
)
from memwhy.runtimes.jit import Jit
from memwhy.runtimes.jvm import Jvm
from memwhy.runtimes.mpi import Mpi
from memwhy.runtimes.openmp import OpenMp
from memwhy.runtimes.ray import Ray
from memwhy.runtimes.threads import Threads, thread_name
from memwhy.runtimes.v8 import V8

__all__ = ["Caveat", "KnownSegment", "ManagedHeap", "RuntimeLimit", "TaskGroup", "thread_name"]

T = TypeVar("T")

RUNTIMES: tuple[Runtime, ...] = (
    Jvm(),
    Handles(),  # before MPI, whose table holds some of them
    Jit(),
    Mpi(),
    V8(),
    Go(),
    Ray(),
    Dask(),
    OpenMp(),
    Threads(),
)
# How reports name the garbage-collected runtimes, by the values of `managed_heap`.
TITLES = {"jvm": "a JVM", "node": "Node", "go": "a Go program"}
# For `--mask`: the commands that run a script or a class, and the options that it may follow.
INTERPRETERS = {"java": r"-(jar|server|ea|[XD].+)", "node": ""}


def _first(answers: Iterable[T | None]) -> T | None:
    return next(filter(None, answers), None)


def name_roles(launches: Sequence[Launch]) -> dict[int, tuple[str, str]]:
    """Return each process's label and the name of its group, by its key."""
    return roles.name_roles(
        launches,
        lambda launch: _first(runtime.role(launch) for runtime in RUNTIMES),
        lambda launch, children: _first(runtime.part(launch, children) for runtime in RUNTIMES),
    )


def with_names(process: Process) -> Process:
    """Return the process with the frame names that the runtimes can infer filled in."""
    for runtime in RUNTIMES:
        process = runtime.with_names(process)
    return process


def heaps_of(process: Process) -> list[ManagedHeap]:
    """Return the process's managed heaps, ignoring a fall in their live size at shutdown."""
    heaps = [heap for runtime in RUNTIMES for heap in runtime.heaps(process)]
    if not process.has_ended:
        return heaps
    life = process.start_s, process.end_s
    return [x if x.is_read_late else replace(x, left=before_shutdown(x.left, *life)) for x in heaps]


def heap_of(site: Site) -> str | None:
    """Return the name of the managed heap that already counts this site's memory, if any."""
    return _first(runtime.heap_of(site) for runtime in RUNTIMES)


def is_start_up(site: Site) -> bool:
    return any(runtime.is_start_up(site) for runtime in RUNTIMES)


def kinds_of(held: Mapping[Site, float]) -> Mapping[str, float]:
    """Sum the sites' bytes by the names that runtimes give them in a process's `memory`."""
    kinds = Counter[str]()
    for site, size_bytes in held.items():
        if kind := _first(runtime.kind_of(site) for runtime in RUNTIMES):
            kinds[kind] += round(size_bytes)
    return kinds


def advice_for(process: Process, sites: Sequence[Site]) -> str | None:
    """Return the cause and cure of a leak at these sites, largest first, if a runtime knows
    them."""
    if not sites or sites[0].kind == "thread":
        return None
    return _first(runtime.advice(process, sites) for runtime in RUNTIMES)


def with_callers(process: Process, sizes: Mapping[Site, float]) -> Mapping[Site, float]:
    """Return bytes by site, with the managed code that called each native site added to its
    stack."""
    for runtime in RUNTIMES:
        sizes = runtime.with_callers(process, sizes)
    return sizes


def remarks_on(process: Process) -> list[Caveat]:
    return [remark for runtime in RUNTIMES for remark in runtime.remarks(process)]


def settings_for(memory: str, is_leak: bool) -> Mapping[str, str]:
    """Return environment variables that may shrink the heap named `memory`, for `memwhy try`."""
    return _first(runtime.settings(memory, is_leak) for runtime in RUNTIMES) or {}


def warning_for(process: Process) -> str | None:
    return _first(runtime.warning(process) for runtime in RUNTIMES)


def crash_hint(process: Process) -> str | None:
    return _first(runtime.crash_hint(process) for runtime in RUNTIMES)


def packages_of(process: Process) -> dict[str, str]:
    return dict(pair for runtime in RUNTIMES for pair in runtime.packages(process).items())


def segment(name: str) -> KnownSegment | None:
    """Return what a runtime uses the shared memory segment of this name for, if any does."""
    return _first(runtime.segment(name) for runtime in RUNTIMES)


def bounds_of(host: Host) -> list[RuntimeLimit]:
    return [bound for runtime in RUNTIMES for bound in runtime.bounds(host)]


def fatal_bound(process: Process, bounds: Mapping[str, RuntimeLimit]) -> RuntimeLimit | None:
    """Return the limit that ended the process, if any. `bounds` are its limits, by source."""
    return _first(runtime.fatal_bound(process, bounds) for runtime in RUNTIMES)


def read_snapshots(names: Sequence[str], read: Callable[[str], bytes]) -> SnapshotContents:
    """Analyse one heap snapshot, or the growth between two. `read` returns a file's bytes."""
    from memwhy.runtimes.v8_snapshots import contents_of

    return contents_of(names, read)


def blind_spots_of(host: Host) -> list[Caveat]:
    return [spot for runtime in RUNTIMES if (spot := runtime.blind_spot(host))]


def unseen_work(command: Sequence[str]) -> Caveat | None:
    """Return a caveat if the command leaves its work to processes that are not recorded."""
    return _first(runtime.unseen(command) for runtime in RUNTIMES)
