"""A wheel works outside the checkout, with the tracer inside, however it is installed."""

import json
import os
import re
import subprocess
import sys
import sysconfig

import pytest
from support import ROOT, memwhy

from memwhy.cli import COMMANDS


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    run("uv", "build", "--quiet", "--python", sys.executable, "--out-dir", dist, ROOT)
    (wheel,) = dist.glob("memwhy-*-py3-none-*.whl")
    return wheel


def keeps_the_jobs_settings(command, tmp_path, **env):
    """Whether an ignored SIGPIPE and a variable that a shell would drop reach the job."""
    env = {"PATH": os.defpath, "PYTHONHOME": "/nowhere", "a.b": "kept"} | env
    job = ["cat", "/proc/self/environ", "/proc/self/status"]
    seen = run(command, "run", "--", *job, cwd=tmp_path, env=env, restore_signals=False)
    return b"a.b=kept" in seen and bool(int(re.search(rb"SigIgn:\t(\w+)", seen)[1], 16) & 1 << 12)


def test_a_wheel_built_from_the_sdist_installs_anywhere(wheel, tmp_path):
    venv = tmp_path / "a folder with spaces"
    run("uv", "venv", "--quiet", "--python", sys.executable, venv)
    run(
        "uv", "pip", "install", "--quiet", "--python", venv, "-c", ROOT / "requirements.lock", wheel
    )
    job = [sys.executable, "-c", "import time\ndata = b'x' * 50_000_000\ntime.sleep(2)"]
    run(venv / "bin" / "memwhy", "run", "-o", tmp_path / "out", "--", *job)
    report = json.loads(run(venv / "bin" / "memwhy", "report", "--json", tmp_path / "out"))
    assert report["peak_sites"][0]["caller"]["line"] == 2
    assert keeps_the_jobs_settings(venv / "bin" / "memwhy", tmp_path)

    # pip names the interpreter in another way than uv, and pipx links to the command.
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin" / "python", "--quiet", "install"]
    run(*pip, "--no-deps", "--force-reinstall", "--no-compile", wheel)
    (link := tmp_path / "memwhy").symlink_to(venv.relative_to(tmp_path) / "bin" / "memwhy")
    assert keeps_the_jobs_settings(link, tmp_path)

    # An environment module makes it, and what it needs, known through PYTHONPATH alone.
    run("uv", "venv", "--quiet", "--python", sys.executable, bare := tmp_path / "bare")
    target = tmp_path / "target"
    run("uv", "pip", "install", "--quiet", "--python", bare, "--no-deps", "--target", target, wheel)
    path = f"{target}:{sysconfig.get_path('purelib')}"
    assert keeps_the_jobs_settings(target / "bin" / "memwhy", tmp_path, PYTHONPATH=path)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_in_the_docs(command):
    docs = " ".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    flags = set(re.findall(r"--[a-z-]+", memwhy(command, "--help").stdout)) - {"--help", "--output"}
    assert {flag for flag in flags if not re.search(rf"{flag}(?![\w-])", docs)} == set()
