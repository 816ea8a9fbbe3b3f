"""Reads a container's length and a few entries at its ends, at a cost that is independent of its
size. Only the addresses of the entries are read."""

from memwhy.holders.objects.python import offsets
from memwhy.holders.objects.python.bounds import CACHE
from memwhy.holders.objects.python.objects import Objects
from memwhy.holders.objects.python.types import Form
from memwhy.holders.paths import Length

# How many entries are read at either end, and how many of the oldest are remembered. The latter are
# few, since a removed entry's address soon goes to a new one.
END_ENTRIES, OLDEST_ENTRIES = 64, 8


class EntryReader:
    """Reads lists, deques, dicts, sets and `lru_cache` wrappers."""

    def __init__(self, objects: Objects) -> None:
        self._objects, self._memory = objects, objects.memory

    def _storage(self, container: int) -> int:
        """Return the object that has a container's entries: for an `lru_cache` its dict."""
        is_cache = self._objects.is_a(container, CACHE)
        return (
            self._memory.word(container + self._objects.offsets.cache_dict)
            if is_cache
            else container
        )

    def _list_end(self, list_: int, is_newest: bool) -> tuple[int, ...]:
        length, items = self._memory.words(list_ + self._objects.offsets.object_size, 2)
        count = min(length, END_ENTRIES)
        first = length - count if is_newest else 0
        return self._memory.words(items + 8 * first, count)

    def _deque_end(self, deque: int, is_newest: bool) -> tuple[int, ...]:
        length, left, right, left_index, right_index = self._memory.words(
            deque + self._objects.offsets.object_size, 5
        )
        if max(left_index, right_index) >= offsets.DEQUE_BLOCK_ITEMS:
            return ()
        if is_newest:
            count = min(length, right_index + 1)
            return self._memory.words(right + 8 * (right_index + 2 - count), count)
        count = min(length, offsets.DEQUE_BLOCK_ITEMS - left_index)
        return self._memory.words(left + 8 * (left_index + 1), count)

    def _dict_end(self, dict_: int) -> list[int]:
        first, used, stride = self._objects.entry_table(
            self._memory.word(dict_ + self._objects.offsets.dict_keys)
        )
        count = min(used, END_ENTRIES)
        words = self._memory.words(first + 8 * stride * (used - count), stride * count)
        return [word for index, word in enumerate(words) if index % stride >= stride - 2]

    def newest(self, container: int) -> list[int]:
        """Return the entries that were added last, newest first. For a dict these are both values
        and keys. A set has no order, so any of its members are returned."""
        address = self._storage(container)
        match self._objects.type_of(address).form:
            case Form.LIST:
                found = [*self._list_end(address, True)]
            case Form.DEQUE:
                found = [*self._deque_end(address, True)]
            case Form.DICT:
                found = self._dict_end(address)
            case Form.SET:
                found = self._objects.members(address, 4 * END_ENTRIES)
            case _:
                found = []
        return [each for each in reversed(found) if each]

    def weak_referents(self, entries: list[int]) -> list[int]:
        """Return the live targets of the entries that are weak references with a callback. A weak
        container uses such a callback to drop an entry."""
        referents = (
            self._objects.referent(each)
            for each in entries
            if self._memory.word(each + self._objects.offsets.weak_callback)
        )
        return [each for each in referents if each and not self._objects.is_a(each, "NoneType")]

    def count(self, container: int) -> int | None:
        """Return a container's length, or None if it is dead or is no container."""
        is_alive = self._objects.references(container)
        return self._objects.length(self._storage(container)) if is_alive else None

    def length(self, container: int, type_address: int) -> Length | None:
        """Take a reading of a container. None unless a live one of this type is at the address."""
        word = self._memory.word
        is_same = word(container + self._objects.offsets.object_type) == type_address
        if not is_same or (entries := self.count(container)) is None:
            return None
        address = self._storage(container)
        match self._objects.type_of(address).form:
            case Form.DICT if not word(address + self._objects.offsets.dict_values):
                _, used, _ = self._objects.entry_table(
                    word(address + self._objects.offsets.dict_keys)
                )
                # Read the length again, or an entry that was just added would count as a hole.
                self._memory.forget()
                return Length(
                    entries, holes=max(0, used - word(address + self._objects.offsets.object_size))
                )
            case Form.SET:
                return Length(
                    entries, holes=max(0, word(address + self._objects.offsets.set_fill) - entries)
                )
            case Form.LIST | Form.DEQUE as form:
                read = self._list_end if form == Form.LIST else self._deque_end
                oldest, newest = read(address, False)[:OLDEST_ENTRIES], read(address, True)[-1:]
                return Length(entries, oldest=oldest, newest=newest)
        return Length(entries)
