"""Writes the page's Markdown summary, for pasting into a bug report.

All text from the job is inside code fences, so that none of it is read as markup.
"""

import re
from collections.abc import Iterable

from memwhy import __version__
from memwhy.model.naming import shell_line
from memwhy.model.recording import Recording
from memwhy.model.report import ReportedSite
from memwhy.render.mask import AnyMask
from memwhy.render.parts import Section
from memwhy.render.terminal import plain_text
from memwhy.render.text import printable


def _fenced(text: str) -> str:
    """Return the text in a code fence that is longer than any run of backticks inside it."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}text\n{text.strip()}\n{fence}"


def versions(recording: Recording, sites: Iterable[ReportedSite], mask: AnyMask) -> str:
    """Return the job's command and the versions of its Python, its packages and its kernel."""
    pythons = {p.python.split()[0] for p in recording.processes.values() if p.python}
    packages = {f"{site.package} {site.version}" for site in sites if site.package}
    system = recording.hosts[0].system
    lines = [
        f"$ {shell_line(mask.command(recording.command))}" if recording.command else "",
        ", ".join([*(f"Python {each}" for each in sorted(pythons)), *sorted(packages)]),
        f"Linux {system['kernel']} {system.get('machine', '')}" if "kernel" in system else "",
    ]
    return "\n".join(map(printable, filter(None, lines)))


def summary(verdict: str, sections: Iterable[Section], versions: str) -> str:
    """Return the verdict, the sections as plain text, and `versions`, as one Markdown text."""
    blocks = map(_fenced, filter(None, [plain_text(sections), versions]))
    return "\n\n".join([f"**memwhy {__version__}: {verdict}**", *blocks]) + "\n"
