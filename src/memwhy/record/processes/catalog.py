"""Gives frames and stacks their ids, once for all the processes of a host."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

from memwhy.probes.code import origins
from memwhy.probes.code.program import Program
from memwhy.probes.runtimes import probe
from memwhy.probes.tracer import table
from memwhy.store import records

# Stacks that have no Python frame are folded by this many of their innermost frames.
FOLDED_NATIVE_FRAMES = 4
# Past this depth a native frame has more likely called the Python code than been called by it.
NEAR_NATIVE_FRAMES = 8
PRUNE_AT_SITES = 5000
UNKNOWN_FRAME = 0
IMPORT_MACHINERY = "<frozen importlib"


@dataclass(eq=False)
class Site:
    id: int
    kind: str
    native: tuple[int, ...]
    python: tuple[int, ...]
    is_folded: bool
    name: str | None = None
    is_import: bool = False
    block_bytes: int | None = None
    has_several_sizes: bool = False
    told_bytes: int = 0  # the size of its large blocks that the recording has
    # Where its bytes are counted when it is not among the largest: a coarser view of it.
    fold: "Site | None" = None


class _Entry(NamedTuple):
    frame: table.Frame
    origin: str
    pid: int  # of a process that has the frame
    program: Program | None  # that process's, if it is a Python frame


class Catalog:
    def __init__(
        self,
        on_frame: Callable[[records.FrameRecord, int], None],
        on_named: Callable[[records.Record], None],
    ) -> None:
        """`on_frame` gets each frame, and a pid that has it, when a record first needs it.
        `on_named` gets the records of the frames that a runtime has named by itself."""
        self._on_frame = on_frame
        self._on_named = on_named
        self._frame_ids: dict[object, int] = {}
        self._frames = [_Entry(table.Frame("?"), origins.SYSTEM, 0, None)]
        self._written_frames = {UNKNOWN_FRAME}
        self._origins: dict[str, str] = {}
        self._ids = itertools.count(1)
        self._sites: WeakValueDictionary[object, Site] = WeakValueDictionary()
        self._reported: dict[int, Site] = {}
        self._prune_at = PRUNE_AT_SITES

    def frame_id(self, frame: table.Frame | None, pid: int, program: Program | None = None) -> int:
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
            self._frames.append(_Entry(frame, self._origins[frame.file], pid, program))
        return self._frame_ids[key]

    def file_of(self, frame_id: int) -> str:
        return self._frames[frame_id].frame.file

    def _first(self, frames: tuple[int, ...], wanted: Collection[str]) -> tuple[int, ...]:
        return next(((frame,) for frame in frames if self._frames[frame].origin in wanted), ())

    def _caller(self, python: tuple[int, ...]) -> tuple[int, ...]:
        """The line that a person would name, after a frame of the import that it was making."""
        line = (
            self._first(python, [origins.USER])
            or self._first(python, [origins.PACKAGE])
            or self._first(python, [origins.GENERATED])
            or python[:1]
        )
        below = python[: python.index(line[0])] if line else ()
        imports = [id_ for id_ in below if self.file_of(id_).startswith(IMPORT_MACHINERY)]
        return (*imports[-1:], *line)

    def _whole_file(self, caller: tuple[int, ...]) -> tuple[int, ...]:
        """With a frame that stands for all the lines of its file, unless it has such a frame."""
        frame, _, pid, program = self._frames[caller[-1]]
        if not frame.function:
            return ()
        return (*caller[:-1], self.frame_id(table.Frame(frame.file), pid, program))

    def _fold_of(self, site: Site) -> Site | None:
        """Folds keep the user's line for as long as they can, and then its file."""
        if site.kind == "reservation" and site.native:  # only its maker tells whose pool it is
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
        inner = self._first(site.python, [origins.PACKAGE, origins.USER])
        python = tuple(dict.fromkeys((() if inner == caller[-1:] else inner) + caller))
        return self.site(
            site.kind, self._first(site.native[:NEAR_NATIVE_FRAMES], libraries), python, True
        )

    def site(
        self, kind: str, native: tuple[int, ...], python: tuple[int, ...], is_folded: bool = False
    ) -> Site:
        key = (kind, native, python, is_folded)
        site = self._sites.get(key)
        if site is None:
            site = self._sites[key] = Site(next(self._ids), kind, native, python, is_folded)
            site.fold = self._fold_of(site)
            site.is_import = bool(python) and len(self._caller(python)) > 1
        return site

    def region(self, kind: str, name: str) -> int:
        site = self._sites.get((kind, name))
        if site is None:
            site = self._sites[kind, name] = Site(next(self._ids), kind, (), (), False, name)
        return self.report(site)

    def _runtime_frame_id(self, frame: probe.Frame) -> int:
        if frame not in self._frame_ids:
            id_ = self._frame_ids[frame] = len(self._frames)
            self._frames.append(_Entry(table.Frame(frame.file), frame.origin, 0, None))
            self._written_frames.add(id_)
            fields = frame._asdict()
            owner = {name: fields.pop(name) for name in ("package", "version")}
            self._on_named(records.FrameRecord(id=id_, **fields))
            if frame.package:
                self._on_named(records.OwnerRecord(file=frame.file, origin=frame.origin, **owner))
        return self._frame_ids[frame]

    def runtime_site(self, stack: probe.Stack) -> int:
        """Of a stack in a runtime's own profile."""
        site = self._sites.get(stack)
        if site is None:
            frames = tuple(map(self._runtime_frame_id, stack.frames))
            site = self._sites[stack] = Site(next(self._ids), stack.kind, (), frames, not frames)
        return self.report(site)

    def report(self, site: Site) -> int:
        """Keep the site until the writer has had the chance to ask for its definition."""
        self._reported[site.id] = site
        return site.id

    def prune(self, in_use: Callable[[], set[int]]) -> None:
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
