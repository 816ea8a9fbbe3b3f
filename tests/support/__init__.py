"""Helpers for the tests that use real processes."""

import contextlib
import fcntl
import gc
import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from memwhy import cli
from memwhy.diagnose import diagnose
from memwhy.errors import MemwhyError
from memwhy.render.json import render_json
from memwhy.sources import load
from memwhy.store.reader import read_recording

pytest.register_assert_rewrite(
    "support.allocators", "support.keepers", "support.bisecting", "support.pasting"
)

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "tests" / "data" / "programs"
CASES = ROOT / "benchmarks" / "cases"
OFFLINE = ROOT / "benchmarks" / "offline"
MEMWHY = str(Path(sys.executable).with_name("memwhy"))
PYTHON = Path(sys.executable).name
MIB = 1 << 20


def wait_for(condition, limit_s=120):
    """Poll until the condition is true. A costly one is polled less often, to spare the cores."""
    deadline, began_s = time.monotonic() + limit_s, time.thread_time()
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(min(0.5, max(0.05, 20 * (time.thread_time() - began_s))))
        began_s = time.thread_time()
    return result


def wait_for_recording(folder, condition):
    """Read a recording as it grows, until it shows something."""

    def look():
        try:
            return condition(read_recording([str(folder)]))
        except MemwhyError:
            return None

    return wait_for(look)


def wait_for_process(folder, condition):
    """The first process that shows something, as it was recorded by then."""
    return wait_for_recording(
        folder, lambda found: next(filter(condition, found.processes.values()), None)
    )


def has_gaps(process):
    """Whether the recorder has noted something that it cannot see of the process."""
    return bool(process.gaps)


def memwhy(*arguments, **options):
    command = [MEMWHY, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def memwhy_inline(*arguments, cwd="."):
    """Like `memwhy`, but in this process, which has the code loaded already. It is for commands
    that only read files, where the test is about the answer and not about the process."""
    argv = ["memwhy", *map(str, arguments)]
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), write_through=True) for _ in range(2))
    with (
        contextlib.chdir(cwd),
        mock.patch.multiple(sys, argv=argv, stdout=stdout, stderr=stderr),
        mock.patch.multiple(gc, disable=mock.DEFAULT, freeze=mock.DEFAULT),
        pytest.raises(SystemExit) as ending,
    ):
        cli.main()
    texts = (each.buffer.getvalue().decode() for each in (stdout, stderr))
    return subprocess.CompletedProcess(argv, ending.value.code, *texts)


def report_of(*sources):
    """The JSON of `memwhy report`, without the cost of starting another Python."""
    return json.loads(render_json(diagnose(load([*map(str, sources)]))))


def leaking(report):
    """The host and label of each process in the report's one problem."""
    (leak,) = (each for each in report["findings"] if each["severity"] == "problem")
    places = {p["id"]: (p["host"], p["label"]) for p in report["processes"]}
    return sorted(places[id_] for id_ in leak["processes"])


def children_of(pid):
    listing = subprocess.run(
        ["ps", "-ww", "-o", "pid=,args=", "--ppid", str(pid)],
        capture_output=True,
        text=True,
        check=False,
    )
    pairs = (line.split(maxsplit=1) for line in listing.stdout.splitlines())
    return {int(child): command for child, command in pairs}


def recorder_of(supervisor):
    return wait_for(
        lambda: next(
            (p for p, args in children_of(supervisor.pid).items() if "job_recorder" in args), None
        )
    )


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
    for python in filter(None, found):
        if subprocess.run([python, "-c", ""], capture_output=True, check=False).returncode == 0:
            return str(python)
    pytest.skip(f"Python {version} is not installed")


def find_library(name):
    found = [*Path("/usr/lib").glob(f"*/{name}"), *Path("/usr/lib64").glob(name)]
    return str(found[0]) if found else pytest.skip(f"{name} is not installed")


def functions(site):
    return [frame["function"] or "" for frame in site["stack"]]


def site_in(sites, function):
    return next(site for site in sites if any(function in name for name in functions(site)))


def unshared(*flags):
    """The start of a command that runs in namespaces of its own."""
    command = ["unshare", *(["-r"] if os.geteuid() else []), *flags]
    if subprocess.run([*command, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this machine does not allow new namespaces")
    return command


def case_environment(name):
    """The environment of one run of the accuracy benchmark, which is built once."""
    accuracy = runpy.run_path(str(ROOT / "benchmarks" / "accuracy.py"))
    return accuracy["build_environment"](accuracy["load_runs"](f"{CASES}/{name}")[0])


def after(line, *namespaces):
    """The start of a command that runs after a shell line, in new namespaces if any are named."""
    return [*(unshared(*namespaces) if namespaces else []), "sh", "-ec", f'{line}; exec "$@"', "sh"]


def needs(*programs, root=False):
    if root and os.geteuid():
        pytest.skip("it takes root")
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def _built_once(name, commands_for):
    """Tests run side by side, and may want the same environment or micromamba's one cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "memwhy-tests"
    cache.mkdir(parents=True, exist_ok=True)
    prefix = cache / re.sub(r"\W+", "-", name)
    with open(cache / f"{name.split()[0]}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "ready").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            for command in commands_for(prefix):
                subprocess.run(command, check=True)
            (prefix / "ready").touch()
    return prefix


def conda_environment(*packages):
    """An environment from conda-forge."""
    needs("micromamba")
    create = ["micromamba", "create", "-qy", "-c", "conda-forge", *packages, "-p"]
    return _built_once(" ".join(["conda", *packages]), lambda prefix: [[*create, prefix]])


def environment_with(*packages):
    """A virtual environment's folder of programs."""

    def commands_for(prefix):
        yield [sys.executable, "-m", "venv", prefix]
        yield [prefix / "bin" / "pip", "install", "--quiet", *packages]

    return _built_once(" ".join(packages), commands_for) / "bin"
