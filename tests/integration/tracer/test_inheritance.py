"""A job inherits what it would have without memwhy, and its settings do not reach memwhy."""

import os
import resource
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import MEMWHY, after, find_library, report_of, wait_for, wait_for_recording
from support.languages import go_program

OWN_VARIABLES = ("variable: MEMWHY_MARKS=", "variable: MEMWHY_TABLES=")


@pytest.fixture
def both_ways(tmp_path):
    """Run a line of bash in which `$RUN` is nothing, and then `memwhy run`."""

    def both_ways(line, run=f"{MEMWHY} run -o recording --", **options):
        ends = [
            subprocess.run(
                ["bash", "-c", line.replace("$RUN", prefix)],
                cwd=tmp_path,
                input="",
                capture_output=True,
                text=True,
                errors="backslashreplace",
                start_new_session=True,
                check=False,
                **options,
            )
            for prefix in ("", run)
        ]
        assert report_of(tmp_path / "recording")["processes"]
        return ends

    return both_ways


def odd_start():
    for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGINT, signal.SIGCHLD):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2, signal.SIGRTMIN})
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 300))
    resource.setrlimit(resource.RLIMIT_AS, (40 << 20, resource.RLIM_INFINITY))
    os.umask(0o27)
    os.nice(3)


@pytest.mark.parametrize("prepare", [None, odd_start])
def test_a_programs_whole_view_of_itself_is_the_same(both_ways, build, prepare):
    build("self_view.c")
    env = {"LANG": "C", "ODD": "a=b\udcff", "no.shell-name": "", "PYTHONHOME": "/nowhere"}
    plain, traced = both_ways(
        "$RUN ./self_view 'a b' '' <&- 7</dev/null", env=env, preexec_fn=prepare
    )
    seen = [line for line in traced.stdout.splitlines() if not line.startswith(OWN_VARIABLES)]
    assert seen == plain.stdout.splitlines()
    assert len(seen) > 40
    assert "Recorded in" in traced.stderr


@pytest.mark.parametrize(
    "line",
    [
        "PYTHONPATH=$PWD/shadow $RUN printenv PYTHONPATH",
        "PYTHONPATH=$PWD/chatty $RUN echo once",
        "echo 'print(7)' | PYTHONINSPECT=1 $RUN sh -c 'exit 4'",
        "PYTHONIOENCODING=none PYTHONMALLOC=none PYTHONHASHSEED=none PYTHONVERBOSE=1 $RUN echo a",
        "LD_PRELOAD=/no/such.so $RUN /bin/echo once 2>&1 | grep -c such.so",
    ],
)
def test_settings_that_are_meant_for_the_job(both_ways, tmp_path, line):
    for name in ("shadow/typing", "shadow/enum", "shadow/numpy", "chatty/sitecustomize"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.py").write_text("print('the job has its own'); raise SystemExit(9)")
    plain, traced = both_ways(line)
    assert (traced.returncode, traced.stdout) == (plain.returncode, plain.stdout)
    assert traced.stderr.count("\n") < 12


def test_python_dash_m_keeps_the_status_and_its_own_modules(both_ways, tmp_path):
    (tmp_path / "shadow").mkdir()
    (tmp_path / "shadow/numpy.py").write_text("raise SystemExit(9)")
    line = "echo 'print(7)' | PYTHONINSPECT=1 PYTHONPATH=shadow $RUN sh -c 'exit 4'"
    _, traced = both_ways(line, run=f"{sys.executable} -m memwhy run -o recording --")
    assert (traced.returncode, traced.stdout, "Recorded in" in traced.stderr) == (4, "", True)


@pytest.mark.parametrize("own", ["", "libm.so.6"])
def test_the_job_sees_only_its_own_preloads(record, own):
    run = record("sh", "-c", "printenv LD_PRELOAD", env={"LD_PRELOAD": own})
    assert (run.status, run.stdout) == (0, f"{own}\n")


def test_a_script_that_picks_an_allocator_only_if_none_is_preloaded(hold, script):
    choice = f'[ -n "${{LD_PRELOAD+x}}" ] || export LD_PRELOAD={find_library("libjemalloc.so.2")}'
    job = script("import sys\nkept = [b'x' * n for n in [5000] * 20_000]\nsys.stdin.read()")
    run = hold("sh", "-c", f'{choice}; exec "$@"', "sh", *job, least_bytes=60 << 20)
    assert "libjemalloc" in str(run.root.libraries)
    assert run.report["peak_sites"][0]["caller"]["line"] == 2


def test_every_way_of_starting_a_program_keeps_it_traced(record, script):
    job = script("""
        import ctypes, os, subprocess
        libc = ctypes.CDLL(None)
        libc.popen.restype = ctypes.c_void_p
        line = "echo $0 'it'\\\\''s' ${LD_PRELOAD-unset}; grep -c libmemwhy /proc/$$/maps"
        words = ["sh", "-c", line]
        os.system(line)
        libc.pclose(ctypes.c_void_p(libc.popen(line.encode(), b"w")))
        subprocess.run(words)
        os.waitpid(os.posix_spawnp("sh", words, os.environ), 0)
        variables = ctypes.c_void_p.in_dll(libc, "environ")
        for become in (
            lambda: os.execve(os.open("/bin/sh", os.O_RDONLY), words, os.environ),
            lambda: libc.execle(b"/bin/sh", *map(str.encode, words), None, variables),
            lambda: os.execvp("env", ["env", "-u", "LD_PRELOAD", *words]),
        ):
            os.wait() if os.fork() else become()
    """)
    lines = record(*job).stdout.splitlines()
    assert lines[::2] == ["sh it's unset"] * 7
    assert [count != "0" for count in lines[1::2]] == [True] * 6 + [False]


def test_sockets_from_systemd_are_addressed_to_the_job(record):
    job = "test $LISTEN_PID = $$ && test $WATCHDOG_PID = $$"
    run = record("sh", "-c", job, within=after("export LISTEN_PID=$$ WATCHDOG_PID=$$"))
    assert run.status == 0


@pytest.mark.parametrize(("name", "status"), [("STOP", 147), ("TSTP", 148)])
def test_the_shell_sees_a_job_stop_itself(both_ways, name, status):
    job = f"sh -c 'kill -{name} $$; echo woke; exit 3'"
    plain, traced = both_ways(f"set -m; $RUN {job} & wait $!; echo $?; fg >/dev/null")
    assert (traced.returncode, traced.stdout) == (plain.returncode, plain.stdout)
    assert traced.stdout == f"{status}\nwoke\n"


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGCONT, 3), (signal.SIGKILL, -9), (None, 0)]
)
def test_a_stopped_job_is_not_waited_for_in_vain(start, finish, number, status):
    flags = [] if number else ["--for", "2s"]
    supervisor = start("sh", "-c", "echo $$; kill -STOP $$; exit 3", flags=flags)
    job = int(supervisor.stdout.readline())
    if number:
        wait_for(lambda: state_of(supervisor.pid) == "T")
        os.kill(job, number)
    run = finish(supervisor)
    assert (run.status, len(run.labels), "killing" in run.stderr) == (status, 1, False)


