"""Where real servers' start-ups end, and evidence that outlives a restart."""

import os
import socket

import pytest
from support import wait_for, wait_for_process, wait_for_recording

from memwhy.store.reader import read_recording

pytestmark = pytest.mark.unreported

PREFORK = """
    import os, select, socket, sys
    input()
    server = socket.create_server(("127.0.0.1", 0)) if sys.argv[1] == "tcp" else None
    server = server or socket.create_server("server.sock", family=socket.AF_UNIX)
    if os.fork():
        sys.exit(os.wait()[1])
    input()
    select.select([server, 0], [], [])
"""
SLOW_LEAK = """
    import os, time
    AUDIT, CATALOG = [], b"c" * (100 << 20)
    while True:
        AUDIT.append(os.urandom(1000))
        sum(range(20_000))
        time.sleep(0.05)
"""


def stages(owner):
    return [note.body for note in owner.notes if note.topic == "lifecycle"]


def step(supervisor):
    supervisor.stdin.write("\n")
    supervisor.stdin.flush()


@pytest.mark.parametrize("family", ["tcp", "unix"])
def test_a_server_is_ready_when_it_listens_and_its_worker_when_it_waits(
    start, finish, script, tmp_path, family
):
    supervisor, folder = start(*script(PREFORK), family), tmp_path / "recording"
    assert stages(wait_for_process(folder, lambda each: each.end_s > 1)) == []
    step(supervisor)
    assert stages(wait_for_process(folder, lambda p: p.is_fork and stages(p))) == ["starting"]
    step(supervisor)
    wait_for_process(folder, lambda each: each.is_fork and "ready" in stages(each))
    wait_for_process(folder, lambda each: not each.is_fork and stages(each) == ["ready"])
    assert finish(supervisor).status == 0


def test_a_jobs_word_and_the_signal_that_stops_it_are_recorded(start, finish, script, tmp_path):
    job = """
        import os, socket
        address = os.environ["NOTIFY_SOCKET"].replace("@", "\\0")
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"STATUS=up\\nREADY=1", address)
        input()
    """
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address := str(tmp_path / "notify"))
        supervisor = start(*script(job), env={"NOTIFY_SOCKET": address})
        wait_for_recording(tmp_path / "recording", lambda found: "ready" in stages(found.hosts[0]))
        supervisor.terminate()
        supervisor.wait()
    assert stages(finish(supervisor).recording.hosts[0]) == ["starting", "ready", "stopping"]


def test_a_restart_follows_only_a_recent_run_of_the_same_command(record, tmp_path):
    def earlier(*command):
        return [os.path.basename(run.path) for run in record(*command).recording.earlier_runs]

    found = [earlier("true"), earlier("true"), earlier("true", "again"), earlier("true", "again")]
    assert found == [[], ["run-1"], [], ["run-3"]]
    for path in (tmp_path / "recording" / "run-4").rglob("*"):
        os.utime(path, (0, 0))
    assert earlier("true", "again") == []


@pytest.mark.systems
def test_a_leak_is_found_and_pages_though_no_run_lasts_long_enough(record, script, tmp_path):
    flags = ["--for", "28s", "--hold", "20s", "--on-problem", "touch paged"]
    verdicts = []
    while not (tmp_path / "paged").exists() and len(verdicts) < 8:
        verdicts.append(record(*script(SLOW_LEAK), flags=flags).report["verdict"])
    assert (verdicts[:3], len(verdicts) > 3) == (["inconclusive"] * 2 + ["problem"], True)
    wait_for((tmp_path / "paged").exists)
    assert len(read_recording([str(tmp_path / "recording")]).earlier_runs) == len(verdicts) - 1
