"""One HTML file that works offline. Jinja escapes the job's words, and scripts set only text."""

import base64
import hashlib
import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Callable
from importlib.resources import files
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from memwhy import __version__, units
from memwhy.comparison.side import Side
from memwhy.model.comparison import Comparison
from memwhy.model.naming import name_limit, name_processes
from memwhy.model.recording import Recording
from memwhy.model.report import Report, ReportedSegment
from memwhy.render import markdown
from memwhy.render.fleet import kinds_phrase
from memwhy.render.page import flames, timeline
from memwhy.render.terminal import bisect_commands, interval_phrase, limit_sentence
from memwhy.render.text import call_path, printable

_SCRIPTS = ("vendor/uPlot.iife.min.js", "page.js", "timeline.js", "heatmap.js", "flame.js")


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text("utf-8")


def _or_dash(show: Callable[[float], str]) -> Callable[[float | None], str]:
    return lambda value: "-" if value is None else show(value)


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.filters.update(
        size=_or_dash(units.format_size),
        change=_or_dash(units.format_change),
        rate=_or_dash(units.format_rate),
        time=_or_dash(units.format_time),
        basename=posixpath.basename,
        shell=shlex.join,
        calls=call_path,
        kinds=kinds_phrase,
        limit_name=name_limit,
    )
    return templates


def _names(recording: Recording) -> Callable[[list[str]], str]:
    return lambda ids: name_processes([recording.processes[id_] for id_ in ids])


def _alike_segments(report: Report) -> list[list[ReportedSegment]]:
    alike = defaultdict(list)
    for segment in report.segments:
        alike[segment.host, re.sub(r"[0-9a-f]*\d\w*", "", segment.name), segment.processes].append(
            segment
        )
    return sorted(alike.values(), key=lambda found: -sum(each.resident_bytes for each in found))


def _page(template: str, data: object, **values: Any) -> bytes:
    script = f"/*\n{_asset('vendor/uPlot.LICENSE')}*/\n" + "\n".join(map(_asset, _SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    text = msgspec.json.encode(data, enc_hook=float).decode().replace("<", "\\u003c")
    page = _templates().get_template(template)
    return page.render(
        script=Markup(script),
        script_digest=digest,
        style=Markup(_asset("vendor/uPlot.min.css") + _asset("page.css")),
        data=Markup(text),
        version=__version__,
        **values,
    ).encode()


def report_page(side: Side) -> bytes:
    report, recording, stacks = side.report, side.recording, flames.Stacks()
    graphs = {"growth": stacks.of_growth(side), "peak": stacks.of_peak(side)}
    if not any(f.kind == "leak" or f.severity == "problem" for f in report.findings):
        graphs = dict(reversed(graphs.items()))  # the first is shown, and here growth is noise
    timelines = [timeline.timeline_of(side)]
    return _page(
        "report.html",
        {"timelines": timelines, "flames": graphs, "frames": stacks.frames},
        report=report,
        recording=recording,
        names=_names(recording),
        limit_sentence=lambda finding: limit_sentence(report, finding),
        bisect_commands=lambda finding: bisect_commands(report, finding),
        interval=interval_phrase,
        groups=sorted(report.groups, key=lambda group: -(group.pss_bytes or 0)),
        segments=_alike_segments(report),
        has_timeline=bool(timelines[0]),
        graphs=[name for name, found in graphs.items() if found],
        markdown=markdown.of_report(report, recording),
    )


def comparison_page(comparison: Comparison, before: Side, after: Side) -> bytes:
    stacks = flames.Stacks()
    graphs = {"change": stacks.of_change(before, after)}
    timelines = [timeline.timeline_of(side, parts=2) for side in (before, after)]
    return _page(
        "comparison.html",
        {"timelines": timelines, "flames": graphs, "frames": stacks.frames},
        comparison=comparison,
        sides={"Before": before, "After": after},
        has_timeline=list(map(bool, timelines)),
        graphs=[name for name, found in graphs.items() if found],
        markdown=markdown.of_comparison(comparison, before.recording, after.recording),
    )


def notebook_card(result: Report | Comparison) -> str:
    is_report = isinstance(result, Report)
    return _templates().get_template("notebook.html").render(result=result, is_report=is_report)
