"""What the readers have found, and the interface of a reader. Sizes are bytes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Any, NamedTuple

from memwhy.masking.secrets import mask_text
from memwhy.model.pasted import Death, Hints, Tasks
from memwhy.model.series import Array
from memwhy.pasted.moments import Calendar, Stamp
from memwhy.pasted.text import Block
from memwhy.pasted.unclear import Unclear

MAX_PROCESSES = 20_000


@dataclass(eq=False)
class Track:
    """Samples of one thing. Tools that show one moment `add` one sample, with the last time that
    the text gave, if any. A series comes in `runs`, each with its own times or steps, or NaN."""

    stamps: list[Stamp | None] = field(default_factory=list)
    samples: list[dict[str, float]] = field(default_factory=list)
    runs: list[tuple[Array, dict[str, Array]]] = field(default_factory=list)
    in_steps: bool = False

    def add(self, stamp: Stamp | None, **figures: float) -> dict[str, float]:
        self.stamps.append(stamp)
        self.samples.append(figures)
        return figures

    @property
    def length(self) -> int:
        return len(self.samples) + sum(len(places) for places, _ in self.runs)

    @property
    def names(self) -> set[str]:
        """The figures that every sample has."""
        every: list[Iterable[str]] = [*self.samples, *(run for _, run in self.runs)]
        return set(every[0]).intersection(*every[1:]) if every else set()


@dataclass(eq=False)
class Instance(Track):
    """A process, a container or a job. One with a `label` has no command."""

    pid: int = 0
    command: str = ""
    label: str | None = None
    measure: str = "RSS"  # as in `Pasted`
    limit: tuple[str, int] | None = None  # its own, with the source
    state: str = ""  # how it stood or ended, in the tool's words
    tasks: Tasks | None = None  # if it is a job that may have several
    regions: Counter[tuple[str, str]] = field(default_factory=Counter)


@dataclass(eq=False)
class Device(Track):
    name: str = "NVIDIA GPU"
    total_bytes: float | None = None


class Party(NamedTuple):
    """Someone whom the report of a death names."""

    name: str
    pid: int = 0
    is_command: bool = False


@dataclass(frozen=True)
class Kill:
    """A death, with its processes still as the text names them."""

    death: Death
    victims: list[Party]
    held: dict[Party, int] = field(default_factory=dict)
    measure: str = "RSS"


class Evidence:
    """It is true if it holds any figure, package or death."""

    def __init__(self, hints: Hints) -> None:
        self.hints = hints
        self.calendar = Calendar(hints.dates, self.assume)
        self.instances: dict[tuple[str, object], Instance] = {}
        self.hosts = defaultdict[str, Track](Track)
        self.gpus = defaultdict[str, Device](Device)
        self.on_gpus = defaultdict[tuple[str, int], Track](Track)
        self.kills: list[Kill] = []
        self.pip: dict[str, str] = {}
        self.conda: dict[str, str] = {}
        self.remarks: dict[str, Any] = {}  # further fields of `Pasted`
        self.assumptions: dict[str, str] = {}
        self.doubts: list[Unclear] = []
        self.skipped: list[int] = []  # the numbers of lines that were taken, and gave nothing
        self.timeline: tuple[list[int], Array] | None = None  # the lines and places of one series

    def __bool__(self) -> bool:
        return any((self.instances, self.hosts, self.gpus, self.kills, self.pip, self.conda))

    @property
    def tracks(self) -> dict[tuple[str, object], Track]:
        """Those that have samples, by their source and a key."""
        every: dict[tuple[str, object], Track] = {(k, "host"): x for k, x in self.hosts.items()}
        every |= {("gpu", label): each for label, each in self.gpus.items()}
        return {key: track for key, track in (every | self.instances).items() if track.length}

    def absorb(self, other: "Evidence") -> None:
        """Adds what a later block shows of the same run."""
        for name, theirs in vars(other).items():
            ours = getattr(self, name)
            for key, new in theirs.items() if isinstance(theirs, dict) else ():
                if isinstance(new, Track) and (old := ours.get(key)):
                    # Two tools may give the one peak of a job.
                    if not (old.length and getattr(old, "measure", "") == "peak"):
                        new.stamps, new.samples = old.stamps + new.stamps, old.samples + new.samples
                    new.runs = old.runs + new.runs
                    vars(new).update({k: v for k, v in vars(old).items() if not getattr(new, k)})
                ours[key] = new
        self.kills += other.kills
        self.calendar.has_dates |= other.calendar.has_dates

    def instance(
        self, source: str, key: object, pid: int = 0, command: str = "", label: str | None = None
    ) -> Instance:
        if (source, key) not in self.instances:
            if len(self.instances) >= MAX_PROCESSES:
                raise Unclear(f"there are over {MAX_PROCESSES:,} processes. Keep only the job's.")
            self.instances[source, key] = Instance(pid=pid, command=command, label=label)
        return self.instances[source, key]

    def kill(self, death: Death, victim: str) -> None:
        self.kills.append(Kill(death, [Party(victim)]))

    def assume(self, reading: str, way_out: str) -> None:
        """For the report: how something unsure was read, and how to have it read otherwise."""
        self.assumptions[mask_text(reading)] = mask_text(way_out)

    def doubt(self, message: str, line: int) -> None:
        """Why something could not be read. It is the error, if nothing else in the file is."""
        self.doubts.append(Unclear(message, line))


class Turn(IntEnum):
    """Readers go in this order, the surest of their lines first, and each sees what is left."""

    MESSAGE = auto()  # messages may have prose in them, so these see the text before it is cut
    TOOL = auto()
    LISTING = auto()  # rows that need no header
    HOST = auto()  # its unit may follow from a listing
    TABLE = auto()
    PACKAGES = auto()
    LOG = auto()


Read = Callable[[Block, Evidence], None]
READERS: list[tuple[Turn, tuple[str, ...], Read]] = []


def reader(turn: Turn, *cues: str) -> Callable[[Read], Read]:
    """Registers a function that takes one tool's lines from a block. With `cues`, it is called only
    for a block that has one of them, as `Block.has` takes them."""

    def register(read: Read) -> Read:
        READERS.append((turn, cues, read))
        READERS.sort(key=lambda each: (each[0], each[2].__module__))
        return read

    return register
