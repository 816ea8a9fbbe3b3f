"""What `memwhy run` keeps of real processes."""

import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
from importlib.metadata import version

import pytest
from support import (
    MIB,
    PROGRAMS,
    PYTHON,
    has_gaps,
    memwhy,
    needs,
    recorder_of,
    report_of,
    wait_for_recording,
)

from memwhy.record.collectors.resting import LARGE_JOB_PROCESSES
from memwhy.store.blocks import BlockReader

pytestmark = pytest.mark.unreported


def test_follows_fork_exec_new_sessions_and_orphans(start, finish, script, tmp_path):
    job = script("""
        import os, subprocess, sys
        def orphan(program):
            if not os.fork():
                os.setsid()
                if not os.fork():
                    print(os.getpid(), flush=True)
                    os.execve(program, [program], {})
                os._exit(0)
            os.wait()
        orphan("/bin/cat")
        if not (child := os.fork()):
            print(os.getpid(), flush=True)
            sys.stdin.read()
            os._exit(6)
        os.waitpid(child, 0)
    """)
    supervisor = start(*job)
    pids = {int(supervisor.stdout.readline()) for _ in range(2)}
    wait_for_recording(tmp_path / "recording", lambda found: len(found.processes) == 3)
    run = finish(supervisor)
    by_label = {process["label"]: process for process in run.report["processes"]}
    assert {by_label[name]["pid"] for name in ("cat", f"{PYTHON} job.py worker")} == pids
    assert by_label[f"{PYTHON} job.py worker"]["exit_code"] == 6
    assert not by_label["cat"]["traced"]
    assert "LD_PRELOAD was removed" in run.report["blind_spots"][0]["summary"]


def test_each_kind_of_memory(start, finish, script, tmp_path):
    (tmp_path / "data").write_bytes(b"d" * 30 * MIB)
    supervisor = start(
        *script("""
            import mmap, sys, threading, zlib
            private = b"p" * (60 << 20)
            shared = mmap.mmap(-1, 20 << 20)
            shared[::4096] = b"s" * (5 << 10)
            with open("data") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            zlib.crc32(mapped)
            threading.Thread(target=sys.stdin.read).start()
        """)
    )
    wait_for_recording(
        tmp_path / "recording",
        lambda found: any(
            p.detail.pss.peak > 110 * MIB and p.memory.threads.peak == 2
            for p in found.processes.values()
        ),
    )
    memory = finish(supervisor).root.memory
    assert 60 * MIB < memory.anonymous.peak < 70 * MIB
    assert 50 * MIB <= (memory.file + memory.shared).peak < 65 * MIB
    assert memory.shared.peak >= 19.9 * MIB
    assert memory.threads.peak == 2


def test_shared_pages_count_once_in_the_peak(start, finish, script, tmp_path):
    job = script("""
        import mmap, os, sys
        private = b"p" * (100 << 20)
        shared = mmap.mmap(-1, 50 << 20)
        shared[::4096] = b"s" * (50 << 8)
        for _ in range(3):
            if not os.fork():
                shared.find(b"?", 0)
                sys.stdin.read()
                os._exit(0)
        for _ in range(3):
            os.wait()
    """)
    supervisor = start(*job)
    wait_for_recording(
        tmp_path / "recording",
        lambda found: any(len(segment.processes) == 4 for segment in found.hosts[0].segments),
    )
    report = finish(supervisor).report
    assert sum(process["peak_rss_bytes"] for process in report["processes"]) > 600 * MIB
    assert 150 * MIB < report["peak_bytes"] < 180 * MIB
    assert report["segments"][0]["resident_bytes"] == pytest.approx(50 * MIB, rel=0.02)


@pytest.mark.parametrize("flags", [[], ["--no-trace"]])
def test_the_true_peak_of_a_job_that_ends_at_once(record, flags):
    run = record(sys.executable, "-c", "b'x' * (200 << 20)", flags=flags)
    assert 200 * MIB < run.report["processes"][0]["peak_rss_bytes"] < 220 * MIB
    assert 200 * MIB < run.report["peak_bytes"] < 225 * MIB


def test_the_peak_of_a_brief_child_that_another_thread_ends(record, script):
    job = script("""
        import os, threading
        b"x" * (25 << 20)
        threading.Thread(target=os._exit, args=[0]).start()
    """)
    (host,) = record("sh", "-c", '"$@"; :', "sh", *job).recording.hosts
    assert max(each.peak_rss_bytes for each in (*host.brief, *host.processes)) > 28 * MIB


