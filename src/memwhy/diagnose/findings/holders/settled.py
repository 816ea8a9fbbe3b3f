"""Adds holders to findings about growth that is over, as it levelled off or ended in a death."""

from dataclasses import replace

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import ledger_of
from memwhy.diagnose.accounts.walks import WalkedProcess, merged, walk_evidence
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.report import Finding


def _explains(finding: Finding, seen: WalkedProcess) -> bool:
    """True if the walk's main holder belongs in the finding.

    Any holder does for a death. For a plateau, only a container that took most of the rise does.
    """
    first, process_bytes = seen.holders[0], (finding.growth_bytes or 0) / len(finding.processes)
    # A script's globals gain a name with each stage, which does not make them a growing container.
    is_container = first.entries is not None and first.path[:1] != ("__dict__",)
    is_main = is_container and is_majority(first.rate * seen.process.end_s, process_bytes)
    return is_main or finding.kind == "out-of-memory"


def with_holders(job: Job, finding: Finding) -> Finding:
    """Return an `out-of-memory` or `levelled-off` finding with the holders that heap walks found.

    Any other finding is returned unchanged.
    """
    if finding.kind not in ("out-of-memory", "levelled-off") or finding.memory != "heap":
        return finding
    processes = map(job.recording.processes.__getitem__, finding.processes)
    # The walker cannot follow references from a managed runtime's heap.
    walks = (walk_evidence(each, 0, 0) for each in processes if not ledger_of(each).heaps)
    seen = [each for each in walks if each and _explains(finding, each)]
    holders = merged([(each.described(), each.whole_rate) for each in seen])
    return replace(finding, holders=holders or finding.holders)
