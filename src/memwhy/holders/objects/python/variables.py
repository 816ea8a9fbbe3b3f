"""Finds which variable points to an object, even if the program has rebound it since the walk.

A variable such as `rows` in `rows = rows + [row]` has a new object at each step. By the time that a
path is named, the object that the walk saw may be dead.
"""

import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from memwhy.holders.objects.python.objects import Objects
from memwhy.holders.objects.python.roots import TAG_BITS
from memwhy.holders.paths import Step

# A namespace is read up to this many times, this far apart, to see which variable changes.
READINGS, READING_INTERVAL_S = 4, 0.002
# Reading again takes time, so it has these limits. Variables nearest to a root are served first.
MAX_VARIABLES, MAX_SEARCHES, MAX_RENEWED = 4096, 16, 64


@dataclass(frozen=True)
class Namespace:
    """A group of variables, such as an object's attributes or a frame's slots. A variable's key is
    the address of its name, or of its slot."""

    id: Hashable
    read: Callable[[], Iterable[tuple[int, int]]]  # reads each variable's key and value

    def value_of(self, key: int) -> int:
        return next((value for each, value in self.read() if each == key), 0)


class Variables:
    """Looks variables up by their values, during one walk.

    `has_reached` says whether the walk saw an object, and `describe` makes the step for one.
    """

    def __init__(
        self, objects: Objects, has_reached: Callable[[int], bool], describe: Callable[[int], Step]
    ) -> None:
        self._objects, self._memory = objects, objects.memory
        self._has_reached, self._describe = has_reached, describe
        self._keys: dict[Hashable, dict[int, int]] = {}
        self._rebound: dict[Hashable, int] = {}
        self._renewed: dict[Hashable, Step] = {}

    def attributes(self, owner: int) -> Namespace:
        return Namespace(owner, lambda: self._objects.attributes(owner))

    def entries(self, dict_: int) -> Namespace:
        return Namespace(("entries", dict_), lambda: self._objects.entries(dict_))

    def slots(self, addresses: Iterable[int]) -> Namespace:
        slots = tuple(addresses)
        return Namespace(slots, lambda: ((at, self._memory.word(at) & ~TAG_BITS) for at in slots))

    def _keys_by_value(self, namespace: Namespace) -> dict[int, int]:
        if namespace.id not in self._keys:
            found = self._keys[namespace.id] = {}
            # Of two names for one object the first wins, unless it is private: IPython's `_oh`
            # precedes `Out`.
            for key, each in namespace.read():
                if each not in found or (self._objects.text(found[each]) or "").startswith("_"):
                    found[each] = key
        return self._keys[namespace.id]

    def _find_rebound(self, namespace: Namespace, type_address: int) -> int:
        """Return the key of the variable that was rebound, or 0 if that is not clear.

        It is the only one whose value the walk did not see, or that changes now. Its value must
        have the old value's type, or else be a container, since a dead object may have lost its
        type.
        """
        objects, first = self._objects, dict(namespace.read())
        changed = {key for key, each in first.items() if each and not self._has_reached(each)}
        for _ in range(READINGS):
            time.sleep(READING_INTERVAL_S)
            self._memory.forget()
            now = dict(namespace.read())
            changed |= {key for key, each in now.items() if each != first.get(key)}
            kinds = {key: objects.type_of(now.get(key, 0)).address for key in changed}
            found = [key for key, kind in kinds.items() if kind == type_address] or [
                key for key in changed if objects.length(now.get(key, 0)) is not None
            ]
            if len(found) == 1:
                return found[0]
        # The walk may have read the variable again, and so have seen its latest value too.
        alike = [
            key for key, each in first.items() if objects.type_of(each).address == type_address
        ]
        return alike[0] if len(alike) == 1 and type_address else 0

    def has_value(self, namespace: Namespace, value: int) -> bool:
        return value in self._keys_by_value(namespace)

    def key_of(self, namespace: Namespace, value: int) -> int:
        """Return the key of the variable that has or had this value, or 0 if it is not known."""
        keys = self._keys_by_value(namespace)
        if value in keys or not 0 < len(keys) <= MAX_VARIABLES:
            return keys.get(value, 0)
        kind = self._objects.type_of(value).address
        if (namespace.id, kind) not in self._rebound and len(self._rebound) < MAX_SEARCHES:
            self._rebound[namespace.id, kind] = self._find_rebound(namespace, kind)
        return self._rebound.get((namespace.id, kind), 0)

    def renewed(self, namespace: Namespace, key: int, step: Step) -> Step:
        """Return the step for the container that a variable has now, or else `step` itself."""
        variable = namespace.id, key
        may_renew = variable not in self._renewed and len(self._renewed) < MAX_RENEWED
        is_dead = not (step.type and self._memory.signed(step.address, 4))
        is_moved = self._keys_by_value(namespace).get(step.address) != key
        if may_renew and (is_dead or is_moved or step.entries is not None):
            for _ in range(READINGS):
                self._memory.forget()
                self._renewed[variable] = now = self._describe(namespace.value_of(key))
                self._memory.forget()
                if now.address == namespace.value_of(key) and now.entries is not None:
                    break
        now = self._renewed.get(variable, step)
        return step if now.entries is None else now
