"""Finds a Python process's roots: its modules, its threads and their frames, and `atexit`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from memwhy.holders.objects.python.layouts import find_python
from memwhy.holders.objects.python.objects import Objects
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory, Unreadable

# Offsets in a `PyThreadState`.
THREAD_NEXT, THREAD_INTERPRETER = 8, 16
# The pointers to the interpreter, to its threads and to its dicts move between patch releases. So
# they are found by what they point to, within this many words of the start of their structs.
RUNTIME_WORDS, THREADS_WORDS, STATE_WORDS = 16, 32, 2048
MAX_THREADS, MAX_DEPTH, MAX_STACK_SLOTS = 4096, 512, 256
# How many entries of a dict are searched for pybind11's capsule.
MAX_REGISTRY_NEIGHBOURS = 256
FIRST_MODULES = 8  # `sys` is among this many first entries of `sys.modules`
THREADED_PACKAGES = ("threading", "concurrent", "multiprocessing")
MAX_GLOBALS = 512  # of each module in those packages
MAX_NUMBERED = 64  # a package with more numbered modules generates them
TAG_BITS = 3  # 3.14 uses these low bits of a frame's references as tags
# A thread's stack is read until it has had frames this many times, but no more often than this.
STACK_READINGS, MAX_STACK_TRIES = 3, 24


class PythonFrame(NamedTuple):
    """Where a running or suspended function keeps its variables."""

    code: int
    slots: int  # the address of the first variable
    local_count: int
    slot_count: int  # including the value stack, part of which is stale

    @property
    def locals_end(self) -> int:
        return self.slots + 8 * self.local_count


def _without_generated(modules: dict[int, str]) -> list[tuple[int, str]]:
    """Leave out packages' large families of numbered modules. Those are data that `sys.modules`
    holds, and not roots."""
    packages = {
        address: name.rpartition(".")[0]
        for address, name in modules.items()
        if any(map(str.isdigit, name.rpartition(".")[2]))
    }
    crowded = {name for name, count in Counter(packages.values()).items() if count > MAX_NUMBERED}
    return [item for item in modules.items() if packages.get(item[0]) not in crowded]


class Roots:
    """The roots of one Python process. Its properties are read once, on first use."""

    def __init__(self, objects: Objects) -> None:
        self.objects, self._memory, self._layout = objects, objects.memory, objects.layout

    def _first_thread(self, interpreter: int) -> int:
        """Return the newest thread state of an interpreter, or 0 if this is no interpreter."""
        offset = self._layout.interpreter_threads
        words = self._memory.words(interpreter + (offset or 0), 1 if offset else THREADS_WORDS)
        ours = (
            each for each in words if self._memory.word(each + THREAD_INTERPRETER) == interpreter
        )
        return next(ours, 0)

    @cached_property
    def _interpreters(self) -> list[int]:
        """The addresses of the newest interpreter and of the main one."""
        offset = self._layout.runtime_interpreter
        start = self.objects.python.runtime + (offset or 0)
        words = self._memory.words(start, 2 if offset else RUNTIME_WORDS)
        return [each for each in dict.fromkeys(words) if each and self._first_thread(each)]

    @cached_property
    def threads(self) -> list[int]:
        """The addresses of the thread states, oldest first."""
        found: dict[int, None] = {}
        for interpreter in self._interpreters:
            thread = self._first_thread(interpreter)
            while thread and thread not in found and len(found) < MAX_THREADS:
                found[thread] = None
                thread = self._memory.word(thread + THREAD_NEXT)
        return list(reversed(found))

    @cached_property
    def main_thread(self) -> int:
        """The oldest thread state that runs Python code, or 0 if there is none yet."""
        return next((each for each in self.threads if self._whole_stacks([each])[each]), 0)

    def _dicts_of(self, interpreter: int) -> Iterator[int]:
        """Yield the dicts that an interpreter's state points to."""
        words = dict.fromkeys(self._memory.words(interpreter, STATE_WORDS))
        pointers = (each for each in words if each % 16 == 0 and self._memory.mapping_at(each))
        return (each for each in pointers if self.objects.is_a(each, "dict"))

    def _is_sys_modules(self, address: int) -> bool:
        objects = self.objects
        entries = islice(objects.entries(address), FIRST_MODULES)
        return any(objects.text(k) == "sys" and objects.is_a(v, "module") for k, v in entries)

    @cached_property
    def modules(self) -> dict[int, str]:
        """The modules' names by address, in the order in which their imports ended and with
        `__main__` last. So the module that defines a global comes before those that import it."""
        found: dict[int, str] = {}
        for interpreter in self._interpreters:
            sys_modules = next(filter(self._is_sys_modules, self._dicts_of(interpreter)), 0)
            for key, module in self.objects.entries(sys_modules):
                if (name := self.objects.text(key)) and self.objects.is_a(module, "module"):
                    found.setdefault(module, name)
        named = _without_generated(found)
        return dict(sorted(named, key=lambda item: item[1] in ("__main__", "__mp_main__")))

    def module(self, name: str) -> int:
        """Return the address of a module, or 0."""
        return next((address for address, each in self.modules.items() if each == name), 0)

    def frame(self, address: int) -> PythonFrame | None:
        """Decode the frame at an address. None if it has no code object."""
        code = self._memory.word(address + self._layout.frame_code) & ~TAG_BITS
        if not self.objects.is_a(code, "code"):
            return None
        count = len(self.objects.local_names(code))
        stack = min(
            max(0, self._memory.signed(code + self._layout.code_stack_size, 4)), MAX_STACK_SLOTS
        )
        return PythonFrame(code, address + self._layout.frame_locals, count, count + stack)

    def code_frames(self, thread: int) -> Iterator[tuple[int, int]]:
        """Yield the addresses of a thread's frames and of their code objects, innermost first."""
        address = self._memory.word(thread + self._layout.thread_frame)
        if self._layout.cframe_frame is not None:
            address = self._memory.word(address + self._layout.cframe_frame)
        for _ in range(MAX_DEPTH):
            if not address:
                return
            code = self._memory.word(address + self._layout.frame_code) & ~TAG_BITS
            if self.objects.is_a(code, "code"):
                yield address, code
            address = self._memory.word(address + self._layout.frame_back)

    def _frames_of(self, thread: int) -> Iterator[PythonFrame]:
        return filter(None, (self.frame(address) for address, _ in self.code_frames(thread)))

    def _whole_stacks(self, threads: Sequence[int]) -> dict[int, list[PythonFrame]]:
        """Return each thread's frames, innermost first, as the deepest of several readings.

        A thread that makes quick calls leaves its innermost frame before that can be read. The
        chain then ends at once, or at a generator that has yielded, and lacks all the outer frames.
        """
        readings: dict[int, list[list[PythonFrame]]] = {thread: [] for thread in threads}
        for _ in range(MAX_STACK_TRIES):
            self._memory.forget()
            for thread, stacks in readings.items():
                if len(stacks) < STACK_READINGS and (stack := [*self._frames_of(thread)]):
                    stacks.append(stack)
        return {thread: max(stacks, key=len, default=[]) for thread, stacks in readings.items()}

    def running_frames(self) -> list[PythonFrame]:
        """Read every thread's frames now. The outermost come first, since they live longest."""
        stacks = self._whole_stacks(self.threads).values()
        return [frame for stack in stacks for frame in reversed(stack)]

    @cached_property
    def frames(self) -> list[PythonFrame]:
        return self.running_frames()

    def files_of(self, thread: int) -> list[str]:
        """Return the source file of each of a thread's frames, innermost first."""
        codes = (code for _, code in self.code_frames(thread))
        return [self.objects.code_text(code, self._layout.code_file) for code in codes]

    @cached_property
    def exit_callbacks(self) -> list[int]:
        """The addresses of the pointers to the callbacks that `atexit` has registered."""
        offset = self._layout.interpreter_atexit
        slots = [each + offset for each in self._interpreters] if offset else []
        if self._layout.minor >= 14:
            return [each for each in slots if self.objects.is_a(self._memory.word(each), "list")]
        counts = {slot: divmod(self._memory.word(slot + 8), 1 << 32) for slot in slots}
        return [slot for slot, (room, used) in counts.items() if 0 < used <= room and not room % 16]

    def thread_registries(self) -> Iterator[int]:
        """Yield the private globals in which the standard library lists threads, and so their
        queues. The walk defers them, since users know those objects by names of their own."""
        objects = self.objects
        for module, name in self.modules.items():
            if name.partition(".")[0] in THREADED_PACKAGES:
                entries = islice(objects.entries(objects.own_dict(module)), MAX_GLOBALS)
                yield from (v for k, v in entries if (objects.text(k) or "").startswith("_"))

    def weak_registries(self) -> Iterator[int]:
        """Yield pybind11's internals, which list every instance without keeping it alive. They are
        behind a capsule with a known name."""
        objects, word = self.objects, self._memory.word
        homes = [objects.own_dict(self.module("builtins"))]
        homes += [dict_ for each in self._interpreters for dict_ in self._dicts_of(each)]
        for home in homes:
            for key, capsule in islice(objects.entries(home), MAX_REGISTRY_NEIGHBOURS):
                if (objects.text(key) or "").startswith("__pybind11_internals"):
                    yield word(word(capsule + objects.offsets.capsule_pointer))

    def is_collector_off(self) -> bool:
        """Whether the program has disabled the cyclic GC."""
        layout = self._layout
        if layout.runtime_gc is not None:
            states = [self.objects.python.runtime + layout.runtime_gc]
        else:
            states = [each + (layout.interpreter_gc or 0) for each in self._interpreters]
        # Check the offsets: `generation0` points to `generations`.
        if layout.gc_youngest is not None:
            first = layout.gc_generations or 0
            states = [s for s in states if self._memory.word(s + layout.gc_youngest) == s + first]
        return any(self._memory.signed(state + layout.gc_enabled, 4) == 0 for state in states)


def roots_of(memory: Memory) -> Roots:
    """Return a process's roots, to read a few objects by name with no census. Raises `Unreadable`
    if it runs no Python that can be read."""
    memory.refresh()
    (libraries := Libraries(memory)).refresh()
    if not (python := find_python(memory, libraries)):
        raise Unreadable("python")
    return Roots(Objects(memory, python))
