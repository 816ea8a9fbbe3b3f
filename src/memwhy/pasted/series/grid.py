"""Sorts a table's columns into time or step, owner of the row, and sizes, and adds the sizes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from memwhy.model.series import Array
from memwhy.pasted.errors import ReadError
from memwhy.pasted.interleaving import count_streams
from memwhy.pasted.parsed import MAX_PROCESSES, Parsed
from memwhy.pasted.series.choice import add_columns
from memwhy.pasted.series.columns import Metric, are_labels, as_categories, unit_bytes
from memwhy.pasted.series.labels import owner_of, split_metric, without_sums
from memwhy.pasted.series.meanings import UNITS, meaning_of, words_of
from memwhy.pasted.series.numbers import SAMPLED_CELLS, TWO_WAYS, WITH_UNIT, RawCells, decimal_mark
from memwhy.pasted.series.x_axis import axis_kind, choose_axis

Rows = NDArray[np.intp] | slice
_NAMED_BY_CELL = {"name", "label", "process", "series", "metric", "pod", "container", "service"}
_NAMED_BY_CELL |= {"command", "host", "hostname", "instance"}
_WHO = {"rank", "pid", "proc", "worker", "node", "gpu", "device", *_NAMED_BY_CELL}
_LONG = re.compile(r"\d[\d,.' ]{6}\d")
_SMALL = ("kb", "kib", "mb", "mib")
MIN_LIKELY_MIB = 32
# Sizes at one time that differ by more than this factor belong to different processes.
MAX_SPREAD = 1.2
# Key columns identify the rows if, with the time, they make this share of the rows distinct.
DISTINCT_SHARE = 0.9


def names_owner(name: str) -> bool:
    words = {*words_of(name)} - {"id", "index", "local"}
    return bool(words) and words <= _WHO


def _refuse_mixed(column: Metric) -> None:
    """Refuse interleaved processes: in one series, the lowest would hide the others' growth."""
    coords, sizes = column.coords, column.figures
    if coords is not None and np.count_nonzero(np.diff(coords)) < len(coords) / 2:
        count = count_streams(sizes)
        if count > 1 and sizes[-count:].max() > MAX_SPREAD * sizes[-count:].min():
            raise ReadError(
                f"{count} sizes share each time, and no column says whose they are. Add one, "
                "such as `pid` or `rank`.",
                column.line,
            )


@dataclass(eq=False)
class RawTable:
    names: list[str]
    delimiter: str
    line: int
    keys: list[int]  # a row has a number or a time in one of these columns
    is_sure: bool  # whether the header alone shows that it is about memory
    lines: list[int] = field(default_factory=list)  # the numbers of its rows


