"""Reads a table with a header: CSV in any dialect, Grafana's exports, and psrecord's two forms."""

import csv
import re
from collections.abc import Sequence
from functools import cache, partial
from itertools import takewhile

import numpy as np

from memwhy.pasted.errors import ReadError
from memwhy.pasted.parsed import Parsed, Phase, reader
from memwhy.pasted.series.grid import Grid, RawTable, names_owner
from memwhy.pasted.series.meanings import UNITS, meaning_of, words_of
from memwhy.pasted.series.numbers import PLAIN, WITH_UNIT
from memwhy.pasted.series.x_axis import SECONDS, axis_kind, is_timestamp
from memwhy.pasted.text import Block, Line, Text, squeeze

_PSRECORD = re.compile(r"# ?elapsed time cpu \(%\) real \(mb\)", re.IGNORECASE)
# In a table separated by spaces, a space before a unit or inside a date does not end a cell.
_INNER_BLANK = re.compile(
    r"(?i) (?=[(\[])|(?<=\d) (?=[kmgt]i?b\b|[ap]m\b)|(?:(?<=[-/.]\d\d)|(?<=[-/.]\d{4})) (?=\d\d?:)"
)
_QUOTED = re.compile(r'"[^"]*"|\{[^{}]*\}')
# No column's name has a time or a size in it, but a line of a log does.
_FIGURE = re.compile(r"\d:\d\d\b(?!\d)|[ =:']\d[\d.]* ?[kmg]i?b?\b|[=:] ?\d+\.\d+$", re.IGNORECASE)
_SUMMARY = re.compile(r"\W*(grand )?(total|sum|average|mean|max|min)\b|[,;| :-]*$", re.IGNORECASE)
MAX_HEADER_CHARS = 1 << 20
# More words than this, with only blanks between them, are a sentence.
MAX_HEADER_WORDS = 20


def split_rows(lines: Sequence[str], delimiter: str) -> list[list[str]]:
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
    return [[]] if len(lines) == 1 else [split_rows([line], delimiter)[0] for line in lines]


def _is_row(table: RawTable, shape: str) -> bool:
    cells = split_rows([shape], table.delimiter)[0]
    if len(cells) != len(table.names) and (table.delimiter == " " or len(cells) < 2):
        return False
    keys = [cells[at].strip() for at in table.keys if at < len(cells)]
    return any(len(key) < 50 and (WITH_UNIT.fullmatch(key) or is_timestamp(key)) for key in keys)


def _header(line: str, number: int) -> RawTable | None:
    if _PSRECORD.match(squeeze(line)):
        more = ["io"] * 4 if "count" in line.lower() else []
        return RawTable(["time", "cpu", "rss mib", "virtual", *more], " ", number, [0], True)
    bare = _QUOTED.sub("", line[:MAX_HEADER_CHARS].strip(" "))
    delimiter = max(",;\t|", key=bare.count) if re.search(r"[,;\t|]", bare) else " "
    if delimiter == " " and (len(bare.split()) > MAX_HEADER_WORDS or re.search(r"[=:$]", bare)):
        return None
    names = [name.strip() for name in split_rows([line.lstrip("# ")], delimiter)[0]]
    # A dashboard may name its series by numbers, such as addresses.
    has_figures = any(PLAIN.fullmatch(x) or _FIGURE.search(_QUOTED.sub("", x)) for x in names)
    if has_figures and "time" not in map(str.lower, names):
        return None
    words = [words_of(name) for name in names]
    if ["mem", "real"] in words and ["elapsed", "time"] in words:
        names[words.index(["mem", "real"])] = "rss mib"  # psrecord's
    axes = [at for at, name in enumerate(names) if axis_kind(name)]
    others = {at: meaning_of(name) for at, name in enumerate(names) if name and at not in axes}
    sized = [at for at, each in others.items() if each.unit and each.kind != "unknown"]
    # With no time and no step, only a few plain columns can be told from other text.
    is_plain = delimiter != " " or all(at in sized or names_owner(names[at]) for at in others)
    if len(names) < 1 + bool(axes) or not (axes or (sized and is_plain)):
        return None
    is_sure = delimiter != " " and any(each.is_memory or each.unit for each in others.values())
    return RawTable(names, delimiter, number, axes or sized, is_sure)


def _with_units(table: RawTable, line: Line) -> list[str]:
    """Return the column names with units added if `line` is a row of units, and else nothing."""
    units = [cell.strip(" ()[]").lower() for cell in split_rows([line.raw], table.delimiter)[0]]
    known = {*units} & {*UNITS, *SECONDS} if len(units) == len(table.names) else set()
    pairs = zip(table.names, units, strict=True) if known else ()
    return [f"{name} {unit}" if unit in known else name for name, unit in pairs]


def _grid(table: RawTable, text: Text, parsed: Parsed) -> Grid:
    numbers, width = table.lines, len(table.names)
    rows = split_rows([text.lines[n - 1] for n in numbers], table.delimiter)
    named = max(at for at, name in enumerate(table.names, 1) if name)
    for at in np.flatnonzero(np.fromiter(map(len, rows), int, len(rows)) != width).tolist():
        if any(cell.strip() for cell in rows[at][width:]):
            raise ReadError(
                f"this row has {len(rows[at])} cells and the header has {width}. If it has "
                "decimal commas, separate the cells with semicolons.",
                numbers[at],
            )
        if len(rows[at]) < named and at == len(rows) - 1 > 0:
            parsed.skipped.append(numbers.pop())  # it was cut short
            rows.pop()
        else:
            rows[at] += [""] * (width - len(rows[at]))
    return Grid(parsed, table, rows, is_open=numbers[-1] == len(text.lines))


@reader(Phase.TABLE)
def read(block: Block, parsed: Parsed) -> None:
    text, tables, table = block.text, dict[tuple[str, ...], RawTable](), None
    is_row, no_headers = cache(_is_row), set[str]()  # both are keyed by the line's shape
    for line in block:
        shape = text.shapes[line.at]
        if table and line.at not in text.prose and is_row(table, shape):
            shapes = map(text.shapes.__getitem__, range(line.at, block.span.stop))
            end = line.at + len([*takewhile(partial(is_row, table), shapes)])
            table.lines += range(line.number, end + 1)
            text.take(range(line.at, end))
        elif table and not table.lines and (names := _with_units(table, line)):
            table.names = names
        elif shape not in no_headers and (found := _header(line.raw, line.number)):
            below = text.shapes[line.number : min(line.at + 4, block.span.stop)]
            is_sure = line.at == block.header or (found.is_sure and line.at not in text.prose)
            if not (is_sure or any(is_row(found, each) for each in below)):
                continue
            table = tables.setdefault(tuple(found.names), found)
        elif not (table and table.lines and _SUMMARY.match(line.whole)):
            no_headers.add(shape)
            continue
        line.take()
    for table in tables.values():
        if table.lines:
            _grid(table, text, parsed).add()
        elif table.is_sure and any(map(axis_kind, table.names)):
            parsed.add_error("this table has no rows. Export it again.", table.line)
