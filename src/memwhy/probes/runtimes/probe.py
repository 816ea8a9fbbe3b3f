"""What every runtime's probe is given, and what it gives."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

from memwhy.probes.smaps import Smaps

UNKNOWN = -1  # in a column


class Target(NamedTuple):
    """A process, as last seen."""

    folder: str  # in /proc
    command: Sequence[str]
    first_command: Sequence[str]  # unmasked, and from before the program set a title of its own
    environment: Mapping[str, str]
    smaps: Smaps
    threads: int
    # Takes an address and a size, and gives None if the process's memory may not be read.
    read_memory: Callable[[int, int], bytes | None]


class Probe:
    """It serves one program in one process, and ends when that calls exec."""

    gauge: ClassVar[str | None] = None
    columns: ClassVar[Sequence[str]] = ()

    def __init__(self) -> None:
        self.facts: dict[str, str] = {}
        # The tracer copies what lies at this address as the process exits, into `last_words`.
        self.watched_address: int | None = None
        self.last_words: bytes | None = None
        self.jars: frozenset[str] = frozenset()

    @classmethod
    def find(cls, target: Target) -> Self | None:
        """One for this process, if it has the runtime. It is asked again as the process changes."""
        raise NotImplementedError

    def read(self, target: Target) -> Sequence[int] | None:
        """The gauge's columns. This also brings `facts` up to date. The process may have ended."""
        raise NotImplementedError
