"""Check memwhy on a real NVIDIA GPU. It needs no network.

Exits 0 if all passed, 1 if a check failed, and 2 if nothing could be checked.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "python", nargs="?", default=sys.executable, help="has PyTorch for CUDA, and perhaps JAX"
)
parser.add_argument("--only", default="", help="run the checks whose names contain this")
parser.add_argument("--keep", type=Path, help="a folder to leave the recordings in")
OPTIONS = parser.parse_args()

MEMWHY = [sys.executable, "-m", "memwhy"]
PYTHON = OPTIONS.python
JOBS = [PYTHON, str(Path(__file__).with_name("jobs.py"))]
TENSOR_JOBS = [PYTHON, str(Path(__file__).parents[2] / "data" / "programs" / "on_gpu.py")]
MIB = 1 << 20


def output(*command, env=None):
    environment = os.environ | (env or {})
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    return done.stdout


def record(*job, env=None, jobs=JOBS):
    with tempfile.TemporaryDirectory() as folder:
        if OPTIONS.keep:
            OPTIONS.keep.mkdir(parents=True, exist_ok=True)
            folder = tempfile.mkdtemp(prefix=f"{job[0]}-", dir=OPTIONS.keep)  # noqa: PLW2901
        printed = output(*MEMWHY, "run", "-o", folder, "--", *jobs, *job, env=env)
        print(output(*MEMWHY, "report", folder))
        return json.loads(output(*MEMWHY, "report", "--json", folder)) | {"printed": printed}


def problems(report):
    return [(f["kind"], f["memory"]) for f in report["findings"] if f["severity"] == "problem"]


def a_parent_starves_its_child():
    report = record("parent", env={"XLA_PYTHON_CLIENT_PREALLOCATE": "true"})
    cures = (each["advice"] for each in report["findings"] if each["kind"] == "gpu-hoarding")
    return "XLA_PYTHON_CLIENT_PREALLOCATE=false" in next(cures, "")


def the_same_job_cured():
    report = record("parent", env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
    return not problems(report) and not any(each["exit_code"] for each in report["processes"])


def a_growing_list_of_tensors():
    report = record("growing")
    return problems(report) == [("leak", "gpu")] and (
        abs(report["findings"][0]["bytes_per_second"] / (80 * MIB) - 1) < 0.15
    )


def a_steady_training_loop():
    return record("training")["verdict"] == "healthy"


def leaked_pinned_memory():
    report = record("pinned")
    return problems(report) == [("leak", "shared")] and "pinned" in report["findings"][0]["advice"]


def figures_agree_with_nvidia_smi():
    with subprocess.Popen([*JOBS, "still"], stdin=-1, stdout=-1, text=True) as job:
        pid = job.stdout.readline().strip()
        report = json.loads(output(*MEMWHY, "ps", "--json", pid))
        query = ("--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits")
        theirs = dict(line.split(", ") for line in output("nvidia-smi", *query).splitlines())
    ours = [size for gpu in report["gpus"] for size in gpu["processes"].values() if size]
    print(f"memwhy: {[size / MIB for size in ours]} MiB; nvidia-smi: {theirs}")
    if not theirs.get(pid, "").isdecimal():
        print("nvidia-smi does not show the process here, so a blind spot is the right answer.")
        return not ours and bool(report["blind_spots"])
    return abs(sum(ours) / MIB - int(theirs[pid])) <= 2


def the_tracer_does_not_disturb_cuda():
    plain, report = output(*JOBS, "training", "200"), record("training", "200")
    return bool(plain) and report["printed"] == plain and report["processes"][0]["traced"]


def the_split_agrees_with_memory_stats():
    with subprocess.Popen([*TENSOR_JOBS, "still"], stdin=-1, stdout=-1) as job:
        pid, *theirs = json.loads(job.stdout.readline())
        found = json.loads(output(*MEMWHY, "ps", "--holders", "--json", str(pid)))
    (gpu,) = found["processes"][0]["gpus"]
    print(f"memory_stats: {theirs}; memwhy: {gpu}")
    names = {each["path"][0].split()[0] for each in gpu["holders"]}
    sizes = [round((gpu["roles"] or {}).get(x, 0) / MIB) for x in ("parameters", "optimizer-state")]
    return [gpu["tensor_bytes"], gpu["reserved_bytes"]] == theirs and (
        sizes == [16, 32] and names >= {"model", "optimizer", "views", "loss"}
    )


def the_profiler_and_memory_stats_are_unchanged():
    plain, report = output(*TENSOR_JOBS, "results"), record("results", jobs=TENSOR_JOBS)
    return bool(plain) and report["printed"] == plain and bool(report["gpu_shares"][0]["sites"])


def _names_the_leak(job, setting, line, holder):
    report = record(job, "18", env={"PYTORCH_CUDA_ALLOC_CONF": setting}, jobs=TENSOR_JOBS)
    leak = report["findings"][0]
    return problems(report) == [("leak", "gpu")] and (
        leak["sites"][0]["caller"]["source"].startswith(line)
        and leak["holders"][0]["path"][0].startswith(holder)
    )


def kept_slices_with_expandable_segments():
    return _names_the_leak("slices", "expandable_segments:True", "rows.append", "rows")


def kept_graphs_with_the_async_allocator():
    return _names_the_leak("graphs", "backend:cudaMallocAsync", "total =", "total")


def a_refusal_has_its_size_and_holder():
    death = record("too_large", "8", jobs=TENSOR_JOBS)["findings"][0]
    return "refused 4 TiB" in death["summary"] and death["holders"][0]["path"][0].startswith(
        "model"
    )


def a_backward_threads_tensors_have_a_line():
    sites = record("on_a_worker", jobs=TENSOR_JOBS)["gpu_shares"][0]["sites"]
    return any("sum().backward()" in each["caller"]["source"] for each in sites if each["caller"])


# These also run on the rig in benchmarks/cases/gpu-torch.
OF_TENSORS = [
    the_split_agrees_with_memory_stats,
    the_profiler_and_memory_stats_are_unchanged,
    kept_slices_with_expandable_segments,
    kept_graphs_with_the_async_allocator,
    a_refusal_has_its_size_and_holder,
    a_backward_threads_tensors_have_a_line,
]


def passes(check):
    """A report that lacks what a check looks for fails that check alone."""
    try:
        return check()
    except (LookupError, TypeError, ValueError) as error:
        print(f"{check.__name__}: {error!r}")
        return False


def main():
    lack = None
    if not shutil.which("nvidia-smi") or "GPU" not in output("nvidia-smi", "-L"):
        lack = "there is no NVIDIA GPU here"
    elif "ok" not in output(PYTHON, "-c", "import torch; torch.ones(1).cuda(); print('ok')"):
        lack = f"{PYTHON} lacks PyTorch for CUDA"
    if lack:
        print(f"{lack}, so nothing was checked.", file=sys.stderr)
        return 2
    checks = [
        a_growing_list_of_tensors,
        a_steady_training_loop,
        leaked_pinned_memory,
        figures_agree_with_nvidia_smi,
        the_tracer_does_not_disturb_cuda,
        *OF_TENSORS,
    ]
    if "ok" in output(PYTHON, "-c", "import jax; jax.devices('gpu'); print('ok')"):
        checks += [a_parent_starves_its_child, the_same_job_cured]
    else:
        print(f"{PYTHON} lacks JAX for CUDA, so a parent that starves its child is not checked.")
    checks = [check for check in checks if OPTIONS.only in check.__name__]
    results = {check.__name__.replace("_", " "): passes(check) for check in checks}
    print(output("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"))
    for name, has_passed in results.items():
        print(f"{'ok  ' if has_passed else 'FAIL'} {name}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
