"""Recognises the garbage-collected runtimes (JVM, Node and Go), and lists their memory settings."""

import os
import re
from collections.abc import Callable, Collection, Iterable

# The runtimes' own binaries are often unpacked under a home folder, but are not the user's code.
PLATFORM_FILE = re.compile(
    r"lib(?:jvm|java|jli|jimage|zip|nio|net|node)\.so[\d.]*|java|node(?:js)?"
)
MEMORY_VARIABLES = "GO(GC|MEMLIMIT|MAXPROCS)"
SEARCH_PATHS = ("CLASSPATH", "NODE_PATH")
# Of these, only the words about memory are recorded: the rest may hold anything.
OPTION_LISTS = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "_JAVA_OPTIONS", "NODE_OPTIONS")
_MEMORY_OPTION = re.compile(
    r"-X(m[xsn]|ss)\w+|-XX:[+-]?\w+(=[\d.]+\w?)?|--max[-_](\w+[-_]space|heap)\S+"
)
# Node also takes its own options' values as separate words.
_VALUE_APART = re.compile(r"(--max[-_][\w-]+)\s+(?=\d)")
_V8_ISOLATE = "_ZN2v87Isolate10GetCurrentEv"


def memory_options(options: str) -> str:
    """Return only the JVM's or Node's options that concern memory, which are safe to record."""
    return " ".join(filter(_MEMORY_OPTION.fullmatch, _VALUE_APART.sub(r"\1=", options).split()))


def runtime_of(
    libraries: Iterable[str], sections: Collection[bytes], exports: Callable[[str], object]
) -> str | None:
    """Return "jvm", "node", "go" or None. `sections` are the executable's ELF sections, and
    `exports` tests whether it exports a symbol."""
    names = [*map(os.path.basename, libraries)]
    if "libjvm.so" in names:
        return "jvm"
    if any(name.startswith("libnode.so") for name in names) or exports(_V8_ISOLATE):
        return "node"
    return "go" if b".go.buildinfo" in sections else None
