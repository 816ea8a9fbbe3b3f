"""Time a walk, and measure the helper's memory, on heaps of small objects and of buffers.

Usage: holders.py [MIB...]    (default: 205 2048)

The job loses blocks, so that the walk cannot stop early and has to read the whole heap.
"""

import json
import subprocess
import sys

MIB = 1 << 20
JOB = """
import ctypes, os, sys

class Order:
    def __init__(self, number):
        self.name, self.lines = str(number), [number, number / 2]

kind, size_bytes, held = sys.argv[1], int(sys.argv[2]), []
while int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") < size_bytes:
    if kind == "objects":
        held += map(Order, range(len(held), len(held) + 10_000))
    else:
        held += [bytearray(os.urandom(1000) * 100) for _ in range(10)]
libc = ctypes.CDLL(None)
for _ in sys.stdin:
    for _ in range(100):
        libc.strdup(b"x" * 10_000)
    print(flush=True)
"""
HELPER = """
import json, re, sys, time
from memwhy.holders.inquiry import Inquiry

with Inquiry(int(sys.argv[1])) as inquiry:
    for _ in range(3):
        input("\\n")
        began_s = time.perf_counter()
        holders = inquiry.look()
        seconds = time.perf_counter() - began_s
    peak_kib = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    blocks, job_bytes = inquiry.census().heap.totals.blocks, inquiry.memory.resident_bytes()
    print(json.dumps([holders[0].state, seconds, peak_kib << 10, blocks, job_bytes]))
"""


def start(*arguments):
    command = [sys.executable, "-c", *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def measure(kind, size_bytes):
    with start(JOB, kind, size_bytes) as job:
        job.stdin.write(b"\n")
        job.stdout.readline()
        with start(HELPER, job.pid) as helper:
            for _ in range(3):
                helper.stdout.readline()
                job.stdin.write(b"\n")
                job.stdout.readline()
                helper.stdin.write(b"\n")
            state, *figures = json.loads(helper.stdout.readline())
        job.kill()
    assert state == "lost", state
    return figures


def main():
    print("| Heap | Size | Blocks | One walk | Helper's memory | Allowed |")
    print("|---|---|---|---|---|---|")
    is_within = True
    for mib in map(int, sys.argv[1:] or (205, 2048)):
        for kind in ("objects", "buffers"):
            seconds, helper_bytes, blocks, job_bytes = measure(kind, mib * MIB)
            allowed_bytes = job_bytes / 10 + 50 * MIB
            is_within &= helper_bytes < allowed_bytes
            print(
                f"| {kind} | {job_bytes / MIB:.0f} MiB | {blocks:,} | {seconds:.1f} s "
                f"| {helper_bytes / MIB:.0f} MiB | {allowed_bytes / MIB:.0f} MiB |",
                flush=True,
            )
    return not is_within


if __name__ == "__main__":
    sys.exit(main())
