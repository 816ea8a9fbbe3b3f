"""PyTorch's and TensorFlow's real GPU allocators, over the stand-ins for the CUDA runtime and NVML
in benchmarks/cases/gpu-torch. No real GPU is used."""

import json
import math
import os
import runpy
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from support import MIB, PROGRAMS, ROOT, memwhy, report_of

from memwhy.holder import Trait
from memwhy.holders.objects.pytorch import TensorInspector
from memwhy.holders.sources.process import LiveProcess

pytestmark = [pytest.mark.systems, pytest.mark.timeout(1200)]  # the rig has a large download

ACCURACY = runpy.run_path(str(ROOT / "benchmarks" / "accuracy.py"))
RIG = ROOT / "benchmarks" / "cases" / "gpu-torch"
JOBS = PROGRAMS / "on_gpu.py"


@pytest.fixture
def rig(monkeypatch, tmp_path):
    if not Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include").is_dir():
        pytest.skip("the rig is built against CUDA's headers, and CUDA_HOME has none")
    prefix = ACCURACY["build_environment"](ACCURACY["load_runs"](f"{RIG}:steady")[0])
    (tmp_path / "users").mkdir()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(prefix / "rig"))
    monkeypatch.setenv("GPU_USERS", str(tmp_path / "users"))
    monkeypatch.setenv("GPU_MIB", "16384")
    return prefix


@pytest.fixture
def job(rig):
    return lambda *arguments: [str(each) for each in (rig / "bin" / "python", JOBS, *arguments)]


@pytest.mark.parametrize("name", json.loads((RIG / "case.json").read_text())["runs"])
def test_the_case(rig, name):
    command = [ROOT / ".venv/bin/python", ROOT / "benchmarks" / "accuracy.py", f"{RIG}:{name}"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert not done.returncode, done.stdout


def test_the_job_and_its_profiler_see_no_difference(job, record):
    plain = subprocess.check_output(job("results"), text=True)
    run = record(*job("results"))
    assert (run.stdout, bool(run.report["gpu_shares"][0]["sites"])) == (plain, True)
    assert json.loads(plain.splitlines()[0])[2] > 100  # the profiler's events


@pytest.mark.parametrize("setting", ["", "expandable_segments:True"])
def test_ps_splits_the_tensors(job, monkeypatch, setting):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", setting)
    with subprocess.Popen(job("still"), stdin=-1, stdout=-1) as process:
        pid, used_bytes, reserved_bytes = json.loads(process.stdout.readline())
        (gpu,) = json.loads(memwhy("ps", "--holders", "--json", pid).stdout)["processes"][0]["gpus"]
    assert (gpu["tensor_bytes"], gpu["reserved_bytes"]) == (used_bytes, reserved_bytes)
    roles = {"parameters": 16, "gradients": 16, "optimizer-state": 32, "activations": 16}
    found = {role: size / MIB for role, size in gpu["roles"].items()}
    assert found == pytest.approx(roles | {"other": 24}, abs=0.1)
    held = {each["path"][0].split()[0]: each["retained_bytes"] / MIB for each in gpu["holders"]}
    assert held == pytest.approx({"model": 32, "optimizer": 32, "views": 24, "loss": 16}, abs=0.1)


def test_watch_names_the_holder(job, tmp_path):
    with subprocess.Popen(job("slices", 45)) as process:
        memwhy("watch", "-o", tmp_path / "watched", "--for", "40s", process.pid)
    leak = report_of(tmp_path / "watched")["findings"][0]
    assert (leak["kind"], leak["memory"]) == ("leak", "gpu")
    assert (leak["holders"][0]["path"][0], "clone" in leak["advice"]) == ("rows in slices()", True)


@pytest.mark.parametrize("setting", ["", "backend:cudaMallocAsync"])
def test_a_sum_that_keeps_its_graphs(job, record, setting):
    (leak,) = record(*job("graphs", 25), env={"PYTORCH_ALLOC_CONF": setting}).problems
    assert leak["sites"][0]["caller"]["source"].startswith("total = total +")
    assert (leak["holders"][0]["path"][0], "grad_fn" in leak["advice"]) == (
        "total in graphs()",
        True,
    )


def test_a_bounded_container_is_no_leak(job, record):
    report = record(*job("bounded", 25)).report
    assert (report["verdict"], report["findings"][0]["kind"]) == ("healthy", "filling-reserve")


def test_a_refusal_with_no_growth_has_its_holders(job, record):
    (death,) = record(*job("too_large", 10)).problems
    assert "refused 4 TiB" in death["summary"]
    assert death["holders"][0]["path"][0] == "model in too_large()"


def test_a_backward_threads_tensors_go_to_the_waiting_line(job, record):
    (share,) = record(*job("on_a_worker")).report["gpu_shares"]
    held = {site["caller"]["source"]: site["bytes"] for site in share["sites"]}
    assert held["(weights * 2).sum().backward()"] >= 64 * MIB


def test_what_tensorflow_has_reserved_and_uses(rig, build, record, script):
    run = ACCURACY["Run"](PROGRAMS, "bfc", "", {}, install=["tensorflow-cpu"])
    python = ACCURACY["build_environment"](run) / "bin" / "python"
    (folder,) = python.parents[1].glob("lib/*/site-packages/tensorflow")
    libraries = folder / "libtensorflow_framework.so.2", rig / "rig" / "libcudart.so.13"
    flags = "-std=c++17", "-shared", "-fPIC", "-w", "-DNDEBUG", f"-I{folder}/include"
    build("bfc.cc", *flags, *libraries, f"-Wl,-rpath,{folder}", output="bfc.so")
    source = """
        import ctypes, time
        ctypes.CDLL("./bfc.so").reserve_and_use(*map(ctypes.c_size_t, (15 << 30, 400 << 20)))
        time.sleep(12)
    """
    (share,) = record(*script(source, python=python)).report["gpu_shares"]
    assert (share["framework"], share["tensor_bytes"]) == ("TensorFlow", 400 * MIB)
    assert share["tensor_bytes"] + share["cache_bytes"] == 15 << 30


@pytest.mark.parametrize("shape", [(), (7,), (3, 5), (2, 3, 4), (4, 16, 6, 6), (2, 2, 2, 2, 2)])
def test_only_a_small_part_of_a_storage_is_called_a_view(rig, shape):
    code = f"import torch; t = torch.ones({shape}).detach(); print(t._cdata, flush=True); input()"
    with subprocess.Popen([rig / "bin" / "python", "-c", code], stdin=-1, stdout=-1) as job:
        tensor, own_bytes = int(job.stdout.readline()), 4 * math.prod(shape)
        with closing(LiveProcess.open(job.pid)) as memory:
            traits = [TensorInspector(memory, str).trait_of(tensor, own_bytes * x) for x in (1, 10)]
        job.kill()
    assert traits == [None, Trait.TENSOR_VIEW]
