"""Measure the walker's share of a core beside a quiet service of 200 MB. Exits 1 if over budget.

Usage: counting.py [SECONDS]    (default: 600)

Two copies of the service run at once: one without a leak, and one that leaks 43 MB an hour.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

SERVICE = Path(__file__).with_name("cases") / "slow" / "service.py"
MEMWHY = Path(sys.executable).with_name("memwhy")
EARLY_S, MOST_SHARE = 60, 0.005


def descendants(pid):
    with suppress(OSError):
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            yield child
            yield from descendants(child)


def helper_cpu_s(supervisor):
    """Return the CPU time so far of the walker process under a `memwhy run`."""
    for pid in descendants(supervisor.pid):
        if b"helpers.walker" in Path(f"/proc/{pid}/cmdline").read_bytes():
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
            return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    raise SystemExit("The helper is not running.")


def main():
    seconds = int(sys.argv[1]) if sys.argv[1:] else 600
    with tempfile.TemporaryDirectory() as folder:
        runs = {}
        for name, kept_bytes in (("No leak", 0), ("Leaks", 3000)):
            job = [sys.executable, SERVICE, str(seconds + 3), str(kept_bytes)]
            command = [MEMWHY, "run", "-o", f"{folder}/{kept_bytes}", "--", *job]
            runs[name] = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        shares = {name: [] for name in runs}
        for wait_s, age_s in ((EARLY_S, EARLY_S), (seconds - EARLY_S, seconds)):
            time.sleep(wait_s)
            for name, run in runs.items():
                shares[name].append(helper_cpu_s(run) / age_s)
        for run in runs.values():
            run.wait()
    print(f"| Service | First {EARLY_S} s | All {seconds} s |\n|---|---|---|")
    for name, (early, whole) in shares.items():
        print(f"| {name} | {early:.2%} | {whole:.2%} |")
    return max(whole for _, whole in shares.values()) > MOST_SHARE


if __name__ == "__main__":
    sys.exit(main())
