"""`free`, old or new, in any unit."""

import re

from memwhy.pasted.evidence import Evidence, Turn, reader
from memwhy.pasted.sizes import binary_size
from memwhy.pasted.text import Block, Line
from memwhy.units import GIB, KIB, MIB

_USUAL_COLUMNS = ["total", "used", "free", "shared", "buff/cache", "available"]
# A web page may put the header and all the rows on one line.
_LINE = re.compile(r"(total used free[a-z/ ]*?)?(?: ?mem: (.*?))?(?: ?(?:swap:|-/\+) .*)?")
_TYPED = re.compile(r"\bfree((?: -\S+| \d+)*) ?(?:$|[|;&>`'\":])", re.IGNORECASE)
_CACHES = ("buff/cache", "buffers", "cache", "cached")
_UNITS = {"b": 1, "k": KIB, "m": MIB, "g": GIB}
_LONG_UNITS = {"bytes": 1, "kibi": KIB, "mebi": MIB, "gibi": GIB}
_LONG_UNITS |= {"kilo": 10**3, "mega": 10**6, "giga": 10**9}
# A bare total is read in the one unit, if there is only one, that puts it between these.
LEAST_HOST_BYTES, MOST_HOST_BYTES = 256 * MIB, 4096 * GIB


def _bare_unit(line: Line, total: float) -> int:
    if typed := line.typed(_TYPED):
        long, short = re.search(r"--(\w+)", typed[1]), re.search(r" -[a-z]*?([bkmg])", typed[1])
        if unit := _LONG_UNITS.get(long[1] if long else "") or (short and _UNITS[short[1]]):
            return unit
    # What an earlier block said of the host comes first, but it may have been another host.
    known = line.text.host_bytes or 0
    for least, most in ((known / 2, known * 2), (LEAST_HOST_BYTES, MOST_HOST_BYTES)):
        fitting = [unit for unit in _UNITS.values() if least <= total * unit < most]
        if len(fitting) == 1:
            return fitting[0]
    if typed and KIB in fitting:
        return KIB
    raise line.unclear(
        f"`free` shows a total of {total:.0f} with no unit, which could be KiB, MiB or GiB. "
        "Say which, as with `--unit MiB`, or use `free -h`."
    )


@reader(Turn.HOST, "mem:", "total used free")
def read(block: Block, evidence: Evidence) -> None:
    columns = _USUAL_COLUMNS
    for line in block:
        if not (parts := _LINE.fullmatch(line.rest.lower())):
            continue
        columns = parts[1].split() if parts[1] else columns
        if cells := (parts[2] or "").split():
            if len(cells) != len(columns) or None in map(binary_size, cells):
                continue
            unit_bytes = evidence.hints.unit_bytes or 1
            if cells[0].isdecimal() and not evidence.hints.unit_bytes:
                unit_bytes = _bare_unit(line, float(cells[0]))
            sizes = (binary_size(cell, unit_bytes) or 0.0 for cell in cells)
            found = dict(zip(columns, sizes, strict=True))
            cached = sum(found.pop(name, 0) for name in _CACHES)
            if "available" not in found:
                found["used"] -= cached  # as versions before 3.3.10 count it
            found["cached"] = max(0, cached - found.get("shared", 0))
            evidence.hosts["free"].add(line.when, **found)
            line.text.host_bytes = found["total"]
        line.take()
