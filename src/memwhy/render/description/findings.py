"""One finding: what is wrong, the evidence, and the next step."""

import re
from collections.abc import Collection, Iterator

from packaging.utils import canonicalize_name

from memwhy.model.naming import meeting_of, name_processes
from memwhy.model.recording import Recording
from memwhy.model.report import Caller, Finding, Report, ReportedSite
from memwhy.render.description import sites
from memwhy.render.description.clock import time_of_day
from memwhy.render.description.curves import curves_of
from memwhy.render.description.holders import holder_parts
from memwhy.render.parts import Command, Curves, Headline, Paragraph, Part, Places, Section
from memwhy.units import DAY_S, format_rate, format_rate_range, format_size, format_time

SHOWN_SITES, SHOWN_NOTE_SITES, SHOWN_PIDS = 4, 2, 8
VAGUE_SHARE = 0.5  # of a rate, for its interval to be worth a word
_SYSTEM_PACKAGES = re.compile(r"/usr/lib(64)?/python[\d.]+/(dist|site)-packages/")
LONGEST_TRIAL_S = 600
FAR_S = 365 * DAY_S
_WORDS = {"grew": "GROWTH"}


def _limit_sentence(report: Report, finding: Finding) -> str:
    limit = next((each for each in report.limits if each.id == finding.limit), None)
    seconds = finding.seconds_to_limit
    if limit is None or not seconds or seconds > FAR_S:
        return ""
    return f" At this rate {meeting_of(limit)} in {format_time(seconds)}."


def _is_beyond_pip(package: str, finding: Finding, recording: Recording) -> bool:
    """Whether conda or the system installed it, so that an index's releases cannot replace it."""
    environments = [each for host in recording.hosts for each in host.environments]
    names = {canonicalize_name(name) for each in environments for name in each.pip}
    frames = [frame for site in finding.sites if site.package == package for frame in site.stack]
    is_systems = any(_SYSTEM_PACKAGES.match(x.library or x.file or "") for x in frames)
    return is_systems or (bool(environments) and canonicalize_name(package) not in names)


def _job_command(report: Report) -> tuple[str, ...]:
    ranks = sum(p.command == report.command for p in report.processes if p.label[:5] == "rank ")
    # The launcher wrapped memwhy, and is not recorded.
    return (*("mpiexec", "-n", str(ranks)) * (ranks > 1), *report.command)


def _length_flag(report: Report) -> tuple[str, ...]:
    """A job that does not end by itself has to be stopped in each trial."""
    if report.ending.how in ("success", "failed", "out-of-memory"):
        return ()
    return "--for", f"{round(min(report.duration_seconds or 0, LONGEST_TRIAL_S))}s"


