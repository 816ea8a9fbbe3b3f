"""Names the native steps of a path: globals by their symbols, C++ objects by their vtables, and
containers by their layout. No debug information is needed."""

import os
import re
import struct
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

from memwhy.holder import ON_STACK, allocator_of
from memwhy.holders.heap import TrailNode
from memwhy.holders.paths import NATIVE, Anchor, Length, Step
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory
from memwhy.probes.code import origins, symbols
from memwhy.probes.pagemap import PAGE_BYTES

MAX_ENTRIES = 1 << 32
MAX_OWNER_BYTES = 16 << 10  # a larger block is an array, and not an object with members
# How far above a thread-local variable to search for the thread control block.
MAX_THREAD_LOCAL_BYTES = 64 << 10
THREAD_BLOCK_ALIGNMENT = 64
# A function on x86-64 may use this much below the stack pointer.
RED_ZONE_BYTES = 128
# The default `max_load_factor` of a `std::unordered_map`.
ONE_AS_FLOAT = int.from_bytes(struct.pack("<f", 1), "little")
SHARED_POINTER = "std::shared_ptr"
_ABI_TAG = re.compile(r"\[abi:\w+]")
# Matches the control block of a `std::shared_ptr`, and captures the class that it points to.
_CONTROL_BLOCK = re.compile(r"std::(?:__1::)?(?:_Sp_counted\w+|__shared_ptr_\w+)<([\w:]+)")

# Reads the header of one kind of container. Returns its length, or None if the layout does not fit.
LengthReader = Callable[[Memory, int], int | None]


def _tree(memory: Memory, header: int) -> int | None:
    """A red-black tree, whose root has the header as its parent."""
    colour, root, _, _, count = memory.words(header, 5)
    return count if not colour & 0xFFFFFFFF and root and memory.word(root + 8) == header else None


def _list(memory: Memory, header: int) -> int | None:
    """A circular list, whose first and last nodes point back to the header."""
    first, last, count = memory.words(header, 3)
    return count if memory.word(first + 8) == header == memory.word(last) else None


def _hash_table(memory: Memory, header: int) -> int | None:
    _, buckets, _, count, load_factor = memory.words(header, 5)
    return count if load_factor & 0xFFFFFFFF == ONE_AS_FLOAT and count <= buckets else None


def _swiss_table(memory: Memory, header: int) -> int | None:
    """Rust's `HashMap`, whose number of buckets is a power of two."""
    _, mask, growth_left, count = memory.words(header, 4)
    return count if mask & (mask + 1) == 0 and mask // 4 < growth_left + count <= mask else None


def _vector_bytes(memory: Memory, header: int) -> int | None:
    """A `std::vector`. The size of an element is unknown, so its length is in bytes."""
    first, last, end = memory.words(header, 3)
    return last - first if first <= last <= end <= first + 2 * (last - first) else None


def _deque_blocks(memory: Memory, header: int) -> int | None:
    """A `std::deque`. The size of an element is unknown, so its length is in blocks."""
    table, size, front, block, block_end, first, _, last_block, _, last = memory.words(header, 10)
    is_in_table = table <= first <= last < table + 8 * size and size < MAX_ENTRIES
    has_blocks = (block, last_block) == (memory.word(first), memory.word(last))
    is_deque = is_in_table and has_blocks and 0 < block <= front < block_end
    return (last - first) // 8 + 1 if is_deque else None


def _counted_array(capacity_at: int, count_at: int, memory: Memory, pointer: int) -> int | None:
    """An array that is at least half full, with its capacity and length at these offsets from its
    pointer."""
    capacity, count = memory.word(pointer + capacity_at), memory.word(pointer + count_at)
    return count if capacity // 2 <= count <= capacity < MAX_ENTRIES else None


class _ContainerLayout(NamedTuple):
    """How to recognise one kind of container."""

    name: str
    read: LengthReader
    pointers: tuple[int, ...]  # the offsets in the header of its pointers to blocks
    header_bytes: int
    counts_entries: bool = True


# The first five are libstdc++'s. Rust and C put an array's capacity and length on either side of
# its pointer.
_CONTAINERS = (
    _ContainerLayout("std::map or set", _tree, (8, 16, 24), 40),
    _ContainerLayout("std::unordered_map or set", _hash_table, (0, 16), 56),
    _ContainerLayout("std::list", _list, (0, 8), 24),
    _ContainerLayout("std::deque", _deque_blocks, (0, 16, 24, 48, 56), 80, counts_entries=False),
    _ContainerLayout("std::vector", _vector_bytes, (0,), 24, counts_entries=False),
    _ContainerLayout("hash map", _swiss_table, (0,), 32),
    _ContainerLayout("vector", partial(_counted_array, -8, 8), (0,), 8),
    _ContainerLayout("vector", partial(_counted_array, 8, 16), (0,), 8),
    _ContainerLayout("vector", partial(_counted_array, 16, 8), (0,), 8),
)
# The containers whose length is not a number of entries.
UNCOUNTED = {each.name for each in _CONTAINERS if not each.counts_entries}


def _length(read: LengthReader, memory: Memory, header: int) -> Length | None:
    count = read(memory, header)
    return None if count is None else Length(count)


