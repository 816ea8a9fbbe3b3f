"""Tells the job's own seccomp filters from those that memwhy runs under too, as in a container.
Under the first kind the tracer makes no system call: see tracer/guards/seccomp.c."""

import functools
import os
import re

from memwhy.probes import proc

_FILTERS = re.compile(rb"\nSeccomp:\t(\d+)(?:\nSeccomp_filters:\t(\d+))?")


def _filters(folder: str) -> tuple[int, int]:
    """The mode, and their number, which kernels before 5.9 do not give."""
    found = _FILTERS.search(proc.read(f"{folder}/status") or b"")
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


@functools.cache
def _ours() -> tuple[int, int]:
    return _filters("/proc/self")


def note_own_filters(tables: str) -> None:
    """Tell the tracers, before the job starts, which filters are not the job's own."""
    mode, count = _ours()
    if mode:
        os.close(os.open(f"{tables}/seccomp-{mode}-{count}", os.O_WRONLY | os.O_CREAT, 0o644))


def has_own_filter(folder: str) -> bool:
    return (found := _filters(folder))[0] > 0 and found != _ours()
