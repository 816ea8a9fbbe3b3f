"""Finds the variable that pointed to an object when the walk passed, and may since be rebound."""

import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from memwhy.holders.objects.python.objects import Objects
from memwhy.holders.objects.python.roots import TAG_BITS
from memwhy.holders.paths import Step

READINGS, APART_S = 4, 0.002
# Reading again takes time, so these bound it. The variables nearest to a root come first.
MAX_VARIABLES, MAX_SEARCHES, MAX_RENEWED = 4096, 16, 64


@dataclass(frozen=True)
class Home:
    """Some variables that stand together. Each has a key: its name's address, or its own."""

    id: Hashable
    read: Callable[[], Iterable[tuple[int, int]]]  # each key and its value

    def value_of(self, key: int) -> int:
        return next((value for each, value in self.read() if each == key), 0)


class Variables:
    def __init__(
        self, objects: Objects, has_reached: Callable[[int], bool], describe: Callable[[int], Step]
    ) -> None:
        self._objects, self._memory = objects, objects.memory
        self._has_reached, self._describe = has_reached, describe
        self._keys: dict[Hashable, dict[int, int]] = {}
        self._rebound: dict[Hashable, int] = {}
        self._renewed: dict[Hashable, Step] = {}

    def attributes(self, owner: int) -> Home:
        return Home(owner, lambda: self._objects.attributes(owner))

    def entries(self, dict_: int) -> Home:
        return Home(("entries", dict_), lambda: self._objects.entries(dict_))

    def slots(self, addresses: Iterable[int]) -> Home:
        slots = tuple(addresses)
        return Home(slots, lambda: ((at, self._memory.word(at) & ~TAG_BITS) for at in slots))

    def _keys_by_value(self, home: Home) -> dict[int, int]:
        if home.id not in self._keys:
            found = self._keys[home.id] = {}
            # Of two names for one object the first is its own, but IPython's `_oh` precedes `Out`.
            for key, each in home.read():
                if each not in found or (self._objects.text(found[each]) or "").startswith("_"):
                    found[each] = key
        return self._keys[home.id]

    def _find_rebound(self, home: Home, type_address: int) -> int:
        """The only variable whose value the walk did not see, or that changes. Its type must be
        the old value's, unless it is a container: a dead one may have lost its type."""
        objects, first = self._objects, dict(home.read())
        changed = {key for key, each in first.items() if each and not self._has_reached(each)}
        for _ in range(READINGS):
            time.sleep(APART_S)
            self._memory.forget()
            now = dict(home.read())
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

    def has_value(self, home: Home, value: int) -> bool:
        return value in self._keys_by_value(home)

    def key_of(self, home: Home, value: int) -> int:
        """0 if it is not known."""
        keys = self._keys_by_value(home)
        if value in keys or not 0 < len(keys) <= MAX_VARIABLES:
            return keys.get(value, 0)
        kind = self._objects.type_of(value).address
        if (home.id, kind) not in self._rebound and len(self._rebound) < MAX_SEARCHES:
            self._rebound[home.id, kind] = self._find_rebound(home, kind)
        return self._rebound.get((home.id, kind), 0)

    def renewed(self, home: Home, key: int, step: Step) -> Step:
        """The container that a variable has now stands for one that it had before."""
        variable = home.id, key
        is_open = variable not in self._renewed and len(self._renewed) < MAX_RENEWED
        is_dead = not (step.type and self._memory.signed(step.address, 4))
        is_moved = self._keys_by_value(home).get(step.address) != key
        if is_open and (is_dead or is_moved or step.entries is not None):
            for _ in range(READINGS):
                self._memory.forget()
                self._renewed[variable] = now = self._describe(home.value_of(key))
                self._memory.forget()
                if now.address == home.value_of(key) and now.entries is not None:
                    break
        now = self._renewed.get(variable, step)
        return step if now.entries is None else now
