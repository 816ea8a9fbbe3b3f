"""Reads single Python objects in another process: strings, numbers, containers and attributes.

Objects are passed and returned as addresses, with 0 for none. An address may hold anything by the
time it is read, so every read has a bound.
"""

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
MAX_PATH_CHARS = 4096
ENTRIES_AT_A_TIME = 4096
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}
SIMPLE_QUEUE = "_queue.SimpleQueue"


class Objects:
    """Reads the objects of one Python process, and caches their types."""

    def __init__(self, memory: Memory, python: Python) -> None:
        self.memory, self.python, self.layout = memory, python, python.layout
        self.offsets = python.layout.offsets
        self._types: dict[int, Type] = {}

    def _is_type(self, address: int) -> bool:
        metatype = self.memory.word(address + self.offsets.object_type)
        if not self.memory.word(metatype + self.offsets.type_flags) & offsets.IS_METATYPE:
            return False
        bases = Type(self.memory, self.layout, metatype).bases
        return any(base.address == self.python.type_type for base in bases)

    def as_type(self, address: int) -> Type:
        """Return the type object at an address.

        A freed object's type pointer may lead to the job's data, which must not be read as a name.
        So anything that is not a type becomes the type at address 0, with no name and no fields.
        """
        if address not in self._types:
            checked = address if self._is_type(address) else 0
            self._types[address] = Type(self.memory, self.layout, checked)
        return self._types[address]

    def type_of(self, address: int) -> Type:
        return self.as_type(self.memory.word(address + self.offsets.object_type))

    def references(self, address: int) -> int:
        """Return an object's refcount. A free-threaded build keeps a local and a shared count."""
        if not self.layout.is_free_threaded:
            return self.memory.word(address) & 0xFFFFFFFF
        return (self.memory.word(address + 8) >> 32) + (self.memory.signed(address + 16) >> 2)

    def is_a(self, address: int, builtin: str) -> bool:
        """Whether an object is an instance of a built-in type, or of a subclass of it."""
        return bool(address) and self.type_of(address).builtin == builtin

    def text(self, address: int, most_chars: int = MAX_NAME_CHARS) -> str | None:
        """Return the start of a compact str, or None for any other object."""
        state = self.memory.word(address + self.offsets.text_state)
        char_bytes = state >> self.offsets.char_bytes_bit & 7
        if not (
            state & self.offsets.is_compact
            and char_bytes in _ENCODINGS
            and self.is_a(address, "str")
        ):
            return None
        data = address + (
            self.layout.ascii_data if state & self.offsets.is_ascii else self.layout.compact_data
        )
        chars = min(self.memory.word(address + self.offsets.object_size), most_chars)
        return self.memory.read(data, chars * char_bytes).decode(_ENCODINGS[char_bytes], "replace")

    def natural(self, address: int) -> int | None:
        """Return the value of an int from 0 up to 2**60, or None for any other object."""
        size = self.memory.word(address + self.offsets.object_size)
        digits = size if self.layout.minor < 12 else size >> 3 if size & 3 != 2 else -1
        if not (self.is_a(address, "int") and 0 <= digits <= 2):
            return None
        low, high = (
            self.memory.signed(address + self.offsets.int_digits + 4 * place, 4) for place in (0, 1)
        )
        return sum((low, high << offsets.DIGIT_BITS)[:digits])

    def number(self, address: int) -> float | None:
        """Return the value of a float, or of an int that `natural` can read."""
        if self.is_a(address, "float"):
            return float(
                struct.unpack("d", self.memory.read(address + self.offsets.float_value, 8))[0]
            )
        return self.natural(address)

    def referent(self, reference: int) -> int:
        """Return the target of a weak reference, or 0 for any other object."""
        is_weak = self.type_of(reference).form == Form.WEAK
        return self.memory.word(reference + self.offsets.weak_referent) if is_weak else 0

    def members(self, set_: int, most_slots: int = MAX_ITEMS) -> list[int]:
        """Return the members in the first `most_slots` slots of a set."""
        if self.type_of(set_).form != Form.SET:
            return []
        mask, table = self.memory.words(set_ + self.offsets.set_mask, 2)
        return [*filter(None, self.memory.words(table, 2 * min(mask + 1, most_slots))[::2])]

    def items(self, address: int) -> tuple[int, ...]:
        """Return the first MAX_ITEMS items of a tuple or a list."""
        count = min(self.memory.word(address + self.offsets.object_size), MAX_ITEMS)
        if self.is_a(address, "list"):
            return self.memory.words(self.memory.word(address + self.offsets.list_items), count)
        if self.is_a(address, "tuple"):
            return self.memory.words(address + self.type_of(address).bases[-2].basic_bytes, count)
        return ()

    def names(self, address: int) -> list[str]:
        """Return the strings in a tuple or a list."""
        return [self.text(item) or "" for item in self.items(address)]

    def entry_table(self, keys: int) -> tuple[int, int, int]:
        """Return where the entries of a dict's keys start, how many are used, and the words in
        each. An entry's last two words are its key and its value, or zeros if it was removed."""
        sizes = self.memory.word(keys + offsets.KEYS_SIZES)
        count_at = keys + self.offsets.keys_count
        if self.layout.minor >= 11:
            index_bytes, stride = 1 << (sizes >> 8 & 31), 2 if sizes >> 16 & 0xFF else 3
        else:
            index_bytes, stride = sizes * (1 if sizes <= 0xFF else 2 if sizes <= 0xFFFF else 4), 3
        count = self.memory.word(count_at)
        return count_at + 8 + index_bytes, count if keys and count < MAX_ENTRIES else 0, stride

    def _entry_batches(self, keys: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
        """Yield the keys and the values in a dict's table of entries, some thousands at a time."""
        first, count, stride = self.entry_table(keys)
        for done in range(0, count, ENTRIES_AT_A_TIME):
            start = first + 8 * stride * done
            if done and not self.memory.is_resident(start):
                return
            words = self.memory.words(start, stride * min(ENTRIES_AT_A_TIME, count - done))
            yield words[stride - 2 :: stride], words[stride - 1 :: stride]

    def _shared_entries(self, keys: int, values: int) -> Iterator[tuple[int, int]]:
        """Return the entries of a split dict, whose keys are shared by a class's instances."""
        names, _ = next(self._entry_batches(keys), ((), ()))
        if self.layout.minor >= 13:
            names, values = names[: self.memory.word(values) & 0xFF], values + 8
        return zip(names, self.memory.words(values, len(names)), strict=True)

    def entries(self, dict_: int) -> Iterator[tuple[int, int]]:
        """Return a dict's first MAX_ITEMS keys and values, in insertion order."""
        if not dict_ or self.type_of(dict_).form != Form.DICT:
            return iter(())
        keys, values = self.memory.words(dict_ + self.offsets.dict_keys, 2)
        batches = self._entry_batches(keys)
        own = (pair for batch in batches for pair in zip(*batch, strict=True))
        pairs = self._shared_entries(keys, values) if values else own
        return islice((pair for pair in pairs if all(pair)), MAX_ITEMS)

    def keys_among(self, dict_: int, addresses: set[int]) -> set[int]:
        """Return those of the addresses that are keys of a dict."""
        batches = self._entry_batches(self.memory.word(dict_ + self.offsets.dict_keys))
        return {key for keys, _ in batches for key in addresses.intersection(keys)}

    def lookup(self, dict_: int, key: str) -> int:
        """Return a dict's value for a string key, or 0."""
        return next(
            (value for name, value in self.entries(dict_) if self._text_equals(name, key)), 0
        )

    def _text_equals(self, address: int, text: str) -> bool:
        return (
            self.memory.word(address + self.offsets.object_size) == len(text)
            and self.text(address) == text
        )

    def own_dict(self, address: int) -> int:
        """Return an object's `__dict__`, or 0 if it has none yet."""
        offset = self.type_of(address).dict_offset
        dict_ = self.memory.word(address + offset) if offset else 0
        return 0 if dict_ & 1 else dict_

    def attributes(self, address: int) -> Iterator[tuple[int, int]]:
        """Return the names and values of a module's, a class's or an instance's attributes, apart
        from `__slots__`."""
        kind = self.type_of(address)
        if dict_ := self.own_dict(address):
            return self.entries(dict_)
        if kind.inline_offset:
            values = address + kind.inline_offset
        elif kind.values_offset:
            values = self.memory.word(address + kind.values_offset)
        else:  # 3.12 keeps a tagged pointer to the values in place of the dict
            values = kind.dict_offset and self.memory.word(address + kind.dict_offset) + 1 & ~1
        keys = self.memory.word(kind.address + self.layout.class_keys)
        return self._shared_entries(keys, values) if values else iter(())

    def attribute(self, address: int, name: str) -> int:
        return next(
            (value for key, value in self.attributes(address) if self._text_equals(key, name)), 0
        )

    def _simple_queue_length(self, queue: int) -> int:
        word = self.memory.word
        if self.layout.minor >= 13:
            return word(queue + self.offsets.queue_ring_count)
        return max(
            0,
            word(word(queue + self.offsets.queue_list) + self.offsets.object_size)
            - word(queue + self.offsets.queue_taken),
        )

    def length(self, address: int) -> int | None:
        """Return the length of a built-in container, or None for any other object."""
        kind = self.type_of(address)
        if kind.builtin == SIMPLE_QUEUE:
            return self._simple_queue_length(address)
        offset = self.offsets.object_size if kind.builtin == "tuple" else kind.length_offset
        return self.memory.word(address + offset) if offset else None

    def class_names(self, kind: Type) -> tuple[str, str]:
        """Return a class's module, and its name within that module."""
        module, _, name = kind.c_name.rpartition(".")
        if kind.flags & offsets.IS_HEAP_TYPE and not module:
            dict_ = self.memory.word(kind.address + self.offsets.type_dict)
            module = self.text(self.lookup(dict_, "__module__")) or ""
            name = self.text(self.memory.word(kind.address + self.layout.class_name)) or name
        return module, name.rpartition("<locals>.")[2]

    def local_names(self, code: int) -> list[str]:
        """Return a code object's variable names in slot order: locals, cells, free variables."""
        places = (self.layout.code_locals, self.layout.code_cells, self.layout.code_frees)
        tuples = (self.memory.word(code + offset) for offset in places if offset is not None)
        return [name for each in tuples for name in self.names(each)]

    def code_text(self, code: int, offset: int) -> str:
        """Return the string in the field at `offset` of a code object."""
        return self.text(self.memory.word(code + offset), MAX_PATH_CHARS) or ""
