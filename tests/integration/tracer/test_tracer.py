"""The tracer names the right code, and the job does not notice it."""

import subprocess
import sys
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest
from support import (
    MIB,
    PYTHON,
    conda_environment,
    find_library,
    find_python,
    functions,
    site_in,
    wait_for_process,
)

from memwhy.probes.tracer.table import TracerTable

pytestmark = pytest.mark.unreported

PYTHONS = ["3.7", "3.8", "3.9", "3.10", "3.11", "3.12", "3.13"]
NEWEST = ["3.14", "3.15"]  # from conda-forge


def python_of(release):
    if release in NEWEST:
        return conda_environment(f"python={release}") / "bin" / "python"
    return find_python(release)


def test_every_allocating_call_and_only_what_is_resident(hold, build):
    run = hold(build("allocate.c"), least_bytes=260 * MIB)
    sites = run.report["peak_sites"]
    for call in ("calloc", "memalign", "aligned_alloc", "posix_memalign", "realloc", "mremap"):
        assert site_in(sites, f"by_{call}")["bytes"] == pytest.approx(32 * MIB, rel=0.15)
    for name in ("by_mmap_with_a_hole", "by_partly_touched"):
        assert site_in(sites, name)["bytes"] == pytest.approx(32 * MIB, rel=0.15)
    small = site_in(sites, "by_small_malloc")
    assert abs(small["bytes"] - 32 * MIB) < 2.5 * small["error_bytes"] < 32 * MIB
    assert functions(small)[:3] == ["inlined_helper", "by_small_malloc", "main"]
    assert small["caller"]["source"] == "return malloc(size);"
    assert not any("released" in name for site in sites for name in functions(site))


@pytest.mark.parametrize("allocator", [None, "libjemalloc.so.2", "libtcmalloc_minimal.so.4"])
def test_cpp_new(hold, build, allocator):
    program = build("widgets.cc")
    env = {"LD_PRELOAD": find_library(allocator)} if allocator else {}
    run = hold(program, least_bytes=25 * MIB, env=env)
    site = run.report["peak_sites"][0]
    assert run.stdout == "refused\n"
    assert site["caller"]["function"] == "shop::Factory::make()"
    assert site["bytes"] == pytest.approx(48 * MIB, rel=0.45)


def test_rust_names(hold, build):
    site = hold(build("crates.rs"), least_bytes=25 * MIB).report["peak_sites"][0]
    assert "crates::yard::Stack<" in site["caller"]["function"]
    assert site["caller"]["function"].endswith("::load")
    assert site["caller"]["line"] == 8


def test_a_stripped_library_gets_an_offset_and_never_a_neighbours_name(hold, build, script):
    build("plugin.c", "-shared", "-fPIC", "-s", "-DENTRY=entry", output="plugin.so")
    job = script("import ctypes, sys\nctypes.CDLL('./plugin.so').entry(40 << 20)\nsys.stdin.read()")
    site = hold(*job, least_bytes=39 * MIB).report["peak_sites"][0]
    hidden, entry = site["stack"][:2]
    assert hidden["function"] is None
    assert hidden["library"].endswith("/plugin.so")
    assert hidden["offset"] > 0
    assert entry["function"] == "entry"
    assert site["caller"]["line"] == 2


def test_a_library_loaded_where_another_was(hold, build, script):
    for name in ("first", "later"):
        build("plugin.c", "-shared", "-fPIC", f"-DENTRY={name}", output=f"{name}.so")
    job = script("""
        import _ctypes, ctypes, sys
        library = ctypes.CDLL("./first.so")
        library.first(20 << 20)
        _ctypes.dlclose(library._handle)
        ctypes.CDLL("./later.so").later(40 << 20)
        sys.stdin.read()
    """)
    later, first = hold(*job, least_bytes=59 * MIB).report["peak_sites"][:2]
    assert (functions(later)[1], functions(first)[1]) == ("later", "first")


