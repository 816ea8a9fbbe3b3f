"""The list of the runtimes' probes. To add one, add it to `PROBES`."""

from collections.abc import Collection

from memwhy.probes.runtimes.descriptors import DescriptorProbe
from memwhy.probes.runtimes.go import GoRuntime
from memwhy.probes.runtimes.jvm import JvmCounters
from memwhy.probes.runtimes.probe import Probe
from memwhy.probes.runtimes.profilers import profiler_named
from memwhy.probes.runtimes.servers import ServerBound
from memwhy.probes.runtimes.stacks import StackLimit
from memwhy.probes.runtimes.threads import ThreadProbe

PROBES: tuple[type[Probe], ...] = (
    JvmCounters,
    GoRuntime,
    ServerBound,
    StackLimit,
    ThreadProbe,
    DescriptorProbe,
)


def probes_with(profilers: Collection[str]) -> tuple[type[Probe], ...]:
    """Return the probes that always run, and those of the named profilers."""
    return (*PROBES, *map(profiler_named, profilers))
