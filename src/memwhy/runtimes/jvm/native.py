"""Classifies the native stacks in a JVM by purpose. The Java frames beyond them cannot be
unwound."""

import re

from memwhy.model.sites import Site
from memwhy.runtimes.curves import calls
from memwhy.runtimes.jvm.counters import CODE, DIRECT, HEAP, METASPACE

_DIRECT = re.compile(r"^Unsafe_(Re)?[aA]llocateMemory")
_CLASSES = re.compile(
    r"^(metaspace::|Metaspace|ClassLoaderData|ClassFileParser|KlassFactory|SystemDictionary"
    r"|jvm_define_class|JVM_(Lookup)?DefineClass|InstanceKlass::link_class)"
)
_LOADERS = re.compile(r"^ClassLoaderData(Graph)?::(ClassLoaderData|add)")
_CODE = re.compile(r"^Code(Heap|Cache)::")
_ASKED_FOR = re.compile(r"^(Unsafe_|Java_|jni_)")
_REFERENCE = re.compile(r"^jni_New(Weak)?GlobalRef")
_ESCAPES = {"_1": "_", "_2": ";", "_3": "[", "_": "."}


def _is_in_jvm(site: Site) -> bool:
    return bool(site.stack) and (site.stack[0].library or "").endswith("/libjvm.so")


def _is_tail_called(site: Site) -> bool:
    """In JDK 25, `Unsafe_AllocateMemory0` jumps to `os::malloc` and leaves no frame."""
    named = [frame.function or "" for frame in site.stack if frame.library]
    return len(named) == 1 < len(site.stack) and named[0].startswith(("os::malloc", "os::realloc"))


def heap_of(site: Site) -> str | None:
    """Return the JVM heap that a site's memory belongs to, or None. The heaps are reserved and then
    filled, but a part of each class is from malloc, and is counted with metaspace."""
    if not _is_in_jvm(site) or site.kind not in ("reservation", "mapping", "block", "shared"):
        return None
    if calls(site, _DIRECT) or _is_tail_called(site):
        return DIRECT
    if site.kind == "block":
        return METASPACE if calls(site, _CLASSES) else None
    # Any call may trigger a GC that enlarges the heap, so the innermost frames decide.
    for name in (frame.function or "" for frame in site.stack[:6]):
        if is_code := _CODE.match(name) or _CLASSES.match(name):
            return CODE if is_code.re is _CODE else METASPACE
    return HEAP if site.kind == "reservation" or "java_heap" in (site.name or "") else None


def is_loader(site: Site) -> bool:
    return _is_in_jvm(site) and calls(site, _LOADERS)


def is_housekeeping(site: Site) -> bool:
    """True for the JIT compilers' and collectors' own tables, which level off after warm-up."""
    return _is_in_jvm(site) and not calls(site, _ASKED_FOR)


def decode(symbol: str) -> str:
    """Return the Java method for a JNI function's name, without an overload's signature."""
    name = re.split(r"__(?![01])", symbol.removeprefix("Java_"))[0]
    return re.sub(
        r"_0[0-9a-f]{4}|_[123]?", lambda m: _ESCAPES.get(m[0]) or chr(int(m[0][2:], 16)), name
    )


def method_of(site: Site) -> str | None:
    """Return the Java name of the native method on the site's stack, if there is one."""
    names = (frame.function or "" for frame in site.stack)
    return next((decode(name) for name in names if name.startswith("Java_")), None)


def advice(site: Site) -> str | None:
    """Return the cause and cure of a leak in a JNI method, or None if the site is in none."""
    method = method_of(site)
    if method is None:
        return None
    entry = next(frame for frame in site.stack if (frame.function or "").startswith("Java_"))
    jar = f" of {entry.package} {entry.version}".removesuffix(" unknown") if entry.package else ""
    start = f"The native method `{method}`{jar} allocates this, where no heap dump shows it."
    if calls(site, _REFERENCE):
        return f"{start} It must call `DeleteGlobalRef` for each reference that it makes."
    if method.startswith("java.util.zip."):
        return f"{start} Call `end()` on each Inflater and Deflater, or close its stream."
    if site.caller:
        return f"{start} Free it in native code, and have Java call that when it is done."
    return f"{start} Call `close()` on what it returns; if you do, try another release of its jar."
