"""The results of `compare` and `bisect`. Their fields are those of the JSON."""

from dataclasses import dataclass
from typing import Literal

from memwhy.holder import State
from memwhy.model.report import FORMAT, Finding, PeakPart, ReportedSite

ComparisonVerdict = Literal["regression", "improvement", "same", "inconclusive"]
CureState = Literal["cured", "not-cured", "cannot-tell"]
Measure = Literal["level", "peak", "gpu"]
Statistic = Literal["median", "largest", "mean"]
Subject = Literal["groups", "peak", "gpu-peak", "host"]
Direction = Literal["introduced", "fixed"]
Outcome = Literal["good", "bad", "skipped", "unclear"]


@dataclass(frozen=True, kw_only=True)
class GroupChange:
    """The processes with one role, compared between the two runs.

    `before_bytes` and `after_bytes` are those of the median process, and `before_size` and
    `after_size` count the processes. Rates, `memory` and `libraries` are means per process.
    """

    name: str
    before_name: str | None
    change: Literal["higher", "lower", "same", "added", "removed"]
    measure: Measure
    statistic: Statistic  # the statistic over the processes that `change` describes
    # The age at which sizes were taken, if the runs grow and differ in length.
    age_seconds: float | None
    before_bytes: int | None
    after_bytes: int | None
    before_largest_bytes: int | None
    after_largest_bytes: int | None
    before_total_bytes: int | None
    after_total_bytes: int | None
    noise_bytes: int | None
    before_size: int
    after_size: int
    before_bytes_per_second: float | None
    after_bytes_per_second: float | None
    memory: dict[str, int]
    libraries: dict[str, int]


@dataclass(frozen=True)
class SiteChange(ReportedSite):
    """An allocation site whose `bytes` is its change, and may be negative."""

    before_bytes: int
    after_bytes: int
    bytes_per_second: float


@dataclass(frozen=True)
class PeakChange:
    """The change in the whole job's peak.

    `parts` are the changes in the report's `peak_parts`, and `sites` are summed over all processes.
    """

    before_bytes: int
    after_bytes: int
    parts: dict[str, int]
    sites: tuple[SiteChange, ...]


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    """The change that the verdict is about, summed over all processes.

    Its `parts` are changes too, and add up to it.
    """

    subject: Subject
    groups: tuple[str, ...]  # their names, if they are the subject
    before_bytes: int
    after_bytes: int
    parts: tuple[PeakPart, ...]
    sites: tuple[SiteChange, ...]


@dataclass(frozen=True, kw_only=True)
class HolderSide:
    """A holder in one run. The figures are means over the processes in which it was found."""

    retained_bytes: int
    bytes_per_second: float
    processes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class HolderChange:
    """A holder in both runs. A side is None if it was not found there, so its size is unknown."""

    state: State
    path: tuple[str, ...]
    container_type: str | None
    before: HolderSide | None
    after: HolderSide | None


@dataclass(frozen=True)
class Change:
    """Something other than memory that differs. None means that it is absent on that side."""

    kind: str
    name: str
    before: str | None
    after: str | None
    on_changed_stack: bool = False


@dataclass(frozen=True)
class HostChange:
    """The hosts' own totals, which decide only when no processes are listed."""

    before_used_bytes: int | None
    after_used_bytes: int | None
    before_available_bytes: int | None
    after_available_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class ProblemOutcome:
    """Whether the second run cured one problem of the first."""

    summary: str
    outcome: CureState
    reason: str


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What changed from one run, or one pasted text, to another."""

    format: int = FORMAT
    verdict: ComparisonVerdict
    summary: str
    groups: tuple[GroupChange, ...]
    memory: dict[str, int]
    sites: tuple[SiteChange, ...]
    peak: PeakChange | None
    changes: tuple[Change, ...]
    new_problems: tuple[Finding, ...]
    gone_problems: tuple[Finding, ...]
    host: HostChange
    problems: tuple[ProblemOutcome, ...] = ()
    gpu_peak: PeakChange | None = None  # its parts are tensors, cache and other
    breakdown: Breakdown | None = None
    holders: tuple[HolderChange, ...] = ()  # at the breakdown's moment
    # The second run's, where the first has them more slowly.
    worse_problems: tuple[Finding, ...] = ()
    duration_seconds: float | None = None  # of the longer side


@dataclass(frozen=True)
class Culprit:
    """A package and its version (None if it was removed), or the name `commit` and a hash."""

    name: str
    value: str | None
    detail: str | None = None


@dataclass(frozen=True)
class Trial:
    """One run of the command during a search."""

    value: str
    outcome: Outcome
    detail: str


@dataclass(frozen=True, kw_only=True)
class Bisection:
    """The result of a search. If `is_range`, the fault lies with one of the `culprits`."""

    format: int = FORMAT
    summary: str
    direction: Direction | None
    culprits: tuple[Culprit, ...] = ()
    is_range: bool = False
    is_confirmed: bool = False
    criterion: str | None = None
    untested: tuple[Change, ...] = ()
    sites: tuple[SiteChange, ...] = ()
    trials: tuple[Trial, ...]
