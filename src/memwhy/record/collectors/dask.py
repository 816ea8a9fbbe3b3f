"""Records a Dask worker's `memory_limit`, and the share of it at which its nanny kills it.

The nanny sends both through a pipe, so they are nowhere but in the worker's own objects.
"""

import functools
import os
import re
from contextlib import closing, suppress

from memwhy.holders.sources.memory import Memory, Unreadable
from memwhy.probes import proc
from memwhy.record.collectors.collector import Collector, Context
from memwhy.record.processes.tracked_process import TrackedProcess
from memwhy.store import records

SEED = "6640"  # the nanny gives this PYTHONHASHSEED to the workers that it spawns
# A forked worker has its parent's command and environment. It is recognised by the lock that it
# holds on its own folder.
_LOCK = re.compile(r"/worker-\w+\.dirlock$")
# A worker starts a thread to watch its parent once it has read its options.
READY_THREADS = 2
# How often a worker's memory is read before its settings are given up on.
MAX_TRIES = 60
_SHARE_SETTING = ("distributed", "worker", "memory", "terminate")


def _worker_locks(folder: str) -> set[str]:
    """Return the workers' lock files that the process with this /proc folder has open."""
    try:
        files = [proc.read_link(f"{folder}/fd/{fd}") or "" for fd in os.listdir(f"{folder}/fd")]
    except OSError:
        return set()
    return set(filter(_LOCK.search, files))


def _is_worker(process: TrackedProcess) -> bool:
    is_seeded = process.environment.get("PYTHONHASHSEED") == SEED
    if is_seeded and "multiprocessing.spawn" in " ".join(process.info.command):
        return True
    # Every worker loads psutil, which is quicker to check than its open files. A worker's own forks
    # inherit its lock, so only a lock that the parent lacks counts.
    libraries = process.smaps.libraries if process.smaps and process.stat.is_fork else ()
    if not any("/_psutil_linux." in library for library in libraries):
        return False
    locks = _worker_locks(process.handle.folder)
    return bool(locks and locks - _worker_locks(f"/proc/{process.stat.parent_pid}"))


def _read_settings(memory: Memory) -> tuple[float, float] | None:
    """Read the limit in bytes, and the share of it at which the nanny kills, from a worker's
    memory. Return None until the `Worker` has been created."""
    from memwhy.holders.objects.python.roots import roots_of

    roots = roots_of(memory)
    objects = roots.objects
    worker_class = objects.attribute(roots.module("distributed.worker"), "Worker")
    references = objects.attribute(objects.attribute(worker_class, "_instances"), "data")
    config = objects.attribute(roots.module("dask.config"), "config")
    share = objects.number(functools.reduce(objects.lookup, _SHARE_SETTING, config))
    for worker in map(objects.referent, objects.members(references)):
        manager = objects.attribute(worker, "memory_manager")
        limit_bytes = objects.number(objects.attribute(manager, "memory_limit"))
        if limit_bytes and share is not None:
            return limit_bytes, share
    return None


class DaskWorkers(Collector):
    """Recognises Dask workers, and reads each one's settings once."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tries_left: dict[TrackedProcess, int] = {}

    def _write_fact(self, process: TrackedProcess, name: str, text: str) -> None:
        fact = records.FactRecord(key=process.key, name=name, text=text)
        process.write(functools.partial(self.context.writer.fact, fact))

    def note_smaps(self, process: TrackedProcess) -> None:
        if process not in self._tries_left and _is_worker(process):
            self._tries_left[process] = MAX_TRIES if self.context.may_read else 0
            self._write_fact(process, "dask-worker", "yes")
        self.visit(process)

    def visit(self, process: TrackedProcess) -> None:
        is_ready = process.memory and process.memory.threads >= READY_THREADS
        if not (is_ready and self._tries_left.get(process)):
            return
        self._tries_left[process] -= 1
        with suppress(Unreadable), closing(self.context.memory_of(process)) as memory:
            if settings := _read_settings(memory):
                self._tries_left[process] = 0
                self._write_fact(process, "dask-memory-limit", str(int(settings[0])))
                self._write_fact(process, "dask-terminate", str(settings[1]))

    def note_end(self, process: TrackedProcess) -> None:
        self._tries_left.pop(process, None)

    note_exec = note_end