class NativePaths:
    """Makes the steps for native roots and blocks, during one walk."""

    def __init__(self, memory: Memory, libraries: Libraries) -> None:
        self._memory, self._libraries = memory, libraries
        self._classes: dict[int, str] = {}
        self._containers: dict[int, Step | None] = {}

    @cached_property
    def _stack_pointers(self) -> list[int]:
        return self._memory.stack_pointers()

    def live_part(self, start: int, end: int) -> tuple[int, int]:
        """Return the part of a stack that is in use. Memory below the stack pointer is left over
        from calls that have returned."""
        pointers = (
            each - RED_ZONE_BYTES & ~7 for each in self._stack_pointers if start <= each < end
        )
        return max(start, min(pointers, default=start)), end

    def data_ranges(self, of_allocators: bool = False) -> Iterator[tuple[int, int]]:
        """Yield the ranges of the libraries' globals: either the allocators', or all the others'.

        They are apart because an allocator's globals point to free blocks in its caches, and to
        blocks that were there before.
        """
        for library in self._libraries.all:
            is_allocator = bool(allocator_of(library.path))
            if "/libmemwhy" not in library.path and is_allocator == of_allocators:
                yield from library.data

    def _is_thread_local(self, address: int) -> bool:
        """Whether an address is a thread-local variable's. On x86-64 those lie just below the
        thread control block, whose first and third words point to itself."""
        first = address - address % THREAD_BLOCK_ALIGNMENT
        blocks = range(first, first + MAX_THREAD_LOCAL_BYTES, THREAD_BLOCK_ALIGNMENT)
        return any(self._memory.word(at) == at == self._memory.word(at + 16) for at in blocks)

    def root(self, address: int, is_on_stack: bool) -> Step | None:
        """Return the first step of a path that starts with the pointer at `address`. None for
        memory of an unknown kind, whose pointers may well be stale."""
        if library := self._libraries.at(address):
            if allocator_of(library.path):
                return None
            name, start, end = library.symbol_at(address) or ("", address, address + 8)
            file = os.path.basename(library.path)
            if origins.of_binary(library.path) == origins.INTERPRETER:
                anchor = Anchor(name if name and name != "_PyRuntime" else "Python's own state")
            else:
                anchor = (
                    Anchor(_ABI_TAG.sub("", symbols.demangle(name)))
                    if name
                    else Anchor("a global", file)
                )
            return Step(
                start,
                anchor=anchor,
                maker=lambda: library.path,
                size_bytes=end - start,
                is_native=True,
            )
        if is_on_stack:
            mapping = self._memory.mapping_at(address)
            thread = "the main thread" if mapping and mapping.path == "[stack]" else "a thread"
            anchor = Anchor(ON_STACK + thread)
            return Step(address, anchor=anchor, is_native=True, trait="stack")
        if self._is_thread_local(address):
            return Step(address, anchor=Anchor("a thread-local variable"), is_native=True)
        return None

    def _class_of(self, vtable: int) -> str:
        """Return the C++ class that has this vtable, or NATIVE. The word before a vtable leads to
        the class's mangled name, even in a stripped file."""
        if vtable not in self._classes:
            self._classes[vtable], memory = NATIVE, self._memory
            info = memory.word(vtable - 8)
            name_at = memory.word(info + 8) if self._libraries.at(info) else 0
            name = memory.c_string(name_at).lstrip("*") if self._libraries.at(name_at) else ""
            if (found := symbols.demangle(f"_ZTS{name}")).startswith("typeinfo name for "):
                found = found.removeprefix("typeinfo name for ")
                counted = _CONTROL_BLOCK.match(found)
                self._classes[vtable] = f"{SHARED_POINTER}<{counted[1]}>" if counted else found
        return self._classes[vtable]

    def step(self, node: TrailNode) -> Step:
        """Return the step for a native block, with its class if it begins with a vtable."""
        vtable = self._memory.word(node.address)
        mapping = self._memory.mapping_at(vtable) if vtable % 8 == 0 else None
        if mapping and mapping.is_private_file and (name := self._class_of(vtable)) != NATIVE:
            return Step(node.address, type=name, maker=lambda: mapping.path, is_native=True)
        return Step(node.address, is_native=True)

    def _container(self, pointer: int) -> Step | None:
        for name, read, offsets, header_bytes, _ in _CONTAINERS:
            for header in (pointer - offset for offset in offsets):
                if (count := read(self._memory, header)) and count < MAX_ENTRIES * PAGE_BYTES:
                    return Step(
                        header,
                        type=name,
                        entries=count,
                        read_length=partial(_length, read, self._memory, header),
                        size_bytes=header_bytes,
                        is_native=True,
                    )
        return None

    def container_at(self, pointer: int) -> Step | None:
        """Return the container, if any, whose header includes the pointer at this address."""
        if pointer not in self._containers:
            self._containers[pointer] = self._container(pointer)
        return self._containers[pointer]

    def container_between(self, owner: TrailNode, node: TrailNode) -> Step | None:
        """Return the container inside `owner`, if any, that points to `node`."""
        if owner.size_bytes > MAX_OWNER_BYTES:
            return None
        words = self._memory.words(owner.address, owner.size_bytes // 8)
        places = (i for i, word in enumerate(words) if 0 <= word - node.address < node.size_bytes)
        place = next(places, None)
        return None if place is None else self.container_at(owner.address + 8 * place)
