"""Finds the large variables that no later line of the program reads, and what `del` would free.

The analysis of the source is in probes/code/liveness.py. This adds the checks that need the heap:
that the variable has the only reference, and how much it alone retains.
"""

import ast
import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from memwhy.holder import Unneeded
from memwhy.holders.grouping import HolderGroup
from memwhy.holders.objects.python.objects import MAX_PATH_CHARS
from memwhy.holders.objects.python.roots import TAG_BITS, PythonFrame
from memwhy.holders.objects.python.stacks import Position, Positions
from memwhy.holders.paths import Step
from memwhy.holders.walk import HeapWalk
from memwhy.holders.weighing import Weighing
from memwhy.probes.code import liveness, origins, sources

LEAST_SHARE = 0.03  # of the process's RSS, for a variable to be worth deleting
# Freeing these packages' objects affects only memory. Any other object's finalizer may close or
# remove something.
_DATA_PACKAGES = (
    *("", "builtins", "collections", "array"),
    *("numpy", "scipy", "pandas", "polars", "pyarrow", "torch", "xarray"),
)


class _Candidate(NamedTuple):
    """A variable that can be deleted safely, before its retained size is known."""

    holder_index: int
    route: tuple[Step, ...]
    frame: PythonFrame
    name: str
    position: Position
    deletion: liveness.DeletionPoint


class _UserVariables:
    """The variables of the main module and of the user's running functions."""

    def __init__(self, walk: HeapWalk, started_ns: int) -> None:
        assert walk.roots and walk.objects
        self._walk, self._objects, self._started_ns = walk, walk.objects, started_ns
        self._positions = Positions(walk.objects)
        self._frames = walk.roots.running_frames()
        self._main = walk.roots.module("__main__")
        self._tree = functools.cache(self._parse)

    def _parse(self, file: str) -> ast.Module | None:
        """Parse a source file. None if it is unreadable, or has changed since the process began."""
        root = self._walk.memory.local_path("/")
        version = sources.version_of(root, file) if os.path.isabs(file) else None
        if not version or version.changed_ns > self._started_ns:
            return None
        return liveness.parse(sources.python_text(root + file, version))

    def position(self, frame: PythonFrame) -> Position:
        return self._positions.of(frame.slots - self._objects.layout.frame_locals, frame.code)

    def value(self, frame: PythonFrame, name: str) -> int:
        """Return the address of the object that a variable has now, or 0."""
        objects, position = self._objects, self.position(frame)
        if position.function == "<module>":
            main_file = objects.text(objects.attribute(self._main, "__file__"), MAX_PATH_CHARS)
            return objects.attribute(self._main, name) if position.file == main_file else 0
        names = objects.local_names(frame.code)
        slot = frame.slots + 8 * names.index(name) if name in names else 0
        return objects.memory.word(slot) & ~TAG_BITS

    def is_sole_reference(self, frame: PythonFrame, name: str, address: int) -> bool:
        """Whether the variable has this object, and nothing else refers to it."""
        return self.value(frame, name) == address and self._objects.references(address) == 1

    def candidate(self, holder_index: int, group: HolderGroup) -> _Candidate | None:
        """Return the holder as a candidate, if it is a variable of plain data that no later line
        reads."""
        member = group.typical
        route, name = (
            member.path.steps[:2],
            member.path.steps[member.holder_index].link.removeprefix("."),
        )
        modules = {x.module.partition(".")[0] for x in member.path.steps[1:] if not x.is_native}
        if member.holder_index != 1 or not modules.issubset(_DATA_PACKAGES):
            return None
        for frame in (x for x in self._frames if self.is_sole_reference(x, name, route[1].address)):
            position = self.position(frame)
            is_users = origins.of_python_file(position.file) == origins.USER
            tree = self._tree(position.file) if is_users else None
            scope = tree and liveness.scope_at(tree, position.function, position.line)
            if deletion := scope and liveness.deletion(scope, name, position.line):
                return _Candidate(holder_index, route, frame, name, position, deletion)
        return None


def unneeded_among(
    walk: HeapWalk, groups: Sequence[HolderGroup], size_bytes: int, started_ns: int
) -> Iterator[Unneeded]:
    """Yield the holders that could be deleted. `groups` are the holders that `walk` found in a
    process with an RSS of `size_bytes`, which began at `started_ns`."""
    if not walk.objects:
        return
    variables, least_bytes = _UserVariables(walk, started_ns), LEAST_SHARE * size_bytes
    large = (each for each in enumerate(groups) if each[1].bytes >= least_bytes)
    if not (candidates := [*filter(None, (variables.candidate(*each) for each in large))]):
        return
    samples = [member.sample.address for group in groups for member in group.members]
    weights = Weighing(walk).weigh([each.route for each in candidates], samples)
    # Blocks that two candidates share would be freed by neither `del` alone.
    owners = Counter(address for weight in weights.values() for address in weight.retained)
    walk.memory.forget()
    for holder_index, route, frame, name, position, deletion in candidates:
        own = [x for x in weights[route[1].address].retained if owners[x] == 1]
        # A view would hold a reference to the array, so any other pointer to its data is stale.
        if route[1].full_type == "numpy.ndarray":
            own += [
                x.sample.address for x in groups[holder_index].members if len(x.path.steps) == 2
            ]
        freed_bytes = groups[holder_index].bytes_among(own)
        if freed_bytes >= least_bytes and variables.is_sole_reference(
            frame, name, route[1].address
        ):
            yield Unneeded(
                holder=holder_index,
                name=name,
                file=position.file,
                function=position.function,
                freed_bytes=freed_bytes,
                **deletion._asdict(),
            )
