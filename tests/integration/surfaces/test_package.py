"""A wheel works outside the checkout, with the tracer inside."""

import json
import subprocess
import sys

from support import ROOT


def test_a_wheel_built_from_the_sdist_installs_anywhere(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    run("uv", "build", "--quiet", "--python", sys.executable, "--out-dir", "dist", ROOT)
    (wheel,) = (tmp_path / "dist").glob("memwhy-*-py3-none-*.whl")
    venv = tmp_path / "a folder with spaces"
    run("uv", "venv", "--quiet", "--python", sys.executable, venv)
    run(
        "uv", "pip", "install", "--quiet", "--python", venv, "-c", ROOT / "requirements.lock", wheel
    )
    job = [sys.executable, "-c", "import time\ndata = b'x' * 50_000_000\ntime.sleep(2)"]
    run(venv / "bin" / "memwhy", "run", "-o", "out", "--", *job)
    report = json.loads(run(venv / "bin" / "memwhy", "report", "--json", "out"))
    assert report["peak_sites"][0]["caller"]["line"] == 2
