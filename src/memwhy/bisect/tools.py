"""Runs the programs that a search needs, and leaves none of their processes behind."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from uv import find_uv_bin

from memwhy.masking.secrets import mask_text
from memwhy.probes import proc

TAIL_BYTES, TAIL_LINES, TAIL_CHARS = 1 << 14, 3, 400
OWNER = "MEMWHY_BISECT"
# These variables would send an installer, or Python itself, back to the user's environment.
ACTIVATION_VARIABLES = (
    "PYTHONHOME",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "UV_PYTHON",
    "UV_SYSTEM_PYTHON",
)


class Failed(Exception):
    """A trial will not build, install or run."""


def _end_leftovers(token: str) -> None:
    """Ranks and daemons leave the process group, but they keep the environment."""
    entry = f"{OWNER}={token}\0".encode()
    for _ in range(10):
        pids = [p for p in proc.list_pids() if entry in (proc.read(f"/proc/{p}/environ") or b"")]
        if not pids:
            return
        for pid in pids:
            try:
                os.kill(pid, signal.SIGKILL)
            except OSError:
                pass


def last_words(output: bytes) -> str:
    lines = [line.strip() for line in output.decode(errors="replace").splitlines()]
    return mask_text(" | ".join([line for line in lines if line][-TAIL_LINES:]))[-TAIL_CHARS:]


def execute(
    command: Sequence[str | Path],
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
    keeps_stdout: bool = True,
    before_exec: Callable[[], None] | None = None,
) -> subprocess.CompletedProcess[bytes]:
    """Output goes to files, since a daemon that is left over would keep a pipe open."""
    token = os.urandom(8).hex()
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        try:
            process = subprocess.Popen(
                command,
                cwd=folder,
                env={**(os.environ if environment is None else environment), OWNER: token},
                stdin=subprocess.DEVNULL,
                stdout=stdout if keeps_stdout else stderr,
                stderr=stderr,
                start_new_session=True,
                preexec_fn=before_exec,  # noqa: PLW1509
            )
        except OSError as error:
            raise Failed(f"cannot run {command[0]}: {error.strerror}") from None
        except subprocess.SubprocessError:
            raise Failed("the originals could not be protected from it") from None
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
        words = last_words(result.stderr or result.stdout)
        raise Failed(words or f"{result.args[0]} ended with status {result.returncode}")
    return result


def output_of(
    command: Sequence[str | Path],
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> str:
    return os.fsdecode(_checked(execute(command, folder, environment)).stdout)


def run_uv(
    arguments: Sequence[str], variables: Mapping[str, str]
) -> subprocess.CompletedProcess[bytes]:
    """Run memwhy's own uv, with no environment active. Raises `Failed` unless it exits with 0."""
    inherited = {k: v for k, v in os.environ.items() if k not in ACTIVATION_VARIABLES}
    return _checked(execute([find_uv_bin(), *arguments], None, {**inherited, **variables}))