def test_brief_processes_are_totalled_unless_they_die_badly(record):
    run = record("bash", "-c", "for i in {1..200}; do /bin/true; done; sh -c 'kill -9 $$'; :")
    assert {brief.name: brief.count for brief in run.recording.hosts[0].brief}["true"] == 200
    assert [process["signal"] for process in run.report["processes"]] == [None, 9]


def test_a_process_whose_first_thread_has_left(start, finish, script, tmp_path):
    job = script("""
        import ctypes, os, sys, threading
        def work():
            data = b"x" * (80 << 20)
            sys.stdin.read()
            os._exit(0)
        threading.Timer(0.5, work).start()
        ctypes.CDLL(None).pthread_exit(0)
    """)
    supervisor = start(*job)
    wait_for_recording(
        tmp_path / "recording",
        lambda found: any(process.private.peak > 80 * MIB for process in found.processes.values()),
    )
    assert finish(supervisor).status == 0


@pytest.mark.reported
def test_names_that_are_odd(record_until, tmp_path):
    name = os.fsdecode(b"a) (b\xff\x1b[31m")
    shutil.copy(shutil.which("cat"), tmp_path / name)
    run = record_until(lambda process: len(process.memory), f"./{name}")
    assert run.labels == ["a) (b\\xff\x1b[31m"]
    assert "\x1b" not in run.stderr


def test_what_a_comparison_needs(start, finish, script, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))

    supervisor = start(
        *script("import numpy, sys; sys.stdin.read()"),
        flags=["--limit", "3GB"],
        env={"MALLOC_ARENA_MAX": "2"},
        preexec_fn=limit,
    )
    wait_for_recording(
        tmp_path / "recording",
        lambda found: any("_multiarray" in " ".join(p.libraries) for p in found.processes.values()),
    )
    run = finish(supervisor)
    limits = {limit["source"]: limit["value"] for limit in run.report["limits"]}
    assert (limits["user"], limits["address-space"]) == (3 * 10**9, 16 << 30)
    assert limits["host"] == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert run.root.settings["MALLOC_ARENA_MAX"] == "2"
    (environment,) = run.recording.hosts[0].environments
    assert environment.pip["numpy"] == version("numpy")
    assert environment.version == sys.version.split()[0]


@pytest.mark.reported
def test_secrets_and_the_environment_stay_out(hold, script):
    run = hold(
        *script("data = 'x' * 30_000_000; password = 'hunter7'; open(0).read()"),
        *("--token=hunter1", "--password", "hunter2", "postgres://ann:hunter3@db/x"),
        env={"AWS_SECRET_ACCESS_KEY": "hunter4", "HARMLESS": "hunter5", "NODE_OPTIONS": "hunter6"},
        least_bytes=29e6,
    )
    files = [path for path in run.folder.rglob("*") if path.is_file()]
    written = " ".join(repr(each) for path in files for each in BlockReader(str(path)))
    assert "--token=***" in written
    assert "30_000_000" in written
    assert "hunter" not in written + run.stderr
    for path in {run.folder, *run.folder.rglob("*")} - {*run.folder.rglob(".gitignore")}:
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077


@pytest.mark.reported
def test_the_report_is_the_same_later_and_elsewhere(hold, script, tmp_path):
    run = hold(*script("data = b'x' * 50_000_000; open(0).read()"), least_bytes=49e6)
    before = run.report
    assert memwhy("report", "recording", cwd=tmp_path).stdout == run.stderr
    (tmp_path / "job.py").unlink()
    run.folder = shutil.move(run.folder, tmp_path / "moved")
    del run.report
    assert run.report == before
    assert "50_000_000" in before["peak_sites"][0]["caller"]["source"]


def test_the_line_is_named_after_everything_is_killed(start, finish, script, tmp_path):
    supervisor = start(*script("import sys\ndata = b'x' * 50_000_000\nsys.stdin.read()"))
    wait_for_recording(
        tmp_path / "recording",
        lambda found: any(p.sites.low.max(initial=0) > 49e6 for p in found.processes.values()),
    )
    os.kill(recorder_of(supervisor), signal.SIGKILL)
    os.killpg(supervisor.pid, signal.SIGKILL)
    assert finish(supervisor).report["peak_sites"][0]["caller"]["line"] == 2


def test_a_resting_process_of_a_large_job_is_read_when_it_grows(start, finish, script, tmp_path):
    supervisor = start(
        *script(f"""
            import os, subprocess, sys
            reading, writing = os.pipe()
            others = [subprocess.Popen("cat", stdin=reading) for _ in range({LARGE_JOB_PROCESSES})]
            input()
            untouched = bytes(200_000_000)
            data = b"x" * 50_000_000
            sys.stdin.read()
        """)
    )

    def largest_site_bytes(found):
        return max((p.sites.low.max(initial=0) for p in found.processes.values()), default=0)

    folder = tmp_path / "recording"
    wait_for_recording(folder, lambda found: len(found.processes) > LARGE_JOB_PROCESSES)
    print(file=supervisor.stdin, flush=True)
    wait_for_recording(folder, lambda found: largest_site_bytes(found) > 49e6)
    assert finish(supervisor).root.sites.high.max() < 55e6


