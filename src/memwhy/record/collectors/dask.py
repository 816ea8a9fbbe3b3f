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
from memwhy.record.processes.member import Member
from memwhy.store import records

SEED = "6640"  # the nanny gives this PYTHONHASHSEED to the workers that it spawns
# A forked worker has its parent's command and environment. It shows by the lock on its own folder.
_LOCK = re.compile(r"/worker-\w+\.dirlock$")
# A worker starts a thread to watch its parent once it has read its options.
READY_THREADS = 2
MAX_TRIES = 60
_SHARE_SETTING = ("distributed", "worker", "memory", "terminate")


def _worker_locks(folder: str) -> set[str]:
    try:
        files = [proc.read_link(f"{folder}/fd/{fd}") or "" for fd in os.listdir(f"{folder}/fd")]
    except OSError:
        return set()
    return set(filter(_LOCK.search, files))


def _is_worker(member: Member) -> bool:
    is_seeded = member.environment.get("PYTHONHASHSEED") == SEED
    if is_seeded and "multiprocessing.spawn" in " ".join(member.info.command):
        return True
    # A worker's own forks inherit its lock. psutil, which each loads, is quicker to see.
    libraries = member.smaps.libraries if member.smaps and member.stat.is_fork else ()
    if not any("/_psutil_linux." in library for library in libraries):
        return False
    locks = _worker_locks(member.handle.folder)
    return bool(locks and locks - _worker_locks(f"/proc/{member.stat.parent_pid}"))


def _settings(memory: Memory) -> tuple[float, float] | None:
    """The limit in bytes and the nanny's share of it. None until the `Worker` has been made."""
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
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tries_left: dict[Member, int] = {}

    def _write(self, member: Member, name: str, text: str) -> None:
        fact = records.FactRecord(key=member.key, name=name, text=text)
        member.write(functools.partial(self.context.writer.fact, fact))

    def note_smaps(self, member: Member) -> None:
        if member not in self._tries_left and _is_worker(member):
            self._tries_left[member] = MAX_TRIES if self.context.may_read else 0
            self._write(member, "dask-worker", "yes")
        self.visit(member)

    def visit(self, member: Member) -> None:
        is_ready = member.memory and member.memory.threads >= READY_THREADS
        if not (is_ready and self._tries_left.get(member)):
            return
        self._tries_left[member] -= 1
        with suppress(Unreadable), closing(self.context.memory_of(member)) as memory:
            if settings := _settings(memory):
                self._tries_left[member] = 0
                self._write(member, "dask-memory-limit", str(int(settings[0])))
                self._write(member, "dask-terminate", str(settings[1]))

    def note_end(self, member: Member) -> None:
        self._tries_left.pop(member, None)

    note_exec = note_end