@pytest.mark.parametrize("is_at_once", [True, False])
def test_a_job_that_cleans_its_output_folder(start, finish, script, tmp_path, is_at_once):
    python, name = script("""
        import memwhy, os, sys
        kept = b"x" * 50_000_000
        memwhy.mark("after")
        sys.stdin.readline()
        os.mkdir("out")  # fails if memwhy has made it again
    """)
    job = f"{'' if is_at_once else 'read line;'} rm -r out; exec {shlex.quote(python)} {name}"
    supervisor = start("sh", "-c", job, flags=["-o", "out/recording"])
    removed_s = float("inf")
    if not is_at_once:
        removed_s = wait_for_recording(
            tmp_path / "out/recording", lambda found: len(found.hosts[0].job) and found.duration_s
        )
        print(file=supervisor.stdin, flush=True)
    refuge = Path(supervisor.stderr.readline().split("goes on in ")[1].split(",")[0])
    wait_for_recording(refuge, lambda found: found.hosts[0].marks)
    run = finish(supervisor, "\n")
    run.folder = tmp_path / "out/recording"
    assert (run.status, "Recorded in out/recording/run-1" in run.stderr) == (0, True)
    assert (run.report["blind_spots"], refuge.exists()) == ([], False)
    assert run.recording.hosts[0].job.start_s[0] <= removed_s
    assert [name for _, name in run.recording.hosts[0].marks] == ["after"]


def test_there_is_a_recording_from_the_moment_the_job_starts(record):
    run = record("sh", "-c", "kill -KILL $PPID; cp -r recording copy")
    report = report_of(run.folder.with_name("copy"))
    assert (report["verdict"], report["command"][0]) == ("inconclusive", "sh")


@pytest.mark.parametrize("limit_kib", [10_000, 70_000, 150_000])
def test_a_small_address_limit_costs_one_line(record, limit_kib):
    run = record("sh", "-c", "ulimit -v; exit 3", within=after(f"ulimit -v {limit_kib}"))
    assert (run.status, run.stdout) == (3, f"{limit_kib}\n")
    (line,) = run.stderr.splitlines()
    assert "ulimit -v" in line


@pytest.mark.parametrize(
    "line",
    [
        "$RUN ./unnoticed auxv",
        "for n in $(seq 1800); do export SERVICE_${n}_PORT=80; done; $RUN ./unnoticed spawn",
        "$RUN ./unnoticed dlerror",
        "$RUN sh -c 'ldd /bin/true' | wc -l",
        "$RUN echo 1 < .",
        f"$RUN {sys.executable} -c 'import sys; sys._debugmallocstats()' 2>&1 | grep -c arenas",
    ],
)
def test_what_a_tracer_could_change_by_the_way(both_ways, build, line):
    build("unnoticed.c", "-Wl,-z,now", "-ldl")
    plain, traced = both_ways(line)
    assert int(traced.stdout) == int(plain.stdout) > 0


def test_the_children_of_a_cgo_program_are_traced(hold, tmp_path):
    child = sys.executable, "-c", "import sys; kept = b'x' * int(5e7); sys.stdin.read()"
    assert hold(go_program(tmp_path, "cgo_parent"), *child, least_bytes=4e7).waiting.python
