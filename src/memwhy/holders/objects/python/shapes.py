"""Tells scan/objects.c the layout of each Python type's instances, and reads back its counts."""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, byref, c_int64
from typing import Any

from memwhy.holders.objects.python import offsets
from memwhy.holders.objects.python.layouts import Python
from memwhy.holders.objects.python.objects import Objects
from memwhy.holders.objects.python.types import FRAMES, Type
from memwhy.holders.scanner import Listing, Scanner, array_of, library, words_struct

# A frame that was allocated after the census has no known size. The locals of most fit in this.
USUAL_LOCALS_BYTES = 128


class TypeShape(ctypes.Structure):
    """`struct type` in scan/scan.h. The census fills in `count` and `bytes`."""

    _fields_ = words_struct(
        *("address", "shared_keys", "form", "prefix_bytes", "basic_bytes", "item_bytes"),
        *("weak_offset", "dict_offset", "values_offset", "inline_offset", "buffer_offset"),
        *("is_open_ended", "list", "length_offset", "count", "bytes"),
    )


_Describe = CFUNCTYPE(c_int64, POINTER(TypeShape))


def _python_fields(python: Python) -> list[int]:
    """Return the members of `struct python`, in the order in which scan/ lists their names."""
    has_typed_keys = python.layout.minor >= 11
    fields = {name.lower(): value for name, value in vars(offsets).items()} | {
        **vars(python.layout.offsets),
        "is_free_threaded": python.layout.is_free_threaded,
        "type_type": python.type_type,
        "has_typed_keys": has_typed_keys,
        "has_values_header": python.layout.minor >= 13,
    }
    names = ctypes.string_at(ctypes.addressof(c_int64.in_dll(library(), "python_field_names")))
    return [fields[name] for name in names.decode().split()]


def _describe(kind: Type, shape: TypeShape) -> None:
    """Fill in the layout of a type's instances."""
    layout, has_gc = kind.layout, bool(kind.flags & offsets.HAS_GC)
    is_frame, is_code = kind.builtin in FRAMES and layout.minor >= 11, kind.builtin == "code"
    shape.form = kind.form
    shape.prefix_bytes = layout.gc_bytes if has_gc else 0
    shape.prefix_bytes += offsets.MANAGED_BYTES if kind.has_managed_prefix else 0
    shape.basic_bytes = kind.basic_bytes + (USUAL_LOCALS_BYTES if is_frame else 0)
    # The inline caches among a code object's bytecode hold no references.
    shape.item_bytes = 0 if is_frame or is_code else kind.item_bytes
    shape.weak_offset, shape.dict_offset = kind.weak_offset, kind.dict_offset
    shape.values_offset, shape.inline_offset = kind.values_offset, kind.inline_offset
    shape.buffer_offset = layout.offsets.buffer_data
    shape.shared_keys = kind.memory.word(kind.address + layout.class_keys)
    shape.list = Listing.CODE if is_code else Listing.NONE
    shape.length_offset = kind.length_offset
    # An extension may allocate more than its type declares, as cffi does.
    shape.is_open_ended = is_frame or (not has_gc and "." in kind.builtin)


class Shapes:
    """Answers a scanner's questions about types. Create it before the census.

    The census then lists the code objects, and the instances of each type for which `should_list`
    is true.
    """

    def __init__(
        self, objects: Objects, scanner: Scanner, should_list: Callable[[Type], bool]
    ) -> None:
        def describe(pointer: Any) -> int:
            shape = pointer.contents
            _describe(kind := objects.as_type(shape.address), shape)
            shape.list = Listing.OBJECTS if should_list(kind) else shape.list
            return 0

        self._scanner, self._callback = scanner, _Describe(scanner.callback(describe))
        scanner.call("walk_set_python", array_of(_python_fields(objects.python)), self._callback)

    def counted(self) -> list[TypeShape]:
        """Return each type that the census met, with the number and the bytes of its instances."""
        shapes = POINTER(TypeShape)()
        count = self._scanner.call("walk_types", byref(shapes))
        return [TypeShape.from_buffer_copy(shapes[index]) for index in range(count)]

    def listed(self) -> list[int]:
        """Return the addresses of the objects that `should_list` asked for."""
        return self._scanner.listed(Listing.OBJECTS)

    def code_objects(self) -> list[int]:
        return self._scanner.listed(Listing.CODE)
