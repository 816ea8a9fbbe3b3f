"""Reads the FIFO through which tracers report rare facts. See tracer/table/events.c."""

import fcntl
import os
import struct
from enum import IntEnum
from typing import NamedTuple

PIPE_BYTES = 1 << 20  # the most that an ordinary user may ask for: about 20,000 events
MAX_TEXT_BYTES = 512
_EVENT = struct.Struct("<IiQqQI4x")


class Kind(IntEnum):
    EXIT = 0
    REAPED = 1
    NO_TABLE = 2
    SEGMENT = 3
    REFUSED = 4
    WINDOW = 5
    PRIVATE_WINDOW = 6
    SANDBOXED = 7


class Event(NamedTuple):
    kind: int
    pid: int
    time_s: float
    value: int
    extra: int
    text: bytes


def enlarge(fd: int) -> None:
    try:
        fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    except OSError:
        pass


def drain(fd: int) -> list[Event]:
    """Each event is written whole and the pipe is read whole, so none is ever split."""
    try:
        data = os.read(fd, PIPE_BYTES)
    except BlockingIOError:
        return []
    events = []
    offset = 0
    while offset + _EVENT.size <= len(data):
        kind, pid, time_ns, value, extra, text_bytes = _EVENT.unpack_from(data, offset)
        if text_bytes > MAX_TEXT_BYTES:
            break
        offset += _EVENT.size + text_bytes
        events.append(
            Event(kind, pid, time_ns / 1e9, value, extra, data[offset - text_bytes : offset])
        )
    return events
