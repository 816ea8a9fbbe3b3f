"""A Slurm job, for the readers of `sacct` and `seff`."""

import re
from dataclasses import dataclass, field

from memwhy.model.pasted import Death, Tasks
from memwhy.pasted.evidence import Evidence, Kill, Party
from memwhy.units import DAY_S

_ELAPSED = re.compile(r"(?:(\d{1,5})-)?(?:(\d{1,5}):)?(\d\d?):(\d\d)(?:\.\d+)?")


def ran_out(state: str) -> bool:
    """The table cuts OUT_OF_MEMORY short."""
    return state.upper().startswith(("OUT_OF", "OOM"))


def elapsed_s(text: str) -> float | None:
    found = _ELAPSED.fullmatch(text)
    if not found:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return days * DAY_S + (hours * 60 + minutes) * 60 + seconds


@dataclass
class SlurmJob:
    id: str
    name: str = ""
    state: str = ""
    has_run_out: bool = False
    limit_bytes: int | None = None
    peak_bytes: int | None = None
    # How many tasks share the limit, each with a peak of up to `peak_bytes`. None if unknown.
    task_count: int | None = 1
    life_s: float | None = None
    parts: dict[str, int] = field(default_factory=dict)

    def add_to(self, evidence: Evidence) -> None:
        place = f"job {self.id}" if self.id else "the job"
        instance = evidence.instance(
            "slurm", self.id, label=f"{self.name} ({place})" if self.name else place
        )
        instance.measure, instance.state = "peak", self.state or instance.state
        if self.limit_bytes and not instance.limit:
            instance.limit = "scheduler", self.limit_bytes
        if self.peak_bytes and not instance.samples:
            # The tasks' peaks need not have come together, and the limit held them all.
            most_bytes = self.peak_bytes * (self.task_count or 1)
            instance.add(
                None, rss=max(self.peak_bytes, min(most_bytes, self.limit_bytes or most_bytes))
            )
            instance.tasks = (
                None if self.task_count == 1 else Tasks(self.task_count, self.peak_bytes)
            )
        if self.has_run_out:
            victim = Party(instance.label or place)
            death = Death(
                killer="slurm",
                source="scheduler",
                limit_bytes=self.limit_bytes,
                used_bytes=self.peak_bytes,
                parts=self.parts,
                place=place,
                life_s=self.life_s,
            )
            evidence.kill(
                Kill(death, [victim], {victim: self.peak_bytes} if self.peak_bytes else {})
            )
