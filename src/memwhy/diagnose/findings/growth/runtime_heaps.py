"""`leak` in a runtime's own heap: what survives its collections rises. RSS may hardly move."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from memwhy.diagnose.accounting.growth import Growth
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import ledger_of
from memwhy.diagnose.findings.growth.common import by_cause, describe, gain_phrase
from memwhy.diagnose.findings.growth.judgement import judge
from memwhy.model.report import Finding
from memwhy.runtimes import Heap
from memwhy.units import MIB

# What a runtime keeps for itself settles by a few MiB.
LEAST_BYTES = 8 * MIB


def find(job: Job) -> Iterator[Finding]:
    found: dict[str, dict[str, tuple[Growth, Heap]]] = defaultdict(dict)
    for process in job.processes:
        for heap in ledger_of(process).heaps:
            if heap.live and (trend := job.work_of(process).trend(heap.live, LEAST_BYTES)):
                sites = {site: share * trend.growth for site, share in heap.sites.items()}
                found[heap.name][process.id] = Growth(process, trend, sites), heap
    for name, pairs in found.items():
        for growths in by_cause(job, (growth for growth, _ in pairs.values())):
            heap = pairs[growths[0].process.id][1]
            summary = f"{gain_phrase(job, growths, heap.words)} that survives its collections."
            finding = describe(
                job, growths, kind="leak", memory=heap.memory, summary=summary, advice=heap.cure
            )
            yield from judge(job, growths, replace(finding, holders=heap.holders), heap=name)
