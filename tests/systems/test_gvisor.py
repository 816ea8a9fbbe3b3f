"""Under the real gVisor, as on Cloud Run and GKE Sandbox. Its sandbox has no network."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import MIB

pytestmark = [
    pytest.mark.systems,
    pytest.mark.skipif(
        not shutil.which("runsc") or os.getuid() != 0, reason="needs runsc, as root"
    ),
]

# The child starts late, when only a search of /proc can find it.
JOB = """
import subprocess, sys, time
if len(sys.argv) == 2:
    time.sleep(1)
    sys.exit(subprocess.call([sys.executable, *sys.argv, "child"]))
kept = []
for _ in range(150):
    kept.append(b"x" * (1 << 20))
    del kept[: -int(sys.argv[1])]
    time.sleep(0.1)
"""


@pytest.mark.parametrize(("most_kept", "verdict"), [(1000, "problem"), (5, "healthy")])
def test_a_leak_and_its_healthy_twin(tmp_path, most_kept, verdict):
    (tmp_path / "job.py").write_text(JOB)
    memwhy = Path(sys.executable).with_name("memwhy")
    script = '"$0" run -o /tmp/gvisor -- "$@" >&2; "$0" report /tmp/gvisor --json'
    sandbox = ["runsc", "--root", tmp_path / "state", "--network=none", "--ignore-cgroups", "do"]
    job = [sys.executable, "job.py", str(most_kept)]
    command = [*sandbox, "sh", "-c", f"{{ {script}; }} 2>/dev/null", memwhy, *job]
    report = json.loads(subprocess.check_output(command, cwd=tmp_path, timeout=120))
    assert report["verdict"] == verdict
    assert any("gVisor" in spot["summary"] for spot in report["blind_spots"])
    assert len(report["processes"]) == 2, report["processes"]
    child = report["processes"][1]
    if verdict == "problem":
        leak = report["findings"][0]
        assert leak["processes"] == [child["id"]]
        assert leak["sites"][0]["caller"]["line"] == 8
        assert report["peak_bytes"] == pytest.approx(170 * MIB, rel=0.15)
