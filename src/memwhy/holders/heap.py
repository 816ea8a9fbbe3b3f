"""One census of a process's blocks, and one walk over them. The loops are in scan/, in C."""

import ctypes
import functools
import importlib.resources
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, byref, c_double, c_int, c_int64, c_size_t, c_uint64, c_void_p
from enum import IntEnum
from typing import Any, NamedTuple

from memwhy.holders.libraries import Libraries
from memwhy.holders.memory import Memory, Unreadable
from memwhy.probes.pagemap import PAGE_BYTES
from memwhy.probes.smaps import LEAST_STACK_BYTES, MAX_GUARD_BYTES

# Each of these follows its twin in scan/.
MAX_STEPS = 64
NO_ROOT, CYCLE = 0, 1
_FAILURES = {-1: "too-large", -2: "torn", -3: "gone"}
Region = IntEnum("Region", "HEAP ANONYMOUS STACK DATA", start=0)
Kind = IntEnum("Kind", "FREE OPAQUE RAW OBJECT", start=0)
Strength = IntEnum("Strength", "STRONG NATIVE INTERIOR", start=0)
Form = IntEnum("Form", "PLAIN LEAF TEXT LIST DICT SET DEQUE WEAK BUFFER NDARRAY CLASS", start=0)


class Shape(ctypes.Structure):
    """What the instances of a Python type look like, and how many the census found."""

    _fields_ = tuple(
        (name, c_int64)
        for name in (
            *("address", "shared_keys", "form", "prefix_bytes", "basic_bytes", "item_bytes"),
            *("weak_offset", "dict_offset", "values_offset", "inline_offset", "buffer_offset"),
            *("is_open_ended", "is_listed", "count", "bytes"),
        )
    )


class Totals(ctypes.Structure):
    _fields_ = tuple(
        (name, c_uint64)
        for name in ("blocks", "live_bytes", "free_bytes", "opaque_bytes", "swapped_pages")
    )


_Describe = ctypes.CFUNCTYPE(None, POINTER(Shape))


class _Settings(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("memory", "pagemap", "budget", "type_type", "minor")),
        ("describe", _Describe),
    )


class Sample(NamedTuple):
    address: int
    size_bytes: int
    weight_bytes: int


class Node(NamedTuple):
    address: int  # of the object in the block, if there is one
    size_bytes: int
    kind: int


class Trail(NamedTuple):
    """Root first. `root` is a module, the address of a word that points, NO_ROOT or CYCLE."""

    root: int
    nodes: tuple[Node, ...]


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        scan = ctypes.CDLL(str(importlib.resources.files("memwhy") / "libholders-scan.so"))
    except OSError:
        raise Unreadable("not-built") from None
    scan.walk_open.restype, scan.walk_totals.restype = c_void_p, POINTER(Totals)
    scan.walk_types.restype = scan.walk_listed.restype = c_size_t
    return scan


def _array(values: Sequence[int]) -> Any:
    return (c_uint64 * len(values))(*values)


def _triples(array: Any, count: int) -> Iterable[tuple[int, int, int]]:
    values = array[: 3 * count]
    return zip(values[::3], values[1::3], values[2::3], strict=True)


