"""Classifies a process's traced allocation sites, by their stacks and the ages of their blocks."""

import numpy as np

from memwhy import runtimes
from memwhy.device import USAGE_GAUGE
from memwhy.diagnose.accounting.attribution import lines_of
from memwhy.diagnose.accounting.ledger import cached_weakly
from memwhy.diagnose.series.floor import is_majority
from memwhy.holder import AGES, Births
from memwhy.model.gauges import CudaUsage
from memwhy.model.notes import notes_on
from memwhy.model.recording import Process
from memwhy.model.series import Shares
from memwhy.model.sites import Site
from memwhy.units import MIB

# Growth below this is noise: allocators take memory from the kernel a MiB at a time, and any
# process drifts by about this much as it settles.
NOISE_BYTES = 2 * MIB


def sample_interval_bytes(process: Process, is_on_device: bool = False) -> float:
    """Return the tracer's typical sampling interval, or 0. All of a process's GPUs share one."""
    prefix = USAGE_GAUGE.format("")
    devices = (process.gauge(x, CudaUsage) for x in process.gauges if x.startswith(prefix))
    intervals = (next(devices, CudaUsage()) if is_on_device else process.heap).interval.high
    return float(np.median(intervals)) if len(intervals) else 0


def with_folds(shares: Shares, found: set[Site]) -> set[Site]:
    """Add to `found` the folded sites of each line whose whole stacks are mostly in it.

    A folded site has lost the frames that would classify it, so it follows the rest of its line.
    """
    for columns in lines_of(shares, range(len(shares.sites))).values() if found else ():
        sites = {shares.sites[column]: float(shares.high[:, column].max()) for column in columns}
        whole = {site: size for site, size in sites.items() if not site.is_folded}
        if is_majority(sum(whole[site] for site in found & whole.keys()), sum(whole.values())):
            found |= sites.keys() - whole.keys()
    return found


@cached_weakly
def _is_start_up(site: Site) -> bool:
    return site.is_import or runtimes.is_start_up(site)


def start_up_sites(shares: Shares) -> set[Site]:
    """Return the sites that import modules, load classes or compile code."""
    return with_folds(shares, set(filter(_is_start_up, shares.sites)))


def of_every_age(process: Process) -> set[Site]:
    """Return the sites whose live blocks were allocated all through the process's life.

    A leak looks like that. The blocks of a one-off stage are all of one age, and those of a full
    cache are young.
    """
    return {
        site
        for note in [*notes_on(process.notes, AGES, Births)][-1:]
        for site, born_bytes in zip(note.sites, note.body.born_bytes, strict=False)
        if is_majority(sum(map(bool, born_bytes)), len(born_bytes))
    }


def is_programs_buffer(site: Site) -> bool:
    """Whether a site allocates a buffer of the program's own, and not an allocator's reserve.

    A library that calls mmap itself is most likely an allocator, which will map more when this is
    full.
    """
    if site.kind != "mapping" or not site.stack:
        return site.kind == "block"
    name = (site.stack[0].library or "").rpartition("/")[2]
    return ".so" not in name or name.startswith(("mmap.", "libpython"))
