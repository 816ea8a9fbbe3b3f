"""memwhy inside a container, and wrapped around one."""

import os
import signal
import sys
from pathlib import Path

import pytest
from support import MIB, children_of, conda_environment, needs, unshared, wait_for

from memwhy.record.launch.environment import job_environment

HOLDS = "import sys\ndata = b'x' * 50_000_000\nsys.stdin.read()"
TRACERS = Path(job_environment([], "", "tables")[b"LD_PRELOAD"].decode()).parent
FIRST = ("--pid", "--fork", "--mount-proc")


def bubblewrap(*more):
    needs("bwrap")
    unshared("--pid", "--fork")
    return ["bwrap", "--dev-bind", "/", "/", "--unshare-pid", "--proc", "/proc", *more]


def test_as_a_containers_first_process(hold, script):
    run = hold(*script(HOLDS), least_bytes=45 * MIB, within=unshared(*FIRST))
    assert run.report["peak_sites"][0]["caller"]["line"] == 2
    assert "Recorded in" in run.stderr


def test_a_first_process_passes_on_the_signal_that_stops_its_container(start, finish):
    outer = start("sh", "-c", "echo ready; exec cat", within=unshared(*FIRST))
    outer.stdout.readline()
    (first,) = wait_for(lambda: children_of(outer.pid))
    os.kill(first, signal.SIGTERM)
    outer.wait(60)
    run = finish(outer)
    assert run.status == 128 + signal.SIGTERM
    # A stopped container waits under a second for the report, and then prints the command for it.
    assert "Recorded in" in run.stderr or "memwhy report" in run.stderr


def test_the_job_is_followed_into_other_namespaces(hold, script):
    run = hold(*bubblewrap(), *script(HOLDS), least_bytes=45 * MIB)
    assert run.report["peak_sites"][0]["caller"]["source"] == "data = b'x' * 50_000_000"


@pytest.mark.parametrize("hidden", ["tracer", "tables"])
def test_what_a_container_hides_is_a_blind_spot_and_no_error(record_until, hidden):
    folder = TRACERS if hidden == "tracer" else "/dev/shm"
    job = *bubblewrap("--tmpfs", folder), "sh", "-c", f'{sys.executable} -S -c "{HOLDS}" 2>&1'
    run = record_until(lambda process: process.gaps and process.rss.peak > 45 * MIB, *job)
    assert (run.status, run.stdout, "ld.so" in run.stderr) == (0, "", False)
    assert max(each["peak_rss_bytes"] for each in run.report["processes"]) > 45 * MIB
    assert "no stacks" in run.blind_spots


@pytest.fixture
def apptainer(tmp_path, tmp_path_factory):
    """The start of a command. Its container is this machine's /usr and the tests' folders."""
    program = conda_environment("apptainer") / "bin" / "apptainer"
    for name in ("usr", "etc", "dev", "proc", "sys", "tmp", "var/tmp"):
        (tmp_path / "box" / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (tmp_path / "box" / name).symlink_to(f"usr/{name}")
    # Apptainer binds these two unasked, and the checkout may lie in either.
    mounts = ["--no-mount", "home,tmp", "-B", f"/usr,{tmp_path_factory.getbasetemp()}"]
    return [*unshared("--map-root-user"), program, "--silent", "exec", "--userns", *mounts]


@pytest.mark.systems
@pytest.mark.parametrize(
    ("flags", "is_traced"),
    [
        ([], False),
        (["--no-eval"], False),
        (["-B", TRACERS], True),
        (["-B", TRACERS, "--pid"], True),
        (["-B", TRACERS, "--cleanenv"], False),
    ],
)
def test_apptainer(record, build, apptainer, flags, is_traced):
    run = record(*apptainer, *flags, "box", build("grow.c"), "thread", "4")
    assert (run.status, "ld.so" in run.stderr) == (0, False), run.stderr
    assert max(each["peak_rss_bytes"] for each in run.report["processes"]) > 14 * MIB
    assert ("leak_on_a_thread" in str(run.report["peak_sites"])) == is_traced
    assert ("grow" in run.blind_spots) != is_traced


@pytest.mark.parametrize(
    ("flag", "others", "seen"),
    [
        ("exec", "", "APPTAINERENV_LD_PRELOAD=$(test -r "),
        ("--no-eval", "", "LD_PRELOAD=\n"),
        ("exec", "libm.so.6", "LD_PRELOAD=libm.so.6\n"),
    ],
)
def test_what_apptainer_is_told_to_preload(record, tmp_path, flag, others, seen):
    (tmp_path / "apptainer").symlink_to(sys.executable)
    code = "import os; [print(f'{k}={v}') for k, v in os.environ.items() if 'LD_PRELOAD' in k]"
    run = record("./apptainer", "-c", code, flag, env={"LD_PRELOAD": others})
    assert run.stdout.startswith(seen)
    assert run.stdout.count("\n") == 1


def test_a_docker_client_is_never_healthy(record, tmp_path):
    """No engine is needed: all that memwhy can see of one is a client that waits."""
    (tmp_path / "docker").symlink_to(sys.executable)
    (tmp_path / "run").write_text("import time; time.sleep(11)")
    run = record("./docker", "run", "image")
    assert run.report["verdict"] == "inconclusive"
    assert "docker run IMAGE memwhy run -- COMMAND" in run.blind_spots
