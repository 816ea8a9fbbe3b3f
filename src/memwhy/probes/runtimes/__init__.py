"""What a process's runtime says of itself, read from outside: one runtime a file.
It may import the other probes."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from memwhy.probes import jvm, proc
from memwhy.probes.smaps import Smaps

GAUGES: Mapping[str, tuple[str, ...]] = {"jvm": jvm.Heap._fields}


def is_own_heap(name: str) -> bool:
    """Whether a file in shared memory is really one process's heap, as ZGC's is."""
    return name.startswith("/memfd:java_heap")


class Probes:
    """Those of one program in one process. A process that calls exec needs new ones."""

    def __init__(self) -> None:
        self._counters: jvm.Counters | None = None
        self._facts: dict[str, str] = {}

    def notice(self, handle: proc.Handle, environment: Mapping[str, str], found: Smaps) -> None:
        """Look for runtimes in what the process has mapped."""
        counters = [file.name for file in found.files.values() if jvm.FILE.fullmatch(file.name)]
        if counters and not self._counters:
            with suppress(OSError):
                self._counters = jvm.Counters(f"{handle.folder}/root{counters[0]}")

    def readings(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """A gauge's name, and its values. Some can still be read when the process has ended."""
        if self._counters and (heap := self._counters.read()):
            yield "jvm", heap

    def new_facts(self) -> dict[str, str]:
        """Those that have changed since this was last called."""
        facts, self._facts = self._facts, {}
        return facts
