"""What a process's runtime says of itself, read from outside: one runtime a file.
It may import the other probes."""

from memwhy.probes.runtimes.go import GoCollector
from memwhy.probes.runtimes.jvm import JvmCounters
from memwhy.probes.runtimes.probe import Probe
from memwhy.probes.runtimes.servers import ServerBound
from memwhy.probes.runtimes.stacks import StackLimit
from memwhy.probes.runtimes.threads import Threads

PROBES: tuple[type[Probe], ...] = (JvmCounters, GoCollector, ServerBound, StackLimit, Threads)


def is_own_heap(name: str) -> bool:
    """Whether a file in shared memory is really one process's heap, as ZGC's is."""
    return name.startswith("/memfd:java_heap")
