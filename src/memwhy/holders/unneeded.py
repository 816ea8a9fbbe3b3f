"""Finds the large variables that no later line reads, and what deleting each would free."""

import ast
import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from memwhy.holder import Unneeded
from memwhy.holders.grouping import Group
from memwhy.holders.objects.python.roots import TAG_BITS, Frame
from memwhy.holders.objects.python.stacks import Position, Positions
from memwhy.holders.paths import Step
from memwhy.holders.walk import HeapWalk
from memwhy.holders.weighing import Weighing
from memwhy.probes.code import liveness, origins, sources

LEAST_SHARE = 0.03  # of the process, for a variable to be worth deleting
# Freeing these has no effect but on memory. Any other object may close or remove something.
_DATA_PACKAGES = (
    *("", "builtins", "collections", "array"),
    *("numpy", "scipy", "pandas", "polars", "pyarrow", "torch", "xarray"),
)


class _Candidate(NamedTuple):
    place: int  # among the holders
    way: tuple[Step, ...]
    frame: Frame
    name: str
    position: Position
    deletion: liveness.Deletion


class _Variables:
    """Those of the main module and of the user's running functions."""

    def __init__(self, look: HeapWalk, started_ns: int) -> None:
        assert look.roots and look.objects
        self._look, self._objects, self._started_ns = look, look.objects, started_ns
        self._positions = Positions(look.objects)
        self._frames = look.roots.running_frames()
        self._main = look.roots.module("__main__")
        self._tree = functools.cache(self._parse)

    def _parse(self, file: str) -> ast.Module | None:
        root = self._look.memory.local_path("/")
        version = sources.version_of(root, file) if os.path.isabs(file) else None
        if not version or version.changed_ns > self._started_ns:
            return None
        return liveness.parse(sources.python_text(root + file, version))

    def position(self, frame: Frame) -> Position:
        return self._positions.of(frame.slots - self._objects.layout.frame_locals, frame.code)

    def value(self, frame: Frame, name: str) -> int:
        objects, position = self._objects, self.position(frame)
        if position.function == "<module>":
            main_file = objects.text(objects.attribute(self._main, "__file__"), 4096)
            return objects.attribute(self._main, name) if position.file == main_file else 0
        names = objects.local_names(frame.code)
        slot = frame.slots + 8 * names.index(name) if name in names else 0
        return objects.memory.word(slot) & ~TAG_BITS

    def has_only(self, frame: Frame, name: str, address: int) -> bool:
        """Whether the variable has this object, and nothing else refers to it."""
        return self.value(frame, name) == address and self._objects.references(address) == 1

    def candidate(self, place: int, group: Group) -> _Candidate | None:
        found = group.typical
        way, name = found.path.steps[:2], found.path.steps[found.cut].link.removeprefix(".")
        modules = {x.module.partition(".")[0] for x in found.path.steps[1:] if not x.is_native}
        if found.cut != 1 or not modules.issubset(_DATA_PACKAGES):
            return None
        for frame in (x for x in self._frames if self.has_only(x, name, way[1].address)):
            position = self.position(frame)
            is_users = origins.of_python_file(position.file) == origins.USER
            tree = self._tree(position.file) if is_users else None
            scope = tree and liveness.scope_at(tree, position.function, position.line)
            if deletion := scope and liveness.deletion(scope, name, position.line):
                return _Candidate(place, way, frame, name, position, deletion)
        return None


def unneeded_among(
    look: HeapWalk, groups: Sequence[Group], size_bytes: int, started_ns: int
) -> Iterator[Unneeded]:
    """`groups` are the holders of a process of this size, after the look's walk."""
    if not look.objects:
        return
    variables, least_bytes = _Variables(look, started_ns), LEAST_SHARE * size_bytes
    large = (each for each in enumerate(groups) if each[1].bytes >= least_bytes)
    if not (candidates := [*filter(None, (variables.candidate(*each) for each in large))]):
        return
    samples = [found.sample.address for group in groups for found in group.members]
    weights = Weighing(look).weigh([each.way for each in candidates], samples)
    # What two of them share would be freed by neither `del` alone.
    owners = Counter(address for weight in weights.values() for address in weight.retained)
    look.memory.forget()
    for place, way, frame, name, position, deletion in candidates:
        own = [x for x in weights[way[1].address].retained if owners[x] == 1]
        # A view would be a reference to the object, so any other pointer to its data is stale.
        if way[1].full_type == "numpy.ndarray":
            own += [x.sample.address for x in groups[place].members if len(x.path.steps) == 2]
        freed_bytes = groups[place].bytes_among(own)
        if freed_bytes >= least_bytes and variables.has_only(frame, name, way[1].address):
            yield Unneeded(
                holder=place,
                name=name,
                file=position.file,
                function=position.function,
                freed_bytes=freed_bytes,
                **deletion._asdict(),
            )
