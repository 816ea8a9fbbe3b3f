"""How much longer a service takes to stop under memwhy. Exits 1 if that is a second or more.

python benchmarks/stopping.py [SECONDS_OF_RUNNING]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUDGET_S, ROUNDS = 1, 3
MEMWHY = str(Path(sys.executable).with_name("memwhy"))
SERVICE = """
import numpy, time
kept = []
while True:
    kept.append(numpy.ones(20_000))
    time.sleep(0.05)
"""


def stop_s(prefix: list[str], running_s: float) -> tuple[float, bool]:
    """Also returns whether the report was printed."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*prefix, sys.executable, "-c", SERVICE]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE) as service:
            time.sleep(running_s)
            started = time.monotonic()
            service.terminate()
            said = service.communicate()[1]
            return time.monotonic() - started, b"Recorded in" in said


def main() -> int:
    running_s = float(sys.argv[1]) if sys.argv[1:] else 15
    as_unit = ["sh", "-c", 'SYSTEMD_EXEC_PID=$$ exec "$@"', "sh"]
    ways = {
        "from a shell": [MEMWHY, "run", "--"],
        "as a service": [*as_unit, MEMWHY, "run", "--"],
        "as a service, with metrics": [*as_unit, MEMWHY, "run", "--metrics", "m.prom", "--"],
    }
    plain_s, worst_s = stop_s([], 1)[0], 0.0
    for name, prefix in ways.items():
        times_s, reports = zip(*(stop_s(prefix, running_s) for _ in range(ROUNDS)), strict=True)
        added_s = statistics.median(times_s) - plain_s
        worst_s = max(worst_s, added_s)
        print(f"{name}: adds {added_s:.2f} s; {sum(reports)} of {ROUNDS} printed the report")
    return worst_s >= BUDGET_S


if __name__ == "__main__":
    sys.exit(main())
