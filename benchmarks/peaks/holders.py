"""The share of a job's peak that has a named holder.

Usage: holders.py PYTHON [JOB...]. That Python needs pandas, pyarrow, Polars, scikit-learn and
PyTorch. Exits 1 if a job's share is under 90%.

The share is of what the job added to its imports, since no variable holds a library's code. Each
statement is followed by a pause, which stands for the longer stages of real work. What a statement
frees again before it ends has no holder.
"""

import ast
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
MEMWHY = Path(sys.executable).with_name("memwhy")
PAUSE = "\n__import__('time').sleep(2)\n"
LEAST_SHARE = 0.9


def report_on(python: str, statements: list[ast.stmt]) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        job, folder = Path(scratch, "job.py"), Path(scratch, "recording")
        job.write_text("".join(ast.unparse(each) + PAUSE for each in statements))
        subprocess.run([MEMWHY, "run", "-o", folder, python, job], check=True, capture_output=True)
        return json.loads(subprocess.check_output([MEMWHY, "report", "--json", folder]))


def named_share(python: str, job: Path) -> float:
    statements = ast.parse(job.read_text()).body[1:]
    imports = [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
    report = report_on(python, statements)
    added_bytes = report["peak_bytes"] - report_on(python, imports)["peak_bytes"]
    holders = report["peak_holders"]
    share = sum(each["bytes"] for each in holders) / added_bytes
    names = ", ".join(f"{each['path'][0]} {each['bytes'] >> 20}" for each in holders[:6])
    print(f"{job.name:18} {added_bytes >> 20:5} MiB {share:5.0%}  {names}")
    return share


def main(python: str, *paths: str) -> bool:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    jobs = [Path(path) for path in paths] or sorted(HERE.glob("with_*.py"))
    return min([named_share(python, job) for job in jobs]) < LEAST_SHARE


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
