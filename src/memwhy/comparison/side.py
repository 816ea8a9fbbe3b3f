"""One side of a comparison: a diagnosed run, and the size of each of its roles.

A role is the processes that do one job, such as a server's workers. Each process is an instance of
it. Both sides of a comparison measure a role with the same `Measurement`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from memwhy import runtimes
from memwhy.diagnose import diagnose_job
from memwhy.diagnose.accounting.composition import (
    SETTLED_SHARE,
    memory_by_kind,
    own_cost_bytes,
    settled_s,
)
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.ledger import (
    FREE_HEAP,
    RECLAIMABLE,
    Kind,
    LedgerPart,
    ledger_of,
    part_of,
    settle,
)
from memwhy.diagnose.accounting.peak import held_at_own_peak, held_between_readings, own_peak_s
from memwhy.diagnose.accounting.pools import with_pools
from memwhy.diagnose.accounts.account import Account
from memwhy.diagnose.decide import Decision, State
from memwhy.diagnose.judge import causes_of
from memwhy.diagnose.series.rate import Shape
from memwhy.model.comparison import Measure
from memwhy.model.recording import Process, Recording
from memwhy.model.series import Series, median
from memwhy.model.sites import Site

K = TypeVar("K")
PartName = tuple[str, str | None]  # the `kind` and `name` of a `PeakPart`

# With fewer readings than this a process has no level to speak of, only a peak.
LEAST_READINGS, LEAST_LIFE_S = 8, 1.5
# An instance is left out if it lived for less than this share of the longest life in its role.
# Recycled workers that had barely started would pull the median down.
LEAST_LIFE_SHARE = 0.25
# The accounts of a process's private memory, without the work that runs only once.
_GROWING_KINDS = (
    *(Kind.TRACED, Kind.HOLDER, Kind.RESERVE, Kind.UNEXPLAINED),
    *(Kind.STACKS, Kind.RUNTIME, Kind.FREE_HEAP, Kind.FREE_ARENAS),
)
# The kinds in the ledger that together make up a process's heap.
HEAP_KINDS = (Kind.TRACED, Kind.POOL, Kind.FREE_HEAP, Kind.RECLAIMABLE, Kind.UNEXPLAINED)
# These kinds of a process's memory have the same name in the ledger.
_PLAIN_KINDS = ("file", "shared", "swapped", "cuda-pinned", "cuda-driver")


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """How the instances of one role are measured, alike on both sides."""

    measure: Measure
    sharers: int = 1  # the number of processes among which shared pages are divided
    by_rss: bool = False  # use RSS alone, because one side has no kinds of memory
    age_s: float | None = None  # a level is taken no later than this in a process's life


def _mean(tables: Sequence[Mapping[K, float]]) -> dict[K, float]:
    keys = dict.fromkeys(key for table in tables for key in table)
    return {key: sum(table.get(key, 0) for table in tables) / len(tables) for key in keys}


def _keeps_growing(account: Account, decision: Decision) -> bool:
    """Whether an account's growth goes on, unlike a start-up, a stage or a warm-up that slows."""
    if decision.state is State.SETTLED or account.rate.shape is Shape.UNEVEN:
        return False
    return account.rate.is_steady or decision.state >= State.UNSETTLED


def _heap_parts(
    process: Process, time_s: float, heap_bytes: float, held: Iterable[tuple[Site, float]]
) -> dict[PartName, float]:
    """Split a process's heap into the ledger's parts.

    The traced part is the sum of the sites in `held`, so that the parts agree with the lines.
    """
    readings = ledger_of(process).claims
    claims: dict[LedgerPart, float] = defaultdict(float)
    claims |= {part: readings.get(part, Series()).at(time_s) for part in (RECLAIMABLE, FREE_HEAP)}
    for site, size in held:
        if part := part_of(site):
            claims[part] += size
    table = settle(np.array([heap_bytes]), claims)
    return {(part.kind.value, part.name): float(size) for part, (size,) in table.items()}