class FindingDescriber:
    def __init__(self, report: Report, recording: Recording, verbose: bool) -> None:
        self._report = report
        self._recording = recording
        self._verbose = verbose

    def _rate(self, finding: Finding) -> str:
        """What the headline's own figure leaves out."""
        rate, run_s, facts = finding.bytes_per_second, self._recording.duration_s, []
        if rate is None or self._recording.in_steps:
            return ""
        if len(finding.processes) > 1:
            facts.append(f"{format_rate(rate, run_s)} in all")
        if finding.bytes_per_step:
            facts.append(f"{format_size(finding.bytes_per_step)} a step")
        low, high = finding.rate_interval or (rate, rate)
        if (self._verbose and low < high) or high - low > VAGUE_SHARE * rate:
            facts.append(f"95% interval {format_rate_range(low, high, run_s)}")
        return ", ".join(facts)

    def _curves(self, finding: Finding) -> Iterator[Part]:
        curves, began_s = list(curves_of(finding, self._recording)), finding.began_seconds
        since = "" if began_s is None else f"growing since {time_of_day(self._recording, began_s)}"
        note = ", ".join(filter(None, [since, self._rate(finding)]))
        if curves or note:
            yield Curves(curves, note)
        processes = [self._recording.processes[id_] for id_ in finding.processes]
        named = finding.summary + "".join(curve.name for curve in curves)
        if pids := [p.pid for p in processes if p.pid > 0 and f"pid {p.pid})" not in named]:
            more = f" and {len(pids) - SHOWN_PIDS:,} more" * (len(pids) > SHOWN_PIDS)
            listed = ", ".join(map(str, pids[:SHOWN_PIDS]))
            word = "other pid" if len(pids) < len(processes) else "pid"
            yield Paragraph(f"{word}{'s' * (len(pids) > 1)} {listed}{more}", style="dim")

    def _holders(self, finding: Finding) -> Section:
        section = holder_parts(finding.holders, self._verbose)
        walked = dict.fromkeys(id_ for holder in finding.holders for id_ in holder.processes)
        if section and walked and len(finding.processes) > 1:
            names = name_processes([self._recording.processes[id_] for id_ in walked])
            section.append(
                Paragraph(f"Found by reading the memory of {names}.", style="dim", label=" ")
            )
        if finding.types:
            paces = (
                f"{x.name} (+{x.objects_per_second * 60:,.0f} a minute)" for x in finding.types
            )
            section.append(Paragraph(", ".join(paces), label="Piling up"))
        return section

    def _what(self, finding: Finding, site: ReportedSite) -> str:
        what = sites.what_of(site, self._verbose)
        if site.count is None and 0 < len(site.processes) < len(finding.processes):
            what += f", in {name_processes([self._recording.processes[x] for x in site.processes])}"
        return what

    def _allocated(self, finding: Finding) -> Iterator[Part]:
        if not finding.sites:
            return
        shown = sites.leading(finding.sites, len(finding.sites) if self._verbose else SHOWN_SITES)
        listed_bytes, growth_bytes = sum(x.bytes for x in finding.sites), finding.growth_bytes or 0
        whole_bytes = max(growth_bytes, listed_bytes)
        is_shares = growth_bytes > 0 and shown[0].count is None and finding.kind != "fragmentation"
        places = sites.places_of(
            shown,
            (lambda size: f"{size / whole_bytes:.0%}") if is_shares else format_size,
            lambda site: self._what(finding, site),
        )
        note = ""
        if is_shares:
            unexplained = finding.unexplained_bytes
            traced_bytes = listed_bytes if unexplained is None else growth_bytes - unexplained
            share = min(1, max(0, traced_bytes / growth_bytes))
            note = f"Traced sites explain {share:.0%} of the {format_size(growth_bytes)} gained."
            rest = share - sum(site.bytes for site in shown) / whole_bytes
            note += f" Smaller ones, not shown, make {rest:.0%}." * (rest > sites.LEAST_SHOWN_SHARE)
        yield Places("Allocated", places, note)

    def _next_step(self, finding: Finding) -> Iterator[Part]:
        yield Paragraph(finding.advice)
        if not self._report.command:
            return
        job, recording = _job_command(self._report), self._recording
        remedies = [
            each
            for each in finding.remedies
            if not (each.package and _is_beyond_pip(each.package, finding, recording))
        ]
        if remedies:
            cures = ["settings"] if any(each.settings for each in remedies) else []
            cures += [each.cure for each in remedies if each.package]
            yield Paragraph(f"To run it again with {' and '.join(cures)}, and see what cures it:")
            yield Command(("memwhy", "try", *_length_flag(self._report)), job)
        package = finding.suspect_package
        if package and not _is_beyond_pip(package, finding, recording):
            yield Paragraph(f"To find the release of {package} that is at fault:")
            yield Command(
                ("memwhy", "bisect", "package", package, *_length_flag(self._report)), job
            )

    def problem(self, finding: Finding, ending: str = "") -> Section:
        text = finding.summary + _limit_sentence(self._report, finding)
        return [
            Headline(
                _WORDS.get(finding.kind, finding.kind.upper()),
                "red",
                text + f" {ending}" * (ending not in text),
            ),
            "",
            *self._curves(finding),
            "",
            *self._holders(finding),
            *self._allocated(finding),
            "",
            *self._next_step(finding),
        ]

    def note(self, finding: Finding, seen: Collection[Caller | None] = ()) -> Section:
        """The reader has just `seen` these lines, so they are only named."""
        found = sites.leading(finding.sites, SHOWN_NOTE_SITES)
        text = finding.summary + _limit_sentence(self._report, finding) * (finding.kind != "grew")
        section: Section = [Headline("NOTE", "yellow", text), *self._holders(finding)]
        if any(not site.caller or site.caller not in seen for site in found):
            places = sites.places_of(found, what=lambda site: sites.what_of(site, self._verbose))
            section.append(Places("Allocated", places))
        elif names := dict.fromkeys(sites.place_name(x.caller) for x in found if x.caller):
            section.append(Paragraph(" and ".join(names), label="Allocated"))
        return [*section, Paragraph(finding.advice)]
