"""`watch` and `ps`, on processes that already run."""

import json
import mmap
import os
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from support import (
    MEMWHY,
    MIB,
    is_running,
    memwhy,
    report_of,
    unshared,
    wait_for,
    wait_for_recording,
)

from memwhy.record.service import ps_recording

SERVER = """
import mmap, sys, zlib
with open(sys.argv[2], "rb") as file:
    model = file.read() if sys.argv[1] == "copy" else mmap.mmap(file.fileno(), 0, access=1)
zlib.crc32(model)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def fleet(service, tmp_path):
    def fleet(mode, count=3):
        (tmp_path / "model").write_bytes(b"m" * 80 * MIB)
        servers = [
            service(sys.executable, "-c", SERVER, mode, tmp_path / "model") for _ in range(count)
        ]
        for server in servers:
            server.stdout.readline()
        return servers

    return fleet


def ps(*arguments):
    return json.loads(memwhy("ps", "--json", *arguments).stdout)


def test_ps_agrees_with_the_kernel(fleet):
    (server,) = fleet("copy", 1)
    (process,) = ps(server.pid)["processes"]
    lines = Path(f"/proc/{server.pid}/smaps_rollup").read_text().splitlines()[1:]
    kernel = {line.split(":")[0]: int(line.split()[1]) << 10 for line in lines}
    assert process["rss_bytes"] == pytest.approx(kernel["Rss"], rel=0.02)
    assert process["pss_bytes"] == pytest.approx(kernel["Pss"], rel=0.02)
    assert sum(process["memory"].values()) == pytest.approx(kernel["Pss"], rel=0.02)


@pytest.mark.parametrize(
    ("mode", "cost_mib", "kinds"), [("copy", 85, ["duplicated"]), ("map", 5, [])]
)
def test_what_one_more_server_costs(fleet, tmp_path, mode, cost_mib, kinds):
    fleet(mode)
    report = ps("--name", f"{mode} {tmp_path}/model")
    (group,) = report["groups"]
    assert group["size"] == 3
    assert group["marginal_bytes"] == pytest.approx(cost_mib * MIB, abs=4 * MIB)
    assert (
        0
        < group["more_that_fit"] * group["marginal_bytes"]
        <= report["hosts"][0]["available_bytes"]
    )
    assert [finding["kind"] for finding in report["findings"]] == kinds
    assert report["verdict"] == "inconclusive"
    if mode == "map":
        assert group["libraries"][0]["shared_bytes"] == 80 * MIB
        assert report["peak_bytes"] < 120 * MIB


NUMPY_SERVER = "import numpy; print(flush=True); input()"
# Each keeps `ps` from working on two cores in its own way.
OBSTACLES = {
    "none": "",
    "too much to read ahead": "from memwhy.probes import read_ahead; read_ahead.MOST_BYTES = 0",
    "SIGCHLD ignored": "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
    "no thread": "threading.stack_size(1 << 50)",
    "copy killed": "os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), 9))",
}


@pytest.mark.parametrize("obstacle", OBSTACLES.values(), ids=OBSTACLES)
def test_ps_sees_all_and_leaves_nothing(service, tmp_path, obstacle):
    servers = [service(sys.executable, "-c", NUMPY_SERVER) for _ in range(3)]
    assert all(server.stdout.readline() for server in servers)
    code = f"import os, signal, threading, memwhy.cli\n{obstacle}\nmemwhy.cli.main()"
    pids = [server.pid for server in servers]
    done = subprocess.run(
        [sys.executable, "-c", code, "ps", "--json", *map(str, pids)],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        check=True,
    )
    processes = json.loads(done.stdout)["processes"]
    assert {each["pid"] for each in processes if each["pss_bytes"] > 10 * MIB} == {*pids}
    assert not done.stderr
    assert not list(tmp_path.iterdir())


def test_ps_does_not_share_the_pages_that_it_measures(service, tmp_path):
    """What the report needs is loaded meanwhile, and may be what the process has loaded too."""
    (tmp_path / "library").write_bytes(b"m" * 40 * MIB)
    server = service(sys.executable, "-c", SERVER, "map", tmp_path / "library")
    server.stdout.readline()
    kept = []

    def load():
        with (tmp_path / "library").open("rb") as file:
            kept.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        zlib.crc32(kept[0])

    report = report_of(ps_recording.record([server.pid], None, str(tmp_path), load))
    assert kept
    assert report["processes"][0]["memory"]["file"] >= 40 * MIB


def test_ps_for_people(fleet):
    text = memwhy("ps", *(server.pid for server in fleet("copy"))).stdout
    assert all(words in text for words in ("one more", "available", "private block of 80 MiB"))
    assert max(map(len, text.splitlines())) <= 80


def test_ps_alone_shows_ones_own_processes():
    line = f"sleep 60 & {MEMWHY} ps --json; true"
    output = subprocess.check_output([*unshared("-pf", "--mount-proc"), "sh", "-c", line])
    assert [process["label"] for process in json.loads(output)["processes"]] == ["sh -c", "sleep"]


@pytest.mark.parametrize("command", ["ps", "watch --for 0.3s -o recording"])
def test_a_child_that_the_shell_leaves_to_memwhy(command, tmp_path):
    line = f"exec 3<&0; cat <&3 >/dev/null 2>&1 & exec {MEMWHY} {command} $!"
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", line], cwd=tmp_path, **pipes) as shell:
        assert b" 1 process" in shell.stdout.read()
    assert shell.returncode == 0


def assert_refused(result, *words):
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert all(word in result.stderr for word in words), result.stderr


@pytest.mark.parametrize("command", ["ps", "watch"])
def test_bad_targets(command, service, tmp_path):
    zombie = service("true")
    wait_for(lambda: not is_running(zombie.pid))
    assert_refused(memwhy(command, zombie.pid, cwd=tmp_path), "zombie", str(os.getpid()))
    zombie.wait()
    assert_refused(memwhy(command, zombie.pid, cwd=tmp_path), "no such process")
    assert_refused(memwhy(command, "--name", "a(", cwd=tmp_path), "regular expression")
    assert_refused(memwhy(command, "nginx", cwd=tmp_path), "--name")
    line = f"{MEMWHY} {command} --name only-in-this-{os.getpid()}; exit $?"
    own = subprocess.run(
        ["sh", "-c", line], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert_refused(own, "no process matches")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("option", "cause"), [("hidepid=0", "another user"), ("hidepid=2", "hides")]
)
def test_another_users_process(option, cause):
    if os.geteuid():
        pytest.skip("only root can start a process as another user")
    # Root without its powers, and outside the group that hidepid exempts, is like anyone else.
    powerless = "setpriv --bounding-set=-all --inh-caps=-all --regid 7 --clear-groups"
    line = (
        f"mount -o remount,{option} /proc; setpriv --reuid 65534 sleep 60 & "
        f"until grep -q sleep /proc/$!/comm; do :; done; {powerless} {MEMWHY} ps $!"
    )
    command = [*unshared("-pf", "--mount-proc"), "sh", "-c", line]
    assert_refused(
        subprocess.run(command, capture_output=True, text=True, check=False), cause, "sudo"
    )


@pytest.mark.flaky(reruns=1)  # the heap must be walked twice in the job's 13 s
def test_watch_names_the_kind_and_the_state_of_a_childs_leak(service, build, tmp_path):
    parent = service("sh", "-c", f"read go; {build('grow.c')} thread 13; true")
    command = [MEMWHY, "watch", "-o", tmp_path / "out", str(parent.pid)]
    watcher = service(*command)
    wait_for_recording(tmp_path / "out", lambda recording: recording.processes)
    parent.communicate("\n")
    assert "LEAK" in watcher.communicate()[0]
    report = report_of(tmp_path / "out")
    (leak,) = report["findings"]
    assert leak["bytes_per_second"] == pytest.approx(4e6, rel=0.1)
    assert (leak["memory"], leak["holders"][0]["state"]) == ("heap", "lost")
    assert any("memwhy run -- sh -c" in each["advice"] for each in report["blind_spots"])


def test_watch_takes_later_matches_and_ends_on_ctrl_c(service, tmp_path):
    name = f"600.{os.getpid()}"
    first = service("sleep", name)
    watcher = service(MEMWHY, "watch", "-o", tmp_path / "out", "--name", f"sleep {name}")
    wait_for_recording(tmp_path / "out", lambda recording: recording.processes)
    later = service("sleep", name)
    wait_for_recording(tmp_path / "out", lambda recording: len(recording.processes) == 2)
    watcher.send_signal(signal.SIGINT)
    assert "BLIND SPOT" in watcher.communicate()[0]
    assert watcher.returncode == 0
    assert first.poll() is later.poll() is None


def test_watch_a_sample_cgroup(service, tmp_path):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "memory.max").write_text("5000000000\n")
    (tmp_path / "job" / "cgroup.procs").write_text("")
    (tmp_path / "job" / "step" / "cgroup.procs").write_text(f"{service('sleep', '600').pid}\n")
    assert (
        memwhy("watch", "-o", "out", "--for", "1s", "--cgroup", "job", cwd=tmp_path).returncode == 0
    )
    report = report_of(tmp_path / "out")
    assert [process["label"] for process in report["processes"]] == ["sleep"]
    assert {limit["source"]: limit["value"] for limit in report["limits"]}["cgroup"] == 5 * 10**9
