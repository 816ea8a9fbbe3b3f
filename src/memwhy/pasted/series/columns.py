"""Chooses, of the columns of a table, a log or a query, those that show memory, and adds them."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from memwhy.model.series import Array
from memwhy.pasted.evidence import Evidence, Track
from memwhy.pasted.series.meanings import UNITS, Meaning, is_peak, words_of
from memwhy.pasted.sizes import MOST_BYTES
from memwhy.pasted.unclear import Unclear
from memwhy.units import MIB, format_size

# Bare figures from here up are bytes: as KiB they would be 64 GiB. A dashboard's are bytes sooner.
LEAST_BARE_BYTES, LEAST_CHARTED_BYTES = 64 * MIB, 4 * MIB
PAGE_BYTES = 4096
SHOWN_NAMES = 3


@dataclass(eq=False)
class Column:
    """`load` gives the figures, and whether they are bytes already. It is put off, as most columns
    of a file are of no use, and may hold anything."""

    name: str
    meaning: Meaning
    load: Callable[[], tuple[Array, bool]]
    places: Array | None
    line: int
    unit: str | None = None  # that of its cells, if they have one
    who: str = ""  # from outside its name, such as a row's rank
    pid: int = 0

    @cached_property
    def figures(self) -> tuple[Array, bool]:
        return self.load()

    @property
    def has_unit(self) -> bool:
        return bool(self.unit or self.meaning.unit)


def unit_bytes(unit: str, evidence: Evidence) -> int | None:
    """`--unit MiB` also says that a file's MB and GB are binary."""
    size_bytes, given = UNITS.get(unit.lower()), evidence.hints.unit_bytes
    if size_bytes and size_bytes % 1000 == 0 and given and given % 1024 == 0:
        return UNITS[unit[0].lower()]
    return size_bytes


def _quoted(columns: Iterable[Column]) -> str:
    names = [*dict.fromkeys(f"`{column.name[:60]}`" for column in columns)]
    more = f" and {len(names) - SHOWN_NAMES:,} more" * (len(names) > SHOWN_NAMES)
    return ", ".join(names[:SHOWN_NAMES]) + more


def is_asked(name: str, evidence: Evidence) -> bool:
    return any(words_of(each) == words_of(name) for each in evidence.hints.columns)


def _as_told(column: Column, evidence: Evidence, is_named: bool) -> Column:
    told, meaning = evidence.hints.meaning, column.meaning
    if is_named and meaning.kind not in ("used", "available"):
        meaning = replace(meaning, kind="used")
    if told and meaning.kind in ("used", "available", "unknown"):
        meaning = replace(
            meaning,
            kind="available" if told == "available" else "used",
            gpu=meaning.gpu or "" if told == "gpu" else None if told == "used" else meaning.gpu,
            is_free=False,
        )
    column.meaning = meaning
    return column


def _is_charted(column: Column) -> bool:
    try:
        return bool(np.nanmax(column.figures[0], initial=0) >= LEAST_CHARTED_BYTES / 4)
    except Unclear:
        return False


def _levels(columns: list[Column], evidence: Evidence) -> list[Column]:
    """Those that may show use. On a dashboard each is named only for its pod or its service."""
    named = [each for each in columns if each.meaning.kind in ("used", "available")]
    unnamed = [each for each in columns if each.meaning.kind == "unknown"]
    is_plain = any(not each.meaning.owner and not each.meaning.is_total for each in named)
    if any(each.meaning.owner for each in unnamed) and not is_plain:
        # Beside services, `cache` is one more, and `Total` is their sum.
        unnamed = [each for each in unnamed if not each.meaning.is_total]
        named = [each for each in named if not each.meaning.is_total]
        for each in columns:
            if each.name.lower() in ("cache", "storage", "shared", "buffer", "io", "read", "write"):
                each.meaning = replace(each.meaning, kind="unknown", owner=each.name)
                unnamed.append(each)
    sized = [each for each in unnamed if each.has_unit]
    if is_plain or (named and not any(each.unit for each in sized) and named[0].meaning.unit):
        if left := [each for each in sized if not each.meaning.is_total]:
            evidence.assume(f"Left out, as no memory: {_quoted(left)}.", "`--column` chooses.")
        return named
    if sized or any(each.has_unit for each in named):
        return named + sized
    is_told = evidence.hints.unit_bytes is not None
    return named + [each for each in unnamed if is_told or _is_charted(each)]