class MeasuredRole:
    """The processes of one run that have one role. `size` is how many of them run at once."""

    def __init__(self, job: Job, processes: Sequence[Process], size: int) -> None:
        self.name = processes[0].group
        self.size = size
        self.is_run = job.recording.mode == "run"
        self.in_steps = job.recording.in_steps
        self.is_long_enough = job.is_long_enough
        longest_s = max(process.end_s - process.start_s for process in processes)
        self.processes = [
            p for p in processes if p.end_s - p.start_s >= LEAST_LIFE_SHARE * longest_s
        ]
        self._gpus = job.gpus
        ids = {process.id for process in self.processes}
        decisions = {
            account: decision
            for cause in causes_of(job.while_running)
            for account, decision in cause.decisions.items()
            if account.process.id in ids and account.kind in _GROWING_KINDS and not account.cuda
        }
        self.has_risen = any(each.rate.shape is not Shape.UNEVEN for each in decisions)
        self._accounts = [each for each in decisions if _keeps_growing(each, decisions[each])]

    @property
    def is_brief(self) -> bool:
        """Whether the instances were too short-lived to have a level, and have only a peak."""
        readings = median(len(process.memory) for process in self.processes)
        return self.is_run and (readings < LEAST_READINGS or self.life_s < LEAST_LIFE_S)

    @property
    def life_s(self) -> float:
        return median(process.end_s - process.start_s for process in self.processes)

    @property
    def rate(self) -> float:
        """The mean growth of an instance, per second or per step."""
        return sum(account.rate.mid for account in self._accounts) / len(self.processes)

    @property
    def has_kinds(self) -> bool:
        """Whether every instance's memory is known by kind, and not only as RSS."""
        return all(len(p.memory) and "rss-only" not in p.gaps for p in self.processes)

    def time_s(self, process: Process, measurement: Measurement) -> float:
        """Return the time at which `process` is measured."""
        if measurement.measure == "peak":
            return own_peak_s(process)
        age_s = np.inf if measurement.age_s is None else measurement.age_s
        return min(settled_s(process), process.start_s + age_s)

    def _settled_kinds(self, process: Process, time_s: float, sharers: int) -> dict[str, float]:
        """Return a process's memory by kind at `time_s`, with shared pages divided by `sharers`.

        PSS would change with the number of instances, and with whatever else on the host maps the
        same libraries. So shared pages are divided alike on both sides.
        """
        memory = process.memory
        kinds = dict[str, float](memory_by_kind(process, time_s))
        kinds["file"] = memory.file.at(time_s) / sharers
        shared = kinds.get("shared", 0) * (self.size if len(process.detail) else 1)
        kinds["shared"] = shared / sharers
        if process.is_fork and len(process.detail):
            pss_bytes = process.detail.anonymous_pss.at(time_s)
            inherited = max(0.0, pss_bytes - own_cost_bytes(process, time_s))
            kinds["heap"] += inherited * ((self.size + 1) / (sharers + 1) - 1)
            # Memory that the process has gained since PSS was last read is all private.
            read_s = float(process.detail.start_s[process.detail.anonymous_pss.index_at(time_s)])
            kinds["heap"] += max(0, memory.anonymous.at(time_s) - memory.anonymous.at(read_s))
        elif len(process.detail):  # PSS is read less often than RSS, and so is out of date
            anonymous = memory.anonymous.at(time_s)
            kinds["heap"] += anonymous - process.detail.anonymous_pss.at(time_s)
        return kinds

    def _kinds(self, process: Process, measurement: Measurement) -> dict[str, float]:
        """Return a process's memory by kind. The kinds add up to its size."""
        time_s, memory = self.time_s(process, measurement), process.memory
        if measurement.measure == "gpu":
            held = (gpu.held[process.id] for gpu in self._gpus if process.id in gpu.held)
            return {"gpu": sum(each.at(time_s) for each in held)}
        if measurement.measure == "peak":
            mapped = {"file": memory.file.at(time_s), "shared": memory.shared.at(time_s)}
            mapped = {} if measurement.by_rss else mapped
            return {"heap": process.peak_rss_bytes - sum(mapped.values()), **mapped}
        if measurement.by_rss:
            return {"heap": process.rss.at(time_s)}
        return self._settled_kinds(process, time_s, measurement.sharers)

    def sizes(self, measurement: Measurement) -> list[float]:
        """Return each instance's size in bytes."""
        return [sum(self._kinds(each, measurement).values()) for each in self.processes]

    def kinds(self, measurement: Measurement) -> dict[str, float]:
        """Return the mean instance's bytes by kind of memory, such as heap and file."""
        return _mean([self._kinds(each, measurement) for each in self.processes])

    def _parts(self, process: Process, measurement: Measurement) -> dict[PartName, float]:
        parts: dict[PartName, float] = {}
        for kind, size in self._kinds(process, measurement).items():
            if kind == "heap" and measurement.by_rss:
                parts["resident", None] = size
            elif kind == "heap":
                held = self.held(process, measurement).items()
                parts |= _heap_parts(process, self.time_s(process, measurement), size, held)
            elif kind in (*_PLAIN_KINDS, "gpu"):
                parts[kind, None] = size
            else:
                parts[(Kind.STACKS.value, None) if kind == "stack" else ("runtime", kind)] = size
        return parts

    def parts(self, measurement: Measurement) -> dict[PartName, float]:
        """Return the mean instance's bytes by the ledger's parts, which split the heap further."""
        return _mean([self._parts(each, measurement) for each in self.processes])

    @cached_property
    def swing_bytes(self) -> float:
        """How far the median instance falls back from its highs, once it has settled."""

        def swing(process: Process) -> float:
            span_s, end_s = SETTLED_SHARE * (process.end_s - process.start_s), settled_s(process)
            late = process.private.between(end_s - span_s, end_s)
            falls = np.maximum.accumulate(late.high) - late.low if len(late) else [0]
            return float(np.percentile(falls, 75))

        return median(map(swing, self.processes))

    def held(self, process: Process, measurement: Measurement) -> dict[Site, float]:
        """Return the live bytes of each site of `process`, at the time that it is measured."""
        if measurement.measure == "peak":
            return with_pools(held_at_own_peak(process))
        if measurement.measure == "gpu":
            return {}
        held = held_between_readings(process, self.time_s(process, measurement))
        # A runtime's heap is a part of its own, whichever call happened to map it.
        return {x: size for x, size in held.items() if x.kind == "block" or not runtimes.heap_of(x)}

    def site_rates(self) -> dict[Site, float]:
        """Return each site's growth per second, summed over the role's processes."""
        rates: dict[Site, float] = defaultdict(float)
        for account in (each for each in self._accounts if each.kind is not Kind.STACKS):
            for site, size in account.sites.items():
                span_s = account.rate.end_s - account.rate.start_s
                rates[site] += size / span_s
        return rates


class Side:
    """A recording, with its accounting and its report."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.job = Job(recording)
        self.report = diagnose_job(self.job)

    @property
    def is_fleeting(self) -> bool:
        """Whether the run's largest process came and went too fast to get a record of its own."""
        brief = [each.peak_rss_bytes for host in self.recording.hosts for each in host.brief]
        kept = [each.peak_rss_bytes for each in self.job.processes]
        return max(brief, default=0) > max(kept, default=0)

    @cached_property
    def roles(self) -> dict[str, MeasuredRole]:
        """The run's roles by name, without processes that were never measured."""
        processes = defaultdict(list)
        for process in self.job.processes:
            if process.peak_rss_bytes or any(process.id in gpu.held for gpu in self.job.gpus):
                processes[process.group].append(process)
        sizes = {group.name: group.size for group in self.report.groups}
        return {
            name: MeasuredRole(self.job, found, sizes[name]) for name, found in processes.items()
        }
