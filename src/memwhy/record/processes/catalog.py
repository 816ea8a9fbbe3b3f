"""Assigns the ids under which stack frames and allocation sites are recorded.

A *site* is a stack with a kind of allocation. One catalog serves all the processes of a host, so
equal stacks share an id. A reading lists only the largest sites in full. Each of the others is
counted under its *fold*: a shorter stack that stands for many, such as the user's line alone.
"""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

from memwhy.probes.code import origins
from memwhy.probes.code.program import PythonProgram
from memwhy.probes.runtimes import probe
from memwhy.probes.tracer import table
from memwhy.store import records

# Stacks that have no Python frame are folded by this many of their innermost frames.
FOLDED_NATIVE_FRAMES = 4
# Past this depth a native frame has more likely called the Python code than been called by it.
NEAR_NATIVE_FRAMES = 8
# Sites that are no longer in use are forgotten each time that this many more have been recorded.
PRUNE_AT_SITES = 5000
UNKNOWN_FRAME = 0
IMPORT_MACHINERY = "<frozen importlib"


@dataclass(eq=False)
class CatalogSite:
    """A stack and a kind of allocation. `native` and `python` are frame ids, innermost first."""

    id: int
    kind: str
    native: tuple[int, ...]
    python: tuple[int, ...]
    is_folded: bool
    name: str | None = None  # of a region, or of the type of its objects
    is_import: bool = False  # the user's line allocated it by importing a module
    block_bytes: int | None = None  # the size of its latest block
    has_several_sizes: bool = False
    recorded_block_bytes: int = 0  # the size of its large blocks, as last recorded
    # The coarser site that its bytes are counted under when it is not among the largest.
    fold: "CatalogSite | None" = None


class _FrameEntry(NamedTuple):
    """A frame, with what is needed to write its record later."""

    frame: table.TableFrame
    origin: str  # whose code it is: one of the constants in `origins`
    pid: int  # of a process that has the frame
    program: PythonProgram | None  # that process's program, for a Python frame