def _bare_unit(columns: list[Column], evidence: Evidence) -> int:
    figures = np.concatenate([each.figures[0] for each in columns])
    figures = figures[figures > 0]
    is_charted = all(each.meaning.kind == "unknown" or each.who for each in columns)
    least = (
        LEAST_CHARTED_BYTES if is_charted or not (figures % PAGE_BYTES).any() else LEAST_BARE_BYTES
    )
    if len(figures) and figures.max() < least:
        raise Unclear(
            f"{_quoted(columns)} has no unit. Say which it is, as with `--unit MiB`.",
            columns[0].line,
        )
    evidence.assume(
        f"No unit is given for {_quoted(columns)}, so the figures were read as bytes of memory.",
        "If they are not, say what they are, as with `--unit KiB`.",
    )
    return 1


class _Adder:
    def __init__(
        self, evidence: Evidence, source: str, chosen: list[Column], in_steps: bool
    ) -> None:
        self._evidence, self._source, self._in_steps = evidence, source, in_steps
        bare = [each for each in chosen if not each.has_unit]
        self._bare_bytes = evidence.hints.unit_bytes or (
            _bare_unit(bare, evidence) if bare else None
        )
        decimal = [
            each
            for each in chosen
            if UNITS.get((each.unit or each.meaning.unit or "").lower(), 1) % 1000 == 0
        ]
        if decimal and not evidence.hints.unit_bytes:
            evidence.assume(
                "MB and GB were read as powers of 1,000.",
                "If the program divides by 1,024, add `--unit MiB`.",
            )

    def sizes(self, column: Column) -> Array:
        numbers, is_bytes = column.figures
        named = column.meaning.unit and unit_bytes(column.meaning.unit, self._evidence)
        sizes = numbers * (1 if is_bytes else named or self._bare_bytes or np.nan)
        return np.where(sizes < MOST_BYTES, sizes, np.nan)

    def _limit(self, columns: Sequence[Column]) -> int | None:
        """The last one, as a limit may have been raised."""
        for column in columns:
            sizes = self.sizes(column)
            if len(known := sizes[sizes > 0]):
                return int(known[-1])
        return None

    def _put(self, track: Track, column: Column, kept: Array, figures: dict[str, Array]) -> None:
        is_kept = kept > 0
        if column.places is not None:
            is_kept &= ~np.isnan(column.places)
        if is_kept.any():
            track.in_steps = self._in_steps
            places = None if column.places is None else column.places[is_kept]
            track.runs.append((places, {name: each[is_kept] for name, each in figures.items()}))

    def _use(self, column: Column, total_bytes: int | None) -> Array:
        sizes, meaning = self.sizes(column), column.meaning
        if is_peak(meaning):
            self._evidence.assume(
                f"{_quoted([column])} is a peak, which cannot fall, and was read as memory in use.",
                "Log the current size to tell a leak from ever larger bursts.",
            )
        if meaning.kind != "available":
            return sizes
        top = total_bytes or np.nanmax(sizes, initial=0)
        reading = (
            f"{_quoted([column])} was read as memory that is left, so its fall is a rise in use"
        )
        if not total_bytes:
            reading += f", counted from its highest, {format_size(top)}"
        self._evidence.assume(
            f"{reading}.",
            "Free memory also falls as files are cached, which is no leak: MemAvailable does not."
            if meaning.is_free and meaning.gpu is None
            else "If it is memory in use, add `--meaning used`.",
        )
        return (top - sizes).clip(min=0)

    def add(self, label: str, own: list[Column], limits: list[Column]) -> None:
        column, evidence = own[0], self._evidence
        meaning, limit_bytes = column.meaning, self._limit(limits)
        sizes = self._use(column, limit_bytes)
        if np.isnan(sizes).all() or (meaning.kind != "available" and not np.nanmax(sizes)):
            return
        if meaning.gpu is not None:
            name = f"GPU {meaning.gpu or 0}" if meaning.gpu or not label else f"GPU of {label}"
            device = evidence.gpu(f"{name} of {label}" if meaning.gpu and label else name)
            device.name, device.total_bytes = "GPU", limit_bytes
            self._put(device, column, sizes + 1, {"used": sizes})
            return
        is_hosts = meaning.kind == "available" or any(each.meaning.is_total for each in limits[:1])
        label = label or "the host" * is_hosts
        instance = evidence.instance(
            self._source, (label, column.pid), column.pid, "", label or None
        )
        figures = {"rss": sizes}
        for each in own:
            if each.meaning.measure in ("PSS", "USS") and len(more := self.sizes(each)) == len(
                sizes
            ):
                figures[each.meaning.measure.lower()] = np.where(more > 0, more, sizes)
        instance.measure = "use" if is_hosts else meaning.measure
        if meaning.kind == "available" and not limit_bytes:
            instance.measure = "rise"
            instance.limit = "available", int(np.nanmax(self.sizes(column))) or 1
        elif limit_bytes and label == "the host":
            evidence.limits["host"] = limit_bytes
            host = {"total": np.full(len(sizes), limit_bytes), "available": limit_bytes - sizes}
            self._put(evidence.host(self._source), column, sizes + 1, host)
        elif limit_bytes:
            instance.limit = "cgroup", limit_bytes
        # A process that has ended shows as 0.
        self._put(instance, column, sizes + (meaning.kind == "available"), figures)


