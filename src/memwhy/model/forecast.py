"""The result of `forecast`. Its fields are those of the JSON: see docs/json.md."""

from dataclasses import dataclass
from typing import Literal

from memwhy.model.report import FORMAT, ReportedSite

Scale = Literal["ranks", "size"]


@dataclass(frozen=True)
class MeasuredRun:
    """One of the small runs. `value` is its number of ranks, or its size."""

    source: str
    value: float
    peak_bytes: int


@dataclass(frozen=True)
class ForecastSite(ReportedSite):
    """An allocating line whose `bytes` is what it is predicted to hold, in all processes.

    It grows as the `exponent`th power of the ranks or the size, and held `measured_bytes` in the
    runs.
    """

    exponent: float
    measured_bytes: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """The predicted memory of the whole job, on all its hosts, at `value` ranks or that size.

    For GPU memory, the figures are those of the process that needs most.
    """

    format: int = FORMAT
    summary: str
    scale: Scale
    value: float
    peak_bytes: int
    peak_interval: tuple[int, int]
    request_bytes: int
    request_interval: tuple[int, int]
    request_per_rank_bytes: int | None
    sites: tuple[ForecastSite, ...]
    other_bytes: int
    runs: tuple[MeasuredRun, ...]
    memory: Literal["host", "gpu"] = "host"
    gpu_bytes: int | None = None  # the size of the GPU
    largest_size: int | None = None  # the largest size that fits on that GPU
