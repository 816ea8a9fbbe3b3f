"""The results of `memwhy.open` and `memwhy.compare`.

They subclass the frozen model classes to add display in a terminal and in a notebook.
"""

import os
from typing import Self

from memwhy.comparison.side import Side
from memwhy.comparison.verdict import compare
from memwhy.model import comparison, report
from memwhy.render.comparison import comparison_sections
from memwhy.render.description import describe
from memwhy.render.mask import Mask
from memwhy.render.page.template import notebook_card
from memwhy.render.terminal import plain_text
from memwhy.sources import load


class Report(report.Report):
    __doc__ = report.Report.__doc__
    _side: Side

    @classmethod
    def _read(cls, *paths: str | os.PathLike[str]) -> Self:
        """Load and diagnose the paths. The recording is kept, for display and for `compare`."""
        side = Side(load([os.fspath(path) for path in paths]))
        result = cls(**vars(side.report))
        object.__setattr__(result, "_side", side)
        return result

    def __repr__(self) -> str:
        return f"<memwhy report: {self.verdict}, {self.summary!r}>"

    def __str__(self) -> str:
        return plain_text(describe(self, self._side.recording).sections())

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Return HTML and text for a notebook, both masked since notebooks are passed on."""
        recording = self._side.recording
        sections = Mask(recording).parts(describe(self, recording).sections(has_closing=False))
        return {"text/html": notebook_card(sections), "text/plain": plain_text(sections)}

    def _repr_html_(self) -> str:
        return self._repr_mimebundle_()["text/html"]


Source = str | os.PathLike[str] | Report


class Comparison(comparison.Comparison):
    __doc__ = comparison.Comparison.__doc__
    _mask: Mask
    _command: tuple[str, ...]

    @classmethod
    def _between(cls, before: Source, after: Source) -> Self:
        old, new = (x if isinstance(x, Report) else Report._read(x) for x in (before, after))
        result = cls(**vars(compare(old._side, new._side)))
        object.__setattr__(result, "_mask", Mask(old._side.recording, new._side.recording))
        object.__setattr__(result, "_command", new.command)
        return result

    def __repr__(self) -> str:
        return f"<memwhy comparison: {self.verdict}, {self.summary!r}>"

    def __str__(self) -> str:
        return plain_text(comparison_sections(self, self._command))

    def _repr_html_(self) -> str:
        return notebook_card(self._mask.parts(list(comparison_sections(self, self._command))))