def _label(column: Column, is_alone: bool) -> str:
    """A dashboard's name for a series is kept as it is."""
    owner = column.meaning.owner
    if column.meaning.kind == "unknown" and not column.meaning.unit and owner:
        return f"{column.who} {column.name}".strip()
    if owner and is_alone and (column.who or not re.search(r"\d|-", column.name)):
        return column.who
    kept = [
        word
        for word in re.split(r"[\s_:()\[\]]+", column.name)
        if {*words_of(word)} & {*owner.split()}
    ]
    return " ".join(filter(None, [column.who, " ".join(kept) if "-" in column.name else owner]))


def _bounds(columns: list[Column], of: Column) -> list[Column]:
    """A total is the limit only beside what is used or left of it."""
    wants_total = of.meaning.kind == "available" or bool({"used", "usage"} & {*words_of(of.name)})
    return [
        each
        for each in columns
        if each is not of
        and (each.meaning.kind == "limit" or (each.meaning.is_total and wants_total))
        and each.meaning.kind not in ("part", "other")
        and (each.meaning.gpu is None) == (of.meaning.gpu is None)
        and each.meaning.gpu in (None, "", of.meaning.gpu)
        and each.meaning.owner in ("", of.meaning.owner)
        and ("heap" in words_of(each.name)) <= ("heap" in words_of(of.name))
        and ("heap" not in words_of(each.name) or not each.meaning.is_total)
    ]


def add_columns(
    evidence: Evidence, source: str, columns: list[Column], in_steps: bool
) -> list[Column]:
    """Returns those that were read as memory in use."""
    asked = [each for each in columns if is_asked(each.name, evidence)]
    if evidence.hints.columns:
        if not asked:
            wanted = evidence.hints.columns[0]
            evidence.doubt(
                f"there is no `{wanted}`. There are {_quoted(columns)}.", columns[0].line
            )
        levels = [_as_told(each, evidence, True) for each in asked]
    else:
        levels = [_as_told(each, evidence, False) for each in _levels(columns, evidence)]
    by_owner, turns = defaultdict(list), Counter[tuple[str, int, str, str | None]]()
    for each in levels:
        owner = each.name if asked or each.meaning.kind == "unknown" else each.meaning.owner
        # A container that restarts gives a dashboard a second series of the same name.
        turns[same := (each.who, each.pid, each.name, each.meaning.gpu)] += 1
        by_owner[each.who, each.pid, owner, each.meaning.gpu, turns[same]].append(each)
    for own in by_owner.values():
        # What is left tells more than a total, and less than what is used.
        own.sort(
            key=lambda c: (c.meaning.rank // 200, c.meaning.kind == "available", c.meaning.rank)
        )
    chosen = [own[0] for own in by_owner.values()]
    adder = _Adder(evidence, source, chosen, in_steps)
    bounds = defaultdict(list)
    for each in columns:
        if each.meaning.kind == "limit" or each.meaning.is_total:
            bounds[each.who, each.meaning.owner].append(each)
    is_alone = len({each.name for each in chosen if each.meaning.gpu is None}) == 1
    for (*_, turn), own in by_owner.items():
        first = own[0]
        keys = dict.fromkeys([(first.who, first.meaning.owner), (first.who, ""), ("", "")])
        limits = _bounds([each for key in keys for each in bounds[key]], first)
        label = _label(first, is_alone or first.meaning.gpu is not None)
        label = label or first.name * (len(asked) > 1 and not is_alone)
        adder.add(f"{label or first.name} {turn}" if turn > 1 else label, own, limits)
    return chosen
