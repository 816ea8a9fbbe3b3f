"""Real Go, Node and Java programs, read from outside or with their own profilers."""

import json
import os
import signal
import subprocess

import pytest
from support import MEMWHY, MIB, PROGRAMS, needs, wait_for_process
from support.languages import go_program, java_keeper, place_of, report_text

from memwhy.runtimes.jvm.java_frames import with_callers
from memwhy.runtimes.profiles import gaining_stacks


def test_goroutines_of_a_stripped_program_under_watch(service, watch, finish, tmp_path):
    job = service(go_program(tmp_path, "waiters", "-ldflags=-s -w"), "goroutines", 200)
    watcher = watch(job.pid)
    wait_for_process(tmp_path / "recording", lambda p: len(p.profile) > 12 and p.end_s > 11)
    watcher.send_signal(signal.SIGINT)
    (leak,) = finish(watcher).problems
    assert (leak["memory"], place_of(leak)) == ("go-heap", ("waiters.go", 44))
    assert "wait to send on a channel at waiters.go:20 in `main.lookUp`" in leak["advice"]
    assert "main.await" not in leak["advice"]  # these 300 do not grow


def test_gos_heap_profile_and_its_heap_in_a_stripped_cgo_program(record, tmp_path):
    run = record(go_program(tmp_path, "waiters", "-ldflags=-s -w"), "profiled", 4)
    shares = gaining_stacks(run.root, "go-heap", "Go")
    assert max(shares, key=shares.get).caller.line == 48
    parts = {part["name"] or part["kind"]: part["bytes"] for part in run.report["peak_parts"]}
    assert parts["go-heap"] > 20 * MIB > 5 * parts.get("traced", 0)
    assert not [site for site in run.report["peak_sites"] if site["bytes"] > 4 * MIB]


def test_heap_prof_reaches_a_worker_and_keeps_the_users_options(start, finish, tmp_path):
    needs("node")
    command = "node", PROGRAMS / "hoarder.js", "worker", 200
    job = start(*command, flags=["--heap-prof"], env={"NODE_OPTIONS": "--max-old-space-size=900"})
    root = wait_for_process(tmp_path / "recording", lambda p: len(p.profile) >= 2)
    sockets = [x for x in os.listdir(f"/proc/{root.pid}/fd") if int(x) > 2]
    assert not [x for x in sockets if "socket" in os.readlink(f"/proc/{root.pid}/fd/{x}")]
    job.terminate()
    run = finish(job)
    shares = gaining_stacks(run.root, "node-heap", "JavaScript")
    caller = max(shares, key=shares.get).caller
    assert (os.path.basename(caller.file), caller.line) == ("hoarder.js", 8)
    assert 900 * MIB in [limit["value"] for limit in run.report["limits"]]
    assert "`--heap-prof` paused" in str(run.report["blind_spots"])
    assert [each.name for each in tmp_path.iterdir()] == ["recording"]
    assert not [*tmp_path.rglob("heap-prof-*")]


@pytest.fixture(scope="module")
def snapshots(tmp_path_factory):
    needs("node")
    folder = tmp_path_factory.mktemp("snapshots")
    subprocess.run(["node", PROGRAMS / "snapshots.js"], cwd=folder, check=True)
    return folder / "A.heapsnapshot", folder / "B.heapsnapshot"


def test_what_grew_between_two_heap_snapshots(snapshots):
    text = report_text("--json", *reversed(snapshots))
    holders = json.loads(text)["holders"]
    assert [(each["path"][0], each["entries"]) for each in holders] == [
        ("sessions", 4000),
        ("byUser", 4000),
        ("globalThis.audit.entries", 4000),
    ]
    assert holders[0]["retained_bytes"] == pytest.approx(3000 * 1800, rel=0.15)
    assert "secret" not in text + report_text(*snapshots)


def test_one_heap_snapshot_names_a_full_cache_too(snapshots):
    assert "recent (in snapshots.js)" in report_text(snapshots[0]).partition("sessions")[0]


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_heap_snapshot_that_was_cut_short(snapshots, tmp_path, share):
    data = snapshots[0].read_bytes()
    (cut := tmp_path / "cut.heapsnapshot").write_bytes(data[: int(share * len(data))])
    shown = subprocess.run([MEMWHY, "report", cut], capture_output=True, text=True, check=False)
    assert (bool(shown.returncode), "damaged or cut short" in shown.stderr) == (True, True)


def test_watch_sends_no_signal_to_a_jvm_that_forbids_attaching(service, watch, finish, tmp_path):
    job = service(*java_keeper(tmp_path, "java", "-XX:+DisableAttachMechanism"), "clean", 150)
    watcher = watch(job.pid, "--jfr")
    wait_for_process(tmp_path / "recording", lambda p: "refused" in p.facts.get("java-jfr", ""))
    watcher.send_signal(signal.SIGINT)
    assert "could not ask" in str(finish(watcher).report["blind_spots"])
    job.kill()
    assert job.stdout.read() == ""  # it would have printed its threads


def test_native_memory_gets_its_java_frames(record, tmp_path):
    """Flight Recorder samples native calls every 5 ms, and each of these takes about 0.1 ms. So
    the job makes a thousand: a hundred can all be missed."""
    run = record(*java_keeper(tmp_path, "java", "-Xmx32m"), "many-deflaters", 4, flags=["--jfr"])
    sites = with_callers(run.root, run.root.peaks[-1].sites)
    native = [x for x in sites if "Java_java_util_zip_Deflater_init" in str(x.stack)]
    assert {(x.caller.function, x.caller.line) for x in native} == {("Keeper.deflater", 48)}


def test_files_that_pile_up_to_their_limit(record):
    line = f"ulimit -n 500; exec python3 {PROGRAMS}/open_files.py files 12"
    (leak,) = record("sh", "-c", line).problems
    assert (leak["kind"], leak["memory"], leak["bytes_per_second"]) == ("leak", "descriptors", None)
    assert "open files pile up" in leak["summary"]
    assert "have reached `ulimit -n` (500)" in leak["summary"]
