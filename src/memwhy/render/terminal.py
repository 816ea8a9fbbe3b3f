"""The report for people: the answer first, the evidence second, the next step last."""

import shlex
from collections.abc import Iterator, Sequence
from typing import TextIO

from rich.console import RenderableType

from memwhy.model.naming import name_limit, name_processes
from memwhy.model.recording import Process, Recording
from memwhy.model.report import Finding, Report, ReportedSite
from memwhy.model.series import Series
from memwhy.render import fleet, snapshot
from memwhy.render.blocks import Section, headline, paragraph, print_sections
from memwhy.render.sites import site_lines, site_row
from memwhy.render.text import BARS, PLAIN_BARS, sparkline
from memwhy.units import DAY_S, count_of, format_rate, format_size, format_time

SHOWN_PROBLEMS, SHOWN_NOTES, SHOWN_PROCESSES, SHOWN_SITES, SHOWN_SMALL_SITES = 4, 3, 4, 4, 2
SHOWN_LEFTOVERS = 6
FLEET_SIZE = 3
LEAST_NOTE_SHARE = 0.05  # of the job's peak
# A sampling error is shown from this share of a site's size.
NOTABLE_ERROR_SHARE = 0.15
CRASHES = {6: "SIGABRT", 7: "SIGBUS", 9: "SIGKILL", 11: "SIGSEGV"}  # as Linux numbers them
FAR_S = 365 * DAY_S


def limit_sentence(report: Report, finding: Finding) -> str:
    limit = next((each for each in report.limits if each.id == finding.limit), None)
    seconds = finding.seconds_to_limit
    if limit is None or not seconds or seconds > FAR_S:
        return ""
    return f" The {name_limit(limit)} is {format_time(seconds)} away."


def interval_phrase(finding: Finding) -> str:
    low, high = map(format_rate, finding.rate_interval or (0, 0))
    return f"95% interval {low} to {high}" if low != high else "steady"


def bisect_commands(report: Report, finding: Finding) -> list[str]:
    """One for each package of the leading sites: the larger share need not be the one at fault."""
    if not (finding.kind == "leak" and report.command):
        return []
    packages = dict.fromkeys(site.package for site in finding.sites[:2] if site.package)
    ranks = sum(p.command == report.command for p in report.processes if p.label[:5] == "rank ")
    launcher = ["mpiexec", "-n", str(ranks)] * (ranks > 1)  # it wrapped memwhy, and is not recorded
    job = [*launcher, *report.command]
    return [shlex.join(["memwhy", "bisect", "package", name, "--", *job]) for name in packages]


