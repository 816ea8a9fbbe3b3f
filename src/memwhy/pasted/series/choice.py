"""Chooses, of the columns of a table, a log or a query, those that show memory in use."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from memwhy.pasted.errors import ReadError
from memwhy.pasted.parsed import Parsed
from memwhy.pasted.series.columns import Metric, TrackBuilder, quoted
from memwhy.pasted.series.meanings import UNITS, words_of
from memwhy.units import MIB

_TORCH_WORDS = {"allocated", "reserved"}
# Alone, each of these names a kind of memory. Beside services' names, it is one more service.
_SERVICES = ("cache", "storage", "shared", "buffer", "io", "read", "write")


def is_asked(name: str, parsed: Parsed) -> bool:
    return any(words_of(each) == words_of(name) for each in parsed.hints.columns)


def _apply_hints(column: Metric, parsed: Parsed, is_named: bool) -> Metric:
    hint, meaning = parsed.hints.meaning, column.meaning
    if is_named and meaning.kind not in ("used", "available"):
        meaning = replace(meaning, kind="used")
    if hint and meaning.kind in ("used", "available", "unknown"):
        gpu = {"gpu": meaning.gpu or "", "used": None}.get(hint, meaning.gpu)
        meaning = replace(meaning, kind="available" if hint == "available" else "used", gpu=gpu)
    column.meaning = meaning
    return column


def _looks_like_bytes(column: Metric) -> bool:
    """True if unitless figures are large enough to be bytes of memory, rather than a count."""
    try:
        return bool(np.nanmax(column.figures, initial=0) >= MIB)
    except ReadError:
        return False


def _use_columns(columns: list[Metric], parsed: Parsed) -> list[Metric]:
    """Return the columns that may show use. A dashboard names them only for a pod or a service."""
    named = [each for each in columns if each.meaning.kind in ("used", "available")]
    unnamed = [each for each in columns if each.meaning.kind == "unknown"]
    is_plain = any(not each.meaning.owner and not each.meaning.is_total for each in named)
    if any(each.meaning.owner for each in unnamed) and not is_plain:
        # Beside services, `cache` is one more, and `Total` is their sum.
        unnamed = [each for each in unnamed if not each.meaning.is_total]
        named = [each for each in named if not each.meaning.is_total]
        for each in columns:
            if each.name.lower() in _SERVICES:
                each.meaning = replace(each.meaning, kind="unknown", owner=each.name)
                unnamed.append(each)
    sized = [each for each in unnamed if each.has_unit]
    if is_plain or (named and not any(each.unit for each in sized) and named[0].meaning.unit):
        if left := [each for each in sized if not each.meaning.is_total]:
            parsed.assume(f"Left out, as no memory: {quoted(left)}.", "`--column` chooses.")
        return named
    if sized or any(each.has_unit for each in named):
        return named + sized
    is_told = parsed.hints.unit_bytes is not None
    return named + [each for each in unnamed if is_told or _looks_like_bytes(each)]


def _is_setting(column: Metric) -> bool:
    """True for a constant column named just `memory`, which beside another is the job's request."""
    is_plain = {*words_of(column.name)} - UNITS.keys() <= {"mem", "memory", "ram", "size"}
    return is_plain and len(np.unique(column.figures)) == 1


def _mark_torch_gpu(levels: list[Metric], parsed: Parsed) -> None:
    """Mark `allocated` and `reserved` as a GPU's if both appear, since they are PyTorch's terms."""
    pair = [c for c in levels if c.meaning.gpu is None and {*words_of(c.name)} & _TORCH_WORDS]
    if not parsed.hints.meaning and {w for c in pair for w in words_of(c.name)} >= _TORCH_WORDS:
        for column in pair:
            column.meaning = replace(column.meaning, gpu="")
        parsed.assume(f"{quoted(pair)} were read as a GPU's.", "If not, add `--meaning used`.")


def _label(column: Metric, is_alone: bool) -> str:
    """Return the process label for a column. A dashboard's name for a series is kept as it is."""
    owner = column.meaning.owner
    if column.meaning.kind == "unknown" and not column.meaning.unit and owner:
        return f"{column.who} {column.name}".strip()
    if owner and is_alone and (column.who or not re.search(r"[\d -]", column.name)):
        return column.who
    words = re.split(r"[\s_:()\[\]]+", column.name)
    kept = [word for word in words if {*words_of(word)} & {*owner.split()}]
    return " ".join(filter(None, [column.who, " ".join(kept) if "-" in column.name else owner]))


def _limit_columns(columns: list[Metric], of: Metric) -> list[Metric]:
    """Return the columns that may limit `of`. A total does so only beside `used` or `available`."""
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
        # A heap's total is only its current size, not a limit.
        and (not each.meaning.is_heap or (of.meaning.is_heap and not each.meaning.is_total))
    ]


def add_columns(parsed: Parsed, source: str, columns: list[Metric], in_steps: bool) -> list[Metric]:
    """Add the best memory column of each process to `parsed`, and return those columns."""
    asked = [each for each in columns if is_asked(each.name, parsed)]
    if parsed.hints.columns:
        if not asked:
            message = f"there is no `{parsed.hints.columns[0]}`. There are {quoted(columns)}."
            parsed.add_error(message, columns[0].line)
        levels = [_apply_hints(each, parsed, True) for each in asked]
    else:
        levels = [_apply_hints(each, parsed, False) for each in _use_columns(columns, parsed)]
    _mark_torch_gpu(levels, parsed)
    by_owner, turns = defaultdict(list), Counter[tuple[str, int, str, str | None]]()
    for each in levels:
        owner = each.name if asked or each.meaning.kind == "unknown" else each.meaning.owner
        # A container that restarts gives a dashboard a second series of the same name.
        turns[same := (each.who, each.pid, each.name, each.meaning.gpu)] += 1
        by_owner[each.who, each.pid, owner, each.meaning.gpu, turns[same]].append(each)
    for own in by_owner.values():
        if own[1:]:
            own.sort(key=lambda column: (_is_setting(column), column.meaning.order))
    chosen = [own[0] for own in by_owner.values()]
    builder = TrackBuilder(parsed, source, chosen, in_steps)
    bounds = defaultdict(list)
    for each in columns:
        if each.meaning.kind == "limit" or each.meaning.is_total:
            bounds[each.who, each.meaning.owner].append(each)
    is_alone = len({each.name for each in chosen if each.meaning.gpu is None}) == 1
    for (*_, turn), own in by_owner.items():
        first = own[0]
        keys = dict.fromkeys([(first.who, first.meaning.owner), (first.who, ""), ("", "")])
        limits = _limit_columns([each for key in keys for each in bounds[key]], first)
        label = _label(first, is_alone or first.meaning.gpu is not None)
        label = label or (first.name if len(asked) > 1 and not is_alone else "")
        builder.add(f"{label or first.name} {turn}" if turn > 1 else label, own, limits)
    return chosen
