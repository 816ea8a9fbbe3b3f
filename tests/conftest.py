import os
import shutil
import signal
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import MEMWHY, OFFLINE, PROGRAMS, report_of, wait_for_process

from memwhy.model.recording import Process
from memwhy.store.reader import read_recording

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
    database=None,
    max_examples=60,
)
settings.load_profile("seeded")
os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# Unbuffered, print writes its newline apart, and the lines of a job's processes get mixed up.
os.environ.pop("PYTHONUNBUFFERED", None)
# Started in the background or by nohup, the tests would hand these on to every job as ignored.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
    signal.signal(number, signal.SIG_DFL)

OUTPUT = ("-o", "recording")
# These check that the job is unharmed, its data stays private and no recording is lost. A rare
# failure there is a fault, so they get no second attempt.
NEVER_RERUN = {
    "test_bisect_indexes",
    "test_bisect_isolation",
    "test_data_stays_out",
    "test_faults",
    "test_guards",
    "test_inheritance",
    "test_job_comes_first",
    "test_sharing",
    "test_walk_is_harmless",
}


def pytest_collection_modifyitems(items):
    """Give the other integration tests a second attempt, which the summary lists.

    They judge live jobs by random samples, on cores that they share, and about one in a thousand
    runs is unlucky.
    """
    for item in items:
        if "integration" in item.path.parts and item.path.stem not in NEVER_RERUN:
            item.add_marker(pytest.mark.flaky(reruns=1))


@pytest.fixture(autouse=True, scope="session")
def own_state_folder(tmp_path_factory):
    """Recordings with the default name are staged there."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@dataclass
class Run:
    folder: Path
    status: int
    stdout: str
    stderr: str
    # Set by `hold`: the process as it waited. Its last reading may catch it freeing its memory.
    waiting: Process | None = None

    @cached_property
    def report(self):
        return report_of(self.folder)

    @cached_property
    def recording(self):
        return read_recording([str(self.folder)])

    @property
    def problems(self):
        return [each for each in self.report["findings"] if each["severity"] == "problem"]

    @property
    def blind_spots(self):
        return " ".join(f"{s['summary']} {s['advice']}" for s in self.report["blind_spots"])

    @property
    def labels(self):
        return [process["label"] for process in self.report["processes"]]

    @property
    def root(self):
        return next(each for each in self.recording.processes.values() if each.is_root)


@pytest.fixture
def start(tmp_path):
    """Start `memwhy run` in a session of its own, which is ended with the test.

    `within` is a command that runs it, such as a launcher.
    """
    started = []

    def start(*command, flags=(), env=None, offline=False, within=(), output=OUTPUT, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        supervisor = subprocess.Popen(
            ([OFFLINE] if offline else [])
            + [*within, MEMWHY, "run", *output, *flags, "--", *map(str, command)],
            cwd=tmp_path,
            env=os.environ | (env or {}),
            start_new_session=True,
            text=True,
            errors="backslashreplace",
            **(pipes | options),
        )
        started.append(supervisor)
        return supervisor

    yield start
    for supervisor in started:
        if supervisor.poll() is None:
            os.killpg(supervisor.pid, signal.SIGKILL)
            supervisor.wait()


@pytest.fixture
def finish(tmp_path):
    def finish(supervisor, text=None):
        stdout, stderr = supervisor.communicate(text, timeout=180)
        assert "Traceback" not in (stderr or "") or "memwhy/" not in stderr
        return Run(tmp_path / "recording", supervisor.returncode, stdout, stderr)

    return finish


@pytest.fixture
def record(start, finish):
    return lambda *command, text=None, **options: finish(start(*command, **options), text)


@pytest.fixture
def service(tmp_path):
    """Start a command without memwhy. It is ended with the test."""
    started = []

    def service(*command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen([*map(str, command)], cwd=tmp_path, text=True, **pipes))
        return started[-1]

    yield service
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def watch(service):
    return lambda pid, *flags: service(MEMWHY, "watch", *OUTPUT, *flags, pid)


@pytest.fixture
def hold(start, finish, tmp_path):
    """Run a job that waits for its input to end, until the recording shows what it holds."""

    def hold(*command, least_bytes, readings=2, **options):
        supervisor = start(*command, **options)
        waiting = wait_for_process(
            tmp_path / "recording",
            lambda p: (
                len(p.sites) >= readings
                and least_bytes < p.sites.low[-readings].sum() == p.sites.low[-1].sum()
            ),
        )
        run = finish(supervisor)
        run.waiting = waiting
        assert run.status == 0
        return run

    return hold


@pytest.fixture
def script(tmp_path):
    """Write a Python job, and return the command that runs it."""

    def script(source, name="job.py", python=sys.executable):
        (tmp_path / name).write_text(textwrap.dedent(source).lstrip("\n"))
        return python, name

    return script


@pytest.fixture
def build(tmp_path):
    """Compile one of tests/data/programs."""

    def build(name, *flags, output=None):
        source = PROGRAMS / name
        compiler = {".c": "cc", ".cc": "c++", ".rs": "rustc"}[source.suffix]
        if not shutil.which(compiler):
            pytest.skip(f"{compiler} is not installed")
        target = tmp_path / (output or source.stem)
        usual = ["-O", "-g"] if compiler == "rustc" else ["-O2", "-g", "-pthread"]
        subprocess.run([compiler, *usual, source, "-o", target, *flags], check=True)
        return target

    return build
