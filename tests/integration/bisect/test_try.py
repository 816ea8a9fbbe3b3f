"""`memwhy try` on real jobs: a setting, a release, and trials that prove nothing."""

import json
import os
import signal
import subprocess
import sys

import jsonschema
import pytest
from support import MEMWHY, ROOT, memwhy

# Each frame is shrunk in place, which leaves a hole that the next does not fit.
PINNED = """
    import os, sys, time
    import memwhy
    is_tuned = "malloc" in os.getenv("LD_PRELOAD", "") or "MALLOC_" in str([*os.environ])
    if is_tuned and sys.argv[1] == "fails":
        sys.exit("no such allocator")
    bytes(4 << 20) + b"x"
    headers = []
    for step in range(12 if is_tuned and sys.argv[1] == "shirks" else 60):
        for frame in [bytearray(b"f") * (256 << 10) for _ in range(12)]:
            del frame[1024:]
            headers.append(frame)
        memwhy.mark("step")
        time.sleep(0.1)
"""


@pytest.fixture
def env(tmp_path):
    return os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}


def tried(tmp_path, env, *command):
    run = memwhy("try", "--json", "--", *command, cwd=tmp_path, env=env)
    result = json.loads(run.stdout)
    jsonschema.validate(result, json.loads((ROOT / "docs/schemas/try.schema.json").read_text()))
    return run, result


def test_it_finds_a_setting_whose_line_works(script, tmp_path, env):
    run, result = tried(tmp_path, env, *script(PINNED), "works")
    best = result["trials"][result["best"]]
    assert (run.returncode, best["outcome"], "more runs" in run.stderr) == (0, "cured", True)
    assert best["peak_bytes"] < result["peak_bytes"] / 3
    assert best["bytes_per_second"] < result["bytes_per_second"] / 10
    assert "MALLOC_MMAP_THRESHOLD_" in {x for each in result["trials"] for x in each["settings"]}
    for name, command in {"before": [*script(PINNED), "works"], "after": best["command"]}.items():
        memwhy("run", "-o", name, "--", *command, cwd=tmp_path)
    compared = json.loads(memwhy("compare", "--json", "before", "after", cwd=tmp_path).stdout)
    assert [each["outcome"] for each in compared["problems"]] == ["cured"]


@pytest.mark.parametrize(
    ("way", "words"), [("fails", "no such allocator"), ("shirks", "less work")]
)
def test_a_trial_that_fails_or_does_less_is_no_cure(script, tmp_path, env, way, words):
    run, result = tried(tmp_path, env, *script(PINNED), way)
    assert (run.returncode, result["best"], len(result["trials"]) > 1) == (1, None, True)
    assert all(x["outcome"] == "failed" and words in x["detail"] for x in result["trials"])


def test_it_points_to_a_holder_that_only_the_code_can_cure(script, tmp_path, env):
    job = """
        import os, time
        AUDIT = []
        while True:
            AUDIT.append(os.urandom(200_000))
            time.sleep(0.05)
    """
    run = memwhy("try", "--for", "15s", "--", *script(job), cwd=tmp_path, env=env)
    assert (run.returncode, "NO CURE" in run.stdout, "AUDIT" in run.stdout) == (1, True, True)
    assert [path.name for path in tmp_path.iterdir() if path.name != "cache"] == ["job.py"]


def test_ctrl_c_keeps_the_trials_so_far(script, tmp_path, env):
    command = [MEMWHY, "try", "--json", "--", *script(PINNED), "fails"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    (tmp_path / "job.py").write_text(
        "import time; time.sleep(2)\n" + (tmp_path / "job.py").read_text()
    )
    with subprocess.Popen(command, cwd=tmp_path, env=env, **pipes) as trying:
        next(line for line in trying.stderr if line.startswith(" 1. "))
        trying.send_signal(signal.SIGINT)
        result = json.loads(trying.communicate()[0])
    assert (trying.returncode, result["is_interrupted"], len(result["trials"])) == (130, True, 1)
    assert len(list(tmp_path.glob("cache/memwhy/bisect/*/trial-[01]"))) == 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "no command"),
        (["python", "job.py"], "put `--` before"),
        (["--", "no-such-program"], "no-such-program"),
        (["--", sys.executable, "-c", "raise KeyError"], "KeyError"),
    ],
)
def test_bad_use(tmp_path, env, words, cause):
    run = memwhy("try", *words, cwd=tmp_path, env=env)
    assert (run.returncode, cause in run.stderr, run.stdout) == (2, True, "")
