"""Recognises Python containers that have a capacity: deques, `lru_cache`, queues and cachetools.

A capacity bounds only the objects that nothing else keeps. So the walk follows these containers
last, and whatever another holder also keeps is found through that holder.
"""

from collections.abc import Iterable, Iterator

from memwhy.holders.objects.python.objects import Objects
from memwhy.holders.objects.python.types import Form, Type

CACHE = "functools._lru_cache_wrapper"
# By module: the attribute that has an object's capacity, and the one that has its entries. Every
# container in a cachetools cache has an entry for each key, so the capacity holds for all of them.
_LIMITED_BY = {
    "queue": ("maxsize", "queue"),
    "asyncio.queues": ("_maxsize", "_queue"),
    "multiprocessing.queues": ("_maxsize", "_buffer"),
    "cachetools": ("_Cache__maxsize", None),
}
NO_LIMIT = (1 << 31) - 1  # what multiprocessing stores if none is given
# Checking more would slow each walk. The rest are followed like any other container.
MAX_CANDIDATES = 100_000


class Bounds:
    """Reads the capacities of containers in one process."""

    def __init__(self, objects: Objects) -> None:
        self._objects, self._memory = objects, objects.memory
        self._limits: dict[int, tuple[str, str | None] | None] = {}

    def _limit_attributes(self, kind: Type) -> tuple[str, str | None] | None:
        """Return the entry of `_LIMITED_BY` for a class or for one of its bases."""
        if kind.address not in self._limits:
            modules = (self._objects.class_names(base)[0] for base in kind.bases)
            self._limits[kind.address] = next(filter(None, map(_LIMITED_BY.get, modules)), None)
        return self._limits[kind.address]

    def may_have_capacity(self, kind: Type) -> bool:
        if kind.form == Form.DEQUE or kind.builtin == CACHE:
            return True
        return bool(kind.form == Form.PLAIN and kind.dict_offset and self._limit_attributes(kind))

    def own_capacity(self, address: int) -> int | None:
        """Return the capacity of a deque or an `lru_cache`. None if it has none."""
        kind = self._objects.type_of(address)
        if kind.form != Form.DEQUE and kind.builtin != CACHE:
            return None
        offset = (
            self._objects.offsets.deque_capacity
            if kind.form == Form.DEQUE
            else self._objects.offsets.cache_capacity
        )
        capacity = self._memory.signed(address + offset)
        return capacity if capacity >= 0 else None

    def has_entries_in(self, owner: int, attribute: str) -> bool:
        """Whether `owner` is a queue or a cache, and keeps its entries in this attribute."""
        limit = self._limit_attributes(self._objects.type_of(owner))
        if limit is None:
            return False
        return attribute == limit[1] if limit[1] else "Cache__" in attribute

    def owners_capacity(self, owner: int) -> int | None:
        """Return the capacity of a queue or a cache, whose inner container has none of its own."""
        limit = self._limit_attributes(self._objects.type_of(owner))
        most = self._objects.natural(self._objects.attribute(owner, limit[0])) if limit else None
        return most if most and most != NO_LIMIT else None

    def _containers(self, address: int) -> Iterator[tuple[int, int]]:
        """Yield the capacity and address of each bounded container that an object is or owns."""
        if (capacity := self.own_capacity(address)) is not None:
            yield capacity, address
        elif capacity := self.owners_capacity(address):
            for name, value in self._objects.attributes(address):
                if self.has_entries_in(address, self._objects.text(name) or ""):
                    yield capacity, value

    def containers_among(self, addresses: Iterable[int]) -> list[int]:
        """Return the bounded containers that these objects are or own, largest capacity first."""
        objects = self._objects
        candidates = [each for each in addresses if not objects.is_a(each, "code")]
        found = (pair for each in candidates[:MAX_CANDIDATES] for pair in self._containers(each))
        return list(dict.fromkeys(address for _, address in sorted(found, reverse=True)))
