"""Chooses the x-axis: the column, or the log field, that gives each sample's time or step."""

import re
from collections.abc import Sequence

import numpy as np

from memwhy.model.series import Array
from memwhy.pasted.errors import ReadError
from memwhy.pasted.parsed import Parsed
from memwhy.pasted.series.meanings import UNITS, meaning_of, words_of
from memwhy.pasted.series.numbers import PLAIN, RawCells
from memwhy.pasted.timestamps import MONTH, from_epoch
from memwhy.units import DAY_S, HOUR_S

SECONDS = {"s": 1.0, "sec": 1, "secs": 1, "second": 1, "seconds": 1, "ms": 0.001, "min": 60}
SECONDS |= {"mins": 60, "minute": 60, "minutes": 60, "h": HOUR_S, "hr": HOUR_S, "hour": HOUR_S}
SECONDS |= {"hours": HOUR_S, "day": DAY_S, "days": DAY_S, "millis": 0.001, "ns": 1e-9, "us": 1e-6}
TIME = {"time", "t", "ts", "timestamp", "elapsed", "date", "datetime", "uptime", "runtime", "unix"}
TIME |= {"when", "zeit", "clock", "wall", *SECONDS}
STEP = {"step", "steps", "iter", "iteration", "iterations", "it", "i", "n", "epoch", "round"}
STEP |= {"batch", "request", "requests", "sample", "episode", "cycle", "frame", "loop", "run"}
_ABOUT_AXES = {"no", "num", "number", "id", "idx", "relative", "since", "start", "utc", "local"}
_NO_AXIS = {"cpu", "gc", "latency", "size", "per", "rate", "eta", "remaining", "percent"}
_WRITTEN = re.compile(rf"(?i)\d:\d\d|\d[/-]\d\d?[/-]\d|\d\.\d\d?\.\d{{4}}|\b{MONTH}[ -]\d")
# A spreadsheet counts days from the end of 1899: these are 2000 and 2100, and then 1970.
_SERIAL_DAYS, _UNIX_DAY = (36_526, 73_051), 25_569
# A column that reverses in more than this share of its changes is a duration, or keeps resetting.
MAX_REVERSALS = 0.2
STRAY_GAP_S = 1000 * DAY_S


def axis_kind(name: str) -> str | None:
    """Return "time" or "step" if a column of this name can be the x-axis, and else None."""
    words = {*words_of(name)}
    if meaning_of(name).is_memory or words & _NO_AXIS or {w for w in words if w[1:]} & UNITS.keys():
        return None
    # A word of a letter or two is an axis only alone, and not as in `api-s` or `job-t`.
    telling = {word for word in words if len(word) > 2} if len(words) > 1 else words
    if len(words - TIME - STEP - _ABOUT_AXES) > 1:
        return None
    return "time" if telling & TIME or words >= {"t", "s"} else "step" if telling & STEP else None


def is_timestamp(text: str) -> bool:
    return bool(_WRITTEN.search(text)) and not PLAIN.fullmatch(text)


def _times_s(cells: RawCells, parsed: Parsed) -> Array:
    if any(map(is_timestamp, cells.texts[:3])):
        try:
            times_s = parsed.calendar.seconds([*map(str.strip, cells.texts)])
        except ReadError as error:
            raise ReadError(str(error), cells.lines[0]) from None
        if np.isnan(times_s[:-1]).any():
            text = cells.texts[int(np.argmax(np.isnan(times_s)))]
            raise cells.error(text, "is not a time. Write it as 2026-01-31 12:00:00.")
        return times_s
    numbers = cells.read(False, lambda unit: SECONDS.get(unit.lower()))
    units = [SECONDS[word] for word in words_of(cells.name) if word in SECONDS]
    if cells.unit or units:
        return numbers * (1 if cells.unit else units[0])
    is_in_range = ((numbers > _SERIAL_DAYS[0]) & (numbers < _SERIAL_DAYS[1])).all()
    is_fine = any(re.search(r"[.,]\d{5}", text) for text in cells.texts[:20])
    is_whole_s = is_fine and np.abs(numbers * DAY_S - np.round(numbers * DAY_S)).max() < 0.1
    if is_in_range and ("date" in words_of(cells.name) or is_whole_s):
        parsed.calendar.has_dates = True
        return np.round((numbers - _UNIX_DAY) * DAY_S)
    return from_epoch(numbers)


def _refuse_outliers(times_s: Array, cells: RawCells) -> None:
    """One wrong time would squeeze all the others into a moment."""
    known = np.sort(times_s[~np.isnan(times_s)])
    gap_s = np.diff(known).max(initial=0)
    if len(known) > 2 and gap_s > STRAY_GAP_S and gap_s > 100 * (np.ptp(known) - gap_s):
        text = cells.texts[int(np.nanargmax(np.abs(times_s - np.median(known))))]
        raise cells.error(text, "is years from the other times. Correct it.")


def _is_monotonic(coords: Array) -> bool:
    changes = np.diff(coords[~np.isnan(coords)])
    turns = min((changes < 0).sum(), (changes > 0).sum())
    return bool(changes.any() and turns <= MAX_REVERSALS * np.count_nonzero(changes))


def choose_axis(
    candidates: Sequence[tuple[str, RawCells]], parsed: Parsed
) -> tuple[Array | None, bool]:
    """Return the best x-values of these (kind, column) pairs, or None, and whether they are steps.
    Times are preferred to steps, since they allow an estimate of the time until the limit."""
    steps, still = [], None
    for kind, cells in sorted(candidates, key=lambda each: each[0] != "time"):
        if kind == "time":
            coords = _times_s(cells, parsed)
            _refuse_outliers(coords, cells)
            is_dated = np.nanmin(coords, initial=np.inf) > 1e8
            if _is_monotonic(coords) or (is_dated and len(np.unique(coords)) > 1):
                return coords, False
            still = coords if len(np.unique(coords)) == 1 else still
            continue
        try:
            coords = cells.read(True, lambda _: None)
        except ReadError:
            if len(candidates) == 1:
                raise
            continue
        if _is_monotonic(coords) or len(np.unique(coords)) == 1:
            steps.append(coords)
    if steps:
        # Of an epoch and a step that starts again in each, only the epoch never goes back.
        return max(steps, key=lambda p: (not (np.diff(p) < 0).any(), len(np.unique(p)))), True
    return still, still is None
