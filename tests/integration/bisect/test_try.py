"""`memwhy try` on real jobs: a setting, a release, and trials that prove nothing."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from support import MEMWHY, ROOT, memwhy, memwhy_inline

# Each frame is shrunk in place, which leaves a hole that the next does not fit. Each argument is
# CURE=WAY, and says how the job behaves if its allocator's settings have CURE in them.
FRAGMENTING = """
    import collections, os, sys, time
    import memwhy
    tuning = str([pair for pair in os.environ.items() if pair[0].startswith(("MALLOC_", "LD_PRE"))])
    ways = [way for cure, way in (word.split("=") for word in sys.argv[1:]) if cure in tuning]
    if "fails" in ways:
        sys.exit("no such allocator")
    while "shirks" in ways and os.path.exists("wait"):
        time.sleep(0.05)
    bytes(4 << 20) + b"x"
    headers = collections.deque(maxlen=1000)  # without a limit, this would be a leak of its own
    for step in range(12 if "shirks" in ways else 60):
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


def test_try_finds_a_setting_and_prints_a_command_that_cures(script, tmp_path, env):
    # One setting and one allocator run in full. More of each would only take longer.
    job = *script(FRAGMENTING), "TRIM_THRESHOLD=fails", "tcmalloc=fails"
    run, result = tried(tmp_path, env, *job)
    best = result["trials"][result["best"]]
    assert (run.returncode, best["outcome"], "more runs" in run.stderr) == (0, "cured", True)
    assert best["peak_bytes"] < result["peak_bytes"] / 3
    assert best["bytes_per_second"] < result["bytes_per_second"] / 10
    assert "MALLOC_MMAP_THRESHOLD_" in {x for each in result["trials"] for x in each["settings"]}

    def record(name, command):
        return memwhy("run", "-o", name, "--", *command, cwd=tmp_path).returncode

    with ThreadPoolExecutor() as pool:
        assert [*pool.map(record, ["before", "after"], [job, best["command"]])] == [0, 0]
    compared = json.loads(
        memwhy_inline("compare", "--json", "before", "after", cwd=tmp_path).stdout
    )
    assert [each["outcome"] for each in compared["problems"]] == ["cured"]


def test_ctrl_c_keeps_the_trials_and_one_that_fails_or_does_less_is_no_cure(script, tmp_path, env):
    """The first cure fails. The second waits to be interrupted, and does less work on resuming."""
    job = *script(FRAGMENTING), "MMAP_THRESHOLD=fails", "TRIM_THRESHOLD=shirks", "malloc=fails"
    (tmp_path / "wait").touch()
    command = [MEMWHY, "try", "--json", "--", *job]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=env, **pipes) as trying:
        next(line for line in trying.stderr if line.startswith(" 1. "))
        trying.send_signal(signal.SIGINT)
        result = json.loads(trying.communicate()[0])
    assert (trying.returncode, result["is_interrupted"], len(result["trials"])) == (130, True, 1)
    assert len(list(tmp_path.glob("cache/memwhy/bisect/*/trial-[01]"))) == 2

    (tmp_path / "wait").unlink()
    run, resumed = tried(tmp_path, env, *job)
    assert (run.returncode, resumed["best"], len(resumed["trials"]) > 1) == (1, None, True)
    assert resumed["bytes_per_second"] == result["bytes_per_second"]  # the baseline was reused
    for trial in resumed["trials"]:
        words = "less work" if "TRIM_THRESHOLD" in trial["cure"] else "no such allocator"
        assert (trial["outcome"], words in trial["detail"]) == ("failed", True), trial


def test_try_points_to_a_holder_that_only_the_code_can_cure(script, tmp_path, env):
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
