"""The working folder of one `bisect` or `try`, under ~/.cache/memwhy/bisect.

The folder holds the throwaway copies, each trial's recording, and a list of the trials so far. Its
name is a hash of the request, so the same command resumes after an interruption.
"""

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
from memwhy.bisect.isolation.sandbox import TrialSetup
from memwhy.bisect.tools import execute, output_tail
from memwhy.errors import MemwhyError

SCRATCH = "scratch"


class Attempt(msgspec.Struct):
    """One run of a trial, as it is stored in trials.json."""

    value: str
    recording: str | None = None
    words: str = ""  # why there is no recording, or the last that the job printed


class Workspace:
    """Records trials, and remembers them. Copies belong in `scratch`."""

    def __init__(self, folder: Path, allows_unprotected: bool) -> None:
        self._allows_unprotected = allows_unprotected
        self.scratch = folder / SCRATCH
        self._folder = folder
        self._attempts_file = folder / "trials.json"
        try:
            self._attempts = msgspec.json.decode(
                self._attempts_file.read_bytes(), type=list[Attempt]
            )
        except (OSError, msgspec.DecodeError):
            self._attempts = []

    @cached_property
    def protection(self) -> confinement.Protection:
        """The best protection that works here. Raises `MemwhyError` if there is none.

        A trial that needs no copy does not ask, so it runs anywhere.
        """
        return confinement.choose(self.scratch, self._allows_unprotected)

    def earlier(self, value: str, number: int) -> Attempt | None:
        """Return the run of `value` with this number, counted from 0, if it was already made."""
        attempts = [attempt for attempt in self._attempts if attempt.value == value]
        return attempts[number] if number < len(attempts) else None

    def keep(self, attempt: Attempt) -> Attempt:
        """Add a run to the list on disk, and return it."""
        self._attempts.append(attempt)
        draft = self._attempts_file.with_suffix(".new")
        draft.write_bytes(msgspec.json.encode(self._attempts))
        draft.replace(self._attempts_file)
        return attempt

    def record(
        self, value: str, setup: TrialSetup, for_s: float | None, holders: bool = False
    ) -> Attempt:
        """Run one trial under the recorder, for at most `for_s`, and keep the result."""
        recording = self._folder / f"trial-{len(self._attempts)}"
        shutil.rmtree(recording, ignore_errors=True)
        # As `memwhy run`, but with no report, and with none of the job's modules in its way.
        code = (
            f"import sys; sys.path[:] = {sys.path!r}; "
            "from memwhy.record.launch.supervisor import run; "
            "from memwhy.bisect.isolation.confinement import Confinement; "
            f"sys.exit(run(sys.argv[2:], output=sys.argv[1], for_s={for_s}, reports=False, "
            f"holders={holders}, before_exec={setup.confinement!r}.enter))"
        )
        command = [sys.executable, "-I", "-c", code, str(recording), *setup.command]
        result = execute(command, setup.folder, setup.environment, keeps_stdout=False)
        if not recording.is_dir():
            words = output_tail(result.stderr).rpartition("MemwhyError: ")[2]
            return self.keep(Attempt(value, words=words))
        words = setup.confinement.explained(output_tail(result.stderr))
        return self.keep(Attempt(value, str(recording), words))


def _stamps(command: Sequence[str]) -> list[tuple[int, int]]:
    """Return the size and mtime of each file in `command`, so that an edit starts a new search."""
    files = [os.stat(word) for word in command if os.path.isfile(word)]
    return [(file.st_size, file.st_mtime_ns) for file in files]


@contextmanager
def open_workspace(
    command: Sequence[str], *identity: object, allows_unprotected: bool
) -> Iterator[Workspace]:
    """Open and lock the folder of the search that `command` and `identity` describe.

    The folder is removed at the end. After Ctrl-C or an OSError the recordings stay, to resume
    from.
    """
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
        scratch, to_remove = folder / SCRATCH, folder
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(exist_ok=True)
        try:
            yield Workspace(folder, allows_unprotected)
        except KeyboardInterrupt:
            to_remove = scratch
            raise
        except OSError as error:
            to_remove = scratch
            raise MemwhyError(
                f"cannot go on: {error}. Check the free space in {cache}, and run the same "
                "command to resume."
            ) from None
        finally:
            shutil.rmtree(to_remove, ignore_errors=True)
