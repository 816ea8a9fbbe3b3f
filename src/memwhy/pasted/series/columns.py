"""A column of a table, a log or a query, and how its figures become bytes in use."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from memwhy.model.series import Array
from memwhy.pasted.evidence import Evidence, Track
from memwhy.pasted.series.meanings import UNITS, Meaning, words_of
from memwhy.pasted.sizes import MOST_BYTES
from memwhy.pasted.text import label_of
from memwhy.pasted.unclear import Unclear
from memwhy.units import MIB, format_size

# Bare figures from here up are bytes: as KiB they would be 64 GiB. A dashboard's are bytes sooner.
LEAST_BARE_BYTES, LEAST_CHARTED_BYTES = 64 * MIB, 4 * MIB
PAGE_BYTES = 4096
SHOWN_NAMES = 3


@dataclass(eq=False)
class Column:
    """`load` gives the figures, in bytes if the cells have a `unit`. It is put off, as most columns
    of a file are of no use, and may hold anything."""

    name: str
    meaning: Meaning
    load: Callable[[], Array]
    places: Array | None
    line: int
    unit: str | None = None  # that of its cells, if they have one
    who: str = ""  # from outside its name, such as a row's rank
    pid: int = 0
    labels: dict[str, str] = field(default_factory=dict)  # as Prometheus gives them

    @cached_property
    def figures(self) -> Array:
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


def quoted(columns: Iterable[Column]) -> str:
    names = [*dict.fromkeys(f"`{column.name[:60]}`" for column in columns)]
    more = f" and {len(names) - SHOWN_NAMES:,} more" if names[SHOWN_NAMES:] else ""
    return ", ".join(names[:SHOWN_NAMES]) + more


def are_labels(texts: Sequence[str]) -> bool:
    """Whether most rows have a name of their own. Files' names are a loop's inputs."""
    names = {re.sub(r"\S*[^\W\d][./]\w\S*|[\d\W_]+", " ", text).strip() for text in texts[:1000]}
    return len(names - {"", *UNITS}) > max(1, len(texts[:1000]) / 2)


def as_categories(evidence: Evidence, labels: Sequence[str]) -> None:
    """The series that was added last has a label for each size, so it is none. Its sizes may be
    parts, stages or versions, so they are not added up either: the largest stands for them."""
    for track in [each for each in evidence.tracks.values() if each.runs][-1:]:
        name, sizes = next(iter(track.runs.pop()[1].items()))
        track.add(None, **{name: sizes.max()})
        pairs = zip(map(label_of, labels), map(int, sizes), strict=True)
        evidence.remarks["categories"] = dict(pairs) if len(labels) == len(sizes) else {}
        evidence.assume(
            "Rows with different labels were read as categories, and not as a series.",
            "If they follow one another, give each a time or a step.",
        )


def _bare_unit(columns: list[Column], evidence: Evidence) -> int:
    figures = np.concatenate([each.figures for each in columns])
    figures = figures[figures > 0]
    is_charted = all(each.meaning.kind == "unknown" or each.who for each in columns)
    is_paged = not (figures % PAGE_BYTES).any()
    least_bytes = LEAST_CHARTED_BYTES if is_charted or is_paged else LEAST_BARE_BYTES
    if len(figures) and figures.max() < least_bytes:
        message = f"{quoted(columns)} has no unit. Say which it is, as with `--unit MiB`."
        raise Unclear(message, columns[0].line)
    evidence.assume(
        f"No unit is given for {quoted(columns)}, so the figures were read as bytes of memory.",
        "If they are not, say what they are, as with `--unit KiB`.",
    )
    return 1


class Adder:
    """Adds the chosen columns of one table to the evidence."""

    def __init__(self, evidence: Evidence, source: str, read: list[Column], in_steps: bool) -> None:
        self._evidence, self._source, self._in_steps = evidence, source, in_steps
        bare = [each for each in read if not each.has_unit]
        self._bare_bytes = evidence.hints.unit_bytes or (bare and _bare_unit(bare, evidence))
        units = {(each.unit or each.meaning.unit or "").lower() for each in read}
        if any(UNITS.get(unit, 1) % 1000 == 0 for unit in units) and not evidence.hints.unit_bytes:
            evidence.assume(
                "MB and GB were read as powers of 1,000.",
                "If the program divides by 1,024, add `--unit MiB`.",
            )

    def sizes(self, column: Column) -> Array:
        named = column.meaning.unit and unit_bytes(column.meaning.unit, self._evidence)
        sizes = column.figures * (1 if column.unit else named or self._bare_bytes or np.nan)
        return np.where(sizes < MOST_BYTES, sizes, np.nan)

    def _put(self, track: Track, column: Column, kept: Array, figures: dict[str, Array]) -> None:
        is_kept = kept > 0
        if column.places is not None:
            is_kept &= ~np.isnan(column.places)
        if is_kept.any():
            track.in_steps = self._in_steps
            places = np.full(len(kept), np.nan) if column.places is None else column.places
            track.runs.append((places[is_kept], {name: x[is_kept] for name, x in figures.items()}))

    def _use(self, column: Column, total_bytes: int | None) -> Array:
        sizes, meaning = self.sizes(column), column.meaning
        if meaning.is_peak:
            self._evidence.assume(
                f"{quoted([column])} is a peak, which cannot fall, and was read as memory in use.",
                "Log the current size to tell a leak from ever larger bursts.",
            )
        if meaning.kind != "available":
            return sizes
        top = total_bytes or np.nanmax(sizes, initial=0)
        reading = "was read as memory that is left, so its fall is a rise in use"
        start = "" if total_bytes else f", counted from its highest, {format_size(top)}"
        is_free = not {*words_of(column.name)} & {"available", "avail"} and meaning.gpu is None
        self._evidence.assume(
            f"{quoted([column])} {reading}{start}.",
            "Free memory also falls as files are cached, which is no leak: MemAvailable does not."
            if is_free and not self._evidence.hints.meaning
            else "If it is memory in use, add `--meaning used`.",
        )
        return (top - sizes).clip(min=0)

    def add(self, label: str, own: list[Column], limits: list[Column]) -> None:
        column, evidence = own[0], self._evidence
        known = (sizes[sizes > 0] for sizes in map(self.sizes, limits))
        limit_bytes = next((int(x[-1]) for x in known if len(x)), None)  # it may have been raised
        meaning = column.meaning
        sizes = self._use(column, limit_bytes)
        if np.isnan(sizes).all() or (meaning.kind != "available" and not np.nanmax(sizes)):
            return
        if meaning.gpu is not None:
            name = f"GPU {meaning.gpu or 0}" if meaning.gpu or not label else f"GPU of {label}"
            device = evidence.gpus[f"{name} of {label}" if meaning.gpu and label else name]
            device.name, device.total_bytes = "GPU", limit_bytes
            self._put(device, column, sizes + 1, {"used": sizes})
            return
        is_hosts = meaning.kind == "available" or any(each.meaning.is_total for each in limits[:1])
        label = label or ("the host" if is_hosts else "")
        instance = evidence.instance(self._source, (label, column.pid), column.pid, "", label)
        figures = {"rss": sizes}
        for each in (each for each in own if each.meaning.measure in ("PSS", "USS")):
            if len(more := self.sizes(each)) == len(sizes):
                figures[each.meaning.measure.lower()] = np.where(more > 0, more, sizes)
        instance.measure = "use" if is_hosts else meaning.measure
        if meaning.kind == "available" and not limit_bytes:
            instance.measure = "rise"
            instance.limit = "available", int(np.nanmax(self.sizes(column))) or 1
        elif limit_bytes and label == "the host":
            host = {"total": np.full(len(sizes), limit_bytes), "available": limit_bytes - sizes}
            self._put(evidence.hosts[self._source], column, sizes + 1, host)
        elif limit_bytes:
            instance.limit = "cgroup", limit_bytes
        # A process that has ended shows as 0.
        self._put(instance, column, sizes + (meaning.kind == "available"), figures)
