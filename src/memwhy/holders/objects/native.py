"""Names for native roots and blocks: symbols, classes, and containers known by their layout."""

import os
import re
import struct
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

from memwhy.holder import allocator_of
from memwhy.holders.heap import Node
from memwhy.holders.paths import NATIVE, Anchor, Length, Step
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory
from memwhy.probes.code import origins, symbols
from memwhy.probes.pagemap import PAGE_BYTES

MAX_ENTRIES = 1 << 32
MAX_OWNER_BYTES = 16 << 10  # a larger block is an array, and no object with members
MAX_THREAD_LOCAL_BYTES = 64 << 10
THREAD_BLOCK_ALIGNMENT = 64
RED_ZONE_BYTES = 128
ONE_AS_FLOAT = int.from_bytes(struct.pack("<f", 1), "little")
SHARED_POINTER = "std::shared_ptr"
_ABI_TAG = re.compile(r"\[abi:\w+]")
_COUNTED = re.compile(r"std::(?:__1::)?(?:_Sp_counted\w+|__shared_ptr_\w+)<([\w:]+)")

# Each reads the header of one kind of container, and returns its length if it is one.
Probe = Callable[[Memory, int], int | None]


def _tree(memory: Memory, header: int) -> int | None:
    colour, root, _, _, count = memory.words(header, 5)
    return count if not colour & 0xFFFFFFFF and root and memory.word(root + 8) == header else None


def _list(memory: Memory, header: int) -> int | None:
    first, last, count = memory.words(header, 3)
    return count if memory.word(first + 8) == header == memory.word(last) else None


def _hash_table(memory: Memory, header: int) -> int | None:
    _, buckets, _, count, load_factor = memory.words(header, 5)
    return count if load_factor & 0xFFFFFFFF == ONE_AS_FLOAT and count <= buckets else None


def _swiss_table(memory: Memory, header: int) -> int | None:
    _, mask, room, count = memory.words(header, 4)
    return count if mask & (mask + 1) == 0 and mask // 4 < room + count <= mask else None


def _vector_bytes(memory: Memory, header: int) -> int | None:
    first, last, end = memory.words(header, 3)
    return last - first if first <= last <= end <= first + 2 * (last - first) else None


def _deque_blocks(memory: Memory, header: int) -> int | None:
    table, size, front, block, block_end, first, _, last_block, _, last = memory.words(header, 10)
    is_in_table = table <= first <= last < table + 8 * size and size < MAX_ENTRIES
    has_blocks = (block, last_block) == (memory.word(first), memory.word(last))
    is_deque = is_in_table and has_blocks and 0 < block <= front < block_end
    return (last - first) // 8 + 1 if is_deque else None


def _counted_array(room_at: int, count_at: int, memory: Memory, pointer: int) -> int | None:
    room, count = memory.word(pointer + room_at), memory.word(pointer + count_at)
    return count if room // 2 <= count <= room < MAX_ENTRIES else None


class _Layout(NamedTuple):
    name: str
    probe: Probe
    pointers: tuple[int, ...]  # how far into the header its pointers stand
    header_bytes: int
    counts_entries: bool = True


# The first five are libstdc++'s. Rust and C put an array's room and length on either side.
_CONTAINERS = (
    _Layout("std::map or set", _tree, (8, 16, 24), 40),
    _Layout("std::unordered_map or set", _hash_table, (0, 16), 56),
    _Layout("std::list", _list, (0, 8), 24),
    _Layout("std::deque", _deque_blocks, (0, 16, 24, 48, 56), 80, counts_entries=False),
    _Layout("std::vector", _vector_bytes, (0,), 24, counts_entries=False),
    _Layout("hash map", _swiss_table, (0,), 32),
    _Layout("vector", partial(_counted_array, -8, 8), (0,), 8),
    _Layout("vector", partial(_counted_array, 8, 16), (0,), 8),
    _Layout("vector", partial(_counted_array, 16, 8), (0,), 8),
)
UNCOUNTED = {each.name for each in _CONTAINERS if not each.counts_entries}


