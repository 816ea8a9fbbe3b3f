"""`--heap-prof`: reads what `agent.cjs` writes in each Node process and worker."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self, TypeVar

import msgspec

from memwhy.probes import proc
from memwhy.probes.runtimes.node.frames import Calls, Located, V8Call, frames_of, with_inlined
from memwhy.probes.runtimes.probe import Errand, Profile, Profiler, Stack, Target, largest

T = TypeVar("T")
KIND, VARIABLE = "node-heap", "MEMWHY_HEAP_PROF"
_AGENT = os.path.join(os.path.dirname(__file__), "agent.cjs")
_PROGRAM = re.compile(r"/(node(js)?|libnode\.so[\d.]*)( \(deleted\))?$")


class LiveHeap(NamedTuple):
    """The gauge's columns."""

    live: int  # bytes after the last major GC, in the process and its workers
    collections: int


class _HeapFile(msgspec.Struct):
    """A thread's `.heap` file, as the agent writes it."""

    live: int
    collections: int
    pauses: int
    longest_ms: float
    paused_ms: float


class _ProfileFile(msgspec.Struct):
    """A thread's `.profile` file: bytes for each of the largest stacks, and for the rest."""

    stacks: list[tuple[float, Calls]]
    rest: float


def _steps(calls: Calls) -> Iterator[V8Call]:
    """Yield each call that has a file, with its callee. Built-in functions have no file, and appear
    only as a callee."""
    callees = ["", *(call[0] for call in calls)]
    return (V8Call(*call, callee) for call, callee in zip(calls, callees, strict=False) if call[1])


class HeapProfiler(Profiler):
    """Preloads the agent into Node, and turns its files into a gauge and a profile."""

    gauge, columns = "v8", LiveHeap._fields

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.facts["node-heap-prof"] = "asked"
        self._folder = target.environment[VARIABLE]
        self._started_ns = time.time_ns()
        self._threads: set[str] = set()
        self._heaps: dict[str, _HeapFile] = {}  # by thread, those that have ended too
        self._profiled_pauses = self._collections = 0
        self._frames: dict[V8Call, Located] = {}
        self._is_busy = False

    @staticmethod
    def variables(environment: Mapping[str, str], folder: str) -> dict[str, str]:
        quoted = json.dumps(_AGENT, ensure_ascii=False)
        options = f"--require {quoted} {environment.get('NODE_OPTIONS', '')}".rstrip()
        return {"NODE_OPTIONS": options, VARIABLE: folder}

    @classmethod
    def find(cls, target: Target) -> Self | None:
        files = (proc.read_link(f"{target.folder}/exe") or "", *target.smaps.libraries)
        is_asked = VARIABLE in target.environment
        return cls(target) if is_asked and any(map(_PROGRAM.search, files)) else None

    def _files(self, target: Target, extension: str, kind: type[T]) -> dict[str, T]:
        """Return the decoded file with this extension of each live thread that has a valid one."""
        found = {}
        for thread in self._threads:
            data = proc.read(f"{self._folder}/{target.own_pid}-{thread}.{extension}")
            with suppress(msgspec.DecodeError):
                found[thread] = msgspec.json.decode(data or b"", type=kind)
        return found

    def _list_threads(self, target: Target) -> None:
        """Update the live threads, so as to ignore the files of workers that have ended. Once the
        process is gone, the last list stays."""
        own = f"{target.folder}/root/proc/{target.own_pid}"
        with suppress(OSError):
            tasks = os.listdir(f"{target.folder if target.pid == target.own_pid else own}/task")
            names = set(os.listdir(self._folder))
            self._threads = {x for x in tasks if f"{target.own_pid}-{x}.heap" in names}
        self._threads.add(str(target.own_pid))

    def _located(self, calls: Calls) -> list[Located]:
        return [self._frames[step] for step in _steps(calls) if step in self._frames]

    def _note_profile(
        self, profiles: list[_ProfileFile], frames: dict[V8Call, Located] | None
    ) -> None:
        self._is_busy = False
        self._frames |= frames or {}
        sizes = {Stack(KIND): sum(each.rest for each in profiles)}
        stacks = [stack for each in profiles for stack in each.stacks if stack[1]]
        for size_bytes, calls in stacks:
            located = self._located(calls)
            if not all(each.is_direct for each in located):
                located = self._located(with_inlined(calls, (other for _, other in stacks)))
            if not any(each.frame.file == _AGENT for each in located):
                stack = Stack(KIND, tuple(each.frame for each in located))
                sizes[stack] = sizes.get(stack, 0) + size_bytes
        profile: Profile = {stack: (size, size) for stack, size in sizes.items()}
        self.profile = largest(profile)

    def _read_profiles(self, target: Target) -> None:
        """Read the profiles, and queue an errand to look up any frames that are new."""
        profiles = [*self._files(target, "profile", _ProfileFile).values()]
        steps = {step for each in profiles for _, calls in each.stacks for step in _steps(calls)}
        if new := steps - self._frames.keys():
            self._is_busy = True
            work = partial(frames_of, new, f"{target.folder}/root", self._started_ns)
            self.errands.append(Errand(work, partial(self._note_profile, profiles)))
        else:
            self._note_profile(profiles, {})

    def read(self, target: Target) -> LiveHeap | None:
        if not target.has_ended:
            self._list_threads(target)
        running = self._files(target, "heap", _HeapFile)
        # Count a collection only when the largest heap has changed, as it dominates the sum.
        main = max(running, key=lambda thread: running[thread].live, default="")
        self._collections += running.get(main) != self._heaps.get(main)
        self._heaps |= running
        heaps = self._heaps.values()
        pauses = sum(each.pauses for each in heaps)
        if pauses > self._profiled_pauses and (target.has_ended or not self._is_busy):
            self._profiled_pauses = pauses
            self._read_profiles(target)
            longest_ms, all_ms = max(x.longest_ms for x in heaps), sum(x.paused_ms for x in heaps)
            figures = pauses, round(longest_ms / 1000, 3), round(all_ms / 1000, 3)
            self.facts["node-pauses"] = json.dumps(figures)
        if not running:
            return None
        return LiveHeap(sum(x.live for x in running.values()), self._collections)
