"""Whether a PyTorch tensor has a graph, and how much of its storage it uses.

`TensorImpl`'s fields move from release to release, so each is found by what it points to or by how
it fits the others. What is not found is not claimed.
"""

import math
import re
from collections.abc import Callable, Iterator

from memwhy.holder import Trait
from memwhy.holders.sources.memory import Memory

TENSOR_IMPL, STORAGE_IMPL = "c10::TensorImpl", "c10::StorageImpl"
# The words of each struct that are searched.
TENSOR_WORDS, META_WORDS = 28, 12
# `SizesAndStrides` is a count, then room for this many sizes and as many strides. The offset into
# the storage, the number of elements and the type follow it.
INLINE_DIMENSIONS = 5
# By `c10::ScalarType`.
_ELEMENT_BYTES = (1, 1, 2, 4, 8, 2, 4, 8, 4, 8, 16, 1, 1, 1, 4, 2)
_META = re.compile(r"torch::autograd::(AutogradMeta|DifferentiableViewMeta)$")
_NODE = re.compile(r"torch::autograd::.*(Backward\d*|PyNode|CopySlices|CppNode<.*>)$")


class Tensors:
    def __init__(self, memory: Memory, class_at: Callable[[int], str]) -> None:
        """`class_at` names the C++ class of the object at an address."""
        self._memory, self._class_at = memory, class_at

    def _words(self, address: int, count: int) -> list[int]:
        return [self._memory.word(address + 8 * index) for index in range(count)]

    def _members(self, address: int, count: int, class_: re.Pattern[str]) -> Iterator[int]:
        return (each for each in self._words(address, count) if class_.match(self._class_at(each)))

    def _has_grad_fn(self, tensor: int) -> bool:
        metas = self._members(tensor, TENSOR_WORDS, _META)
        return any(any(self._members(meta, META_WORDS, _NODE)) for meta in metas)

    def _own_bytes(self, tensor: int) -> int | None:
        words = self._words(tensor, TENSOR_WORDS)
        for start in range(TENSOR_WORDS - 2 * INLINE_DIMENSIONS - 3):
            dimensions, *rest = words[start:]
            elements, kind = (
                rest[2 * INLINE_DIMENSIONS + 1],
                rest[2 * INLINE_DIMENSIONS + 2] & 0xFFFF,
            )
            is_shape = dimensions <= INLINE_DIMENSIONS and math.prod(rest[:dimensions]) == elements
            if is_shape and elements and kind < len(_ELEMENT_BYTES):
                return elements * _ELEMENT_BYTES[kind]
        return None

    def trait_of(self, tensor: int, storage_bytes: int) -> Trait | None:
        """`tensor` is a `TensorImpl`, and `storage_bytes` the size of a block that its storage has,
        or 0 if the path leads to none."""
        if self._has_grad_fn(tensor):
            return Trait.GRAD_FN
        own_bytes = self._own_bytes(tensor) if storage_bytes else None
        return Trait.TENSOR_VIEW if own_bytes and 2 * own_bytes < storage_bytes else None
