"""Classifies a file by its path: the user's code, a package, the standard library and so on."""

import os
import re

from memwhy.probes.runtimes.identity import PLATFORM_FILE

USER = "user"
PACKAGE = "package"
STANDARD = "standard"  # Python's own library
GENERATED = "generated"  # compiled from a string
INTERPRETER = "interpreter"
RUNTIME = "runtime"  # libc and its like, which allocate only on behalf of others
SYSTEM = "system"

SITE_FOLDER = re.compile(r".*/(?:site|dist)-packages(?=/)")
_STANDARD = re.compile(r"/lib(?:64)?/python\d\.?\d+t?(?:/|\.zip/)")
_INTERPRETER = re.compile(
    r"(?:lib)?python\d[\d.]*[dmt]*(?:\.so[\d.]*)?|python|platform-python[\d.]*"
)
_RUNTIME = re.compile(
    r"(?:ld-linux.*|lib(?:c|m|dl|rt|pthread|stdc\+\+|c\+\+|c\+\+abi|gcc_s|ffi|memwhy|memwhy-new"
    r"|jemalloc|tcmalloc\w*|mimalloc|gomp|omp|iomp5|gfortran|ifcore\w*|flang\w*)(?:-[\w.]+)?)\.so[\d.]*"
)
# cloudpickle gives this name to the user's functions, when Dask or Ray sends them to a worker.
_SENT_BY_VALUE = "<dynamic-code>"


def of_python_file(path: str) -> str:
    """Return the origin of a `co_filename`: USER, PACKAGE, STANDARD or GENERATED."""
    if path.startswith("<frozen "):
        return STANDARD
    if path.startswith("<"):
        return USER if path == _SENT_BY_VALUE else GENERATED
    if SITE_FOLDER.match(path) or ".egg/" in path:
        return PACKAGE
    return STANDARD if _STANDARD.search(path) else USER


def of_binary(path: str) -> str:
    """Return the origin of an executable or a shared library: one of the constants above."""
    name = os.path.basename(path.removesuffix(" (deleted)"))
    if _INTERPRETER.fullmatch(name):
        return INTERPRETER
    if _RUNTIME.fullmatch(name):
        return RUNTIME
    if SITE_FOLDER.match(path):
        return PACKAGE
    if _STANDARD.search(path):
        return STANDARD
    if PLATFORM_FILE.fullmatch(name):
        return SYSTEM
    is_system = path.startswith(("/usr/", "/lib", "/bin/", "/sbin/"))
    return SYSTEM if is_system and not path.startswith(("/usr/local/", "/usr/src/")) else USER
