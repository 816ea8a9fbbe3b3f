"""Each line's share of a job's peak: by stepping through it, by memwhy, and by memray.

Usage: compare.py PYTHON [JOB...]. That Python needs pandas, pyarrow, Polars, scikit-learn, PyTorch
and memray. Exits 1 if memwhy is over 10 points from stepping on any line.

Stepping runs the job one top-level statement at a time. A line's share is what it added to RSS,
and for the line during which the peak came, what it had added by then. The jobs keep every result,
so that this is well defined. Imports and the interpreter are left out.
"""

import ast
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
MEMWHY = Path(sys.executable).with_name("memwhy")
MOST_POINTS = 10


def status_bytes(name: str) -> int:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def statements(job: Path) -> list[ast.stmt]:
    return ast.parse(job.read_text()).body


def step(job: Path) -> tuple[dict[int, int], int]:
    names, added, at_peak, peak_bytes = {}, {}, {}, 0
    for statement in statements(job):
        before_bytes = status_bytes("VmRSS")
        exec(compile(ast.Module([statement], []), job, "exec"), names)
        if status_bytes("VmHWM") > peak_bytes:
            peak_bytes = status_bytes("VmHWM")
            at_peak = added | {statement.lineno: peak_bytes - before_bytes}
        added[statement.lineno] = status_bytes("VmRSS") - before_bytes
    return at_peak, peak_bytes


def read_memray(job: Path, capture: Path) -> tuple[dict[int, int], int]:
    from memray import FileReader

    sizes = Counter()
    for record in FileReader(capture).get_high_watermark_allocation_records(merge_threads=True):
        lines = [line for _, file, line in record.stack_trace() if file == str(job)]
        sizes[lines[-1] if lines else 0] += record.size
    return sizes, sizes.total()


def in_other(python: str, *words: object) -> tuple[dict[int, int], int]:
    sizes, peak_bytes = json.loads(subprocess.check_output([python, __file__, *map(str, words)]))
    return {int(line): size for line, size in sizes.items()}, peak_bytes


def by_memwhy(python: str, job: Path, folder: Path) -> tuple[dict[int, int], int]:
    subprocess.run([MEMWHY, "run", "-o", folder, python, job], check=True, capture_output=True)
    report = json.loads(subprocess.check_output([MEMWHY, "report", "--json", folder]))
    sizes = Counter()
    for site in report["peak_sites"]:
        if site["caller"] and site["caller"]["file"] == str(job):
            sizes[site["caller"]["line"]] += site["bytes"]
    return sizes, report["peak_bytes"]


def compare(python: str, job: Path, scratch: Path) -> float:
    """Prints a table, and returns memwhy's largest difference in points."""
    capture = scratch / "capture"
    subprocess.run([python, "-m", "memray", "run", "-q", "-o", capture, job], check=True)
    answers = {
        "stepping": in_other(python, "--step", job),
        "memwhy": by_memwhy(python, job, scratch / "recording"),
        "memray": in_other(python, "--memray", job, capture),
    }
    print(f"{job.name:20}", *(f"{name:>9}" for name in answers))
    print(f"{'  peak, MiB':20}", *(f"{peak >> 20:9}" for _, peak in answers.values()))
    worst = 0.0
    for statement in statements(job):
        shares = [100 * sizes.get(statement.lineno, 0) / peak for sizes, peak in answers.values()]
        if max(shares) >= 1 and not isinstance(statement, ast.Import | ast.ImportFrom):
            print(f"  line {statement.lineno:<13}", *(f"{share:8.0f}%" for share in shares))
            worst = max(worst, abs(shares[0] - shares[1]))
    return worst


def main(first: str, *paths: str) -> bool:
    if readers := {"--step": step, "--memray": read_memray}.get(first):
        print(json.dumps(readers(*map(Path, paths))))
        return False
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    worst = 0.0
    for job in [Path(path).resolve() for path in paths] or sorted(HERE.glob("with_*.py")):
        with tempfile.TemporaryDirectory() as scratch:
            worst = max(worst, compare(first, job, Path(scratch)))
    print(f"memwhy's largest difference from stepping: {worst:.1f} points")
    return worst > MOST_POINTS


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
