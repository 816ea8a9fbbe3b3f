"""Reads `jstat -gc`, `-gcold`, `-gcutil` and `-gccause`, from Java 7 on. Its sizes are KiB."""

import re

import numpy as np

from memwhy.model.pasted import SHARE_WHOLE_BYTES
from memwhy.model.series import Array
from memwhy.pasted.parsed import Parsed, Phase, reader
from memwhy.pasted.text import Block, Line
from memwhy.units import KIB

_TYPED = re.compile(
    r"\bjstat\b.* -gc\w*(?: -t| -h ?\d+)* (?:(\d{1,9})\b|\$\(.*\)|[^\s-]\S*)(?: (\d{1,9})(m?s)?\b)?"
)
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


def _add(parsed: Parsed, names: list[str], header: Line, rows: list[Line]) -> None:
    cells = [row.rest.replace(";", " ").replace(",", ".").split()[: len(names)] for row in rows]
    table = np.array([[x if x[0].isdecimal() else "0" for x in row] for row in cells], float)
    columns, typed = dict(zip(names, table.T, strict=True)), header.above(_TYPED)

    def summed(parts: tuple[str, ...]) -> Array:
        return sum((columns[name] for name in parts if name in columns), np.zeros(len(rows)))

    figures, is_share = {name: summed(parts) for name, parts in _COUNTS.items()}, "OU" not in names
    if not is_share:
        figures |= {x: summed(parts) * KIB for x, parts in _SIZES.items() if {*names} & {*parts}}
    elif columns["O"].max() > 100:
        raise header.error("the column O is over 100%. Paste `jstat` with its own header.")
    else:
        figures["old_used"] = SHARE_WHOLE_BYTES / 100 * columns["O"]
        figures["used"] = SHARE_WHOLE_BYTES / 100 * summed(("O", "E"))
    if not {"E", "EU"} & {*names}:
        del figures["collections"]  # or `-gcold` would pass for a heap with no young part
    pid, interval, unit = typed.groups("") if typed else ("", "", "")
    instance = parsed.instance("jstat", (pid, is_share), label=f"the JVM {pid}".strip())
    instance.measure, stamps = "share" if is_share else "heap", [row.when for row in rows]
    if "TIMESTAMP" in columns or (interval and len({*stamps}) <= len(stamps) / 2):
        interval_s = int(interval or 0) / (1 if unit == "s" else 1000)
        times_s = columns.get("TIMESTAMP", np.arange(len(rows), dtype=float) * interval_s)
        instance.series.append((times_s, figures))
        parsed.timeline = [row.number for row in rows], times_s
    else:
        for at, stamp in enumerate(stamps):
            instance.add(stamp, **{name: float(each[at]) for name, each in figures.items()})


@reader(Phase.TOOL, "ygc")
def read(block: Block, parsed: Parsed) -> None:
    names, header, rows = list[str](), None, list[Line]()
    for line in block:
        cells = [x for x in line.rest.upper().replace(";", " ").split() if x not in _CAUSES]
        if "YGC" in cells and "FGC" in cells:
            if not {"OU", "O"} & {*cells}:
                advice = "Use `jstat -gc -t PID 10s`."
                raise line.error(f"this `jstat` does not show the old generation's use. {advice}")
            if header and rows and cells != names:
                _add(parsed, names, header, rows)
            names, header, rows = (names, header, rows) if cells == names else (cells, line, [])
        elif len(cells) >= len(names) > 0 and all(map(_CELL.fullmatch, cells[: len(names)])):
            rows.append(line)
        else:
            continue
        line.take()
    if header and rows:
        _add(parsed, names, header, rows)
