"""`top` and `htop`. With `-H`, and in `htop`, each thread has a row with its process's sizes."""

import re

from memwhy.pasted.evidence import Reader
from memwhy.pasted.sizes import binary_size
from memwhy.pasted.snapshots.ps import add_row, row_pattern
from memwhy.units import MIB

_FRAME = re.compile(r"top - (\d\d:\d\d:\d\d)", re.IGNORECASE)
_COUNTS = re.compile(r"(tasks|threads) ?: ?\d+ total|%?cpu\S{0,5} ?:", re.IGNORECASE)
_SUMMARY = re.compile(r"(?:([kmgt]i)b )?(mem|swap) ?:(.*(?:total|used).*)", re.IGNORECASE)
_FIGURE = re.compile(r"(\d+(?:[.,]\d+)?)k?[ +](total|free|used|buff/cache|avail)", re.IGNORECASE)
_TYPED = re.compile(r"\btop\b.* -[a-z]*H")
_HOST_NAMES = {"buff/cache": "cached", "avail": "available"}
_USUAL_COLUMNS = "PID USER PR NI VSZ RSS SHR S %CPU %MEM TIME COMMAND"
_COLUMNS = {"RES": "RSS", "VIRT": "VSZ"}
# Idle workers that were forked alike can have the very same sizes, but not when this large.
LEAST_THREADED_BYTES = 256 * MIB
# `top` reads one thread after another, while their process may change by about this much.
THREAD_SPREAD = 0.02


class Top(Reader):
    cues = (" res ", "top - ", "b mem", ":00.00 ")

    def begin(self) -> None:
        self._row = row_pattern(_USUAL_COLUMNS.split())
        self._host: dict[str, float] = {}
        self._listed: str | None = None  # tasks or threads, if the text says
        self._rows: dict[str, dict[str, str]] = {}  # of this frame, by id
        self._leaders: dict[str, dict[str, str]] = {}  # by each of their threads' ids

    def _take_summary(self, unit: str, is_memory: bool, rest: str) -> None:
        if is_memory:
            self._host = self.evidence.host("top").add(self.evidence.now)
        for number, word in _FIGURE.findall(rest.lower()):
            if is_memory or word == "avail":
                self._host[_HOST_NAMES.get(word, word)] = binary_size(number + unit) or 0

    def _families(self, rows: list[dict[str, str]]) -> list[list[dict[str, str]]]:
        """The rows of each process."""
        total_bytes = self._host.get("total", 0)
        families: dict[object, list[dict[str, str]]] = {}
        for row in rows:
            size_bytes = binary_size(row["rss"]) or 0
            key: object = row.get("tgid") or row["pid"]
            if "tgid" not in row and self._listed == "threads":
                key = row.get("virtual") or row["rss"]
                first_bytes = binary_size(families.get(key, [row])[0]["rss"]) or 0
                if abs(size_bytes - first_bytes) > THREAD_SPREAD * first_bytes:
                    key = key, row["rss"]
            elif "tgid" not in row and size_bytes >= LEAST_THREADED_BYTES:
                key = row.get("virtual"), row["rss"], row.get("shr")
            families.setdefault(key, []).append(row)
        if self._listed == "threads":
            return [*families.values()]
        found = []
        for family in families.values():
            summed_bytes = len(family) * (binary_size(family[0]["rss"]) or 0)
            if self._listed == "tasks" and not 0 < total_bytes < summed_bytes:
                found += [[row] for row in family]  # an old `top -H` says "Tasks" too
                continue
            found.append(family)
            if len(family) > 1 and "tgid" not in family[0]:
                self.evidence.assume(
                    "Rows with the very same sizes were read as threads of one process.",
                    "`ps aux` lists only processes.",
                )
        return found

    def end(self) -> None:
        rows, self._rows = [*self._rows.values()], {}
        for family in self._families(rows):
            leader = first = min(family, key=lambda row: int(row["pid"]))
            if self._listed == "threads" or len(family) > 1:
                # The busiest threads are shown, and those change from frame to frame.
                known = (self._leaders[row["pid"]] for row in family if row["pid"] in self._leaders)
                leader = next(known, first | {"pid": first.get("tgid") or first["pid"]})
                self._leaders |= {row["pid"]: leader for row in family}
            row = first | {"pid": leader["pid"], "command": leader["command"]}
            add_row(self.evidence, "top", row, self.text.line_number)

    def take(self, line: str) -> bool:
        stamp, rest = self.evidence.unstamped(line)
        if row := self._row.fullmatch(rest):
            if row["pid"] in self._rows:  # `grep` has left out the lines between frames
                self.end()
            if stamp:
                self.end()
                self.evidence.stamp(stamp)
            self._rows[row["pid"]] = row.groupdict()
            return True
        if self._rows:
            self.end()
        words = line.upper().replace("△", " ").replace("▽", " ").split()
        if frame := _FRAME.match(line):
            self.evidence.stamp(frame[1])
        elif counts := _COUNTS.match(line):
            self._listed = counts[1].lower() if counts[1] else self._listed
        elif summary := _SUMMARY.match(line):
            self._take_summary(summary[1] or "k", summary[2].lower() == "mem", summary[3])
        elif {"PID", "RES", "COMMAND"} <= set(words):
            self._row = row_pattern([_COLUMNS.get(word, word) for word in words])
            self._listed = "threads" if self.text.typed(_TYPED) else self._listed
        else:
            return False
        return True
