"""Foretells a larger run from two small ones, then makes that run, and prints both peaks.

python benchmarks/forecast.py [gather] [solver]

The solver needs scipy. Each large run takes under 2 GiB.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

BIN = Path(sys.executable).parent
HERE = Path(__file__).resolve().parent
MOST_ERROR = 0.15
SOLVER = """
import sys
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

side = round(int(sys.argv[1]) ** 0.5)
line = sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (side, side))
matrix = sparse.kronsum(line, line, format="csc")
factors = splu(matrix)
solution = factors.solve(np.ones(side * side))
"""


def memwhy(*arguments):
    command = [BIN / "memwhy", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(name, command_at, small, large, flag):
    for value in (*small, large):
        memwhy("run", "-o", f"{name}-{value}", "--", *command_at(value))
    sources = [f"{name}-{value}" + (f"={value}" if flag == "--size" else "") for value in small]
    print(memwhy("forecast", *sources, flag, large))
    forecast = json.loads(memwhy("forecast", "--json", *sources, flag, large))
    real_bytes = json.loads(memwhy("report", "--json", f"{name}-{large}"))["peak_bytes"]
    error = forecast["peak_bytes"] / real_bytes - 1
    sizes = forecast["peak_bytes"], *forecast["peak_interval"], real_bytes
    said, low, high, real = (f"{size / 2**20:,.0f}" for size in sizes)
    print(f"{name}: foretold {said} MiB ({low} to {high}), real {real} MiB, {error:+.1%}")
    return abs(error) <= MOST_ERROR and forecast["request_bytes"] >= real_bytes


def gather():
    source = HERE / "cases" / "hpc" / "gather.c"
    subprocess.run([BIN / "mpicc", "-g", "-O1", "-fno-inline", "-o", "gather", source], check=True)
    return measure("gather", lambda n: [BIN / "mpiexec", "-n", n, "./gather"], (2, 3), 8, "--ranks")


def solver():
    Path("solve.py").write_text(SOLVER)
    sizes = (200**2, 400**2), 800**2
    return measure("solver", lambda n: [sys.executable, "solve.py", n], *sizes, "--size")


if __name__ == "__main__":
    cases = {"gather": gather, "solver": solver}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        results = [cases[name]() for name in sys.argv[1:] or cases]
    sys.exit(not all(results))
