"""The names and versions of jars, and which of them has a class."""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress

from memwhy.probes.code.packages import InstalledPackage

UNKNOWN_VERSION = "unknown"
MAX_MANIFEST_BYTES = 1 << 20
_NAME = re.compile(r"(.+?)-(\d[\w.+-]*?)(?:-(?:linux|osx|macosx|windows|natives)\b.*)?")
_VERSION = re.compile(rb"^(?:(?:Implementation|Bundle)-Version: *|version=)([\w.+-]+)", re.M)
_MAIN = re.compile(rb"^(Start|Main)-Class: *([\w.$]+)", re.M)
_DAMAGE = (OSError, KeyError, ValueError, NotImplementedError, RuntimeError, zipfile.BadZipFile)


def _named(path: str) -> InstalledPackage:
    stem = os.path.splitext(os.path.basename(path))[0]
    match = _NAME.fullmatch(stem)
    return (
        InstalledPackage(match[1], match[2]) if match else InstalledPackage(stem, UNKNOWN_VERSION)
    )


def _package(path: str, jar: zipfile.ZipFile) -> InstalledPackage:
    """Name a jar by its real file name, as Maven writes it, or else by the version inside it.
    Symbolic links are resolved because Debian links a plain name to the versioned file."""
    package = _named(os.path.realpath(path))
    if package.version == UNKNOWN_VERSION:
        poms = [name for name in jar.namelist() if name.endswith(f"/{package.name}/pom.properties")]
        for name in ("META-INF/MANIFEST.MF", *poms):
            with suppress(*_DAMAGE), jar.open(name) as file:
                if version := _VERSION.search(file.read(MAX_MANIFEST_BYTES)):
                    return InstalledPackage(package.name, version[1].decode())
    return package


def _opened(paths: Iterable[str]) -> Iterator[tuple[InstalledPackage, zipfile.ZipFile]]:
    for path in filter(os.path.isfile, sorted(paths)):
        with suppress(*_DAMAGE), zipfile.ZipFile(path) as jar:
            yield _package(path, jar), jar


def versions(paths: Iterable[str]) -> dict[str, str]:
    """Return the jars' versions by name, including nested jars, as in Spring Boot or a war."""
    found: dict[str, str] = {}
    for package, jar in _opened(paths):
        found.update([package, *(_named(n) for n in jar.namelist() if n.endswith(".jar"))])
    return found


def owner_of(symbols: Iterable[str], paths: Iterable[str]) -> InstalledPackage | None:
    """Return the jar that declares one of these native methods, given by their JNI symbols."""
    wanted = tuple(symbols)
    for package, jar in _opened(paths):
        classes = (
            name.removesuffix(".class") for name in jar.namelist() if name.endswith(".class")
        )
        escaped = (name.replace("_", "_1").replace("$", "_00024") for name in classes)
        prefixes = tuple(f"Java_{name.replace('/', '_')}_" for name in escaped)
        if any(symbol.startswith(prefixes) for symbol in wanted):
            return package
    return None


def _main_class(started: str, jars: Iterable[tuple[InstalledPackage, zipfile.ZipFile]]) -> str:
    for _, jar in jars:
        if os.path.basename(jar.filename or "") == os.path.basename(started):
            with suppress(*_DAMAGE), jar.open("META-INF/MANIFEST.MF") as manifest:
                named = dict(_MAIN.findall(manifest.read(MAX_MANIFEST_BYTES)))
                return str(named.get(b"Start") or named[b"Main"], "ascii")
    return started.rpartition("/")[2]


def libraries_of(
    classes: Iterable[str], paths: Iterable[str], started: str
) -> dict[str, InstalledPackage]:
    """Return the library of each class that has one. `started` is the main class or jar.

    The user's own classes are in no jar, or share their first two package components with the main
    class, as in `com.example`. In a fat jar, a library is known only by those two components.
    """
    paths = sorted(paths)
    main = _main_class(started, _opened(paths))
    wanted = {
        f"{name.replace('.', '/')}.class": name
        for name in classes
        if "." in name and name.split(".")[:-1][:2] != main.split(".")[:-1][:2]
    }
    found = {}
    for package, jar in _opened(paths):
        members = set(jar.namelist())
        is_bundle = f"{main.replace('.', '/')}.class" in members
        for name in map(wanted.__getitem__, wanted.keys() & members):
            words = ".".join(name.split(".")[:-1][:2])
            found[name] = InstalledPackage(words, UNKNOWN_VERSION) if is_bundle else package
    return found