class Grid:
    """A table's cells, by column. `is_open` means that the file ends without a newline."""

    def __init__(self, parsed: Parsed, table: RawTable, rows: list[list[str]], is_open: bool):
        names, lines = table.names, table.lines

        @cache
        def mark() -> str | None:
            cells = [*filter(WITH_UNIT.fullmatch, chain.from_iterable(rows[:SAMPLED_CELLS]))]
            is_european = table.delimiter == ";" and any("," in cell for cell in cells)
            return decimal_mark(cells) or ("," if is_european else None)

        self._evidence, self._table, self._is_open = parsed, table, is_open
        self._cells = [
            RawCells(name, [*map(itemgetter(at), rows)], lines, mark, parsed.hints.decimal)
            for at, name in enumerate(names)
            if name
        ]
        self._figures = cache(self._read)
        # On a dashboard, `worker` and `batch` may be services, with sizes below them.
        has_sizes = any(meaning_of(x).is_memory or words_of(x) == ["value"] for x in names)
        is_chart = any(axis_kind(name) == "time" for name in names) and not has_sizes
        long = {x for x in self._cells if _LONG.match(max(x.texts[:SAMPLED_CELLS], key=len))}
        free = [x for x in self._cells if (x.unit or "").lower() not in UNITS]
        free = [x for x in free if axis_kind(x.name) == "time" or not (is_chart and x in long)]
        self._axes = {cells: kind for cells in free if (kind := axis_kind(cells.name))}
        self._who = [cells for cells in free if names_owner(cells.name)]
        self._others = [c for c in self._cells if c not in self._axes and c not in self._who]

    def _x_axis(self) -> tuple[Array | None, bool]:
        axes = {cells: (kind, cells) for cells, kind in self._axes.items()}
        date = next((cells for cells in axes if words_of(cells.name) == ["date"]), None)
        clock = next((cells for cells in axes if re.match(r"\d\d?:\d\d", cells.texts[0])), None)
        if date and clock and date is not clock:
            joined = [*map(" ".join, zip(date.texts, clock.texts, strict=True))]
            axes[clock] = "time", replace(clock, texts=joined)
            del axes[date]
        return choose_axis([*axes.values()], self._evidence)

    def _keys(self, coords: Array | None) -> list[RawCells]:
        """Return the columns that identify each row's process."""
        if coords is None:
            return self._who
        count = min(len(coords), 50 * SAMPLED_CELLS)

        def are_distinct(keys: list[RawCells]) -> bool:
            rows = zip(coords[:count].tolist(), *(key.texts for key in keys), strict=False)
            return len({*rows}) > DISTINCT_SHARE * count

        def repeats(cells: RawCells) -> bool:
            return len({*cells.texts[:count]}) <= count / 2

        if count > 3 and are_distinct([]):
            return [*filter(repeats, self._who)]  # a name that is unique to each row is a remark
        if are_distinct(self._who):
            return self._who
        # Where several rows have one time, a column of any name may say whose each is.
        for cells in self._others:
            is_plain = meaning_of(cells.name).kind == "unknown" and not cells.unit
            if is_plain and repeats(cells) and are_distinct([*self._who, cells]):
                return [*self._who, cells]
        return self._who

    def _groups(self, keys: list[RawCells]) -> Iterator[tuple[dict[str, str], Rows]]:
        if not keys:
            yield {}, slice(None)
            return
        texts = keys[0].texts
        if keys[1:]:
            texts = [*map("\0".join, zip(*(key.texts for key in keys), strict=True))]
        numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        if len(numbers) > MAX_PROCESSES:
            raise ReadError(f"there are over {MAX_PROCESSES:,} processes. Keep only the job's.")
        codes = np.fromiter(map(numbers.__getitem__, texts), int, len(texts))
        parts = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
        words = [words_of(key.name) for key in keys]
        names = [min({*each} & {"pid", "gpu", "rank"} or each[:1], default="") for each in words]
        for text, rows in zip(numbers, parts, strict=True):
            values = (re.sub(r"^(\d+)\.0$", r"\1", each.strip()) for each in text.split("\0"))
            yield dict(zip(names, values, strict=False)), rows

    def _read(self, cells: RawCells) -> Array:
        unit = meaning_of(cells.name).unit
        numbers = cells.read(unit in ("b", "bytes"), partial(unit_bytes, parsed=self._evidence))
        # In a table separated by semicolons, 3.320 MiB more likely has a thousands separator.
        is_unsure = self._table.delimiter == ";" and not self._evidence.hints.decimal
        is_small = is_unsure and unit in _SMALL and not (numbers >= MIN_LIKELY_MIB).any()
        if is_small and all(re.fullmatch(r"[1-9]\d?\.\d{3}", text) for text in cells.texts):
            raise cells.error(cells.texts[0], TWO_WAYS)
        is_last = self._is_open and cells is self._cells[-1] and len(numbers) > 2
        if is_last and numbers[-1] < numbers[:-1].min() / 5:
            numbers[-1] = np.nan  # the file ends inside a number
        # An empty cell is a series that was not there then, as in a dashboard's export.
        gaps = np.flatnonzero(np.isnan(numbers)).tolist()
        odd = (at for at in gaps if cells.texts[at].strip() not in ("", "null", "undefined"))
        self._evidence.skipped += [self._table.lines[at] for at in odd]
        return numbers

    def _column(self, cells: RawCells, who: dict[str, str], rows: Rows, at: Array | None) -> Metric:
        name, who, unit = cells.name, dict(who), cells.unit
        # Grafana's long form has each series' name in a column.
        series = next((key for key in ("series", "metric") if key in who), None)
        if series and meaning_of(name).kind == "unknown":
            name = f"{who.pop(series)} {meaning_of(name).unit or ''}".strip()
        name, labels = split_metric(name)
        meaning = meaning_of(name)
        if unit and unit.lower() not in UNITS:
            meaning = replace(meaning, kind="other", is_total=False)
        if "gpu" in who or (meaning.gpu is not None and "device" in who):
            meaning = replace(meaning, gpu=who.pop("gpu" if "gpu" in who else "device"))
        pid = int(who["pid"]) if re.fullmatch(r"\d{1,9}", who.get("pid", "")) else 0
        parts = [
            value if key in _NAMED_BY_CELL and not value.isdecimal() else f"{key} {value}"
            for key, value in who.items()
            if key != "pid" or len(who) == 1
        ]
        label = " ".join(filter(None, [*parts, owner_of(labels)]))
        own, line = None if at is None else at[rows], self._table.line
        rest = own, line, unit, label, pid, labels
        return Metric(name, meaning, lambda: self._figures(cells)[rows], *rest)

    def add(self) -> None:
        coords, in_steps = self._x_axis()
        keys = self._keys(coords)
        groups = [*self._groups(keys)]
        if coords is not None:
            lines = np.array(self._table.lines)[groups[0][1]].tolist()
            self._evidence.timeline = lines, coords[groups[0][1]]
        sized = [cells for cells in self._others if cells not in keys]
        columns = without_sums(self._column(x, *group, coords) for group in groups for x in sized)
        if chosen := columns and add_columns(self._evidence, "table", columns, in_steps):
            _refuse_mixed(chosen[0])
            names = [c for c in self._others if coords is None and not keys and are_labels(c.texts)]
            if names and len(chosen) == 1:
                as_categories(self._evidence, names[0].texts)
            return
        is_share = any(each.unit == "%" or "percent" in words_of(each.name) for each in columns)
        unknown = "no column is known to be memory in use. Name one with `--column` and `--unit`."
        shares = "this table has percentages and no sizes. Export the memory in bytes."
        self._evidence.add_error(shares if is_share else unknown, self._table.line)
