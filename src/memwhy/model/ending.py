"""How a job ended."""

from dataclasses import dataclass
from typing import Literal

How = Literal["success", "stopped", "interrupted", "failed", "out-of-memory", "running", "unknown"]


@dataclass(frozen=True, kw_only=True)
class Ending:
    """How a job ended.

    `stopped` means by --for, and `interrupted` by anyone else's request, such as Ctrl-C. The exit
    code or the signal is that of the process that `summary` names. `summary` is None if all went
    well.
    """

    how: How
    exit_code: int | None = None
    signal: int | None = None
    summary: str | None = None
