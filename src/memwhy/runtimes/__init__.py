"""What is known of each runtime: its looks, heaps, limits, deaths and cures. A new one is a file
here and a line in `RUNTIMES`. It is pure, and may import the model."""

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
from memwhy.runtimes.interface import Bound, KnownSegment, ManagedHeap, Runtime, Tasks, Unseen
from memwhy.runtimes.jit import Jit
from memwhy.runtimes.jvm import Jvm
from memwhy.runtimes.mpi import Mpi
from memwhy.runtimes.openmp import OpenMp
from memwhy.runtimes.ray import Ray
from memwhy.runtimes.threads import Threads, thread_name
from memwhy.runtimes.v8 import V8

__all__ = ["Bound", "KnownSegment", "ManagedHeap", "Tasks", "Unseen", "thread_name"]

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
# Of those that collect their own heaps, by the names that `managed_heap` has.
TITLES = {"jvm": "a JVM", "node": "Node", "go": "a Go program"}


def _first(answers: Iterable[T | None]) -> T | None:
    return next(filter(None, answers), None)


def name_roles(launches: Sequence[Launch]) -> dict[int, tuple[str, str]]:
    """Each process's label and its group's name, by key."""
    return roles.name_roles(
        launches,
        lambda launch: _first(runtime.role(launch) for runtime in RUNTIMES),
        lambda launch, children: _first(runtime.part(launch, children) for runtime in RUNTIMES),
    )


def with_names(process: Process) -> Process:
    for runtime in RUNTIMES:
        process = runtime.with_names(process)
    return process


def heaps_of(process: Process) -> list[ManagedHeap]:
    heaps = [heap for runtime in RUNTIMES for heap in runtime.heaps(process)]
    if not process.has_ended:
        return heaps
    life = process.start_s, process.end_s
    return [x if x.is_read_late else replace(x, left=before_shutdown(x.left, *life)) for x in heaps]


def heap_of(site: Site) -> str | None:
    """The heap that already counts this traced site's memory."""
    return _first(runtime.heap_of(site) for runtime in RUNTIMES)


def is_start_up(site: Site) -> bool:
    return any(runtime.is_start_up(site) for runtime in RUNTIMES)


def kinds_of(held: Mapping[Site, float]) -> Mapping[str, float]:
    """The parts of these sites' bytes that have a name of their own in a process's `memory`."""
    kinds = Counter[str]()
    for site, size_bytes in held.items():
        if kind := _first(runtime.kind_of(site) for runtime in RUNTIMES):
            kinds[kind] += round(size_bytes)
    return kinds


def advice_for(process: Process, sites: Sequence[Site]) -> str | None:
    """The cause and cure of a leak at these sites, largest first, if a runtime knows them."""
    if not sites or sites[0].kind == "thread":
        return None
    return _first(runtime.advice(process, sites) for runtime in RUNTIMES)


def with_callers(process: Process, sizes: Mapping[Site, float]) -> Mapping[Site, float]:
    for runtime in RUNTIMES:
        sizes = runtime.with_callers(process, sizes)
    return sizes


def remarks_on(process: Process) -> list[Unseen]:
    return [remark for runtime in RUNTIMES for remark in runtime.remarks(process)]


def settings_for(memory: str, is_leak: bool) -> Mapping[str, str]:
    return _first(runtime.settings(memory, is_leak) for runtime in RUNTIMES) or {}


def warning_for(process: Process) -> str | None:
    return _first(runtime.warning(process) for runtime in RUNTIMES)


def crash_hint(process: Process) -> str | None:
    return _first(runtime.crash_hint(process) for runtime in RUNTIMES)


def packages_of(process: Process) -> dict[str, str]:
    return dict(pair for runtime in RUNTIMES for pair in runtime.packages(process).items())


def segment(name: str) -> KnownSegment | None:
    return _first(runtime.segment(name) for runtime in RUNTIMES)


def bounds_of(host: Host) -> list[Bound]:
    return [bound for runtime in RUNTIMES for bound in runtime.bounds(host)]


def fatal_bound(process: Process, bounds: Mapping[str, Bound]) -> Bound | None:
    """`bounds` are those over the process, by source."""
    return _first(runtime.fatal_bound(process, bounds) for runtime in RUNTIMES)


def read_snapshots(names: Sequence[str], read: Callable[[str], bytes]) -> SnapshotContents:
    """Of one or two of a runtime's own heap snapshots."""
    from memwhy.runtimes.v8_snapshots import contents_of

    return contents_of(names, read)


def blind_spots_of(host: Host) -> list[Unseen]:
    return [spot for runtime in RUNTIMES if (spot := runtime.blind_spot(host))]


def unseen_work(command: Sequence[str]) -> Unseen | None:
    return _first(runtime.unseen(command) for runtime in RUNTIMES)
