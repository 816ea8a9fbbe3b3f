import gc
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import (
    MEMWHY,
    OFFLINE,
    PROGRAMS,
    ROOT,
    building,
    needs,
    wait_for_process,
)
from support.runs import Run

pytest_plugins = ["support.scheduling"]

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
# Without cached bytecode, each of the tests' many Pythons would compile its modules again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Or an MPICH rank spins while it waits for another, and takes the core that the other needs.
os.environ["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"
# Started in the background or by nohup, the tests would hand these on to every job as ignored.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
    signal.signal(number, signal.SIG_DFL)

OUTPUT = ("-o", "recording")
# The folders and files of tests/integration that judge a job by random samples, or by what the
# recorder learns in a fixed time on shared cores. No test of harm to the job, of privacy or of a
# lost recording belongs here: a rare failure there is a fault.
RERUN = {
    "alerts",
    "runtimes",
    "test_gpu",
    "test_gpu_lines",
    "test_other_allocators",
    "test_peaks",
    "test_pytest_plugin",
    "test_real_findings",
    "test_tracer",
    "test_try",
    "test_tutorial",
}


def pytest_collection_modifyitems(items):
    """Give the tests in RERUN a second attempt, which the summary lists."""
    for item in items:
        if "integration" in item.path.parts and RERUN & {item.path.parent.name, item.path.stem}:
            item.add_marker(pytest.mark.flaky(reruns=1))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the modules and the tests, which live to the end."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True, scope="session")
def build_cache(tmp_path_factory, worker_id):
    """Each worker's folder lies in the session's."""
    own = tmp_path_factory.getbasetemp()
    building.cache = (own if worker_id == "master" else own.parent) / "built"


@pytest.fixture(autouse=True, scope="session")
def own_state_folder(tmp_path_factory):
    """Recordings with the default name are staged there."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def unreported_memwhy(tmp_path_factory):
    """The real command, linked into a folder where it finds another entry script."""
    folder = tmp_path_factory.mktemp("bin")
    script = (ROOT / "tests" / "support" / "unreported_main.py").read_text()
    (folder / ".memwhy-main").write_text(f"#!{sys.executable}\n{script}")
    (folder / "memwhy").symlink_to(MEMWHY)
    return folder / "memwhy"


@pytest.fixture
def reports(request):
    """Whether `memwhy run` prints its report, which takes a Python of its own and numpy."""
    closest = (x.name for x in request.node.iter_markers() if x.name in ("reported", "unreported"))
    return next(closest, "reported") == "reported"


@pytest.fixture
def start(tmp_path, reports, unreported_memwhy):
    """Start `memwhy run` in a session of its own, which is ended with the test.

    `within` is a command that runs it, such as a launcher.
    """
    started, program = [], MEMWHY if reports else unreported_memwhy

    def start(*command, flags=(), env=None, offline=False, within=(), output=OUTPUT, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        supervisor = subprocess.Popen(
            ([OFFLINE] if offline else [])
            + [*within, program, "run", *output, *flags, "--", *map(str, command)],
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
def finish(tmp_path, reports):
    def finish(supervisor, text=None):
        stdout, stderr = supervisor.communicate(text, timeout=180)
        assert "Traceback" not in (stderr or "") or "memwhy/" not in stderr
        run = Run(tmp_path / "recording", supervisor.returncode, stdout, stderr)
        if not reports and run.folder.exists():
            assert run.text  # every recording must still be fit to print
        return run

    return finish


@pytest.fixture
def record(start, finish):
    return lambda *command, text=None, **options: finish(start(*command, **options), text)


@pytest.fixture
def service(tmp_path):
    """Start a command without memwhy. It is ended with the test."""
    started = []

    def service(*command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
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
def record_until(start, finish, tmp_path):
    """Run a job that waits for its input to end, until a process's record meets a condition."""

    def record_until(condition, *command, **options):
        supervisor = start(*command, **options)
        waiting = wait_for_process(tmp_path / "recording", condition)
        run = finish(supervisor)
        run.waiting = waiting
        return run

    return record_until


@pytest.fixture
def hold(record_until):
    """Run a job that waits for its input to end, until the recording shows what it holds."""

    def hold(*command, least_bytes, readings=2, **options):
        def is_held(process):
            sizes = process.sites.low
            return (
                len(sizes) >= readings and least_bytes < sizes[-readings].sum() == sizes[-1].sum()
            )

        run = record_until(is_held, *command, **options)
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
        needs(compiler)
        output = output or source.stem
        usual = ["-O", "-g"] if compiler == "rustc" else ["-O2", "-g", "-pthread"]
        building.build_into(
            tmp_path, lambda place: [compiler, *usual, source, "-o", place / output, *flags]
        )
        return tmp_path / output

    return build
