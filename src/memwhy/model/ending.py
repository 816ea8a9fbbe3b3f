"""How a job ended."""

from dataclasses import dataclass
from typing import Literal

How = Literal["success", "stopped", "failed", "out-of-memory", "running", "unknown"]


@dataclass(frozen=True, kw_only=True)
class Ending:
    """`stopped` is by --for. `summary` is None when there is nothing to tell, as for a success."""

    how: How
    exit_code: int | None = None
    signal: int | None = None
    summary: str | None = None
