"""Reads the message of Ray's memory monitor on killing a worker, from Ray 1 on. `GB` is GiB."""

import re

from memwhy.model.pasted import Death
from memwhy.pasted.parsed import Kill, Parsed, Party, Phase, reader
from memwhy.pasted.text import Block, Line
from memwhy.units import GIB

_N = r"(\d{1,9}(?:\.\d+)?)"
_START = re.compile(
    r"(?i)due to the node running low on memory|memory on the node \(ip|of the memory on node "
)
_TALLY = re.compile(r"\b(\d+) workers \(tasks / actors\) killed due to memory", re.IGNORECASE)
_NODE = re.compile(rf"(?:was|is used) \(?{_N} ?(?:GB)? / {_N} ?GB", re.IGNORECASE)
_THRESHOLD = re.compile(r"(?i)threshold of (0?\.\d+|1)\b|more than (\d\d?)% of the memory")
_THRESHOLD_BYTES = re.compile(r"threshold of (\d{6,16}) ?B", re.IGNORECASE)
_WORKER = re.compile(
    rf"(?i)(selected to kill: [^=]{{0,40}}=[^()]{{0,300}}?)?name=([^,\s]{{1,200}}),"
    rf"(?: required resources=\{{[^}}]*\}},)? pid=(\d{{1,9}}), (?:actual )?memory used={_N} ?GB"
)
_USERS = re.compile(r"pid\s+mem(?:\(gb\))?\s+command", re.IGNORECASE)
_USER = re.compile(r"(?:^|(?<=[\s,;]))(\d{1,9})\s+(\d{1,6}\.\d+)(?:GiB)?\s+(?=\S)", re.IGNORECASE)
_END = re.compile(r"refer to the doc|in addition, up to|to adjust the kill", re.IGNORECASE)
_STORE = re.compile(rf"- bytes in use: (\d{{1,16}})|up to {_N} GiB of shared memory", re.IGNORECASE)
_PREFIX = re.compile(r"^(?:E\s+)?\([^()]*\)")
MAX_LINES, MAX_CHARS = 120, 50_000


def _in_bytes(gib: str) -> int:
    return round(float(gib or 0) * GIB)


def _message(line: Line) -> list[str]:
    """Return the message's lines, through the list of memory users, or else the node's usage."""
    lines: list[str] = []
    kept, has_node, has_users = 1, False, False
    for raw in line.ahead(MAX_LINES):
        own = _PREFIX.sub("", raw[:MAX_CHARS]).replace(r"\n", "\n").replace(r"\t", " ")
        if has_node and _START.search(own):
            break
        lines.append(own)
        is_node = not has_node and bool(_NODE.search(" ".join(" ".join(lines[-2:]).split())))
        has_node, has_users = has_node or is_node, has_users or bool(_USERS.search(own))
        is_listed = "memory used=" in own or _USERS.search(own) or (has_users and _USER.search(own))
        kept = len(lines) if is_node or is_listed or _END.search(own) else kept
        if _END.search(own) or (has_users and own.strip() and len(lines) > kept + 1):
            break
    return lines[:kept]


def _kill(message: str) -> Kill:
    flat, start = " ".join(message.split()), _USERS.search(message)
    _, *cells = _USER.split(_END.split(message[start.end() :])[0] if start else "")
    held = {
        Party(re.split(r"[\n;]", command)[0].strip(" ,"), int(pid), True): _in_bytes(gib)
        for pid, gib, command in zip(cells[::3], cells[1::3], cells[2::3], strict=True)
    }
    parties, victims = {party.pid: party for party in held}, []
    for selected, name, pid, gib in _WORKER.findall(flat):
        if selected or "considered workers" not in flat.lower():
            victims.append(parties.get(int(pid)) or Party(f"ray::{name}", int(pid), True))
            held.setdefault(victims[-1], _in_bytes(gib))
    node, share, store = _NODE.search(flat), _THRESHOLD.search(flat), _STORE.search(flat)
    used_bytes, total_bytes = map(_in_bytes, node.groups() if node else "00")
    limit_share = float(share[1] or 0) or int(share[2] or 0) / 100 if share else 0
    exact = _THRESHOLD_BYTES.search(flat)
    parts = {"total": total_bytes, "objects": int(store[1] or _in_bytes(store[2])) if store else 0}
    limit_bytes = int(exact[1]) if exact else round(total_bytes * limit_share)
    parts = {name: size for name, size in parts.items() if size}
    death = Death("ray", "ray", limit_bytes or None, used_bytes or None, parts=parts)
    return Kill(death, victims or [Party("a Ray worker")], held, "size")


@reader(Phase.MESSAGE, "low on memory", "memory on the node", "memory on node", "memory pressure")
def read(block: Block, parsed: Parsed) -> None:
    for line in block:
        if tally := _TALLY.search(line.whole):
            parsed.kills += [_kill("")] if tally[1] != "0" else []
            line.take()
        elif _START.search(line.whole):
            lines = _message(line)
            parsed.kills.append(_kill("\n".join(lines)))
            block.text.take(range(line.at, line.at + len(lines)))
