"""The advice for a process whose memory is in no allocator that the heap walk knows."""

from collections.abc import Iterable

from memwhy.holder import allocator_of


def advice_on_allocators(libraries: Iterable[str]) -> str:
    """Return that advice, given the paths of the libraries that the process has loaded."""
    if name := next(filter(None, map(allocator_of, libraries)), None):
        return f"If that is {name}, this build of it is not known: run once without {name}."
    return (
        "Holders are found under glibc's malloc, Python's own, jemalloc, tcmalloc and mimalloc. "
        "If the program has an allocator of its own, such as a `#[global_allocator]` in Rust, "
        "build it once with the system's."
    )
