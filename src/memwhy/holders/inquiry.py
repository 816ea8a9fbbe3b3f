"""Looks at one process again and again, and says what keeps the blocks that it gains."""

import os
from collections.abc import Sequence
from contextlib import closing
from types import TracebackType
from typing import Self

from memwhy.holder import Holder
from memwhy.holders.agreement import Walk, agree
from memwhy.holders.grouping import Found
from memwhy.holders.heap import Heap, Sample
from memwhy.holders.objects.python.layouts import Python, find_python
from memwhy.holders.paths import ELEMENTS
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.process import LiveProcess, open_memory
from memwhy.holders.walk import Look
from memwhy.probes import proc
from memwhy.probes.code import origins
from memwhy.probes.pagemap import PAGE_BYTES
from memwhy.probes.tracer.table import Table

SAMPLES = 200
CRUMB_SHARE = 0.02 / SAMPLES
# With fewer of the tracer's samples, the first look only notes which blocks there are.
LEAST_TRACED_SAMPLES = 8
# What a walk's tables may take. The helper's Python and the earlier census need the rest of the
# 10% of the process and 50 MiB that are promised.
TABLES_SHARE, TABLES_BYTES = 0.095, 16 << 20


def _without_crumbs(samples: Sequence[Sample]) -> list[Sample]:
    """A walk ends once it has found every sample, so one that cannot matter only prolongs it."""
    least_bytes = CRUMB_SHARE * sum(each.weight_bytes for each in samples)
    return [each for each in samples if each.weight_bytes >= least_bytes]


class Inquiry:
    """`fd` is the process's open `mem`, if the caller has it. Raises `Unreadable`."""

    def __init__(
        self, pid: int, table_path: str | None = None, fd: int | None = None, folder: str = ""
    ) -> None:
        folder = folder or f"/proc/{pid}"
        self.memory = LiveProcess(folder, open_memory(pid, folder) if fd is None else fd)
        self.walk: Walk | None = None
        self._table_path = table_path
        self._libraries = Libraries(self.memory)
        self._python: Python | None = None
        self._earlier: tuple[Heap, float] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if self._earlier:
            self._earlier[0].close()
        self.memory.close()

    def resident_bytes(self) -> tuple[int, int]:
        """All of it, and the anonymous part."""
        fields = (proc.read(f"{self.memory.folder}/statm") or b"0 0 0").split()
        return int(fields[1]) * PAGE_BYTES, (int(fields[1]) - int(fields[2])) * PAGE_BYTES

    def census(self, room_bytes: int | None = None) -> Look:
        self.memory.refresh()
        self._libraries.refresh()
        self._python = self._python or find_python(self.memory, self._libraries)
        budget_bytes = int(TABLES_SHARE * self.resident_bytes()[0]) + TABLES_BYTES
        most_bytes = budget_bytes if room_bytes is None else min(budget_bytes, room_bytes)
        return Look(self.memory, self._libraries, self._python, most_bytes)

    def _traced(self, since_s: float) -> list[Sample]:
        try:
            with closing(Table(self._table_path or "")) as table:
                live = table.live_samples()
        except OSError:
            return []
        young = [
            each for each in live if each.born_s >= since_s and each.kind in ("block", "object")
        ]
        step = len(young) // SAMPLES + 1
        samples = [Sample(s.address, s.size_bytes, s.weight_bytes * step) for s in young[::step]]
        return samples if len(samples) >= LEAST_TRACED_SAMPLES else []

    def look(
        self, since_s: float | None = None, room_bytes: int | None = None
    ) -> list[Holder] | None:
        """None until there are two walks to compare. That takes three looks, or two if the tracer
        has samples from `since_s` on. `room_bytes` is how much memory may be taken at most."""
        samples: Sequence[Sample] = []
        start_s = since_s or 0.0
        if since_s is not None and not self._earlier:
            samples = self._traced(since_s)
        look = self.census(room_bytes)
        earlier, self._earlier = self._earlier, (look.heap, look.time_s)
        pooled: list[Holder] = []
        if earlier:
            with closing(earlier[0]) as heap:
                start_s, now, then = earlier[1], look.heap.totals, heap.totals
                # Where pools take most, what grows beside them may show who holds their buffers.
                pool_bytes = now.opaque_bytes - then.opaque_bytes
                if pool_bytes > max(0, now.live_bytes - then.live_bytes):
                    rate = pool_bytes / (look.time_s - start_s)
                    pooled = [Holder(state="unsure", bytes_per_second=rate, traits=("allocator",))]
                samples = look.heap.sample(SAMPLES, heap, with_opaque=not pooled)
        try:
            held = self._walk(look, samples, start_s) if samples or earlier else None
        finally:
            look.heap.rest()
        return held if held is None else pooled + held

    def _walk(self, look: Look, samples: Sequence[Sample], start_s: float) -> list[Holder] | None:
        first, samples = self.walk, _without_crumbs(samples)
        addresses = [each.address for each in (*samples, *(first.samples if first else ()))]
        paths = look.paths(addresses)
        second = Walk(start_s, look.time_s, look.counted_s, samples, paths)
        own = {each.address: paths[each.address] for each in samples if each.address in paths}
        self.walk = second._replace(paths=own)
        return first and agree(first, second, lambda found: self.package_of(look, found))

    def package_of(self, look: Look, found: Found) -> str | None:
        """Of a container, the distribution whose code named it, past the standard library's own
        wrappers. Of a lost C++ object, the one that has its class."""
        from memwhy.probes.code import packages

        steps = found.path.steps[: found.cut + 1] if found.path.state != "cycle" else ()
        for step in reversed(steps):
            if not step.maker or (step.link in ELEMENTS and not step.anchor):
                continue
            file = step.maker()
            is_binary = step.is_native or ".so" in os.path.basename(file or "")
            origin = file and (origins.of_binary if is_binary else origins.of_python_file)(file)
            if origin in (origins.STANDARD, origins.INTERPRETER, origins.RUNTIME):
                if step.anchor:
                    return None
                continue
            if not file or not os.path.isabs(file):
                return None
            owner = packages.owner_of(self.memory.local_path(file))
            return owner.name if owner else None
        return None
