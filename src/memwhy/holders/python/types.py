"""What a Python type says of its instances. Its fields are where they are in every version."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from memwhy.holders.heap import Form, Shape
from memwhy.holders.memory import Memory
from memwhy.holders.python.layouts import Layout

NAME, BASIC_SIZE, ITEM_SIZE, FLAGS, WEAK_OFFSET = 24, 32, 40, 168, 208
MEMBERS, BASE, DICT, DICT_OFFSET, MRO = 240, 256, 264, 288, 344
INLINE_VALUES, MANAGED_WEAKREF, MANAGED_DICT = 1 << 2, 1 << 3, 1 << 4
IS_HEAP_TYPE, HAS_GC = 1 << 9, 1 << 14
# Where the dict of an instance stands before it, and in 3.11 its values.
MANAGED_DICT_OFFSET, MANAGED_VALUES_OFFSET, MANAGED_BYTES = -24, -32, 16
MEMBER_BYTES, OBJECT_MEMBERS = 40, (6, 16)
MAX_BASES, MAX_MEMBERS, MAX_OBJECT_BYTES = 64, 512, 1 << 20
# A frame that is younger than the census has no known size. Most fit in this much more.
USUAL_LOCALS_BYTES = 128

FRAMES = ("frame", "generator", "coroutine", "async_generator")
_FORMS = {
    "str": Form.TEXT,
    "list": Form.LIST,
    "dict": Form.DICT,
    "frozendict": Form.DICT,
    "set": Form.SET,
    "frozenset": Form.SET,
    "collections.deque": Form.DEQUE,
    "bytearray": Form.BUFFER,
    "array.array": Form.BUFFER,
    "numpy.ndarray": Form.NDARRAY,
    "type": Form.CLASS,
    **dict.fromkeys(("weakref", "weakproxy", "weakcallableproxy"), Form.WEAK),
    **dict.fromkeys(
        (f"weakref.{name}Type" for name in ("Reference", "Proxy", "CallableProxy")), Form.WEAK
    ),
}
_LEAVES = {"int", "float", "complex", "bytes", "bool", "NoneType"}
BUFFER_OFFSET = 24


@dataclass
class Type:
    memory: Memory
    layout: Layout
    address: int

    def _field(self, offset: int) -> int:
        return self.memory.signed(self.address + offset)

    @cached_property
    def c_name(self) -> str:
        """A type written in C has its module in it."""
        return self.memory.c_string(self._field(NAME))

    @property
    def name_object(self) -> int:
        """The str whose characters `c_name` is, if Python code made the type with an ASCII name."""
        return self._field(NAME) - self.layout.ascii_data

    @cached_property
    def flags(self) -> int:
        return self._field(FLAGS)

    @property
    def basic_bytes(self) -> int:
        return min(max(0, self._field(BASIC_SIZE)), MAX_OBJECT_BYTES)

    @cached_property
    def bases(self) -> list["Type"]:
        """Itself, and those whose layout it extends."""
        found = [self]
        while (base := found[-1]._field(BASE)) and len(found) < MAX_BASES:
            found.append(Type(self.memory, self.layout, base))
        return found

    @cached_property
    def builtin(self) -> str:
        """The name of the type that gives it its layout: the last before `object`."""
        return self.bases[max(0, len(self.bases) - 2)].c_name

    @cached_property
    def form(self) -> Form:
        if self.builtin in _LEAVES and not self.flags & HAS_GC:
            return Form.LEAF
        return _FORMS.get(self.builtin, Form.PLAIN)

    def _is_managed(self, flag: int, since: int) -> bool:
        return self.layout.minor >= since and bool(self.flags & flag)

    @cached_property
    def dict_offset(self) -> int:
        if self._is_managed(MANAGED_DICT, 11):
            return MANAGED_DICT_OFFSET
        return max(0, self._field(DICT_OFFSET))

    @property
    def values_offset(self) -> int:
        is_apart = self.layout.minor == 11 and self.flags & MANAGED_DICT
        return MANAGED_VALUES_OFFSET if is_apart else 0

    @property
    def inline_offset(self) -> int:
        return self.basic_bytes if self._is_managed(INLINE_VALUES, 13) else 0

    def _own_members(self) -> Iterator[tuple[int, str]]:
        first = self._field(MEMBERS)
        for member in range(first, first + MAX_MEMBERS * MEMBER_BYTES * bool(first), MEMBER_BYTES):
            name, kind, offset = self.memory.words(member, 3)
            if not name:
                return
            if kind & 0xFFFFFFFF in OBJECT_MEMBERS and offset < MAX_OBJECT_BYTES:
                yield offset, self.memory.c_string(name)

    @cached_property
    def members(self) -> dict[int, str]:
        """Slots, and the fields that a C type shows, by offset."""
        return {offset: name for base in self.bases for offset, name in base._own_members()}

    def describe(self, shape: Shape) -> None:
        has_gc, is_frame = self.flags & HAS_GC, self.builtin in FRAMES and self.layout.minor >= 11
        is_managed = self._is_managed(MANAGED_DICT, 11) or self._is_managed(MANAGED_WEAKREF, 12)
        shape.form = self.form
        shape.prefix_bytes = self.layout.gc_bytes * bool(has_gc) + MANAGED_BYTES * is_managed
        shape.basic_bytes = self.basic_bytes + USUAL_LOCALS_BYTES * is_frame
        shape.item_bytes = 0 if is_frame else min(max(0, self._field(ITEM_SIZE)), MAX_OBJECT_BYTES)
        shape.weak_offset = max(0, self._field(WEAK_OFFSET))
        shape.dict_offset, shape.values_offset = self.dict_offset, self.values_offset
        shape.inline_offset, shape.buffer_offset = self.inline_offset, BUFFER_OFFSET
        shape.shared_keys = self._field(self.layout.class_keys)
        shape.is_listed = self.builtin == "code"
        # An extension may put more behind its object, as cffi does.
        shape.is_open_ended = is_frame or (not has_gc and "." in self.builtin)
        if shape.is_listed:
            shape.item_bytes = 0  # the caches among its bytecode hold no references
