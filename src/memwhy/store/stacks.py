"""Builds `Site`s from their records: symbolises native frames, and merges in the Python ones."""

import re
from collections.abc import Iterable

from memwhy.model.sites import Frame, Site
from memwhy.store import records

UNKNOWN = Frame()
_EVALUATOR = re.compile(r"_PyEval_EvalFrameDefault")


def _detail_rank(site: records.SiteRecord) -> tuple[bool, bool, int]:
    """Rank the definitions of one site, so that the most informative is kept."""
    return bool(site.name), site.has_several_sizes, site.block_bytes or 0


class SiteBuilder:
    """The frames, symbols and sites of one recorder.

    `shared` is a cache common to all recorders, so that equal stacks on all hosts are one `Site`.
    """

    def __init__(self, shared: dict[object, Site]) -> None:
        self._shared = shared
        self._frames: dict[int, records.FrameRecord] = {}
        self._symbols: dict[int, records.SymbolRecord] = {}
        self._owners: dict[str, records.OwnerRecord] = {}
        self._sources: dict[tuple[str | None, int | None], str] = {}
        self._definitions: dict[int, records.SiteRecord] = {}
        self._expanded: dict[int, tuple[Frame, ...]] = {}
        self._sites: dict[int, Site] = {}

    def add(self, record: records.Record) -> None:
        match record:
            case records.FrameRecord():
                self._frames[record.id] = record
            case records.SymbolRecord():
                self._symbols[record.frame] = record
            case records.OwnerRecord() if record.package or record.file not in self._owners:
                self._owners[record.file] = record
            case records.SourceLineRecord():
                self._sources[record.file, record.line] = record.text
            # A site is written again once it has a name, or larger blocks.
            case records.SiteRecord():
                known = self._definitions.get(record.id, record)
                self._definitions[record.id] = max(known, record, key=_detail_rank)

    def _expand(self, frame: records.FrameRecord) -> tuple[Frame, ...]:
        """Return the model's frames for a record. Inlined calls make one native frame several."""
        owner = self._owners.get(frame.file) or records.OwnerRecord(
            file=frame.file, origin=frame.origin or "system"
        )
        ownership = (owner.origin, owner.package, owner.version)
        if frame.address is None:
            place = frame.function, frame.file, frame.line, None, None
            text = frame.source, frame.is_outdated
            return (
                Frame(
                    *place,
                    *ownership,
                    *text,
                    is_looped=frame.is_looped,
                    class_name=frame.class_name,
                ),
            )
        symbol = self._symbols.get(frame.id)
        calls: Iterable[tuple[str | None, str | None, int | None]]
        calls = symbol.calls if symbol and symbol.calls else [(None, None, None)]
        return tuple(
            Frame(
                name,
                file,
                line,
                frame.file,
                frame.address,
                *ownership,
                self._sources.get((file, line)),
            )
            for name, file, line in calls
        )

    def _frames_of(self, id_: int) -> tuple[Frame, ...]:
        if id_ not in self._expanded:
            frame = self._frames.get(id_)
            self._expanded[id_] = self._expand(frame) if frame else (UNKNOWN,)
        return self._expanded[id_]

    def _merge(self, site: records.SiteRecord) -> tuple[Frame, ...]:
        """Interleave a site's native and Python frames, innermost first.

        Each native frame of CPython's eval loop is replaced by the Python frames that it was
        running, which end at one that was called from C.
        """
        runs: list[list[Frame]] = [[]]
        for id_ in site.python:
            runs[-1] += self._frames_of(id_)
            if id_ in self._frames and self._frames[id_].is_entry:
                runs.append([])
        native = [frame for id_ in site.native for frame in self._frames_of(id_)]
        places = [i for i, frame in enumerate(native) if _EVALUATOR.match(frame.function or "")]
        merged: list[Frame] = []
        done = 0
        for place, run in zip(places, runs, strict=False):
            merged += native[done:place] + run
            done = place + 1
        left = [frame for run in runs[len(places) :] for frame in run]
        # Without symbols no eval loop is recognised. The unplaced Python frames then go outermost,
        # since they called the native code.
        return (*merged, *native[done:], *left)

    def site(self, id_: int) -> Site:
        """Return the site with this id. One whose record was lost has the kind "unknown"."""
        if id_ not in self._sites:
            site = self._definitions.get(id_) or records.SiteRecord(id=id_, kind="unknown")
            stack = self._merge(site)
            key = (site.kind, stack, site.is_folded, None if stack else site.name)
            facts = site.is_folded, site.name, site.block_bytes
            new = Site(site.kind, stack, *facts, has_several_sizes=site.has_several_sizes)
            self._sites[id_] = self._shared.setdefault(key, new)
        return self._sites[id_]
