"""Holders reach the report through `run`, `watch` and `ps`, and users' data does not."""

import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import pytest
from support import MEMWHY, after, memwhy, needs, report_of, wait_for_recording
from support.keepers import SCRIPT, keeper

from memwhy.sources import read_recording

ROUND_S = 0.2
LONG_ENOUGH_S = 13


@contextmanager
def steady_work(pipe):
    """Asks a keeper for a round of leaking at an even pace."""
    is_over = threading.Event()

    def feed():
        start, rounds = time.monotonic(), 0
        while not is_over.wait(max(0, start + rounds * ROUND_S - time.monotonic())):
            with suppress(OSError):
                pipe.buffer.raw.write(b"\n") if hasattr(pipe, "buffer") else pipe.write(b"\n")
            rounds += 1

    feeder = threading.Thread(target=feed)
    feeder.start()
    try:
        yield
    finally:
        is_over.set()
        feeder.join()


def has_walks(recording):
    notes = [note for each in recording.processes.values() for note in each.notes]
    walks = [note for note in notes if note.topic == "holders"]
    return len(walks) > 1 and recording.duration_s > LONG_ENOUGH_S


def test_run_names_the_holder_and_records_no_key_or_value(start, finish, tmp_path):
    supervisor = start(sys.executable, SCRIPT, "global_dict")
    with steady_work(supervisor.stdin):
        wait_for_recording(tmp_path / "recording", has_walks)
    run = finish(supervisor)
    [finding] = run.problems
    holder = finding["holders"][0]
    assert holder["path"] == ["registry", "value", "Request", ".body"]
    assert (holder["container_type"], holder["processes"]) == ("dict", finding["processes"])
    assert holder["entries_per_second"] == pytest.approx(200 / ROUND_S, rel=0.5)
    assert "Kept by" in run.stderr
    assert "bisect" not in run.stderr
    assert "hunter2" not in repr([each.notes for each in run.recording.processes.values()])
    assert "hunter2" not in json.dumps(run.report) + run.stderr


def test_watch_gives_a_bounded_container_its_ceiling(tmp_path):
    with keeper(sys.executable, SCRIPT, "large_deque") as job:
        job.leak()
        command = [MEMWHY, "watch", "-o", tmp_path / "out", str(job.pid)]
        watcher = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        with steady_work(job.process.stdin):
            wait_for_recording(tmp_path / "out", has_walks)
            watcher.send_signal(signal.SIGINT)
            assert watcher.wait() == 0
    report = report_of(tmp_path / "out")
    finding = report["findings"][0]
    assert (report["verdict"], finding["kind"]) == ("healthy", "filling-reserve")
    assert (finding["holders"][0]["path"][0], finding["holders"][0]["capacity"]) == (
        "replay",
        10**5,
    )
    assert finding["ceiling_bytes"] == pytest.approx(10**5 * 3600, rel=0.3)
    [process] = read_recording([str(tmp_path / "out")]).processes.values()
    assert "hunter2" not in repr(process.notes)


def test_ps_counts_each_block_once_in_a_process_with_a_root_of_its_own(tmp_path):
    """The job's folder exists only among its own mounts, as in a container."""
    inside = tmp_path / "inside"
    inside.mkdir()
    within = after(f"mount -t tmpfs none {inside}; cp {SCRIPT} {inside}", "--mount")
    with keeper(*within, sys.executable, inside / SCRIPT.name, "class_attribute") as job:
        for _ in range(20):
            job.leak()
        text = memwhy("ps", "--holders", job.pid).stdout
        [found] = json.loads(memwhy("ps", "--holders", "--json", job.pid).stdout)["processes"]
    first = found["holders"][0]
    assert (first["path"][0], first["entries"]) == ("Request.instances", 4000)
    assert first["retained_bytes"] == pytest.approx(4000 * 3450, rel=0.1)
    parts = sum(each["retained_bytes"] for each in found["holders"])
    assert parts + found["other_bytes"] + found["unplaced_bytes"] == found["live_bytes"]
    assert {each["name"]: each["count"] for each in found["types"]}["Request"] == 4000
    assert "Request.instances" in text


def test_a_refusal_gives_the_remedy_that_fits():
    needs("setpriv", root=True)
    with keeper("setpriv", "--reuid", 65534, "cat") as job:
        job.leak()
        powerless = ["setpriv", "--bounding-set", "-sys_ptrace", "--inh-caps", "-sys_ptrace"]
        command = [*powerless, MEMWHY, "ps", "--holders", str(job.pid)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert "--cap-add SYS_PTRACE" in result.stderr
    assert "securityContext" in result.stderr