class _Layout:
    def __init__(self, report: Report, recording: Recording, bars: str) -> None:
        self._report = report
        self._recording = recording
        self._bars = bars

    def _processes(self, ids: Sequence[str]) -> list[Process]:
        return [self._recording.processes[id_] for id_ in ids]

    def _series(self, finding: Finding) -> Iterator[tuple[str, Series]]:
        processes = self._processes(finding.processes)
        if finding.kind == "unshared-window":
            return
        host = next(host for host in self._recording.hosts if host.name == processes[0].host)
        if finding.memory == "gpu":
            gpu = next((each for each in host.gpus if each.limit_id == finding.limit), None)
            held = [(p.label, gpu.held[p.id]) for p in processes if gpu and p.id in gpu.held]
            yield from held[:SHOWN_PROCESSES] or ([(gpu.label, gpu.used)] if gpu else [])
            return
        if finding.memory in ("processes", "shared") or finding.kind == "copy-on-write":
            yield "whole job", host.job.total
            return
        for process in sorted(processes, key=lambda each: -each.peak_rss_bytes)[:SHOWN_PROCESSES]:
            where = f" on {process.host}" * (len(self._recording.hosts) > 1)
            is_java = finding.memory == "java-heap"
            yield process.label + where, process.jvm.old_used if is_java else process.rss

    def _charts(self, finding: Finding) -> Iterator[RenderableType]:
        charts = [(label, series) for label, series in self._series(finding) if len(series) > 3]
        if len(finding.processes) <= SHOWN_PROCESSES:  # or else the largest come first
            charts.sort(key=lambda chart: chart[0])
        width = max((len(label) for label, _ in charts), default=0)
        for label, series in charts:
            top_s = float(series.start_s[series.low.argmax()])
            life = series.between(
                series.start_s[0], max(top_s, series.start_s[len(series) * 3 // 4])
            )
            first, last = format_size(life.low[0]), format_size(life.low[-1])
            yield paragraph(f"{label:{width}}  {first:>8} {sparkline(life, self._bars)} {last}")
        if len(finding.processes) > len(charts) > 1:
            yield paragraph(f"and {len(finding.processes) - len(charts):,} more")

    def _rate(self, finding: Finding) -> Iterator[RenderableType]:
        if finding.bytes_per_second is None or finding.rate_interval is None:
            return
        interval = interval_phrase(finding)
        step = (
            f", or {format_size(finding.bytes_per_step)} a step" if finding.bytes_per_step else ""
        )
        total = "In all " if len(finding.processes) > 1 else ""
        yield paragraph(
            f"{total}{format_rate(finding.bytes_per_second)} ({interval}){step}", style="dim"
        )

    def _site_row(self, site: ReportedSite, whole_bytes: float | None, process_count: int) -> str:
        if site.count is not None:
            size = f"{site.count:,} times"
        elif whole_bytes:
            size = f"{min(1, site.bytes / whole_bytes):4.0%}"
        else:
            size = f"{format_size(site.bytes):>7}"
        details = []
        if site.error_bytes and site.error_bytes > NOTABLE_ERROR_SHARE * site.bytes:
            details.append(f"sampled, +/-{min(1, site.error_bytes / site.bytes):.0%}")
        if site.object_type:
            details.append(f"{site.object_type} objects")
        elif site.block_bytes and whole_bytes:
            details.append(f"{format_size(site.block_bytes)} blocks")
        if len(site.processes) < process_count and site.count is None:
            details.append(name_processes(self._processes(site.processes)))
        return site_row(site, size, ", ".join(details))

    def _sites(
        self, sites: Sequence[ReportedSite], most: int, whole_bytes: float | None, processes: int
    ) -> Iterator[RenderableType]:
        return site_lines(sites, most, lambda site: self._site_row(site, whole_bytes, processes))

    def _problem(self, finding: Finding) -> Iterator[RenderableType]:
        word = finding.kind.upper()
        yield headline(word, "red", finding.summary + limit_sentence(self._report, finding))
        yield ""
        if evidence := [*self._charts(finding), *self._rate(finding)]:
            yield from (*evidence, "")
        explained = sum(site.bytes for site in finding.sites)
        whole = max(finding.growth_bytes, explained) if finding.growth_bytes else None
        if finding.sites:
            yield from self._sites(finding.sites, SHOWN_SITES, whole, len(finding.processes))
            if whole and finding.sites[0].count is None:
                share = f"{explained / whole:.0%} of the {format_size(finding.growth_bytes or 0)}"
                yield paragraph(f"Traced sites explain {share} that was gained.", style="dim")
            yield ""
        yield paragraph(finding.advice)
        if commands := bisect_commands(self._report, finding):
            yield paragraph("To see whether a release is at fault:")
            yield from (paragraph(command, 4) for command in commands)

    def _note(self, finding: Finding) -> Iterator[RenderableType]:
        yield headline("NOTE", "yellow", finding.summary + limit_sentence(self._report, finding))
        yield from self._sites(finding.sites, SHOWN_SMALL_SITES, None, 0)
        yield paragraph(finding.advice)

    def _verdict(self) -> Iterator[RenderableType]:
        report = self._report
        colour = "green" if report.verdict == "healthy" else "yellow"
        yield headline(report.verdict.upper(), colour, report.summary)
        if report.peak_sites and not any(finding.kind == "grew" for finding in report.findings):
            yield from ("", paragraph("At the peak, most was held by:"))
            yield from self._sites(report.peak_sites, SHOWN_SITES - 1, None, 0)

    def _context(self) -> Iterator[RenderableType]:
        report = self._report
        fleets = [group for group in report.groups if group.size >= FLEET_SIZE and group.pss_bytes]
        if fleets and report.verdict == "healthy":
            yield fleet.group_table(sorted(fleets, key=lambda g: -(g.pss_bytes or 0))[:SHOWN_NOTES])
        yield from fleet.gpu_lines(report, only_ours=True)
        mixed = [p for p in report.processes if p.memory.keys() & {"java-heap", "cuda-pinned"}]
        for process in mixed[:SHOWN_SMALL_SITES]:
            yield paragraph(f"{process.label} holds {fleet.kinds_phrase(process.memory)}.", 0)
        explanations = {
            limit.source: limit.explanation for limit in report.limits if limit.explanation
        }
        yield from (paragraph(text, 0) for text in explanations.values())

    def _closing(self) -> Iterator[RenderableType]:
        recording = self._recording
        left = [process for process in recording.processes.values() if process.is_left_running]
        if left:
            names = [f"{each.label} (pid {each.pid})" for each in left[:SHOWN_LEFTOVERS]]
            more = f" and {len(left) - len(names):,} more" * (len(left) > len(names))
            yield paragraph(f"Left running: {', '.join(names)}{more}.", 0)
        victims = {id_ for finding in self._report.findings for id_ in finding.victims}
        killed = [
            p for p in recording.processes.values() if p.signal in CRASHES and p.id not in victims
        ]
        for number in sorted({process.signal for process in killed if process.signal}):
            names_killed = name_processes(
                [process for process in killed if process.signal == number]
            )
            yield paragraph(f"Ended by {CRASHES[number]}: {names_killed}.", 0)
        others = recording.other_runs
        count = count_of(len(others), "earlier run")
        also = f". The folder also holds {count}: {', '.join(others[-3:])}." if others else ""
        yield paragraph(f"Recorded in {recording.path}{also}", 0, "dim")

    def sections(self, has_closing: bool) -> Iterator[list[RenderableType]]:
        findings = self._report.findings
        problems = [finding for finding in findings if finding.severity == "problem"]
        # Pasted text is usually there because someone saw one process grow.
        least_bytes = (
            LEAST_NOTE_SHARE * (self._report.peak_bytes or 0) * (self._recording.mode != "pasted")
        )
        notes = [
            finding
            for finding in findings
            if finding.severity == "note"
            and (
                finding.kind in ("leak", "gpu-hoarding")
                or (finding.growth_bytes or 0) >= least_bytes
            )
        ]
        is_one_look = self._recording.mode == "ps"
        if is_one_look:
            yield from fleet.sections(self._report)
        elif not problems:
            yield list(self._verdict())
        is_pasted = self._recording.mode == "pasted"
        if is_pasted and not problems:
            yield from snapshot.sections(self._report)
        yield from (list(self._problem(finding)) for finding in problems[:SHOWN_PROBLEMS])
        yield from (list(self._note(finding)) for finding in notes[:SHOWN_NOTES])
        if hidden := len(findings) - len(problems[:SHOWN_PROBLEMS] + notes[:SHOWN_NOTES]):
            yield [paragraph(f"`memwhy report --json` has {count_of(hidden, 'more finding')}.", 0)]
        for spot in self._report.blind_spots:
            yield [headline("BLIND SPOT", "magenta", spot.summary), paragraph(spot.advice)]
        if not (is_one_look or is_pasted):
            yield from filter(None, [list(self._context()), list(self._closing()) * has_closing])


def report_sections(
    report: Report, recording: Recording, encoding: str, has_closing: bool = True
) -> Iterator[Section]:
    bars = BARS if encoding.lower().startswith("utf") else PLAIN_BARS
    return _Layout(report, recording, bars).sections(has_closing)


def print_report(report: Report, recording: Recording, stream: TextIO) -> None:
    print_sections(report_sections(report, recording, stream.encoding or "utf-8"), stream)
