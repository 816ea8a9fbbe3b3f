"""GPU memory, from real processes and a stand-in for NVIDIA's library. No real GPU is used."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import MIB, PROGRAMS, ROOT, case_environment, functions, memwhy, wait_for_recording

from memwhy.probes.gpus import gpu

HEADERS = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "include")
SHARED = ("-shared", "-fPIC")
FAMILY = """
import ctypes, subprocess, sys, time
from stand_in_gpu import hold
library, first_mib, second_mib, status = sys.argv[1:]
ctypes.CDLL(library)
hold(int(first_mib))
time.sleep(1.5)
child = f"import stand_in_gpu as g, time; g.hold({second_mib}); time.sleep(2); exit({status})"
subprocess.run([sys.executable, "-c", child])
"""
HOLDER = "import stand_in_gpu as g, sys; g.hold({}); print(flush=True); sys.stdin.read()"
GROWER = """
import time
from stand_in_gpu import hold
start = time.monotonic()
while (age := time.monotonic() - start) < 12:
    hold(500 + 20 * int({}))
    time.sleep(0.05)
"""


@pytest.fixture
def driver(tmp_path, build, monkeypatch):
    def driver(*faults, gpus=1, flags=()):
        strict = ("-Wall", "-Wextra", "-Werror", "-isystem", HEADERS)
        build("nvml.c", *SHARED, *strict, *flags, output="libnvidia-ml.so.1")
        state = tmp_path / "gpus"
        for number in range(gpus):
            (state / str(number)).mkdir(parents=True)
        for fault in faults:
            (state / fault).touch()
        monkeypatch.setenv("STAND_IN", str(state))
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
        monkeypatch.setenv("PYTHONPATH", str(PROGRAMS))
        return state

    return driver


@pytest.fixture
def library(build):
    return lambda name: build("plugin.c", *SHARED, "-DENTRY=entry", output=name)


@pytest.fixture
def holder():
    started = []

    def holder(arguments):
        command = [sys.executable, "-c", HOLDER.format(arguments)]
        started.append(subprocess.Popen(command, stdin=-1, stdout=-1))
        started[-1].stdout.readline()
        return started[-1].pid

    yield holder
    for process in started:
        process.communicate()


def look(*pids):
    return json.loads(memwhy("ps", "--json", *pids).stdout)


@pytest.mark.parametrize(
    ("name", "settings", "sizes", "status", "cure"),
    [
        ("libtensorflow_framework.so.2", {}, (31141, 494), 0, "TF_FORCE_GPU_ALLOW_GROWTH=true"),
        ("libtensorflow.so", {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}, (31141, 494), 1, "cap it"),
        ("xla_cuda_plugin.so", {}, (24576, 400), 1, "XLA_PYTHON_CLIENT_PREALLOCATE=false"),
        # jaxlib's generate_pjrt_gpu_plugin_options reads this newer name too.
        ("xla_cuda_plugin.so", {"XLA_CLIENT_MEM_FRACTION": ".9"}, (29491, 400), 1, "FRACTION=.9"),
        ("libtorch_cuda.so", {}, (30000, 2000), 0, "empty_cache"),
    ],
)
def test_a_parent_starves_its_child(
    driver, library, record, script, name, settings, sizes, status, cure
):
    driver()
    run = record(*script(FAMILY), library(name), *sizes, status, env=settings)
    (finding,) = run.problems
    parent, child = run.report["processes"]
    assert (finding["kind"], finding["memory"]) == ("gpu-hoarding", "gpu")
    assert finding["processes"] == [parent["id"], child["id"]]
    assert f"{parent['label']} holds {sizes[0] / 32768:.0%} of GPU 0" in finding["summary"]
    assert f"before {child['label']}" in finding["summary"]
    assert ("failed" in finding["summary"]) == bool(status)
    assert cure in finding["advice"]
    (device,) = run.report["gpus"]
    assert device["processes"] == {parent["id"]: sizes[0] * MIB, child["id"]: sizes[1] * MIB}
    assert (device["total_bytes"], device["peak_bytes"]) == (32 << 30, sum(sizes) * MIB)
    assert not run.report["blind_spots"]


@pytest.mark.parametrize("sizes", [(500, 20000), (24576, 1000), (17000, 14000)])
def test_processes_that_share_a_gpu_in_peace(driver, library, record, script, sizes):
    driver()
    run = record(*script(FAMILY), library("libtensorflow.so"), *sizes, 0)
    assert len(run.report["gpus"][0]["processes"]) == 2
    assert not run.problems


def test_a_holder_outside_the_job(driver, holder, record):
    driver()
    pid = holder(31000)
    code = "import stand_in_gpu as g, time; g.hold(600); time.sleep(2); exit(1)"
    run = record(sys.executable, "-c", code)
    assert f"(pid {pid}), which is outside the job, holds 95%" in run.problems[0]["summary"]
    assert run.report["gpus"][0]["outsiders"][0]["peak_bytes"] == 31000 * MIB


def test_a_holder_in_another_container(driver, holder, record):
    state = driver()
    (state / f"elsewhere-{holder(31000)}").touch()
    code = "import stand_in_gpu as g, time; g.hold(600); time.sleep(2); exit(1)"
    (finding,) = record(sys.executable, "-c", code).problems
    assert finding["kind"] == "gpu-hoarding"
    assert "cannot see, probably in another container, holds 95%" in finding["summary"]


@pytest.mark.parametrize("own", ["pass", "g.hold(600)"])
def test_growth_in_another_container_is_not_the_jobs(driver, record, own):
    state = driver()
    grower = "import sys; sys.stdin.readline()" + GROWER.format("age * 15")
    with subprocess.Popen([sys.executable, "-c", grower], stdin=-1) as neighbour:
        (state / f"elsewhere-{neighbour.pid}").touch()
        neighbour.stdin.close()
        code = f"import stand_in_gpu as g, time; {own}; time.sleep(11)"
        report = record(sys.executable, "-c", code).report
    assert [finding for finding in report["findings"] if finding["memory"] == "gpu"] == []
    (unseen,) = report["gpus"][0]["outsiders"]
    assert unseen["pid"] is None
    assert unseen["peak_bytes"] > 2000 * MIB
    assert any("cannot see" in spot["summary"] for spot in report["blind_spots"]) == (own != "pass")


def test_a_gpu_leak(driver, record, script):
    driver()
    run = record(*script(GROWER.format("age * 5")))
    (leak,) = run.problems
    assert (leak["kind"], leak["memory"]) == ("leak", "gpu")
    assert leak["bytes_per_second"] == pytest.approx(100 * MIB, rel=0.1)
    assert leak["seconds_to_limit"] == pytest.approx(308, rel=0.1)
    limits = {limit["id"]: limit["source"] for limit in run.report["limits"]}
    assert limits[leak["limit"]] == "gpu"


def test_one_process_that_fills_a_gpu_and_levels_off(driver, record, script):
    driver()
    run = record(*script(GROWER.format("min(age, 4) * 380")))
    assert run.report["verdict"] == "healthy"
    assert [(f["kind"], f["memory"]) for f in run.report["findings"]] == [("levelled-off", "gpu")]


@pytest.mark.parametrize("fault", ["withheld", "namespace", "unsupported"])
def test_hidden_figures_are_a_blind_spot_and_never_zero(driver, record, script, fault):
    driver(fault)
    report = record(*script(GROWER.format("age * 5"))).report
    (device,) = report["gpus"]
    assert device["peak_bytes"] > 1500 * MIB
    assert list(device["processes"].values()) == [None] * (fault == "withheld")
    assert "Only the total is known for GPU 0" in report["blind_spots"][0]["summary"]
    (finding,) = report["findings"]
    assert "GPU 0 as a whole" in finding["summary"]
    assert finding["severity"] == ("problem" if fault == "withheld" else "note")


@pytest.mark.parametrize("mode", ["plain", "small", "graphics", "mps", "old", "r535"])
def test_ps_counts_the_gpu(driver, holder, mode):
    driver(mode, gpus=2, flags=["-DOLD_DRIVER"] * (mode == "old"))
    report = look(holder(7000), holder(7000))
    assert [list(each["processes"].values()) for each in report["gpus"]] == [[7000 * MIB] * 2, []]
    (group,) = report["groups"]
    assert (group["marginal_gpu_bytes"], group["more_that_fit"]) == (7000 * MIB, 2)
    assert not report["blind_spots"]


def test_mig_instances_are_gpus_of_their_own(driver, holder):
    driver("mig", gpus=3)
    gpus = look(holder("900, 2"))["gpus"]
    found = [(each["label"], each["peak_bytes"]) for each in gpus]
    assert found == [("GPU 0 MIG 0", 0), ("GPU 0 MIG 1", 900 * MIB)]


def test_watch_reads_the_gpu(driver, holder, tmp_path):
    driver()
    done = memwhy("watch", "-o", tmp_path / "out", "--for", "3s", holder(7000))
    assert "GPU 0 (Stand-in 32GB): 6.8 GiB of 32 GiB" in done.stdout


@pytest.mark.parametrize(
    ("fault", "gpus"), [("lost", 1), ("crash", 0), ("hang", 0), ("mismatch", 0)]
)
def test_a_driver_fault_costs_only_its_readings(driver, holder, fault, gpus):
    driver(fault, gpus=2)
    report = look(holder(100))
    assert len(report["gpus"]) == gpus
    assert report["processes"][0]["pss_bytes"] > MIB
    assert "GPU readings are missing" in report["blind_spots"][0]["summary"]


def test_a_driver_that_hangs_during_a_run(driver, start, finish, tmp_path):
    state = driver()
    supervisor = start(sys.executable, "-c", HOLDER.format(100))
    folder = tmp_path / "recording"
    hung_s = wait_for_recording(
        folder, lambda found: any(gpu.held for gpu in found.hosts[0].gpus) and found.duration_s
    )
    (state / "hang").touch()
    wait_for_recording(folder, lambda found: found.duration_s > hung_s + 7)
    run = finish(supervisor)
    assert run.status == 0
    assert list(run.report["gpus"][0]["processes"].values()) == [100 * MIB]
    assert "GPU readings are missing" in run.stderr


def test_a_library_with_no_driver_is_silent(driver, holder):
    driver("no-driver")
    report = look(holder(1))
    assert (report["gpus"], report["blind_spots"]) == ([], [])


def test_the_host_memory_that_cuda_costs(build, record, script, tmp_path):
    driver = build("cuda.c", *SHARED, "-DDRIVER", "-O0", output="libcuda.so.1")
    build("cuda.c", *SHARED, driver, output="libcusparse.so.12")
    run = record(
        *script("""
            import ctypes, time
            ctypes.CDLL("./libcusparse.so.12").cusparseCreate()
            driver = ctypes.CDLL("./libcuda.so.1")
            for _ in range(120):
                driver.cuMemHostAlloc(512 << 10)
                time.sleep(0.1)
        """)
    )
    handle = run.report["peak_sites"][0]
    assert "cusparseCreate" in functions(handle)
    assert handle["bytes"] == pytest.approx(120 * MIB, rel=0.05)
    assert run.report["processes"][0]["memory"]["cuda-pinned"] > 30 * MIB
    assert "pinned host memory" in run.problems[0]["advice"]
    assert "cuMemHostAlloc in libcuda.so.1" in run.stderr


def test_only_cuda_counts_as_opening_a_gpu():
    monitor = {"/dev/nvidiactl", "/dev/nvidia0", "/dev/nvidia3"}
    assert gpu.cuda_minors(monitor) == set()
    assert gpu.cuda_minors(monitor | {"/dev/nvidia-uvm"}) == {0, 3}


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine may have a GPU")
def test_the_real_gpu_check_claims_nothing_without_one():
    command = [sys.executable, ROOT / "tests" / "systems" / "gpu" / "check.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert "nothing was checked" in done.stderr


@pytest.mark.systems
def test_a_ray_driver_starves_its_actor(driver, library, record):
    driver(gpus=2)
    python = case_environment("flower-ray:clean") / "bin" / "python"
    tensorflow = library("libtensorflow_framework.so.2")
    run = record(python, PROGRAMS / "ray_on_gpus.py", tensorflow, offline=True)
    assert run.status == 0, run.stderr
    (finding,) = run.problems
    assert "(Ray driver) holds 95% of GPU 0" in finding["summary"]
    assert "before ray::ClientAppActor started, which got 494 MiB" in finding["summary"]
    assert "TF_FORCE_GPU_ALLOW_GROWTH=true" in finding["advice"]
