"""A simulated month of 16 processes: its size, its last hour, and how long it takes to read.

Usage: month.py [DAYS]. Exits 1 if a figure misses its target.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import long_recording

from memwhy.diagnose import diagnose
from memwhy.store.ageing import room
from memwhy.store.reader import read_recording
from memwhy.units import DAY_S, HOUR_S, MIB

PROCESSES, MOST_REPORT_S = 16, 10
MEMWHY = Path(sys.executable).with_name("memwhy")


def quick_verdict_s(folder: str) -> float:
    """What a verdict on a live run costs."""
    before_s = time.process_time()
    diagnose(read_recording([folder], detail_bytes=0))
    return time.process_time() - before_s


def main(days: float, folder: str) -> int:
    end_s = int(days * DAY_S)
    long_recording.write_host(folder, 0, PROCESSES, end_s * 1000, room.DETAIL_MS)
    size_bytes = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    started = time.monotonic()
    report = subprocess.Popen([MEMWHY, "report", folder], stdout=subprocess.PIPE, text=True)
    text = report.stdout.read() if report.stdout else ""
    usage = os.wait4(report.pid, 0)[2]
    report_s = time.monotonic() - started
    processes = read_recording([folder]).processes.values()
    readings = min(len(each.private.between(end_s - HOUR_S, end_s)) for each in processes)
    wanted = HOUR_S * 1000 // long_recording.LOOK_MS
    print(f"Size: {size_bytes / MIB:.0f} MiB, of {room.DEFAULT_RUN_BYTES // MIB}")
    print(f"Readings of each process in the last hour: {readings}, of {wanted}")
    print(f"report: {report_s:.1f} s, of {MOST_REPORT_S}")
    print(
        f"  {usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss >> 10} MiB at its peak"
    )
    print(f"A verdict while it runs: {quick_verdict_s(folder):.1f} s of CPU")
    print(text.strip().partition("\n")[0])
    is_small = size_bytes < room.DEFAULT_RUN_BYTES
    return not (is_small and readings == wanted and report_s < MOST_REPORT_S and "LEAK" in text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(float(sys.argv[1]) if sys.argv[1:] else 30, scratch))
