"""Check memwhy on a real NVIDIA GPU. It needs no network.

Usage: check.py [PYTHON], where PYTHON has PyTorch and JAX for CUDA. The default is this one.
Exits 0 if all passed, 1 if a check failed, and 2 if nothing could be checked.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MEMWHY = [sys.executable, "-m", "memwhy"]
PYTHON = sys.argv[1] if len(sys.argv) > 1 else sys.executable
JOBS = [PYTHON, str(Path(__file__).with_name("jobs.py"))]
MIB = 1 << 20


def output(*command, env=None):
    environment = os.environ | (env or {})
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    return done.stdout


def record(*job, env=None):
    with tempfile.TemporaryDirectory() as folder:
        printed = output(*MEMWHY, "run", "-o", folder, "--", *JOBS, *job, env=env)
        print(output(*MEMWHY, "report", folder))
        return json.loads(output(*MEMWHY, "report", "--json", folder)) | {"printed": printed}


def problems(report):
    return [(f["kind"], f["memory"]) for f in report["findings"] if f["severity"] == "problem"]


def a_parent_starves_its_child():
    report = record("parent", env={"XLA_PYTHON_CLIENT_PREALLOCATE": "true"})
    return problems(report) == [("gpu-hoarding", "gpu")] and (
        "XLA_PYTHON_CLIENT_PREALLOCATE=false" in report["findings"][0]["advice"]
    )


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


def main():
    lack = None
    if not shutil.which("nvidia-smi") or "GPU" not in output("nvidia-smi", "-L"):
        lack = "there is no NVIDIA GPU here"
    elif "ok" not in output(
        PYTHON, "-c", "import jax, torch; jax.devices('gpu'); torch.ones(1).cuda(); print('ok')"
    ):
        lack = f"{PYTHON} lacks PyTorch or JAX for CUDA"
    if lack:
        print(f"{lack}, so nothing was checked.", file=sys.stderr)
        return 2
    checks = [
        a_parent_starves_its_child,
        the_same_job_cured,
        a_growing_list_of_tensors,
        a_steady_training_loop,
        leaked_pinned_memory,
        figures_agree_with_nvidia_smi,
        the_tracer_does_not_disturb_cuda,
    ]
    results = {check.__name__.replace("_", " "): check() for check in checks}
    print(output("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"))
    for name, has_passed in results.items():
        print(f"{'ok  ' if has_passed else 'FAIL'} {name}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
