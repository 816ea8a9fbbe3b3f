"""Reads the smaps of many processes in parallel threads, as the kernel is slow to walk their
pages."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress

from memwhy.probes import proc

MOST_THREADS = 8
MOST_BYTES = 64 << 20


def read_smaps(pids: Sequence[int]) -> dict[int, bytes]:
    """Return the smaps of as many processes as fit in MOST_BYTES, by pid. Those that cannot be read
    are empty."""
    texts: dict[int, bytes] = {}
    waiting, held_bytes = iter(pids), 0

    def work() -> None:
        nonlocal held_bytes
        while held_bytes < MOST_BYTES and (pid := next(waiting, None)):
            texts[pid] = proc.read_smaps(f"/proc/{pid}") or b""
            held_bytes += len(texts[pid])

    threads = []
    with suppress(RuntimeError):  # a limit on threads or on address space
        for _ in range(min(len(pids), len(os.sched_getaffinity(0)), MOST_THREADS) - 1):
            (thread := threading.Thread(target=work, daemon=True)).start()
            threads.append(thread)
    work()
    for thread in threads:
        thread.join()
    return texts
