"""Reads the host's memory from `free`, old or new, in any unit."""

import re

from memwhy.pasted.parsed import Parsed, Phase, reader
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
# A total with no unit is read in the unit that puts it in this range, if exactly one does.
MIN_HOST_BYTES, MAX_HOST_BYTES = 256 * MIB, 4096 * GIB


def _bare_unit(line: Line, total: float) -> int:
    if typed := line.above(_TYPED):
        long, short = re.search(r"--(\w+)", typed[1]), re.search(r" -[a-z]*?([bkmg])", typed[1])
        if unit := _LONG_UNITS.get(long[1] if long else "") or (short and _UNITS[short[1]]):
            return unit
    # Prefer the host size from an earlier block, though that may have been another host.
    known = line.text.host_bytes or 0
    for least, most in ((known / 2, known * 2), (MIN_HOST_BYTES, MAX_HOST_BYTES)):
        fitting = [unit for unit in _UNITS.values() if least <= total * unit < most]
        if len(fitting) == 1:
            return fitting[0]
    if typed and KIB in fitting:
        return KIB
    raise line.error(
        f"`free` shows a total of {total:.0f} with no unit, which could be KiB, MiB or GiB. "
        "Say which, as with `--unit MiB`, or use `free -h`."
    )


@reader(Phase.HOST, "mem:", "total used free")
def read(block: Block, parsed: Parsed) -> None:
    columns = _USUAL_COLUMNS
    for line in block:
        if not (parts := _LINE.fullmatch(line.rest.lower())):
            continue
        columns = parts[1].split() if parts[1] else columns
        if cells := (parts[2] or "").split():
            if len(cells) != len(columns) or None in map(binary_size, cells):
                continue
            unit_bytes = parsed.hints.unit_bytes or 1
            if cells[0].isdecimal() and not parsed.hints.unit_bytes:
                unit_bytes = _bare_unit(line, float(cells[0]))
            sizes = (binary_size(cell, unit_bytes) or 0.0 for cell in cells)
            found = dict(zip(columns, sizes, strict=True))
            cached = sum(found.pop(name, 0) for name in _CACHES)
            if "available" not in found:
                found["used"] -= cached  # as versions before 3.3.10 count it
            found["cached"] = max(0, cached - found.get("shared", 0))
            parsed.hosts["free"].add(line.when, **found)
            line.text.host_bytes = found["total"]
        line.take()
