"""Usage: dask_tasks.py SHARE. Gives a task that fills memory to a worker that may use 300 MiB."""

import sys
import time

import dask
from distributed import Client, LocalCluster


def fill():
    parts = []
    while True:
        parts.append(b"x" * 2_000_000)
        time.sleep(0.02)


if __name__ == "__main__":
    dask.config.set({"distributed.scheduler.allowed-failures": 0})
    dask.config.set({"distributed.worker.memory.terminate": float(sys.argv[1])})
    options = {"memory_limit": "300MiB", "dashboard_address": None, "host": "127.0.0.1"}
    with LocalCluster(1, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        client.submit(fill).result()
