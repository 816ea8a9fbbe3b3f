"""`--since` and `--until`, which cut a recording down to a period.

They take times as `kubectl logs` and `journalctl` do.
"""

from __future__ import annotations

import argparse
import math
import re
from contextlib import suppress
from datetime import datetime, time, timedelta
from typing import TYPE_CHECKING

from memwhy.errors import MemwhyError
from memwhy.units import DAY_S, HOUR_S, format_time

if TYPE_CHECKING:
    from memwhy.model.recording import Recording

# Seconds back from the end, a date and time, a time of day, or midnight so many days back.
Moment = float | datetime | time | timedelta

_UNITS_S = {
    "ms|msec": 0.001,
    "s|secs?|seconds?": 1,
    "m|mins?|minutes?": 60,
    "h|hrs?|hours?": HOUR_S,
    "d|days?": DAY_S,
    "w|weeks?": 7 * DAY_S,
}
_LENGTH = r"(\d{1,9}(?:\.\d*)?|\.\d+) *([a-z]+) *"
_WORDS: dict[str, Moment] = {"now": 0.0, "today": timedelta(0), "yesterday": timedelta(1)}


def _length_s(text: str) -> float:
    """Parse a length such as "1h30m". Raises ValueError if any part of it is not one."""
    units_s = [
        float(number) * unit_s
        for number, unit in re.findall(_LENGTH, text)
        for names, unit_s in _UNITS_S.items()
        if re.fullmatch(names, unit)
    ]
    if not re.fullmatch(f"(?:{_LENGTH})+", text) or len(units_s) < len(re.findall(_LENGTH, text)):
        raise ValueError(text)
    return float(sum(units_s))


def moment(typed: str) -> Moment:
    """Parse the value of `--since` or `--until`."""
    text = " ".join(typed.lower().split())
    if text in _WORDS:
        return _WORDS[text]
    with suppress(ValueError, OverflowError, OSError):
        if text.startswith("@"):
            return datetime.fromtimestamp(float(text[1:])).astimezone()
        stamp = text.upper().replace(" UTC", "Z")
        if re.match(r"\d{4}-\d\d-\d\d", text):
            return datetime.fromisoformat(stamp).astimezone()
        if re.match(r"\d\d?:\d\d", text):
            return time.fromisoformat(f"0{stamp}" if text[1] == ":" else stamp)
        return _length_s(text.removeprefix("-").removesuffix(" ago"))
    raise argparse.ArgumentTypeError(
        f"{typed!r} is not a time. Write it like 10m or 1h30m (back from the end), 14:30, "
        "or '2025-03-01 14:30'"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, words in (("--since", "from"), ("--until", "up to")):
        what = f"judge only {words} this time: 10m (back from the end), 14:30, or a date and time"
        parser.add_argument(flag, metavar="TIME", type=moment, help=what)


def _time_of_day_s(when: time, start_wall_s: float, latest_s: float) -> float:
    """Return a time of day as seconds into the run.

    That is its last occurrence up to `latest_s` or, if the run does not include one, the nearest.
    """
    day = datetime.fromtimestamp(start_wall_s + latest_s, when.tzinfo).date()
    days = [day + timedelta(n) for n in (1, 0, -1)]
    times_s = [datetime.combine(each, when).timestamp() - start_wall_s for each in days]
    return min(times_s, key=lambda time_s: max(0, -time_s, time_s - latest_s))


def _seconds(when: Moment, recording: Recording, latest_s: float) -> float:
    """Return a moment as seconds from the start of the recording."""
    if isinstance(when, float):
        return recording.duration_s - when
    if not recording.started_wall_s:
        raise MemwhyError(
            "this text has no dates to go by. Give a length back from its end, such as --since 10m."
        )
    if isinstance(when, time):
        return _time_of_day_s(when, recording.started_wall_s, latest_s)
    if isinstance(when, timedelta):
        when = datetime.combine(datetime.now().date() - when, time())
    return when.timestamp() - recording.started_wall_s


def _extent(recording: Recording) -> str:
    length = format_time(recording.duration_s)
    if not recording.started_wall_s:
        return f"It covers {length}"
    return f"It covers {length} from {datetime.fromtimestamp(recording.started_wall_s):%F %T}"


def apply(recording: Recording, arguments: argparse.Namespace) -> Recording:
    """Return the part of the recording that the flags ask for. Refuses a part with no readings."""
    since, until = arguments.since, arguments.until
    if since is None and until is None:
        return recording
    from memwhy.store.period import within

    end_s = recording.duration_s
    if recording.in_steps or not end_s:
        raise MemwhyError("--since and --until need readings with times, and these have none.")
    until_s = math.inf if until is None else _seconds(until, recording, end_s)
    since_s = 0.0 if since is None else _seconds(since, recording, max(0, min(until_s, end_s)))
    if since is not None and until is not None and since_s >= until_s:
        raise MemwhyError(
            "--since must be earlier than --until. A length counts back from the end, as in "
            "--since 2h --until 1h."
        )
    part = within(recording, since_s, until_s)
    is_read = any(len(process.memory) for process in part.processes.values())
    if until_s <= 0 or not (is_read or any(len(h.job) or len(h.usage) for h in part.hosts)):
        raise MemwhyError(
            f"the recording has no readings in that period. {_extent(recording)}: give a longer "
            "period, or one within that."
        )
    return part