@pytest.mark.parametrize(
    "release", PYTHONS + [pytest.param(each, marks=pytest.mark.systems) for each in NEWEST]
)
def test_python_lines_and_types(hold, script, release):
    job = script(
        """
        import sys
        class Reading:
            __slots__ = ("a", "b", "c", "d")
        def größe():
            yield b"x" * (60 << 20)
        def objects(kept):
            for index in range(len(kept)):
                kept[index] = Reading()
        large = next(größe())
        kept = [None] * 600_000
        objects(kept)
        sys.stdin.read()
        """,
        python=python_of(release),
    )
    large, small = hold(*job, least_bytes=80 * MIB).report["peak_sites"][:2]
    python = [(f["function"], f["line"]) for f in large["stack"] if f["library"] is None]
    assert python == [("größe", 5), ("<module>", 9)]
    names = functions(large)
    between = large["stack"][names.index("größe") + 1 : names.index("<module>")]
    assert {"python" in frame["library"] for frame in between} == {True}  # the C of next()
    assert (small["caller"]["line"], small["object_type"]) == (8, "Reading")
    # Each takes 80 bytes before 3.8. The sampling's standard error is about 5 MB.
    assert small["bytes"] == pytest.approx(600_000 * (80 if release == "3.7" else 64), abs=25e6)


@pytest.mark.systems
def test_a_layout_that_does_not_fit_is_a_blind_spot(hold, script):
    python = conda_environment("python-freethreading=3.14") / "bin" / "python"
    job = script("import sys\ndata = b'x' * (60 << 20)\nsys.stdin.read()", python=python)
    run = hold(*job, least_bytes=59 * MIB)
    assert not any(site["caller"] for site in run.report["peak_sites"])
    assert "Native stacks only" in run.blind_spots


def test_the_package_is_the_innermost_one(hold, script):
    job = script("import numpy, sys\ndata = numpy.ones(8_000_000)\nsys.stdin.read()")
    site = hold(*job, least_bytes=60 * MIB).report["peak_sites"][0]
    assert (site["package"], site["version"]) == ("numpy", version("numpy"))
    assert site["caller"]["line"] == 2


def test_a_forked_child_has_its_own_sites(hold, script):
    job = script("""
        import os, sys
        parents = b"p" * (20 << 20)
        if not os.fork():
            del parents
            childs = b"c" * (70 << 20)
            sys.stdin.read()
            os._exit(0)
        os.wait()
    """)
    run = hold(*job, least_bytes=69 * MIB)
    ids = [process["id"] for process in run.report["processes"]]
    found = [(site["caller"]["line"], site["processes"]) for site in run.report["peak_sites"][:2]]
    assert found == [(5, [ids[1]]), (2, [ids[0]])]


def test_a_child_of_a_raw_clone_leaves_its_parents_samples_alone(hold, script):
    """It runs none of libc's handlers for a fork, and still has its parent's table mapped."""
    job = script("""
        import ctypes, os, platform, signal, sys
        data = b"p" * (40 << 20)
        clone = {"x86_64": 56, "aarch64": 220}[platform.machine()]
        if not ctypes.PyDLL(None).syscall(clone, signal.SIGCHLD, 0, 0, 0, 0):
            del data
            os._exit(0)
        os.wait()
        more = b"m" * (20 << 20)
        sys.stdin.read()
    """)
    sites = hold(*job, least_bytes=59 * MIB).waiting.sites
    held = dict(zip(sites.sites, sites.low[-1], strict=True))
    assert max(held, key=held.get).caller.line == 2


def test_a_process_that_only_churns_a_little_makes_no_table(record):
    """A table would cost it half as much time again."""
    churn = "for n in {1..100}; do printf -v x %20000s; done"
    assert record("bash", "-c", f"{churn}; grep -c /memwhy- /proc/$$/maps; :").stdout == "0\n"


def test_exec_starts_afresh(hold, script):
    script("import sys\ndata = b'y' * (70 << 20)\nsys.stdin.read()", name="second.py")
    job = script("""
        import os, sys
        data = b"x" * (20 << 20)
        os.execv(sys.executable, [sys.executable, "second.py"])
    """)
    run = hold(*job, least_bytes=69 * MIB)
    assert run.labels == [f"{PYTHON} second.py"]
    assert run.report["peak_sites"][0]["caller"]["file"].endswith("second.py")


@pytest.mark.flaky(reruns=0)
def test_forks_threads_signals_and_dlclose_all_at_once(record, build):
    plugin = build("plugin.c", "-shared", "-fPIC", "-DENTRY=entry", output="plugin.so")
    run = record(build("storm.c", "-ldl"), plugin, "150")
    assert (run.status, run.stdout) == (0, "survived\n")
    assert run.report["blind_spots"] == []


