"""What was in memory at the worst moment, although no reading saw it."""

import pytest
from support import MIB, after, functions, wait_for_recording

from memwhy.diagnose.accounting.peak import held_at_end

pytestmark = pytest.mark.unreported

NAMES = ("usual", "untouched", "only_read", "half_touched", "filled")


@pytest.fixture
def peaks(start, finish, build, tmp_path):
    """The job does its work, and ends, just after the recorder has found it."""

    def peaks(mode, *before):
        supervisor = start(*before, build("peaks.c"), mode)
        wait_for_recording(
            tmp_path / "recording",
            lambda found: any(len(p.sites) and p.sites.low.any() for p in found.processes.values()),
        )
        return finish(supervisor, "\n")

    return peaks


def in_mib(pairs):
    found = {name: size / MIB for names, size in pairs for name in NAMES if name in names}
    return {name: size for name, size in found.items() if size > 1}


def held_last(process):
    return in_mib(([f.function for f in s.stack], size) for s, size in held_at_end(process).items())


def lines_at_peak(report):
    shares = {}
    for site in report["peak_sites"]:
        line = site["caller"] and site["caller"]["line"]
        shares[line] = shares.get(line, 0) + site["bytes"] / MIB
    return shares


@pytest.mark.parametrize("mode", ["freed", "kept"])
def test_only_resident_bytes_count(peaks, mode):
    report = peaks(mode).report
    held = in_mib((functions(site), site["bytes"]) for site in report["peak_sites"])
    assert held == pytest.approx({"usual": 20, "half_touched": 40, "filled": 60}, abs=2.5)
    assert sum(part["bytes"] for part in report["peak_parts"]) == report["peak_bytes"]


def test_a_kill_inside_a_large_allocation(peaks):
    held = held_last(peaks("killed").root)
    assert held == pytest.approx({"usual": 20, "filled": 60, "half_touched": 40}, abs=2.5)


def test_a_refusal_names_its_line_and_what_was_held_and_not_the_crashs_own(peaks):
    process = peaks("refused", *after("ulimit -v 1000000")).root
    assert process.refusal.site.caller.function == "refused"
    assert held_last(process) == pytest.approx({"usual": 20, "filled": 60}, abs=2.5)


def test_a_child_of_a_larger_process(record, script):
    """The kernel's high-water mark that it starts with is its parent's."""
    script("len(b'y' * (50 << 20))\nimport time; time.sleep(1.2)", name="child.py")
    job = script("""
        import subprocess, sys
        data = b"x" * (120 << 20)
        subprocess.run([sys.executable, "child.py"])
    """)
    (child,) = (p for p in record(*job).recording.processes.values() if not p.is_root)
    site, size = max(child.peaks[-1].sites.items(), key=lambda pair: pair[1])
    assert (site.caller.line, size) == (1, pytest.approx(50 * MIB, rel=0.05))


ARROW = """
    import sys, threading, pyarrow as pa
    first = pa.repeat(1, 100)
    {}
    large = [pa.repeat(1.5, 500_000) for _ in range(40)]
    sys.stdin.read()
"""


def test_a_pool_goes_to_the_line_that_filled_it(hold, script):
    lines = lines_at_peak(hold(*script(ARROW.format("")), least_bytes=150 * MIB).report)
    assert lines[4] == pytest.approx(153, rel=0.15)
    assert lines.get(2, 0) < 30


@pytest.mark.parametrize("pool", ["mimalloc", "jemalloc"])
def test_among_threads_it_is_named_instead(hold, script, pool):
    job = script(ARROW.format("threading.Thread(target=threading.Event().wait, daemon=1).start()"))
    run = hold(*job, least_bytes=150 * MIB, env={"ARROW_DEFAULT_MEMORY_POOL": pool})
    part = run.report["peak_parts"][0]
    assert (part["kind"], part["name"]) == ("pool", "pyarrow")
    assert lines_at_peak(run.report).get(2, 0) < 30
    # Unless the peak was looked at in time, and so has its variable.
    names = [each["path"][0] for each in run.report["peak_holders"]]
    assert "large" in names or "total_allocated_bytes" in run.blind_spots


def test_with_the_systems_pool_it_has_its_line(hold, script):
    job = script(ARROW.format("threading.Thread(target=threading.Event().wait, daemon=1).start()"))
    run = hold(*job, least_bytes=150 * MIB, env={"ARROW_DEFAULT_MEMORY_POOL": "system"})
    assert lines_at_peak(run.report)[4] == pytest.approx(153, rel=0.05)


def test_thousands_of_functions_keep_their_names(hold, script):
    job = script("""
        import sys
        for n in range(5000):
            source = f"def function_{n}(): return bytes(600_000)"
            exec(compile(source, "a_long_name/" * 60 + "many.py", "exec"))
            globals()[f"function_{n}"]()
        def last(): return b"x" * (40 << 20)
        kept = last()
        sys.stdin.read()
    """)
    report = hold(*job, least_bytes=39 * MIB).report
    assert report["peak_sites"][0]["caller"]["function"] == "last"
    assert report["blind_spots"] == []


def test_with_no_room_for_a_stack_the_bytes_count_and_no_line_is_blamed(hold, script):
    job = script("""
        import sys
        def run(n, size):
            return eval(compile(f"b'x' * {size}", f"{'_' * 4000}{n}.py", "eval"))
        for n in range(600):
            run(n, 5_000_000)
        kept = run("last", 60_000_000)
        sys.stdin.read()
    """)
    run = hold(*job, least_bytes=55 * MIB, env={"MEMWHY_SAMPLE_BYTES": "200000"})
    part = run.report["peak_parts"][0]
    assert (part["kind"], part["bytes"] > 55 * MIB) == ("traced", True)
    assert all(site["bytes"] < 10 * MIB for site in run.report["peak_sites"])
    assert "no stack" in run.blind_spots


def test_a_shell_is_not_given_the_peak_of_its_child(record):
    """The kernel's figure for a reaped process covers the children that it waited for."""
    run = record("sh", "-c", "dd if=/dev/zero of=/dev/null bs=24M count=1 status=none; :")
    assert run.root.peak_rss_bytes < 8 * MIB
    assert run.report["peak_bytes"] >= 24 * MIB


def test_a_stack_with_blocks_of_two_sizes_says_so(hold, script):
    job = """
        import os, sys
        mixed = [os.urandom(size) for size in (*[5_000] * 9, 100_000) * 400]
        alike = [os.urandom(100_000) for _ in range(400)]
        sys.stdin.read()
    """
    sites = hold(*script(job), least_bytes=60 << 20).report["peak_sites"][:2]
    assert {x["caller"]["line"]: x["has_several_sizes"] for x in sites} == {2: True, 3: False}
