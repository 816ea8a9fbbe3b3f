"""Decides what may be recorded of one Python process's frames and type names.

A name is kept only if it is written in the program's code, since generated names may hold the job's
data. A source line is kept only if its file has not changed since the process started.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from memwhy.probes.code import names, origins, sources
from memwhy.probes.tracer.table import TableFrame

# Replaces a function's or a pseudo-file's name that is nowhere in the program's code.
GENERATED = "<generated>"
# A name is looked for in the files of its own stack, and in up to this many of the user's others.
MAX_USER_FILES = 64


class RecordedFrame(NamedTuple):
    """The fields that are recorded for a Python frame."""

    file: str
    function: str | None
    source: str | None = None
    is_outdated: bool = False  # its file has changed since the process may have loaded it
    is_looped: bool | None = None  # known only of the user's own lines
    class_name: str | None = None  # known only of a package's methods


class PythonProgram:
    """The Python code of one process.

    The process loaded no code before `started_ns`, on the wall clock. `root` is the prefix under
    which its files are seen if it has its own mount namespace, and `folder` is its working
    directory. `read_cell` returns the text of a notebook's cell, given the cell's file name.
    """

    def __init__(
        self,
        started_ns: int,
        command: Sequence[str] = (),
        root: str = "",
        folder: str = "/",
        read_cell: Callable[[str], str] = lambda file: "",
    ) -> None:
        self.started_ns = started_ns
        self._command, self._root, self._folder, self._read_cell = command, root, folder, read_cell
        self._versions: dict[str, sources.Version | None] = {}
        self._type_names: dict[str, str] = {}

    def located(self, frame: TableFrame) -> TableFrame:
        """Return the frame with an absolute path: Python before 3.9 names a script as typed."""
        if frame.address is not None or frame.file.startswith(("/", "<")):
            return frame
        path = os.path.normpath(os.path.join(self._folder, frame.file))
        return frame._replace(file=path) if os.path.isfile(self._root + path) else frame

    def version_of(self, file: str) -> sources.Version | None:
        """Return the file's version when it was first asked about, or None unless it is a real file
        of the user's or of a package."""
        if file not in self._versions:
            is_shown = origins.of_python_file(file) in (origins.USER, origins.PACKAGE)
            is_file = is_shown and file.startswith("/")
            self._versions[file] = sources.version_of(self._root, file) if is_file else None
        return self._versions[file]

    def _vocabularies(self, files: Iterable[str]) -> Iterator[names.Words]:
        """Lazily yield the words of the command, of `files`, and of the user's files seen so
        far."""
        yield names.words_in_command(self._command)
        seen = (file for file, version in self._versions.items() if version)
        users = [file for file in seen if origins.of_python_file(file) == origins.USER]
        for file in dict.fromkeys([*files, *users[:MAX_USER_FILES]]):
            yield names.words_in_file(self._root + file) or names.words_in(self._read_cell(file))

    def type_name(self, lineage: str, files: Iterable[str]) -> str:
        """Return the first name in `lineage` that is written in the code.

        The tracer lists a class and its bases one a line, ending with a type written in C, whose
        name is always safe. `files` are those of the stack that allocated the instances.
        """
        if lineage not in self._type_names:
            *classes, written_in_c = lineage.split("\n")
            files = list(files)
            known = (
                name for name in classes if names.is_from_code(name, self._vocabularies(files))
            )
            self._type_names[lineage] = next(known, written_in_c)
        return self._type_names[lineage]

    def _name_if_from_code(self, name: str, file: str) -> str:
        return name if names.is_from_code(name, self._vocabularies([file])) else GENERATED

    def _source(self, frame: TableFrame, loaded: sources.Version) -> tuple[str | None, bool]:
        """Return the frame's source line, if known, and whether its file has changed."""
        # Once the process has ended, the same file may still be found among our own mounts.
        versions = {root: sources.version_of(root, frame.file) for root in {self._root, ""}}
        root = next((root for root, version in versions.items() if version == loaded), None)
        if root is None or loaded.changed_ns > self.started_ns:
            return None, versions[self._root] is not None
        numbers = frame.first_line or 0, frame.line or 0
        return sources.python_line(root + frame.file, loaded, frame.function or "", *numbers), False

    def shown(self, frame: TableFrame) -> RecordedFrame:
        """Return what may be recorded of a frame, with any generated names replaced."""
        file, function = frame.file, frame.function
        loaded = self.version_of(file)
        source, is_outdated = self._source(frame, loaded) if loaded else (None, False)
        # Where the file can be read, the function's name must be in it.
        has_no_text = is_outdated or not loaded
        if function and not source and not (has_no_text and names.is_written_by_hand(file)):
            function = self._name_if_from_code(function, file)
        if not (file.startswith("/") or names.is_written_by_hand(file)):
            file = self._name_if_from_code(file, file)
        if not (source and loaded):
            return RecordedFrame(file, function, source, is_outdated)
        root = self._root if sources.version_of(self._root, file) == loaded else ""
        if origins.of_python_file(file) != origins.USER:
            class_name = sources.class_around(root + file, loaded, frame.first_line or 0)
            return RecordedFrame(file, function, source, class_name=class_name)
        lines = sources.looped_lines(root + file, loaded)
        return RecordedFrame(
            file, function, source, is_looped=None if lines is None else frame.line in lines
        )
