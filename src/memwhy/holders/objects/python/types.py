"""Decodes a `PyTypeObject`: how large its instances are, and where they keep their references."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from memwhy.holders.objects.python import offsets
from memwhy.holders.objects.python.layouts import Layout
from memwhy.holders.sources.memory import Memory

# `enum form` in scan/scan.h: how an object keeps its references. A LEAF has none, and a PLAIN one
# has them in its own fields.
Form = IntEnum("Form", "PLAIN LEAF TEXT LIST DICT SET DEQUE WEAK BUFFER NDARRAY CLASS", start=0)
# The size of a `PyMemberDef`, and its type codes T_OBJECT and T_OBJECT_EX.
MEMBER_BYTES, OBJECT_MEMBERS = 40, (6, 16)
# What seems to be a type may be garbage, so everything read from it has a bound.
MAX_BASES, MAX_MEMBERS, MAX_OBJECT_BYTES = 64, 512, 1 << 20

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
_NUMPY_RECORDS = ("numpy.void", "record")  # the scalars that may point to an array


@dataclass
class Type:
    """The type object at an address in another process. Its fields are read on first use."""

    memory: Memory
    layout: Layout
    address: int

    def _field(self, offset: int) -> int:
        return self.memory.signed(self.address + offset)

    @cached_property
    def c_name(self) -> str:
        """`tp_name`. For a type written in C, it includes the module."""
        return self.memory.c_string(self._field(self.layout.offsets.type_name))

    @property
    def name_object(self) -> int:
        """The address of the str that `c_name` points into, if Python code made the type with an
        ASCII name."""
        return self._field(self.layout.offsets.type_name) - self.layout.ascii_data

    @cached_property
    def flags(self) -> int:
        return self._field(self.layout.offsets.type_flags)

    @property
    def basic_bytes(self) -> int:
        return min(max(0, self._field(self.layout.offsets.type_basic_size)), MAX_OBJECT_BYTES)

    @property
    def item_bytes(self) -> int:
        return min(max(0, self._field(self.layout.offsets.type_item_size)), MAX_OBJECT_BYTES)

    @property
    def weak_offset(self) -> int:
        return max(0, self._field(self.layout.offsets.type_weak_offset))

    @property
    def length_offset(self) -> int:
        """The offset of the length in a list, dict, set or deque. 0 for any other type."""
        if self.form == Form.SET:
            return self.layout.offsets.set_used
        return (
            self.layout.offsets.object_size
            if self.form in (Form.LIST, Form.DICT, Form.DEQUE)
            else 0
        )

    @cached_property
    def bases(self) -> list["Type"]:
        """This type and its chain of `tp_base`, ending with `object`."""
        found = [self]
        while (base := found[-1]._field(self.layout.offsets.type_base)) and len(found) < MAX_BASES:
            found.append(Type(self.memory, self.layout, base))
        return found

    @cached_property
    def builtin(self) -> str:
        """The name of the base that gives the type its layout: the last one before `object`."""
        return self.bases[max(0, len(self.bases) - 2)].c_name

    @cached_property
    def form(self) -> Form:
        is_scalar = self.builtin == "numpy.generic" and self.c_name not in _NUMPY_RECORDS
        if (self.builtin in _LEAVES or is_scalar) and not self.flags & offsets.HAS_GC:
            return Form.LEAF
        return _FORMS.get(self.builtin, Form.PLAIN)

    def _is_managed(self, flag: int, since: int) -> bool:
        return self.layout.minor >= since and bool(self.flags & flag)

    @property
    def has_managed_prefix(self) -> bool:
        """Whether an instance keeps its dict and weak references before its header."""
        return self._is_managed(offsets.MANAGED_DICT, 11) or self._is_managed(
            offsets.MANAGED_WEAKREF, 12
        )

    @cached_property
    def dict_offset(self) -> int:
        if self._is_managed(offsets.MANAGED_DICT, 11):
            return self.layout.offsets.managed_dict_offset
        return max(0, self._field(self.layout.offsets.type_dict_offset))

    @property
    def values_offset(self) -> int:
        """In 3.11, the offset of the pointer to an instance's attribute values. Otherwise 0."""
        is_apart = self.layout.minor == 11 and self.flags & offsets.MANAGED_DICT
        return offsets.MANAGED_VALUES_OFFSET if is_apart else 0

    @property
    def inline_offset(self) -> int:
        """From 3.13 on, the offset of attribute values that are inside an instance. Otherwise 0."""
        return self.basic_bytes if self._is_managed(offsets.INLINE_VALUES, 13) else 0

    def _own_members(self) -> Iterator[tuple[int, str]]:
        first = self._field(self.layout.offsets.type_members)
        if not first:
            return
        for member in range(first, first + MAX_MEMBERS * MEMBER_BYTES, MEMBER_BYTES):
            name, kind, offset = self.memory.words(member, 3)
            if not name:
                return
            if kind & 0xFFFFFFFF in OBJECT_MEMBERS and offset < MAX_OBJECT_BYTES:
                yield offset, self.memory.c_string(name)

    @cached_property
    def members(self) -> dict[int, str]:
        """The names of the `__slots__` and of a C type's object members, by offset."""
        return {offset: name for base in self.bases for offset, name in base._own_members()}
