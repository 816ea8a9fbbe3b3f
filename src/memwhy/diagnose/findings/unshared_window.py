"""Builds the `unshared-window` finding: an MPI shared window that is backed by private memory.

The ranks believe that they share the window, but none sees what the others write.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from memwhy.diagnose.accounting.attribution import line_of
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.decide import severity_of
from memwhy.model.naming import name_processes
from memwhy.model.report import Finding
from memwhy.units import format_size

ADVICE = (
    "Start all ranks up front instead of spawning them, use Open MPI or Intel MPI, or map a "
    "/dev/shm file yourself; a newer MPICH is no cure, as it only turns this into an error."
)


def find(job: Job) -> Iterator[Finding]:
    """Yield a problem for each line that allocated such a window."""
    by_line = defaultdict(list)
    for process in job.processes:
        # XPMEM lets other ranks attach to memory that looks private.
        if not any("libxpmem" in path for path in process.libraries):
            for window in process.windows:
                by_line[line_of(window.site) if window.site else None].append((process, window))
    for windows in by_line.values():
        private = [(process, window) for process, window in windows if window.is_private]
        if not private:
            continue
        # A rank that asks for no bytes of its own has nothing to check, but is misled as well.
        ranks = [
            process for process, window in windows if window.is_private or not window.size_bytes
        ]
        size = format_size(sum(window.size_bytes for _, window in private))
        library = private[0][1].library.replace(" Version:", "") or "The MPI library"
        yield Finding(
            severity=severity_of("unshared-window"),
            kind="unshared-window",
            memory="shared",
            processes=tuple(dict.fromkeys(process.id for process in ranks)),
            summary=f"{library} backed a shared window of {size} with private memory, so what one "
            f"rank writes the others never see: {name_processes(ranks)}.",
            advice=ADVICE,
            sites=tuple(
                replace(site, error_bytes=0, block_bytes=None)
                for site in report_sites(
                    (process, {window.site: window.size_bytes})
                    for process, window in private
                    if window.site
                )
            ),
        )
