"""The interface between the recorder and the probes of runtimes such as the JVM, Go and Node.

The recorder offers each process to `Probe.find`, and polls `read` on the probes that it gets.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from memwhy.probes.code import origins
from memwhy.probes.smaps import Smaps

UNKNOWN = -1  # the value of a gauge's column that could not be read


class MemoryReader(Protocol):
    """A reader of another process's memory. Unreadable bytes read as zeros."""

    def refresh(self) -> None: ...
    def read(self, address: int, size_bytes: int) -> bytes: ...
    def word(self, address: int) -> int: ...
    def words(self, address: int, count: int) -> tuple[int, ...]: ...


class Target(NamedTuple):
    """The recorder's latest view of a process, which is all that a probe is given."""

    folder: str  # /proc/PID
    command: Sequence[str]
    first_command: Sequence[str]  # unmasked, and from before the program set a title of its own
    environment: Mapping[str, str]
    smaps: Smaps
    threads: int
    # Gives None if the process has ended, or if its memory may not be read.
    open_memory: Callable[[], MemoryReader | None]
    pid: int = 0
    own_pid: int = 0  # in its own pid namespace
    age_s: float = 0  # since it was first seen
    private_bytes: int = 0
    room_bytes: float = float("inf")  # left under the job's tightest limit
    run_folder: str = ""
    is_watched: bool = False  # it was running before the recording began
    has_ended: bool = False

    def read_memory(self, address: int, size_bytes: int) -> bytes | None:
        memory = self.open_memory()
        return memory.read(address, size_bytes) if memory else None


class RuntimeFrame(NamedTuple):
    """A frame of Go or JavaScript code, symbolized from the runtime's own tables."""

    function: str | None
    file: str
    line: int | None
    origin: str = origins.USER
    package: str | None = None
    version: str | None = None
    source: str | None = None


class Stack(NamedTuple):
    kind: str  # a heap's name, or "goroutine"
    frames: tuple[RuntimeFrame, ...] = ()  # innermost first; none for the sum of the smaller stacks


# Live objects by stack: their amount (bytes, or a count of goroutines), and their bytes.
Profile = dict[Stack, tuple[float, float]]
MAX_STACKS = 32


def largest(profile: Profile) -> Profile:
    """Keep the largest stacks, and sum the rest of each kind under a stack with no frames."""
    kept: Profile = {}
    ranked = sorted(profile, key=profile.__getitem__, reverse=True)
    for rank, stack in enumerate(ranked):
        key = stack if rank < MAX_STACKS else Stack(stack.kind)
        amount, size_bytes = kept.get(key, (0, 0))
        kept[key] = amount + profile[stack][0], size_bytes + profile[stack][1]
    return kept


class Errand(NamedTuple):
    """Work that is slow or may block. A helper process does it, so it must be picklable."""

    work: Callable[[], Any]
    when_done: Callable[[Any], None]  # gets the result, or None if the helper failed


class Probe:
    """Reads one runtime in one process, until that process exits or calls exec."""

    # The name and the columns under which the results of `read` are recorded, if they are.
    gauge: ClassVar[str | None] = None
    columns: ClassVar[Sequence[str]] = ()
    # Whether the process is kept in the recording if it fails, however brief it was.
    has_own_limits: ClassVar[bool] = True

    def __init__(self) -> None:
        # The recorder takes these after each reading and each errand.
        self.facts: dict[str, str] = {}
        self.profile: Profile | None = None
        self.errands: list[Errand] = []
        self.archives: frozenset[str] = frozenset()  # packages that may bring native libraries
        # As the process exits, the tracer copies the bytes at this address into `last_words`.
        self.watched_address: int | None = None
        self.last_words: bytes | None = None

    @classmethod
    def find(cls, target: Target) -> Self | None:
        """Return a probe if the process has this runtime. It is called again as the process
        changes."""
        raise NotImplementedError

    def read(self, target: Target) -> Sequence[int] | None:
        """Return the gauge's columns, or None, and update `facts`. The process may have ended."""
        raise NotImplementedError

    def leave(self, target: Target) -> None:
        """Clean up, because the recording ends while the process keeps running."""


class Profiler(Probe):
    """A probe that changes the job, and so runs only when a flag asks for it."""

    @staticmethod
    def variables(environment: Mapping[str, str], folder: str) -> dict[str, str]:
        """Return the variables to set for the job, whose processes may leave files in `folder`."""
        raise NotImplementedError
