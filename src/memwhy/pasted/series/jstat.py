"""`jstat -gc`, `-gcold`, `-gcutil` and `-gccause`, from Java 7 on. Sizes are KiB."""

import re

import numpy as np

from memwhy.model.pasted import SHARE_WHOLE_BYTES
from memwhy.model.series import Array
from memwhy.pasted.evidence import Reader
from memwhy.pasted.unclear import Unclear
from memwhy.units import KIB

_TYPED = re.compile(
    r"\bjstat\b.* -gc\w*(?: -t| -h ?\d+)* (\d{1,9}|\$?\(.*\)|\S+) (\d{1,9})(m?s)?\b"
)
_TYPED_PID = re.compile(r"\bjstat\b.* -gc\w*(?: -t| -h ?\d+)* (\d{1,9})\b")
_CELL = re.compile(r"\d{1,16}(?:[.,]\d+)?|-|\?")
_CAUSES = ("LGCC", "GCC")
# Each of the model's columns is a sum of these. PU is Java 7's, before the metaspace.
_SIZES = {
    "used": ("S0U", "S1U", "EU", "OU"),
    "old_used": ("OU",),
    "survivors": ("S0U", "S1U"),
    "committed": ("S0C", "S1C", "EC", "OC"),
    "metaspace": ("MU", "PU"),
}
_COUNTS = {"collections": ("YGC", "FGC", "CGC"), "full_collections": ("FGC",)}


class Jstat(Reader):
    cues = ("ygc",)

    def begin(self) -> None:
        self._names: list[str] = []
        self._rows: list[list[str]] = []
        self._stamps: list[int | None] = []
        self._pid, self._interval_s = 0, 0.0

    def _take_header(self, names: list[str]) -> None:
        if not {"OU", "O"} & {*names}:
            self.evidence.doubt(
                "this `jstat` does not show the old generation's use. Use `jstat -gc -t PID 10s`.",
                self.text.line_number,
            )
            names = []
        pid = self.text.typed(_TYPED_PID)
        if names != self._names or (pid and int(pid[1]) != self._pid):
            self.end()
        self._names, self._pid = names, int(pid[1]) if pid else self._pid
        if typed := self.text.typed(_TYPED):
            self._interval_s = int(typed[2]) / (1 if typed[3] == "s" else 1000)

    def take(self, line: str) -> bool:
        stamp, line = self.evidence.unstamped(line)
        cells = line.replace(";", " ").split()
        names = [name for name in map(str.upper, cells) if name not in _CAUSES]
        if "YGC" in names and "FGC" in names:
            self._take_header(names)
            return True
        cells = cells[: len(self._names)]
        if not self._names or len(cells) < len(self._names) or not all(map(_CELL.fullmatch, cells)):
            return False
        self._rows.append(
            [cell.replace(",", ".") if cell[0].isdecimal() else "0" for cell in cells]
        )
        self._stamps.append(self.evidence.when(stamp))
        return True

    def end(self) -> None:
        rows, stamps, self._rows, self._stamps = self._rows, self._stamps, [], []
        if not rows:
            return
        columns = dict(zip(self._names, np.array(rows, float).T, strict=True))

        def summed(names: tuple[str, ...]) -> Array:
            return sum((columns[name] for name in names if name in columns), np.zeros(len(rows)))

        figures = {name: summed(parts) for name, parts in _COUNTS.items()}
        is_share = "OU" not in columns
        if is_share:
            if columns["O"].max() > 100:
                raise Unclear("the column O is over 100%. Paste `jstat` with its own header.")
            percent_bytes = SHARE_WHOLE_BYTES / 100
            figures["old_used"] = percent_bytes * columns["O"]
            figures["used"] = percent_bytes * summed(("O", "E"))
        else:
            figures |= {
                name: summed(parts) * KIB
                for name, parts in _SIZES.items()
                if columns.keys() & {*parts}
            }
        if not {"E", "EU"} & columns.keys():
            del figures["collections"]  # or `-gcold` would pass for a heap with no young part
        label = f"the JVM {self._pid}" if self._pid else "the JVM"
        instance = self.evidence.instance("jstat", (self._pid, is_share), label=label)
        instance.measure = "share" if is_share else "heap"
        if "TIMESTAMP" in columns:
            instance.runs.append((columns["TIMESTAMP"], figures))
        elif self._interval_s and len({*stamps}) <= len(stamps) / 2:
            instance.runs.append((np.arange(len(rows), dtype=float) * self._interval_s, figures))
        else:
            for at, stamp in enumerate(stamps):
                instance.add(stamp, **{name: float(each[at]) for name, each in figures.items()})
