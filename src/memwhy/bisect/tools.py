"""Runs the programs that a search needs, such as git, uv, builds and trials.

No process of theirs is left behind, so that one trial cannot disturb the next.
"""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from uv import find_uv_bin

from memwhy.masking.secrets import mask_text
from memwhy.probes import proc

# How much of the end of a program's output is read, and how much of that a message quotes.
TAIL_BYTES, TAIL_LINES, TAIL_CHARS = 1 << 14, 3, 400
# A process may fork while it is being killed, so the search for leftovers is repeated.
MOST_KILL_ROUNDS = 10
# The variable that marks every descendant of one program, with a random token.
OWNER_VARIABLE = "MEMWHY_BISECT"
# These variables would send an installer, or Python itself, back to the user's environment.
ACTIVATION_VARIABLES = (
    "PYTHONHOME",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "UV_PYTHON",
    "UV_SYSTEM_PYTHON",
)


class TrialError(Exception):
    """A trial will not build, install or run."""


def _end_leftovers(token: str) -> None:
    """Kill the processes that carry `token` in their environment.

    MPI ranks and daemons leave the process group, but they keep the environment.
    """
    entry = f"{OWNER_VARIABLE}={token}\0".encode()
    for _ in range(MOST_KILL_ROUNDS):
        pids = [p for p in proc.list_pids() if entry in (proc.read(f"/proc/{p}/environ") or b"")]
        if not pids:
            return
        for pid in pids:
            try:
                os.kill(pid, signal.SIGKILL)
            except OSError:
                pass


def output_tail(output: bytes) -> str:
    """Return the last few lines of `output` as one line, with secrets masked."""
    lines = [line.strip() for line in output.decode(errors="replace").splitlines()]
    return mask_text(" | ".join([line for line in lines if line][-TAIL_LINES:]))[-TAIL_CHARS:]


def execute(
    command: Sequence[str | Path],
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
    keeps_stdout: bool = True,
    before_exec: Callable[[], None] | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """Run `command` to its end, and kill whatever it left running.

    The result has all of stdout and the end of stderr. Unless `keeps_stdout`, both go to stderr.
    Raises `TrialError` only if the command cannot start.
    """
    token = os.urandom(8).hex()
    # Output goes to files, since a daemon that is left over would keep a pipe open.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env={**(os.environ if environment is None else environment), OWNER_VARIABLE: token},
                stdin=subprocess.DEVNULL,
                stdout=stdout if keeps_stdout else stderr,
                stderr=stderr,
                start_new_session=True,
                preexec_fn=before_exec,  # noqa: PLW1509
            )
        except OSError as error:
            raise TrialError(f"cannot run {command[0]}: {error.strerror}") from None
        except subprocess.SubprocessError:
            raise TrialError("the originals could not be protected from it") from None
        try:
            status = process.wait()
        finally:
            try:
                os.killpg(process.pid, signal.SIGKILL)
            except OSError:
                pass
            _end_leftovers(token)
            process.wait()
        stdout.seek(0)
        stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - TAIL_BYTES))
        return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())


def _checked(result: subprocess.CompletedProcess[bytes]) -> subprocess.CompletedProcess[bytes]:
    if result.returncode:
        words = output_tail(result.stderr or result.stdout)
        raise TrialError(words or f"{result.args[0]} ended with status {result.returncode}")
    return result


def output_of(
    command: Sequence[str | Path],
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> str:
    """Run `command`, and return its stdout. Raises `TrialError` unless it exits with 0."""
    return os.fsdecode(_checked(execute(command, folder, environment)).stdout)


def run_uv(
    arguments: Sequence[str], variables: Mapping[str, str]
) -> subprocess.CompletedProcess[bytes]:
    """Run memwhy's own uv, with no environment active. Raises `TrialError` on failure."""
    inherited = {k: v for k, v in os.environ.items() if k not in ACTIVATION_VARIABLES}
    return _checked(execute([find_uv_bin(), *arguments], None, {**inherited, **variables}))
