"""`compare` and `check` on real runs that did not do their work."""

import json
import os
import signal

import pytest
from support import memwhy, memwhy_inline, recorder_of, wait_for_recording

pytestmark = pytest.mark.unreported


def test_a_job_that_dies_of_an_import_error_is_no_improvement(record, script, tmp_path):
    record(*script("held = b'x' * (80 << 20)"), flags=["-o", "whole"])
    record(*script("import nowhere\nheld = b'x' * (80 << 20)"), flags=["-o", "broken"])
    (tmp_path / "freeze.txt").write_text("numpy==1.26.4\nscipy==1.11.4\npandas==2.1.4\n")
    done = memwhy_inline("compare", "--json", "whole", "broken", cwd=tmp_path)
    comparison = json.loads(done.stdout)
    assert comparison["verdict"] == "inconclusive"
    assert "exited with status 1" in comparison["summary"]
    for arguments, status in [
        ("broken --baseline whole", 2),
        ("broken --max-peak 1G", 2),
        ("broken --max-peak 1M", 1),
        ("whole --baseline freeze.txt", 2),
        ("whole --max-peak 1G", 0),
    ]:
        assert memwhy_inline("check", *arguments.split(), cwd=tmp_path).returncode == status, (
            arguments
        )


@pytest.mark.flaky(reruns=1)  # the job must be ready within `--for`
def test_a_crash_while_for_stops_the_job(record, script):
    job = """
        import ctypes, signal
        signal.signal(signal.SIGTERM, lambda *_: ctypes.string_at(0))
        signal.pause()
    """
    run = record(*script(job), flags=["--for", "3s"])
    assert (run.report["ending"]["how"], run.report["ending"]["signal"]) == ("failed", 11)
    assert memwhy_inline("check", run.folder, "--max-peak", "1G").returncode == 2


def test_a_recorder_that_was_killed_early(start, finish, script, tmp_path):
    supervisor = start(*script("input()\nheld = b'x' * (80 << 20)"))
    wait_for_recording(tmp_path / "recording", lambda found: found.processes)
    os.kill(recorder_of(supervisor), signal.SIGKILL)
    done = memwhy_inline("check", finish(supervisor, "\n").folder, "--max-peak", "50M")
    assert (done.returncode, "before the job did" in " ".join(done.stdout.split())) == (2, True)


@pytest.mark.flaky(reruns=1)  # the growth must show within `--for`
def test_a_peak_that_was_cut_off_while_it_grew_is_only_a_lower_bound(record, script):
    job = "import time\nkept = []\nwhile True:\n    kept.append(b'x' * 250_000); time.sleep(0.01)"
    run = record(*script(job), flags=["--for", "3s"])
    done = memwhy_inline("check", run.folder, "--max-peak", "1G")
    assert (done.returncode, "lower bound" in " ".join(done.stdout.split())) == (2, True)
    assert memwhy_inline("check", run.folder, "--max-peak", "5M").returncode == 1


@pytest.mark.parametrize(
    "command", [["./no-such-program"], ["--metrics", "127.0.0.1:99999", "true"]]
)
def test_an_older_run_does_not_pass_for_one_that_could_not_start(tmp_path, command):
    memwhy("run", "-o", "out", "true", cwd=tmp_path)
    passed = memwhy("check", "out", "--max-peak", "1G", cwd=tmp_path)
    assert (passed.returncode, "out/run-1" in passed.stdout) == (0, True)
    assert memwhy("run", "-o", "out", *command, cwd=tmp_path).returncode
    done = memwhy_inline("check", "out", "--max-peak", "1G", cwd=tmp_path)
    assert (done.returncode, "run-2, could not be started" in " ".join(done.stderr.split())) == (
        2,
        True,
    )


def test_runs_go_by_their_numbers_and_not_by_the_clock(record, script, tmp_path):
    record(*script("held = b'x' * (80 << 20)"))
    record("true")
    (tmp_path / "recording" / "run-1").rename(tmp_path / "recording" / "run-10")
    assert memwhy_inline("check", tmp_path / "recording", "--max-peak", "50M").returncode == 1
