"""Counts a Go program's goroutines, by the `go` statement that made them and where they wait.

The runtime lists them in `allgs`. The layout of each `g` comes from the program's own type data.
The program is not stopped, so a goroutine that has just moved may be counted without its stack.
"""

import struct
from collections import defaultdict
from typing import Self

from memwhy.probes.code import origins
from memwhy.probes.runtimes.go.program import GoProgram, words_in
from memwhy.probes.runtimes.probe import MemoryReader, Profile, RuntimeFrame, Stack

KIND = "goroutine"
# Beyond MAX_READ goroutines, a sample is read. A list longer than MAX_LISTED is a misreading.
MAX_READ, MAX_LISTED = 4096, 1 << 25
MAX_DEPTH, MAX_STACKS_WALKED = 48, 128
_GOLDEN_RATIO = 0.6180339887498949  # its multiples do not alias with any period in the list
_WAITING, _SCAN_BIT = 4, 0x1000
_LIVE = (1, 2, 3, _WAITING, 8, 9, 10)  # the others are unused, dead, or kept for C's threads
_NEEDED = ("stack", "sched", "syscallsp", "atomicstatus", "goid", "gopc")


def _without_wrappers(
    frames: list[RuntimeFrame], go: tuple[RuntimeFrame, ...]
) -> list[RuntimeFrame]:
    """Drop `goexit`, and the wrapper that the compiler generates on the line of a `go f(x)`."""
    frames = [each for each in frames if each.function != "runtime.goexit"]
    is_wrapped = len(frames) > 1 and bool(go) and frames[-1][1:3] == go[0][1:3]
    is_wrapped = is_wrapped and not (frames[-2].function or "").startswith("runtime.")
    return frames[:-1] if is_wrapped else frames


class Goroutines:
    """Reads `allgs`, the slice at `list_address`. `fields` are the offsets in a `g`, by name."""

    def __init__(self, program: GoProgram, fields: dict[str, int], list_address: int) -> None:
        self._program, self._list_address = program, list_address
        # `sched` starts with the stack pointer and the program counter, and ends with the frame
        # pointer.
        sched, frame_pointer = fields["sched"], fields["syscallsp"] - 8
        status, go = fields["atomicstatus"], fields["gopc"]
        self._g = struct.Struct(
            f"<QQ{sched - 16}xQQ{frame_pointer - sched - 16}xQ{status - frame_pointer - 8}xI"
            f"{go - status - 4}xQ"
        )

    @classmethod
    def find(cls, program: GoProgram, memory: MemoryReader) -> Self | None:
        """Locate `allgs`: the slice whose first element is goroutine 1, which points to itself."""
        fields = program.struct_with_field(memory, "atomicstatus")
        offsets = [fields.get(name, -1) for name in _NEEDED]
        if offsets[0] or offsets != sorted(set(offsets)):
            return None
        words = words_in(memory, program.variables)
        for index in range(len(words) - 2):
            if 1 < words[index + 1] <= words[index + 2] < MAX_LISTED < words[index]:
                first = memory.word(words[index])
                is_g = first and memory.word(first + fields["sched"] + 16) == first
                if is_g and memory.word(first + fields["goid"]) == 1:
                    return cls(program, fields, program.variables.start + 8 * index)
        return None

    def _unwind(
        self, memory: MemoryReader, pc: int, pointer: int, stack: range
    ) -> list[RuntimeFrame]:
        """Unwind a parked goroutine by its frame pointers, innermost frame first."""
        frames = [*self._program.frames_before(memory, pc)]
        while pointer in stack and len(frames) < MAX_DEPTH:
            outer, return_address = memory.words(pointer, 2)
            frames += self._program.frames_before(memory, return_address)
            pointer = outer if outer > pointer else 0
        return frames

    def _addresses(self, memory: MemoryReader) -> tuple[list[int], float]:
        """Return the addresses of the goroutines to read, and how many each one stands for."""
        start, count = memory.words(self._list_address, 2)
        if count <= MAX_READ:
            return sorted(memory.words(start, count)), 1
        # The same indexes are sampled each time, so that the estimate does not jitter. Neighbours
        # share pages, so they are taken in runs.
        runs, run = range(min(count, MAX_LISTED) // 16), 16
        share = MAX_READ / count
        chosen = (each for each in runs if each * _GOLDEN_RATIO % 1 < share)
        found = [
            address for each in chosen for address in memory.words(start + 8 * run * each, run)
        ]
        return sorted(found), count / max(1, len(found))

    def read(self, memory: MemoryReader) -> Profile:
        """Return the count and the stack bytes of the goroutines, by stack. Each stack has the
        frames where they wait, if they do, and then their `go` statement."""
        addresses, weight = self._addresses(memory)
        groups = defaultdict(list)
        for address in addresses:
            low, high, sp, pc, pointer, status, go = self._g.unpack(
                memory.read(address, self._g.size)
            )
            if (status := status & ~_SCAN_BIT) in _LIVE and low < high:
                # Goroutines that wait at the same pc and stack depth are taken to have the same
                # stack.
                place = (pc, high - sp) if status == _WAITING else (0, 0)
                groups[go, *place].append((pointer, range(low, high)))
        profile: Profile = {}
        ranked = sorted(groups.items(), key=lambda item: len(item[1]), reverse=True)
        for rank, ((go, pc, _), alike) in enumerate(ranked):
            made = self._program.frames_before(memory, go)[:1]
            if not made or _is_system_goroutine(made[0]):
                continue
            is_walked = pc and rank < MAX_STACKS_WALKED
            waits = self._unwind(memory, pc, *alike[0]) if is_walked else []
            stack = Stack(KIND, (*_without_wrappers(waits, made), *made))
            count, size_bytes = profile.get(stack, (0, 0))
            size_bytes += weight * sum(each.stop - each.start for _, each in alike)
            profile[stack] = count + weight * len(alike), size_bytes
        return profile


def _is_system_goroutine(go: RuntimeFrame) -> bool:
    """True if the runtime started it, like a GC worker. `runtime.NumGoroutine` omits those too."""
    return go.origin == origins.STANDARD and (go.function or "").startswith("runtime.")
