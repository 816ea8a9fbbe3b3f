"""Finds CPython in a process, and the offsets of the fields that differ between its versions."""

import os
from functools import cached_property
from typing import NamedTuple

import msgspec

from memwhy.holders.objects.python.offsets import Offsets
from memwhy.holders.sources.libraries import Libraries
from memwhy.holders.sources.memory import Memory, Unreadable

# Before 3.11 there is no `Py_Version`. A version then shows in the newest function it exports.
_FIRST_EXPORTS = {10: "PyGC_Enable", 9: "PyFrame_GetBack", 8: "PyConfig_Clear", 7: "PyContext_New"}
_FREE_THREADED = "_Py_DecRefShared"
_EXPORTS = {"PyType_Type", "_PyRuntime", "Py_Version", _FREE_THREADED, *_FIRST_EXPORTS.values()}
# In layouts.json, a name with this prefix gives where `_Py_DebugOffsets` has the field's offset.
_LISTED = "listed_"


class Layout(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """One build's offsets and sizes in bytes, from layouts.json, which generate_layouts.py writes.
    None stands for a field that the version lacks."""

    minor: int
    is_free_threaded: int = 0
    gc_bytes: int
    ascii_data: int
    compact_data: int
    runtime_interpreter: int | None = None
    runtime_gc: int | None = None
    interpreter_threads: int | None = None
    interpreter_gc: int | None = None
    interpreter_atexit: int | None = None
    gc_enabled: int
    gc_generations: int | None = None
    gc_youngest: int | None = None
    thread_bytes: int
    thread_frame: int
    cframe_frame: int | None = None
    frame_back: int
    frame_code: int
    frame_locals: int
    frame_instruction: int
    frame_object_frame: int | None = None
    generator_frame: int | None = None
    code_file: int
    code_name: int
    code_names: int
    code_first_line: int
    code_lines: int
    code_bytecode: int | None = None
    # With no GIL each thread runs a copy of the bytecode, and a frame has the copy's number.
    code_copies: int | None = None
    frame_copy: int | None = None
    code_locals: int
    code_cells: int | None = None
    code_frees: int | None = None
    code_arguments: int
    code_stack_size: int
    function_code: int
    function_closure: int
    function_defaults: int
    function_keyword_defaults: int
    function_module: int
    class_name: int
    class_keys: int

    @cached_property
    def offsets(self) -> Offsets:
        """The offsets that need no table."""
        return Offsets(self.minor, bool(self.is_free_threaded))


class Python(NamedTuple):
    """The CPython in one process."""

    layout: Layout
    type_type: int  # the address of `PyType_Type`
    runtime: int  # the address of `_PyRuntime`


def _layout(memory: Memory, exports: dict[str, int]) -> Layout:
    if "Py_Version" in exports:
        minor = memory.word(exports["Py_Version"]) >> 16 & 0xFF
    else:
        minor = next((minor for minor, name in _FIRST_EXPORTS.items() if name in exports), 0)
    # importlib.resources would add 2 MiB to a helper that lives as long as the job.
    with open(os.path.join(os.path.dirname(__file__), "layouts.json"), "rb") as file:
        table = file.read()
    build = f"{minor}t" if _FREE_THREADED in exports else str(minor)
    fields = msgspec.json.decode(table, type=dict[str, dict[str, int]]).get(build)
    if fields is None or "_PyRuntime" not in exports:
        raise Unreadable("python")
    fields |= {
        name.removeprefix(_LISTED): memory.word(exports["_PyRuntime"] + offset)
        for name, offset in fields.items()
        if name.startswith(_LISTED)
    }
    return msgspec.convert({"minor": minor, **fields}, Layout)


def find_python(memory: Memory, libraries: Libraries) -> Python | None:
    """Return the process's CPython, or None if it has none.

    Raises `Unreadable` for a Python that cannot be decoded. Walked as native code, it would seem to
    keep every object alive through its GC's lists.
    """
    named = [each for each in libraries.all if os.path.basename(each.path).startswith("libpython")]
    for library in filter(None, [libraries.program(), *named]):
        exports = library.exports(*_EXPORTS)
        if "PyType_Type" in exports and len(exports) > 1:
            return Python(_layout(memory, exports), exports["PyType_Type"], exports["_PyRuntime"])
        if "PyType_Type" in exports and library in named:
            raise Unreadable("python")
    if named or os.path.basename(memory.program() or "").startswith(("python", "pypy")):
        raise Unreadable("python")
    return None
