"""Decides whether a marked test fails, and writes the message.

The snapshots between steps judge the test's own heap. The recording of the whole run adds native
stacks, the peak, and problems in child processes or other memory.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from memwhy.comparison import validity
from memwhy.comparison.side import Side
from memwhy.diagnose.accounting.peak import held_at
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.accounts.account import AccountBound, Cap
from memwhy.diagnose.decide import State
from memwhy.holder import SAME_OBJECTS, Holder
from memwhy.model.recording import Process
from memwhy.model.report import Finding, ReportedSite
from memwhy.model.sites import Site
from memwhy.pytest_plugin.steps import StepGrowth
from memwhy.pytest_plugin.table_reader import Line
from memwhy.render.description.holders import holder_parts
from memwhy.render.description.sites import site_parts
from memwhy.render.parts import Headline, Paragraph, Section
from memwhy.units import format_size

SHOWN_SITES = 4
# Growth is bounded if containers with a capacity hold this share of it. The holders' shares come
# from a sample, and do not quite add up to 1.
BOUNDED_SHARE = 0.9


@dataclass(frozen=True)
class Measurements:
    """The results of repeating a test. `growth` is None if its memory stayed level."""

    pid: int
    calls_per_step: int
    before_bytes: int  # what the process held before the test
    growth: StepGrowth[Line] | None
    sites: Mapping[Line, Site | None]
    holders: tuple[Holder, ...]
    advice: str | None


def _file_and_line(frame: Line) -> object:
    return frame and (frame.file, frame.line)


def _sites(
    process: Process, measured: Measurements, start_s: float, end_s: float
) -> Iterator[Site]:
    """Yield a site for each line that grew.

    That is the recording's site if it has one, since its stack has the native frames too.
    """
    before, after = held_at(process, start_s), held_at(process, end_s)
    ranked = sorted(after, key=lambda site: before.get(site, 0) - after[site])
    for line, own in measured.sites.items():
        alike = (site for site in ranked if _file_and_line(site.caller) == _file_and_line(line))
        found = next(alike, None)
        is_telling = found and after[found] > before.get(found, 0) and found.stack
        yield found if found and is_telling else own or Site("block")


def _bound(measured: Measurements, growth: StepGrowth[Line]) -> AccountBound | None:
    """Return the growth's ceiling, if it is only containers with a capacity that are filling."""
    own = (each for each in measured.holders if SAME_OBJECTS not in each.traits)
    bounded = [each for each in own if each.capacity is not None and each.entries]
    gained_bytes = sum(growth.lines.values())
    # All that a container gained went into the entries that it has, which gives a lower bound on
    # the size of an entry, and so on its size when full.
    full = sum(x.share * gained_bytes * (x.capacity or 0) / (x.entries or 1) for x in bounded)
    is_bounded = sum(each.share for each in bounded) >= BOUNDED_SHARE
    return (
        AccountBound(Cap.CAPACITY, bounded[0].path[0], bounded[0].capacity or 0, full)
        if is_bounded
        else None
    )


def _leak(
    growth: StepGrowth[Line], measured: Measurements, sites: tuple[ReportedSite, ...]
) -> Section:
    """Return the message for growth that the steps showed."""
    size = format_size(growth.rate.mid / measured.calls_per_step)
    if growth.state() is State.UNSETTLED:
        text = (
            f"Memory grew late in the repetitions, by {size} a time, but not steadily "
            "all along. Give the marker a larger `repeat`, to tell a leak from a cache."
        )
        return [Headline("INCONCLUSIVE", "yellow", text), *site_parts(sites, SHOWN_SITES)]
    unseen = " No traced call explains it: a library may have an allocator of its own."
    text = f"{size} more is kept each time the test runs."
    return [
        Headline("LEAK", "red", text if sites else text + unseen),
        *holder_parts(measured.holders),
        *site_parts(sites, SHOWN_SITES),
        *([Paragraph(measured.advice)] if measured.advice else []),
    ]


def _problem(finding: Finding, calls: int) -> Section:
    """Return the message for a problem in the recording. `calls` is the repetitions per step."""
    step = finding.bytes_per_step
    each = f" That is {format_size(step / calls)} each time the test runs." if step else ""
    title = Headline(finding.kind.upper(), "red", finding.summary + each)
    return [title, *site_parts(finding.sites, SHOWN_SITES)]


def failure_messages(
    side: Side, measured: Measurements, max_peak_bytes: int | None
) -> list[Section]:
    """Return one message for each reason that the test fails. There is none if it passes."""
    report, host, growth = side.report, side.recording.hosts[0], measured.growth
    process = next((each for each in host.processes if each.pid == measured.pid), None)
    sections: list[Section] = []
    marks_s = [time_s for time_s, _ in host.marks] or [0]
    limits = [each.value for each in report.limits if each.source in ("host", "cgroup")]
    room_bytes = max_peak_bytes or min(limits, default=0)
    if growth and growth.state(_bound(measured, growth), room_bytes) is not State.BOUNDED:
        sites: tuple[ReportedSite, ...] = ()
        if process:
            found = _sites(process, measured, marks_s[:2][-1], marks_s[-1])
            sites = report_sites([(process, dict(zip(found, growth.lines.values(), strict=True)))])
        sections.append(_leak(growth, measured, sites))
    for finding in report.findings:
        # The steps have judged the test's own heap, and far more finely.
        is_judged = process and finding.processes == (process.id,) and finding.memory == "heap"
        if finding.severity == "problem" and not (is_judged and not finding.victims):
            sections.append(_problem(finding, measured.calls_per_step))
    own_bytes = (report.peak_bytes or 0) - measured.before_bytes
    if max_peak_bytes and own_bytes > max_peak_bytes:
        text = (
            f"The test took {format_size(own_bytes)} at its peak, which is over its limit of "
            f"{format_size(max_peak_bytes)}."
        )
        sections.append(
            [Headline("PEAK", "red", text), *site_parts(report.peak_sites, SHOWN_SITES)]
        )
    if not sections and (why := validity.why_invalid(side)):
        sections.append([Headline("INCONCLUSIVE", "yellow", why)])
    return sections
