"""Leaks and look-alikes, a function each. Usage: workload.py NAME SECONDS"""

import asyncio
import collections
import ctypes
import functools
import gc
import mmap
import multiprocessing
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import shared_memory

MIB = 1 << 20
SECONDS = float(sys.argv[2])
chance = random.Random(1)


def ticks(rate, seconds=SECONDS):
    start = time.monotonic()
    for index in range(int(seconds * rate)):
        time.sleep(max(0.0, start + index / rate - time.monotonic()))
        yield index


class Node:
    def __init__(self, size):
        self.data = b"n" * size
        self.cycle = self


def garbage():
    for _ in ticks(100):
        Node(200_000)


def rare_collections():
    gc.disable()
    for tick in ticks(50):
        Node(400_000)
        if tick % 300 == 299:
            gc.collect()


def filling_deque():
    recent = collections.deque(maxlen=int(SECONDS * 0.7 * 50))
    for _ in ticks(50):
        recent.append(b"r" * 100_000)


def cache_of_every_key():
    lookup = functools.cache(lambda key: b"v" * 100_000)
    for _ in ticks(100):
        lookup(chance.randrange(1500))


def expiring_cache():
    entries = {}
    for tick in ticks(50):
        entries[tick] = b"e" * chance.randrange(50_000, 300_000)
        if tick % 100 == 0:
            entries = {key: value for key, value in entries.items() if key > tick - 300}


def backlog():
    queue = collections.deque()
    for _ in ticks(50):
        queue.extend(b"q" * 200_000 for _ in range(chance.choice([0, 0, 0, 1, 7])))
        for _ in range(min(2, len(queue))):
            queue.popleft()


def three_stages():
    rows = [b"a" * 200_000 for _ in ticks(40, SECONDS / 3)]
    index = [b"b" * 200_000 for _ in ticks(40, SECONDS / 3)]
    results = [b"c" * 200_000 for _ in ticks(40, SECONDS / 3)]
    return rows, index, results


def _task(_):
    return len([b"w" * 300_000 for _ in ticks(20, SECONDS / 3)])


def recycled_workers():
    with multiprocessing.get_context("spawn").Pool(2, maxtasksperchild=1) as pool:
        pool.map(_task, range(6), chunksize=1)


def thread_pool():
    with ThreadPoolExecutor(8) as pool:
        for _ in ticks(20):
            list(pool.map(lambda n: len(b"t" * chance.randrange(n * 200_000)), range(1, 17)))


def touched_mapping():
    buffer = mmap.mmap(-1, 400 * MIB)
    for tick in ticks(10):
        buffer[tick * MIB : (tick + 1) * MIB] = b"m" * MIB


def untouched_blocks():
    kept = [bytes(8 * MIB) for _ in ticks(5)]
    return len(kept)


def small_objects():
    seen = {}
    for tick in ticks(50):
        seen.update({f"{tick}-{n}": (tick, float(n)) for n in range(300)})


def random_steps():
    kept = []
    for _ in ticks(10):
        if chance.random() < 0.06:
            kept.append(b"s" * 8 * MIB)


def beside_noise():
    kept, working = [], None
    for tick in ticks(20):
        if tick % 15 == 0:
            working = b"w" * chance.randrange(20 * MIB, 200 * MIB)
        kept.append(working[:20_000])


def after_a_long_warm_up():
    model = [b"m" * 2 * MIB for _ in ticks(10, SECONDS * 0.45)]
    kept = [model[0][:50_000] for _ in ticks(20, SECONDS * 0.55)]
    return len(kept)


def tasks():
    async def serve():
        never, waiting = asyncio.Event(), []
        for _ in ticks(20):
            waiting += [asyncio.create_task(never.wait()) for _ in range(100)]
            await asyncio.sleep(0)

    asyncio.run(serve())


def idle_threads():
    for _ in ticks(40):
        threading.Thread(target=threading.Event().wait, daemon=True).start()


def unjoined_threads():
    libc = ctypes.CDLL(None)
    for _ in ticks(200):
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.getpid, None)


def forked_children():
    reading, writing = os.pipe()
    for _ in ticks(2):
        if not os.fork():
            os.close(writing)
            data = b"c" * 5 * MIB
            os._exit(len(os.read(reading, 1) + data[:0]))


def memfds():
    for _ in ticks(5):
        os.write(os.memfd_create("frame"), b"f" * MIB)


def named_segments():
    made = []
    for _ in ticks(5):
        made.append(shared_memory.SharedMemory(create=True, size=MIB))
        made[-1].buf[:] = b"s" * MIB
        made[-1].close()
    for segment in made:
        segment.unlink()


def files_from_children():
    prefix = f"/dev/shm/part-{os.getpid()}-"
    count = 0
    for count in ticks(5):
        subprocess.run(f"head -c 1M /dev/zero >{prefix}{count}", shell=True, check=True)
    for number in range(count + 1):
        os.unlink(f"{prefix}{number}")


def heap_and_threads():
    def wait():
        depth(0)

    def depth(level):
        return list(map(depth, [level + 1])) if level < 150 else threading.Event().wait()

    kept = []
    for _ in ticks(20):
        threading.Thread(target=wait, daemon=True).start()
        kept.append(b"k" * 100_000)


def last_fifth():
    kept = [b"m" * 100 * MIB]
    for tick in ticks(20):
        kept.append(b"l" * 200_000)
        if tick < 0.8 * 20 * SECONDS:
            kept.pop()


def bursts_of_work():
    kept = []
    for _ in range(4):
        kept += [b"b" * 200_000 for _ in ticks(40, SECONDS / 15)]
        time.sleep(SECONDS / 15)
    time.sleep(SECONDS * 7 / 15)


def load_then_wait():
    model = [b"m" * 2 * MIB for _ in ticks(40, SECONDS / 10)]
    time.sleep(SECONDS * 0.9)
    return model


def killed():
    time.sleep(SECONDS)
    os.kill(os.getpid(), 9)


def uneven_steps():
    kept = []
    for step in range(20):
        kept.append(b"u" * 4_000_000)
        with open(os.environ["MEMWHY_MARKS"], "a") as marks:
            print("step", step, file=marks)
        time.sleep(SECONDS / 100 * (1 + step**2 / 30) * chance.uniform(0.5, 1.5))


def write_results():
    for _ in ticks(20, SECONDS * 0.95):
        bytes(100_000)
    return [b"r" * 10 * MIB for _ in ticks(20, SECONDS * 0.05)]


if __name__ == "__main__":
    globals()[sys.argv[1]]()
