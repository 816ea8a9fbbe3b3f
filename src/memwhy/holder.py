"""The records that say what keeps memory alive, shared by the walker, the store and the report.

A walk reads a process's heap from outside and follows pointers from its roots. A holder is the
container or variable that keeps a set of blocks reachable. The results are stored as notes: one-off
records with a topic and a body. Field names are on disk and in the JSON, so never change them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta

from memwhy.units import MAX_SIZE_BYTES

# kept: reachable from a root. lost: nothing points to the blocks. cycle: only a reference cycle
# keeps them. unsure: the walk could not tell.
State = Literal["kept", "lost", "cycle", "unsure"]
# A note with a size or a rate outside these bounds is damaged, and is skipped.
Amount = Annotated[float, Meta(ge=-MAX_SIZE_BYTES, le=MAX_SIZE_BYTES)]
Count = Annotated[int, Meta(ge=0, le=int(MAX_SIZE_BYTES))]
# In a path, this stands for each entry of a container.
ANY_ELEMENT = "[...]"
# A path that starts with this is rooted in the native stack of the thread that it goes on to name.
ON_STACK = "a local variable of "


class Trait(StrEnum):
    """A fact that a walk saw on a holder or on the path to its objects. Cures depend on these."""

    SHARED = "shared"  # bounded, but its entries have other references too
    SAME_OBJECTS = "same-objects"  # keeps the previous holder's objects, so adds no bytes
    STATIC_TABLE = "static-table"  # a native global with room for many pointers, as a cache has
    PRIVATE = "private"  # internal to the standard library or the interpreter
    QUEUE = "queue"
    CACHED_METHOD = "cached-method"  # a cache whose keys refer to `self`
    WEAK = "weak"
    OWN_KEYS = "own-keys"  # a weak mapping whose values keep its keys alive
    SMALL_VIEW = "small-view"  # a numpy array with under half of its base's elements
    TENSOR_VIEW = "tensor-view"  # a tensor with under half of its storage's bytes
    GRAD_FN = "grad-fn"
    POOLED = "pooled"  # its objects' buffers lie in a library's own pool
    COLLECTOR_OFF = "collector-off"
    PYTHON = "python"  # a Python object is on the way
    NATIVE = "native"


class TensorRole(StrEnum):
    """What a tensor on a GPU is for."""

    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER = "optimizer-state"
    ACTIVATIONS = "activations"  # kept by an autograd graph for the backward pass
    OTHER = "other"


SHARED, SAME_OBJECTS, STATIC_TABLE = Trait.SHARED, Trait.SAME_OBJECTS, Trait.STATIC_TABLE
# A trait's prefix, followed by a type's name: the cycle passes through an object of that type,
# which the GC does not track.
NO_GC = "no-gc:"
# The names of gauges (series of readings): a growing container's length, formatted with a number;
# the counts of the whole heap; and the lines at which the main thread was found.
ENTRIES_GAUGE = "entries-{}"
CENSUS_GAUGE = "census"
POSITIONS_GAUGE = "positions"
# The topic of the notes whose body is `Births`.
AGES = "ages"
# The topics of the notes whose bodies are `Walked` and `Snapshot`. See `topic_on`.
WALKED, SNAPSHOT = "holders", "snapshot"
# A new high gets a snapshot of its holders from these sizes on: for a device's tensors, and for a
# process.
LEAST_TENSOR_BYTES, LEAST_PEAK_BYTES = 1 << 20, 80 << 20


def topic_on(topic: str, device: int | None) -> str:
    """Return the name of a topic or a gauge for a CUDA device, or for the host if it is None."""
    return topic if device is None else f"{topic}-on-cuda-{device}"


@dataclass(frozen=True, kw_only=True)
class Holder:
    """A container or variable that keeps a set of blocks alive.

    `path` has names from the code, root first. If the state is `kept`, its first string names the
    container, or else the variable.
    """

    state: State
    path: tuple[str, ...] = ()
    native_path: tuple[str, ...] = ()  # the full path, if `path` omits an extension's part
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
    traits: tuple[str, ...] = ()  # `Trait` values, from which the cure is chosen
    share: float = 0  # of a finding's growth, or of the heap
    processes: tuple[str, ...] = ()

    @property
    def rate(self) -> float:
        """`bytes_per_second` for sums and ranking, where an unknown one adds nothing."""
        return self.bytes_per_second or 0.0


def with_shares(holders: Sequence[Holder]) -> tuple[Holder, ...]:
    """Set each holder's `share` of their combined growth. Shared objects count once."""
    total = sum(each.rate for each in holders if SAME_OBJECTS not in each.traits)
    return tuple(replace(each, share=round(min(1, each.rate / total), 3)) for each in holders)


@dataclass(frozen=True, kw_only=True)
class TypeGrowth:
    """A type whose objects grew in number between two counts of the heap.

    The bytes are those of the objects themselves, without what they refer to.
    """

    name: str
    count: Count
    objects_per_second: Amount
    bytes_per_second: Amount


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """The bytes that one allocation site made and one holder keeps."""

    holder: int  # an index into the note's holders
    site: int  # an index into the note's sites
    size_bytes: Count


@dataclass(frozen=True, kw_only=True)
class Walked:
    """The body of a `holders` note: the holders that grew over one interval, fastest first.

    The interval's ends are in seconds before the note was written.
    """

    began_ago_s: float
    ended_ago_s: float
    holders: tuple[Holder, ...]
    series: tuple[int | None, ...] = ()  # for each holder, the number of its `ENTRIES_GAUGE`
    allocations: tuple[Allocation, ...] = ()
    types: tuple[TypeGrowth, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Unneeded:
    """A variable that no later line reads. A `del` of it may follow `after_line`."""

    holder: int  # an index into the note's holders
    name: str
    file: str
    function: str
    last_used_line: Count
    after_line: Count
    is_after_block: bool
    freed_bytes: Count
    next_turn_lines: tuple[int, int] | None = None  # a loop's lines before it is bound again


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The holders of the memory `ago_s` before the note was written, largest first."""

    ago_s: float = 0
    size_bytes: Count
    holders: tuple[Holder, ...]
    roles: dict[str, Count] = field(default_factory=dict)  # of tensors, by `TensorRole`
    allocations: tuple[Allocation, ...] = ()
    unneeded: tuple[Unneeded, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Births:
    """The body of an `ages` note: how old each allocation site's live blocks are.

    The `span_s` before the note is cut into equal parts. For each of the note's sites, `born_bytes`
    has the live bytes that were allocated in each part, oldest first.
    """

    span_s: float
    born_bytes: tuple[tuple[Count, ...], ...]


def allocator_of(path: str) -> str | None:
    """Return the allocator's name if the shared library at `path` replaces malloc."""
    found = re.search(r"/lib(jemalloc|tcmalloc|mimalloc)[^/]*$", path)
    return found[1] if found else None
