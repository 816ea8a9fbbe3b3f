"""Counts the errors that the recorder survives. With MEMWHY_DEBUG=1, also logs the recorder's
work."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from memwhy.store import records

# After this many of a kind, a failure is logged and recorded only when its count has doubled.
EACH_UP_TO = 4


def _debug_log_path(folder: str) -> str:
    run, recorder = os.path.split(folder)
    return f"{run}.{recorder}.log"


class Failures:
    """Counts errors by step and type, and passes their records to `write`."""

    def __init__(self, folder: str, write: Callable[[records.FailureRecord], None]) -> None:
        self._write = write
        self._counts: Counter[tuple[str, str]] = Counter()
        self._logger = None
        if os.environ.get("MEMWHY_DEBUG", "0") not in ("", "0"):
            import logging  # only here, as it would add to every run's start-up

            with suppress(OSError):
                path = _debug_log_path(folder)
                os.close(os.open(path, os.O_CREAT, 0o600))
                logging.raiseExceptions = False
                line = "%(asctime)s %(levelname)s %(message)s"
                logging.basicConfig(filename=path, level=logging.DEBUG, format=line, force=True)
                self._logger = logging.getLogger("memwhy")

    def log(self, message: str, *arguments: object) -> None:
        """Add a line to the debug log, if there is one."""
        if self._logger:
            self._logger.debug(message, *arguments)

    def count(self, step: str, error: BaseException) -> None:
        """Count an error. Only its type is recorded, as its message may hold the job's data."""
        kind = (step, type(error).__name__)
        self._counts[kind] += 1
        count = self._counts[kind]
        if count <= EACH_UP_TO or count.bit_count() == 1:
            self._write(records.FailureRecord(step=step, error=kind[1], count=count))
            if self._logger:
                self._logger.error("%s failed, %d times so far", step, count, exc_info=error)

    @contextmanager
    def counted(self, step: str) -> Iterator[None]:
        """Count and swallow any exception that the block raises."""
        try:
            yield
        except Exception as error:
            self.count(step, error)

    def write_totals(self) -> None:
        """Record the final count of each kind of error."""
        for (step, error), count in self._counts.items():
            self._write(records.FailureRecord(step=step, error=error, count=count))
