"""Reads a few entries of a container, however long it is. Only their addresses are taken."""

from memwhy.holders.objects.python import offsets
from memwhy.holders.objects.python.bounds import CACHE
from memwhy.holders.objects.python.objects import Objects
from memwhy.holders.objects.python.types import Form
from memwhy.holders.paths import Length

# How many entries are read at either end, and how many of the oldest are remembered. A removed
# entry's address soon goes to a new one, so those are few.
END_ENTRIES, OLDEST_ENTRIES = 64, 8


class Entries:
    def __init__(self, objects: Objects) -> None:
        self._objects, self._memory = objects, objects.memory

    def _storage(self, container: int) -> int:
        """An `lru_cache` has its entries in a dict."""
        is_cache = self._objects.is_a(container, CACHE)
        return self._memory.word(container + self._objects.at.cache_dict) if is_cache else container

    def _of_list(self, list_: int, is_newest: bool) -> tuple[int, ...]:
        length, items = self._memory.words(list_ + self._objects.at.object_size, 2)
        count = min(length, END_ENTRIES)
        return self._memory.words(items + 8 * (length - count) * is_newest, count)

    def _of_deque(self, deque: int, is_newest: bool) -> tuple[int, ...]:
        length, left, right, left_index, right_index = self._memory.words(
            deque + self._objects.at.object_size, 5
        )
        if max(left_index, right_index) >= offsets.DEQUE_BLOCK_ITEMS:
            return ()
        if is_newest:
            count = min(length, right_index + 1)
            return self._memory.words(right + 8 * (right_index + 2 - count), count)
        count = min(length, offsets.DEQUE_BLOCK_ITEMS - left_index)
        return self._memory.words(left + 8 * (left_index + 1), count)

    def _of_dict(self, dict_: int) -> list[int]:
        first, used, stride = self._objects.entry_table(
            self._memory.word(dict_ + self._objects.at.dict_keys)
        )
        count = min(used, END_ENTRIES)
        words = self._memory.words(first + 8 * stride * (used - count), stride * count)
        return [word for index, word in enumerate(words) if index % stride >= stride - 2]

    def newest(self, container: int) -> list[int]:
        """The last that were added, newest first. Of a dict both values and keys, and of a set,
        which has no order, any."""
        address = self._storage(container)
        match self._objects.type_of(address).form:
            case Form.LIST:
                found = [*self._of_list(address, True)]
            case Form.DEQUE:
                found = [*self._of_deque(address, True)]
            case Form.DICT:
                found = self._of_dict(address)
            case Form.SET:
                found = self._objects.members(address, 4 * END_ENTRIES)
            case _:
                found = []
        return [each for each in reversed(found) if each]

    def weak_referents(self, entries: list[int]) -> list[int]:
        """Of the weak references with a callback, which is how a weak container drops an entry."""
        referents = (
            self._objects.referent(each)
            for each in entries
            if self._memory.word(each + self._objects.at.weak_callback)
        )
        return [each for each in referents if each and not self._objects.is_a(each, "NoneType")]

    def count(self, container: int) -> int | None:
        """None unless it is a living container."""
        is_alive = self._objects.references(container)
        return self._objects.length(self._storage(container)) if is_alive else None

    def length(self, container: int, type_address: int) -> Length | None:
        """None unless a living container of this type is at the address."""
        word = self._memory.word
        is_same = word(container + self._objects.at.object_type) == type_address
        if not is_same or (entries := self.count(container)) is None:
            return None
        address = self._storage(container)
        match self._objects.type_of(address).form:
            case Form.DICT if not word(address + self._objects.at.dict_values):
                _, used, _ = self._objects.entry_table(word(address + self._objects.at.dict_keys))
                # An entry that was added since the dict was read is no hole.
                self._memory.forget()
                return Length(
                    entries, holes=max(0, used - word(address + self._objects.at.object_size))
                )
            case Form.SET:
                return Length(
                    entries, holes=max(0, word(address + self._objects.at.set_fill) - entries)
                )
            case Form.LIST | Form.DEQUE as form:
                read = self._of_list if form == Form.LIST else self._of_deque
                oldest, newest = read(address, False)[:OLDEST_ENTRIES], read(address, True)[-1:]
                return Length(entries, oldest=oldest, newest=newest)
        return Length(entries)
