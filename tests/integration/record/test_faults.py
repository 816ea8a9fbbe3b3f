"""Whatever breaks, the job runs as it would alone, and the recording says what was lost."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from support import (
    MEMWHY,
    MIB,
    PYTHON,
    after,
    conda_environment,
    find_library,
    has_gaps,
    is_running,
    needs,
    recorder_of,
    site_in,
    wait_for,
    wait_for_recording,
)
from support.languages import go_program
from support.runs import Run

from memwhy.errors import MemwhyError
from memwhy.record.launch import workspace
from memwhy.record.launch.signal_wait import wait_for_signal
from memwhy.store.reader import read_recording

NO_LEAK_CHECK = {"ASAN_OPTIONS": "detect_leaks=0"}
BUSY = """
    import sys, time
    kept = [bytes([number % 256]) * 20_000 for number in range(2000)]
    time.sleep(2)
    print("done")
    sys.exit(3)
"""
WAITS = BUSY.replace("time.sleep(2)", "sys.stdin.read()")
READ_ONLY = "mount --rbind $d $d; mount -o remount,bind,ro $d"
LEAKS = """
    import time
    kept = []
    while True:
        kept.append(b"x" * 200_000)
        print(time.monotonic(), flush=True) if len(kept) % 20 == 0 else time.sleep(0.05)
"""


@pytest.mark.parametrize("killed", ["job", "recorder", "both"])
def test_a_kill_loses_two_seconds_at_most_and_not_the_line(start, finish, script, killed):
    supervisor = start(*script(LEAKS))
    recorder = recorder_of(supervisor)
    times = [float(supervisor.stdout.readline()) for _ in range(14)]
    if killed != "job":
        os.kill(recorder, signal.SIGKILL)
    if killed == "both":
        os.killpg(supervisor.pid, signal.SIGKILL)
    else:
        job = Path(f"/proc/{supervisor.pid}/task/{supervisor.pid}/children").read_text().split()[0]
        os.kill(int(job), signal.SIGKILL)
    run = finish(supervisor)
    (leak,) = run.problems
    assert (run.status, leak["kind"], leak["sites"][0]["caller"]["line"]) == (-9, "leak", 4)
    # The job's first second went by before it printed a time.
    assert run.report["duration_seconds"] > times[-1] - times[0] + 1 - 2


def test_a_disk_that_fills(start, finish, script, tmp_path):
    (tmp_path / "recording").mkdir()
    line = 'mount -t tmpfs -o size=1m none recording; "$@" || status=$?; cp -r recording kept'
    python, name = script(BUSY)
    fills = f"read go; cat /dev/zero >recording/filler 2>/dev/null; exec {python} {name}"
    supervisor = start("sh", "-c", fills, within=after(f"{line}; exit $status", "--mount"))

    def has_readings():
        """Only the job's own mounts have the disk, and a reader would resolve the link to them."""
        disk = f"/proc/{supervisor.pid}/cwd/recording"
        with suppress(shutil.Error, MemwhyError):
            copy = shutil.copytree(disk, tmp_path / "so far", dirs_exist_ok=True)
            return any(len(each.memory) for each in read_recording([str(copy)]).processes.values())

    wait_for(has_readings)
    run = finish(supervisor, "\n")
    run.folder = tmp_path / "kept"
    assert (run.status, run.stdout) == (3, "done\n")
    assert "the recording is incomplete" in run.stderr
    assert run.report["processes"]
    assert run.report["blind_spots"]


def test_shared_memory_that_fills_under_the_tracer(record, script):
    job = script("""
        import os
        assert os.environ["MEMWHY_TABLES"].startswith("/dev/shm")
        disk = os.statvfs("/dev/shm")
        filler = os.open("/dev/shm/filler", os.O_WRONLY | os.O_CREAT)
        os.posix_fallocate(filler, 0, disk.f_bavail * disk.f_frsize - (1 << 20))
        kept = [eval(compile("bytes(600_000)", f"{n}.py", "eval")) for n in range(3000)]
        if not os.fork():
            kept += [bytes(600_000) for _ in range(100)]
            os._exit(0)
        print(os.wait()[1], __import__("time").sleep(1.5))
    """)
    run = record(*job, within=after("mount -t tmpfs -o size=1030m none /dev/shm", "--mount"))
    assert (run.status, run.stdout) == (0, "0 None\n")
    assert "free space in /dev/shm" in run.blind_spots


def test_no_room_for_tables_anywhere(record_until, script):
    small = "mount -t tmpfs -o size=4k none /dev/shm"
    line = f"mount --bind . .; cd $PWD; {small}; for d in /tmp /var/tmp; do {READ_ONLY}; done"
    run = record_until(has_gaps, *script(WAITS), within=after(line, "--mount"))
    assert (run.status, run.stdout) == (3, "done\n")
    assert "free space in /dev/shm" in run.blind_spots


def test_too_few_descriptors_to_record(record, script):
    run = record(*script(BUSY), within=after("ulimit -n 8"))
    assert (run.status, run.stdout) == (3, "done\n")
    assert "the recording is incomplete" in run.stderr