def _length(probe: Probe, memory: Memory, header: int) -> Length | None:
    count = probe(memory, header)
    return None if count is None else Length(count)


class NativePaths:
    def __init__(self, memory: Memory, libraries: Libraries) -> None:
        self._memory, self._libraries = memory, libraries
        self._classes: dict[int, str] = {}
        self._containers: dict[int, Step | None] = {}

    @cached_property
    def _stack_pointers(self) -> list[int]:
        return self._memory.stack_pointers()

    def live_part(self, start: int, end: int) -> tuple[int, int]:
        """Of a stack: what lies below its pointer is left from calls that have returned."""
        pointers = (
            each - RED_ZONE_BYTES & ~7 for each in self._stack_pointers if start <= each < end
        )
        return max(start, min(pointers, default=start)), end

    def data_ranges(self, of_allocators: bool = False) -> Iterator[tuple[int, int]]:
        """An allocator's globals point to the free blocks in its caches, and to former ones."""
        for library in self._libraries.all:
            is_allocator = bool(allocator_of(library.path))
            if "/libmemwhy" not in library.path and is_allocator == of_allocators:
                yield from library.data

    def _is_thread_local(self, address: int) -> bool:
        """On x86-64 a thread's variables lie just below a block that points to itself, twice."""
        first = address - address % THREAD_BLOCK_ALIGNMENT
        blocks = range(first, first + MAX_THREAD_LOCAL_BYTES, THREAD_BLOCK_ALIGNMENT)
        return any(self._memory.word(at) == at == self._memory.word(at + 16) for at in blocks)

    def root(self, address: int, is_on_stack: bool) -> Step | None:
        """None for memory of an unknown kind, whose pointers may well be stale."""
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
            anchor = Anchor(f"a local variable of {thread}")
            return Step(address, anchor=anchor, is_native=True, trait="stack")
        if self._is_thread_local(address):
            return Step(address, anchor=Anchor("a thread-local variable"), is_native=True)
        return None

    def _class_of(self, table: int) -> str:
        """A C++ vtable has its class's mangled name behind it, even in a stripped file."""
        if table not in self._classes:
            self._classes[table], memory = NATIVE, self._memory
            info = memory.word(table - 8)
            name_at = memory.word(info + 8) if self._libraries.at(info) else 0
            name = memory.c_string(name_at).lstrip("*") if self._libraries.at(name_at) else ""
            if (found := symbols.demangle(f"_ZTS{name}")).startswith("typeinfo name for "):
                found = found.removeprefix("typeinfo name for ")
                counted = _COUNTED.match(found)
                self._classes[table] = f"{SHARED_POINTER}<{counted[1]}>" if counted else found
        return self._classes[table]

    def step(self, node: Node) -> Step:
        table = self._memory.word(node.address)
        mapping = self._memory.mapping_at(table) if table % 8 == 0 else None
        if mapping and mapping.is_private_file and (name := self._class_of(table)) != NATIVE:
            return Step(node.address, type=name, maker=lambda: mapping.path, is_native=True)
        return Step(node.address, is_native=True)

    def _container(self, pointer: int) -> Step | None:
        for name, probe, offsets, header_bytes, _ in _CONTAINERS:
            for header in (pointer - offset for offset in offsets):
                if (count := probe(self._memory, header)) and count < MAX_ENTRIES * PAGE_BYTES:
                    return Step(
                        header,
                        type=name,
                        entries=count,
                        read_length=partial(_length, probe, self._memory, header),
                        size_bytes=header_bytes,
                        is_native=True,
                    )
        return None

    def container_at(self, pointer: int) -> Step | None:
        """The container, if any, whose header has the pointer at this address."""
        if pointer not in self._containers:
            self._containers[pointer] = self._container(pointer)
        return self._containers[pointer]

    def container_between(self, owner: Node, node: Node) -> Step | None:
        words = self._memory.words(
            owner.address, owner.size_bytes // 8 * (owner.size_bytes <= MAX_OWNER_BYTES)
        )
        places = (i for i, word in enumerate(words) if 0 <= word - node.address < node.size_bytes)
        place = next(places, None)
        return None if place is None else self.container_at(owner.address + 8 * place)
