"""A subject of the search for holders: one process's heap, or PyTorch's tensors on one of its
GPUs."""

from dataclasses import dataclass

from memwhy.holder import WALKED, topic_on
from memwhy.record.collectors.rising import Rise, RiseDetector
from memwhy.record.collectors.schedule import Schedule, is_fast
from memwhy.record.processes.tracked_process import TrackedProcess

# Processes that run the same command are alike if their paces are within this factor.
ALIKE_FACTOR = 2


@dataclass(eq=False)
class ScanSubject:
    """The state by which `holders.py` decides when to scan one subject."""

    process: TrackedProcess
    device: int | None  # a CUDA device's number, or None for the heap
    rising: RiseDetector
    schedule: Schedule
    size_bytes: int = 0  # the process's size, which the cost of a scan goes by
    held_bytes: int = 0  # the size of the heap or of the tensors
    rise: Rise | None = None
    number: int | None = None  # its id in the helper, while that follows it
    activity: tuple[int, int] = (0, 0)  # the process's CPU time and size at the last scan
    has_answer: bool = False  # a scan has recorded its holders
    is_unreadable: bool = False
    was_ready: bool = False  # the process was serving at the last update

    @property
    def is_fast(self) -> bool:
        """Whether it rises fast enough to be walked at once."""
        return is_fast(self.rise, self.held_bytes)

    @property
    def urgency(self) -> int:
        """The subject's priority. A rise that still lacks its answers comes first, then a fast
        rise, then any rise."""
        if not self.rise:
            return 0
        return 1 + (1 if self.is_fast else 0) + (2 if self.schedule.is_owed_answers else 0)

    def is_like(self, other: "ScanSubject") -> bool:
        """Whether `other` can stand for this subject: it runs the same command, and either rises at
        a similar pace or this one does not rise."""
        is_same_memory = (other.device is None) == (self.device is None)
        if other.process.info.command != self.process.info.command or not is_same_memory:
            return False
        if self.rise and other.rise:
            ratio = self.rise.bytes_per_second / other.rise.bytes_per_second
            return 1 / ALIKE_FACTOR < ratio < ALIKE_FACTOR
        return not self.rise

    def update(self, now_s: float, size_bytes: int) -> None:
        """Take in the process's size. A training step's own tensors come and go, so on a GPU the
        minimum since the last reading is followed."""
        self.size_bytes = self.held_bytes = size_bytes
        if self.device is not None:
            self.held_bytes = self.process.devices[self.device].least_bytes
        self.rising.add(now_s, self.held_bytes)
        self.rise = self.rising.rise(now_s)
        self.schedule.note_rise(self.rise)
        if self.process.is_ready and not self.was_ready:
            self.was_ready = True
            self.schedule.begin_anew()
        if not self.rise or self.has_answer:
            return
        if not any(gap.startswith(self._gap_prefix) for gap in self.process.info.gaps):
            self.set_gap("waiting")

    @property
    def _gap_prefix(self) -> str:
        return f"{topic_on(WALKED, self.device)}:"

    def set_gap(self, cause: str | None) -> None:
        """Record why no holder is known yet, or with None clear the reason."""
        info = self.process.info
        gaps = [gap for gap in info.gaps if not gap.startswith(self._gap_prefix)]
        info.gaps = [*gaps, self._gap_prefix + cause] if cause and not self.has_answer else gaps
