"""Builds the `file-cache` note: RSS grows by mapped files' pages, which the kernel can reclaim."""

from collections import defaultdict
from collections.abc import Iterator

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.decide import severity_of
from memwhy.diagnose.findings.growth.common import size_phrase
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.runtimes.collections import START_UP_SHARE
from memwhy.units import MIB

# Less than this would not make anyone suspect a leak.
LEAST_BYTES = 16 * MIB


def _data_files(process: Process) -> dict[str, float]:
    """Return the peak resident bytes of each mapped file that is not a library, by path.

    A device's pages, such as a GPU driver's, are no file's, and the kernel cannot take them back.
    """
    regions = process.regions
    return {
        name: regions.series([column]).peak
        for column in regions.columns("file-region")
        if (name := regions.sites[column].name or "") not in process.libraries
        and not name.startswith("/dev/")
    }


def find(job: Job) -> Iterator[Finding]:
    """Yield a note for each role whose processes have much of a data file resident."""
    by_role = defaultdict(list)
    for process in job.processes:
        files, pages = _data_files(process), process.memory.file
        # Libraries are paged in during start-up. Later file pages are data.
        started_s = process.start_s + START_UP_SHARE * (process.end_s - process.start_s)
        late_bytes = pages.peak - pages.at(started_s)
        size_bytes = max(sum(files.values()), late_bytes if files else 0)
        if size_bytes >= LEAST_BYTES:
            by_role[process.group].append((process, size_bytes, max(files, key=files.__getitem__)))
    for entries in by_role.values():
        processes, sizes, names = zip(*entries, strict=True)
        yield Finding(
            severity=severity_of("file-cache"),
            kind="file-cache",
            memory="file",
            processes=tuple(process.id for process in processes),
            growth_bytes=round(max(sizes)),
            summary=f"Of the RSS of {name_processes(processes)}, {size_phrase(sizes)} is pages of "
            f"mapped files such as {names[0]}.",
            advice="No cure is needed: the kernel takes these pages back when memory is short.",
        )
