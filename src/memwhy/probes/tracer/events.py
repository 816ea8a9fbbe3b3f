"""Reads the FIFO through which tracers report rare events, such as an exit or a failed allocation.
tracer/table/events.c writes them."""

import fcntl
import os
import struct
from enum import IntEnum
from typing import NamedTuple

PIPE_BYTES = 1 << 20  # the most that an ordinary user may ask for: about 20,000 events
MAX_TEXT_BYTES = 512
_EVENT = struct.Struct("<IiQqQI4x")


class EventKind(IntEnum):
    """The kinds of event."""

    EXIT = 0  # `value` is the wait status, `extra` the peak RSS, and `text` the name
    REAPED = 1  # `pid` was waited for: `value` is its wait status, and `extra` its peak RSS
    NO_TABLE = 2  # `value` is the errno
    SEGMENT = 3  # `text` is the path of a new file of shared memory
    REFUSED = 4  # an allocation of `value` bytes failed
    WINDOW = 5  # an MPI window of `value` bytes; `extra` is its site's hash
    PRIVATE_WINDOW = 6
    SANDBOXED = 7  # the process is installing a seccomp filter


class TracerEvent(NamedTuple):
    """One event. `pid` is in the sender's namespace, and `time_s` on the clock of
    time.monotonic()."""

    kind: int
    pid: int
    time_s: float
    value: int
    extra: int
    text: bytes


def enlarge(fd: int) -> None:
    """Make the FIFO's buffer as large as is allowed."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    except OSError:
        pass


def drain(fd: int) -> list[TracerEvent]:
    """Return the waiting events. Each is written whole and the pipe is read whole, so none is
    split."""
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
            TracerEvent(kind, pid, time_ns / 1e9, value, extra, data[offset - text_bytes : offset])
        )
    return events
