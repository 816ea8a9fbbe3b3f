"""The folder of one search: its throwaway files, and the trials so far, so that it can resume."""

import fcntl
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import msgspec

from memwhy.bisect.isolation import confinement
from memwhy.bisect.isolation.shield import Stage
from memwhy.bisect.tools import execute, last_words
from memwhy.errors import MemwhyError

SCRATCH = "scratch"


class Attempt(msgspec.Struct):
    value: str
    recording: str | None = None
    words: str = ""  # why there is no recording, or the last that the job printed


class Workshop:
    def __init__(self, folder: Path, allows_unprotected: bool) -> None:
        self._allows_unprotected = allows_unprotected
        self.scratch = folder / SCRATCH
        self._folder = folder
        self._list = folder / "trials.json"
        try:
            self._attempts = msgspec.json.decode(self._list.read_bytes(), type=list[Attempt])
        except (OSError, msgspec.DecodeError):
            self._attempts = []

    @cached_property
    def protection(self) -> confinement.Protection:
        """Raises where there is none. A trial that needs no copy does not ask."""
        return confinement.choose(self.scratch, self._allows_unprotected)

    def earlier(self, value: str, number: int) -> Attempt | None:
        attempts = [attempt for attempt in self._attempts if attempt.value == value]
        return attempts[number] if number < len(attempts) else None

    def keep(self, attempt: Attempt) -> Attempt:
        self._attempts.append(attempt)
        draft = self._list.with_suffix(".new")
        draft.write_bytes(msgspec.json.encode(self._attempts))
        draft.replace(self._list)
        return attempt

    def record(
        self, value: str, stage: Stage, for_s: float | None, holders: bool = False
    ) -> Attempt:
        recording = self._folder / f"trial-{len(self._attempts)}"
        shutil.rmtree(recording, ignore_errors=True)
        # As `memwhy run`, but with no report, and with none of the job's modules in its way.
        code = (
            f"import sys; sys.path[:] = {sys.path!r}; "
            "from memwhy.record.launch.supervisor import run; "
            "from memwhy.bisect.isolation.confinement import Confinement; "
            f"sys.exit(run(sys.argv[2:], output=sys.argv[1], for_s={for_s}, reports=False, "
            f"holders={holders}, before_exec={stage.confinement!r}.enter))"
        )
        command = [sys.executable, "-I", "-c", code, str(recording), *stage.command]
        result = execute(command, stage.folder, stage.environment, keeps_stdout=False)
        if not recording.is_dir():
            words = last_words(result.stderr).rpartition("MemwhyError: ")[2]
            return self.keep(Attempt(value, words=words))
        words = stage.confinement.explained(last_words(result.stderr))
        return self.keep(Attempt(value, str(recording), words))


def _stamps(command: Sequence[str]) -> list[tuple[int, int]]:
    """Trials of a script that has been edited since must not be resumed."""
    files = [os.stat(word) for word in command if os.path.isfile(word)]
    return [(file.st_size, file.st_mtime_ns) for file in files]


@contextmanager
def open_workshop(
    command: Sequence[str], *identity: object, allows_unprotected: bool
) -> Iterator[Workshop]:
    """Only an interruption leaves anything behind, and then only the trials' recordings."""
    key = repr((os.getcwd(), list(command), _stamps(command), identity))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve()
    folder = cache / "memwhy" / "bisect" / hashlib.sha256(key.encode()).hexdigest()[:16]
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise MemwhyError(
            f"cannot work in {folder}: {error.strerror}. Set XDG_CACHE_HOME to a writable folder."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MemwhyError("the same search is already running. Wait for it to end.") from None
        except OSError:
            pass  # a cluster's file system may have no locks
        scratch, done_with = folder / SCRATCH, folder
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(exist_ok=True)
        try:
            yield Workshop(folder, allows_unprotected)
        except KeyboardInterrupt:
            done_with = scratch
            raise
        except OSError as error:
            done_with = scratch
            raise MemwhyError(
                f"cannot go on: {error}. Check the free space in {cache}, and run the same "
                "command to resume."
            ) from None
        finally:
            shutil.rmtree(done_with, ignore_errors=True)
