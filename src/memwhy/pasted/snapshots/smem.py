"""`smem`, by process, with any columns. Its PSS makes the total a true one."""

import re

from memwhy.pasted.evidence import Reader
from memwhy.pasted.snapshots.ps import add_row
from memwhy.pasted.unclear import Unclear

_SIZE = r"(?P<{}>\d+(?:[.,]\d+)?[kmgt%]?|N/A)"
_CELLS = {name.upper(): _SIZE.format(name) for name in ("swap", "uss", "pss", "rss", "vss")}
_CELLS |= {"PID": r"(?P<pid>\d{1,9})", "USER": r"(?P<user>\S+)", "MAPS": r"\d+", "COUNT": r"\d+"}
_CELLS |= {"COMMAND": r"(?P<command>.*?)", "NAME": r"(?P<name>.*?)"}
_RULE = re.compile(r"-{10,}")


class Smem(Reader):
    cues = ("pss", "uss")

    def begin(self) -> None:
        self._row: re.Pattern[str] | None = None
        self._is_totals = False

    def take(self, line: str) -> bool:
        stamp, line = self.evidence.unstamped(line)
        words = line.upper().split()
        is_header = {*words} <= _CELLS.keys() and len({*words}) == len(words) > 1
        if is_header and {"PSS", "USS"} & {*words}:
            self._row = re.compile(" ".join(map(_CELLS.__getitem__, words)), re.IGNORECASE)
            self._is_totals = False
            return True
        if not self._row:
            return False
        if _RULE.fullmatch(line) or self._is_totals:
            self._is_totals = not self._is_totals  # with -t, a rule and then the sums
            return True
        if not (match := self._row.fullmatch(line)):
            return False
        row = match.groupdict()
        if "%" in row.get("pss", row.get("uss", "")):
            raise Unclear("this `smem` shows shares of memory, and no sizes. Run it without -p.")
        row["command"] = row.get("command") or row.get("name") or ""
        self.evidence.when(stamp)
        instance = add_row(self.evidence, "smem", row, 0 if "pid" in row else self.text.at)
        if instance and not (row["command"] or "pid" in row) and "user" in row:
            instance.label = f"user {row['user']}"
        return True
