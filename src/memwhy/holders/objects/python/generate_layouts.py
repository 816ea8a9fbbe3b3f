"""Prints layouts.json, the offsets of CPython's fields, from the given interpreters' headers.

Usage: python -P generate_layouts.py PYTHON... > layouts.json
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

FRAME, THREAD, INTERPRETER = "_PyInterpreterFrame", "PyThreadState", "PyInterpreterState"
# For each field of `Layout`, the struct and member that hold it from each minor version on.
MEMBERS: dict[str, dict[int, str | None]] = {
    "thread_frame": {7: f"{THREAD},frame", 11: f"{THREAD},cframe", 13: f"{THREAD},current_frame"},
    "cframe_frame": {11: "_PyCFrame,current_frame", 13: None},
    "frame_back": {7: "PyFrameObject,f_back", 11: f"{FRAME},previous"},
    "frame_code": {7: "PyFrameObject,f_code", 11: f"{FRAME},f_code", 13: f"{FRAME},f_executable"},
    "frame_locals": {7: "PyFrameObject,f_localsplus", 11: f"{FRAME},localsplus"},
    "frame_instruction": {
        7: "PyFrameObject,f_lasti",
        11: f"{FRAME},prev_instr",
        13: f"{FRAME},instr_ptr",
    },
    "frame_object_frame": {11: "PyFrameObject,f_frame"},
    "generator_frame": {11: "PyGenObject,gi_iframe"},
    "code_file": {7: "PyCodeObject,co_filename"},
    "code_name": {7: "PyCodeObject,co_name", 11: "PyCodeObject,co_qualname"},
    "code_first_line": {7: "PyCodeObject,co_firstlineno"},
    "code_lines": {7: "PyCodeObject,co_lnotab", 10: "PyCodeObject,co_linetable"},
    "code_bytecode": {11: "PyCodeObject,co_code_adaptive"},
    "code_names": {7: "PyCodeObject,co_names"},
    "code_locals": {7: "PyCodeObject,co_varnames", 11: "PyCodeObject,co_localsplusnames"},
    "code_cells": {7: "PyCodeObject,co_cellvars", 11: None},
    "code_frees": {7: "PyCodeObject,co_freevars", 11: None},
    "code_arguments": {7: "PyCodeObject,co_argcount"},
    "code_stack_size": {7: "PyCodeObject,co_stacksize"},
    "function_code": {7: "PyFunctionObject,func_code"},
    "function_closure": {7: "PyFunctionObject,func_closure"},
    "function_defaults": {7: "PyFunctionObject,func_defaults"},
    "function_keyword_defaults": {7: "PyFunctionObject,func_kwdefaults"},
    "function_module": {7: "PyFunctionObject,func_module"},
    "class_name": {7: "PyHeapTypeObject,ht_qualname"},
    "class_keys": {7: "PyHeapTypeObject,ht_cached_keys"},
    "runtime_gc": {7: "_PyRuntimeState,gc", 9: None},
    "interpreter_gc": {9: f"{INTERPRETER},gc"},
    "interpreter_atexit": {10: f"{INTERPRETER},atexit.callbacks"},
    "gc_enabled": {7: "struct _gc_runtime_state,enabled"},
    "gc_generations": {7: "struct _gc_runtime_state,generations", 14: None},
    "gc_youngest": {7: "struct _gc_runtime_state,generation0", 14: None},
}
SIZES = {
    "thread_bytes": THREAD,
    "gc_bytes": "PyGC_Head",
    "ascii_data": "PyASCIIObject",
    "compact_data": "PyCompactUnicodeObject",
}
# From 3.13 on, a process publishes these offsets in `_Py_DebugOffsets`, and a patch release may
# change them. They are stored with the prefix `listed_`, as positions in that table.
DEBUG_OFFSETS = {
    "is_free_threaded": "free_threaded",
    "thread_bytes": "thread_state.size",
    "thread_frame": "thread_state.current_frame",
    "frame_back": "interpreter_frame.previous",
    "frame_code": "interpreter_frame.executable",
    "frame_locals": "interpreter_frame.localsplus",
    "code_file": "code_object.filename",
    "code_name": "code_object.qualname",
    "frame_instruction": "interpreter_frame.instr_ptr",
    "code_first_line": "code_object.firstlineno",
    "code_lines": "code_object.linetable",
    "code_bytecode": "code_object.co_code_adaptive",
    "code_locals": "code_object.localsplusnames",
    "code_arguments": "code_object.argcount",
    "ascii_data": "unicode_object.asciiobject_size",
    "runtime_interpreter": "runtime_state.interpreters_head",
    "interpreter_threads": "interpreter_state.threads_head",
    "interpreter_gc": "interpreter_state.gc",
}
FREE_THREADED = {
    "gc_bytes": "0",
    "listed_code_copies": "offsetof(_Py_DebugOffsets, code_object.co_tlbc)",
    "listed_frame_copy": "offsetof(_Py_DebugOffsets, interpreter_frame.tlbc_index)",
}
HEADERS = (
    *("frameobject.h", "internal/pystate.h", "internal/pycore_pystate.h"),
    *("internal/pycore_runtime.h", "internal/pycore_interp.h", "internal/pycore_frame.h"),
    "internal/pycore_interpframe.h",
)


def expressions(minor: int) -> dict[str, str]:
    """Return the C expression for each field of the layout of Python 3.`minor`."""
    found = {name: f"sizeof({struct})" for name, struct in SIZES.items()}
    for name, choices in MEMBERS.items():
        if member := choices.get(max((first for first in choices if first <= minor), default=0)):
            found[name] = f"offsetof({member})"
    for name, member in DEBUG_OFFSETS.items() if minor >= 13 else ():
        found[f"listed_{name}"] = f"offsetof(_Py_DebugOffsets, {member})"
    return found


def _evaluated(include: Path, wanted: dict[str, str], *flags: str) -> dict[str, int]:
    """Compile and run a program that prints the `wanted` expressions, and return their values."""
    headers = ["Python.h", "stddef.h", *(each for each in HEADERS if (include / each).exists())]
    source = "".join(f"#include <{header}>\n" for header in headers)
    prints = "".join(f'printf("%d ", (int){each});' for each in wanted.values())
    with tempfile.TemporaryDirectory() as scratch:
        program, folders = f"{scratch}/offsets", (f"-I{include}", f"-I{include}/internal/mimalloc")
        command = ["cc", "-DPy_BUILD_CORE", *flags, *folders, "-o", program, "-xc", "-"]
        subprocess.run(command, input=f"{source}int main() {{ {prints} }}", text=True, check=True)
        values = subprocess.check_output(program).split()
    return dict(zip(wanted, map(int, values), strict=True))


def layouts(python: str) -> Iterator[tuple[str, dict[str, int]]]:
    """Yield the name and the layout of an interpreter's build. From 3.14 on, the same headers give
    the free-threaded build's too."""
    query = "import sys, sysconfig; print(sys.version_info[1], sysconfig.get_path('include'))"
    version, folder = subprocess.check_output([python, "-c", query], text=True).split(maxsplit=1)
    include, wanted = Path(folder.strip()), expressions(int(version))
    yield version, _evaluated(include, wanted)
    if int(version) >= 14:
        yield f"{version}t", _evaluated(include, wanted | FREE_THREADED, "-DPy_GIL_DISABLED")


if __name__ == "__main__":
    found = (each for python in sys.argv[1:] for each in layouts(python))
    rows = (f'"{build}": {json.dumps(row)}' for build, row in found)
    print("{", ",\n".join(rows), "}", sep="\n")
