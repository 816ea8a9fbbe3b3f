"""What a native stack in a JVM is for. The Java frames beyond it cannot be unwound."""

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
    """The JVM reserves its heaps and then fills them. It allocates a part of each class by malloc,
    which lives and dies with the rest."""
    if not _is_in_jvm(site) or site.kind not in ("reservation", "mapping", "block", "shared"):
        return None
    if calls(site, _DIRECT) or _is_tail_called(site):
        return DIRECT
    if site.kind == "block":
        return METASPACE if calls(site, _CLASSES) else None
    # A collection may enlarge the heap on behalf of anything, so the innermost reason counts.
    for name in (frame.function or "" for frame in site.stack[:6]):
        if is_code := _CODE.match(name) or _CLASSES.match(name):
            return CODE if is_code.re is _CODE else METASPACE
    return HEAP if site.kind == "reservation" or "java_heap" in (site.name or "") else None


def is_loader(site: Site) -> bool:
    return _is_in_jvm(site) and calls(site, _LOADERS)


def is_housekeeping(site: Site) -> bool:
    """The compilers' and collectors' own tables, which settle as the code warms up."""
    return _is_in_jvm(site) and not calls(site, _ASKED_FOR)


def decode(symbol: str) -> str:
    """The Java method of a JNI function's name. An overload's signature is left off."""
    name = re.split(r"__(?![01])", symbol.removeprefix("Java_"))[0]
    return re.sub(
        r"_0[0-9a-f]{4}|_[123]?", lambda m: _ESCAPES.get(m[0]) or chr(int(m[0][2:], 16)), name
    )


def method_of(site: Site) -> str | None:
    names = (frame.function or "" for frame in site.stack)
    return next((decode(name) for name in names if name.startswith("Java_")), None)


def advice(site: Site) -> str | None:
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
