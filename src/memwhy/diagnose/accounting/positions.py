"""Where a process's main thread was in the user's code, and what others allocated meanwhile."""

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


class Reading(NamedTuple):
    time_s: float
    site: Site
    rss_bytes: float


def readings_of(process: Process) -> list[Reading]:
    """In order. Where several old readings were merged into one span, they have its time."""
    shares = process.positions
    rows, columns = np.nonzero(shares.high)
    return [
        Reading(float(shares.start_s[row]), shares.sites[column], float(shares.high[row, column]))
        for row, column in zip(rows, columns, strict=True)
    ]


def users_frames(site: Site) -> list[Frame]:
    """Outermost first."""
    own = [x for x in site.stack if x.is_python and (x.origin == "user" or x is site.caller)]
    return own[::-1]


def position_at(positions: Shares, time_s: float) -> Site | None:
    """By the nearest reading."""
    if not (positions and positions.sites):
        return None
    row = np.abs(positions.start_s - time_s).argmin()
    return positions.sites[int(positions.high[row].argmax())]


def _is_delegated(site: Site) -> bool:
    if site.caller or site.is_under_import or not site.stack:
        return False
    if site.is_python:
        return any(_POOL.search(frame.file or "") for frame in site.stack)
    return any(_THREAD_START.match(frame.function or "") for frame in site.stack)


def _rise_s(process: Process, site: Site) -> float:
    """When the site gained most."""
    shares = process.sites
    if site not in shares.sites:
        return own_peak_s(process)
    sizes = shares.series([shares.sites.index(site)])
    return float(sizes.start_s[np.diff(sizes.high, prepend=0).argmax()])


def _waits_for(waiting: Site, site: Site) -> bool:
    """A line that is in no library's call does work of its own beside the pool. A library's own
    threads may work at any time, unless the line is in a call to that library."""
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
    """A pool's stacks have none of the user's lines, so each gets the one that waited for it."""
    return {_with_waiting_line(process, site): size for site, size in sizes.items()}
