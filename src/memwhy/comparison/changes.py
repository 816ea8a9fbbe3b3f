"""Lists what differs between two runs besides memory.

That is their packages, libraries, interpreter, settings and command. A difference whose code is on
a stack that changed comes first, as the likeliest cause.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from packaging.utils import canonicalize_name

from memwhy import runtimes
from memwhy.comparison.groups import library_name
from memwhy.model.comparison import Change, SiteChange
from memwhy.model.naming import shell_line
from memwhy.model.recording import UNKNOWN_VERSION, Recording
from memwhy.model.sites import CUDA_LIBRARY

_MPI_LIBRARY = re.compile(r"/lib(mpi|mpich|mpi_\w+|fabric|ucp|pmix)[-.][^/]*$")
_PYTHONS_OWN = re.compile(r"/(site|dist)-packages/|/lib-dynload/|/libpython\d")
# These settings differ between any two jobs.
_IGNORED_SETTINGS = ("SLURM_JOB_END_TIME",)
# The kinds of difference, in the order in which they are listed.
KINDS = (
    "package",
    "dependency",
    "interpreter",
    "mpi",
    "cuda",
    "library",
    "setting",
    "system",
    "command",
)

# Maps a kind and a name, such as ("package", "numpy"), to a version or value.
Facts = dict[tuple[str, str], str]


def _library_kind(path: str) -> str | None:
    """Return the kind of a mapped file, or None if it is Python's own or is no library."""
    if CUDA_LIBRARY.search(path):
        return "cuda"
    if _MPI_LIBRARY.search(path):
        return "mpi"
    return "library" if ".so" in path and not _PYTHONS_OWN.search(path) else None


def _each_fact(recording: Recording) -> Iterator[tuple[str, str, str]]:
    """Yield the kind, name and value of everything that a run had installed, loaded or set."""
    for host in recording.hosts:
        for environment in host.environments:
            both = {**environment.conda, **environment.pip}
            named = {canonicalize_name(name): v for name, v in both.items()}
            yield from (("package", name, version) for name, version in named.items())
        yield from (("system", name, value) for name, value in host.system.items())
        for path in {path for process in host.processes for path in process.libraries}:
            if kind := _library_kind(path):
                yield kind, library_name(path), posixpath.basename(path)
        for process in host.processes:
            yield from (("dependency", *each) for each in runtimes.packages_of(process).items())
            if process.python:
                yield "interpreter", "python", process.python.split()[0]
            settings = process.settings.items()
            yield from (("setting", k, v) for k, v in settings if k not in _IGNORED_SETTINGS)
    if recording.command:
        yield "command", "command", shell_line(recording.command)


def _facts(recording: Recording) -> Facts:
    """Return a run's facts. Where its processes disagree, their values are joined by commas."""
    values = defaultdict(set)
    for kind, name, value in _each_fact(recording):
        values[kind, name].add(value)
    return {key: ", ".join(sorted(found)) for key, found in values.items()}


def _known_kinds(recording: Recording, facts: Facts) -> set[str]:
    """Return the kinds of fact that were collected for this run.

    A run that has no fact of some kind may simply not have been asked, so that kind cannot be
    compared.
    """
    kinds = {kind for kind, _ in facts}
    was_seen = any(len(process.memory) for process in recording.processes.values())
    if "library" in kinds:
        kinds |= {"mpi", "cuda"}
    if recording.mode != "pasted" and was_seen:
        kinds.add("setting")
    return kinds


def _on_stacks(sites: Iterable[SiteChange]) -> set[str]:
    """Return the names of the libraries and packages on the stacks of these sites."""
    frames = [frame for site in sites for frame in site.stack]
    names = {library_name(frame.library) for frame in frames if frame.library and not frame.folded}
    for path in {frame.library or frame.file or "" for frame in frames}:
        if top := re.search(r"-packages/([\w-]+)", path):
            names.add(top[1].lower().replace("_", "-"))
    return names | {site.package for site in sites if site.package}


def other_changes(
    before: Recording, after: Recording, sites: Sequence[SiteChange]
) -> tuple[Change, ...]:
    """Return the differences between two runs. `sites` are those whose memory changed."""
    old, new, suspects = _facts(before), _facts(after), _on_stacks(sites)
    kinds = _known_kinds(before, old) & _known_kinds(after, new)
    hosts = (*before.hosts, *after.hosts)
    # Names are matched as pip matches them. conda's own keep their spelling.
    spellings: Facts = {
        ("package", canonicalize_name(name)): name
        for each in (environment for host in hosts for environment in host.environments)
        for name in each.conda
    }
    changes = [
        Change(key[0], spellings.get(key, key[1]), old.get(key), new.get(key), key[1] in suspects)
        for key in sorted(old.keys() | new.keys())
        if key[0] in kinds and old.get(key) != new.get(key)
        if not (key in old and key in new and UNKNOWN_VERSION in (old[key], new[key]))
    ]
    return tuple(sorted(changes, key=lambda c: (not c.on_changed_stack, KINDS.index(c.kind))))
