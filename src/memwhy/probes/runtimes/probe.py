"""What every runtime's probe is given, and what it gives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from memwhy.probes.code import origins
from memwhy.probes.smaps import Smaps

UNKNOWN = -1  # in a column


class Memory(Protocol):
    """A process's memory. What cannot be read reads as zeros."""

    def refresh(self) -> None: ...
    def read(self, address: int, size_bytes: int) -> bytes: ...
    def word(self, address: int) -> int: ...
    def words(self, address: int, count: int) -> tuple[int, ...]: ...


class Target(NamedTuple):
    """A process, as last seen."""

    folder: str  # in /proc
    command: Sequence[str]
    first_command: Sequence[str]  # unmasked, and from before the program set a title of its own
    environment: Mapping[str, str]
    smaps: Smaps
    threads: int
    # Gives None if the process has ended, or if its memory may not be read.
    open_memory: Callable[[], Memory | None]
    pid: int = 0
    own_pid: int = 0  # in its own namespace
    age_s: float = 0  # since it was first seen
    private_bytes: int = 0
    room_bytes: float = float("inf")  # under the job's tightest limit
    run_folder: str = ""
    is_watched: bool = False  # it was running before the recording began
    has_ended: bool = False

    def read_memory(self, address: int, size_bytes: int) -> bytes | None:
        memory = self.open_memory()
        return memory.read(address, size_bytes) if memory else None


class Frame(NamedTuple):
    """Of code that a runtime names by itself."""

    function: str | None
    file: str
    line: int | None
    origin: str = origins.USER
    package: str | None = None
    version: str | None = None
    source: str | None = None


class Stack(NamedTuple):
    kind: str  # a heap's name, or "goroutine"
    frames: tuple[Frame, ...] = ()  # innermost first; none for the sum of the smaller stacks


# What is live, by stack: its amount, which is bytes or a count, and its bytes.
Profile = dict[Stack, tuple[float, float]]
MOST_STACKS = 32


def largest(profile: Profile) -> Profile:
    """The rest of each kind is added up under a stack with no frames."""
    kept: Profile = {}
    ranked = sorted(profile, key=profile.__getitem__, reverse=True)
    for rank, stack in enumerate(ranked):
        key = stack if rank < MOST_STACKS else Stack(stack.kind)
        amount, size_bytes = kept.get(key, (0, 0))
        kept[key] = amount + profile[stack][0], size_bytes + profile[stack][1]
    return kept


class Errand(NamedTuple):
    """Work that is slow or may block. A helper process does it, so it must be picklable."""

    work: Callable[[], Any]
    when_done: Callable[[Any], None]  # gets the result, or None if the helper failed


class Probe:
    """It serves one program in one process, and ends when that calls exec."""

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
        # The tracer copies what lies at this address as the process exits, into `last_words`.
        self.watched_address: int | None = None
        self.last_words: bytes | None = None

    @classmethod
    def find(cls, target: Target) -> Self | None:
        """One for this process, if it has the runtime. It is asked again as the process changes."""
        raise NotImplementedError

    def read(self, target: Target) -> Sequence[int] | None:
        """The gauge's columns. This also brings `facts` up to date. The process may have ended."""
        raise NotImplementedError

    def leave(self, target: Target) -> None:
        """The recording ends while the process goes on."""


class Profiler(Probe):
    """A probe that changes the job, and so serves only when a flag asks for it."""

    @staticmethod
    def variables(environment: Mapping[str, str], folder: str) -> dict[str, str]:
        """What to set for the job, whose processes may leave files in `folder`."""
        raise NotImplementedError
