"""Probes that read a process's runtime from outside, one runtime a file or a folder. `probe` has
their interface, and `registry` lists them. This package may import the other probes."""

from collections.abc import Iterable


def is_own_heap(name: str) -> bool:
    """Whether a file in shared memory is really one process's heap, as ZGC's is."""
    return name.startswith("/memfd:java_heap")


def package_of(symbols: Iterable[str], archives: Iterable[str]) -> tuple[str, str] | None:
    """Return the name and version of the jar that brought the native library with these symbols."""
    from memwhy.probes.runtimes.jvm import jars

    native_methods = [name for name in symbols if name.startswith("Java_")]
    return jars.owner_of(native_methods, archives) if native_methods else None
