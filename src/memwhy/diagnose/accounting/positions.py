"""Uses samples of the main thread's stack to find the user's line behind a worker's allocations.

A position is one such sample. A pool's worker has none of the user's lines on its own stack, so its
memory is charged to the line at which the main thread was waiting for it.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from memwhy.diagnose.accounting.peak import own_peak_s
from memwhy.model.recording import Process
from memwhy.model.series import Shares
from memwhy.model.sites import Frame, Site

# The code from which a pool's threads and processes take their work.
_POOL = re.compile(r"/(concurrent/futures|multiprocessing/pool|joblib|loky|dask|torch/utils/data)")
# A library's own threads have no Python frames, and begin in one of these.
_THREAD_START = re.compile(r"start_thread|_*clone3?$")


class StackSample(NamedTuple):
    """One sample of the main thread's stack, with the process's RSS at that time."""

    time_s: float
    site: Site
    rss_bytes: float


def readings_of(process: Process) -> list[StackSample]:
    """Return the positions in order. Old ones that were merged into one span all have its time."""
    shares = process.positions
    rows, columns = np.nonzero(shares.high)
    return [
        StackSample(
            float(shares.start_s[row]), shares.sites[column], float(shares.high[row, column])
        )
        for row, column in zip(rows, columns, strict=True)
    ]


def users_frames(site: Site) -> list[Frame]:
    """Return the frames of the user's own Python code, outermost first."""
    own = [x for x in site.stack if x.is_python and (x.origin == "user" or x is site.caller)]
    return own[::-1]


def position_at(positions: Shares, time_s: float) -> Site | None:
    """Return the main thread's stack in the sample nearest to that time."""
    if not (positions and positions.sites):
        return None
    row = np.abs(positions.start_s - time_s).argmin()
    return positions.sites[int(positions.high[row].argmax())]


def _is_delegated(site: Site) -> bool:
    """Whether the stack is a pool worker's or a library's own thread's, with no user's line."""
    if site.caller or site.is_under_import or not site.stack:
        return False
    if site.is_python:
        return any(_POOL.search(frame.file or "") for frame in site.stack)
    return any(_THREAD_START.match(frame.function or "") for frame in site.stack)


def _rise_s(process: Process, site: Site) -> float:
    """Return the time at which a site gained most."""
    shares = process.sites
    if site not in shares.sites:
        return own_peak_s(process)
    sizes = shares.series([shares.sites.index(site)])
    return float(sizes.start_s[np.diff(sizes.high, prepend=0).argmax()])


def _waits_for(waiting: Site, site: Site) -> bool:
    """Whether the main thread, at the stack `waiting`, was waiting for the work at `site`.

    For a Python pool, the main thread must be inside a library call, or else it is doing work of
    its own. A library's native threads may work at any time, so that call must be to the same
    library.
    """
    if site.is_python:
        return waiting.stack[0] is not waiting.caller
    packages = {
        each.owner.package.partition("-")[0]
        for each in (waiting, site)
        if each.owner and each.owner.package
    }
    return bool(waiting.owner and site.owner) and len(packages) == 1


def _with_waiting_line(process: Process, site: Site) -> Site:
    # A forked worker has a copy of the frames with which its parent made the pool.
    own = process.positions if not process.is_fork else None
    positions = own or process.parents_positions
    waiting = (
        position_at(positions, _rise_s(process, site))
        if positions and _is_delegated(site)
        else None
    )
    if not (waiting and _waits_for(waiting, site)):
        return site
    return replace(site, stack=site.stack + waiting.stack, is_delegated=True)


def with_waiting_lines(process: Process, sizes: Mapping[Site, float]) -> dict[Site, float]:
    """Extend each pool worker's stack with that of the main thread that was waiting for it."""
    return {_with_waiting_line(process, site): size for site, size in sizes.items()}
