"""Recognises runtimes whose objects are in a heap that the walk cannot decode."""

from memwhy.holders.sources.libraries import Libraries
from memwhy.probes.runtimes.identity import runtime_of


def managed_runtime(libraries: Libraries) -> str | None:
    """Return the name of such a runtime, if the process has loaded one."""
    paths, program = (each.path for each in libraries.all), libraries.program()
    if program is None:
        return runtime_of(paths, (), lambda name: None)
    return runtime_of(paths, program.elf.sections, program.exports)
