"""Names for native addresses: from DWARF where a file has it, and else from its symbols."""

import bisect
import os
import re
import struct
from typing import Any, BinaryIO, cast

import pycxxfilt
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import NoteSection, StringTableSection

Call = tuple[str, str | None, int | None]

DEBUG_FOLDER = "/usr/lib/debug/.build-id"
MAX_NAME_CHARS = 400
_SYMBOL = struct.Struct("<IBxHQQ")
_VARIABLE, _NAMED_TYPES = 1, (1, 2, 10)  # STT_OBJECT, STT_FUNC, STT_GNU_IFUNC
_RUST_ESCAPES = {
    "SP": "@",
    "BP": "*",
    "RF": "&",
    "LT": "<",
    "GT": ">",
    "LP": "(",
    "RP": ")",
    "C": ",",
}
_COMPILER_SUFFIX = re.compile(
    r"(\.(cold|part|isra|constprop|lto_priv|llvm|localalias|_omp_fn)(\.\d+)?)+$"
)
# A procedure or variable of a module, as gfortran, Intel's compilers and flang name it.
_FORTRAN = re.compile(
    r"__([a-z]\w*?)_MOD_(\w+)|([a-z]\w*?)_mp_([a-z]\w*)_|_QM([a-z0-9_]+)[PE](\w+)"
)
_FORTRAN_FILE = re.compile(r".*\.f(or|tn|\d\d)?", re.I)


def _rust_escape(match: re.Match[str]) -> str:
    code = match[1]
    return chr(int(code[1:], 16)) if code[0] == "u" else _RUST_ESCAPES.get(code, match[0])


def demangle(name: str) -> str:
    name = _COMPILER_SUFFIX.sub("", name.partition("@")[0])
    if fortran := _FORTRAN.fullmatch(name):
        return "::".join(filter(None, fortran.groups()))[:MAX_NAME_CHARS]
    try:
        name = (pycxxfilt.demangle(name) if name.startswith(("_Z", "_R")) else None) or name
    except ValueError:
        pass
    # Rust's older scheme is the C++ one, with escapes of its own and a hash at the end.
    if legacy := re.fullmatch(r"(.*)::h[0-9a-f]{16}", name):
        name = re.sub(r"(^|::)_\$", r"\1$", legacy[1]).replace("..", "::")
        name = re.sub(r"\$(u[0-9a-f]{2}|[A-Z]{1,2})\$", _rust_escape, name)
    return name[:MAX_NAME_CHARS]


def _build_id(elf: ELFFile) -> str | None:
    sections = (each for each in elf.iter_sections("SHT_NOTE") if isinstance(each, NoteSection))
    notes = (note for section in sections for note in section.iter_notes())
    return next((note["n_desc"] for note in notes if note["n_type"] == "NT_GNU_BUILD_ID"), None)


def _variable(name: str) -> str:
    """Fortran's compilers add an underscore to a common block's name, and a number to a local's."""
    if name in ("__BLNK__", "_BLNK__"):
        return "common //"
    if block := re.fullmatch(r"((?!.*_mp_)[a-z]\w*)_", name):
        return f"common /{block[1]}/"
    return re.sub(r"\.\d+$", "", name)


def _names_from_symbols(elf: ELFFile, addresses: list[int]) -> dict[int, str]:
    """A name is given only if its function spans the address. In a stripped file, the nearest
    exported symbol is nearly always some other function."""
    names: dict[int, str] = {}
    for kind in ("SHT_DYNSYM", "SHT_SYMTAB"):
        for section in elf.iter_sections(kind):
            strings = cast(StringTableSection, elf.get_section(section["sh_link"]))
            for name, info, index, start, size in _SYMBOL.iter_unpack(section.data()):
                if info & 15 not in _NAMED_TYPES or not index:
                    continue
                first = bisect.bisect_left(addresses, start)
                for address in addresses[first : bisect.bisect_left(addresses, start + size)]:
                    text = strings.get_string(name)
                    names.setdefault(address, _variable(text) if info & 15 == _VARIABLE else text)
    return names


def _dwarf_bytes(elf: ELFFile) -> int:
    section = elf.get_section_by_name(".debug_info")
    return int(section.data_size) if section and section["sh_type"] != "SHT_NOBITS" else 0


def _calls_from_dwarf(path: str, elf: ELFFile, addresses: list[int]) -> dict[int, list[Call]]:
    from symbolic.debuginfo import Archive
    from symbolic.exceptions import SymbolicError

    base = min(segment["p_vaddr"] for segment in elf.iter_segments("PT_LOAD"))
    try:
        cache: Any = next(Archive.open(path).iter_objects()).make_symcache()
    except SymbolicError:
        return {}
    found = {address: cache.lookup(address - base) for address in addresses if address >= base}
    return {
        address: [(demangle(each.symbol), each.full_path, each.line or None) for each in places]
        for address, places in found.items()
        if places and places[0].line
    }


def _resolve(file: BinaryIO, addresses: list[int], max_dwarf_bytes: int) -> dict[int, list[Call]]:
    elf = ELFFile(file)
    calls: dict[int, list[Call]] = {
        address: [(demangle(name), None, None)]
        for address, name in _names_from_symbols(elf, addresses).items()
    }
    if 0 < _dwarf_bytes(elf) <= max_dwarf_bytes:
        for address, inlined in _calls_from_dwarf(file.name, elf, addresses).items():
            # For a static C++ function, DWARF may lack the namespace that its symbol has.
            outermost = calls[address][0][0] if address in calls else inlined[-1][0]
            if _FORTRAN_FILE.fullmatch(inlined[-1][1] or ""):
                outermost = "main program" if outermost == "MAIN__" else outermost.removesuffix("_")
            calls[address] = [*inlined[:-1], (outermost, *inlined[-1][1:])]
    return calls


def resolve(
    paths: list[str], build_id: str | None, addresses: list[int], max_dwarf_bytes: int
) -> tuple[dict[int, list[Call]], int]:
    """The calls at each address, and the file's time of modification in ns. `paths` are the places
    where the file may be. One that was rebuilt since is not used."""
    addresses = sorted(addresses)
    debug_file = f"{DEBUG_FOLDER}/{build_id[:2]}/{build_id[2:]}.debug" if build_id else ""
    for path in filter(os.path.isfile, [debug_file, *paths]):
        try:
            with open(path, "rb") as file:
                if build_id is None or _build_id(ELFFile(file)) == build_id:
                    built_ns = os.fstat(file.fileno()).st_mtime_ns
                    return _resolve(file, addresses, max_dwarf_bytes), built_ns
        except (OSError, ELFError, struct.error, ValueError):
            continue
    return {}, 0
