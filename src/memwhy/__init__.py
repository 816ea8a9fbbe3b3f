"""memwhy tells you why a job's memory grows.

Jobs import this package for `mark`, so importing it must stay cheap.
"""

from __future__ import annotations

from memwhy._marks import mark
from memwhy.errors import MemwhyError

TYPE_CHECKING = False  # importing typing would slow the job's start
if TYPE_CHECKING:
    from os import PathLike
    from typing import Any

    from memwhy._results import Comparison, Report

__all__ = ["MemwhyError", "compare", "mark", "open"]
__version__ = "0.1.0"


def open(path: str | PathLike[str], *more: str | PathLike[str]) -> Report:
    """Diagnose a recording, or a file of pasted text, as `memwhy report` does.

    Several paths are merged as the hosts of one job. The result has the fields of `report --json`.
    Raises MemwhyError, with the cause and the way out, if it cannot be read.
    """
    from memwhy._results import Report

    return Report._read(path, *more)


def compare(
    before: str | PathLike[str] | Report, after: str | PathLike[str] | Report
) -> Comparison:
    """Compare two runs, each given as a path or as a result of `open`.

    The result has the fields of `compare --json`.
    """
    from memwhy._results import Comparison

    return Comparison._between(before, after)


def load_ipython_extension(shell: Any) -> None:
    """Register the notebook magics. IPython calls this for `%load_ext memwhy`."""
    shell.extension_manager.load_extension("memwhy.notebook")
