"""Recognises the runtimes that keep their objects in a heap of their own, which has no decoder."""

import os
from typing import Literal

from memwhy.holders.sources.libraries import Libraries

Runtime = Literal["jvm", "node", "go"]
_V8_ISOLATE = "_ZN2v87Isolate10GetCurrentEv"


def managed_runtime(libraries: Libraries) -> Runtime | None:
    names = [os.path.basename(each.path) for each in libraries.all]
    program = libraries.program()
    if "libjvm.so" in names:
        return "jvm"
    if any(name.startswith("libnode.so") for name in names):
        return "node"
    if program and program.exports(_V8_ISOLATE):
        return "node"
    return "go" if program and b".go.buildinfo" in program.elf.sections else None
