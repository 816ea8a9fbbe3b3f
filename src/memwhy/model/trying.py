"""The result of `memwhy try`, which reruns a job with each cure. The fields are the JSON's."""

from dataclasses import dataclass
from typing import Literal

from memwhy.model.report import FORMAT, Finding

# From the best to the worst.
CureOutcome = Literal["cured", "better", "same", "unclear", "worse", "failed"]


@dataclass(frozen=True, kw_only=True)
class CureTrial:
    """The job run with one cure. The figures are those of its last run."""

    cure: str
    settings: dict[str, str]
    package: str | None = None
    version: str | None = None
    outcome: CureOutcome = "unclear"
    detail: str = ""
    runs: int = 0
    peak_bytes: int | None = None
    bytes_per_second: float | None = None
    cpu_ratio: float | None = None  # CPU time over the original run's, for the same work
    command: tuple[str, ...] = ()  # the command that applies the cure


@dataclass(frozen=True, kw_only=True)
class Trials:
    """The cures that were tried, best first. `best` is the index of one that cured the job."""

    format: int = FORMAT
    summary: str
    finding: Finding | None = None  # the original run's problem, which was to be cured
    peak_bytes: int | None = None
    bytes_per_second: float | None = None
    trials: tuple[CureTrial, ...] = ()
    best: int | None = None
    skipped: tuple[str, ...] = ()  # why each other cure was not tried
    is_interrupted: bool = False
