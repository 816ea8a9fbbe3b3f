"""A small worker grows until the cgroup is full, and the kernel kills the large, steady one."""

import multiprocessing
import time


def hold():
    model = b"m" * (300 << 20)
    time.sleep(len(model))


def grow():
    kept = []
    while True:
        kept.append(b"g" * (1 << 20))
        time.sleep(0.1)


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")
    large, small = (context.Process(target=work, daemon=True) for work in (hold, grow))
    large.start()
    small.start()
    large.join()
