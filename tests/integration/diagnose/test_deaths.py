"""Deaths for want of memory, at limits that leave the machine alone."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import MEMWHY, MIB, PYTHON, functions, recorder_of, report_of, unshared
from support.synthetic import T, process, recording, site

from memwhy.diagnose import diagnose
from memwhy.model.recording import Limit

pytestmark = pytest.mark.unreported


def death(report, source):
    finding = report["findings"][0]
    assert (report["verdict"], finding["kind"]) == ("problem", "out-of-memory")
    assert next(x["source"] for x in report["limits"] if x["id"] == finding["limit"]) == source
    return finding


def test_a_refused_allocation_under_ulimit_v(record, script):
    python, name = script("""
        import time
        kept = []
        while True:
            kept.append(b"x" * (8 << 20))
            time.sleep(0.03)
    """)
    run = record("sh", "-c", f"ulimit -v 400000; {python} {name}; exit 3")
    finding = death(run.report, "address-space")
    assert run.status == 3
    assert f"{PYTHON} job.py was refused 8 MiB" in finding["summary"]
    assert finding["sites"][0]["caller"]["line"] == 4


def test_a_small_block_that_is_refused(record, build):
    run = record("sh", "-c", f"ulimit -c 0; ulimit -v 200000; exec {build('exhaust.c')} blocks")
    assert "take_block" in functions(death(run.report, "address-space")["sites"][0])


def test_too_many_mappings(record, build):
    if int(Path("/proc/sys/vm/max_map_count").read_text()) > 300_000:
        pytest.skip("vm.max_map_count is too high to reach quickly")
    run = record("sh", "-c", f"ulimit -c 0; exec {build('exhaust.c')} mappings")
    assert "max_map_count" in death(run.report, "mappings")["advice"]


def test_sigbus_in_a_full_dev_shm(tmp_path, script):
    python, name = script("""
        import mmap, os, time
        time.sleep(1)
        with open("/dev/shm/batch", "w+b") as file:
            os.unlink(file.name)
            file.truncate(64 << 20)
            mmap.mmap(file.fileno(), 0).write(b"x" * (64 << 20))
    """)
    line = f"ulimit -c 0; mount -t tmpfs -o size=16m none /dev/shm && {MEMWHY} run -o out -- "
    done = subprocess.run(
        [*unshared("-m"), "sh", "-c", f"{line} {python} {name}"], cwd=tmp_path, check=False
    )
    finding = death(report_of(tmp_path / "out"), "shm")
    assert done.returncode in (-7, 135)
    assert (finding["memory"], finding["sites"][0]["caller"]["line"]) == ("shared", 6)


def test_one_large_allocation_names_its_line_and_what_was_held(record, script):
    python, name = script("""
        import time
        table = b"x" * (60 << 20)
        time.sleep(1)
        joined = b"y" * (350 << 20)
    """)
    run = record("sh", "-c", f"ulimit -v 400000; exec {python} {name}")
    finding = death(run.report, "address-space")
    assert [site["caller"]["line"] for site in finding["sites"][:2]] == [4, 2]
    assert re.search(
        r"refused 350 MiB .* job.py:4 asked for it, and [67]\d MiB", finding["summary"]
    )


@pytest.mark.parametrize(
    "ending",
    [
        "os.kill(os.getpid(), 9)",
        "sys.exit(1)",
        "file = open('x', 'w+b'); file.truncate(9999); "
        "m = mmap.mmap(file.fileno(), 0); file.truncate(0); m[0]",
    ],
)
def test_other_deaths_are_not_out_of_memory(record, ending):
    code = f"import mmap, os, sys, time; data = b'x' * 90_000_000; time.sleep(1); {ending}"
    run = record("sh", "-c", f'ulimit -c 0; ulimit -v 4000000; exec {sys.executable} -c "{code}"')
    assert run.status != 0
    assert run.problems == []


def test_a_refusal_that_the_job_survives(record, script):
    run = record(*script("try:\n    bytes(1 << 46)\nexcept MemoryError:\n    pass"))
    assert (run.status, run.problems) == (0, [])


def killed_beside_a_leak(victim="victim", **options):
    leaking = process(20 + 10 * T, {site(7): 10 * T}, label="culprit")
    dead = process(800, label=victim, has_ended=True, status=9)
    return diagnose(recording(leaking, dead, process(9, label="raylet"), **options)).findings


def test_the_victim_is_not_the_culprit():
    usage = {"cgroup_used": 820 + 10 * T, "cgroup_held": 820 + 10 * T, "cgroup_oom_kills": T >= 60}
    (finding,) = killed_beside_a_leak(limits=[Limit("cgroup", 1420 * MIB)], usage=usage)
    assert (finding.kind, finding.limit) == ("out-of-memory", "cgroup:node")
    assert (finding.victims, finding.processes) == (("victim",), ("victim", "culprit"))
    assert finding.sites[0].caller.line == 7


def test_the_hosts_killer():
    usage = {"oom_kills": T >= 60, "available": 600 - 10 * T}
    assert killed_beside_a_leak(usage=usage)[0].limit == "host:node"


def killed_in_a_cgroup(size, neighbour, kills):
    held = size + neighbour
    usage = {"cgroup_used": held, "cgroup_held": held, "cgroup_oom_kills": kills}
    dead = process(size, has_ended=True, status=9)
    report = diagnose(recording(dead, limits=[Limit("cgroup", 1000 * MIB)], usage=usage))
    return [finding.kind for finding in report.findings]


def test_a_neighbour_that_is_killed_for_memory_is_not_the_jobs_death():
    assert killed_in_a_cgroup(100, 880 * (T < 58.5), T >= 58.5) == []  # the job lived on
    assert killed_in_a_cgroup(100, 0 * T, T >= 60) == []  # it came and went between two readings
    assert killed_in_a_cgroup(600, 390 + 0 * T, T >= 60) == ["out-of-memory"]
    assert killed_in_a_cgroup(100, 0 * T, 2 * (T >= 60)) == ["out-of-memory"]


def test_a_kill_elsewhere_on_the_host_is_not_the_jobs_death():
    kinds = [each.kind for each in killed_beside_a_leak(usage={"oom_kills": T >= 60})]
    assert kinds == ["leak"]


@pytest.mark.parametrize(
    ("limit", "is_live", "kind"),
    [(640, False, "out-of-memory"), (640, True, "leak"), (2000, False, "leak")],
)
def test_a_recording_that_stops_at_its_cgroups_limit(limit, is_live, kind):
    usage = {"cgroup_used": 20 + 10 * T, "cgroup_held": 20 + 10 * T}
    options = {"limits": [Limit("cgroup", limit * MIB)], "usage": usage, "is_live": is_live}
    job = process(20 + 10 * T, {site(7): 10 * T})
    (finding,) = diagnose(recording(job, gaps=("unfinished",), **options)).findings
    assert (finding.kind, "probably" in finding.summary) == (kind, kind == "out-of-memory")


def test_memory_high_is_a_limit_that_slows():
    usage = {"throttle_held": 20 + 10 * T, "throttle_events": 0}
    limits = [Limit("cgroup-high", 720 * MIB)]
    (leak,) = diagnose(recording(process(20 + 10 * T), limits=limits, usage=usage)).findings
    assert (leak.limit, leak.seconds_to_limit) == ("cgroup-high:node", pytest.approx(10, rel=0.1))


def test_small_blocks_do_not_use_up_mappings():
    job = process(20 + 10 * T, {site(7): 10 * T}, detail={"mappings": 1000 * T})
    report = diagnose(recording(job, limits=[Limit("mappings", 65530, "mappings")]))
    assert report.findings[0].limit == "host:node"


def test_rays_monitor():
    usage = {"available": 2**20 * 0.05 + 600 - 10 * T}
    assert killed_beside_a_leak("ray::Actor", usage=usage)[0].limit == "ray:node"


def test_a_kill_with_no_evidence():
    assert [finding.kind for finding in killed_beside_a_leak("ray::Actor")] == ["leak"]


def test_a_count_far_above_the_jobs_use_is_explained():
    usage = {"cgroup_used": 3000, "cgroup_held": 500}
    report = diagnose(recording(process(480), limits=[Limit("cgroup", 4000 * MIB)], usage=usage))
    assert "page cache" in report.limits[1].explanation


def test_slurm_may_sum_rss():
    ranks = [
        process(50, shared=1000, label=f"r{n}", settings={"SLURM_MEM_PER_NODE": "8000"})
        for n in range(4)
    ]
    limit = diagnose(recording(*ranks, job={"total": 1200})).limits[1]
    assert (limit.source, limit.value, limit.peak) == ("scheduler", 8000 * MIB, 4200 * MIB)
    assert "sums RSS" in limit.explanation


@pytest.fixture
def record_unpolled(start, finish):
    """Run a line of shell from start to end while the recorder is stopped."""

    def record_unpolled(line):
        supervisor = start("sh", "-c", f"read _; {line}; echo over")
        os.kill(recorder := recorder_of(supervisor), signal.SIGSTOP)
        try:
            print(file=supervisor.stdin, flush=True)
            assert supervisor.stdout.readline() == "over\n"
        finally:
            os.kill(recorder, signal.SIGCONT)
        return finish(supervisor)

    return record_unpolled


def test_a_process_that_is_refused_between_two_polls_has_its_line(record_unpolled, script):
    python, name = script("""
        kept = []
        while True:
            kept.append(b"x" * (8 << 20))
    """)
    run = record_unpolled(f"ulimit -v 400000; {python} {name} --token hunter2")
    finding = death(run.report, "address-space")
    assert f"{PYTHON} job.py was refused 8 MiB" in finding["summary"]
    assert finding["sites"][0]["caller"]["line"] == 3
    assert "hunter2" not in str(run.report)


def test_a_fork_that_is_killed_between_two_polls_adds_only_its_own_memory(record_unpolled, script):
    python, name = script("""
        import os
        inherited = b"x" * (200 << 20)
        if not os.fork():
            own = [b"x" * (1 << 20) for _ in range(41)][:-1]
            os.kill(os.getpid(), 9)
        os.wait()
    """)
    run = record_unpolled(f"{python} {name}")
    (killed,) = (each for each in run.recording.processes.values() if each.signal)
    assert killed.peak_rss_bytes == pytest.approx(41 * MIB, rel=0.4)
    largest = max(killed.peaks[-1].sites.items(), key=lambda pair: pair[1])[0]
    assert largest.caller.line == 4
