"""What keeps memory, from the walker to the report. The field names are on disk and in the JSON."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta

from memwhy.units import MAX_SIZE_BYTES

State = Literal["kept", "lost", "cycle", "unsure"]
# A note with a size or a rate outside these bounds is damaged, and is skipped.
Amount = Annotated[float, Meta(ge=-MAX_SIZE_BYTES, le=MAX_SIZE_BYTES)]
Count = Annotated[int, Meta(ge=0, le=int(MAX_SIZE_BYTES))]


class Trait(StrEnum):
    """What a walk saw of a holder, or on the way to what it keeps."""

    SHARED = "shared"  # it has a capacity, and its entries have other references too
    SAME_OBJECTS = "same-objects"  # as the holder before it keeps, so it adds no bytes
    STATIC_TABLE = "static-table"  # a native global with room for many pointers, as a cache has
    PRIVATE = "private"  # the standard library or the interpreter made it, for its own use
    QUEUE = "queue"
    CACHED_METHOD = "cached-method"  # its keys hold `self`
    WEAK = "weak"
    OWN_KEYS = "own-keys"  # it is weak, but its values keep its keys alive
    SMALL_VIEW = "small-view"  # a numpy array with under half of its base's elements
    TENSOR_VIEW = "tensor-view"  # a tensor with under half of its storage's bytes
    GRAD_FN = "grad-fn"
    POOLED = "pooled"  # its objects' buffers lie in a library's own pool
    COLLECTOR_OFF = "collector-off"
    PYTHON = "python"  # a Python object is on the way
    NATIVE = "native"


class Role(StrEnum):
    """What a tensor on a GPU is for."""

    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer-state"
    ACTIVATIONS = "activations"  # that an autograd graph keeps for the backward pass
    OTHER = "other"


SHARED, SAME_OBJECTS, STATIC_TABLE = Trait.SHARED, Trait.SAME_OBJECTS, Trait.STATIC_TABLE
# With a type's name after it, the trait of a cycle through an object that the collector ignores.
NO_GC = "no-gc:"
# A growing container's length is recorded under this name, with a number.
ENTRIES_GAUGE = "entries-{}"
CENSUS_GAUGE = "census"
POSITIONS_GAUGE = "positions"
# The topic of the notes whose body is `Births`.
AGES = "ages"
# The topics of the notes whose bodies are `Walked` and `Snapshot`. See `topic_on`.
WALKED, SNAPSHOT = "holders", "snapshot"
# From these sizes on, a new high gets a snapshot: of tensors on a device, and of a process.
LEAST_TENSOR_BYTES, LEAST_PEAK_BYTES = 1 << 20, 80 << 20


def topic_on(topic: str, device: int | None) -> str:
    """What is said of a CUDA device has a topic, or a gauge, of its own. None is the host."""
    return topic if device is None else f"{topic}-on-cuda-{device}"


@dataclass(frozen=True, kw_only=True)
class Holder:
    """What points to a set of blocks. The path is names from the code, root first.

    If they are `kept`, the path's first string names the container, or else the variable.
    """

    state: State
    path: tuple[str, ...] = ()
    native_path: tuple[str, ...] = ()  # the whole way, where `path` leaves out an extension's part
    container_type: str | None = None
    entries: Count | None = None
    entries_per_second: Amount | None = None
    has_removals: bool | None = None  # None if the container was not watched
    capacity: int | None = None
    is_capacity_inferred: bool = False  # from the name of an integer beside the container
    object_type: str | None = None
    block_bytes: Count | None = None
    package: str | None = None
    allocated_at: str | None = None  # the file and line that allocated most of what it gained
    retained_bytes: Count | None = None
    bytes_per_second: Amount | None = None
    types: tuple[str, ...] = ()  # of every object from the root on, each with its module
    traits: tuple[str, ...] = ()  # what else the walk saw that bears on the cure
    share: float = 0  # of a finding's growth, or of the heap
    processes: tuple[str, ...] = ()

    @property
    def rate(self) -> float:
        """`bytes_per_second` for sums and ranking, where an unknown one adds nothing."""
        return self.bytes_per_second or 0.0


def with_shares(holders: Sequence[Holder]) -> tuple[Holder, ...]:
    """Each with its share of what they gain together, in which every object counts once."""
    total = sum(each.rate for each in holders if SAME_OBJECTS not in each.traits)
    return tuple(replace(each, share=round(min(1, each.rate / total), 3)) for each in holders)


@dataclass(frozen=True, kw_only=True)
class TypeGrowth:
    """A type that gained objects from census to census. Its bytes are the objects' own."""

    name: str
    count: Count
    objects_per_second: Amount
    bytes_per_second: Amount


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """Of the bytes that one site has allocated, those that one holder keeps."""

    holder: int  # a place among the note's holders
    site: int  # and among its sites
    size_bytes: Count


@dataclass(frozen=True, kw_only=True)
class Walked:
    """The body of a `holders` note: what grew in one span, which began and ended so long before
    the note was written. Fastest first."""

    began_ago_s: float
    ended_ago_s: float
    holders: tuple[Holder, ...]
    series: tuple[int | None, ...] = ()  # for each holder, the number of its `ENTRIES_GAUGE`
    allocations: tuple[Allocation, ...] = ()
    types: tuple[TypeGrowth, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Unneeded:
    """A variable that no later line reads. A `del` of it may follow `after_line`."""

    holder: int  # a place among the note's holders
    name: str
    file: str
    function: str
    last_used_line: Count
    after_line: Count
    is_after_block: bool
    freed_bytes: Count
    next_turn_lines: tuple[int, int] | None = None  # of a loop, until it is bound again


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """Who held the memory at one moment, so long before the note was written. Largest first."""

    ago_s: float = 0
    size_bytes: Count
    holders: tuple[Holder, ...]
    roles: dict[str, Count] = field(default_factory=dict)  # of tensors, by `Role`
    allocations: tuple[Allocation, ...] = ()
    unneeded: tuple[Unneeded, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Births:
    """The body of an `ages` note. For each of the note's sites, the live bytes that were born in
    each of several equal parts of the span before it, oldest first."""

    span_s: float
    born_bytes: tuple[tuple[Count, ...], ...]


def allocator_of(path: str) -> str | None:
    """The name of the allocator that a shared library is, if it is one that replaces malloc."""
    found = re.search(r"/lib(jemalloc|tcmalloc|mimalloc)[^/]*$", path)
    return found[1] if found else None
