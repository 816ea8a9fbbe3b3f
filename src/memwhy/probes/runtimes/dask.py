"""A Dask worker's `memory_limit`, and the share of it at which its nanny kills it.

The nanny sends both through a pipe, so they are nowhere but in the worker's memory. There each is
an entry of a dict, and in every CPython an entry's value comes straight after its key.
"""

import os
import re
import struct
from collections.abc import Iterator
from typing import Self

from memwhy.probes import proc
from memwhy.probes.runtimes import memory
from memwhy.probes.runtimes.probe import Probe, Target

SEED = "6640"  # the nanny gives this PYTHONHASHSEED to the workers that it spawns
# A forked worker has its parent's command and environment. It shows by the lock on its own folder.
_LOCK = re.compile(r"/worker-\w+\.dirlock$")
# A worker starts a thread to watch its parent once it has read its options.
READY_THREADS = 2
MOST_SEARCHES = 3
# A worker that has just started is far smaller. Searching this much takes about half a second.
MAX_SEARCHED_BYTES = 256 << 20
PIECE_BYTES = 4 << 20
DEFAULT_SHARE = 0.95
_LIMIT, _SHARE = b"memory_limit", b"terminate"
_STRING_HEADERS = (40, 48)  # from CPython 3.12, and before
_DIGIT_BITS = 30


def _pieces(target: Target) -> Iterator[tuple[int, bytes]]:
    """Each overlaps the next a little, so that nothing is cut in two."""
    left_bytes = MAX_SEARCHED_BYTES
    for start, end, resident_bytes, _ in sorted(target.smaps.anonymous_spans, key=lambda s: s[2]):
        if (left_bytes := left_bytes - resident_bytes) < 0:
            return
        # The main heap may have grown since the mappings were listed.
        for address in range(start, min(end, start + MAX_SEARCHED_BYTES), PIECE_BYTES):
            yield from memory.pieces(target.folder, address, min(PIECE_BYTES + 128, end - address))


def _places(data: bytes, needle: bytes) -> Iterator[int]:
    at = -1
    while (at := data.find(needle, at + 1)) >= 0:
        if at % 8 == 0:
            yield at


def _words(folder: str, address: int, count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}Q", memory.read(folder, address, 8 * count) or bytes(8 * count))


def _number(folder: str, address: int, is_tagged: bool) -> float | None:
    """The value of a live int, float or bool."""
    references, kind, first, digits = _words(folder, address, 4)
    name = memory.read(folder, _words(folder, kind + 24, 1)[0], 6) if references and kind else None
    if name == b"float\0":
        return float(struct.unpack("<d", struct.pack("<Q", first))[0])
    count = first >> 3 if is_tagged else first
    if not (name and name.startswith((b"int\0", b"bool\0")) and count <= 2):
        return None
    return sum((digits >> 32 * n & 0xFFFFFFFF) << _DIGIT_BITS * n for n in range(count))


def _values(target: Target) -> dict[bytes, set[float]]:
    keys = {
        struct.pack("<Q", address + at - header): (name, header == _STRING_HEADERS[0])
        for address, data in _pieces(target)
        for name in (_LIMIT, _SHARE)
        for at in _places(data, name + b"\0")
        for header in _STRING_HEADERS
        if at >= header
        and data[at - header + 16 : at - header + 24] == struct.pack("<Q", len(name))
    }
    values: dict[bytes, set[float]] = {_LIMIT: set(), _SHARE: set()}
    for _, data in _pieces(target) if keys else ():
        for key, (name, is_tagged) in keys.items():
            for at in _places(data, key):
                pointer = int.from_bytes(data[at + 8 : at + 16], "little")
                if (value := _number(target.folder, pointer, is_tagged)) is not None:
                    values[name].add(value)
    return values


def _worker_locks(folder: str) -> set[str]:
    try:
        files = [proc.read_link(f"{folder}/fd/{fd}") or "" for fd in os.listdir(f"{folder}/fd")]
    except OSError:
        return set()
    return set(filter(_LOCK.search, files))


def _is_forked_worker(target: Target) -> bool:
    """A worker's own forks inherit its lock. psutil, which each loads, is quicker to see."""
    if not any("/_psutil_linux." in library for library in target.smaps.libraries):
        return False
    stat = proc.read_stat(target.folder.removeprefix("/proc/"))
    if not (stat and stat.is_fork):
        return False
    locks = _worker_locks(target.folder)
    return bool(locks and locks - _worker_locks(f"/proc/{stat.parent_pid}"))


class DaskWorker(Probe):
    def __init__(self) -> None:
        super().__init__()
        self._searches_left = MOST_SEARCHES
        self.facts["dask-worker"] = "yes"

    @classmethod
    def find(cls, target: Target) -> Self | None:
        is_seeded = target.environment.get("PYTHONHASHSEED") == SEED
        is_spawned = is_seeded and "multiprocessing.spawn" in " ".join(target.command)
        return cls() if is_spawned or _is_forked_worker(target) else None

    def read(self, target: Target) -> None:
        if not (self._searches_left and target.may_read_memory and target.threads >= READY_THREADS):
            return
        self._searches_left -= 1
        values = _values(target)
        # Constants of Dask's own code may lie beside the same names, but those are small numbers.
        limits = {value for value in values[_LIMIT] if value >= 1 << 20}
        shares = {value for value in values[_SHARE] if 0 <= value <= 1} - {DEFAULT_SHARE}
        if len(limits) == 1:
            self._searches_left = 0
            self.facts["dask-memory-limit"] = str(int(limits.pop()))
            self.facts["dask-terminate"] = str(max(shares, default=DEFAULT_SHARE))