@pytest.mark.parametrize(
    "setting", ["PYTHONMALLOC=malloc", "PYTHONMALLOC=debug", "PYTHONTRACEMALLOC=1"]
)
def test_pythons_other_allocators(hold, script, setting):
    job = script("import sys\nkept = [bytes(400) for _ in range(150_000)]\nsys.stdin.read()")
    run = hold("env", setting, *job, least_bytes=35 * MIB)
    assert run.report["peak_sites"][0]["caller"]["line"] == 2


def test_a_full_table_is_thinned_out_and_stays_true(hold, script):
    job = script("""
        import mmap, sys
        kept = [mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE) for _ in range(50_000)]
        for each in kept:
            each[0] = 1
        sys.stdin.read()
    """)
    run = hold(*job, least_bytes=180 * MIB, readings=1, env={"MEMWHY_SAMPLE_BYTES": "500000"})
    assert run.report["peak_sites"][0]["bytes"] == pytest.approx(50_000 * 4096, rel=0.1)
    assert "sparsely" in run.report["blind_spots"][0]["summary"]


@pytest.mark.flaky(reruns=0)
def test_a_wild_write_to_the_table_does_not_stop_the_recording(record):
    code = """if True:
        import glob, os, random, time
        data = b"x" * (30 << 20)
        with open(glob.glob(os.environ["MEMWHY_TABLES"] + "/*.*")[0], "r+b", 0) as table:
            table.seek(1 << 18)
            table.write(random.Random(1).randbytes(14 << 20))
            time.sleep(1.5)
            os._exit(0)
    """
    run = record(sys.executable, "-c", code)
    assert run.recording.hosts[0].gaps == ()
    assert run.root.has_ended


def test_modules_that_reuse_an_address_keep_their_own_names(hold, script):
    job = script("""
        import sys
        kept = [eval(compile("b'x' * 10_000_000", f"{n}.py", "eval")) for n in range(10, 24)]
        sys.stdin.read()
    """)
    sites = hold(*job, least_bytes=130 * MIB).report["peak_sites"]
    assert len({site["caller"]["file"] for site in sites}) == len(sites) == 10


def test_the_start_of_pythons_shutdown_is_seen(record, script):
    job = script("""
        import time
        class Slow:
            def __del__(self, sleep=time.sleep):
                self.parts.clear()
                sleep(1)
        last = Slow()
        last.parts = [b"x" * size for size in range(100_000, 100_500)]
    """)
    root = record(*job).root
    assert root.start_s < root.shutdown_s <= root.end_s - 0.99


def test_an_arena_of_huge_pages_size_is_pythons_own(hold, script):
    """A stand-in for a build with huge pages: the arena allocator is asked for 2 MiB at a time."""
    job = script("""
        import ctypes, sys
        words = (ctypes.c_void_p * 3)()
        ctypes.pythonapi.PyObject_GetArenaAllocator(words)
        allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(words[1])
        for _ in range(40):
            ctypes.memset(allocate(words[0], 2 << 20), 1, 2 << 20)
        marker = b"x" * int(2e7)
        sys.stdin.read()
    """)
    waiting = hold(*job, least_bytes=19e6).waiting
    assert waiting.heap.pymalloc.peak > 80 * MIB


QUIET = r"""
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
void *volatile latest;
int main(void) {
    for (int n = 0; n < 200000; n++) latest = memset(malloc(1000), 1, 1000);
    for (int n = 0; n < 1200; n++, poll(NULL, 0, n < 10 ? 200 : 0))
        latest = memset(malloc(3000), 1, 3000);
    puts(""), fflush(stdout);
    return getchar() != EOF;
}
"""


def test_a_job_that_goes_quiet_after_a_busy_start_is_sampled_finely(start, finish, tmp_path):
    """Its 3.6 MB would get about seven samples at the interval of its start."""
    program = tmp_path / "quiet"
    subprocess.run(["cc", "-g", "-xc", "-", "-o", program], input=QUIET, text=True, check=True)
    supervisor = start(program)
    supervisor.stdout.readline()
    pid = wait_for_process(tmp_path / "recording", lambda process: process.traced).pid
    mappings = Path(f"/proc/{pid}/maps").read_text().splitlines()
    [path] = {line.split()[5] for line in mappings if " rw-s " in line}
    with closing(TracerTable(path)) as table:
        slow = [each for each in table.live_samples() if each.size_bytes > 3000]
    finish(supervisor)
    assert len(slow) > 20