def regions(memory: Memory, libraries: Libraries) -> list[tuple[int, int, Region]]:
    """The mappings that are safe to read, in order. A library's zeroed globals are anonymous
    memory, which the kernel lists as one with whatever was mapped next to it."""
    heap = memory.main_heap()
    found = [(*heap, Region.HEAP)] if heap else []
    data_ends = sorted(-(-each.end // PAGE_BYTES) * PAGE_BYTES for each in libraries.all)
    guard_end = file_end = 0
    for mapping in memory.mappings:
        start, end = mapping.start, mapping.end
        if mapping.permissions[0] != "r":
            guard_end = end if end - start <= MAX_GUARD_BYTES else 0
        elif mapping.is_private_file:
            found.append((start, end, Region.DATA))
            file_end = end
        elif heap and mapping.path == "[heap]":
            found.append((start, min(end, heap[0]), Region.DATA))
        elif mapping.is_anonymous and mapping.permissions[1] == "w":
            ends = (each for each in data_ends if start < each <= end) if start == file_end else ()
            data_end = max(ends, default=start)
            has_guard = start == guard_end and end - start >= LEAST_STACK_BYTES
            kind = Region.STACK if has_guard or mapping.path == "[stack]" else Region.ANONYMOUS
            # madvise splits a mapping, as numpy's does just after the header of each large block.
            if kind == Region.ANONYMOUS and found and found[-1][1:] == (data_end, kind):
                data_end = start = found.pop()[0]
            found += [(start, data_end, Region.DATA), (data_end, end, kind)]
    return sorted(each for each in found if each[0] < each[1])


class Heap:
    """After the census comes `want`, then roots and `spread` in turn, then `trail`."""

    def __init__(
        self,
        memory: Memory,
        budget_bytes: int,
        type_type: int = 0,
        minor: int = 0,
        describe: Callable[[Shape], None] = lambda _: None,
    ) -> None:
        self._scan = _library()
        self._error: BaseException | None = None

        def on_new_type(shape: Any) -> None:
            try:
                describe(shape.contents)
            except BaseException as error:  # it cannot pass through C
                self._error = error

        self._settings = _Settings(
            memory.fd, memory.pagemap_fd, budget_bytes, type_type, minor, _Describe(on_new_type)
        )
        self._walk = c_void_p(self._scan.walk_open(byref(self._settings)))
        if not self._walk:
            raise Unreadable("too-large")

    def _call(self, function: Any, *arguments: object) -> int:
        result: int = function(self._walk, *arguments)
        if self._error:
            raise self._error
        if result < 0:
            raise Unreadable(_FAILURES[result])
        return result

    def rest(self) -> None:
        """Keep only what a later census needs, to tell which blocks are new."""
        self._scan.walk_rest(self._walk)

    def close(self) -> None:
        if self._walk:
            self._scan.walk_close(self._walk)
            self._walk = c_void_p()

    def count(self, regions: Sequence[tuple[int, int, Region]], fastbins: Sequence[int]) -> None:
        """The census. `fastbins` has the address of each arena's array of them."""
        flat = _array([value for region in regions for value in region])
        self._call(self._scan.walk_count, flat, c_size_t(len(regions)))
        self._call(self._scan.walk_free_cached, _array(fastbins), c_size_t(len(fastbins)))

    @property
    def totals(self) -> Totals:
        return Totals.from_buffer_copy(self._scan.walk_totals(self._walk).contents)

    def shapes(self) -> list[Shape]:
        shapes = POINTER(Shape)()
        count = self._scan.walk_types(self._walk, byref(shapes))
        return [Shape.from_buffer_copy(shapes[index]) for index in range(count)]

    def listed(self) -> list[int]:
        objects = POINTER(c_uint64)()
        count = self._scan.walk_listed(self._walk, byref(objects))
        return list(objects[:count]) if count else []

    def sample(self, count: int, since: "Heap | None", with_opaque: bool = False) -> list[Sample]:
        """Of the bytes that have come into use since an earlier census, or else of all."""
        samples, priorities = (c_uint64 * (3 * count))(), (c_double * count)()
        earlier = since._walk if since else None
        self._scan.walk_sample(
            self._walk, earlier, samples, priorities, c_size_t(count), with_opaque
        )
        return sorted(Sample(*each) for each in _triples(samples, count) if each[2])

    def want(self, addresses: Sequence[int]) -> None:
        self._call(self._scan.walk_want, _array(addresses), c_size_t(len(addresses)))

    def add_modules(self, modules: Sequence[int]) -> None:
        self._call(self._scan.walk_add_modules, _array(modules), c_size_t(len(modules)))

    def add_roots(self, start: int, end: int, are_objects: bool = False) -> None:
        self._call(self._scan.walk_add_roots, c_uint64(start), c_uint64(end), c_int(are_objects))

    def add_opaque_roots(self) -> None:
        self._call(self._scan.walk_add_opaque_roots)

    def ignore(self, address: int) -> None:
        self._call(self._scan.walk_ignore, c_uint64(address))

    def put_off(self, address: int) -> None:
        """The object's pointers wait for `take_up`, so other ways to what it keeps come first."""
        self._call(self._scan.walk_put_off, c_uint64(address))

    def take_up(self, address: int) -> None:
        self._call(self._scan.walk_take_up, c_uint64(address))

    def spread(self, weakest: Strength) -> int:
        """Returns how many of the wanted blocks are not reached yet."""
        return self._call(self._scan.walk_spread, c_int(weakest))

    def catch_up(self, weakest: Strength) -> int:
        """Reads again where the heap was changing, and returns what `spread` does."""
        return self._call(self._scan.walk_catch_up, c_int(weakest))

    def sweep(self) -> None:
        self._call(self._scan.walk_sweep)

    def add_roots_again(self, start: int, end: int) -> None:
        self._call(self._scan.walk_add_roots_again, c_uint64(start), c_uint64(end))

    def count_strays(self) -> int:
        """Of the blocks that are not reached, those that free or new memory points to."""
        return self._call(self._scan.walk_count_strays)

    def has_reached(self, address: int) -> bool:
        return bool(self._call(self._scan.walk_has_reached, c_uint64(address)))

    def explain_objects(self) -> None:
        self._call(self._scan.walk_explain_objects)

    def is_explained(self, address: int) -> bool:
        """Whether `explain_objects` found a pointer for each of this object's references."""
        return bool(self._call(self._scan.walk_is_explained, c_uint64(address)))

    def sort_orphans(self) -> None:
        self._call(self._scan.walk_sort_orphans)

    def trail(self, address: int) -> Trail | None:
        """None if the block is free."""
        root, steps = c_uint64(), (c_uint64 * (3 * MAX_STEPS))()
        count = self._call(self._scan.walk_path, c_uint64(address), byref(root), steps)
        nodes = tuple(Node(*each) for each in _triples(steps, count))
        return Trail(root.value, nodes) if nodes else None