class Catalog:
    """The frames and sites of one recorder. Their records are written only when first needed."""

    def __init__(
        self,
        on_frame: Callable[[records.FrameRecord, int], None],
        on_named: Callable[[records.Record], None],
    ) -> None:
        """`on_frame` gets each frame's record, and the pid of a process that has the frame.
        `on_named` gets the records of frames that a runtime's profiler has already named."""
        self._on_frame = on_frame
        self._on_named = on_named
        self._frame_ids: dict[object, int] = {}
        self._frames = [_FrameEntry(table.TableFrame("?"), origins.SYSTEM, 0, None)]
        self._written_frames = {UNKNOWN_FRAME}
        self._origins: dict[str, str] = {}
        self._ids = itertools.count(1)
        self._sites: WeakValueDictionary[object, CatalogSite] = WeakValueDictionary()
        # The sites that the writer may yet ask to have defined, by id.
        self._reported: dict[int, CatalogSite] = {}
        self._prune_at = PRUNE_AT_SITES

    def frame_id(
        self, frame: table.TableFrame | None, pid: int, program: PythonProgram | None = None
    ) -> int:
        """Return the id of a frame that process `pid` has, assigning one if the frame is new."""
        if frame is None:
            return UNKNOWN_FRAME
        program = program if frame.address is None else None
        frame = program.located(frame) if program else frame
        # Processes that loaded different versions of a file must not share its lines' text.
        key = frame, program and program.version_of(frame.file)
        if key not in self._frame_ids:
            if frame.file not in self._origins:
                classify = origins.of_python_file if frame.address is None else origins.of_binary
                self._origins[frame.file] = classify(frame.file)
            self._frame_ids[key] = len(self._frames)
            self._frames.append(_FrameEntry(frame, self._origins[frame.file], pid, program))
        return self._frame_ids[key]

    def file_of(self, frame_id: int) -> str:
        return self._frames[frame_id].frame.file

    def _innermost(self, frames: tuple[int, ...], wanted: Collection[str]) -> tuple[int, ...]:
        """Return the innermost frame whose origin is wanted, as a tuple that may be empty."""
        return next(((frame,) for frame in frames if self._frames[frame].origin in wanted), ())

    def _caller(self, python: tuple[int, ...]) -> tuple[int, ...]:
        """Return the line that a person would name: the user's, or else a package's. If that line
        was importing a module, a frame of the import machinery comes before it."""
        line = (
            self._innermost(python, [origins.USER])
            or self._innermost(python, [origins.PACKAGE])
            or self._innermost(python, [origins.GENERATED])
            or python[:1]
        )
        below = python[: python.index(line[0])] if line else ()
        imports = [id_ for id_ in below if self.file_of(id_).startswith(IMPORT_MACHINERY)]
        return (*imports[-1:], *line)

    def _whole_file(self, caller: tuple[int, ...]) -> tuple[int, ...]:
        """Return `caller` with its line replaced by a frame that stands for the whole file. Return
        no frames if that has been done already."""
        frame, _, pid, program = self._frames[caller[-1]]
        if not frame.function:
            return ()
        return (*caller[:-1], self.frame_id(table.TableFrame(frame.file), pid, program))

    def _fold_of(self, site: CatalogSite) -> CatalogSite | None:
        """Return the next coarser site, or None for the coarsest. Folds keep the user's line for as
        long as they can, and then its file."""
        # Only the native caller tells whose pool it is.
        if site.kind == "reservation" and site.native:
            if site.is_folded:
                is_last = len(site.native) == 1 and not site.python
                return None if is_last else self.site(site.kind, site.native[:1], (), True)
            native = site.native[: 1 if site.python else FOLDED_NATIVE_FRAMES]
            return self.site(site.kind, native, self._caller(site.python), True)
        if not site.python:
            native = site.native[: 0 if site.is_folded else FOLDED_NATIVE_FRAMES]
            return self.site(site.kind, native, (), True) if site.native else None
        caller = self._caller(site.python)
        if site.is_folded:
            is_one_line = not site.native and site.python == caller
            return self.site(
                site.kind, (), self._whole_file(caller) if is_one_line else caller, True
            )
        libraries = (origins.PACKAGE, origins.USER, origins.SYSTEM, origins.STANDARD)
        inner = self._innermost(site.python, [origins.PACKAGE, origins.USER])
        python = tuple(dict.fromkeys((() if inner == caller[-1:] else inner) + caller))
        return self.site(
            site.kind, self._innermost(site.native[:NEAR_NATIVE_FRAMES], libraries), python, True
        )

    def site(
        self, kind: str, native: tuple[int, ...], python: tuple[int, ...], is_folded: bool = False
    ) -> CatalogSite:
        """Return the one site of this kind and stack, creating it and its folds if need be."""
        key = (kind, native, python, is_folded)
        site = self._sites.get(key)
        if site is None:
            site = self._sites[key] = CatalogSite(next(self._ids), kind, native, python, is_folded)
            site.fold = self._fold_of(site)
            site.is_import = bool(python) and len(self._caller(python)) > 1
        return site

    def region(self, kind: str, name: str) -> int:
        """Return the site id for a named region of smaps, which has no stack."""
        site = self._sites.get((kind, name))
        if site is None:
            site = self._sites[kind, name] = CatalogSite(next(self._ids), kind, (), (), False, name)
        return self.report(site)

    def _runtime_frame_id(self, frame: probe.RuntimeFrame) -> int:
        """Return the id of a frame from a runtime's profiler. A new one is written at once."""
        if frame not in self._frame_ids:
            id_ = self._frame_ids[frame] = len(self._frames)
            self._frames.append(_FrameEntry(table.TableFrame(frame.file), frame.origin, 0, None))
            self._written_frames.add(id_)
            fields = frame._asdict()
            owner = {name: fields.pop(name) for name in ("package", "version")}
            self._on_named(records.FrameRecord(id=id_, **fields))
            if frame.package:
                self._on_named(records.OwnerRecord(file=frame.file, origin=frame.origin, **owner))
        return self._frame_ids[frame]

    def runtime_site(self, stack: probe.Stack) -> int:
        """Return the site id for a stack from a runtime's own profiler."""
        site = self._sites.get(stack)
        if site is None:
            frames = tuple(map(self._runtime_frame_id, stack.frames))
            site = self._sites[stack] = CatalogSite(
                next(self._ids), stack.kind, (), frames, not frames
            )
        return self.report(site)

    def report(self, site: CatalogSite) -> int:
        """Return the site's id for use in a record, and keep the site until the writer has had the
        chance to ask for its definition."""
        self._reported[site.id] = site
        return site.id

    def prune(self, in_use: Callable[[], set[int]]) -> None:
        """Forget the sites whose ids `in_use` does not return, if many have piled up."""
        if len(self._reported) > self._prune_at:
            self._reported = {id_: self._reported[id_] for id_ in in_use() & self._reported.keys()}
            self._prune_at = len(self._reported) + PRUNE_AT_SITES

    def _write_frame(self, frame_id: int) -> None:
        self._written_frames.add(frame_id)
        frame, origin, pid, program = self._frames[frame_id]
        record = records.FrameRecord(
            id=frame_id,
            origin=origin,
            address=frame.address,
            build_id=frame.build_id,
            line=frame.line,
            is_entry=frame.is_entry,
            **(program.shown(frame)._asdict() if program else {"file": frame.file}),
        )
        self._on_frame(record, pid)

    def define(self, site_id: int) -> records.SiteRecord | None:
        """Return a site's record, after writing any of its frames that are new. Return None for a
        site that has been forgotten."""
        site = self._reported.get(site_id)
        if site is None:
            return None
        for frame_id in {*site.native, *site.python} - self._written_frames:
            self._write_frame(frame_id)
        return records.SiteRecord(
            id=site.id,
            kind=site.kind,
            native=list(site.native),
            python=list(site.python),
            is_folded=site.is_folded,
            name=site.name,
            block_bytes=site.block_bytes,
            has_several_sizes=site.has_several_sizes,
        )
