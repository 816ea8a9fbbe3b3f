"""What the tracer adds to each tensor that PyTorch's CUDA allocator hands out and takes back.

It runs on the rig in cases/gpu-torch. The variants run at once on one core, so that they meet the
same noise, and each reports its own CPU time.
"""

import os
import runpy
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ACCURACY = runpy.run_path(str(HERE / "accuracy.py"))
ROUNDS, BUDGET_NS = 5, 100
# The arguments are the number of tensors, their size, and whether PyTorch records its own history.
JOB = """
import ctypes, sys, time, device
count, size, has_history = map(int, sys.argv[1:])
device._graft.churn(ctypes.c_long(1000), ctypes.c_long(size), has_history)
before = time.thread_time_ns()
device._graft.churn(ctypes.c_long(count), ctypes.c_long(size), has_history)
print((time.thread_time_ns() - before) / count)
"""


def main() -> int:
    (run,) = ACCURACY["load_runs"](f"{HERE}/cases/gpu-torch:steady")
    prefix = ACCURACY["build_environment"](run)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    job = [str(prefix / "bin" / "python"), "-c", JOB, "5000000", str(1 << 20)]
    memwhy = [sys.executable, "-m", "memwhy", "run", "--no-holders", "-o", "recording", "--"]
    variants = {"plain": [*job, "0"], "memwhy": [*memwhy, *job, "0"], "history": [*job, "1"]}
    rounds = []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            env = ACCURACY["activated"](run, prefix)
            started = [
                subprocess.Popen(each, cwd=folder, env=env, stdout=-1, stderr=subprocess.DEVNULL)
                for each in variants.values()
            ]
            rounds.append([float(each.communicate()[0].split()[0]) for each in started])
    plain_ns = statistics.median(each[0] for each in rounds)
    ours_ns, theirs_ns = (statistics.median(x[place] - x[0] for x in rounds) for place in (1, 2))
    print(f"one allocation and its free: {plain_ns:.0f} ns")
    print(f"memwhy adds {ours_ns:.0f} ns, with its samples (budget {BUDGET_NS})")
    print(f"PyTorch's own history adds {theirs_ns:.0f} ns, with no stacks")
    return ours_ns > BUDGET_NS


if __name__ == "__main__":
    sys.exit(main())
