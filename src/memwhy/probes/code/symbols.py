"""Symbolizes native addresses: from DWARF where a file has it, and else from its symbol table."""

import os
import re
from contextlib import suppress
from typing import Any

import pycxxfilt

from memwhy.probes.elf import Elf

Call = tuple[str, str | None, int | None]  # function, file and line

DEBUG_FOLDER = "/usr/lib/debug/.build-id"
MAX_NAME_CHARS = 400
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
    """Return the readable form of a C++, Rust or Fortran symbol, without compiler suffixes."""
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


def _variable(name: str) -> str:
    """Undo a Fortran compiler's suffix: `_` on a common block's name, or a number on a local's."""
    if name in ("__BLNK__", "_BLNK__"):
        return "common //"
    if block := re.fullmatch(r"((?!.*_mp_)[a-z]\w*)_", name):
        return f"common /{block[1]}/"
    return re.sub(r"\.\d+$", "", name)


def _calls_from_dwarf(elf: Elf, addresses: list[int]) -> dict[int, list[Call]]:
    from symbolic.debuginfo import Archive
    from symbolic.exceptions import SymbolicError

    base = elf.segments[0].address
    try:
        cache: Any = next(Archive.open(elf.path).iter_objects()).make_symcache()
    except SymbolicError:
        return {}
    found = {address: cache.lookup(address - base) for address in addresses if address >= base}
    return {
        address: [(demangle(each.symbol), each.full_path, each.line or None) for each in places]
        for address, places in found.items()
        if places and places[0].line
    }


def _resolve(elf: Elf, addresses: list[int], max_dwarf_bytes: int) -> dict[int, list[Call]]:
    calls: dict[int, list[Call]] = {
        address: [(demangle(_variable(each.name) if each.is_variable else each.name), None, None)]
        for address, each in elf.symbols_at(addresses).items()
    }
    if 0 < elf.unpacked_bytes(b".debug_info") <= max_dwarf_bytes:
        for address, inlined in _calls_from_dwarf(elf, addresses).items():
            # For a static C++ function, DWARF may lack the namespace that its symbol has.
            outermost = calls[address][0][0] if address in calls else inlined[-1][0]
            if _FORTRAN_FILE.fullmatch(inlined[-1][1] or ""):
                outermost = "main program" if outermost == "MAIN__" else outermost.removesuffix("_")
            calls[address] = [*inlined[:-1], (outermost, *inlined[-1][1:])]
    return calls


def resolve(
    paths: list[str], build_id: str | None, addresses: list[int], max_dwarf_bytes: int
) -> tuple[dict[int, list[Call]], int]:
    """Return the calls at each address (inlined ones first), and the binary's mtime in ns.

    `paths` are the places where the binary may be. One whose build id differs was rebuilt, and is
    skipped. DWARF larger than `max_dwarf_bytes` is not read.
    """
    addresses = sorted(addresses)
    debug_file = f"{DEBUG_FOLDER}/{build_id[:2]}/{build_id[2:]}.debug" if build_id else ""
    for path in filter(os.path.isfile, [debug_file, *paths]):
        elf = Elf(path)
        if elf.segments and build_id in (None, elf.build_id()):
            with suppress(OSError):
                return _resolve(elf, addresses, max_dwarf_bytes), os.stat(path).st_mtime_ns
    return {}, 0
