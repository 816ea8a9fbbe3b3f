"""A series with a header: CSV in any dialect, Grafana's exports, and psrecord's two forms."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain

import numpy as np

from memwhy.pasted.evidence import Reader
from memwhy.pasted.series.grid import Grid, is_who
from memwhy.pasted.series.meanings import UNITS, meaning_of, words_of
from memwhy.pasted.series.numbers import WITH_UNIT, is_number
from memwhy.pasted.series.places import SECONDS, axis_kind, is_written
from memwhy.pasted.unclear import Unclear

_PSRECORD = re.compile(r"# ?elapsed time cpu \(%\) real \(mb\)", re.IGNORECASE)
# Where blanks part the cells, these are no such blanks: before a unit, and inside a date.
_INNER_BLANK = re.compile(
    r" (?=[(\[])|(?<=\d) (?=[kmgt]i?b\b|[ap]m\b)|(?:(?<=[-/.]\d\d)|(?<=[-/.]\d{4})) (?=\d\d?:)",
    re.IGNORECASE,
)
_QUOTED = re.compile(r'"[^"]*"|\{[^{}]*\}')
# No column's name has a time or a size in it, but a line of a log does.
_FIGURE = re.compile(r"\d:\d\d\b(?!\d)|[ =:]\d[\d.]* ?[kmg]i?b?\b|[=:] ?\d+\.\d+$", re.IGNORECASE)
_SUMMARY = re.compile(r"\W*(grand )?(total|sum|average|mean|max|min)\b|[,;| :-]*$", re.IGNORECASE)
MAX_HEADER_CHARS = 1 << 20
# More words than this, with only blanks between them, are a sentence.
MOST_WORDS = 20


def _rows(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    if delimiter == " ":
        joined = _INNER_BLANK.sub("\0", "\n".join(lines))
        if "\0" not in joined:
            return [*map(str.split, lines)]
        return [[cell.replace("\0", " ") for cell in line.split()] for line in joined.split("\n")]
    try:
        rows = [*csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
    except csv.Error:
        rows = []
    if len(rows) == len(lines):
        return rows
    # A quote that is never closed must not swallow the lines after it.
    return [[]] if len(lines) == 1 else [_rows([line], delimiter)[0] for line in lines]


@dataclass(eq=False)
class _Table:
    names: list[str]
    delimiter: str
    line: int
    keys: list[int]  # a row has a number or a time in one of these columns
    is_sure: bool  # whether the header alone shows that it is about memory
    runs: list[range] = field(default_factory=list)

    def is_row(self, shape: str) -> bool:
        cells = _rows([shape], self.delimiter)[0]
        if len(cells) != len(self.names) and (self.delimiter == " " or len(cells) < 2):
            return False
        keys = [cells[at].strip() for at in self.keys if at < len(cells)]
        return any(len(key) < 50 and (WITH_UNIT.fullmatch(key) or is_written(key)) for key in keys)


def _header(line: str, number: int) -> _Table | None:
    if _PSRECORD.match(" ".join(line.split())):
        more = ["io"] * 4 * ("count" in line.lower())
        return _Table(["time", "cpu", "rss mib", "virtual", *more], " ", number, [0], True)
    bare = _QUOTED.sub("", line.strip(" "))
    delimiter = max(",;\t|", key=bare.count) if re.search(r"[,;\t|]", bare) else " "
    if delimiter == " " and (len(bare.split()) > MOST_WORDS or re.search(r"[=:$]", bare)):
        return None
    names = [name.strip() for name in _rows([line.lstrip("# ")], delimiter)[0]]
    # A dashboard may name its series by numbers, such as addresses.
    if "time" not in map(str.lower, names) and any(
        is_number(name) or _FIGURE.search(_QUOTED.sub("", name)) for name in names
    ):
        return None
    words = [words_of(name) for name in names]
    if ["mem", "real"] in words and ["elapsed", "time"] in words:
        names[words.index(["mem", "real"])] = "rss mib"  # psrecord's
    axes = [at for at, name in enumerate(names) if axis_kind(name)]
    others = {at: meaning_of(name) for at, name in enumerate(names) if name and at not in axes}
    sized = [at for at, each in others.items() if each.unit and each.kind != "unknown"]
    # With no time and no step, only a few plain columns can be told from other text.
    is_plain = delimiter != " " or all(at in sized or is_who(names[at]) for at in others)
    if len(names) < 1 + bool(axes) or not (axes or (sized and is_plain)):
        return None
    is_sure = delimiter != " " and any(each.is_memory or each.unit for each in others.values())
    return _Table(names, delimiter, number, axes or sized, is_sure)


class Table(Reader):
    def begin(self) -> None:
        self._tables: dict[tuple[str, ...], _Table] = {}
        self._table: _Table | None = None
        self._is_row = cache(_Table.is_row)
        self._no_headers: set[str] = set()  # shapes

    def _take_units(self, table: _Table) -> bool:
        """A spreadsheet may have a row of units below the names."""
        (row,) = _rows([self.text.line], table.delimiter)
        units = [cell.strip(" ()[]").lower() for cell in row]
        if len(units) != len(table.names) or not {*units} & {*UNITS, *SECONDS}:
            return False
        table.names = [
            f"{name} {unit}" if unit in UNITS or unit in SECONDS else name
            for name, unit in zip(table.names, units, strict=True)
        ]
        return True

    def _take_header(self) -> bool:
        text = self.text
        shape = text.shapes[text.at]
        if shape in self._no_headers or len(shape) > MAX_HEADER_CHARS:
            return False
        if not (found := _header(text.line, text.line_number)):
            self._no_headers.add(shape)
            return False
        if not (found.is_sure or any(map(found.is_row, text.shapes[text.at + 1 : text.at + 4]))):
            return False
        self._table = self._tables.setdefault(tuple(found.names), found)
        return True

    def take(self, line: str) -> bool:
        table = self._table
        if table and (run := self.text.take_while(partial(self._is_row, table))):
            table.runs.append(run)
            return True
        if table and not table.runs and self._take_units(table):
            return True
        return self._take_header() or bool(table and table.runs and _SUMMARY.match(line))

    def _grid(self, table: _Table) -> Grid:
        lines = [*chain.from_iterable(self.text.lines[run.start : run.stop] for run in table.runs)]
        numbers = [*chain.from_iterable(range(run.start + 1, run.stop + 1) for run in table.runs)]
        rows, width = _rows(lines, table.delimiter), len(table.names)
        named = max(at for at, name in enumerate(table.names, 1) if name)
        for at in np.flatnonzero(np.fromiter(map(len, rows), int, len(rows)) != width).tolist():
            if any(cell.strip() for cell in rows[at][width:]):
                raise Unclear(
                    f"this row has {len(rows[at])} cells and the header has {width}. If it has "
                    "decimal commas, separate the cells with semicolons.",
                    numbers[at],
                )
            if len(rows[at]) < named and at == len(rows) - 1 > 0:
                self.evidence.skipped.append(numbers.pop())  # it was cut short
                rows.pop()
            else:
                rows[at] += [""] * (width - len(rows[at]))
        is_open = numbers[-1] == len(self.text.lines)
        return Grid(self.evidence, table.names, rows, numbers, table.delimiter == ";", is_open)

    def end(self) -> None:
        for table in self._tables.values():
            if table.runs:
                self._grid(table).add(table.line)
            elif table.is_sure and any(map(axis_kind, table.names)):
                self.evidence.doubt("this table has no rows. Export it again.", table.line)
