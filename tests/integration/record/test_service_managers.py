"""What a daemon, systemd and Kubernetes need of `memwhy run`."""

import os
import signal
import socket
import stat
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    MIB,
    after,
    children_of,
    is_running,
    needs,
    recorder_of,
    wait_for,
    wait_for_recording,
)

NOBODY = 65534
DAEMON = "setsid sh -c 'echo $$; {}' </dev/null 2>/dev/null & exit 0"


def test_follow_records_a_daemon_and_passes_signals_to_it(start, finish, tmp_path):
    job = DAEMON.format('trap "echo bye; exit" TERM; while :; do sleep 0.1; done')
    supervisor = start("sh", "-c", job, flags=["--follow"])
    daemon = int(supervisor.stdout.readline())
    wait_for_recording(tmp_path / "recording", lambda found: found.duration_s > 1.5)
    assert supervisor.poll() is None
    supervisor.terminate()
    run = finish(supervisor)
    assert (run.status, run.stdout, is_running(daemon)) == (0, "bye\n", False)
    assert run.report["duration_seconds"] > 1.5
    assert [each["left_running"] for each in run.report["processes"] if each["pid"] == daemon] == [
        False
    ]


@pytest.mark.parametrize(
    ("daemon", "flags", "status"),
    [("sleep 1; kill -KILL $$", [], -9), ("exec sleep 300", ["--for", "1s"], 0)],
)
def test_how_a_followed_daemon_ends(record, daemon, flags, status):
    run = record("sh", "-c", DAEMON.format(daemon), flags=["--follow", *flags])
    assert (run.status, is_running(int(run.stdout))) == (status, False)
    assert run.report["ending"]["how"] == ("failed" if status else "stopped")


def test_without_follow_the_report_points_to_it(record):
    run = record("sh", "-c", DAEMON.format("exec sleep 300 >&-"))
    os.kill(int(run.stdout), signal.SIGKILL)
    assert "--follow" in run.stderr


@pytest.mark.parametrize("has_table", [True, False])
def test_a_change_of_user_keeps_its_stacks(start, finish, script, tmp_path, has_table):
    needs(root=True)
    job = script(f"""
        import memwhy, os, select, sys
        first = bytearray({20_000_000 * has_table})
        memwhy.mark("start")
        os.setgid({NOBODY}); os.setuid({NOBODY})
        print(os.environ["MEMWHY_TABLES"], flush=True)
        kept = []
        while not select.select([0], [], [], 0.01)[0]:
            if len(kept) < 900:  # each has a stack of its own, so that the table grows
                kept.append(eval(compile("b'x' * 200_000", f"{{len(kept)}}.py", "eval")))
            memwhy.mark("step")
    """)
    supervisor = start(*job)
    tables = Path(supervisor.stdout.readline().strip())
    wait_for_recording(
        tmp_path / "recording",
        lambda found: any(
            len(each.sites)
            and each.sites.low[-1].sum() > 60 * MIB
            and len(found.hosts[0].marks) > 9
            for each in found.processes.values()
        ),
    )
    assert not any(path.stat().st_mode & stat.S_IRWXO for path in [tables, *tables.iterdir()])
    for uid, status in ((NOBODY, 0), (NOBODY - 1, 1)):
        test = subprocess.run(["test", "-w", tables], user=uid, group=uid, check=False)
        assert test.returncode == status
    run = finish(supervisor)
    assert (run.status, run.root.traced, tables.exists()) == (0, True, False)


def test_notifications_come_from_the_process_that_systemd_started(start, finish, script, tmp_path):
    job = script("""
        import os, socket, sys
        out = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        out.connect(os.environ["NOTIFY_SOCKET"].replace("@", "\\0"))
        out.send(b"READY=1\\nMAINPID=%d" % os.getpid())
        socket.send_fds(out, [b"FDSTORE=1"], [os.open("job.py", os.O_RDONLY)])
        sys.stdin.read()
        out.send(b"STOPPING=1")
    """)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        manager.bind(name := f"\0memwhy-test-{os.getpid()}")
        manager.settimeout(60)
        supervisor = start(*job, env={"NOTIFY_SOCKET": name.replace("\0", "@")})

        def receive():
            text, extras, _, _ = manager.recvmsg(4096, 4096)
            parts = {kind: struct.unpack_from("i", data)[0] for _, kind, data in extras}
            assert parts[socket.SCM_CREDENTIALS] == supervisor.pid
            return text, parts.get(socket.SCM_RIGHTS)

        assert receive() == (b"READY=1", None)
        text, fd = receive()
        assert (text, os.readlink(f"/proc/self/fd/{fd}")) == (b"FDSTORE=1", f"{tmp_path}/job.py")
        assert finish(supervisor).status == 0
        assert receive() == (b"STOPPING=1", None)


