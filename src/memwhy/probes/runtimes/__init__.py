"""What a process's runtime says of itself, read from outside: one runtime a file.
It may import the other probes."""

from memwhy.probes.proc import Handle
from memwhy.probes.runtimes.dask import DaskWorker
from memwhy.probes.runtimes.go import GoCollector
from memwhy.probes.runtimes.jvm import JvmCounters
from memwhy.probes.runtimes.probe import Probe, Target
from memwhy.probes.runtimes.stacks import StackLimit
from memwhy.probes.runtimes.threads import Threads
from memwhy.probes.smaps import Smaps

PROBES: tuple[type[Probe], ...] = (JvmCounters, GoCollector, DaskWorker, StackLimit, Threads)


def is_own_heap(name: str) -> bool:
    """Whether a file in shared memory is really one process's heap, as ZGC's is."""
    return name.startswith("/memfd:java_heap")


GAUGES = {"jvm": JvmCounters.columns}


class Probes:
    """The JVM's counters alone."""

    def __init__(self) -> None:
        self._found: tuple[Probe, Target] | None = None

    def notice(self, handle: Handle, environment: dict[str, str], found: Smaps) -> None:
        target = Target(handle.folder, (), environment, found, 0, False)
        if probe := self._found[0] if self._found else JvmCounters.find(target):
            self._found = probe, target

    def readings(self) -> list[tuple[str, tuple[int, ...]]]:
        values = self._found[0].read(self._found[1]) if self._found else None
        return [("jvm", tuple(values))] if values else []

    def new_facts(self) -> dict[str, str]:
        return {}
