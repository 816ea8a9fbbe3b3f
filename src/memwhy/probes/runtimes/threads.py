"""What a process's newest threads are called, and how many it may have."""

import os
import re
from collections import Counter
from typing import Self

from memwhy.masking.secrets import mask_text
from memwhy.probes import proc
from memwhy.probes.runtimes.probe import Probe, Target

# Fewer than this are an ordinary pool, and near no limit.
MANY_THREADS = 32
# The names are read again each time that the count has grown by this factor.
GROWTH_FACTOR = 1.25
NAMED_THREADS = 24


def _pids_limits(folder: str) -> list[bytes]:
    """Return `pids.max` of the process's cgroup and of each ancestor, under v2 and v1."""
    groups = re.findall(rb"^\d+:(pids)?:(.*)$", proc.read(f"{folder}/cgroup") or b"", re.M)
    return [
        proc.read(os.fsdecode(b"/".join([b"/sys/fs/cgroup", tree, *parts[:n], b"pids.max"]))) or b""
        for tree, parts in ((tree, path.split(b"/")) for tree, path in groups)
        for n in range(1, len(parts) + 1)
    ]


def thread_limit(folder: str) -> tuple[int, str] | None:
    """Return the tightest limit on a process's threads, and the setting's name. Other processes
    count against it too. `folder` is /proc/PID."""
    limits = [(text, "pids.max") for text in _pids_limits(folder)]
    limits += [(proc.read("/proc/sys/kernel/threads-max") or b"", "kernel.threads-max")]
    is_root = re.search(rb"\nUid:\t0\t", proc.read(f"{folder}/status") or b"")
    if not is_root and (
        own := re.search(rb"processes +(\d+)", proc.read(f"{folder}/limits") or b"")
    ):
        limits += [(own[1], "ulimit -u")]
    return min(((int(text), name) for text, name in limits if text.strip().isdigit()), default=None)


class ThreadProbe(Probe):
    """Records the thread limit and the commonest name of new threads, for a JVM or a process with
    many threads."""

    def __init__(self) -> None:
        super().__init__()
        self._due_threads = 0.0

    @classmethod
    def find(cls, target: Target) -> Self | None:
        has_jvm = any(path.endswith("/libjvm.so") for path in target.smaps.libraries)
        return cls() if has_jvm or target.threads >= MANY_THREADS else None

    def read(self, target: Target) -> None:
        if target.threads < self._due_threads:
            return
        self._due_threads = GROWTH_FACTOR * target.threads
        if limit := thread_limit(target.folder):
            self.facts["thread-limit"] = f"{limit[0]} {limit[1]}"
        try:
            first, *others = os.listdir(f"{target.folder}/task")  # oldest first
        except (OSError, ValueError):
            return
        own, *names = (
            proc.text(proc.read(f"{target.folder}/task/{thread}/comm") or b"").strip()
            for thread in [first, *others[-NAMED_THREADS:]]
        )
        stems = Counter(re.sub(r"\d+", "*", name) for name in names if name not in ("", own))
        for stem, count in stems.most_common(1):
            if count > NAMED_THREADS / 2:
                self.facts["thread-name"] = mask_text(stem)
