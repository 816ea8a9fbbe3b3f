"""Jobs for the guest. Usage: jobs.py leak|long_leak|huge"""

import mmap
import os
import sys
import time

MAP_HUGETLB = 0x40000


def leak(pause_s=0.1):
    kept = []
    for _ in range(200):
        kept.append(b"x" * (1 << 20))
        time.sleep(pause_s)


def huge():
    """Four processes map 256 MiB that they share, and 128 MiB that they inherit."""
    shared = mmap.mmap(-1, 256 << 20, flags=mmap.MAP_SHARED | MAP_HUGETLB)
    private = mmap.mmap(-1, 128 << 20, flags=mmap.MAP_PRIVATE | MAP_HUGETLB)
    private[:: 2 << 20] = b"p" * 64
    children = [pid for _ in range(3) if (pid := os.fork()) or _use(shared, leaves=True)]
    _use(shared, leaves=False)
    for pid in children:
        os.waitpid(pid, 0)


def _use(shared, leaves):
    shared[:: 2 << 20] = b"s" * 128
    time.sleep(15)
    if leaves:
        os._exit(0)


{"leak": leak, "long_leak": lambda: leak(0.5), "huge": huge}[sys.argv[1]]()
