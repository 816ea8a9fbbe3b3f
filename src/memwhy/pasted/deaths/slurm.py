"""Reads `seff` and slurmstepd's OOM messages, and defines the job that `sacct.py` fills in too. The
`GB` of `seff` are GiB, and its sizes are sums over the job's nodes."""

import re
from dataclasses import dataclass, field, replace

from memwhy.model.pasted import Death, SchedulerTasks
from memwhy.pasted.parsed import Kill, Parsed, Party, Phase, reader
from memwhy.pasted.sizes import size_patterns, sizes_in
from memwhy.pasted.text import Block
from memwhy.units import DAY_S

_ELAPSED = re.compile(r"(?:(\d{1,5})-)?(?:(\d{1,5}):)?(\d\d?):(\d\d)(?:\.\d+)?")
_SEFF = re.compile(
    r"(?i)((?:array )?job id|cluster|user/group|state|nodes|cores(?: per node)?|job wall-clock time"
    r"|(?:cpu|memory) (?:utili[sz]ed|efficiency)) ?: ?(.*)"
)
_SEFF_SIZES = size_patterns(peak="memory utili[sz]ed @", limit="memory efficiency [^|]*? of @")
_KILLED = re.compile(
    r"(?i)detected \d+ oom[-_]kill event\S* in (?:step ?(?:id=)?)?(\d+)"
    r"|error: (?:job|step) (\d+)\S* exceeded (?:real )?memory limit"
)


def ran_out(state: str) -> bool:
    """True for OUT_OF_MEMORY, which a table may truncate."""
    return state.upper().startswith(("OUT_OF", "OOM"))


def elapsed_s(text: str) -> float | None:
    if not (found := _ELAPSED.fullmatch(text)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return days * DAY_S + (hours * 60 + minutes) * 60 + seconds


@dataclass
class SlurmJob:
    id: str
    state: str
    has_run_out: bool
    life_s: float | None
    name: str = ""
    limit_bytes: int | None = None
    peak_bytes: int | None = None
    # How many tasks share the limit, each with a peak of up to `peak_bytes`. None if unknown.
    task_count: int | None = 1
    parts: dict[str, int] = field(default_factory=dict)

    def add_to(self, parsed: Parsed) -> None:
        place = f"job {self.id}" if self.id else "the job"
        label = f"{self.name} ({place})" if self.name else place
        instance = parsed.instance("slurm", self.id, label=label)
        instance.measure, instance.state = "peak", self.state or instance.state
        if self.limit_bytes and not instance.limit:
            instance.limit = "scheduler", self.limit_bytes
        if self.peak_bytes and not instance.samples:
            # The tasks' peaks need not have been simultaneous, and their sum cannot pass the limit.
            most_bytes = self.peak_bytes * (self.task_count or 1)
            most_bytes = min(most_bytes, self.limit_bytes or most_bytes)
            instance.add(None, rss=max(self.peak_bytes, most_bytes))
            if self.task_count != 1:
                instance.tasks = SchedulerTasks(self.task_count, self.peak_bytes)
        if self.has_run_out:
            victim = Party(instance.label or place)
            death = Death("slurm", "scheduler", self.limit_bytes, self.peak_bytes, place=place)
            death = replace(death, parts=self.parts, life_s=self.life_s)
            held = {victim: self.peak_bytes} if self.peak_bytes else {}
            parsed.kills.append(Kill(death, [victim], held))


@reader(Phase.TOOL, "memory utili", "memory efficiency")
def seff(block: Block, parsed: Parsed) -> None:
    jobs: list[dict[str, str]] = [{}]
    for line in block:
        if found := _SEFF.fullmatch(line.whole):
            jobs += [{}] if found[1].lower() in jobs[-1] else []
            jobs[-1][found[1].lower()] = found[2]
            line.take()
    for fields in (job for job in jobs if any(name.startswith("memory") for name in job)):
        sizes = sizes_in("|".join(map(" ".join, fields.items())), _SEFF_SIZES)
        state, nodes = fields.get("state", ""), fields.get("nodes", "")
        id_ = fields.get("array job id") or fields.get("job id", "")
        life_s = elapsed_s(fields.get("job wall-clock time", ""))
        job = SlurmJob(id_, state.partition(" ")[0].upper(), ran_out(state), life_s)
        job.limit_bytes, job.peak_bytes = sizes.get("limit") or None, sizes.get("peak") or None
        job.parts = {"summed nodes": int(nodes)} if re.fullmatch(r"[2-9]|\d{2,6}", nodes) else {}
        job.add_to(parsed)


@reader(Phase.MESSAGE, "kill event", "memory limit")
def slurmstepd(block: Block, parsed: Parsed) -> None:
    for line in block:
        if found := _KILLED.search(line.whole):
            place = f"job {found[1] or found[2]}"
            parsed.kill(Death("slurm", "scheduler", place=place), place)
            line.take()
