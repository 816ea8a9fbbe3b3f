"""Frames of Java code, from Flight Recorder's names, and the Java callers of native memory.

The tracer's stack ends where Java called native code. Flight Recorder samples threads inside native
methods, and the making of the objects that own native memory. Those samples are matched to the
tracer's sites by the native method, so they show who calls it, and not whose memory is kept.
"""

import re
from collections.abc import Mapping
from itertools import takewhile

from memwhy.model.recording import Process
from memwhy.model.sites import Frame, Site
from memwhy.runtimes.jvm import native
from memwhy.runtimes.jvm.counters import DIRECT
from memwhy.runtimes.profiles import fact_of

Call = tuple[str, str, int]  # class, method and line
PLATFORM = re.compile(r"(javax?|jdk|sun|com\.sun|kotlin|scala)\.")
_MAKES_DIRECT = re.compile(r"java\.nio\.(Direct)?ByteBuffer$|.*io\.netty\.buffer\.")
# The streams that make their own Deflater or Inflater.
_STREAMS = {
    "java.util.zip.Deflater": re.compile(r"java\.util\.zip\.(Deflater|\w+OutputStream)$"),
    "java.util.zip.Inflater": re.compile(r"java\.util\.zip\.(Inflater|\w+InputStream)$"),
}


class Frames:
    """Converts Flight Recorder's calls to frames, with the library of each class."""

    def __init__(self, process: Process) -> None:
        self._libraries = fact_of(process, "java-libraries", dict[str, tuple[str, str]]) or {}

    def _frame(self, class_name: str, method: str, line: int) -> Frame:
        """Build a frame. The file is not recorded, but is nearly always named for the outer
        class."""
        package, version = self._libraries.get(class_name, (None, None))
        return Frame(
            function=f"{class_name.rpartition('.')[2]}.{method}",
            file=class_name.partition("$")[0].replace(".", "/") + ".java",
            line=line if line > 0 else None,
            origin="package" if package else "standard" if PLATFORM.match(class_name) else "user",
            package=package,
            version=version,
        )

    def of(self, stack: tuple[Call, ...]) -> tuple[Frame, ...]:
        return tuple(self._frame(*call) for call in stack)


def _is_caller(site: Site, class_name: str, method: str) -> bool:
    """True if a Java stack whose innermost frame is this method can have led to the site."""
    if native.heap_of(site) == DIRECT:
        is_owner = _MAKES_DIRECT.match(class_name) and not method.endswith("0")
        return bool(is_owner) or method.endswith("allocateMemory0")
    called = native.method_of(site) or ""
    streams = _STREAMS.get(called.rpartition(".")[0])
    is_made = bool(streams and method == "<init>" and streams.match(class_name))
    return is_made or called == f"{class_name}.{method}"


def _trim_to_library(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """Cut a stack with no user code, as in an event loop, where it leaves the allocating
    library."""
    package = next((frame.package for frame in frames if frame.package), None)
    if any(frame.origin == "user" for frame in frames):
        return frames
    return tuple(takewhile(lambda frame: frame.package in (None, package), frames))


def with_callers(process: Process, sizes: Mapping[Site, float]) -> Mapping[Site, float]:
    """Divide each site's bytes among the sampled Java stacks that make its native call."""
    sampled = fact_of(process, "java-native-stacks", list[tuple[tuple[Call, ...], int]])
    if not sampled:
        return sizes
    frames, divided = Frames(process), {}
    for site, size_bytes in sizes.items():
        callers = {stack: n for stack, n in sampled if stack and _is_caller(site, *stack[0][:2])}
        native_part = tuple(frame for frame in site.stack if frame.library)
        for stack, count in callers.items():
            whole = Site(
                site.kind,
                native_part + _trim_to_library(frames.of(stack)),
                block_bytes=site.block_bytes,
            )
            divided[whole] = size_bytes * count / sum(callers.values())
        if not callers:
            divided[site] = size_bytes
    return divided
