"""Builds the `uncollected` note: garbage in reference cycles piles up between runs of Python's GC.

The evidence comes from heap walks, which read the process's objects from outside.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from memwhy.diagnose.accounting.attribution import line_of
from memwhy.diagnose.accounting.holders import key_of, walks_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.accounts.walks import WalkedProcess, merged
from memwhy.diagnose.decide import severity_of
from memwhy.diagnose.findings.growth.common import NOTABLE_BYTES, size_phrase
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.model.sites import Site


def _python_cycles(process: Process) -> Iterator[WalkedProcess]:
    """Yield each cycle of Python objects that a heap walk found, paired with that walk."""
    for walk in walks_of(process):
        for holder in walk.holders:
            if holder.state == "cycle" and "python" in holder.traits:
                yield WalkedProcess(process, walk, [holder])


def _sites(cycle: WalkedProcess) -> dict[Site, float]:
    """Return the bytes that each site allocated for this cycle's objects."""
    return dict(cycle.walk.sites.get(key_of(cycle.holders[0]), {}))


def _garbage_bytes(cycle: WalkedProcess) -> float:
    """Estimate how much garbage builds up between collections.

    That is the swing in the size of the lines that allocate it, and at least what the walk found.
    """
    site_table, lines = cycle.process.sites, set(map(line_of, _sites(cycle)))
    sizes = site_table.series(
        [column for column, site in enumerate(site_table.sites) if line_of(site) in lines]
    )
    swing_bytes = sizes.peak - np.min(
        sizes.between(cycle.walk.start_s, np.inf).low, initial=sizes.peak
    )
    return max(float(swing_bytes), cycle.whole_rate * (cycle.walk.end_s - cycle.walk.start_s))


def find(job: Job, others: Sequence[Finding]) -> Iterator[Finding]:
    """Yield a note for each role with much cyclic garbage.

    A process is skipped if one of the `others` already names its cycles as the holder of a leak.
    """
    reported_ids = {
        id_
        for each in others
        for holder in each.holders
        if holder.state == "cycle"
        for id_ in holder.processes
    }
    by_role = defaultdict(list)
    for process in (each for each in job.processes if each.id not in reported_ids):
        largest = max(_python_cycles(process), key=_garbage_bytes, default=None)
        if largest and _garbage_bytes(largest) >= NOTABLE_BYTES:
            by_role[process.group].append(largest)
    for cycles in by_role.values():
        sizes, processes = [*map(_garbage_bytes, cycles)], [cycle.process for cycle in cycles]
        holder = cycles[0].holders[0]
        types = dict.fromkeys(name.rpartition(".")[2] for name in holder.types or holder.path[:1])
        yield Finding(
            severity=severity_of("uncollected"),
            kind="uncollected",
            memory="heap",
            processes=tuple(process.id for process in processes),
            growth_bytes=round(sum(sizes)),
            summary=f"In {name_processes(processes)}, up to {size_phrase(sizes)} of garbage in "
            f"reference cycles waits for Python's collector: {', '.join(types)}.",
            advice="",
            sites=report_sites((cycle.process, _sites(cycle)) for cycle in cycles),
            holders=merged([(cycle.described(), cycle.whole_rate) for cycle in cycles]),
        )
