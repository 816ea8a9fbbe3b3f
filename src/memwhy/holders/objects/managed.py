"""Recognises the runtimes that keep their objects in a heap of their own, which has no decoder."""

from memwhy.holders.sources.libraries import Libraries
from memwhy.probes.runtimes.identity import runtime_of


def managed_runtime(libraries: Libraries) -> str | None:
    paths, program = (each.path for each in libraries.all), libraries.program()
    if program is None:
        return runtime_of(paths, (), lambda name: None)
    return runtime_of(paths, program.elf.sections, program.exports)
