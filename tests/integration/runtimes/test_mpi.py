"""Real ranks under a real mpiexec."""

import pytest
from support import ROOT

LOST_BLOCKS = """
    import ctypes
    from mpi4py import MPI
    for _ in range(12_000):
        total = MPI.COMM_WORLD.allreduce(b"x" * 2000)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(total + b"!"))
"""


def test_the_demo(record):
    run = record("mpiexec", "-n", "2", "python", ROOT / "examples" / "heat.py", "12")
    (leak,) = run.problems
    labels = {process["id"]: process["label"] for process in run.report["processes"]}
    assert (leak["kind"], leak["memory"]) == ("leak", "heap")
    assert sorted(labels[id_] for id_ in leak["processes"]) == ["rank 0", "rank 1"]
    assert leak["bytes_per_second"] == pytest.approx(2 * 100 * 80_000, rel=0.15)
    assert leak["rate_interval"][0] < leak["bytes_per_second"] < leak["rate_interval"][1]
    assert leak["seconds_to_limit"] > 0
    site = leak["sites"][0]
    assert (site["caller"]["source"], site["package"]) == ("outgoing = field.copy()", "numpy")
    assert not any("materials" in each["caller"]["source"] for each in leak["sites"])
    assert "LEAK  ranks 0-1 each gain" in run.stderr
    assert max(map(len, run.stderr.splitlines())) <= 80


def test_a_short_run_leaks_if_pythons_shutdown_does_not_free_it(record, script):
    run = record("mpiexec", "-n", "2", *script(LOST_BLOCKS))
    if run.report["duration_seconds"] > 9:
        pytest.skip("this machine is too busy for the job to be a short one")
    (leak,) = run.problems
    assert len(leak["processes"]) == 2
    assert leak["sites"][0]["caller"]["line"] == 5


def test_a_ranks_wrapper_and_helpers_are_not_ranks(record, script):
    python, name = script("""
        import subprocess
        from mpi4py import MPI
        subprocess.run(["sleep", "1.5"])
    """)
    run = record("mpiexec", "-n", "2", "sh", "-c", f"{python} {name}; true")
    ranks = [process for process in run.report["processes"] if "rank" in process["label"]]
    assert sorted(process["label"] for process in ranks) == ["rank 0", "rank 1"]
    assert all(process["command"][-1] == name for process in ranks)


def test_spawned_ranks(record, script):
    job = script("""
        import sys, time
        from mpi4py import MPI
        other = MPI.Comm.Get_parent() or MPI.COMM_SELF.Spawn(sys.executable, [__file__], 2)
        time.sleep(1)
        other.Disconnect()
    """)
    run = record("mpiexec", "-n", "1", *job)
    assert {"rank 0", "spawned rank 0", "spawned rank 1"} <= set(run.labels)
