"""Slurm's `seff`. Its `GB` are GiB, and its sizes are sums over the job's nodes."""

import re

from memwhy.pasted.deaths.slurm import SlurmJob, elapsed_s, ran_out
from memwhy.pasted.evidence import Reader
from memwhy.pasted.sizes import SIZE, binary_size

_FIELD = re.compile(
    r"(job id|array job id|cluster|user/group|state|nodes|cores|cores per node|job wall-clock time"
    r"|(?:cpu|memory) (?:utili[sz]ed|efficiency)) ?: ?(.*)",
    re.IGNORECASE,
)
_SIZE = re.compile(SIZE, re.IGNORECASE)


class Seff(Reader):
    cues = ("memory utili", "memory efficiency")

    def begin(self) -> None:
        self._fields: dict[str, str] = {}

    def take(self, line: str) -> bool:
        if not (field := _FIELD.fullmatch(line)):
            return False
        if field[1].lower() in self._fields:
            self.end()
        self._fields[field[1].lower().replace("utilised", "utilized")] = field[2]
        return True

    def _size(self, fields: dict[str, str], name: str) -> int | None:
        found = _SIZE.search(fields.get(name, ""))
        return binary_size(found[0]) or None if found else None

    def end(self) -> None:
        fields, self._fields = self._fields, {}
        if not fields.keys() & {"memory utilized", "memory efficiency"}:
            return
        state, nodes = fields.get("state", ""), fields.get("nodes", "")
        SlurmJob(
            id=fields.get("array job id") or fields.get("job id", ""),
            state=state.partition(" ")[0].upper(),
            has_run_out=ran_out(state),
            limit_bytes=self._size(fields, "memory efficiency"),
            peak_bytes=self._size(fields, "memory utilized"),
            life_s=elapsed_s(fields.get("job wall-clock time", "")),
            parts={"summed nodes": int(nodes)} if re.fullmatch(r"[2-9]|\d{2,6}", nodes) else {},
        ).add_to(self.evidence)
