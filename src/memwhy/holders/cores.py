"""Reports what filled a process that left a core file, and what grew between two core files."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields, replace
from typing import NamedTuple

from memwhy.errors import MemwhyError
from memwhy.holder import Holder
from memwhy.holders import contents, shares
from memwhy.holders.grouping import HolderGroup
from memwhy.holders.inquiry import Inquiry
from memwhy.holders.sources.core import CoreFile
from memwhy.holders.sources.core_format import Damaged
from memwhy.holders.sources.memory import Unreadable
from memwhy.holders.walk import HeapWalk
from memwhy.model.contents import GrownHolder, ProcessChange, ProcessContents, TypeTotal
from memwhy.model.report import BlindSpot
from memwhy.units import format_size

SHOWN_FILES = 3
# A holder has grown if its gain exceeds both this many standard errors and these bytes.
LEAST_STANDARD_ERRORS, LEAST_GAIN_BYTES = 3, 64 << 10
_GIVE_ROOT = "Give the folder that has the process's own files, such as its image's, as `--root`."
_CAUSES = {
    "python": "its Python is not one whose objects memwhy knows",
    "too-large": "too little memory is free to walk its heap",
    "not-built": "this memwhy was installed without its compiled parts",
}


def _unusable_files_text(core: CoreFile) -> str:
    """List the files that the core needs and that cannot be used here, the program first."""
    files = sorted(core.unusable_files.items(), key=lambda each: each[0] != core.program())
    more = f", and {len(files) - SHOWN_FILES} more" if len(files) > SHOWN_FILES else ""
    return ", ".join(f"{path} ({why})" for path, why in files[:SHOWN_FILES]) + more


@contextmanager
def _opened(path: str, root: str) -> Iterator[CoreFile]:
    """Open a core file, and turn whatever goes wrong while it is read into a `MemwhyError`."""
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
            raise MemwhyError(
                f"{failed}: it needs {_unusable_files_text(core)}. {_GIVE_ROOT}"
            ) from None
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
            f"What these files' globals keep is not known: {_unusable_files_text(core)}.",
            _GIVE_ROOT,
        )


def _zeros_blind_spot(core: CoreFile, zero_bytes: int, live_bytes: int) -> Iterator[BlindSpot]:
    if not core.knows_residency and zero_bytes > contents.NOTABLE_SHARE * live_bytes:
        yield BlindSpot(
            f"{format_size(zero_bytes)} of the blocks in use is all zeros. This core does not say "
            "whether those pages had been touched, so they may have taken no memory.",
            "A core that the kernel wrote straight to a file tells them apart.",
        )


def contents_of_core(path: str, root: str = "") -> ProcessContents:
    """Return what a process held when its core was written. `root` is the folder that stands for
    the process's `/`. Raises `MemwhyError`."""
    with _opened(path, root) as core:
        found, totals = contents.read_contents(Inquiry(core), core.index.pid, core.index.name)
        zeros = _zeros_blind_spot(core, totals.unsure_bytes, totals.live_bytes)
        spots = (*_blind_spots(core), *zeros, *found.blind_spots)
        return replace(found, core=path, rss_bytes=None, blind_spots=spots)


class _CoreCensus(NamedTuple):
    """One of the two core files that are compared."""

    inquiry: Inquiry
    walk: HeapWalk

    def holders_not_in(self, other: "_CoreCensus") -> list[HolderGroup]:
        """Return the holders of the blocks that the other core does not have, largest first."""
        samples = self.walk.heap.sample(contents.SAMPLES, other.walk.heap)
        return shares.by_holder(shares.with_paths(self.walk, samples))

    def types(self) -> tuple[Counter[str], Counter[str]]:
        """Return the number of objects and their bytes, by the name of their type."""
        counts, sizes = Counter[str](), Counter[str]()
        for shape in self.walk.shapes.counted() if self.walk.shapes else ():
            counts[name := self.walk.type_name(shape.address)] += shape.count
            sizes[name] += shape.bytes
        return counts, sizes


def _is_same_holder(one: HolderGroup, other: HolderGroup) -> bool:
    """Whether two groups have one holder. One name may extend the other, since the paths of two
    samples can fork at different depths."""
    first, second = (each.members[0] for each in (one, other))
    short, long = sorted((first.holder_name, second.holder_name), key=len)
    is_within = long.startswith(short) and not long[len(short) :][:1].isidentifier()
    return first.path.state == second.path.state and is_within


def _grown_holders(
    after: _CoreCensus, new: Sequence[HolderGroup], gone: Sequence[HolderGroup]
) -> Iterator[GrownHolder]:
    """Yield the holders whose `new` blocks clearly outweigh those that are `gone`."""
    for group in new[: 3 * shares.LISTED]:
        both = [group, *(each for each in gone if _is_same_holder(group, each))]
        gained_bytes = 2 * group.bytes - sum(each.bytes for each in both)
        samples = (member.sample for each in both for member in each.members)
        variance = sum(x.weight_bytes * max(0, x.weight_bytes - x.size_bytes) for x in samples)
        if gained_bytes > max(LEAST_GAIN_BYTES, LEAST_STANDARD_ERRORS * math.sqrt(variance)):
            holder = shares.describe_holder(after.inquiry, after.walk, group, 0, 1)
            values = {each.name: getattr(holder, each.name) for each in fields(Holder)}
            values |= {"retained_bytes": None, "share": None}
            yield GrownHolder(**values, gained_bytes=gained_bytes)


def _added_types(before: _CoreCensus, after: _CoreCensus) -> Iterator[TypeTotal]:
    (old_counts, old_sizes), (counts, sizes) = before.types(), after.types()
    for name, size_bytes in (sizes - old_sizes).most_common(contents.LISTED):
        yield TypeTotal(name, counts[name] - old_counts[name], size_bytes)


def change_between(before_path: str, after_path: str, root: str = "") -> ProcessChange:
    """Compare two cores of one program. Raises `MemwhyError`.

    A holder's gain is what it has only in the later core, less what it has only in the earlier.
    """
    with ExitStack() as stack:
        cores, censuses = [], []
        for path in (before_path, after_path):
            cores.append(stack.enter_context(_opened(path, root)))
            inquiry = Inquiry(cores[-1])
            managed_heap = contents.managed_heap_of(inquiry)
            censuses.append(_CoreCensus(inquiry, inquiry.census(contents.room_bytes())))
            stack.enter_context(closing(censuses[-1].walk.heap))
        if cores[0].program() != cores[1].program():
            programs = " and ".join(repr(each.program()) for each in cores)
            raise MemwhyError(
                f"these cores are of two programs, {programs}. Report each by itself."
            )
        before, after = censuses
        sizes = [each.walk.heap.totals for each in censuses]
        new, gone = (
            ([], [])
            if managed_heap
            else (after.holders_not_in(before), before.holders_not_in(after))
        )
        holders = sorted(_grown_holders(after, new, gone), key=lambda each: -each.gained_bytes)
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
