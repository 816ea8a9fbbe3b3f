"""Finds the part of a process's life in which it did its own work.

Imports come before that, and the interpreter's shutdown after. With a large library on a busy
machine they take most of a run, and neither says whether the work's memory levels off.
"""

import numpy as np

from memwhy.diagnose.accounting.lines import NOISE_BYTES, start_up_sites
from memwhy.diagnose.series.floor import MINOR_SHARE
from memwhy.model.recording import Process

# A shutdown is first seen when it frees a block, which is after one full GC. Two more follow, and
# the freeing itself, so the unseen part is about this share of the seen part.
UNSEEN_SHARE = 1 / 3


def _start_up_end_s(process: Process) -> float:
    """Return the end of start-up: the knee at which loading code falls below its mean pace.

    Code must have been loaded in each third of the time until then, so a late import does not
    count.
    """
    shares, loading = process.sites, start_up_sites(process.sites)
    loaded = shares.series([column for column, site in enumerate(shares.sites) if site in loading])
    if loaded.peak <= NOISE_BYTES or process.end_s <= process.start_s:
        return process.start_s
    ages_s, sizes = np.append(0, loaded.start_s - process.start_s), np.append(0, loaded.low)
    thirds = np.diff(np.interp(np.outer(ages_s, np.linspace(0, 1, 4)), ages_s, sizes))
    is_steady = thirds.min(axis=1) >= MINOR_SHARE * sizes
    lead = sizes / loaded.peak - ages_s / (process.end_s - process.start_s)
    return process.start_s + float(ages_s[np.argmax(lead * is_steady)])


def _shutdown_start_s(process: Process) -> float:
    """Estimate when the interpreter's shutdown began, or return infinity if none was seen."""
    seen_s, cpu_ms = process.shutdown_s, process.memory.cpu_ms
    if seen_s is None or not len(cpu_ms):
        return np.inf
    # Step back by the clock or by CPU time, whichever is less, since a process may sit waiting
    # before that moment or after it.
    seen_ms, end_ms = np.interp((seen_s, process.end_s), cpu_ms.start_s, cpu_ms.low)
    by_cpu_s = np.interp(seen_ms - UNSEEN_SHARE * (end_ms - seen_ms), cpu_ms.low, cpu_ms.start_s)
    return min(seen_s, max(float(by_cpu_s), seen_s - UNSEEN_SHARE * (process.end_s - seen_s)))


def working_time_of(process: Process) -> tuple[float, float]:
    """Return the start and end of the working time. The end is infinite if no shutdown was seen."""
    end_s = _shutdown_start_s(process)
    return min(_start_up_end_s(process), end_s), end_s
