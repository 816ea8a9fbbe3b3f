"""Infers the capacity of a hand-written cache from an integer attribute beside its container.

Only its name says that the integer is a limit, and a wrong guess would excuse a leak. So the name
must leave no doubt about which container it limits.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from memwhy.holders.objects.python import offsets
from memwhy.holders.objects.python.bounds import NO_LIMIT
from memwhy.holders.objects.python.objects import Objects
from memwhy.holders.objects.python.types import Form

MAX_ATTRIBUTES = 512
# The containers of one cache have an entry for each key, but are not read at the same instant, so
# their lengths may differ by this share.
TWIN_TOLERANCE = 0.05
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LIMITS = {"max", "maximum", "limit", "capacity", "cap", "maxsize", "maxlen"}
_UNITS = {"entry", "entrie", "item", "element", "key", "size", "len", "length", "count", "num", "n"}
_STORES = {"cache", "cached"}


def _name_words(name: str) -> set[str]:
    """Split an identifier into lower-case words, each without a final "s"."""
    return {word.lower().removesuffix("s") for word in _WORD.findall(name)}


def names_its_container(name: str, container: str) -> bool:
    """Whether a name is a limit for a named container, as `max_sessions` is for `sessions`, and
    `HISTORY_SIZE` for `history`."""
    words = _name_words(name)
    subject = words - _LIMITS - _UNITS
    return bool(words & (_LIMITS | {"size"}) and subject and subject <= _name_words(container))


def is_plain_limit(name: str, owner: str) -> bool:
    """Whether a name is a limit that names no container, as `max_entries` and `capacity` are.
    `owner` is the name of the class that has the attribute."""
    words = _name_words(name)
    subject = words - _LIMITS - _UNITS
    is_limit = words & _LIMITS or ("size" in words and subject)
    return bool(is_limit) and subject <= _STORES | _name_words(owner)


class LimitFinder:
    """Searches the owners of a container for its limit."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects

    def _attributes(self, owner: int) -> Iterator[tuple[str, int]]:
        """Yield the names and values of an object's attributes, and then of its class's."""
        objects, kind = self._objects, self._objects.type_of(owner)
        for offset, name in kind.members.items():
            yield name, objects.memory.word(owner + offset)
        classes = (base.address for base in kind.bases if base.flags & offsets.IS_HEAP_TYPE)
        pairs = chain.from_iterable(map(objects.attributes, (owner, *classes)))
        for key, value in islice(pairs, MAX_ATTRIBUTES):
            yield objects.text(key) or "", value

    def _is_only_store(self, container: int, siblings: Iterable[int]) -> bool:
        """Whether each other container of the owner is empty, or has the same type and about the
        same length."""
        objects = self._objects
        entries, form = objects.length(container) or 0, objects.type_of(container).form
        others = (each for each in siblings if each != container)
        return all(
            objects.type_of(each).form == form and abs(length - entries) <= TWIN_TOLERANCE * entries
            for each in others
            if objects.type_of(each).length_offset and (length := objects.length(each))
        )

    def _limits_on(self, owner: int, container: int) -> Iterator[int]:
        """Yield the values of an owner's attributes whose names make them the container's limit."""
        objects, kind = self._objects, self._objects.type_of(owner)
        attributes = dict(reversed([*self._attributes(owner)]))
        own_name = next((name for name, value in attributes.items() if value == container), "")
        if not own_name and owner != container:
            return
        is_module = kind.builtin == "module"
        class_ = objects.as_type(owner) if kind.form == Form.CLASS else kind
        owner_name = "" if is_module else objects.class_names(class_)[1]
        siblings = [value for name, value in attributes.items() if not name.startswith("__")]
        is_alone = self._is_only_store(container, siblings)
        for name, value in attributes.items():
            # A script's `LIMIT` or `MAX` may be about anything.
            is_vague = is_module and _name_words(name) <= {"max", "maximum", "limit", "cap"}
            is_plain = is_alone and not is_vague and is_plain_limit(name, owner_name)
            if (is_plain or names_its_container(name, own_name)) and (
                limit := objects.natural(value)
            ):
                yield limit

    def of(self, container: int, referrers: Iterable[int]) -> int | None:
        """Return a container's limit, if there is exactly one that it has not exceeded. `referrers`
        are its possible owners."""
        entries = self._objects.length(container) or 0
        owners = filter(None, dict.fromkeys((container, *referrers)))
        limits = {limit for owner in owners for limit in self._limits_on(owner, container)}
        # A cache that evicts after it inserts is over its limit by one entry for a moment.
        kept = [limit for limit in limits if entries - 1 <= limit < NO_LIMIT]
        return kept[0] if len(kept) == 1 else None
