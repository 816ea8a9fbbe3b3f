"""Lines of GPU memory, with stand-ins for the CUDA runtime, NVML and PyTorch's libraries.
tests/systems/test_gpu_rig.py does the same with PyTorch's real allocator."""

import json
import subprocess
import sys

import pytest
from support import MIB, ROOT, functions, memwhy

RIG = ROOT / "benchmarks" / "cases" / "gpu-torch"
SHARED = ("-shared", "-fPIC")
ALLOCATOR = """
import ctypes, sys, time
c10 = ctypes.CDLL("./libc10_cuda.so")
size = ctypes.c_int64
c10.allocate.restype = c10.profiled_bytes.restype = size
MIB = 1 << 20
time.sleep(1)  # as an import of PyTorch would, which lets the recorder find the process
"""


@pytest.fixture
def runtime(tmp_path, monkeypatch):
    (tmp_path / "versions").write_text("libcudart.so.13 { global: *; };")
    (tmp_path / "users").mkdir()
    soname = "-Wl,-soname,libcudart.so.13,--version-script=versions"
    for source, library, flags in (
        ("cudart.c", "libcudart.so.13", [soname, "-pthread"]),
        ("nvml.c", "libnvidia-ml.so.1", []),
    ):
        command = ["cc", "-O1", *SHARED, RIG / source, "-o", library, *flags]
        subprocess.run(command, cwd=tmp_path, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("GPU_USERS", str(tmp_path / "users"))
    monkeypatch.setenv("GPU_MIB", "4096")
    return tmp_path / "libcudart.so.13"


@pytest.fixture
def allocator(build, script):
    def allocator(source, *flags):
        core = build("c10.cc", *SHARED, "-DCORE", *flags, output="libc10.so")
        build("c10.cc", *SHARED, *flags, core, output="libc10_cuda.so")
        script(ALLOCATOR, name="allocator.py")
        return script(source)

    return allocator


def lines_of(sites):
    return {site["caller"]["line"]: site["bytes"] / MIB for site in sites}


@pytest.mark.parametrize(
    ("mode", "memory"), [("plain", "gpu"), ("async", "gpu"), ("pinned", "shared")]
)
def test_a_direct_callers_leak_has_its_native_stack(runtime, build, record, mode, memory):
    (leak,) = record(build("cuda_caller.c", runtime), mode, 12).problems
    assert (leak["kind"], leak["memory"]) == ("leak", memory)
    assert ["load_weights" in functions(site) for site in leak["sites"]] == [True]


def test_a_direct_callers_refusal(runtime, build, record):
    run = record(build("cuda_caller.c", runtime), "refused", 2)
    (death,) = run.problems
    assert (death["kind"], death["memory"]) == ("out-of-memory", "gpu")
    assert "refused 1 TiB on GPU 0" in death["summary"]
    assert run.report["ending"]["how"] == "out-of-memory"


def test_a_program_that_probes_for_cuda_does_not_find_the_hooks(record):
    probe = "import ctypes; print(hasattr(ctypes.CDLL(None), 'cudaMalloc'))"
    assert record(sys.executable, "-c", probe).stdout == "False\n"


@pytest.mark.parametrize("totals", ["size_t", "int64_t"])
def test_each_device_has_its_own_lines_and_peak(allocator, record, totals):
    job = """
        from allocator import *
        c10.allocate(size(100 * MIB), 0)
        c10.allocate(size(30 * MIB), 1)
        passing = c10.allocate(size(200 * MIB), 0)
        c10.release(size(passing), size(200 * MIB), 0)
        c10.allocate(size(50 * MIB), 0)
        print(c10.profiled_bytes() // MIB)
    """
    run = record(*allocator(job, f"-DTOTAL={totals}"))
    first, second = run.report["gpu_shares"]
    assert (first["tensor_bytes"], lines_of(first["sites"])) == (300 * MIB, {2: 100, 4: 200})
    assert (second["tensor_bytes"], lines_of(second["sites"])) == (30 * MIB, {3: 30})
    assert run.stdout == "180\n"  # the profiler has had every event


def test_an_unknown_signature_gets_no_lines(allocator, record):
    job = "from allocator import *; c10.allocate(size(MIB), 0); print(c10.profiled_bytes())"
    run = record(*allocator(job, "-DTOTAL=int"))
    assert (run.stdout, run.report["gpu_shares"]) == (f"{MIB}\n", [])


def test_a_refusal_that_is_caught(allocator, record):
    job = """
        from allocator import *
        c10.allocate(size(100 * MIB), 0)
        c10.release(size(c10.allocate(size(300 * MIB), 0)), size(300 * MIB), 0)
        c10.refuse(size(200 * MIB))
        c10.allocate(size(10 * MIB), 0)
        print(c10.profiled_refusals())
    """
    run = record(*allocator(job))
    (refusal,) = run.problems
    assert (refusal["kind"], refusal["victims"], run.stdout) == ("out-of-memory", [], "1\n")
    assert "refused 200 MiB on CUDA device 0 at job.py:4, and went on" in refusal["summary"]
    assert "would have fitted in the cache" in refusal["summary"]
    assert lines_of(refusal["sites"]) == {4: 200, 2: 100}


def test_compare_check_and_forecast(runtime, allocator, record, tmp_path):
    job = allocator("""
        from allocator import *
        batch_bytes = int(sys.argv[1]) * 10 * MIB
        c10.allocate(size(100 * MIB), 0)
        c10.allocate(size(batch_bytes), 0)
        time.sleep(2)
    """)
    folders = {batch: tmp_path / f"batch-{batch}" for batch in (8, 16, 32)}
    for batch, folder in folders.items():
        record(*job, batch, output=("-o", folder))
    comparison = json.loads(memwhy("compare", "--json", folders[8], folders[32]).stdout)
    assert comparison["verdict"] == "regression"
    assert lines_of(comparison["gpu_peak"]["sites"]) == {4: 240}
    statuses = [memwhy("check", folders[16], "--max-gpu", x).returncode for x in ("250M", "270M")]
    assert statuses == [1, 0]
    runs = (f"{folder}={batch}" for batch, folder in folders.items())
    forecast = json.loads(memwhy("forecast", "--json", "--gpu", *runs).stdout)
    assert 350 <= forecast["largest_size"] <= (4096 - 100) // 10
