"""Notes: one-off records whose body is defined by their collector, and not by the store."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec

from memwhy.model.sites import Site

T = TypeVar("T")
# The topic of a host's note that maps the names given to `--allow` to their sizes.
ALLOWED = "allowed"


@dataclass(frozen=True)
class Note(Generic[T]):
    """A body with its topic and its time. The body refers to `sites` by index."""

    topic: str
    time_s: float
    body: T
    sites: tuple[Site, ...] = ()


def notes_on(notes: Iterable[Note[object]], topic: str, kind: type[T]) -> Iterator[Note[T]]:
    """Yield the notes on a topic, in the order given, with their bodies converted to `kind`.

    A body that does not fit is from a later release, and is skipped.
    """
    for note in notes:
        if note.topic == topic:
            with suppress(msgspec.ValidationError):
                yield Note(topic, note.time_s, msgspec.convert(note.body, kind), note.sites)
