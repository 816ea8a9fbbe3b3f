"""Stands in for a marked test: starts it under `memwhy run`, and judges the recording."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from memwhy.diagnose import diagnose
from memwhy.model.recording import Recording
from memwhy.model.report import Finding
from memwhy.pytest_plugin import MARKER, PLAN
from memwhy.pytest_plugin.inner import LEAST_STEPS
from memwhy.render.description.sites import site_parts
from memwhy.render.parts import Paragraph, Section
from memwhy.render.terminal import plain_text
from memwhy.store.reader import read_recording
from memwhy.units import format_size, parse_size

SHOWN_SITES, SHOWN_OUTPUT_CHARS = 4, 4000


def _settings(marker: pytest.Mark) -> tuple[int | None, int | None]:
    repeat, peak = marker.kwargs.get("repeat"), marker.kwargs.get("max_peak")
    try:
        if marker.args or marker.kwargs.keys() - {"repeat", "max_peak"}:
            raise ValueError("it takes only the keywords repeat and max_peak")
        if repeat is not None and not (isinstance(repeat, int) and repeat >= LEAST_STEPS):
            raise ValueError(f"repeat must be {LEAST_STEPS} or more, to show a trend")
        return repeat, None if peak is None else parse_size(str(peak))
    except ValueError as error:
        message = f"@pytest.mark.{MARKER}: {error}."
    pytest.fail(message, pytrace=False)


def _is_the_tests(finding: Finding) -> bool:
    """pytest keeps a little of each repetition too."""
    top = finding.sites[0] if finding.sites else None
    return finding.severity == "problem" and not (
        top and top.package in ("pytest", "pluggy") and not top.caller
    )


def _complaints(recording: Recording, calls: int, max_peak_bytes: int | None) -> list[Section]:
    report = diagnose(recording)
    sections: list[Section] = []
    for finding in filter(_is_the_tests, report.findings):
        step = finding.bytes_per_step
        each = f" That is {format_size(step / calls)} each time the test runs." if step else ""
        title = Paragraph(f"{finding.kind.upper()}  {finding.summary}{each}", 0)
        sections.append([title, *site_parts(finding.sites, SHOWN_SITES)])
    host = recording.hosts[0]
    start_s = host.marks[0][0] if host.marks else 0
    own_bytes = (report.peak_bytes or 0) - host.job.total.at(start_s)
    if max_peak_bytes and own_bytes > max_peak_bytes:
        text = (
            f"PEAK  The test took {format_size(own_bytes)} at its peak, which is over its limit "
            f"of {format_size(max_peak_bytes)}."
        )
        sections.append([Paragraph(text, 0), *site_parts(report.peak_sites, SHOWN_SITES)])
    if not sections and (report.verdict == "inconclusive" or not host.marks):
        sections.append([Paragraph(f"INCONCLUSIVE  {report.summary}", 0)])
    return sections


def run_traced(item: pytest.Item, marker: pytest.Mark) -> None:
    repeat, max_peak_bytes = _settings(marker)
    if sys.platform != "linux":
        pytest.skip("memwhy's tracer needs Linux")
    called = item.config.invocation_params
    with tempfile.TemporaryDirectory(prefix="memwhy-pytest-") as folder:
        plan, recording = Path(folder, "plan.json"), f"{folder}/recording"
        plan.write_text(json.dumps({"file": str(item.path), "test": item.nodeid, "repeat": repeat}))
        with Path(folder, "output").open("w+", errors="replace") as output:
            inner = [sys.executable, "-m", "pytest", *called.args]
            subprocess.run(
                [sys.executable, "-P", "-m", "memwhy", "run", "-o", recording, "--", *inner],
                cwd=called.dir,
                env={**os.environ, PLAN: str(plan)},
                stdout=output,
                stderr=output,
                check=False,
            )
            output.seek(0)
            printed = output.read()[-SHOWN_OUTPUT_CHARS:]
        result = json.loads(plan.read_text())
        if result.get("outcome") == "skipped":
            pytest.skip(result["why"].removeprefix("Skipped: "))
        if result.get("outcome") != "passed":
            pytest.fail(result.get("why") or f"The traced test died.\n{printed}", pytrace=False)
        sections = _complaints(
            read_recording([recording]), result["calls_per_step"], max_peak_bytes
        )
    if sections:
        pytest.fail(plain_text(sections), pytrace=False)