def test_a_service_that_is_stopped_does_not_wait_for_a_stalled_recorder(start, finish, tmp_path):
    supervisor = start("sleep", "300", within=after("export SYSTEMD_EXEC_PID=$$"))
    wait_for_recording(tmp_path / "recording", lambda found: found.processes)
    os.kill(recorder := recorder_of(supervisor), signal.SIGSTOP)
    try:
        supervisor.terminate()
        assert supervisor.wait(15) == -signal.SIGTERM  # any other job would wait for 20 s
    finally:
        os.kill(recorder, signal.SIGCONT)
    run = finish(supervisor)
    wait_for(lambda: not is_running(recorder))
    assert run.report["ending"]["signal"] == signal.SIGTERM


@pytest.fixture
def container(tmp_path):
    """Runs a command where a folder of ours stands in for its memory cgroup, v1 or v2."""
    (top := tmp_path / "cgroup").mkdir()
    for folder in (top, top / "memory", top / "unified"):
        folder.mkdir(exist_ok=True)
        for name in ("memory.max", "memory.limit_in_bytes"):
            (folder / name).write_text(f"{64 * MIB}\n")
        for name in ("memory.current", "memory.usage_in_bytes"):
            (folder / name).write_text(f"{64 * MIB}\n")
    return after(f"mount --bind {top} /sys/fs/cgroup", "--mount")


def test_a_restarted_container_tells_of_the_kill(
    start, finish, record, script, container, tmp_path
):
    job = script("import sys\nkept = b'x' * 50_000_000\nsys.stdin.read()")
    supervisor = start(*job, within=container)
    wait_for_recording(tmp_path / "recording", lambda found: found.duration_s > 2)
    os.kill(recorder := recorder_of(supervisor), signal.SIGKILL)
    os.killpg(supervisor.pid, signal.SIGKILL)
    finish(supervisor)
    wait_for(lambda: not is_running(recorder))
    (told,) = (line for line in record("true").stderr.splitlines() if "run before" in line)
    assert "probably killed" in told
    assert told.endswith("memwhy report recording/run-1")
    assert "run before" not in record("true").stderr


@pytest.mark.parametrize(("is_grouped", "score"), [(0, "1000"), (1, "0")])
def test_a_helper_volunteers_only_where_that_spares_the_job(container, tmp_path, is_grouped, score):
    if ".service\n" in Path("/proc/self/cgroup").read_text():
        pytest.skip("these tests run in a systemd service, where no helper volunteers")
    (tmp_path / "cgroup/memory.oom.group").write_text(f"{is_grouped}\n")
    code = (
        "from memwhy.record.launch.oom_score import prefer_as_victim; from pathlib import Path;"
        "score = Path('/proc/self/oom_score_adj'); before = score.read_text(); prefer_as_victim();"
        "print(0 if score.read_text() == before else score.read_text())"
    )
    seen = subprocess.check_output([*container, sys.executable, "-c", code], text=True, env={})
    assert seen.strip() == score


def test_a_childs_notification_does_not_pass_for_the_main_processs(start, finish, script):
    job = script("""
        import os, socket, sys
        out = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        out.connect(os.environ["NOTIFY_SOCKET"].replace("@", "\\0"))
        if not os.fork():
            out.send(b"READY=1")
        sys.stdin.read()
    """)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        manager.bind(name := f"\0memwhy-test-child-{os.getpid()}")
        manager.settimeout(60)
        supervisor = start(*job, env={"NOTIFY_SOCKET": name.replace("\0", "@")})
        text, [(_, _, credentials)], _, _ = manager.recvmsg(4096, 4096)
    (sender,) = struct.unpack_from("i", credentials)
    assert (text, sender in children_of(supervisor.pid)) == (b"READY=1", True)
    assert finish(supervisor).status == 0
    wait_for(lambda: not is_running(sender))
