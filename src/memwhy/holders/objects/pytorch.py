"""Decodes PyTorch's tensors: their autograd graphs, their storages on a GPU, and their roles.

PyTorch's fields move from release to release, so each is found by what it points to or by its
consistency with the others. If a field is not found, nothing is reported about it.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from memwhy.holder import TensorRole, Trait
from memwhy.holders.objects.device_counters import PYTORCH_LIBRARY
from memwhy.holders.objects.python.types import Type
from memwhy.holders.paths import Step
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory

TENSOR_IMPL, STORAGE_IMPL = "c10::TensorImpl", "c10::StorageImpl"
# How much of a `TensorImpl`, an `AutogradMeta` and a `StorageImpl` is searched.
TENSOR_WORDS, META_WORDS, STORAGE_BYTES = 28, 12, 96
# The allocator rounds each request up to a multiple of this.
BLOCK_GRAIN_BYTES = 512
# `SizesAndStrides` is a count, then room for this many sizes and as many strides. The offset into
# the storage, the number of elements and the type follow it.
INLINE_DIMENSIONS = 5
# The size of an element, indexed by `c10::ScalarType`.
_ELEMENT_BYTES = (1, 1, 2, 4, 8, 2, 4, 8, 4, 8, 16, 1, 1, 1, 4, 2)
_META = re.compile(r"torch::autograd::(AutogradMeta|DifferentiableViewMeta)$")
_NODE = re.compile(r"torch::autograd::.*(Backward\d*|PyNode|CopySlices|CppNode<.*>)$")


class Storage(NamedTuple):
    """The device memory behind one or more tensors."""

    device: int
    data: int  # its address on the device
    size_bytes: int


class Storages:
    """Reads each `StorageImpl` whose bytes are from PyTorch's CUDA allocator."""

    def __init__(self, memory: Memory, libraries: Libraries) -> None:
        self._memory = memory
        self._allocator = [(x.first.start, x.end) for x in libraries.named(PYTORCH_LIBRARY)]
        self.vtables = libraries.vtables("/libc10", ["_ZTVN3c1011StorageImplE"])

    def read(self, address: int) -> Storage | None:
        """Return the storage at a host address, or None if it is no `StorageImpl` on a GPU.

        Its `DataPtr` has the data, a deleter, the data again and the device. The size follows.
        """
        words = self._memory.words(address, STORAGE_BYTES // 8)
        for at in range(1, len(words) - 4) if words[0] in self.vtables else ():
            data, deleter, context, device, size_bytes = words[at : at + 5]
            if 0 < data == context and any(a <= deleter < b for a, b in self._allocator):
                index = int.from_bytes(bytes([device >> 8 & 0xFF]), signed=True)
                size_bytes += -size_bytes % BLOCK_GRAIN_BYTES
                return Storage(max(0, index), data, size_bytes) if size_bytes < 1 << 48 else None
        return None


def is_optimizer(kind: Type) -> bool:
    return any(base.c_name == "Optimizer" for base in kind.bases)


def role_of(steps: Sequence[Step]) -> TensorRole:
    """Return what the storage at the end of a path is for, judging by the steps to it."""
    last = max((at for at, step in enumerate(steps) if not step.is_native), default=0)
    inside = [step.type for step in steps[last:]]
    if any(map(_NODE.match, inside)):
        return TensorRole.ACTIVATIONS
    if steps and steps[last].full_type == "torch.nn.parameter.Parameter":
        return TensorRole.GRADIENTS if any(map(_META.match, inside)) else TensorRole.PARAMETERS
    has_optimizer = any(step.module.startswith("torch.optim.") for step in steps)
    return TensorRole.OPTIMIZER if has_optimizer else TensorRole.OTHER


class TensorInspector:
    """Detects the two common ways in which a tensor keeps more than its own data."""

    def __init__(self, memory: Memory, class_at: Callable[[int], str]) -> None:
        """`class_at` names the C++ class of the object at an address."""
        self._memory, self._class_at = memory, class_at

    def _words(self, address: int, count: int) -> list[int]:
        return [self._memory.word(address + 8 * index) for index in range(count)]

    def _members(self, address: int, count: int, class_: re.Pattern[str]) -> Iterator[int]:
        """Yield the pointers among an object's first `count` words whose targets match a class."""
        return (each for each in self._words(address, count) if class_.match(self._class_at(each)))

    def _has_grad_fn(self, tensor: int) -> bool:
        metas = self._members(tensor, TENSOR_WORDS, _META)
        return any(any(self._members(meta, META_WORDS, _NODE)) for meta in metas)

    def _own_bytes(self, tensor: int) -> Iterator[int]:
        """Yield the size of a tensor's own elements, once for each offset at which a shape fits.
        The word with the element type also has the device and some flags."""
        words = self._words(tensor, TENSOR_WORDS)
        for start in range(TENSOR_WORDS - 2 * INLINE_DIMENSIONS - 3):
            dimensions, *rest = words[start:]
            elements, kind = rest[2 * INLINE_DIMENSIONS + 1 :][:2]
            is_shape = dimensions <= INLINE_DIMENSIONS and math.prod(rest[:dimensions]) == elements
            if is_shape and elements and kind >> 16 and kind & 0xFFFF < len(_ELEMENT_BYTES):
                yield elements * _ELEMENT_BYTES[kind & 0xFFFF]

    def trait_of(self, tensor: int, storage_bytes: int) -> Trait | None:
        """Return whether a tensor keeps an autograd graph, or is a small view of a large storage.

        `tensor` is the address of a `TensorImpl`. `storage_bytes` is the size of its storage's
        data, or 0 if the path does not lead there.
        """
        if self._has_grad_fn(tensor):
            return Trait.GRAD_FN
        own_bytes = max(self._own_bytes(tensor), default=0)
        return Trait.TENSOR_VIEW if own_bytes and 2 * own_bytes < storage_bytes else None
