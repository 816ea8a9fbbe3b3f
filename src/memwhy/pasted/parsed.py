"""The containers that readers fill, and the `@reader` registry. All sizes are in bytes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, NamedTuple

from memwhy.masking.secrets import mask_text
from memwhy.model.pasted import Death, Hints, SchedulerTasks
from memwhy.model.series import Array
from memwhy.pasted.errors import ReadError
from memwhy.pasted.text import Block
from memwhy.pasted.timestamps import Calendar, Stamp

MAX_PROCESSES = 20_000


@dataclass(eq=False)
class Track:
    """Samples of one process, host or GPU. Snapshot tools `add` one at a time, with the text's
    latest timestamp, if any. Series readers append (times or steps or NaN, columns) to `series`."""

    stamps: list[Stamp | None] = field(default_factory=list)
    samples: list[dict[str, float]] = field(default_factory=list)
    series: list[tuple[Array, dict[str, Array]]] = field(default_factory=list)
    in_steps: bool = False

    def add(self, stamp: Stamp | None, **figures: float) -> dict[str, float]:
        self.stamps.append(stamp)
        self.samples.append(figures)
        return figures

    @property
    def length(self) -> int:
        return len(self.samples) + sum(len(coords) for coords, _ in self.series)

    @property
    def names(self) -> set[str]:
        """The names of the figures that every sample has."""
        every: list[Iterable[str]] = [*self.samples, *(run for _, run in self.series)]
        return set(every[0]).intersection(*every[1:]) if every else set()


@dataclass(eq=False)
class Instance(Track):
    """A process, a container or a job. One with a `label` has no command."""

    pid: int = 0
    command: str = ""
    label: str | None = None
    measure: str = "RSS"  # what the sizes measure, as in `Pasted.measure`
    limit: tuple[str, int] | None = None  # the source of its own limit, and the bytes
    state: str = ""  # its status or exit reason, in the tool's words
    tasks: SchedulerTasks | None = None  # for a scheduler's job that may have several tasks
    regions: Counter[tuple[str, str]] = field(default_factory=Counter)


@dataclass(eq=False)
class GpuTrack(Track):
    name: str = "NVIDIA GPU"
    total_bytes: float | None = None


class Party(NamedTuple):
    """A process, job or container, as an OOM message names it."""

    name: str
    pid: int = 0
    is_command: bool = False


@dataclass(frozen=True)
class Kill:
    """A `Death` whose processes have no ids yet. `held` is the bytes that each one used."""

    death: Death
    victims: list[Party]
    held: dict[Party, int] = field(default_factory=dict)
    measure: str = "RSS"


class Parsed:
    """All that the readers parsed from a block or a run. True if it has a size, package or kill."""

    def __init__(self, hints: Hints) -> None:
        self.hints = hints
        self.calendar = Calendar(hints.dates, self.assume)
        self.instances: dict[tuple[str, object], Instance] = {}
        self.hosts = defaultdict[str, Track](Track)
        self.gpus = defaultdict[str, GpuTrack](GpuTrack)
        self.on_gpus = defaultdict[tuple[str, int], Track](Track)
        self.kills: list[Kill] = []
        self.pip: dict[str, str] = {}
        self.conda: dict[str, str] = {}
        self.remarks: dict[str, Any] = {}  # further fields of `Pasted`
        self.assumptions: dict[str, str] = {}
        self.errors: list[ReadError] = []
        self.skipped: list[int] = []  # the numbers of consumed lines that yielded nothing
        self.timeline: tuple[list[int], Array] | None = None  # a series' line numbers and x-values

    def __bool__(self) -> bool:
        return any((self.instances, self.hosts, self.gpus, self.kills, self.pip, self.conda))

    @property
    def tracks(self) -> dict[tuple[str, object], Track]:
        """The tracks that have samples, by their source tool and a key."""
        every: dict[tuple[str, object], Track] = {(k, "host"): x for k, x in self.hosts.items()}
        every |= {("gpu", label): each for label, each in self.gpus.items()}
        return {key: track for key, track in (every | self.instances).items() if track.length}

    def absorb(self, other: "Parsed") -> None:
        """Merge in a later block of the same run. `other` must not be used afterwards."""
        for name, theirs in vars(other).items():
            ours = getattr(self, name)
            for key, new in theirs.items() if isinstance(theirs, dict) else ():
                if isinstance(new, Track) and (old := ours.get(key)):
                    # Two tools may both report a job's peak, which must stay a single sample.
                    if not (old.length and getattr(old, "measure", "") == "peak"):
                        old.stamps += new.stamps
                        old.samples += new.samples
                        new.stamps, new.samples = old.stamps, old.samples
                    new.series = old.series + new.series
                    vars(new).update({k: v for k, v in vars(old).items() if not getattr(new, k)})
                ours[key] = new
        self.kills += other.kills
        self.calendar.has_dates |= other.calendar.has_dates

    def instance(
        self, source: str, key: object, pid: int = 0, command: str = "", label: str | None = None
    ) -> Instance:
        if (source, key) not in self.instances:
            if len(self.instances) >= MAX_PROCESSES:
                raise ReadError(f"there are over {MAX_PROCESSES:,} processes. Keep only the job's.")
            self.instances[source, key] = Instance(pid=pid, command=command, label=label)
        return self.instances[source, key]

    def kill(self, death: Death, victim: str) -> None:
        self.kills.append(Kill(death, [Party(victim)]))

    def assume(self, reading: str, way_out: str) -> None:
        """Record how ambiguous input was read, and how the user can override that."""
        self.assumptions[mask_text(reading)] = mask_text(way_out)

    def add_error(self, message: str, line: int) -> None:
        """Record why a line could not be read. It is raised only if the file yields nothing."""
        self.errors.append(ReadError(message, line))


class Phase(IntEnum):
    """The order of the readers, most specific first. Each sees only the lines not yet consumed."""

    MESSAGE = auto()  # error messages may contain prose, so these run before the text is split
    TOOL = auto()
    LISTING = auto()  # rows that need no header
    HOST = auto()  # its unit may follow from a listing
    TABLE = auto()
    PACKAGES = auto()
    LOG = auto()


Read = Callable[[Block, Parsed], None]
READERS: list[tuple[Phase, tuple[str, ...], Read]] = []


def reader(phase: Phase, *cues: str) -> Callable[[Read], Read]:
    """Register a function that consumes one tool's lines from a block. With `cues`, it is called
    only for a block that contains one of them (in lower case, with 0 for any digit)."""

    def register(read: Read) -> Read:
        READERS.append((phase, cues, read))
        READERS.sort(key=lambda each: (each[0], each[2].__module__))
        return read

    return register
