"""`free`, old or new, in any unit."""

import re

from memwhy.pasted.evidence import Reader
from memwhy.pasted.sizes import binary_size
from memwhy.pasted.unclear import Unclear
from memwhy.units import GIB, KIB, MIB

_USUAL_COLUMNS = ["total", "used", "free", "shared", "buff/cache", "available"]
_TYPED = re.compile(r"\bfree((?: -\S+| \d+)*) ?(?:$|[|;&>`'\":])", re.IGNORECASE)
_CACHES = ("buff/cache", "buffers", "cache", "cached")
_UNITS = {"b": 1, "k": KIB, "m": MIB, "g": GIB}
_LONG_UNITS = {"bytes": 1, "kibi": KIB, "mebi": MIB, "gibi": GIB}
_LONG_UNITS |= {"kilo": 10**3, "mega": 10**6, "giga": 10**9}
# A bare total is read in the one unit, if there is only one, that puts it between these.
LEAST_HOST_BYTES, MOST_HOST_BYTES = 256 * MIB, 4096 * GIB


class Free(Reader):
    cues = ("mem:",)

    def begin(self) -> None:
        self._columns = _USUAL_COLUMNS
        self._unit_bytes: int | None = None

    def _bare_unit(self, total: float) -> int:
        if self.evidence.hints.unit_bytes:
            return self.evidence.hints.unit_bytes
        if typed := self.text.typed(_TYPED):
            long, short = re.search(r"--(\w+)", typed[1]), re.search(r" -[a-z]*?([bkmg])", typed[1])
            if unit := _LONG_UNITS.get(long[1] if long else "") or (short and _UNITS[short[1]]):
                return unit
        if self._unit_bytes:
            return self._unit_bytes
        implied = self.evidence.implied_total_bytes
        least, most = (implied / 2, implied * 2) if implied else (LEAST_HOST_BYTES, MOST_HOST_BYTES)
        fitting = [unit for unit in _UNITS.values() if least <= total * unit < most]
        if len(fitting) == 1:
            return fitting[0]
        if typed and KIB in fitting:
            return KIB
        raise Unclear(
            f"`free` shows a total of {total:.0f} with no unit, which could be KiB, MiB or GiB. "
            "Say which, as with `--unit MiB`, or use `free -h`."
        )

    def take(self, line: str) -> bool:
        stamp, line = self.evidence.unstamped(line)
        first, *cells = line.lower().split()
        if [first, *cells[:2]] == _USUAL_COLUMNS[:3]:
            self._columns = [first, *cells]
            return True
        if first != "mem:" or len(cells) != len(self._columns):
            return first in ("swap:", "-/+")
        if cells[0].isdecimal():
            self._unit_bytes = self._bare_unit(float(cells[0]))
        sizes = [binary_size(cell, self._unit_bytes or 1) for cell in cells]
        found: dict[str, float] = {
            name: size or 0 for name, size in zip(self._columns, sizes, strict=True)
        }
        if None in sizes:
            return False
        cached = sum(found.pop(name, 0) for name in _CACHES)
        if "available" not in found:
            found["used"] -= cached  # as versions before 3.3.10 count it
        found["cached"] = max(0, cached - found.get("shared", 0))
        self.evidence.host("free").add(self.evidence.when(stamp), **found)
        return True
