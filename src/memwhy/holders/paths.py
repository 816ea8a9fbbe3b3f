"""The path from a root to a block, and how it is written with the names in the program's code."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from memwhy.holder import ANY_ELEMENT, State

# The type of a block that is no Python object and has no known C++ class.
NATIVE = "native memory"
# The links from a container to its entries. Any other link is a name such as `.rows`, or empty.
ELEMENTS = ("item", "key", "value")
# The trait of a path that is unsure because it passes a pointer older than its target.
STALE = "stale"


class Anchor(NamedTuple):
    """A name that can start an expression: a module's, a class's, a function's or a symbol's."""

    name: str
    place: str = ""  # the `main()` of `jobs in main()`


class Length(NamedTuple):
    """One reading of a container. Comparing two shows whether it lost an entry in between."""

    entries: int
    holes: int = 0  # slots that removed entries have left in a hash table
    oldest: tuple[int, ...] = ()  # the addresses at the front of a sequence
    newest: tuple[int, ...] = ()


@dataclass(frozen=True)
class Step:
    """One object on a path, and the link by which the object before it refers to it."""

    address: int
    link: str = ""
    type: str = NATIVE
    module: str = ""  # of the type
    anchor: Anchor | None = None
    # Returns the file whose code gave the link its name.
    maker: Callable[[], str | None] | None = None
    entries: int | None = None
    capacity: int | None = None
    # Reads a container's length again at any later time. Returns None if it is gone.
    read_length: Callable[[], Length | None] | None = None
    size_bytes: int = 0  # of a native container's header or a global, which is not a block
    is_native: bool = False
    trait: str | None = None

    @property
    def label(self) -> tuple[str, str, Anchor | None]:
        """What the step looks like, apart from its address."""
        return self.link, self.type, self.anchor

    @property
    def can_be_weighed(self) -> bool:
        """Whether a retained size makes sense. It does not for modules, classes and running frames,
        which are roots that much else leads to."""
        if self.is_native:
            return bool(self.size_bytes) or not self.anchor
        return bool(self.address) and self.type not in ("module", "class")

    @property
    def full_type(self) -> str:
        return f"{self.module}.{self.type}" if self.module else self.type


class Path(NamedTuple):
    """The steps to a block. A `kept` path begins at a root, and a `lost` one at a block that
    nothing points to. A `cycle` path goes once round the cycle."""

    state: State
    steps: tuple[Step, ...] = ()
    trait: str | None = None


def name_of(steps: tuple[Step, ...]) -> str:
    """Return an expression for the last step, such as `app.cache[...]`, from the last anchor on."""
    first = max((index for index, step in enumerate(steps) if step.anchor), default=0)
    name, place = steps[first].anchor or Anchor(steps[first].type)
    for step in steps[first + 1 :]:
        if step.link.startswith("."):
            name = f"{name}{step.link}" if name else step.link[1:]
        elif step.link in ELEMENTS:
            name += ANY_ELEMENT
        elif step.type != NATIVE and not (step.is_native and step is steps[-1]):
            name = f"{name} > {step.type}" if name else step.type
    return f"{name} in {place}" if name and place else name or place or steps[first].type


def _words(step: Step, is_in_tuple: bool) -> Iterator[str]:
    if step.is_native and step.entries is not None:
        return  # the layout alone does not prove that this is a container
    if step.link and not (is_in_tuple and step.link == "item"):
        yield step.link
    if step.anchor:
        yield step.anchor.place or step.anchor.name or step.type
    elif step.type not in ("tuple", NATIVE) and (step.module or not step.link.startswith(".")):
        yield step.type


def words_for(steps: tuple[Step, ...]) -> list[str]:
    """Return the words that show these steps: each link, and each type that says more than its
    link. A run that repeats, as in a linked list, is given once."""
    words: list[str] = []
    for index, step in enumerate(steps):
        for word in _words(step, bool(index) and steps[index - 1].type == "tuple"):
            words.append(word)
            for size in range(1, len(words) // 2 + 1):
                if words[-size:] == words[-2 * size : -size]:
                    del words[-size:]
                    break
    return words
