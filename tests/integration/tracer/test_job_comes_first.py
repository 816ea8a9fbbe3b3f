"""Under memwhy a job keeps its streams, terminal, descriptors, signals and exit status."""

import os
import pty
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import MEMWHY, is_running, recorder_of, report_of, wait_for, wait_for_recording

COUNTS_SIGNALS = """
    import os, signal, sys
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing)  # gets a byte for each delivery
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGRTMAX):
        signal.signal(number, lambda *_: None)
    print("ready", os.getpid(), flush=True)
    while (number := os.read(reading, 1)[0]) != signal.SIGRTMAX:
        print("got", number, flush=True)
    sys.exit(3)
"""


def test_streams_are_the_jobs_and_the_report_is_on_stderr(record):
    run = record("sh", "-c", "cat; echo oops >&2", text="one\ntwo\n")
    assert run.stdout == "one\ntwo\n"
    assert run.stderr.startswith("oops\n")
    assert "HEALTHY" in run.stderr


@pytest.mark.parametrize("code", [0, 1, 42, 255])
def test_exit_code(record, code):
    run = record("sh", "-c", f"exit {code}")
    assert run.status == code
    assert run.report["processes"][0]["exit_code"] == code


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV, signal.SIGINT, signal.SIGPIPE])
def test_death_by_signal_stays_a_death_by_that_signal(record, number):
    run = record("sh", "-c", f"ulimit -c 0; kill -{number} $$")
    assert run.status == -number
    assert run.report["processes"][0]["signal"] == number


def test_inherited_descriptors_and_no_others(record):
    reading, writing = os.pipe()
    run = record("bash", "-c", f"echo hello >&{writing}; ls /proc/$$/fd; :", pass_fds=[writing])
    assert os.read(reading, 100) == b"hello\n"
    assert sorted(map(int, run.stdout.split())) == [0, 1, 2, writing]


def test_closing_stdout_is_seen_at_once(start, finish):
    supervisor = start("sh", "-c", "exec >&-; read line")
    assert supervisor.stdout.read() == ""
    assert finish(supervisor, "\n").status == 0


def test_an_existing_preload_keeps_working(record, build, script):
    library = build("plugin.c", "-shared", "-fPIC", "-DENTRY=entry", output="plugin.so")
    job = script("import ctypes; print(ctypes.CDLL(None).a_neighbour())")
    run = record(*job, env={"LD_PRELOAD": str(library)})
    assert run.stdout == "1\n"
    assert run.root.traced


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(start, finish, script, number, send):
    supervisor = start(*script(COUNTS_SIGNALS))
    supervisor.stdout.readline()
    recorder_of(supervisor)
    for _ in range(2):
        send(supervisor.pid, number)
        assert supervisor.stdout.readline() == f"got {number}\n"
        wait_for(
            lambda: (
                "ShdPnd:\t0000000000000000" in Path(f"/proc/{supervisor.pid}/status").read_text()
            )
        )
    os.kill(supervisor.pid, signal.SIGRTMAX)  # handled last, so any double would come before it
    run = finish(supervisor)
    assert (run.status, run.stdout) == (3, "")
    assert "Recorded in" in run.stderr


def read_until(terminal, text):
    seen = b""
    while text not in seen:
        seen += os.read(terminal, 4096)
    return seen


def test_ctrl_c_and_ctrl_z_at_a_terminal(tmp_path, script):
    python, name = script(COUNTS_SIGNALS)
    shell, terminal = pty.fork()
    if not shell:
        os.chdir(tmp_path)
        os.execvp("bash", ["bash", "--norc", "+o", "history", "-i"])
    try:
        os.write(terminal, f"{MEMWHY} run -o out -- sh -c 'tty; exec {python} {name}'\n".encode())
        seen = read_until(terminal, b"ready ")
        assert b"/dev/pts/" in seen
        while not seen.endswith(b"\n"):
            seen += os.read(terminal, 100)
        job = int(seen.split()[-1])
        wait_for_recording(tmp_path / "out", lambda recording: recording.processes)
        os.write(terminal, b"\x1a")
        read_until(terminal, b"Stopped")
        os.write(terminal, b"fg; echo status=$?\n")
        wait_for(lambda: Path(f"/proc/{job}/stat").read_text().rpartition(") ")[2][0] != "T")
        os.write(terminal, b"\x03")
        seen = read_until(terminal, b"got 2")
        supervisor = int(Path(f"/proc/{job}/stat").read_text().rpartition(") ")[2].split()[1])
        os.kill(supervisor, signal.SIGRTMAX)
        seen += read_until(terminal, b"status=3")
        assert seen.count(b"got 2") == 1
        assert b"Recorded in" in seen
    finally:
        os.close(terminal)
        os.waitpid(shell, 0)


