"""A column of a table, a log or a query, and the conversion of its figures to bytes in use."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from memwhy.model.series import Array
from memwhy.pasted.errors import ReadError
from memwhy.pasted.parsed import Parsed, Track
from memwhy.pasted.series.meanings import UNITS, Meaning, words_of
from memwhy.pasted.sizes import HUGE_BYTES
from memwhy.pasted.text import label_of
from memwhy.units import MIB, format_size

# Unitless figures from here up are bytes (as KiB they would be 64 GiB). Dashboards' start lower.
MIN_BARE_BYTES, MIN_CHARTED_BYTES = 64 * MIB, 4 * MIB
PAGE_BYTES = 4096
SHOWN_NAMES = 3


@dataclass(eq=False)
class Metric:
    """One named series. `load` returns its figures, in bytes if the cells have a `unit`. Loading is
    lazy because most columns of a file are unused, and may hold anything."""

    name: str
    meaning: Meaning
    load: Callable[[], Array]
    coords: Array | None
    line: int
    unit: str | None = None  # that of its cells, if they have one
    who: str = ""  # the owner given outside the column's name, such as a row's rank
    pid: int = 0
    labels: dict[str, str] = field(default_factory=dict)  # as Prometheus gives them

    @cached_property
    def figures(self) -> Array:
        return self.load()

    @property
    def has_unit(self) -> bool:
        return bool(self.unit or self.meaning.unit)


def unit_bytes(unit: str, parsed: Parsed) -> int | None:
    """Return the bytes in a unit, or None. `--unit MiB` also makes a file's MB and GB binary."""
    size_bytes, given = UNITS.get(unit.lower()), parsed.hints.unit_bytes
    if size_bytes and size_bytes % 1000 == 0 and given and given % 1024 == 0:
        return UNITS[unit[0].lower()]
    return size_bytes


def quoted(columns: Iterable[Metric]) -> str:
    names = [*dict.fromkeys(f"`{column.name[:60]}`" for column in columns)]
    more = f" and {len(names) - SHOWN_NAMES:,} more" if names[SHOWN_NAMES:] else ""
    return ", ".join(names[:SHOWN_NAMES]) + more


def are_labels(texts: Sequence[str]) -> bool:
    """True if most rows have a distinct name. File names do not count: they are a loop's inputs."""
    names = {re.sub(r"\S*[^\W\d][./]\w\S*|[\d\W_]+", " ", text).strip() for text in texts[:1000]}
    return len(names - {"", *UNITS}) > max(1, len(texts[:1000]) / 2)


def as_categories(parsed: Parsed, labels: Sequence[str]) -> None:
    """Replace the series added last by one sample, because its rows are labelled categories. They
    may be parts, stages or versions, so the sample is the largest of them, and not their sum."""
    for track in [each for each in parsed.tracks.values() if each.series][-1:]:
        name, sizes = next(iter(track.series.pop()[1].items()))
        track.add(None, **{name: sizes.max()})
        pairs = zip(map(label_of, labels), map(int, sizes), strict=True)
        parsed.remarks["categories"] = dict(pairs) if len(labels) == len(sizes) else {}
        parsed.assume(
            "Rows with different labels were read as categories, and not as a series.",
            "If they follow one another, give each a time or a step.",
        )


def _bare_unit(columns: list[Metric], parsed: Parsed) -> int:
    figures = np.concatenate([each.figures for each in columns])
    figures = figures[figures > 0]
    is_charted = all(each.meaning.kind == "unknown" or each.who for each in columns)
    is_paged = not (figures % PAGE_BYTES).any()
    least_bytes = MIN_CHARTED_BYTES if is_charted or is_paged else MIN_BARE_BYTES
    if len(figures) and figures.max() < least_bytes:
        message = f"{quoted(columns)} has no unit. Say which it is, as with `--unit MiB`."
        raise ReadError(message, columns[0].line)
    parsed.assume(
        f"No unit is given for {quoted(columns)}, so the figures were read as bytes of memory.",
        "If they are not, say what they are, as with `--unit KiB`.",
    )
    return 1


class TrackBuilder:
    """Converts the chosen columns of one table to bytes, and adds them to `parsed` as tracks."""

    def __init__(self, parsed: Parsed, source: str, read: list[Metric], in_steps: bool) -> None:
        self._evidence, self._source, self._in_steps = parsed, source, in_steps
        bare = [each for each in read if not each.has_unit]
        self._bare_bytes = parsed.hints.unit_bytes or (bare and _bare_unit(bare, parsed))
        units = {(each.unit or each.meaning.unit or "").lower() for each in read}
        if any(UNITS.get(unit, 1) % 1000 == 0 for unit in units) and not parsed.hints.unit_bytes:
            parsed.assume(
                "MB and GB were read as powers of 1,000.",
                "If the program divides by 1,024, add `--unit MiB`.",
            )

    def sizes(self, column: Metric) -> Array:
        named = column.meaning.unit and unit_bytes(column.meaning.unit, self._evidence)
        sizes = column.figures * (1 if column.unit else named or self._bare_bytes or np.nan)
        return np.where(sizes < HUGE_BYTES, sizes, np.nan)

    def _put(self, track: Track, column: Metric, kept: Array, figures: dict[str, Array]) -> None:
        is_kept = kept > 0
        if column.coords is not None:
            is_kept &= ~np.isnan(column.coords)
        if is_kept.any():
            track.in_steps = self._in_steps
            coords = np.full(len(kept), np.nan) if column.coords is None else column.coords
            track.series.append((coords[is_kept], {key: x[is_kept] for key, x in figures.items()}))

    def _use(self, column: Metric, total_bytes: int | None) -> Array:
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

    def add(self, label: str, own: list[Metric], limits: list[Metric]) -> None:
        column, parsed = own[0], self._evidence
        known = (sizes[sizes > 0] for sizes in map(self.sizes, limits))
        limit_bytes = next((int(x[-1]) for x in known if len(x)), None)  # it may have been raised
        meaning = column.meaning
        sizes = self._use(column, limit_bytes)
        if np.isnan(sizes).all() or (meaning.kind != "available" and not np.nanmax(sizes)):
            return
        if meaning.gpu is not None:
            name = f"GPU {meaning.gpu or 0}" if meaning.gpu or not label else f"GPU of {label}"
            device = parsed.gpus[f"{name} of {label}" if meaning.gpu and label else name]
            device.name, device.total_bytes = "GPU", limit_bytes
            self._put(device, column, sizes + 1, {"used": sizes})
            return
        is_hosts = meaning.kind == "available" or any(each.meaning.is_total for each in limits[:1])
        label = label or ("the host" if is_hosts else "")
        instance = parsed.instance(self._source, (label, column.pid), column.pid, "", label)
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
            self._put(parsed.hosts[self._source], column, sizes + 1, host)
        elif limit_bytes:
            instance.limit = "cgroup", limit_bytes
        # A process that has ended shows as 0.
        self._put(instance, column, sizes + (meaning.kind == "available"), figures)
