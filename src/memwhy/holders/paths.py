"""A path from a root to a block, in the words of the program's code."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from memwhy.holder import State

NATIVE = "native memory"
# Links that a container has many of. Every other link is a name, or empty.
ELEMENTS = ("item", "key", "value")
ANY_ELEMENT = "[...]"
# The trait of a path that is unsure because it passes a pointer older than its target.
STALE = "stale"


class Anchor(NamedTuple):
    """A name that needs nothing before it: a module's, a class's, a function's, a symbol."""

    name: str
    place: str = ""  # as in `jobs in main()`


class Length(NamedTuple):
    """One reading of a container, with what would show at the next that it lost an entry."""

    entries: int
    holes: int = 0  # that removed entries have left in a hash table
    oldest: tuple[int, ...] = ()  # the addresses at the front of a sequence
    newest: tuple[int, ...] = ()


@dataclass(frozen=True)
class Step:
    """One object, and how the one before it refers to it."""

    address: int
    link: str = ""
    type: str = NATIVE
    module: str = ""  # of the type
    anchor: Anchor | None = None
    # The file whose code gave the link its name.
    maker: Callable[[], str | None] | None = None
    entries: int | None = None
    capacity: int | None = None
    # Reads a container again at any later time. None if it is gone.
    read_length: Callable[[], Length | None] | None = None
    size_bytes: int = 0  # of a native container's header or a global, which is not a block
    is_native: bool = False
    trait: str | None = None

    @property
    def label(self) -> tuple[str, str, Anchor | None]:
        return self.link, self.type, self.anchor

    @property
    def can_be_weighed(self) -> bool:
        """Modules, classes and running frames are roots that much else leads to."""
        if self.is_native:
            return bool(self.size_bytes) or not self.anchor
        return bool(self.address) and self.type not in ("module", "class")

    @property
    def full_type(self) -> str:
        return f"{self.module}.{self.type}" if self.module else self.type


class Path(NamedTuple):
    """A `lost` path begins at the block that nothing points to, and a `cycle` is one round."""

    state: State
    steps: tuple[Step, ...] = ()
    trait: str | None = None


def name_of(steps: tuple[Step, ...]) -> str:
    """An expression for the last step, from the nearest anchor on."""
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
        return  # only its growth would show that it is the container that its bytes look like
    if step.link and not (is_in_tuple and step.link == "item"):
        yield step.link
    if step.anchor:
        yield step.anchor.place or step.anchor.name or step.type
    elif step.type not in ("tuple", NATIVE) and (step.module or not step.link.startswith(".")):
        yield step.type


def words_for(steps: tuple[Step, ...]) -> list[str]:
    """Each link, and each type that says more than its link does. Repeats are given once."""
    words: list[str] = []
    for index, step in enumerate(steps):
        for word in _words(step, bool(index) and steps[index - 1].type == "tuple"):
            words.append(word)
            for size in range(1, len(words) // 2 + 1):
                if words[-size:] == words[-2 * size : -size]:
                    del words[-size:]
                    break
    return words
