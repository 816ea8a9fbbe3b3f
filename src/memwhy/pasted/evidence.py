"""What the readers have found so far, and the interface of a reader. Sizes are bytes."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import compress
from typing import ClassVar

import numpy as np

from memwhy.model.pasted import Death, Hints, Tasks
from memwhy.model.series import Array
from memwhy.pasted.moments import DATED, EPOCH, TIME_OF_DAY, Calendar
from memwhy.pasted.text import Text
from memwhy.pasted.unclear import Unclear

MAX_PROCESSES = 20_000
_STAMP = re.compile(
    rf"\[?({DATED}|{TIME_OF_DAY}|{EPOCH})\]?(?:[,;] ?|:? (?:[|-] )?)", re.IGNORECASE
)


@dataclass(eq=False)
class Track:
    """Samples of one thing.

    Tools that show one moment `add` one sample, with the number of the last time that the text
    gave, if any. A series comes in `runs`, each with its own times or steps, or None.
    """

    stamps: list[int | None] = field(default_factory=list)
    samples: list[dict[str, float]] = field(default_factory=list)
    runs: list[tuple[Array | None, dict[str, Array]]] = field(default_factory=list)
    in_steps: bool = False

    def add(self, stamp: int | None, **figures: float) -> dict[str, float]:
        self.stamps.append(stamp)
        self.samples.append(figures)
        return figures

    def drop_empty(self) -> None:
        """A heading may have had no figures below it, and those are unknown, not zero."""
        if not all(self.samples):
            self.stamps = [*compress(self.stamps, self.samples)]
            self.samples = [*filter(None, self.samples)]

    @property
    def length(self) -> int:
        return len(self.samples) + sum(len(next(iter(run.values()))) for _, run in self.runs)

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


@dataclass(frozen=True)
class Party:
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
    def __init__(self, hints: Hints) -> None:
        self.hints = hints
        self.calendar = Calendar(hints.dates, self.assume)
        self.facts = 0
        self.now: int | None = None  # the number of the last time that the text gave
        self._stamps: list[str] = []
        self.instances: dict[tuple[str, object], Instance] = {}
        self.hosts: dict[str, Track] = {}
        self.gpus: dict[str, Device] = {}
        self.refusing_gpus: dict[str, Device] = {}  # by PyTorch's own numbers
        self.on_gpus: dict[tuple[str, int], Track] = {}
        self.limits: dict[str, int] = {}  # on the whole job, by source
        self.kills: list[Kill] = []
        self.pip: dict[str, str] = {}
        self.conda: dict[str, str] = {}
        self.implied_total_bytes: float | None = None
        self.assumptions: dict[str, str] = {}
        self.doubts: list[Unclear] = []
        self.skipped: list[int] = []  # the numbers of lines, in the file that is being read

    def instance(
        self, source: str, key: object, pid: int = 0, command: str = "", label: str | None = None
    ) -> Instance:
        self.facts += 1
        if (source, key) not in self.instances:
            if len(self.instances) >= MAX_PROCESSES:
                raise Unclear(f"there are over {MAX_PROCESSES:,} processes. Keep only the job's.")
            self.instances[source, key] = Instance(pid=pid, command=command, label=label)
        return self.instances[source, key]

    def host(self, source: str) -> Track:
        self.facts += 1
        return self.hosts.setdefault(source, Track())

    def gpu(self, label: str) -> Device:
        self.facts += 1
        return self.gpus.setdefault(label, Device())

    def kill(self, kill: Kill) -> None:
        self.facts += 1
        self.kills.append(kill)

    def assume(self, reading: str, way_out: str) -> None:
        """For the report: how something unsure was read, and how to have it read otherwise."""
        self.assumptions[reading] = way_out

    def doubt(self, message: str, line: int) -> None:
        """Why something could not be read. It is the error, if nothing else in the file is."""
        self.doubts.append(Unclear(message, line))

    def stamp(self, text: str) -> int:
        """Notes the time of what follows. All are read together, which settles 01/02/2026."""
        if self.now is None or self._stamps[self.now] != text:
            self.now = len(self._stamps)
            self._stamps.append(text)
        return self.now

    def unstamped(self, line: str) -> tuple[str | None, str]:
        """A loop may put the time in front of each row. Returns that, and the rest."""
        found = _STAMP.match(line)
        return (
            (found[1], line[found.end() :]) if found and found.end() < len(line) else (None, line)
        )

    def when(self, stamp: str | None) -> int | None:
        return self.stamp(stamp) if stamp else self.now

    def stamps_s(self) -> Array:
        times_s = np.zeros(len(self._stamps))
        is_epoch = np.array([bool(re.fullmatch(EPOCH, text)) for text in self._stamps], bool)
        if written := [text for text, skip in zip(self._stamps, is_epoch, strict=True) if not skip]:
            times_s[~is_epoch] = self.calendar.seconds(written)
        for index in np.flatnonzero(is_epoch):
            text = self._stamps[index]
            times_s[index] = float(text) / (1000 if len(text) == 13 and text.isdecimal() else 1)
        return times_s


class Reader(ABC):
    """Reads one tool's output. It is offered each line that no reader before it took."""

    # It is used only on a text that has one of these, as `Text.has` takes them; or on all.
    cues: ClassVar[tuple[str, ...]] = ()

    def __init__(self, text: Text, evidence: Evidence) -> None:
        self.text = text
        self.evidence = evidence
        self.begin()

    def begin(self) -> None:
        return

    @abstractmethod
    def take(self, line: str) -> bool:
        """Returns whether the line was this tool's. Its blanks are single spaces."""

    def end(self) -> None:
        return
