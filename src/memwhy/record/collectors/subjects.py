"""What the helper may look at: a process's heap, or PyTorch's tensors on one of its devices."""

from dataclasses import dataclass

from memwhy.holder import WALKED, topic_on
from memwhy.record.collectors.rising import Rise, Rising
from memwhy.record.collectors.schedule import Schedule, is_fast
from memwhy.record.processes.member import Member

# Processes that run the same command are alike if their paces are within this factor.
ALIKE_FACTOR = 2


@dataclass(eq=False)
class Subject:
    member: Member
    device: int | None
    rising: Rising
    schedule: Schedule
    size_bytes: int = 0  # of the process, which a look's cost goes by
    held_bytes: int = 0  # of the memory that it is about
    rise: Rise | None = None
    number: int | None = None  # by which the helper knows it, while it is followed
    activity: tuple[int, int] = (0, 0)  # its CPU time and size at the last look
    has_answer: bool = False
    is_unreadable: bool = False

    @property
    def is_fast(self) -> bool:
        return is_fast(self.rise, self.held_bytes)

    @property
    def urgency(self) -> int:
        if not self.rise:
            return 0
        return 1 + self.is_fast + 2 * self.schedule.is_owed_answers

    def is_like(self, other: "Subject") -> bool:
        is_same_memory = (other.device is None) == (self.device is None)
        if other.member.info.command != self.member.info.command or not is_same_memory:
            return False
        if self.rise and other.rise:
            ratio = self.rise.bytes_per_second / other.rise.bytes_per_second
            return 1 / ALIKE_FACTOR < ratio < ALIKE_FACTOR
        return not self.rise

    def update(self, now_s: float, size_bytes: int) -> None:
        """A training step's own tensors come and go, so on a device the floor is what rises."""
        self.size_bytes = self.held_bytes = size_bytes
        if self.device is not None:
            self.held_bytes = self.member.devices[self.device].least_bytes
        self.rising.add(now_s, self.held_bytes)
        self.rise = self.rising.rise(now_s)
        self.schedule.note_rise(self.rise)
        if not self.rise or self.has_answer:
            return
        if not any(gap.startswith(self._gap_prefix) for gap in self.member.info.gaps):
            self.set_gap("waiting")

    @property
    def _gap_prefix(self) -> str:
        return f"{topic_on(WALKED, self.device)}:"

    def set_gap(self, cause: str | None) -> None:
        """Why no holder is known yet."""
        info = self.member.info
        gaps = [gap for gap in info.gaps if not gap.startswith(self._gap_prefix)]
        info.gaps = [*gaps, self._gap_prefix + cause] if cause and not self.has_answer else gaps
