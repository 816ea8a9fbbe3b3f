"""Parses dates and times of day, in the many forms that tools print, into seconds."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, time, timedelta

import numpy as np
from dateutil import parser

from memwhy.model.series import Array
from memwhy.pasted.errors import ReadError
from memwhy.units import DAY_S, HOUR_S

Stamp = tuple[str, int, str]  # the file name, the line index, and the time as written there
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_DATE = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?(?:[-/.](?:\d{4}|\d\d))?"
    rf"|(?:[a-z]{{3}},? )?(?:{MONTH} +\d\d?(?:,? \d{{4}})?|\d\d?[ /-]{MONTH}[ /-]\d{{4}})"
)
_ZONE = r"(?: ?[ap]m\b)?(?:z\b| ?[-+]\d\d:?\d\d\b|(?-i: (?:UTC|[A-Z]{1,3}T))\b)?"
_YEAR = r"[02]0\d\d"  # matches in a line, and in its shape, where every digit is 0
TIME_OF_DAY = rf"\d\d?:\d\d:\d\d(?:[.,]\d{{1,9}})?{_ZONE}"
DATED = (
    rf"(?:{_DATE})(?:[t_:]|,? +)\d\d?:\d\d(?::\d\d(?:[.,]\d{{1,9}})?)?{_ZONE}(?: {_YEAR}(?= |$))?"
)
EPOCH = r"\d{10}(?:\d{3}|\.\d{1,9})?"
_ANY = rf"({DATED}|{TIME_OF_DAY}|{EPOCH})"
_IN_FRONT = re.compile(rf"\[?{_ANY}\]?(?:[,;] ?|:? (?:[|-] )?)(?=.)", re.IGNORECASE)
_CLOCK = re.compile(
    rf"(?:Every [\d.,]+ ?s: .*?(?=\w{{3}} \w{{3}} \d+ \d\d:)|[-=#*\[ ]*(?:(?:time|date|at):? )?)"
    rf"{_ANY}(?:[-=#*\]: ]*|\]?[,;: ](?=.*mem)\D*)"  # alone, or in front of a header
    r"|top - (\d\d:\d\d:\d\d).*"
    # `date` in another language has a year, a time of day, and little else.
    rf"|(?=.*\b{_YEAR}(?!\d))[^:=]{{4,40}}? (\d\d?:\d\d:\d\d)(?: [^:=]{{1,12}})?",
    re.IGNORECASE,
)
# Splits a time into date and hour, minutes and seconds, and zone. Only the few hours need dateutil.
_PARTS = re.compile(
    r"^([^:\n]*(?::\d\d(?=:\d\d:\d\d(?!\d)))?)(:\d\d(?::\d\d(?:[.,]\d{1,9})?)?|)(.*)", re.MULTILINE
)
_AMBIGUOUS_DATE = re.compile(r"(?<![\d/.-])(\d\d?)([-/.])(\d\d?)(?![\d:])")
_UNIX = datetime(1970, 1, 1)
# Dates with no year, as in syslog, are put in a leap year.
_DEFAULT, _YEAR_S = datetime(2000, 1, 1), 366 * DAY_S
# A day/month order that leaves a gap this long, where the other order leaves none, is wrong.
_MONTH_GAP_S = 27 * DAY_S


def split_stamp(line: str) -> tuple[str | None, str]:
    found = _IN_FRONT.match(line)
    return (found[1], line[found.end() :]) if found else (None, line)


def clock_in(line: str) -> str:
    """Return the time if this line is from `date`, `watch` or `top`, and else an empty string."""
    found = len(line) < 200 and _CLOCK.fullmatch(line)
    return found[found.lastindex or 0] if found else ""


def from_epoch(numbers: Array) -> Array:
    """Convert Unix times in seconds, milliseconds, microseconds or nanoseconds to seconds."""
    top = np.nanmax(numbers, initial=0)
    return numbers / next(unit for unit in (1e9, 1e6, 1e3, 1) if top >= 1e8 * unit or unit == 1)


def _past_hour_s(minutes: str) -> float:
    try:
        clock = time.fromisoformat(f"00{minutes}")
    except ValueError:
        return np.nan
    return clock.minute * 60 + clock.second + clock.microsecond / 1e6


def _unwrap(times_s: Array, period_s: float) -> Array:
    """Add a period (a day or a year) wherever the time jumps back by more than half of one."""
    return times_s + period_s * np.cumsum(np.diff(times_s, prepend=times_s[0]) < -period_s / 2)


class Calendar:
    """Converts a text's timestamps to seconds of its local time, in the zone of the first one."""

    def __init__(self, order: str | None, assume: Callable[[str, str], None]) -> None:
        self._order, self._assume = order, assume
        self._offset: timedelta | None = None
        self.has_dates, self.is_date_sure = False, True

    def _seconds(self, moment: datetime) -> float:
        if (offset := moment.utcoffset()) is None:
            return (moment - _UNIX).total_seconds()
        self._offset = offset if self._offset is None else self._offset
        return (moment - _UNIX.replace(tzinfo=UTC) + self._offset).total_seconds()

    def _hour_s(self, head: str, has_clock: bool, zone: str, day_first: bool) -> float:
        if has_clock and not zone and re.fullmatch(r"\d{1,5}", head):  # it may be over 24 hours
            return self._seconds(_DEFAULT) + int(head) * HOUR_S
        try:
            moment = parser.parse(
                re.sub("[_:]", " ", head) + (f":00:00{zone}" if has_clock else zone),
                default=_DEFAULT,
                dayfirst=day_first and not re.match(r"\d{4}", head),
                tzinfos=lambda _, offset: offset or 0,
            )
            is_zoned = re.search(r"[-+]\d\d", zone)
            return self._seconds(moment if is_zoned else moment.replace(tzinfo=None))
        except (ValueError, OverflowError):
            return np.nan

    def _parse_general(self, texts: Sequence[str]) -> Array:
        heads, minutes, zones = zip(*_PARTS.findall("\n".join(texts))[: len(texts)], strict=True)
        hours = [*zip(heads, map(bool, minutes), zones, strict=True)]
        distinct, past_s = dict.fromkeys(hours), {each: _past_hour_s(each) for each in {*minutes}}

        def read(order: str) -> Array:
            hours_s = {hour: self._hour_s(*hour, order == "day-first") for hour in distinct}
            return np.add([*map(hours_s.__getitem__, hours)], [*map(past_s.__getitem__, minutes)])

        dates = [head for head, _, _ in distinct]
        pairs = {found.groups() for found in map(_AMBIGUOUS_DATE.search, dates) if found}
        is_day_first = any(int(first) > 12 or mark == "." for first, mark, _ in pairs)
        order = self._order or ("day-first" if is_day_first else "")
        is_sure = bool(order) or not pairs or any(int(second) > 12 for _, _, second in pairs)
        # Within a single day, both orders give the same intervals.
        if not is_sure and len(pairs) > 1:
            gaps_s = {x: np.diff(np.sort(read(x))).max() for x in ("day-first", "month-first")}
            fitting = [each for each, gap_s in gaps_s.items() if gap_s < _MONTH_GAP_S]
            if len(fitting) != 1 or len(texts) <= 2 * len(pairs):
                raise ReadError(
                    f"in {min(dates).partition(' ')[0]!r} and the other dates, the day or the "
                    "month could come first. Add `--dates day-first` or `--dates month-first`."
                )
            order, is_sure = fitting[0], True
            reading = f"Dates were read with the {order.replace('-', ' ')}, as they then follow on"
            self._assume(f"{reading} without a gap.", "`--dates` says otherwise.")
        times_s = read(order)
        if not any(re.search(r"\d\D+\d|\d{6}", date) for date in dates):
            return _unwrap(times_s, DAY_S)
        if np.nanmax(times_s, initial=0) < self._seconds(_DEFAULT) + _YEAR_S:
            return _unwrap(times_s, _YEAR_S)
        self.has_dates, self.is_date_sure = True, self.is_date_sure and is_sure
        return times_s

    def seconds(self, texts: Sequence[str]) -> Array:
        """Parse timestamps into seconds, with NaN for any that is invalid."""
        try:
            if not re.match(r"\d{4}-\d\d-", texts[0]):
                raise ValueError
            moments = [*map(datetime.fromisoformat, texts)]  # far quicker than the general parser
        except ValueError:
            return self._parse_general(texts)
        self.has_dates = True
        return np.fromiter(map(self._seconds, moments), float, len(texts))

    def stamps_s(self, stamps: Sequence[Stamp | None]) -> Array:
        """Parse stamps together and in text order, which settles 01/02/2026 and midnight."""
        every = sorted(filter(None, {*stamps}))
        epochs = {each: float(each[2]) for each in every if re.fullmatch(EPOCH, each[2])}
        found: dict[object, float] = {k: n / 1000 if n > 1e11 else n for k, n in epochs.items()}
        if written := [each for each in every if each not in epochs]:
            found |= zip(written, self.seconds([text for _, _, text in written]), strict=True)
        return np.array([found.get(stamp, np.nan) for stamp in stamps])

    def wall_s(self, time_s: float) -> float:
        """Return the Unix time at which this host's clock shows `time_s`, or 0 if unsure."""
        try:
            return (_UNIX + timedelta(seconds=time_s)).timestamp() if self.is_date_sure else 0
        except (ValueError, OverflowError):
            return 0
