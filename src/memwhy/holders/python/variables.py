"""Finds the variable that pointed to an object when the walk passed, and may since be rebound."""

import time
from collections.abc import Callable

from memwhy.holders.python.objects import Objects

READINGS, APART_S = 4, 0.002
# More of them are data, and take too long to read again.
MAX_VARIABLES, MAX_SEARCHES = 4096, 16


class Variables:
    def __init__(self, objects: Objects, has_reached: Callable[[int], bool]) -> None:
        self._objects, self._has_reached = objects, has_reached
        self._keys: dict[int, dict[int, int]] = {}
        self._rebound: dict[tuple[int, int], int] = {}

    def _keys_by_value(self, home: int, is_dict: bool) -> dict[int, int]:
        if home not in self._keys:
            objects, found = self._objects, self._keys.setdefault(home, {})
            # Of two names for one object the first is its own, but IPython's `_oh` precedes `Out`.
            for key, each in objects.entries(home) if is_dict else objects.attributes(home):
                if each not in found or (objects.text(found[each]) or "").startswith("_"):
                    found[each] = key
        return self._keys[home]

    def _find_rebound(self, owner: int, type_address: int) -> int:
        """The only attribute whose value the walk did not see, or that changes. Its type must be
        the old value's, unless it is a container: a dead one may have lost its type."""
        objects, first = self._objects, dict(self._objects.attributes(owner))
        changed = {key for key, each in first.items() if not self._has_reached(each)}
        for _ in range(READINGS):
            time.sleep(APART_S)
            objects.memory.forget()
            now = dict(objects.attributes(owner))
            changed |= {key for key, each in now.items() if each != first.get(key)}
            kinds = {key: objects.type_of(now.get(key, 0)).address for key in changed}
            found = [key for key, kind in kinds.items() if kind == type_address] or [
                key for key in changed if objects.length(now.get(key, 0)) is not None
            ]
            if len(found) == 1:
                return found[0]
        return 0

    def key_of(self, owner: int, value: int, in_dict: int = 0) -> int:
        """The address of the name, or 0."""
        keys = self._keys_by_value(in_dict or owner, bool(in_dict))
        if value in keys or in_dict or len(keys) > MAX_VARIABLES:
            return keys.get(value, 0)
        kind = owner, self._objects.type_of(value).address
        if kind not in self._rebound and len(self._rebound) < MAX_SEARCHES:
            self._rebound[kind] = self._find_rebound(*kind)
        return self._rebound.get(kind, 0)

    def value_of(self, owner: int, key: int) -> int:
        return dict(self._objects.attributes(owner)).get(key, 0)

    def has_value(self, owner: int, value: int) -> bool:
        return value in self._keys_by_value(owner, is_dict=False)
