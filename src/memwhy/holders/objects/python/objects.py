"""Reads single Python objects. Whatever an address turns out to hold, every read is bounded."""

import struct
from collections.abc import Iterator
from itertools import islice

from memwhy.holders.objects.python import offsets
from memwhy.holders.objects.python.layouts import Python
from memwhy.holders.objects.python.types import Form, Type
from memwhy.holders.sources.memory import Memory

MAX_NAME_CHARS = 256
MAX_ITEMS = 1 << 16
MAX_ENTRIES = 1 << 28
ENTRIES_AT_A_TIME = 4096
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
SIMPLE_QUEUE = "_queue.SimpleQueue"


class Objects:
    def __init__(self, memory: Memory, python: Python) -> None:
        self.memory, self.python, self.layout = memory, python, python.layout
        self.at = python.layout.at
        self._types: dict[int, Type] = {}

    def _is_type(self, address: int) -> bool:
        metatype = self.memory.word(address + self.at.object_type)
        if not self.memory.word(metatype + self.at.type_flags) & offsets.IS_METATYPE:
            return False
        bases = Type(self.memory, self.layout, metatype).bases
        return any(base.address == self.python.type_type for base in bases)

    def as_type(self, address: int) -> Type:
        """A freed object's type may point at the job's data, which must not be read as a name. So
        what is no type becomes one at address 0, which has no name and no fields."""
        if address not in self._types:
            self._types[address] = Type(self.memory, self.layout, address * self._is_type(address))
        return self._types[address]

    def type_of(self, address: int) -> Type:
        return self.as_type(self.memory.word(address + self.at.object_type))

    def references(self, address: int) -> int:
        """Its reference count. scan/objects.c says how a free-threaded build keeps that."""
        if not self.layout.is_free_threaded:
            return self.memory.word(address) & 0xFFFFFFFF
        return (self.memory.word(address + 8) >> 32) + (self.memory.signed(address + 16) >> 2)

    def is_a(self, address: int, builtin: str) -> bool:
        return bool(address) and self.type_of(address).builtin == builtin

    def text(self, address: int, most_chars: int = MAX_NAME_CHARS) -> str | None:
        state = self.memory.word(address + self.at.text_state)
        char_bytes = state >> self.at.char_bytes_bit & 7
        if not (
            state & self.at.is_compact and char_bytes in _ENCODINGS and self.is_a(address, "str")
        ):
            return None
        data = address + (
            self.layout.ascii_data if state & self.at.is_ascii else self.layout.compact_data
        )
        chars = min(self.memory.word(address + self.at.object_size), most_chars)
        return self.memory.read(data, chars * char_bytes).decode(_ENCODINGS[char_bytes], "replace")

    def natural(self, address: int) -> int | None:
        """The value of an int from 0 up to 2**60."""
        size = self.memory.word(address + self.at.object_size)
        digits = size if self.layout.minor < 12 else size >> 3 if size & 3 != 2 else -1
        if not (self.is_a(address, "int") and 0 <= digits <= 2):
            return None
        low, high = (
            self.memory.signed(address + self.at.int_digits + 4 * place, 4) for place in (0, 1)
        )
        return sum((low, high << offsets.DIGIT_BITS)[:digits])

    def number(self, address: int) -> float | None:
        """The value of a float, or of an int that `natural` can read."""
        if self.is_a(address, "float"):
            return float(struct.unpack("d", self.memory.read(address + self.at.float_value, 8))[0])
        return self.natural(address)

    def referent(self, reference: int) -> int:
        """What a weak reference refers to, or 0 if this is none."""
        is_weak = self.type_of(reference).form == Form.WEAK
        return self.memory.word(reference + self.at.weak_referent) if is_weak else 0

    def members(self, set_: int, most_slots: int = MAX_ITEMS) -> list[int]:
        if self.type_of(set_).form != Form.SET:
            return []
        mask, table = self.memory.words(set_ + self.at.set_mask, 2)
        return [*filter(None, self.memory.words(table, 2 * min(mask + 1, most_slots))[::2])]

    def items(self, address: int) -> tuple[int, ...]:
        """Of a tuple or a list."""
        count = min(self.memory.word(address + self.at.object_size), MAX_ITEMS)
        if self.is_a(address, "list"):
            return self.memory.words(self.memory.word(address + self.at.list_items), count)
        if self.is_a(address, "tuple"):
            return self.memory.words(address + self.type_of(address).bases[-2].basic_bytes, count)
        return ()

    def names(self, address: int) -> list[str]:
        return [self.text(item) or "" for item in self.items(address)]

    def entry_table(self, keys: int) -> tuple[int, int, int]:
        """Of a dict's keys: where the entries start, how many are used, and the words in each.
        An entry's last two words are its key and its value, or zeros if it was removed."""
        sizes = self.memory.word(keys + offsets.KEYS_SIZES)
        count_at = keys + self.at.keys_count
        if self.layout.minor >= 11:
            index_bytes, stride = 1 << (sizes >> 8 & 31), 2 if sizes >> 16 & 0xFF else 3
        else:
            index_bytes, stride = sizes * (1 if sizes <= 0xFF else 2 if sizes <= 0xFFFF else 4), 3
        count = self.memory.word(count_at)
        return count_at + 8 + index_bytes, count if keys and count < MAX_ENTRIES else 0, stride

    def _entry_batches(self, keys: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
        first, count, stride = self.entry_table(keys)
        for done in range(0, count, ENTRIES_AT_A_TIME):
            start = first + 8 * stride * done
            if done and not self.memory.is_resident(start):
                return
            words = self.memory.words(start, stride * min(ENTRIES_AT_A_TIME, count - done))
            yield words[stride - 2 :: stride], words[stride - 1 :: stride]

    def _shared_entries(self, keys: int, values: int) -> Iterator[tuple[int, int]]:
        names, _ = next(self._entry_batches(keys), ((), ()))
        if self.layout.minor >= 13:
            names, values = names[: self.memory.word(values) & 0xFF], values + 8
        return zip(names, self.memory.words(values, len(names)), strict=True)

    def entries(self, dict_: int) -> Iterator[tuple[int, int]]:
        """The addresses of each key and value, in the order in which they were added."""
        if not dict_ or self.type_of(dict_).form != Form.DICT:
            return iter(())
        keys, values = self.memory.words(dict_ + self.at.dict_keys, 2)
        batches = self._entry_batches(keys)
        own = (pair for batch in batches for pair in zip(*batch, strict=True))
        pairs = self._shared_entries(keys, values) if values else own
        return islice((pair for pair in pairs if all(pair)), MAX_ITEMS)

    def keys_among(self, dict_: int, addresses: set[int]) -> set[int]:
        batches = self._entry_batches(self.memory.word(dict_ + self.at.dict_keys))
        return {key for keys, _ in batches for key in addresses.intersection(keys)}

    def lookup(self, dict_: int, key: str) -> int:
        return next((value for name, value in self.entries(dict_) if self._is(name, key)), 0)

    def _is(self, address: int, text: str) -> bool:
        return (
            self.memory.word(address + self.at.object_size) == len(text)
            and self.text(address) == text
        )

    def own_dict(self, address: int) -> int:
        offset = self.type_of(address).dict_offset
        dict_ = self.memory.word(address + offset) if offset else 0
        return 0 if dict_ & 1 else dict_

    def attributes(self, address: int) -> Iterator[tuple[int, int]]:
        """Each name's address and its value, of a module, a class or an instance. No slots."""
        kind = self.type_of(address)
        if dict_ := self.own_dict(address):
            return self.entries(dict_)
        if kind.inline_offset:
            values = address + kind.inline_offset
        elif kind.values_offset:
            values = self.memory.word(address + kind.values_offset)
        else:  # 3.12 marks them in the dict's place
            values = kind.dict_offset and self.memory.word(address + kind.dict_offset) + 1 & ~1
        keys = self.memory.word(kind.address + self.layout.class_keys)
        return self._shared_entries(keys, values) if values else iter(())

    def attribute(self, address: int, name: str) -> int:
        return next((value for key, value in self.attributes(address) if self._is(key, name)), 0)

    def _queued(self, queue: int) -> int:
        word = self.memory.word
        if self.layout.minor >= 13:
            return word(queue + self.at.queue_ring_count)
        return max(
            0,
            word(word(queue + self.at.queue_list) + self.at.object_size)
            - word(queue + self.at.queue_taken),
        )

    def length(self, address: int) -> int | None:
        """Of a built-in container."""
        kind = self.type_of(address)
        if kind.builtin == SIMPLE_QUEUE:
            return self._queued(address)
        offset = self.at.object_size if kind.builtin == "tuple" else kind.length_offset
        return self.memory.word(address + offset) if offset else None

    def class_names(self, kind: Type) -> tuple[str, str]:
        """Its module, and its name within that."""
        module, _, name = kind.c_name.rpartition(".")
        if kind.flags & offsets.IS_HEAP_TYPE and not module:
            dict_ = self.memory.word(kind.address + self.at.type_dict)
            module = self.text(self.lookup(dict_, "__module__")) or ""
            name = self.text(self.memory.word(kind.address + self.layout.class_name)) or name
        return module, name.rpartition("<locals>.")[2]

    def local_names(self, code: int) -> list[str]:
        """In the order of a frame's slots: locals, cells, and last what a closure brings."""
        places = (self.layout.code_locals, self.layout.code_cells, self.layout.code_frees)
        tuples = (self.memory.word(code + offset) for offset in places if offset is not None)
        return [name for each in tuples for name in self.names(each)]

    def code_text(self, code: int, offset: int) -> str:
        return self.text(self.memory.word(code + offset), 4096) or ""
