"""With no `-o`, the recording appears in the working directory only when the job has ended."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import (
    MEMWHY,
    after,
    children_of,
    is_running,
    memwhy,
    memwhy_inline,
    report_of,
    wait_for,
    wait_for_recording,
)

from memwhy.store import staging


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.mark.parametrize("state", ["on the same file system", "on another"])
def test_the_job_finds_its_folder_empty(home, tmp_path, state):
    (tmp_path / "state").mkdir()
    within = after(f"mount -t tmpfs none {tmp_path}/state", "-m") if state == "on another" else []
    done = subprocess.run(
        [*within, MEMWHY, "run", "--", "sh", "-c", "ls -A; find $XDG_STATE_HOME -name run-1"],
        cwd=home,
        env=os.environ | {"XDG_STATE_HOME": f"{tmp_path}/state"},
        capture_output=True,
        text=True,
        check=True,
    )
    (recording,) = home.iterdir()
    assert [line.startswith(f"{tmp_path}/state/") for line in done.stdout.splitlines()] == [True]
    assert f"Recorded in {recording.name}/run-1" in done.stderr
    assert report_of(recording)["ending"]["how"] == "success"
    assert list((tmp_path / "state").glob("memwhy/*")) == []


@pytest.fixture
def supervisor(start, tmp_path):
    """The supervisor of a waiting job, once its staged recording can be read by its name."""
    supervisor = start("cat", output=())
    wait_for_recording(tmp_path / "memwhy-*", lambda found: found.duration_s > 1)
    assert list(tmp_path.iterdir()) == []
    return supervisor


def test_the_recorder_brings_it_in_if_the_supervisor_is_killed(tmp_path, supervisor):
    supervisor.kill()
    supervisor.stdin.close()
    wait_for(lambda: list(tmp_path.glob("memwhy-*/run-1/*/done")))
    assert '"cat"' in memwhy_inline("report", "--json", "memwhy-*", cwd=tmp_path).stdout


def test_if_all_is_killed_it_is_found_by_its_name_and_the_next_run_brings_it_in(
    tmp_path, supervisor
):
    # A running supervisor would see the first child die, and finish the recording.
    supervisor.send_signal(signal.SIGSTOP)
    os.waitpid(supervisor.pid, os.WUNTRACED)
    victims = [*children_of(supervisor.pid), supervisor.pid]
    for pid in victims:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, victims)))
    assert list(tmp_path.iterdir()) == []
    assert '"cat"' in memwhy_inline("report", "--json", "memwhy-*", cwd=tmp_path).stdout

    (staged,) = map(Path, staging.staged_for(str(tmp_path)))
    (recorder_folder,) = staged.glob("run-1/*/")
    os.utime(recorder_folder, (time.time() - 2 * staging.ABANDONED_AFTER_S,) * 2)
    memwhy("run", "--", "true", cwd=tmp_path)
    wait_for(lambda: not staged.exists())
    assert '"cat"' in memwhy_inline("report", "--json", tmp_path / staged.name).stdout


def test_a_recording_that_belongs_on_a_volume_never_lies_in_a_containers_own_layer(
    tmp_path, monkeypatch
):
    """The devices are stand-ins: a root with none of its own, and a volume on that root."""
    volume = tmp_path / "volume"
    (volume / "project").mkdir(parents=True)
    monkeypatch.setattr(
        staging, "_device_of", lambda path: os.makedev(8 * path.startswith(str(volume)), 40)
    )
    monkeypatch.chdir(volume / "project")
    assert staging.place_for("memwhy-x").startswith(f"{volume}/.memwhy-")
    monkeypatch.chdir(volume)
    assert staging.place_for("memwhy-x") is None
