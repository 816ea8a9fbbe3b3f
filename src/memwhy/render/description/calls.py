"""Short, readable names for the calls on an allocation's stack.

A site's "caller" is its innermost frame in the user's own code. The calls of interest lie between
that frame and the allocator.
"""

import posixpath
import re
from itertools import takewhile

from memwhy.model.report import ReportedSite, StackFrame
from memwhy.model.sites import CUDA_LIBRARY, FOREIGN_CALL

SHOWN_CALLS = 2
MAX_CALL_CHARS = 44
# Functions that only forward a call, and so say nothing about what was allocated.
_DISPATCH = re.compile(
    r"(?i)vectorcall|_call|^_?Py(Eval|Number)_|^binary_i?op|^ffi_|_Malloc$|TpCall|start|main"
)


def _without_templates(name: str) -> str:
    while (shorter := re.sub(r"(?<=\w)<[^<>]*>", "", name)) != name:
        name = shorter
    return name


def call_name(frame: StackFrame) -> str:
    """Return the frame's name without arguments, templates or Cython's prefixes, cut to fit a line.

    A frame with no symbol is named by its library and offset.
    """
    if not frame.function:
        library = posixpath.basename(frame.library or "?").partition(".")[0]
        return f"{library}+{frame.offset:#x}" if frame.offset is not None else library
    if not frame.library:
        return frame.function
    name = _without_templates(frame.function).replace("(anonymous namespace)::", "")
    name = re.sub(r"^__pyx_\w*_\d+(?=[A-Za-z_])|(?<=\w)(?<!operator)\(.*", "", name)
    return name if len(name) <= MAX_CALL_CHARS else f"...{name[3 - MAX_CALL_CHARS :]}"


def _is_caller(frame: StackFrame, site: ReportedSite) -> bool:
    caller, place = site.caller, (frame.file or frame.library, frame.line, frame.function)
    return caller is not None and place == (caller.file, caller.line, caller.function)


def calls_below_caller(site: ReportedSite) -> list[StackFrame]:
    """Return the frames between the user's line and the allocator, outermost first.

    Frames of the interpreter and libc are left out, unless there are no others.
    """
    below = [*takewhile(lambda frame: not _is_caller(frame, site), site.stack)]
    named = [frame for frame in below if not frame.folded]
    # For a plain Python object, the interpreter's outermost function says what was made.
    specific = [frame for frame in below if frame.function and not _DISPATCH.search(frame.function)]
    return named[::-1] or specific[-1:]


def call_path(site: ReportedSite) -> str:
    """Return the innermost calls down to the allocator, as "outer > inner", or else the CUDA
    call."""
    frames = calls_below_caller(site)
    if cuda := next((frame for frame in frames if CUDA_LIBRARY.search(frame.library or "")), None):
        return f"{call_name(cuda)} in {posixpath.basename(cuda.library or '')}"
    named = [frame for frame in frames if frame.function]
    names = list(dict.fromkeys(map(call_name, named)))[-SHOWN_CALLS:]
    if frames and not frames[-1].function:
        names = [*names[-1:], call_name(frames[-1])]
    return " > ".join(names)


def native_entry(site: ReportedSite, is_from_python: bool) -> str:
    """Return the name of the call by which the user's line entered a native library, or "".

    From Python, only a call through ctypes or cffi has a useful name. Rust compiles its crates into
    the user's binary, so those are recognised by their source path.
    """
    below = [*takewhile(lambda frame: not _is_caller(frame, site), site.stack)][::-1]
    if is_from_python:
        is_binding = [bool(FOREIGN_CALL.search(frame.library or "")) for frame in below]
        below = below[len(below) - is_binding[::-1].index(True) :] if any(is_binding) else []
    entries = (each for each in below if not each.folded or "/.cargo/" in (each.file or ""))
    entry = next(entries, None)
    # MPI libraries define MPI_Foo as an alias of PMPI_Foo.
    return re.sub("^P(?=MPI_)", "", call_name(entry)) if entry and entry.function else ""