@pytest.mark.parametrize("limit", [16, 32])
def test_few_descriptors(record, script, limit):
    run = record(*script(BUSY), within=after(f"ulimit -n {limit}"))
    assert (run.status, run.stdout) == (3, "done\n")
    assert run.report["peak_bytes"] > 35 * MIB


def test_signals_and_the_status_get_past_a_stalled_recorder(start, finish, tmp_path):
    supervisor = start("sh", "-c", "trap 'exit 6' TERM; echo ready; read line")
    supervisor.stdout.readline()
    wait_for_recording(tmp_path / "recording", lambda found: found.processes)
    os.kill(recorder := recorder_of(supervisor), signal.SIGSTOP)
    try:
        supervisor.terminate()
        assert supervisor.wait(60) == 6
    finally:
        os.kill(recorder, signal.SIGCONT)
    run = finish(supervisor)
    assert "still writing" in run.stderr
    wait_for(lambda: not is_running(recorder))
    assert run.report["processes"][0]["exit_code"] == 6


def test_a_schedulers_signals_and_a_pause_are_no_growth(start, finish, script, tmp_path):
    supervisor = start(
        *script("""
            import os, signal, sys
            data = b"x" * 50_000_000
            for number in (signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM):
                signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
            print("ready", flush=True)
            sys.stdin.read()
        """)
    )
    supervisor.stdout.readline()
    wait_for_recording(tmp_path / "recording", lambda found: found.duration_s > 2)
    recorder = recorder_of(supervisor)
    for number in (signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM):
        os.kill(recorder, number)
        os.killpg(supervisor.pid, number)
        assert supervisor.stdout.readline() == f"{number.value}\n"
    wait_for_recording(tmp_path / "recording", lambda found: found.duration_s > 4)
    os.killpg(supervisor.pid, signal.SIGSTOP)
    wait_for_recording(tmp_path / "recording", lambda found: found.duration_s > 8)
    os.killpg(supervisor.pid, signal.SIGCONT)
    wait_for_recording(tmp_path / "recording", lambda found: found.duration_s > 16)
    run = finish(supervisor)
    assert "was stopped for" in run.report["summary"]
    assert (run.status, run.stdout, run.report["verdict"]) == (0, "", "healthy")
    assert (run.report["findings"], run.report["blind_spots"]) == ([], [])


def test_a_stop_that_outlasts_a_wait_is_no_signal():
    code = f"""if True:
        import ctypes
        from {wait_for_signal.__module__} import wait_for_signal
        print(flush=True)
        print(wait_for_signal([15], 1))
    """
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as child:
        child.stdout.readline()
        wait_for(lambda: ") S " in Path(f"/proc/{child.pid}/stat").read_text())
        child.send_signal(signal.SIGSTOP)
        timeout_s = time.monotonic() + 1
        wait_for(lambda: time.monotonic() > timeout_s)
        child.send_signal(signal.SIGCONT)
        assert child.stdout.read() == "None\n"


