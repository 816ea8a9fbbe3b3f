"""Builds the `duplicated` note: processes of one role each hold a private block of the same size.

Such a block is often a model or a table that they could share. Its contents are never read.
"""

from collections.abc import Iterator

from memwhy.diagnose.accounting.composition import settled_s
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import ledger_of
from memwhy.diagnose.accounting.peak import held_at
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.decide import severity_of
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import Finding
from memwhy.model.series import median
from memwhy.model.sites import Site
from memwhy.units import MIB, format_size

# Sharing a smaller block would save too little to mention.
LEAST_BYTES = 32 * MIB
# Every instance of a program has a main heap of about the same size. Only one this large suggests
# that it holds data.
LEAST_HEAP_BYTES = 256 * MIB
# Copies of the same data differ in size only by the allocator's overhead.
SAME_SIZE_SHARE = 0.03


def _largest_bytes(process: Process, time_s: float) -> float:
    """Return the size of the largest anonymous mapping, or of the main heap if that is large."""
    detail = process.detail
    heap = detail.main_heap.at(time_s)
    return max(
        detail.largest.at(time_s),
        heap if LEAST_HEAP_BYTES <= heap <= detail.private.at(time_s) else 0,
    )


def _data_sites(process: Process, time_s: float) -> dict[Site, float]:
    """Return the bytes that each site held at `time_s`, leaving out imports."""
    return {site: size for site, size in held_at(process, time_s).items() if not site.is_import}


def find(job: Job) -> Iterator[Finding]:
    """Yield a note for each role in which at least half of the processes hold such a block."""
    for group in job.groups.values():
        times_s = {p: settled_s(p) for p in group if len(p.detail) and not ledger_of(p).heaps}
        median_time_s = median(times_s.values())
        sizes = {
            process: _largest_bytes(process, time_s)
            for process, time_s in times_s.items()
            if len(times_s) > 1 and process.start_s <= median_time_s <= process.end_s + 1
        }
        block_bytes = median(sizes.values())
        alike = [
            p for p, size in sizes.items() if abs(size - block_bytes) <= SAME_SIZE_SHARE * size
        ]
        if block_bytes < LEAST_BYTES or len(alike) < max(2, len(sizes) / 2):
            continue
        saved_bytes = block_bytes * (len(alike) - 1)
        yield Finding(
            severity=severity_of("duplicated"),
            kind="duplicated",
            memory="heap",
            processes=tuple(process.id for process in alike),
            growth_bytes=round(saved_bytes),
            summary=f"{name_processes(alike)} each hold a private block of "
            f"{format_size(block_bytes)}.",
            advice="Their contents were not read: if they are the same read-only data, such as a "
            "model, map one file in all of them or load it before forking, and save "
            f"{format_size(saved_bytes)}.",
            sites=report_sites(
                (process, _data_sites(process, times_s[process])) for process in alike
            ),
        )
