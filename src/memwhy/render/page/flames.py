"""The stacks of the page's flame graphs. Each is its frames, outermost first, and its sizes."""

import posixpath
from collections import defaultdict

from memwhy.comparison.groups import library_name, pairs_of
from memwhy.comparison.side import Side
from memwhy.diagnose.accounting.history import sites_at_peak, sites_of_growth
from memwhy.model.report import StackFrame
from memwhy.model.sites import Frame, Site
from memwhy.render.text import call_name, printable

MOST_STACKS, MOST_DEPTH = 500, 160

Flame = list[tuple[list[int], list[int]]]


def _origin(frame: Frame) -> str:
    if frame.is_plumbing or (frame.file or "").startswith("<frozen"):
        return "folded"
    return "own" if frame.origin == "user" else "python" if frame.is_python else "native"


class Stacks:
    def __init__(self) -> None:
        self.frames: list[dict[str, str]] = []
        self._numbers: dict[object, int] = {}

    def _number(self, frame: Frame, has_lines: bool) -> int:
        """Between versions, lines and addresses move, so there a frame is known by its function."""
        file = frame.file or frame.library or ""
        line = f":{frame.line}" if frame.line and has_lines else ""
        offset = frame.address if has_lines else None
        name = call_name(StackFrame(frame.function, None, None, frame.library, offset, False))
        is_own = frame.origin == "user"
        key = (name, library_name(file), line * (is_own or frame.is_python))
        if key not in self._numbers:
            self._numbers[key] = len(self.frames)
            texts = {
                "name": name + f" {posixpath.basename(file)}{line}" * frame.is_python,
                "place": f"{file}{line}",
                "source": frame.source if has_lines else None,
                "package": frame.package and f"{frame.package} {frame.version or ''}",
                "origin": _origin(frame),
            }
            self.frames.append({k: printable(text) for k, text in texts.items() if text})
        return self._numbers[key]

    def _flame(self, *columns: dict[Site, float]) -> Flame:
        sites = {site for column in columns for site in column if site.stack}
        largest = sorted(sites, key=lambda site: -max(each.get(site, 0) for each in columns))
        return [
            (
                [self._number(f, len(columns) == 1) for f in site.stack[:MOST_DEPTH][::-1]],
                [round(column.get(site, 0)) for column in columns],
            )
            for site in largest[:MOST_STACKS]
        ]

    def of_growth(self, side: Side) -> Flame:
        return self._flame(sites_of_growth(side.job, side.report))

    def of_peak(self, side: Side) -> Flame:
        return self._flame(sites_at_peak(side.job))

    def of_change(self, before: Side, after: Side) -> Flame:
        """Bytes per instance, before and after."""
        columns: list[dict[Site, float]] = [defaultdict(float), defaultdict(float)]
        for pair in pairs_of(before, after):
            for column, role in zip(columns, (pair.before, pair.after), strict=True):
                for process in role.processes if role else ():
                    assert role
                    held = role.held(process, pair.change.measure == "peak", pair.age_s)
                    for site, size in held.items():
                        column[site] += size / len(role.processes)
        return self._flame(*columns) if all(columns) else []
