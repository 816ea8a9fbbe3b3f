"""`uncollected`: objects in reference cycles pile up until Python's collector comes round."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from memwhy.diagnose.accounting.attribution import line_of
from memwhy.diagnose.accounting.holders import key_of, walks_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.accounts.walks import Seen, merged
from memwhy.diagnose.findings.growth.common import size_phrase
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.model.sites import Site
from memwhy.units import MIB

# Every Python program has some.
LEAST_BYTES = 8 * MIB


def _cycles(process: Process) -> Iterator[Seen]:
    for walk in walks_of(process):
        for holder in walk.holders:
            if holder.state == "cycle" and "python" in holder.traits:
                yield Seen(process, walk, [holder])


def _sites(seen: Seen) -> dict[Site, float]:
    return dict(seen.walk.sites.get(key_of(seen.holders[0]), {}))


def _piled_bytes(seen: Seen) -> float:
    """How far its lines swing between collections, and at least what one walk found."""
    shares, lines = seen.process.sites, set(map(line_of, _sites(seen)))
    sizes = shares.series([c for c, site in enumerate(shares.sites) if line_of(site) in lines])
    swing_bytes = sizes.peak - np.min(
        sizes.between(seen.walk.start_s, np.inf).low, initial=sizes.peak
    )
    return max(float(swing_bytes), seen.whole_rate * (seen.walk.end_s - seen.walk.start_s))


def find(job: Job, others: Sequence[Finding]) -> Iterator[Finding]:
    """`others` may have named a process's cycles already, as a leak's."""
    told = {
        id_ for each in others for x in each.holders if x.state == "cycle" for id_ in x.processes
    }
    groups = defaultdict(list)
    for process in (each for each in job.processes if each.id not in told):
        largest = max(_cycles(process), key=_piled_bytes, default=None)
        if largest and _piled_bytes(largest) >= LEAST_BYTES:
            groups[process.group].append(largest)
    for found in groups.values():
        sizes, processes = [*map(_piled_bytes, found)], [seen.process for seen in found]
        holder = found[0].holders[0]
        types = dict.fromkeys(name.rpartition(".")[2] for name in holder.types or holder.path[:1])
        yield Finding(
            severity="note",
            kind="uncollected",
            memory="heap",
            processes=tuple(process.id for process in processes),
            growth_bytes=round(sum(sizes)),
            summary=f"In {name_processes(processes)}, up to {size_phrase(sizes)} of garbage in "
            f"reference cycles waits for Python's collector: {', '.join(types)}.",
            advice="",
            sites=report_sites((seen.process, _sites(seen)) for seen in found),
            holders=merged([(seen.described(), seen.whole_rate) for seen in found]),
        )