@pytest.mark.reported
def test_recorders_with_one_job_id_share_a_run(start, finish, tmp_path):
    supervisors = [start("cat", flags=["--job-id", "job/7"]) for _ in range(2)]
    wait_for_recording(tmp_path / "recording", lambda found: len(found.processes) == 2)
    run = [finish(supervisor) for supervisor in supervisors][-1]
    assert len([*run.folder.glob("job-*")]) == 1
    assert len(run.report["processes"]) == 2
    assert len(run.report["hosts"]) == 1


def test_a_static_program_is_measured_and_is_a_blind_spot(record_until, build):
    run = record_until(has_gaps, build("waits.c", "-static"))
    assert run.report["processes"][0]["peak_rss_bytes"] > 7 * MIB
    assert not run.report["processes"][0]["traced"]
    assert "statically linked" in run.report["blind_spots"][0]["summary"]


def test_a_musl_program_runs_and_is_a_blind_spot(record_until, tmp_path):
    needs("musl-gcc")
    subprocess.run(["musl-gcc", PROGRAMS / "waits.c", "-o", tmp_path / "waits"], check=True)
    run = record_until(has_gaps, "./waits")
    assert run.status == 0
    assert "musl" in run.report["blind_spots"][0]["summary"]


def test_a_cleared_environment_is_not_blamed_on_a_container(record_until):
    run = record_until(has_gaps, "env", "-i", shutil.which("cat"))
    assert "LD_PRELOAD was removed" in run.blind_spots
    assert "container" not in run.blind_spots


def test_cpu_time_and_lazily_freed_pages_of_a_live_job(start, finish, script, tmp_path):
    job = script("""
        import mmap, sys, time
        pages = mmap.mmap(-1, 40 << 20, flags=mmap.MAP_PRIVATE)
        pages[::4096] = b"x" * (10 << 10)
        pages.madvise(mmap.MADV_FREE)
        while time.process_time() < 0.3:
            pass
        sys.stdin.read()
    """)
    supervisor = start(*job)

    def is_all_there(found):
        return found.hosts[0].is_live and any(
            p.detail.lazy_free.peak > 35 * MIB and p.memory.cpu_ms.peak >= 300
            for p in found.processes.values()
        )

    wait_for_recording(tmp_path / "recording", is_all_there)
    run = finish(supervisor)
    assert run.root.memory.cpu_ms.peak < 500
    assert not run.recording.hosts[0].is_live


def test_the_last_marks_are_kept(record):
    run = record("sh", "-c", 'for n in 1 2 3; do echo "step $n" >> "$MEMWHY_MARKS"; done')
    (host,) = run.recording.hosts
    assert [name for _, name in host.marks] == ["step 1", "step 2", "step 3"]
    assert host.job.steps.peak == 3


FAULTY_WATCH = """
import sys
from memwhy.cli import main
from memwhy.record.collectors.inspector import Inspector

def fail(*_):
    print("failing", flush=True)
    raise KeyError("the job's own text")

Inspector.read_sites = fail
sys.argv[1:] = ["watch", "-o", "recording", "--for", "1s", sys.argv[1]]
main()
"""


@pytest.mark.parametrize("debug", ["", "1"])
def test_failures_are_counted_and_logged_when_asked(tmp_path, debug):
    with subprocess.Popen(["cat"], stdin=-1) as job:
        command = [sys.executable, "-c", FAULTY_WATCH, str(job.pid)]
        environment = os.environ | {"MEMWHY_DEBUG": debug}
        said = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    report = report_of(tmp_path / "recording")
    count = said.count("failing\n")
    wanted = f"{count} of the recorder's readings (KeyError in sites) failed"
    assert any(spot["summary"].startswith(wanted) for spot in report["blind_spots"])
    assert report["processes"][0]["pss_bytes"] > 0
    logs = [path.read_text() for path in (tmp_path / "recording").glob("*.log")]
    assert [("Traceback" in log and "own text" in log) for log in logs] == [True] * bool(debug)
    assert "own text" not in str(report)


def test_no_trace_loads_nothing(record):
    run = record("sh", "-c", "cat /proc/$$/maps", flags=["--no-trace"])
    assert "libc" in run.stdout
    assert "libmemwhy" not in run.stdout
    assert "--no-trace" in run.report["blind_spots"][0]["summary"]
