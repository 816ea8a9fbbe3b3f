"""Whose code a name comes from, and whether it comes from code at all.

`setattr` and `globals()` turn users' data into attributes' names, so a name is recorded only if
it is also written somewhere in the program.
"""

import os
import re
from collections.abc import Callable, Iterator
from functools import cached_property

from memwhy.holders.heap import Form
from memwhy.holders.python import types
from memwhy.holders.python.objects import Objects
from memwhy.holders.python.roots import Roots
from memwhy.probes.code import origins

MAX_SOURCE_BYTES = 8 << 20
MAX_CODE_OBJECTS = 200_000
# Set by the interpreter, so that no source need have them.
PYTHONS_OWN = ("__warningregistry__",)


class Names:
    def __init__(self, objects: Objects, roots: Roots, codes: Callable[[], list[int]]) -> None:
        self._objects, self._roots, self._codes = objects, roots, codes
        self._files: dict[str, str | None] = {}
        self._words: dict[str, frozenset[bytes]] = {}

    def file_of_module(self, name: str) -> str | None:
        if name not in self._files:
            module = self._roots.module(name)
            file = module and self._objects.attribute(module, "__file__")
            self._files[name] = self._objects.text(file, 4096)
        return self._files[name]

    def _words_in(self, file: str) -> frozenset[bytes]:
        if file not in self._words:
            folder = self._objects.memory.folder
            path = f"{folder}/root{file}" if os.path.isabs(file) else f"{folder}/cwd/{file}"
            try:
                with open(path if os.path.isfile(path) else os.devnull, "rb") as source:
                    text = source.read(MAX_SOURCE_BYTES)
            except OSError:
                text = b""
            self._words[file] = frozenset(re.findall(rb"[\w\x80-\xff]{1,100}", text))
        return self._words[file]

    def _files_of(self, owner: int) -> Iterator[str]:
        """Of a module, or of a class and its bases, the most basic first."""
        objects, kind = self._objects, self._objects.type_of(owner)
        if kind.builtin == "module":
            modules = [self._roots.modules.get(owner, "")]
        elif kind.builtin == "function":
            modules = [
                objects.text(objects.memory.word(owner + objects.layout.function_module)) or ""
            ]
        else:
            class_ = owner if kind.form == Form.CLASS else kind.address
            order = objects.items(objects.memory.word(class_ + types.MRO))[: types.MAX_BASES]
            modules = [objects.class_names(objects.as_type(each))[0] for each in reversed(order)]
        return filter(None, map(self.file_of_module, modules))

    def maker_of(self, owner: int, name: str) -> str | None:
        """The first of its owner's files that has the name. A private one has its class before."""
        spellings = {name.encode(), re.sub(r"^_\w+?(?=__)", "", name).encode()}
        return next((f for f in self._files_of(owner) if spellings & self._words_in(f)), None)

    @cached_property
    def _in_code_objects(self) -> set[int]:
        objects = self._objects
        tuples = (code + objects.layout.code_names for code in self._codes()[:MAX_CODE_OBJECTS])
        return {name for each in tuples for name in objects.items(objects.memory.word(each))}

    def _in_users_files(self, name: str) -> bool:
        files = filter(None, map(self.file_of_module, self._roots.modules.values()))
        own = (file for file in files if origins.of_python_file(file) == origins.USER)
        return any(name.encode() in self._words_in(file) for file in own)

    def from_code(self, owner: int, name_address: int) -> str | None:
        name = self._objects.text(name_address)
        if not (name and name.isidentifier()):
            return None
        is_written = (
            name in PYTHONS_OWN
            or self.maker_of(owner, name)
            or name_address in self._in_code_objects
            or self._in_users_files(name)
            # What was typed into a prompt or a notebook is in no file, and its code is gone.
            or (self._roots.modules.get(owner) == "__main__" and not any(self._files_of(owner)))
        )
        return name if is_written else None
