"""Holders under conda-forge's allocators, linked in, in Polars, and in the kernel's cores."""

import json
import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest
from support import MIB, conda_environment, environment_with, find_library, memwhy
from support.allocators import ROUNDS, check_mixed_heap, check_sizes, sizes_of
from support.keepers import PYTHON_LEAKS, check_python_leak, keeper

from memwhy.holders.contents import contents_of

pytestmark = pytest.mark.systems


@pytest.mark.parametrize(
    ("package", "library"),
    [
        ("jemalloc=5.2.1", "libjemalloc.so.2"),
        ("jemalloc=5.3.0", "libjemalloc.so.2"),
        ("gperftools=2.7", "libtcmalloc_minimal.so.4"),
        ("gperftools=2.18.1", "libtcmalloc_minimal.so.4"),
    ],
)
def test_preloaded(package, library, build):
    path = conda_environment(package) / "lib" / library
    check_mixed_heap("env", f"LD_PRELOAD={path}", build("mixed_heap.cc", "-O1"))


@pytest.mark.parametrize("release", ["3.1.5", "3.2.8", "3.3.2", "3.4.1"])
def test_mimalloc_called_by_its_own_names(release, build):
    folder = conda_environment(f"mimalloc={release}") / "lib"
    flags = "-O1", "-DMI_MALLOC", folder / "libmimalloc.so", f"-Wl,-rpath,{folder}"
    check_mixed_heap(build("mixed_heap.cc", *flags))


@pytest.mark.parametrize("archive", ["libjemalloc_pic.a", "libtcmalloc_minimal.a"])
def test_linked_into_the_program(archive, build):
    """These are in Debian's libjemalloc-dev and libgoogle-perftools-dev."""
    check_mixed_heap(build("mixed_heap.cc", "-O1", find_library(archive), "-ldl"))


def test_polars_own_jemalloc():
    code = "import polars as pl; frame = pl.select(a=pl.int_range(12 << 20)); input(); input('\\n')"
    with keeper(environment_with("polars") / "python", "-c", code) as job:
        job.leak()
        first = contents_of(job.pid).holders[0]
    assert (first.path[0], first.retained_bytes) == ("frame._df", pytest.approx(96 * MIB, rel=0.1))


# With no GIL, a context variable does not point to its value, so it cannot be named.
@pytest.mark.parametrize("leak", sorted(PYTHON_LEAKS.keys() - {"context_variable"}))
def test_a_free_threaded_python_names_every_holder(leak):
    check_python_leak(conda_environment("python-freethreading=3.14") / "bin" / "python", leak)


@pytest.mark.parametrize("leak", ["global_dict", "missed_decref", "cycle"])
def test_pythons_own_mimalloc_with_the_gil(leak, monkeypatch):
    python = conda_environment("python=3.14") / "bin" / "python"
    monkeypatch.setenv("PYTHONMALLOC", "mimalloc")
    check_python_leak(python, leak)


def test_the_kernels_core_whole_and_cut_short(build, tmp_path):
    if not Path("/proc/sys/kernel/core_pattern").read_text().startswith("core"):
        pytest.skip("this machine does not write cores to the working folder")
    with keeper("env", "-C", tmp_path, build("mixed_heap.cc", "-O1")) as job:
        for _ in range(ROUNDS):
            job.leak()
        resource.prlimit(job.pid, resource.RLIMIT_CORE, (resource.RLIM_INFINITY,) * 2)
        job.process.send_signal(signal.SIGABRT)
        job.process.wait()
    (core,) = tmp_path.glob("core*")
    (whole,) = json.loads(memwhy("report", "--json", core).stdout)["processes"]
    check_sizes(sizes_of(whole))
    assert whole["blind_spots"] == []
    subprocess.run(["truncate", "-s", str(os.stat(core).st_size // 2), core], check=True)
    (cut,) = json.loads(memwhy("report", "--json", core).stdout)["processes"]
    assert "cut short" in cut["blind_spots"][0]["summary"]
    assert "lost" not in sizes_of(cut)
