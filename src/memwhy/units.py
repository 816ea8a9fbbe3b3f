"""Parses and formats sizes, times and rates."""

import itertools
import re

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
# No real size is larger. A damaged record may claim one, which would overflow in calculations.
MAX_SIZE_BYTES = 2.0**50
HOUR_S = 3600
DAY_S = 24 * HOUR_S

_NUMBER = r"(\d+\.?\d*|\.\d+)\s*"
_TIME_UNITS_S = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": HOUR_S, "d": DAY_S}
_RATE_UNITS = ((1, "/s"), (60, " a minute"), (HOUR_S, " an hour"), (DAY_S, " a day"))
# A rate moves to a longer unit of time until it is at least this much, since a smaller figure
# sounds harmless whatever it adds up to.
_MIN_RATE_FIGURE_BYTES = 100 * KIB


def parse_size(text: str) -> int:
    """Return bytes, or raise ValueError. `2G` and `2GiB` are binary, and `2GB` is decimal."""
    match = re.fullmatch(_NUMBER + r"(?:([kmgt])(i?b|i)?|b)?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size. Write it like 512M, 2GiB or 2GB")
    number, prefix, suffix = match.groups()
    base = 1000 if suffix == "b" else 1024
    size_bytes = float(number) * base ** ("kmgt".index(prefix) + 1 if prefix else 0)
    if not 1 <= size_bytes < 1 << 62:
        raise ValueError(f"{text!r} is out of range. Write a size like 512M, 2GiB or 2GB")
    return int(size_bytes)


def parse_time(text: str, may_be_zero: bool = False) -> float:
    """Return seconds for text such as `90s`, `5m` or `2h`, or raise ValueError."""
    match = re.fullmatch(_NUMBER + "([a-z]*)", text.strip().lower())
    if not match or match[2] not in _TIME_UNITS_S or not (float(match[1]) or may_be_zero):
        raise ValueError(f"{text!r} is not a length of time. Write it like 90s, 5m or 2h")
    return float(match[1]) * _TIME_UNITS_S[match[2]]


def parse_rate(text: str) -> float:
    """Return bytes a second for text such as `10M/h` or `500 MB/day`, or raise ValueError."""
    size, _, span = text.lower().partition("/")
    span = re.sub(r"(sec|second|minute|hr|hour|day)s?$", lambda word: word[0][0], span.strip())
    try:
        return parse_size(size) / parse_time(span if span[:1].isdigit() else f"1{span or '?'}")
    except ValueError:
        raise ValueError(f"{text!r} is not a rate. Write it like 10M/h, 1G/d or 500K/s") from None


def _format_number(number: float) -> str:
    return f"{number:.1f}".removesuffix(".0") if abs(number) < 10 else f"{number:.0f}"


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size_bytes) < 999.5:
            return f"{_format_number(size_bytes)} {unit}"
        size_bytes /= 1024
    return f"{_format_number(size_bytes)} TiB"


def format_change(change_bytes: float) -> str:
    return ("+" if change_bytes > 0 else "") + format_size(change_bytes)


def _rate_unit(bytes_per_second: float, run_s: float) -> tuple[int, str]:
    """Choose the unit of time for a rate, and return its length in seconds and its words."""
    for (unit_s, words), (next_s, _) in itertools.pairwise(_RATE_UNITS):
        if run_s < 2 * next_s and not 0 < abs(bytes_per_second) * unit_s < _MIN_RATE_FIGURE_BYTES:
            return unit_s, words
    return _RATE_UNITS[-1]


def format_rate(bytes_per_second: float, run_s: float = 0, of: str = "") -> str:
    """Format a rate in a unit that suits it and a run of `run_s` seconds.

    For example "4.8 MiB/s of heap" or "86 MiB of heap a day".
    """
    unit_s, words = _rate_unit(bytes_per_second, run_s)
    size, what = format_size(bytes_per_second * unit_s), f" of {of}" if of else ""
    return f"{size}{words}{what}" if unit_s == 1 else f"{size}{what}{words}"


def format_rate_range(low: float, high: float, run_s: float = 0) -> str:
    unit_s, words = _rate_unit((low + high) / 2, run_s)
    least, most = format_size(low * unit_s), format_size(high * unit_s)
    return f"{least}{words if unit_s == 1 else ''} to {most}{words}"


def format_time(seconds: float) -> str:
    for unit, unit_s, up_to in (("s", 1, 120), ("min", 60, 120), ("h", HOUR_S, 48)):
        if seconds < up_to * unit_s:
            return f"{_format_number(seconds / unit_s)} {unit}"
    return f"{_format_number(seconds / DAY_S)} days"


def count_of(number: int, noun: str) -> str:
    """Return the number with its noun in the right form, such as "1 rank" or "2 processes"."""
    plural = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{plural}"
