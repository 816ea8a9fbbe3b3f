"""Waits for a blocked signal, for a limited time.

`signal.sigtimedwait` cannot be used: if the process is stopped and continued after the time is up,
it returns uninitialised memory as a signal (seen in CPython 3.11 and 3.15).
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

_SIGSET = struct.Struct("Q120x")
_TIMESPEC = struct.Struct("ll")
_SIGINFO = struct.Struct("i4xi4xi108x")


class SignalInfo(NamedTuple):
    """The fields of a `siginfo_t` that the supervisor needs."""

    number: int
    code: int  # si_code
    sender: int  # a pid


def wait_for_signal(numbers: Iterable[int], timeout_s: float) -> SignalInfo | None:
    """Take one of these signals, which must be blocked. Return None if none came in time, or the
    wait was interrupted."""
    import ctypes  # only now, so that it does not delay the job's start

    mask = _SIGSET.pack(sum(1 << number - 1 for number in numbers))
    timeout = _TIMESPEC.pack(*divmod(round(max(0, timeout_s) * 1e9), 10**9))
    info = ctypes.create_string_buffer(_SIGINFO.size)
    if ctypes.CDLL(None).sigtimedwait(mask, info, timeout) < 0:
        return None
    return SignalInfo(*_SIGINFO.unpack(info))
