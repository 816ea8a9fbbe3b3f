"""Print layouts.h, from the headers of the given interpreters.

Usage: generate_layouts.py PYTHON... > layouts.h
"""

import subprocess
import sys
import tempfile
from pathlib import Path

FIELDS = (
    "thread_frame, cframe_frame, frame_back, frame_code, frame_instruction, frame_owner",
    "frame_is_entry, instruction_bytes, code_file, code_name, code_first_line, code_bytecode",
    "ascii_data, compact_data",
)


def expressions(minor: int) -> list[str]:
    """One C expression for each field. -1 stands for a field that the version lacks."""

    def offset(struct: str, member: str, present: bool = True) -> str:
        return f"offsetof({struct}, {member})" if present else "-1"

    def since(*choices: tuple[int, str]) -> str:
        return next(name for first, name in choices if minor >= first)

    frame = since((11, "_PyInterpreterFrame"), (7, "PyFrameObject"))
    return [
        offset("PyThreadState", since((13, "current_frame"), (11, "cframe"), (7, "frame"))),
        offset("_PyCFrame", "current_frame", minor in (11, 12)),
        offset(frame, since((11, "previous"), (7, "f_back"))),
        offset(frame, since((13, "f_executable"), (7, "f_code"))),
        offset(frame, since((13, "instr_ptr"), (11, "prev_instr"), (7, "f_lasti"))),
        offset(frame, "owner", minor >= 12),
        offset(frame, "is_entry", minor == 11),
        "2" if minor == 10 else "1",
        offset("PyCodeObject", "co_filename"),
        offset("PyCodeObject", "co_name"),
        offset("PyCodeObject", "co_firstlineno"),
        offset("PyCodeObject", "co_code_adaptive", minor >= 11),
        "sizeof(PyASCIIObject)",
        "sizeof(PyCompactUnicodeObject)",
    ]


def row(python: str) -> str:
    query = "import sys, sysconfig; print(sys.version_info[1], sysconfig.get_path('include'))"
    version, include = subprocess.check_output([python, "-c", query], text=True).split(maxsplit=1)
    minor = int(version)
    header = "internal/pycore_interpframe.h" if minor >= 14 else "internal/pycore_frame.h"
    prints = "".join(f'printf(", %d", (int){each});' for each in expressions(minor))
    source = f"""
        #include <Python.h>
        #include <stddef.h>
        #include <{header if minor >= 11 else "frameobject.h"}>
        int main(void) {{ {prints} }}
    """
    with tempfile.TemporaryDirectory() as folder:
        program = str(Path(folder) / "offsets")
        flags = ["-DPy_BUILD_CORE", f"-I{include.strip()}", "-o", program]
        subprocess.run(["cc", *flags, "-xc", "-"], input=source, text=True, check=True)
        return f'    {{"3.{minor}."{subprocess.check_output(program, text=True)}}},'


def main() -> None:
    print("/* Struct offsets in each CPython version. Made by generate_layouts.py. */")
    print("struct python_layout {\n    char version[8];")
    print(*(f"    int {line};" for line in FIELDS), sep="\n")
    print("};\n\nstatic const struct python_layout PYTHON_LAYOUTS[] = {")
    print(*map(row, sys.argv[1:]), "};", sep="\n")


if __name__ == "__main__":
    main()
