"""What filled a process that has left a core file, and what grew from one core to the next."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields, replace
from typing import NamedTuple

from memwhy.errors import MemwhyError
from memwhy.holder import Holder
from memwhy.holders import contents, shares
from memwhy.holders.grouping import Group
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.sources.core import CoreFile
from memwhy.holders.sources.core_format import Damaged
from memwhy.holders.sources.memory import Unreadable
from memwhy.holders.walk import HeapWalk
from memwhy.model.contents import GrownHolder, ProcessChange, ProcessContents, TypeTotal
from memwhy.model.report import BlindSpot
from memwhy.units import format_size

SHOWN_FILES = 3
# A holder has grown if it gained this many times the error of its samples, and this many bytes.
LEAST_ERRORS, LEAST_GAIN_BYTES = 3, 64 << 10
_GIVE_ROOT = "Give the folder that has the process's own files, such as its image's, as `--root`."
_CAUSES = {
    "python": "its Python is not one whose objects memwhy knows",
    "too-large": "too little memory is free to walk its heap",
    "not-built": "this memwhy was installed without its compiled parts",
}


def _unusable(core: CoreFile) -> str:
    """The program comes first."""
    files = sorted(core.unusable_files.items(), key=lambda each: each[0] != core.program())
    more = f", and {len(files) - SHOWN_FILES} more" if len(files) > SHOWN_FILES else ""
    return ", ".join(f"{path} ({why})" for path, why in files[:SHOWN_FILES]) + more


@contextmanager
def _opened(path: str, root: str) -> Iterator[CoreFile]:
    """Whatever goes wrong while it is read becomes a `MemwhyError`."""
    failed = f"cannot read the core {path!r}"
    try:
        core = CoreFile(path, root)
    except Damaged as error:
        raise MemwhyError(f"{failed}: {error}. Take it again, with room for all of it.") from None
    except OSError as error:
        advice = "A compressed core is unpacked in /var/tmp, or in TMPDIR if that is set."
        raise MemwhyError(f"{failed}: {error.strerror}. {advice}") from None
    try:
        yield core
    except Unreadable as error:
        if core.unusable_files and error.cause in ("python", "gone"):
            raise MemwhyError(f"{failed}: it needs {_unusable(core)}. {_GIVE_ROOT}") from None
        why = (
            "it is cut short" if core.cut_bytes else "its heap is damaged, or its Python had ended"
        )
        raise MemwhyError(f"{failed}: {_CAUSES.get(error.cause, why)}.") from None
    finally:
        core.close()


def _blind_spots(core: CoreFile) -> Iterator[BlindSpot]:
    if core.cut_bytes:
        yield BlindSpot(
            f"The core is cut short: {format_size(core.cut_bytes)} of memory is missing from it.",
            "Raise `ulimit -c`, or `ProcessSizeMax` and `ExternalSizeMax` in coredump.conf, and "
            "leave room on the disk.",
        )
    if core.unusable_files:
        yield BlindSpot(
            f"What these files' globals keep is not known: {_unusable(core)}.", _GIVE_ROOT
        )


def _zeros_blind_spot(core: CoreFile, zero_bytes: int, live_bytes: int) -> Iterator[BlindSpot]:
    if not core.knows_residency and zero_bytes > contents.NOTABLE_SHARE * live_bytes:
        yield BlindSpot(
            f"{format_size(zero_bytes)} of the blocks in use is all zeros. This core does not say "
            "whether those pages had been touched, so they may have taken no memory.",
            "A core that the kernel wrote straight to a file tells them apart.",
        )


def contents_of_core(path: str, root: str = "") -> ProcessContents:
    with _opened(path, root) as core:
        found, totals = contents.read_contents(Inquiry(core), core.index.pid, core.index.name)
        zeros = _zeros_blind_spot(core, totals.unsure_bytes, totals.live_bytes)
        spots = (*_blind_spots(core), *zeros, *found.blind_spots)
        return replace(found, core=path, rss_bytes=None, blind_spots=spots)


class _Side(NamedTuple):
    inquiry: Inquiry
    look: HeapWalk

    def only_here(self, other: "_Side") -> list[Group]:
        """Of the blocks that the other does not have."""
        samples = self.look.heap.sample(contents.SAMPLES, other.look.heap)
        return shares.by_holder(shares.with_paths(self.look, samples))

    def types(self) -> tuple[Counter[str], Counter[str]]:
        """By name, the number of objects and their bytes."""
        counts, sizes = Counter[str](), Counter[str]()
        for shape in self.look.shapes.counted() if self.look.shapes else ():
            counts[name := self.look.type_name(shape.address)] += shape.count
            sizes[name] += shape.bytes
        return counts, sizes


def _is_same_holder(one: Group, other: Group) -> bool:
    """Their paths may part at different depths."""
    first, second = (each.members[0] for each in (one, other))
    short, long = sorted((first.holder_name, second.holder_name), key=len)
    is_within = long.startswith(short) and not long[len(short) :][:1].isidentifier()
    return first.path.state == second.path.state and is_within


def _grown(after: _Side, new: Sequence[Group], gone: Sequence[Group]) -> Iterator[GrownHolder]:
    for group in new[: 3 * shares.LISTED]:
        both = [group, *(each for each in gone if _is_same_holder(group, each))]
        gained_bytes = 2 * group.bytes - sum(each.bytes for each in both)
        samples = (found.sample for each in both for found in each.members)
        variance = sum(x.weight_bytes * max(0, x.weight_bytes - x.size_bytes) for x in samples)
        if gained_bytes > max(LEAST_GAIN_BYTES, LEAST_ERRORS * math.sqrt(variance)):
            holder = shares.described(after.inquiry, after.look, group, 0, 1)
            values = {each.name: getattr(holder, each.name) for each in fields(Holder)}
            values |= {"retained_bytes": None, "share": None}
            yield GrownHolder(**values, gained_bytes=gained_bytes)


def _added_types(before: _Side, after: _Side) -> Iterator[TypeTotal]:
    (old_counts, old_sizes), (counts, sizes) = before.types(), after.types()
    for name, size_bytes in (sizes - old_sizes).most_common(contents.LISTED):
        yield TypeTotal(name, counts[name] - old_counts[name], size_bytes)


def change_between(before_path: str, after_path: str, root: str = "") -> ProcessChange:
    """A holder's gain is what it has only in the later core, less what it has only in the first."""
    with ExitStack() as stack:
        cores, sides = [], []
        for path in (before_path, after_path):
            cores.append(stack.enter_context(_opened(path, root)))
            inquiry = Inquiry(cores[-1])
            managed_heap = contents.managed_heap_of(inquiry)
            sides.append(_Side(inquiry, inquiry.census(contents.room_bytes())))
            stack.enter_context(closing(sides[-1].look.heap))
        if cores[0].program() != cores[1].program():
            programs = " and ".join(repr(each.program()) for each in cores)
            raise MemwhyError(
                f"these cores are of two programs, {programs}. Report each by itself."
            )
        before, after = sides
        sizes = [each.look.heap.totals for each in sides]
        new, gone = ([], []) if managed_heap else (after.only_here(before), before.only_here(after))
        holders = sorted(_grown(after, new, gone), key=lambda each: -each.gained_bytes)
        return ProcessChange(
            pid=cores[1].index.pid,
            name=cores[1].index.name,
            managed_heap=managed_heap,
            before_bytes=sizes[0].live_bytes + sizes[0].opaque_bytes,
            after_bytes=sizes[1].live_bytes + sizes[1].opaque_bytes,
            holders=tuple(holders[: shares.LISTED]),
            types=tuple(_added_types(before, after)),
            blind_spots=tuple(dict.fromkeys(x for core in cores for x in _blind_spots(core))),
        )
