"""Tells the job's own seccomp filters from those that memwhy runs under too, as in a container.

The job's own filter may kill it for an unexpected system call, so under one the tracer makes none:
see tracer/guards/seccomp.c.
"""

import functools
import os
import re

from memwhy.probes import proc

_FILTERS = re.compile(rb"\nSeccomp:\t(\d+)(?:\nSeccomp_filters:\t(\d+))?")


def _filters(status: bytes) -> tuple[int, int]:
    """Return a process's seccomp mode and its number of filters, which is 0 before Linux 5.9."""
    found = _FILTERS.search(status)
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


@functools.cache
def _ours() -> tuple[int, int]:
    return _filters(proc.read("/proc/self/status") or b"")


def note_own_filters(tables: str) -> None:
    """Tell the tracers, before the job starts, which filters are not the job's own."""
    mode, count = _ours()
    if mode:
        os.close(os.open(f"{tables}/seccomp-{mode}-{count}", os.O_WRONLY | os.O_CREAT, 0o644))


def has_own_filter(status: bytes) -> bool:
    """Whether the process with this `status` file has a filter that memwhy does not run under."""
    return (found := _filters(status))[0] > 0 and found != _ours()
