"""What Ray's memory monitor says when it kills a worker, from Ray 1 on. Its `GB` are GiB."""

import re

from memwhy.model.pasted import Death
from memwhy.pasted.evidence import Kill, Party, Reader
from memwhy.units import GIB

_N = r"(\d{1,9}(?:\.\d+)?)"
_START = re.compile(
    r"due to the node running low on memory|memory on the node \(ip|of the memory on node ",
    re.IGNORECASE,
)
_TALLY = re.compile(r"\b([1-9]\d*) workers \(tasks / actors\) killed due to memory", re.IGNORECASE)
_NODE = re.compile(rf"(?:was|is used) \(?{_N} ?(?:GB)? / {_N} ?GB", re.IGNORECASE)
_THRESHOLD = re.compile(
    r"threshold of (0?\.\d+|1)\b|more than (\d\d?)% of the memory", re.IGNORECASE
)
_THRESHOLD_BYTES = re.compile(r"threshold of (\d{6,16}) ?B", re.IGNORECASE)
_WORKER = re.compile(
    rf"(selected to kill: [^=]{{0,40}}=[^()]{{0,300}}?)?name=([^,\s]{{1,200}}),"
    rf"(?: required resources=\{{[^}}]*\}},)? pid=(\d{{1,9}}), (?:actual )?memory used={_N} ?GB",
    re.IGNORECASE,
)
_USERS = re.compile(r"pid\s+mem(?:\(gb\))?\s+command", re.IGNORECASE)
_USER = re.compile(r"(?:^|(?<=[\s,;]))(\d{1,9})\s+(\d{1,6}\.\d+)(?:GiB)?\s+(?=\S)", re.IGNORECASE)
_END = re.compile(r"refer to the doc|in addition, up to|to adjust the kill", re.IGNORECASE)
_STORE = re.compile(rf"- bytes in use: (\d{{1,16}})|up to {_N} GiB of shared memory", re.IGNORECASE)
_PREFIX = re.compile(r"^(?:E\s+)?\([^()]*\)")
_ESCAPES = re.compile(r"\\[nt]")
MOST_LINES, MOST_CHARS = 120, 50_000


class Ray(Reader):
    cues = ("low on memory", "memory on the node", "memory on node", "memory pressure")

    def _message(self) -> str:
        """Goes on to the end of the list of memory users, or else to the node's figures."""
        lines: list[str] = []
        kept = 1
        has_node = has_users = False
        for line in self.text.ahead(MOST_LINES):
            own = _ESCAPES.sub(
                lambda found: "\n" if found[0] == r"\n" else " ", _PREFIX.sub("", line[:MOST_CHARS])
            )
            if has_node and _START.search(own):
                break
            lines.append(own)
            is_node = not has_node and _NODE.search(" ".join(" ".join(lines[-2:]).split()))
            is_heading = _USERS.search(own)
            has_node, has_users = has_node or bool(is_node), has_users or bool(is_heading)
            is_listed = "memory used=" in own or (has_users and _USER.search(own))
            if is_node or is_heading or is_listed or _END.search(own):
                kept = len(lines)
            if _END.search(own) or (has_users and own.strip() and len(lines) > kept + 1):
                break
        self.text.at += kept - 1
        return "\n".join(lines[:kept])

    def _users(self, message: str) -> dict[Party, int]:
        start = _USERS.search(message)
        listing = _END.split(message[start.end() :])[0] if start else ""
        _, *cells = _USER.split(listing)
        rows = zip(cells[::3], cells[1::3], cells[2::3], strict=True)
        return {
            Party(re.split(r"[\n;]", command)[0].strip(" ,"), int(pid), True): round(
                float(gib) * GIB
            )
            for pid, gib, command in rows
        }

    def take(self, line: str) -> bool:
        if _TALLY.search(line):
            self.evidence.kill(Kill(Death(killer="ray", source="ray"), [Party("a Ray worker")]))
            return True
        if not _START.search(line):
            return False
        message = self._message()
        flat, held = " ".join(message.split()), self._users(message)
        parties, victims = {party.pid: party for party in held}, []
        for selected, name, pid, gib in _WORKER.findall(flat):
            if selected or "considered workers" not in flat.lower():
                victims.append(parties.get(int(pid)) or Party(f"ray::{name}", int(pid), True))
                held.setdefault(victims[-1], round(float(gib) * GIB))
        node, share = _NODE.search(flat), _THRESHOLD.search(flat)
        used_bytes, total_bytes = (
            round(float(gib) * GIB) for gib in (node.groups() if node else "00")
        )
        limit_bytes = (
            round(total_bytes * (float(share[1] or 0) or int(share[2] or 0) / 100)) if share else 0
        )
        if in_bytes := _THRESHOLD_BYTES.search(flat):
            limit_bytes = int(in_bytes[1])
        parts = {"total": total_bytes}
        if store := _STORE.search(flat):
            parts["objects"] = int(store[1]) if store[1] else round(float(store[2]) * GIB)
        death = Death(
            killer="ray",
            source="ray",
            limit_bytes=limit_bytes or None,
            used_bytes=used_bytes or None,
            parts={name: size for name, size in parts.items() if size},
        )
        self.evidence.kill(Kill(death, victims or [Party("a Ray worker")], held, "size"))
        return True
