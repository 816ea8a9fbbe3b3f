"""Formats a recording's times as clock times, which users can look up in their own logs."""

from datetime import datetime

from memwhy.model.recording import Recording
from memwhy.units import DAY_S, format_time


def time_of_day(recording: Recording, time_s: float) -> str:
    """Return the time in the local zone, or as a step or an offset if the clock is not known."""
    if recording.in_steps:
        return f"step {time_s:,.0f}"
    if not recording.started_wall_s:
        return f"{format_time(time_s)} into the recording"
    moment = datetime.fromtimestamp(recording.started_wall_s + time_s)
    return f"{moment:%H:%M:%S}" if recording.duration_s < DAY_S / 2 else f"{moment:%H:%M on %d %b}"


def utc_offset_s(recording: Recording, time_s: float) -> float:
    """Return the UTC offset, at that moment, of the zone that `time_of_day` uses."""
    offset = datetime.fromtimestamp(recording.started_wall_s + time_s).astimezone().utcoffset()
    return offset.total_seconds() if offset else 0
