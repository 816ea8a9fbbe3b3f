"""Checks that a name comes from the program's code, and finds the file that it comes from.

A program can make names of modules, classes and attributes from its data, which must not reach a
report. So every name in a path passes through here. The check is in probes/code/names.py, and this
module supplies it with the words of the program that is being walked.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from memwhy.holders.objects.python import offsets, types
from memwhy.holders.objects.python.objects import MAX_PATH_CHARS, Objects
from memwhy.holders.objects.python.roots import Roots
from memwhy.holders.objects.python.types import Form, Type
from memwhy.probes.code import origins
from memwhy.probes.code.names import (
    Words,
    is_from_code,
    is_written_by_hand,
    words_in,
    words_in_command,
    words_in_file,
)

MAX_CODE_OBJECTS = 200_000
MAX_CELL_CHARS = 1 << 16
_STANDARD_MODULES = words_in(" ".join(sys.stdlib_module_names))


class Names:
    """Vets names for one process. A method returns None for a name that may be data."""

    def __init__(self, objects: Objects, roots: Roots, listed: Callable[[], list[int]]) -> None:
        """`listed` gives the code objects that the census has listed."""
        self._objects, self._roots, self._listed = objects, roots, listed
        self._memory, self._layout = objects.memory, objects.layout
        self._files: dict[str, str | None] = {}
        self._words: dict[str, Words] = {}
        self._module_names: dict[str, str | None] = {}
        self._class_names: dict[int, tuple[str, str]] = {}

    def file_of_module(self, name: str) -> str | None:
        if name not in self._files:
            module = self._roots.module(name)
            file = module and self._objects.attribute(module, "__file__")
            self._files[name] = self._objects.text(file, MAX_PATH_CHARS)
        return self._files[name]

    def _words_in(self, file: str) -> Words:
        if file not in self._words:
            self._words[file] = words_in_file(self._memory.local_path(file))
        return self._words[file]

    def _files_of_class(self, class_: int) -> Iterator[str]:
        objects = self._objects
        mro = self._memory.word(class_ + objects.offsets.type_mro)
        order = objects.items(mro)[: types.MAX_BASES]
        modules = (objects.class_names(objects.as_type(each))[0] for each in reversed(order))
        return filter(None, map(self.file_of_module, modules))

    def _files_of(self, owner: int) -> Iterator[str]:
        """Return the source files of a module or a function, or else of an object's class and its
        bases, the most basic first."""
        objects, kind = self._objects, self._objects.type_of(owner)
        if kind.builtin == "module":
            module = self._roots.modules.get(owner)
        elif kind.builtin == "function":
            module = objects.text(self._memory.word(owner + self._layout.function_module))
        else:
            return self._files_of_class(owner if kind.form == Form.CLASS else kind.address)
        return filter(None, [self.file_of_module(module or "")])

    def maker_of(self, owner: int, name: str, name_address: int = 0) -> str | None:
        """Return the file that sets an attribute: the first of the owner's files that has the name,
        or else a file of the only library that uses it.

        None if the user's code sets it, or if that is not known.
        """
        own = (f for f in self._files_of(owner) if is_from_code(name, [self._words_in(f)]))
        if (file := next(own, None)) or is_from_code(name, [self._users_words]):
            return file
        codes = self._handwritten_code
        files = {codes[each] for each in codes if name_address in self._names_used_by(each)}
        return min(files) if len({*map(os.path.dirname, files)}) == 1 else None

    @cached_property
    def _module_files(self) -> set[str]:
        return set(filter(None, map(self.file_of_module, self._roots.modules.values())))

    @cached_property
    def _handwritten_code(self) -> dict[int, str]:
        """The file of each code object that was not generated, by the object's address."""
        objects, files, found = self._objects, dict[int, str](), {}
        for code in self._listed()[:MAX_CODE_OBJECTS]:
            if objects.is_a(code, "code"):
                file = self._memory.word(code + self._layout.code_file)
                if file not in files:
                    files[file] = objects.text(file, MAX_PATH_CHARS) or ""
                if is_written_by_hand(files[file]):
                    found[code] = files[file]
        return found

    def _names_used_by(self, code: int) -> tuple[int, ...]:
        return self._objects.items(self._memory.word(code + self._layout.code_names))

    @cached_property
    def _interned_names(self) -> set[int]:
        """The addresses of the names that any code uses. Reading their text would be too slow."""
        return {name for code in self._handwritten_code for name in self._names_used_by(code)}

    @cached_property
    def _users_words(self) -> Words:
        """The words in the user's files, the code after `python -c`, and IPython's history."""
        objects = self._objects
        command = self._memory.command()
        files = (
            file for file in self._module_files if origins.of_python_file(file) == origins.USER
        )
        main = self._roots.module("__main__")
        cells = objects.items(objects.attribute(main, "_ih")) if main else ()
        history = " ".join(objects.text(cell, MAX_CELL_CHARS) or "" for cell in cells)
        return words_in_command(command).union(words_in(history), *map(self._words_in, files))

    @cached_property
    def _fileless_words(self) -> Words:
        """The names in code that is in no module's file, such as that typed at a prompt."""
        texts: list[str] = []
        for code, file in self._handwritten_code.items():
            if file not in self._module_files:
                texts += (self._objects.text(name) or "" for name in self._names_used_by(code))
                texts += self._objects.local_names(code)
                texts.append(self._objects.code_text(code, self._layout.code_name))
        return words_in(" ".join(texts))

    def _vocabularies(self, files: Iterable[str], name: str, address: int) -> Iterator[Words]:
        """Yield the sets of words in which to look for a name, the cheapest to read first."""
        yield from map(self._words_in, files)
        yield self._users_words
        if address and address in self._interned_names:
            yield words_in(name)
        yield self._fileless_words

    def _checked(self, name: str, files: Iterable[str], address: int = 0) -> str | None:
        """Return the name if it is from code. `address` is that of its str, if that is known."""
        return name if is_from_code(name, self._vocabularies(files, name, address)) else None

    def of_attribute(self, owner: int, name_address: int) -> str | None:
        """Return the name of an attribute of `owner`, given the address of its str."""
        name = self._objects.text(name_address) or ""
        return (
            self._checked(name, self._files_of(owner), name_address)
            if name.isidentifier()
            else None
        )

    def _is_written_in_c(self, kind: Type) -> bool:
        """Whether a type is static or an extension's. An extension gives a heap type a dotted name
        from a C string, whereas `type()` takes a str."""
        is_c_string = kind.c_name.isascii() and not self._objects.is_a(kind.name_object, "str")
        return not kind.flags & offsets.IS_HEAP_TYPE or ("." in kind.c_name and is_c_string)

    def of_slot(self, owner: int, offset: int) -> str | None:
        """Return the name of the slot or the C member at an offset in `owner`."""
        kind = self._objects.type_of(owner)
        if not (name := kind.members.get(offset)):
            return None  # another object has taken its place since it was read
        declaring = next(base for base in reversed(kind.bases) if offset in base.members)
        return (
            name if self._is_written_in_c(declaring) else self._checked(name, self._files_of(owner))
        )

    def in_code(self, code: int, name: str) -> str | None:
        """Vet the name of a code object, or of one of its variables."""
        file = self._objects.code_text(code, self._layout.code_file)
        if is_written_by_hand(file) and not self._words_in(file):
            return name
        return self._checked(name, [file])

    def in_module(self, module: str, name: str) -> str | None:
        """Vet a name that a module is said to define."""
        return self._checked(name, filter(None, [self.file_of_module(module)]))

    def _is_found_by_name(self, name: str) -> bool:
        """Whether the import system found the module in a place that is named after it."""
        objects, module = self._objects, self._roots.module(name)
        spec = objects.attribute(module, "__spec__") if module else 0
        is_imported = spec and not objects.is_a(spec, "NoneType")
        place = words_in(self.file_of_module(name) or "")
        return bool(is_imported) and is_from_code(name, [place, _STANDARD_MODULES])

    def of_module(self, name: str) -> str | None:
        """Vet the name of a module."""
        if name not in self._module_names:
            if self._is_found_by_name(name):
                self._module_names[name] = name
            else:  # an extension's submodule has no file, but its package names it
                package, _, _ = name.partition(".")
                self._module_names[name] = self.in_module(package, name)
        return self._module_names[name]

    def _of_own_class(self, kind: Type) -> tuple[str, str] | None:
        module, name = self._objects.class_names(kind)
        if self._is_written_in_c(kind):
            return module, name
        # A name with a dot is split as that of a type in C would be, so both parts are checked.
        files = [*self._files_of_class(kind.address)]
        checked = self._checked(name, files) or self._checked(kind.c_name, [], kind.name_object)
        return (self.of_module(module) or "", checked) if checked else None

    def of_class(self, kind: Type) -> tuple[str, str]:
        """Return the module and name of a class, or of its nearest base whose name is from code."""
        if kind.address not in self._class_names:
            known = filter(None, map(self._of_own_class, kind.bases))
            self._class_names[kind.address] = next(known, ("", ""))
        return self._class_names[kind.address]
