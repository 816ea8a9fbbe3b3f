"""The ctypes bridge to the C loops in scan/, which it feeds with bytes from a `Memory`."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, byref, c_char, c_int64, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

import memwhy
from memwhy.holders.sources.memory import PACE_BYTES, Memory, Unreadable

_LIBRARY = "libholders-scan.so"
# `enum failure` in scan/scan.h, negated, and the cause that each stands for.
_FAILURES = {-1: "too-large", -2: "torn", -3: "gone"}
_Read = CFUNCTYPE(c_int64, c_uint64, c_void_p, c_uint64)
_Pace = CFUNCTYPE(c_int64)
# `enum listing` in scan/scan.h: the lists of addresses that a census can make.
Listing = IntEnum("Listing", "NONE CODE OBJECTS INSTANCES", start=0)


def words_struct(*names: str) -> tuple[tuple[str, type[c_int64]], ...]:
    """Return the `_fields_` of a struct in scan/ whose members are all 64-bit integers."""
    return tuple((name, c_int64) for name in names)


def array_of(values: Sequence[int]) -> Any:
    """Return the values as a C array of `uint64_t`."""
    return (c_uint64 * len(values))(*values)


class _Settings(ctypes.Structure):
    """`struct settings` in scan/scan.h."""

    _fields_ = (
        ("read", _Read),
        ("residency", _Read),
        ("pace", _Pace),
        *words_struct("pace_bytes", "budget_bytes", "lines", "memory_fd", "pagemap_fd"),
    )


@functools.cache
def library() -> ctypes.CDLL:
    """Load the compiled loops. An editable install keeps them apart from the Python files."""
    paths = (os.path.join(folder, _LIBRARY) for folder in memwhy.__path__)
    try:
        scan = ctypes.CDLL(next(filter(os.path.exists, paths), _LIBRARY))
    except OSError:
        raise Unreadable("not-built") from None
    scan.walk_open.restype = c_void_p
    return scan


@functools.cache
def _function(name: str) -> Any:
    function = getattr(library(), name)
    function.restype = c_int64
    return function


def _bytes_at(pointer: int, size_bytes: int) -> memoryview:
    return memoryview((c_char * size_bytes).from_address(pointer)).cast("B")


class Scanner:
    """Owns one `struct walk`. Calls raise `Unreadable` once its tables exceed `budget_bytes`."""

    def __init__(self, memory: Memory, budget_bytes: int, cache_lines: int) -> None:
        self._error: BaseException | None = None

        def read(address: int, into: int, size_bytes: int) -> int:
            return memory.read_anonymous(address, _bytes_at(into, size_bytes))

        def residency(address: int, into: int, pages: int) -> int:
            ctypes.memmove(into, memory.residency(address, pages), pages)
            return 0

        def pace() -> int:
            memory.pace()
            return 0

        sources = (_Read(self.callback(each)) for each in (read, residency))
        self._settings = _Settings(
            *sources,
            _Pace(self.callback(pace)),
            PACE_BYTES,
            budget_bytes,
            cache_lines,
            *memory.descriptors,
        )
        self.pointer = c_void_p(library().walk_open(byref(self._settings)))
        if not self.pointer:
            raise Unreadable("too-large")

    def callback(self, function: Callable[..., int]) -> Callable[..., int]:
        """Wrap a function for C to call. An exception cannot pass through C, so the wrapper stores
        it and returns -1, and `call` raises it later."""

        def guarded(*arguments: object) -> int:
            try:
                return function(*arguments)
            except BaseException as error:
                self._error = error
                return -1

        return guarded

    def call(self, name: str, *arguments: object) -> int:
        """Call an exported function on the `struct walk`. Integers are passed as 64 bits."""
        wide = (c_uint64(each) if isinstance(each, int) else each for each in arguments)
        result: int = _function(name)(self.pointer, *wide)
        if self._error:
            raise self._error
        if result < 0:
            raise Unreadable(_FAILURES[result])
        return result

    def listed(self, which: Listing) -> list[int]:
        """Return the addresses in one of the census's lists."""
        objects = ctypes.POINTER(c_uint64)()
        count = self.call("walk_listed", which, byref(objects))
        return list(objects[:count]) if count else []

    def close(self) -> None:
        if self.pointer:
            library().walk_close(self.pointer)
            self.pointer = c_void_p()
