"""One report for a job whose parts each have a wrapper of their own."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, after, leaking, needs, report_of, wait_for_recording

HEAT = ROOT / "examples" / "heat.py"
WAITS = sys.executable, "-Sc", "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)"
TWO_HOSTS = ROOT / "tests" / "support" / "two_hosts"


def reports_in(run):
    return run.stderr.count("Recorded in")


def recorders(run):
    return len(list(run.folder.glob("*/*/log")))


def slurm(rank, size=2, **more):
    names = {"JOB_ID": 7, "STEP_ID": 0, "PROCID": rank, "STEP_NUM_TASKS": size} | more
    return {f"SLURM_{name}": str(value) for name, value in names.items()}


@pytest.fixture
def record_ranks(start, finish, tmp_path):
    """Run so many ranks until the recorder has read each one's rank, which dies with it. The job
    ends when there is a file named `go`."""

    def record_ranks(count, job=WAITS, **options):
        def has_ranks(found):
            live = (each for each in found.processes.values() if not each.has_ended)
            return sum(each.label.startswith("rank") for each in live) == count

        supervisor = start(*job, **options)
        wait_for_recording(tmp_path / "recording", has_ranks)
        (tmp_path / "go").touch()
        run = finish(supervisor)
        (tmp_path / "go").unlink()
        return run

    return record_ranks


def test_wrappers_on_one_host_share_a_recorder_and_print_once(record_ranks, script):
    job = script("""
        import os, time
        from mpi4py import MPI
        data = b"x" * 20_000_000
        while not os.path.exists("go"):
            time.sleep(0.1)
        time.sleep(0.5 * MPI.COMM_WORLD.rank)
    """)
    run = record_ranks(6, job, within=["mpiexec", "-n", "6"])
    assert (run.status, reports_in(run), recorders(run)) == (0, 1, 1)
    assert sorted(run.labels) == [f"rank {rank}" for rank in range(6)]
    assert run.report["blind_spots"] == []


def test_a_second_job_gets_a_run_of_its_own(record_ranks):
    for _ in range(2):
        run = record_ranks(2, within=["mpiexec", "-n", "2"])
        assert (reports_in(run), sorted(run.labels)) == (1, ["rank 0", "rank 1"])
    assert len(list(run.folder.glob("*/"))) == 2


def test_the_report_is_printed_when_a_death_makes_the_launcher_kill_the_rest(record_ranks, script):
    job = script("""
        import os, time
        from mpi4py import MPI
        while not os.path.exists("go"):
            time.sleep(0.1)
        if MPI.COMM_WORLD.rank == 1:
            os.kill(os.getpid(), 9)
        time.sleep(60)
    """)
    run = record_ranks(3, job, within=["mpiexec", "-n", "3"])
    assert (bool(run.status), reports_in(run), len(run.labels)) == (True, 1, 3)
    assert run.problems == []


def test_one_report_names_both_hosts_and_both_ranks(record):
    needs("ip", "nsenter", root=True)
    run = record(sys.executable, HEAT, "12", within=[TWO_HOSTS, "-n", "2"])
    assert (run.status, reports_in(run), recorders(run)) == (0, 1, 2)
    assert leaking(run.report) == [("node-a", "rank 0"), ("node-b", "rank 1")]
    assert "node-a" in run.stderr
    assert "node-b" in run.stderr

    # As if the hosts had shared no disk.
    (second,) = run.folder.glob("*/node-b.*")
    copy = run.folder.with_name("copy")
    shutil.move(second, copy / second.relative_to(run.folder))
    alone = report_of(run.folder)
    assert "1 of the 2 ranks were not recorded" in alone["blind_spots"][0]["summary"]
    merged = report_of(run.folder, copy)
    assert (leaking(merged), merged["blind_spots"]) == (
        leaking(run.report),
        run.report["blind_spots"],
    )
    assert "not recorded" not in run.blind_spots


def test_a_launcher_wrapped_from_outside_gets_the_right_command(start, finish, tmp_path):
    # As with sshd, the remote ranks are started by a process that is no descendant of the job.
    for name in ("requests", "done"):
        os.mkfifo(tmp_path / name)
    (rsh := tmp_path / "rsh").write_text('#!/bin/sh\nshift 2; echo "$*" >requests; cat done\n')
    rsh.chmod(0o755)
    launch = ["mpiexec", "-launcher", "ssh", "-launcher-exec", rsh, "-iface", "lo"]
    with subprocess.Popen(["timeout", "100", "sh", "-c", "sh requests; : >done"], cwd=tmp_path):
        run = finish(start(*launch, "-hosts", "localhost,far", "-n", "2", "sleep", "11"))
    assert (run.status, run.report["verdict"]) == (0, "inconclusive")
    assert "1 of the 2 ranks ran on other hosts" in run.blind_spots
    assert "-n 2 memwhy run -o DIR -- sleep 11" in run.blind_spots


def test_a_late_starter_joins_its_job(record_ranks):
    first = record_ranks(1, env=slurm(0))
    assert (reports_in(first), "1 of 2 parts have run" in first.stderr) == (0, True)
    assert "1 of the 2 ranks were not recorded" in first.blind_spots
    last = record_ranks(1, env=slurm(1))
    assert (reports_in(last), sorted(last.labels)) == (1, ["rank 0", "rank 1"])
    assert last.report["blind_spots"] == []


@pytest.mark.parametrize("other", [{"JOB_ID": 8}, {"STEP_ID": 1}, {"RESTART_COUNT": 1}, {}])
def test_another_job_step_or_attempt_overwrites_nothing(record, other):
    for rank in range(2):
        run = record("true", env=slurm(rank))
    before = {path: path.read_bytes() for path in run.folder.glob("*/*/log")}
    record("true", env=slurm(0, **other))
    assert len(list(run.folder.glob("*/"))) == 2
    assert before == {path: path.read_bytes() for path in before}


def test_a_rank_that_ends_early_does_not_end_the_recording(start, finish, tmp_path):
    supervisors = [start("cat", env=slurm(rank)) for rank in range(2)]
    wait_for_recording(tmp_path / "recording", lambda found: len(found.processes) == 2)
    runs = [finish(supervisor) for supervisor in supervisors]
    assert ([reports_in(run) for run in runs], recorders(runs[1])) == ([0, 1], 1)
    assert [each["exit_code"] for each in runs[1].report["processes"]] == [0, 0]


def test_clocks_that_disagree_do_not_stretch_the_job(start, finish, tmp_path):
    needs("faketime")
    # Only the wrapper's own wall clock is an hour ahead.
    ahead = ["env", "DONT_FAKE_MONOTONIC=1", "NO_FAKE_STAT=1", "faketime", "-f", "+1h"]
    ahead += ["sh", "-c", 'shift; exec "$0" -m memwhy "$@"', sys.executable]  # which keeps preloads
    supervisors = [
        start("cat", env=slurm(0), within=after("hostname a", "--uts")),
        start("cat", env=slurm(1), within=[*after("hostname b", "--uts"), *ahead]),
    ]
    wait_for_recording(tmp_path / "recording", lambda found: len(found.processes) == 2)
    run = [finish(supervisor) for supervisor in supervisors][-1]
    assert [host["name"] for host in run.report["hosts"]] == ["a", "b"]
    assert run.report["duration_seconds"] < 600