def test_a_closed_terminal_ends_the_job_and_leaves_a_whole_recording(tmp_path):
    supervisor, terminal = pty.fork()
    if not supervisor:
        os.chdir(tmp_path)
        os.execv(MEMWHY, [MEMWHY, "run", "-o", "out", "--", "sleep", "600"])
    wait_for_recording(tmp_path / "out", lambda recording: recording.processes)
    os.close(terminal)
    assert os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1]) == -signal.SIGHUP
    report = report_of(tmp_path / "out")
    assert (report["processes"][0]["signal"], report["blind_spots"]) == (signal.SIGHUP, [])


def test_run_returns_and_names_what_was_left_running(record):
    run = record("sh", "-c", "setsid sleep 300 >/dev/null 2>&1 </dev/null & echo $!")
    pid = int(run.stdout)
    try:
        assert is_running(pid)
        assert f"(pid {pid})" in run.stderr
        assert [p["pid"] for p in run.report["processes"] if p["left_running"]] == [pid]
    finally:
        os.kill(pid, signal.SIGKILL)


def test_for_ends_a_server_and_counts_as_success(record):
    run = record("sh", "-c", "sleep 300 & echo $!; wait", flags=["--for", "1s"])
    assert run.status == 0
    assert not is_running(int(run.stdout))


def test_for_does_not_hide_an_earlier_failure(record):
    assert record("sh", "-c", "exit 9", flags=["--for", "1h"]).status == 9


@pytest.mark.parametrize(
    ("handler", "status"),
    [("kill -SEGV $$", -signal.SIGSEGV), ("kill -KILL $$", -9), ("exit 7", 7), ("exit 143", 0)],
)
def test_for_excuses_only_the_signal_that_it_sent(record, handler, status):
    job = f"ulimit -c 0; trap '{handler}' TERM; sleep 300 & wait"
    run = record("sh", "-c", job, flags=["--for", "1s"])
    assert run.status == status
    assert (run.report["ending"]["how"] == "stopped") == (status == 0)


def test_for_does_not_excuse_a_server_that_crashes_behind_a_shell(record):
    server = "trap 'kill -SEGV $$' TERM; sleep 300 & while :; do wait; done"
    run = record("sh", "-c", 'ulimit -c 0; sh -c "$0"; :', server, flags=["--for", "1s"])
    assert (run.status, run.report["ending"]["how"]) == (-signal.SIGSEGV, "failed")


@pytest.mark.parametrize("own_files", [[], ["recording/notes.txt"]])
def test_a_recording_stays_out_of_git_and_the_users_files_do_not(record, tmp_path, own_files):
    def git(*words):
        return subprocess.check_output(["git", "-C", tmp_path, *words], text=True)

    git("init", "-q")
    for name in own_files:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("mine")
    record("true")
    git("add", "-A")
    assert git("ls-files").split() == own_files
    assert (tmp_path / "recording/.gitignore").exists() == (not own_files)


def test_the_job_outlives_its_recorder(start, finish, tmp_path):
    supervisor = start("sh", "-c", "read line; echo $line; exit 5")
    wait_for_recording(tmp_path / "recording", lambda recording: recording.processes)
    os.kill(recorder_of(supervisor), signal.SIGKILL)
    run = finish(supervisor, "still here\n")
    assert (run.status, run.stdout) == (5, "still here\n")
    assert "recorder was killed" in run.report["blind_spots"][0]["summary"]


def test_a_file_size_limit_does_not_kill_the_job(record_until, script):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    job = script("data = b'x' * 50_000_000; open(0).read(); print('done')")
    run = record_until(lambda process: process.rss.peak > 50e6, *job, preexec_fn=limit)
    assert (run.status, run.stdout) == (0, "done\n")
    assert "EFBIG" in run.report["blind_spots"][0]["summary"]
    assert not run.root.traced


def test_no_table_is_left_behind(record):
    run = record(sys.executable, "-c", "import os; print(os.environ['MEMWHY_TABLES'])")
    assert not Path(run.stdout.strip()).exists()


def test_a_later_run_clears_the_tables_of_a_killed_one(start, record):
    supervisor = start("sh", "-c", "echo $MEMWHY_TABLES; read line")
    tables = Path(supervisor.stdout.readline().strip())
    os.kill(recorder_of(supervisor), signal.SIGKILL)
    os.killpg(supervisor.pid, signal.SIGKILL)
    supervisor.wait()
    assert wait_for(lambda: record("true") and not tables.exists())


def test_a_script_without_a_first_line_runs_as_in_a_shell(record, tmp_path):
    (tmp_path / "job").write_text("echo $1\n")
    (tmp_path / "job").chmod(0o755)
    assert record("./job", "--help").stdout == "--help\n"