def test_a_clock_step_changes_nothing(tmp_path):
    """The machine's clock is left alone, so the step is in the one that `watch` is given."""
    (clock := tmp_path / "clock").write_text("0")
    code = f"""if True:
        import time
        real = time.time
        time.time = lambda: real() + int(open("{clock}").read() or 0)
        from memwhy.cli import main
        main()
    """
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        arguments = ["watch", "-o", tmp_path / "out", "--for", "11s", str(job.pid)]
        watch = subprocess.Popen(
            [sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE, text=True
        )
        for seconds, step in ((3, "200000"), (6, "-9000")):
            wait_for_recording(tmp_path / "out", lambda found, s=seconds: found.duration_s > s)
            clock.write_text(step)
        assert "HEALTHY" in watch.communicate()[0]
    assert wait_for_recording(tmp_path / "out", lambda found: found.duration_s) < 60


@pytest.mark.parametrize("runs", [20, pytest.param(1000, marks=pytest.mark.systems)])
@pytest.mark.timeout(900)
def test_storms_never_hang_or_crash(start, build, runs):
    plugin = build("plugin.c", "-shared", "-fPIC", "-DENTRY=entry", output="plugin.so")
    storm = f"timeout -s KILL 60 {build('storm.c', '-ldl')} {plugin} 8"
    supervisor = start("sh", "-c", f"for _ in $(seq {runs}); do {storm} || exit; done")
    assert (supervisor.communicate()[0], supervisor.returncode) == ("survived\n" * runs, 0)


@pytest.mark.unreported
@pytest.mark.parametrize(
    "name", ["libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"]
)
def test_other_allocators_are_traced(hold, script, name):
    job = script("import sys\nkept = [b'x' * n for n in [5000] * 30_000]\nsys.stdin.read()")
    run = hold(*job, least_bytes=100 * MIB, env={"LD_PRELOAD": find_library(name)})
    site = run.report["peak_sites"][0]
    assert (site["caller"]["line"], site["bytes"]) == (2, pytest.approx(150e6, rel=0.3))


@pytest.mark.unreported
def test_ucxs_memory_hooks_are_traced(hold, script):
    ucm = Path(sys.prefix, "lib", "mpich", "libucm.so.0")
    job = script(f"""
        import ctypes, mmap, sys
        ctypes.CDLL("{ucm.with_name("libucs.so.0")}", ctypes.RTLD_GLOBAL)
        ucm, calls = ctypes.CDLL("{ucm}"), []
        handler = ctypes.CFUNCTYPE(None)(lambda: calls.append(1))
        assert ucm.ucm_set_event_handler(1 << 17, 0, handler, None) == 0  # on unmapping
        mmap.mmap(-1, 1 << 20).close()
        assert calls
        kept = [b"x" * n for n in [5000] * 30_000]
        sys.stdin.read()
        __import__("os")._exit(0)
    """)
    site = hold(*job, least_bytes=100 * MIB).report["peak_sites"][0]
    assert (site["caller"]["line"], site["bytes"]) == (8, pytest.approx(150e6, rel=0.3))


@pytest.mark.unreported
def test_address_sanitizer_is_traced(record, build):
    run = record(build("grow.c", "-fsanitize=address"), "thread", "4", env=NO_LEAK_CHECK)
    assert run.status == 0, run.stderr
    assert run.report["peak_sites"][0]["caller"]["function"] == "leak_on_a_thread"


@pytest.mark.systems
def test_a_free_threaded_python_gives_each_threads_lines_and_types(hold, script):
    source = """
        import sys, threading
        kept = []
        def work():
            kept.extend([(n, n + 0.5, None, None) for n in range(200_000)])
            [str(n) for n in range(200_000)]
        threads = [threading.Thread(target=work) for _ in range(4)]
        [each.start() for each in threads], [each.join() for each in threads]
        sys.stdin.read()
    """
    python = conda_environment("python-freethreading=3.14") / "bin" / "python"
    run = hold(*script(source, python=python), least_bytes=100 * MIB)
    sites = run.report["peak_sites"]
    assert (sites[0]["caller"]["line"], sites[0]["object_type"]) == (4, "tuple")
    assert sum(each["bytes"] for each in sites) <= run.report["peak_bytes"]
    assert run.waiting.sites.low[-1].sum() == pytest.approx(800_000 * 200, rel=0.25)


@pytest.mark.unreported
def test_node_is_traced(hold):
    needs("node")
    code = "const kept = Buffer.alloc(80e6, 1); process.stdin.resume().on('end', () => kept)"
    run = hold("node", "-e", code, least_bytes=70 * MIB)
    assert site_in(run.report["peak_sites"], "ArrayBuffer")["bytes"] == pytest.approx(80e6, rel=0.1)


@pytest.mark.unreported
def test_go_is_measured_and_is_a_blind_spot(record_until, tmp_path):
    run = record_until(has_gaps, go_program(tmp_path, "holds"))
    assert (run.status, run.report["peak_bytes"] > 45 * MIB) == (0, True)
    assert "Link it dynamically" in run.blind_spots


def test_a_setuid_program_is_a_blind_spot_with_no_loader_error(record_until, tmp_path):
    needs(root=True)
    program = Path(shutil.copy(shutil.which("cat"), tmp_path))
    os.chown(program, 65534, -1)
    program.chmod(0o755 | stat.S_ISUID)
    run = record_until(has_gaps, program)
    assert (run.status, "ld.so" in run.stderr, run.root.traced) == (0, False, False)
    assert "no stacks" in run.blind_spots


def test_memwhy_inside_memwhy(record_until, script, tmp_path):
    def is_untraced_job(process):
        return has_gaps(process) and process.label == f"{PYTHON} job.py"

    run = record_until(is_untraced_job, MEMWHY, "run", "-o", "inner", "--", *script(WAITS))
    assert (run.status, run.stdout) == (3, "done\n")
    assert "another memwhy traces them" in run.blind_spots
    inner = Run(tmp_path / "inner", 3, "", "")
    assert inner.report["peak_sites"][0]["caller"]["line"] == 2


def test_tables_are_for_their_owner_only(record):
    run = record("sh", "-c", "umask 0; sh -c 'stat -c %a $MEMWHY_TABLES $MEMWHY_TABLES/*'")
    assert set(run.stdout.split()) == {"700", "600"}


@pytest.mark.parametrize("planted", ["open", "link", "another's"])
def test_a_folder_that_was_planted_is_not_used(tmp_path, planted):
    path = Path(workspace.private_folder(str(tmp_path), "name"))
    if planted == "open":
        path.chmod(0o777)
    elif planted == "link":
        path.symlink_to(path.rename(tmp_path / "elsewhere"))
    else:
        needs(root=True)
        os.chown(path, 65534, -1)
    with pytest.raises(MemwhyError, match="another user can write to it"):
        workspace.private_folder(str(tmp_path), "name")
