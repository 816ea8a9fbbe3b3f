"""`spike`: a brief peak far above the usual level. It decides how much memory the job needs."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.peak import held_at, held_at_own_peak
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.findings.growth.common import size_phrase
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.model.sites import Site
from memwhy.units import MIB

# A peak is a spike if it stands this far above the level that is exceeded only briefly.
LEAST_SPIKE_BYTES = 16 * MIB
# That must also be this share of its range otherwise, or it is only the tip of a slope or tooth.
LEAST_SHARE_OF_RANGE = 0.25
BRIEF_SHARE = 0.05
LEAST_READINGS = 20


def _usual_top(process: Process) -> tuple[float, float]:
    """That level, and a time at which the process was at it."""
    rss = process.rss
    order = np.argsort(rss.low)
    elapsed_s = np.cumsum(np.gradient(rss.start_s)[order])
    index = order[np.searchsorted(elapsed_s, (1 - BRIEF_SHARE) * elapsed_s[-1])]
    return float(rss.low[index]), float(rss.start_s[index])


def _added_sites(process: Process, usual_s: float) -> dict[Site, float]:
    usual = held_at(process, usual_s)
    added = {site: size - usual.get(site, 0) for site, size in held_at_own_peak(process).items()}
    return {site: size for site, size in added.items() if size > 0}


def find(job: Job) -> Iterator[Finding]:
    found = defaultdict(list)
    for process in job.processes:
        # The kernel's mark of a watched process may be from before the recording began.
        is_known = job.recording.mode == "run" or process.start_s > 0
        if len(process.rss) >= LEAST_READINGS and is_known:
            level, usual_s = _usual_top(process)
            range_bytes = level - float(np.percentile(process.rss.low, 100 * BRIEF_SHARE))
            least_bytes = max(LEAST_SPIKE_BYTES, LEAST_SHARE_OF_RANGE * range_bytes)
            if process.peak_rss_bytes > level + least_bytes:
                found[process.group].append((process, level, usual_s))
    for entries in found.values():
        processes, levels, _ = zip(*entries, strict=True)
        peaks = [process.peak_rss_bytes for process in processes]
        yield Finding(
            severity="note",
            kind="spike",
            memory="heap",
            processes=tuple(process.id for process in processes),
            growth_bytes=round(sum(peaks) - sum(levels)),
            summary=f"{name_processes(processes)} briefly took {size_phrase(peaks)}, against "
            f"{size_phrase(levels)} otherwise.",
            advice="A limit must allow for the peak: to lower it, do that step in smaller pieces.",
            sites=report_sites((each, _added_sites(each, usual_s)) for each, _, usual_s in entries),
        )
