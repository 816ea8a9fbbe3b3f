"""The line that Slurm writes into a job's output when it has run out of memory."""

import re

from memwhy.model.pasted import Death
from memwhy.pasted.evidence import Kill, Party, Reader

_KILLED = re.compile(
    r"detected \d+ oom[-_]kill event\S* in (?:step ?(?:id=)?)?(\d+)"
    r"|error: (?:job|step) (\d+)\S* exceeded (?:real )?memory limit",
    re.IGNORECASE,
)


class Slurmstepd(Reader):
    cues = ("kill event", "memory limit")

    def take(self, line: str) -> bool:
        if found := _KILLED.search(line):
            place = f"job {found[1] or found[2]}"
            death = Death(killer="slurm", source="scheduler", place=place)
            self.evidence.kill(Kill(death, [Party(place)]))
        return bool(found)
