"""Dates and times of day, as seconds."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta

import numpy as np
from dateutil import parser

from memwhy.model.series import Array
from memwhy.pasted.unclear import Unclear
from memwhy.units import DAY_S, HOUR_S

MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_DATE = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?(?:[-/.](?:\d{4}|\d\d))?"
    rf"|(?:[a-z]{{3}},? )?(?:{MONTH} +\d\d?(?:,? \d{{4}})?|\d\d?[ /-]{MONTH}[ /-]\d{{4}})"
)
_ZONE = r"(?: ?[ap]m\b)?(?:z\b| ?[-+]\d\d:?\d\d\b|(?-i: (?:UTC|[A-Z]{1,3}T))\b)?"
TIME_OF_DAY = rf"\d\d?:\d\d:\d\d(?:[.,]\d{{1,9}})?{_ZONE}"
DATED = (
    rf"(?:{_DATE})(?:[t_:]|,? +)\d\d?:\d\d(?::\d\d(?:[.,]\d{{1,9}})?)?{_ZONE}(?: 20\d\d(?= |$))?"
)
EPOCH = r"\d{10}(?:\d{3}|\.\d{1,9})?"
_PARTS = re.compile(
    r"^((?:.*?/\d{4}:)?.*?)(\d{1,5}:\d\d(?::\d\d(?:[.,]\d{1,9}(?!\d))?)?)(.*)$|^(.*)$", re.MULTILINE
)
_TWO_WAYS = re.compile(r"(?<![\d/.-])(\d\d?)([-/.])(\d\d?)(?![\d:])")
_HALF_DAY = re.compile(r"(?<![a-z])[ap]\.?m\b", re.IGNORECASE)
_UNIX = datetime(1970, 1, 1)
# Dates with no year, as in syslog, are put in a leap year.
_DEFAULT, _YEAR_S = datetime(2000, 1, 1), 366 * DAY_S
# Between samples, a gap of most of a month where the other reading has none is no gap.
_MONTH_GAP_S = 27 * DAY_S


def from_epoch(numbers: Array) -> Array:
    """Seconds since 1970 may be counted in thousandths, millionths or billionths."""
    top = np.nanmax(numbers, initial=0)
    return numbers / next(unit for unit in (1e9, 1e6, 1e3, 1) if top >= 1e8 * unit or unit == 1)


def _clock_s(text: str) -> float:
    hours, minutes, seconds, *_ = [*text.replace(",", ".").split(":"), "0"]
    return int(hours) * HOUR_S + int(minutes) * 60 + float(seconds)


def _by_the_hour(texts: Sequence[str]) -> tuple[list[str], Array]:
    """Each text with its minutes and seconds set to 00, and the seconds that those were. Then
    only the few distinct hours need the general parser."""
    padding = " " * 8
    joined = padding + "\n".join(texts) + padding
    chars = np.frombuffer(joined.encode(errors="replace"), np.uint8).copy()
    starts = np.append(0, np.flatnonzero(chars == ord("\n")))
    colons = np.append(np.flatnonzero(chars == ord(":")), len(chars) - 7)
    at = colons[colons.searchsorted(starts)]
    digits = {offset: chars[at + offset] - ord("0") for offset in (-3, 1, 2, 4, 5)}
    # In 16/Mar/2026:09:00:00 the first colon follows the year.
    is_there = (at < np.append(starts[1:], len(chars))) & (digits[-3] > 9)
    within_s = np.zeros(len(starts))
    for offset, unit_s in ((1, 60), (4, 1)):
        tens, ones = digits[offset], digits[offset + 1]
        is_there &= (chars[at + offset - 1] == ord(":")) & (tens < 6) & (ones < 10)
        within_s += is_there * (10.0 * tens + ones) * unit_s
        chars[at[is_there] + offset] = chars[at[is_there] + offset + 1] = ord("0")
    return chars[len(padding) : -len(padding)].tobytes().decode().split("\n"), within_s


def _rolled(times_s: Array, period_s: float) -> Array:
    """A time that goes back by more than half a day has passed midnight. So for a year."""
    return times_s + period_s * np.cumsum(np.diff(times_s, prepend=times_s[0]) < -period_s / 2)


class Calendar:
    """Times are counted as the text's own clock shows them, in the zone of the first."""

    def __init__(self, order: str | None, assume: Callable[[str, str], None]) -> None:
        self._order = order
        self._assume = assume
        self._offset: timedelta | None = None
        self._days: dict[tuple[str, str, bool], float] = {}
        self.has_dates = False
        self.is_date_sure = True

    def _seconds(self, moment: datetime) -> float:
        if (offset := moment.utcoffset()) is None:
            return (moment - _UNIX).total_seconds()
        self._offset = offset if self._offset is None else self._offset
        return (moment - _UNIX.replace(tzinfo=UTC) + self._offset).total_seconds()

    def _midnight_s(self, before: str, after: str, day_first: bool) -> float:
        """Of the day that the text around a time names, or its noon for PM. NaN if none."""
        key = before, after, day_first
        if key not in self._days:
            try:
                moment = parser.parse(
                    f"{before.rstrip('_:')} 01:00:00{after}".replace("T 01:", " 01:"),
                    default=_DEFAULT,
                    dayfirst=day_first and not re.match(r"\d{4}", before),
                    tzinfos=lambda _, offset: offset or 0,
                )
                is_zoned = re.search(r"[-+]\d\d", after)
                self._days[key] = self._seconds(moment if is_zoned else moment.replace(tzinfo=None))
            except (ValueError, OverflowError):
                self._days[key] = np.nan
        return self._days[key] - HOUR_S

    def _read(self, parts: list[tuple[str, str, str, str]], day_first: bool) -> Array:
        days = [(before or whole, after) for before, _, after, whole in parts]
        clocks = [part[1] for part in parts]
        day_s = {day: self._midnight_s(*day, day_first) for day in dict.fromkeys(days)}
        day_s["", ""] = self._midnight_s("", "", False)
        clock_s = {clock: _clock_s(clock) if clock else 0 for clock in set(clocks)}
        since_s = np.fromiter(map(clock_s.__getitem__, clocks), float, len(clocks))
        if any(_HALF_DAY.search(after) for _, after in day_s):
            since_s %= DAY_S / 2
        since_s += np.fromiter(map(day_s.__getitem__, days), float, len(days))
        return since_s

    def _either_way(self, parts: list[tuple[str, str, str, str]], count: int) -> tuple[Array, bool]:
        """Returns also whether the date is sure. `count` samples have these parts between them."""
        dates = {before or whole for before, _, _, whole in parts}
        pairs = {found.groups() for found in map(_TWO_WAYS.search, dates) if found}
        if self._order or not pairs:
            return self._read(parts, self._order == "day-first"), True
        if any(int(first) > 12 or mark == "." for first, mark, _ in pairs):
            return self._read(parts, True), True
        if any(int(second) > 12 for _, _, second in pairs):
            return self._read(parts, False), True
        if len(pairs) == 1:
            return self._read(parts, False), False  # lengths of time are the same both ways
        readings = {"month": self._read(parts, False), "day": self._read(parts, True)}
        fitting = [
            name
            for name, times_s in readings.items()
            if np.diff(np.sort(times_s)).max() < _MONTH_GAP_S and count > 2 * len(pairs)
        ]
        if len(fitting) != 1:
            raise Unclear(
                f"in {min(dates).strip()!r} and the other dates, the day or the month could come "
                "first. Add `--dates day-first` or `--dates month-first`."
            )
        self._assume(
            f"Dates were read with the {fitting[0]} first, as they then follow on without a gap.",
            "`--dates` says otherwise.",
        )
        return readings[fitting[0]], True

    def _written(self, texts: Sequence[str]) -> Array:
        hours, within_s = _by_the_hour(texts)
        numbers = {hour: number for number, hour in enumerate(dict.fromkeys(hours))}
        parts = _PARTS.findall("\n".join(numbers))[: len(numbers)]
        hours_s, is_sure = self._either_way(parts, len(texts))
        times_s: Array = hours_s[[*map(numbers.__getitem__, hours)]] + within_s
        if not any(re.search(r"\d", before or whole) for before, _, _, whole in parts):
            return _rolled(times_s, DAY_S)
        if np.nanmax(times_s, initial=0) < (_DEFAULT - _UNIX).total_seconds() + _YEAR_S:
            return _rolled(times_s, _YEAR_S)
        self.has_dates = True
        self.is_date_sure &= is_sure
        return times_s

    def seconds(self, texts: Sequence[str]) -> Array:
        """NaN where a text is no time."""
        try:
            if not re.match(r"\d{4}-\d\d-", texts[0]):
                raise ValueError
            # A hundred times quicker than the general parser.
            moments = [*map(datetime.fromisoformat, texts)]
        except ValueError:
            return self._written(texts)
        self.has_dates = True
        return np.fromiter(map(self._seconds, moments), float, len(texts))

    def wall_s(self, time_s: float) -> float:
        """The moment that this host's clock would show as the text does."""
        try:
            return (_UNIX + timedelta(seconds=time_s)).timestamp() if self.is_date_sure else 0
        except (ValueError, OverflowError):
            return 0
