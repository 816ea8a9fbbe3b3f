"""Names each step from one Python object to the next: an attribute, a variable, a key or an item.

The traversal only knows that one object points to another. `PythonPaths` reads the first again to
find how, and skips the objects that a programmer never sees, such as a `__dict__` or a cell.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise

from memwhy.holder import Trait
from memwhy.holders.heap import BlockKind, HeapScanner, Trail, TrailNode
from memwhy.holders.objects.python import offsets, types
from memwhy.holders.objects.python.bounds import CACHE, Bounds
from memwhy.holders.objects.python.entries import EntryReader
from memwhy.holders.objects.python.names import Names
from memwhy.holders.objects.python.objects import SIMPLE_QUEUE, Objects
from memwhy.holders.objects.python.roots import PythonFrame, Roots
from memwhy.holders.objects.python.shapes import Shapes
from memwhy.holders.objects.python.types import Form
from memwhy.holders.objects.python.variables import Namespace, Variables
from memwhy.holders.paths import Anchor, Step
from memwhy.probes.code import origins

C_METHOD = "builtin_function_or_method"
MAX_KEYWORDS, MAX_DIMENSIONS = 256, 64
# These replace names that were made from the job's data.
UNNAMED_MODULE, UNNAMED_FUNCTION = "sys.modules[...]", "<generated>"
UNNAMED_VARIABLE, UNNAMED_SLOT = "<variable>", "__slots__[...]"
# A dict with at most this many entries is a record, whose values may be rebound like variables.
MAX_FIELDS = 32
# IPython's names for the results of cells: `_`, `__`, `___` and `_7`.
_RESULT_NAME = re.compile(r"\._(\d+|_{0,2})")

# The next step, or None if only the owner's internals follow, and how many objects it consumes.
Hop = tuple[Step | None, int]


class PythonPaths:
    """Makes the steps for Python objects, during one walk.

    In its methods, `rest` is the run of objects that follows the owner on a path. A method that
    returns a `Hop` or a `Step` returns None if its kind of link does not apply.
    """

    def __init__(self, roots: Roots, bounds: Bounds, shapes: Shapes, heap: HeapScanner) -> None:
        objects = roots.objects
        self._objects, self._memory, self._layout = objects, objects.memory, objects.layout
        self._roots, self._bounds = roots, bounds
        self._names = Names(objects, roots, shapes.code_objects)
        self._variables = Variables(objects, heap.has_reached, self._describe)
        self._entries = EntryReader(objects)
        self._keys: set[tuple[int, int]] = set()
        self._steps: dict[int, Step] = {}

    def prepare(self, trails: Iterable[Trail]) -> None:
        """Find which objects on these trails are keys of dicts, and not values. This takes one pass
        over each dict, however many paths go through it."""
        children = defaultdict(set)
        for parent, child in (pair for trail in trails for pair in pairwise(trail.nodes)):
            if parent.kind == BlockKind.OBJECT:
                children[parent.address].add(child.address)
        for owner, among in children.items():
            if self._objects.type_of(owner).form == Form.DICT:
                self._keys |= {(owner, key) for key in self._objects.keys_among(owner, among)}

    def class_names(self, kind: types.Type) -> tuple[str, str]:
        """Return a class's module and name, vetted so that they may be recorded."""
        return self._names.of_class(kind)

    def is_users_object(self, step: Step) -> bool:
        """Whether a step is an instance of one of the user's own classes."""
        file = self._names.file_of_module(step.module) if step.module else None
        is_users = step.module == "__main__" or origins.of_python_file(file or "<>") == origins.USER
        return is_users and step.entries is None and not step.is_native

    def _frame_in(self, address: int) -> PythonFrame | None:
        """Return the frame inside a frame object, a generator or a coroutine."""
        builtin, layout = self._objects.type_of(address).builtin, self._layout
        if builtin == "frame":
            offset = layout.frame_object_frame
            return self._roots.frame(self._memory.word(address + offset) if offset else address)
        if builtin in types.FRAMES and layout.generator_frame:
            return self._roots.frame(address + layout.generator_frame)
        return None

    def _anchor_for(self, frame: PythonFrame) -> Anchor:
        name = self._objects.code_text(frame.code, self._layout.code_name)
        name = self._names.in_code(frame.code, name.rpartition("<locals>.")[2]) or UNNAMED_FUNCTION
        return Anchor("", "" if name == "<module>" else f"{name}()")

    def _as_cache(self, step: Step) -> Step:
        """Return the step of a `functools` cache, with its capacity and its function's name."""
        objects, address = self._objects, step.address
        module, name = (
            objects.text(objects.attribute(address, each)) or ""
            for each in ("__module__", "__qualname__")
        )
        code = self._memory.word(
            objects.attribute(address, "__wrapped__") + self._layout.function_code
        )
        first = objects.local_names(code)[:1] if objects.is_a(code, "code") else []
        capacity = self._bounds.own_capacity(address)
        is_named = name and "<locals>" not in name and self._names.in_module(module, name)
        return replace(
            step,
            type="cache" if capacity is None else "lru_cache",
            anchor=Anchor(_dotted(self._names.of_module(module) or "", name)) if is_named else None,
            maker=partial(self._names.file_of_module, module),
            capacity=capacity,
            trait=Trait.CACHED_METHOD if first == ["self"] else None,
        )

    def _describe(self, address: int) -> Step:
        """Read an object, and return its step without a link."""
        objects, kind = self._objects, self._objects.type_of(address)
        module, name = self.class_names(kind)
        step = Step(address, "", name, module)
        if (entries := self._entries.count(address)) is not None:
            read = partial(self._entries.length, address, kind.address)
            step = replace(step, entries=entries, read_length=read)
        if kind.builtin == CACHE:
            return self._as_cache(step)
        if kind.form == Form.DEQUE:
            return replace(step, capacity=self._bounds.own_capacity(address))
        if kind.builtin == SIMPLE_QUEUE:
            return replace(step, module="queue", trait=Trait.QUEUE)
        if address in self._roots.modules:
            module = self._names.of_module(self._roots.modules[address]) or UNNAMED_MODULE
            return replace(step, anchor=Anchor(_dotted(module, "")))
        if kind.form == Form.CLASS:
            class_ = Anchor(_dotted(*self.class_names(objects.as_type(address))))
            return replace(step, type="class", module="", anchor=class_)
        if frame := self._frame_in(address):
            return replace(step, anchor=self._anchor_for(frame))
        if kind.builtin == C_METHOD:
            library = self._memory.mapping_at(
                self._memory.word(address + self._objects.offsets.method_definition)
            )
            return replace(step, maker=lambda: library.path if library else None)
        is_extension = "." in kind.builtin and kind.form in (Form.PLAIN, Form.NDARRAY)
        return (
            replace(step, trait="no-gc")
            if is_extension and not kind.flags & offsets.HAS_GC
            else step
        )

    def step(
        self, address: int, link: str = "", maker: Callable[[], str | None] | None = None
    ) -> Step:
        """Return the step for an object that is reached by `link`. `maker` gives the file that
        named the link."""
        if address not in self._steps:
            self._steps[address] = self._describe(address)
        step = self._steps[address]
        return replace(step, link=link, maker=step.maker or maker) if link else step

    def _variable_key(self, namespace: Namespace, value: int, key: int = 0) -> int:
        """Return the key of the variable that had this value, or 0. If the variable has been
        rebound since, the value's step is replaced by the new value's."""
        if key := key or self._variables.key_of(namespace, value):
            self._steps[value] = self._variables.renewed(namespace, key, self.step(value))
        return key

    def _renew_slot(self, address: int, value: int) -> None:
        self._variable_key(self._variables.slots([address]), value, address)

    def _file_of_code(self, code: int) -> str:
        return self._objects.code_text(code, self._layout.code_file)

    def _variable_name(self, code: int, name: str) -> str:
        return self._names.in_code(code, name) or UNNAMED_VARIABLE

    def _local(self, frame: PythonFrame, index: int, rest: Sequence[int]) -> tuple[Step, int]:
        """Return the hop from a frame through its slot number `index`."""
        names = self._objects.local_names(frame.code)
        is_variable = index < len(names) and names[index].isidentifier()
        link = f".{self._variable_name(frame.code, names[index])}" if is_variable else ""
        consumed = 2 if len(rest) > 1 and self._objects.is_a(rest[0], "cell") else 1
        if consumed == 1 and link:
            self._renew_slot(frame.slots + 8 * index, rest[0])
        return self.step(
            rest[consumed - 1], link, partial(self._file_of_code, frame.code)
        ), consumed

    def from_root(self, root: int, rest: Sequence[int]) -> tuple[list[Step], int] | None:
        """Return the first steps of a path, and how many objects they consume. None if `root` is
        not one of Python's roots."""
        if root in self._roots.modules and rest:
            return [self.step(root)], 1
        for frame in self._roots.frames if rest else ():
            if 0 <= (index := (root - frame.slots) // 8) < frame.slot_count:
                step, consumed = self._local(frame, index, rest)
                return [Step(0, type="frame", anchor=self._anchor_for(frame)), step], consumed
        if root in self._roots.exit_callbacks:
            return [Step(root, type="list", anchor=Anchor("atexit's callbacks"))], int(bool(rest))
        if any(0 <= root - each < self._layout.thread_bytes for each in self._roots.threads):
            return [Step(0, type="thread", anchor=Anchor("a thread's own state"))], 0
        return None

    def _hop_in_function(self, function: int, rest: Sequence[int]) -> Hop | None:
        """Return the hop to a variable of a function's closure, or to a default argument."""
        objects, layout = self._objects, self._layout
        code, closure, defaults, keywords, module = (
            self._memory.word(function + offset)
            for offset in (
                *(layout.function_code, layout.function_closure, layout.function_defaults),
                *(layout.function_keyword_defaults, layout.function_module),
            )
        )
        # A decorator's wrapper takes the module of the function that it wraps.
        maker = partial(self._names.file_of_module, objects.text(module) or "")
        names, items = objects.local_names(code), objects.items(rest[0])
        if rest[0] == closure and len(rest) > 2 and rest[1] in items and len(items) <= len(names):
            name = self._variable_name(code, names[items.index(rest[1]) - len(items)])
            self._renew_slot(rest[1] + self._objects.offsets.cell_value, rest[2])
            return self.step(rest[2], f".<closure>.{name}", maker), 3
        if rest[0] == defaults and len(rest) > 1:
            count = self._memory.signed(code + layout.code_arguments, 4)
            pairs = zip(reversed(items), reversed(names[:count]), strict=False)
        elif rest[0] == keywords and len(rest) > 1:
            pairs = zip(*_unzip_keywords(objects, keywords), strict=True)
        else:
            return None
        if not (name := dict(pairs).get(rest[1], "")):
            return None
        return self.step(rest[1], f".<default>.{self._variable_name(code, name)}", maker), 2

    def _attribute(self, owner: int, value: int, in_dict: int = 0) -> Step | None:
        """Return the step to the attribute that has `value`. It is looked up in `in_dict`, if that
        is given."""
        namespace = (
            self._variables.entries(in_dict) if in_dict else self._variables.attributes(owner)
        )
        key = self._variable_key(namespace, value)
        name = self._names.of_attribute(owner, key) if key else None
        if not name:
            return None
        step = self.step(value, f".{name}", partial(self._names.maker_of, owner, name, key))
        return (
            self._with_owners_capacity(owner, step)
            if self._bounds.has_entries_in(owner, name)
            else step
        )

    def _with_owners_capacity(self, owner: int, step: Step) -> Step:
        capacity = self._bounds.owners_capacity(owner) or step.capacity
        return replace(step, capacity=capacity, trait=Trait.QUEUE)

    def _hop_in_cache(self, cache: int, rest: Sequence[int]) -> Hop | None:
        """Return the hop to a key or a value of an `lru_cache`, past its dict and its links."""
        objects, dict_ = self._objects, self._memory.word(cache + self._objects.offsets.cache_dict)
        consumed = int(rest[0] == dict_)
        is_link = (
            objects.type_of(each).builtin.endswith("_lru_list_elem") for each in rest[consumed:]
        )
        consumed += next((index for index, each in enumerate(is_link) if not each), len(rest))
        if not consumed or consumed >= len(rest):
            return (None, len(rest)) if consumed else None
        is_key = (dict_, rest[consumed]) in self._keys
        return self.step(rest[consumed], "key" if is_key else "value"), consumed + 1

    def _element_count(self, array: int) -> int:
        count = min(
            self._memory.signed(array + self._objects.offsets.ndarray_rank, 4), MAX_DIMENSIONS
        )
        shape = self._memory.word(array + self._objects.offsets.ndarray_shape)
        return math.prod(self._memory.word(shape + 8 * axis) for axis in range(count))

    def _view_trait(self, view: int, base: int) -> Trait | None:
        """Return SMALL_VIEW if a numpy view is less than half of its base. A reshaped or transposed
        array is a view too, but a copy of it would save nothing."""
        dtypes = {
            self._memory.word(each + self._objects.offsets.ndarray_dtype) for each in (view, base)
        }
        is_alike = self._objects.type_of(base).form == Form.NDARRAY and len(dtypes) == 1
        is_small = is_alike and 2 * self._element_count(view) < self._element_count(base)
        return Trait.SMALL_VIEW if is_small else None

    def _hop_in_builtin(self, owner: int, rest: Sequence[int]) -> Hop | None:
        """Return the hop through a type whose fields are known: a frame, a function, a cache, a
        thread-local, a queue, a context variable or a numpy view."""
        kind = self._objects.type_of(owner)
        if frame := self._frame_in(owner):
            slots = self._variables.slots(range(frame.slots, frame.locals_end, 8))
            if slot := self._variables.key_of(slots, rest[0]):
                return self._local(frame, (slot - frame.slots) // 8, rest)
        if kind.builtin == "function" and (hop := self._hop_in_function(owner, rest)):
            return hop
        if kind.builtin == CACHE and (hop := self._hop_in_cache(owner, rest)):
            return hop
        if kind.builtin == "_thread._local" and len(rest) > 2:  # a dict of each thread's dict
            return (step, 3) if (step := self._attribute(owner, rest[2], rest[1])) else None
        if kind.builtin == SIMPLE_QUEUE and self._objects.is_a(rest[0], "list"):
            return (self.step(rest[1], "item"), 2) if len(rest) > 1 else (None, 1)
        if kind.builtin.endswith("ContextVar"):
            return self.step(rest[0], ".get()"), 1
        if (
            kind.form == Form.NDARRAY
            and self._memory.word(owner + self._objects.offsets.ndarray_base) == rest[0]
        ):
            return replace(self.step(rest[0], ".base"), trait=self._view_trait(owner, rest[0])), 1
        return None

    def _member(self, owner: int, value: int) -> Step | None:
        """Return the step through one of `__slots__`, or through a C type's member."""
        kind = self._objects.type_of(owner)
        namespace = self._variables.slots(owner + offset for offset in kind.members)
        is_pythons = kind.flags & offsets.IS_HEAP_TYPE and "." not in kind.c_name
        has_only_slots = is_pythons and kind.form == Form.PLAIN and not kind.dict_offset
        is_there = has_only_slots or self._variables.has_value(namespace, value)
        if not (is_there and (slot := self._variable_key(namespace, value))):
            return None
        name = self._names.of_slot(owner, slot - owner) or UNNAMED_SLOT
        return self.step(value, f".{name}", partial(self._names.maker_of, owner, name))

    def hop(self, owner: int, rest: Sequence[int]) -> Hop:
        """Return the next step from `owner`, and how many of the objects in `rest` it consumes."""
        objects, kind = self._objects, self._objects.type_of(owner)
        if rest[0] == objects.own_dict(owner):
            step = self._attribute(owner, rest[1]) if len(rest) > 1 else None
            return (step, 2) if step else (self.step(rest[0], ".__dict__"), 1)
        if hop := self._hop_in_builtin(owner, rest):
            return hop
        if step := self._member(owner, rest[0]):
            return step, 1
        if kind.dict_offset and (step := self._attribute(owner, rest[0])):
            return step, 1
        if kind.dict_offset and self._variables.has_value(
            self._variables.attributes(owner), rest[0]
        ):
            return self.step(rest[0], ".__dict__[...]"), 1  # the attribute's name is data
        if (owner, rest[0]) in self._keys:
            return self.step(rest[0], "key"), 1
        if kind.form == Form.DICT:
            if (self.step(owner).entries or 0) <= MAX_FIELDS:
                self._variable_key(self._variables.entries(owner), rest[0])
            return self.step(rest[0], "value"), 1
        return self.step(rest[0], "" if self.step(owner).entries is None else "item"), 1

    def through_output_cache(self, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        """Reroute a path to an IPython result through `Out`, the name that users know. IPython also
        binds each result to `_`, and to a name such as `_7`."""
        is_unnamed = len(steps) > 2 and steps[1].link == ".__dict__"
        if not (is_unnamed or (len(steps) > 1 and _RESULT_NAME.fullmatch(steps[1].link))):
            return steps
        out, history = (self._objects.attribute(steps[0].address, name) for name in ("Out", "_oh"))
        if not out or out != history:
            return steps
        result, *rest = steps[2:] if is_unnamed else steps[1:]
        if is_unnamed and not self._variables.has_value(
            self._variables.entries(out), result.address
        ):
            return steps
        return steps[0], self.step(out, ".Out"), replace(result, link="value"), *rest

    def is_contents(self, owner: int, node: TrailNode) -> bool:
        """Whether a raw block is just the storage for its owner's entries or bytes."""
        kind = self._objects.type_of(owner)
        is_container = kind.form != Form.PLAIN or kind.builtin == SIMPLE_QUEUE
        return node.kind != BlockKind.OBJECT and is_container


def _unzip_keywords(objects: Objects, dict_: int) -> tuple[list[int], list[str]]:
    """Return the values and the names of a function's keyword-only defaults."""
    entries = list(islice(objects.entries(dict_), MAX_KEYWORDS))
    return [value for _, value in entries], [objects.text(key) or "" for key, _ in entries]


def _dotted(module: str, name: str) -> str:
    """Join a module and a name, leaving out `__main__` and `builtins`."""
    return ".".join(part for part in (module, name) if part not in ("", "__main__", "builtins"))
