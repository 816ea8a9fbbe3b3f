"""Time a heap walk, and measure the walker's memory, on heaps of small objects and of buffers.

Usage: holders.py [MIB...]    (default: 205 2048)

The job leaks blocks, so that the walk cannot stop early and has to read the whole heap.
budgets.py imports `speedup_over_guppy` and `slowdown_of_mapping_job` from here.
"""

import json
import select
import statistics
import subprocess
import sys
import time
from pathlib import Path

MIB = 1 << 20
MEMWHY = Path(sys.executable).with_name("memwhy")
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
# A row is five objects. An instance would also make guppy3 create its `__dict__`, and flatter us.
GUPPY_JOB = """
import sys, time

rows = [{"id": n, "name": str(n), "lines": [n, n / 2]} for n in range(int(sys.argv[1]) // 5)]
input("\\n")
began_s = time.perf_counter()
from guppy import hpy
str(hpy().heap())
print(time.perf_counter() - began_s, flush=True)
"""
# Reads every block that a global reaches, as a walk does when it finds a leak.
FULL_WALK = """
import sys
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.weighing import Weighing

with Inquiry(int(sys.argv[1])) as inquiry:
    input("\\n")
    walk = inquiry.census()
    walk.paths([])
    weighing = Weighing(walk)
    weighing.weigh([], [])
    weighing.open_gates([])
    print(flush=True)
"""


def piped(*command):
    words = [*map(str, command)]
    return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def start(*arguments):
    return piped(sys.executable, "-c", *arguments)


def ask(process):
    """Let a process take one turn, and return the line that it answers with."""
    process.stdin.write(b"\n")
    return process.stdout.readline()


def speedup_over_guppy(objects=7_000_000, rounds=3):
    """Return how many times as fast `memwhy ps --holders` is as guppy3's census of the same heap.

    Both are in wall time, with their imports, and memwhy's start-up counts too.
    """
    ratios = []
    for _ in range(rounds):
        with start(GUPPY_JOB, objects) as job:
            job.stdout.readline()
            began_s = time.perf_counter()
            report = subprocess.check_output([MEMWHY, "ps", "--holders", str(job.pid)], text=True)
            ours_s = time.perf_counter() - began_s
            assert f"list of {objects // 5:,}" in report, report
            ratios.append(float(ask(job)) / ours_s)
    return statistics.median(ratios)


def slowdown_of_mapping_job(stress="./stress", gib=1, rounds=5):
    """Return how many times as long a loop of mmap and munmap takes while its heap is walked.

    `stress` is stress.c, compiled. The job and the walker each need a core.
    """

    def turn_s():
        return float(ask(job).split()[0])

    ratios = []
    with piped(stress, "maps", gib, 2000) as job:
        turn_s()  # the job has its memory once it answers
        for _ in range(rounds):
            with start(FULL_WALK, job.pid) as walker:
                walker.stdout.readline()
                plain, walked = [turn_s() for _ in range(20)], []
                walker.stdin.write(b"\n")
                while not select.select([walker.stdout], [], [], 0)[0]:
                    walked.append(turn_s())
            assert walker.returncode == 0
            plain += [turn_s() for _ in range(20)]
            ratios.append(statistics.mean(walked) / statistics.mean(plain))
    return statistics.median(ratios)


def measure(kind, size_bytes):
    """Return a walk's seconds, the walker's peak RSS, and the job's blocks and RSS."""
    with start(JOB, kind, size_bytes) as job:
        ask(job)
        with start(HELPER, job.pid) as helper:
            for _ in range(3):
                helper.stdout.readline()
                ask(job)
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
