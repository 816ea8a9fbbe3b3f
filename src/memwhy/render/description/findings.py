"""Describes one finding: what is wrong, the evidence, and the next step."""

import re
from collections.abc import Collection, Iterator

from memwhy.model.naming import meeting_of, name_processes
from memwhy.model.recording import Recording
from memwhy.model.report import Caller, Finding, Report, ReportedSite
from memwhy.render.description import sites
from memwhy.render.description.clock import time_of_day
from memwhy.render.description.curves import curves_of
from memwhy.render.description.holders import holder_parts
from memwhy.render.parts import Command, Curves, Headline, Paragraph, Part, Section, SourceLines
from memwhy.units import DAY_S, format_rate, format_rate_range, format_size, format_time

SHOWN_SITES, SHOWN_NOTE_SITES, SHOWN_PIDS = 4, 2, 8
VAGUE_SHARE = 0.5  # a rate's confidence interval is shown if it is wider than this share of it
_SYSTEM_PACKAGES = re.compile(r"/usr/lib(64)?/python[\d.]+/(dist|site)-packages/")
# A suggested `memwhy try` or `bisect` runs each trial for at most this long.
LONGEST_TRIAL_S = 600
# A time to the limit beyond this is not worth reporting.
HORIZON_S = 365 * DAY_S
_HEADLINE_WORDS = {"grew": "GROWTH"}


def _limit_sentence(report: Report, finding: Finding) -> str:
    limit = next((each for each in report.limits if each.id == finding.limit), None)
    seconds = finding.seconds_to_limit
    if limit is None or not seconds or seconds > HORIZON_S:
        return ""
    return f" At this rate {meeting_of(limit)} in {format_time(seconds)}."


def _is_beyond_pip(package: str, finding: Finding, recording: Recording) -> bool:
    """True if conda or the system installed the package, so that pip cannot swap its release."""
    from packaging.utils import canonicalize_name  # slow to load, and seldom needed

    environments = [each for host in recording.hosts for each in host.environments]
    names = {canonicalize_name(name) for each in environments for name in each.pip}
    frames = [frame for site in finding.sites if site.package == package for frame in site.stack]
    is_system_package = any(
        _SYSTEM_PACKAGES.match(each.library or each.file or "") for each in frames
    )
    return is_system_package or (bool(environments) and canonicalize_name(package) not in names)


def _job_command(report: Report) -> tuple[str, ...]:
    """Return the command that would run the job again."""
    ranks = sum(
        p.command == report.command for p in report.processes if p.label.startswith("rank ")
    )
    # If each rank ran the recorded command, the launcher was outside memwhy and was not recorded.
    return ("mpiexec", "-n", str(ranks), *report.command) if ranks > 1 else report.command


def _length_flag(report: Report) -> tuple[str, ...]:
    """Return the `--for` option that stops each trial, if the job does not end by itself."""
    if report.ending.how in ("success", "failed", "out-of-memory"):
        return ()
    return "--for", f"{round(min(report.duration_seconds or 0, LONGEST_TRIAL_S))}s"


class FindingDescriber:
    """Turns the findings of one report into sections.

    `verbose` shows every site, and more detail.
    """

    def __init__(self, report: Report, recording: Recording, verbose: bool) -> None:
        self._report = report
        self._recording = recording
        self._verbose = verbose

    def _rate_details(self, finding: Finding) -> str:
        """Return what the headline's rate leaves out: the total, the rate per step, and the
        interval."""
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
        """Yield the sparklines, and then any pids that the summary and the curves have not
        named."""
        curves, began_s = list(curves_of(finding, self._recording)), finding.began_seconds
        since = "" if began_s is None else f"growing since {time_of_day(self._recording, began_s)}"
        note = ", ".join(filter(None, [since, self._rate_details(finding)]))
        if curves or note:
            yield Curves(curves, note)
        processes = [self._recording.processes[id_] for id_ in finding.processes]
        named = finding.summary + "".join(curve.name for curve in curves)
        if pids := [p.pid for p in processes if p.pid > 0 and f"pid {p.pid})" not in named]:
            more = f" and {len(pids) - SHOWN_PIDS:,} more" if len(pids) > SHOWN_PIDS else ""
            listed = ", ".join(map(str, pids[:SHOWN_PIDS]))
            word = "other pid" if len(pids) < len(processes) else "pid"
            plural = "s" if len(pids) > 1 else ""
            yield Paragraph(f"{word}{plural} {listed}{more}", style="dim")

    def _holders(self, finding: Finding) -> Section:
        """Return the "Kept by" chains, where they were found, and the types that pile up."""
        section = holder_parts(finding.holders, self._verbose)
        walked = dict.fromkeys(id_ for holder in finding.holders for id_ in holder.processes)
        if section and walked and len(finding.processes) > 1:
            names = name_processes([self._recording.processes[id_] for id_ in walked])
            section.append(
                Paragraph(f"Found by reading the memory of {names}.", style="dim", label=" ")
            )
        if finding.types:
            paces = (
                f"{each.name} (+{each.objects_per_second * 60:,.0f} a minute)"
                for each in finding.types
            )
            section.append(Paragraph(", ".join(paces), label="Piling up"))
        return section

    def _site_phrase(self, finding: Finding, site: ReportedSite) -> str:
        """Describe what the site allocates, and where, if only some of the processes have it."""
        what = sites.what_of(site, self._verbose)
        if site.count is None and 0 < len(site.processes) < len(finding.processes):
            processes = [self._recording.processes[id_] for id_ in site.processes]
            what += f", in {name_processes(processes)}"
        return what

    def _allocated(self, finding: Finding) -> Iterator[Part]:
        """Yield the allocating lines, with their shares of the growth where those mean
        something."""
        if not finding.sites:
            return
        shown = sites.leading(finding.sites, len(finding.sites) if self._verbose else SHOWN_SITES)
        listed_bytes, growth_bytes = (
            sum(each.bytes for each in finding.sites),
            finding.growth_bytes or 0,
        )
        whole_bytes = max(growth_bytes, listed_bytes)
        shows_shares = (
            growth_bytes > 0 and shown[0].count is None and finding.kind != "fragmentation"
        )
        places = sites.source_lines_of(
            shown,
            (lambda size: f"{size / whole_bytes:.0%}") if shows_shares else format_size,
            lambda site: self._site_phrase(finding, site),
        )
        note = ""
        if shows_shares:
            unexplained = finding.unexplained_bytes
            traced_bytes = listed_bytes if unexplained is None else growth_bytes - unexplained
            share = min(1, max(0, traced_bytes / growth_bytes))
            note = f"Traced sites explain {share:.0%} of the {format_size(growth_bytes)} gained."
            rest = share - sum(site.bytes for site in shown) / whole_bytes
            if rest > sites.LEAST_SHOWN_SHARE:
                note += f" Smaller ones, not shown, make {rest:.0%}."
        yield SourceLines("Allocated", places, note)

    def _next_step(self, finding: Finding) -> Iterator[Part]:
        """Yield the advice, and the `memwhy try` and `memwhy bisect` commands that apply."""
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
        """Return the full section of a problem. `ending` is a sentence on how the job ended."""
        text = finding.summary + _limit_sentence(self._report, finding)
        if ending not in text:
            text += f" {ending}"
        return [
            Headline(_HEADLINE_WORDS.get(finding.kind, finding.kind.upper()), "red", text),
            "",
            *self._curves(finding),
            "",
            *self._holders(finding),
            *self._allocated(finding),
            "",
            *self._next_step(finding),
        ]

    def note(self, finding: Finding, listed_callers: Collection[Caller | None] = ()) -> Section:
        """Return the short section of a note.

        If all its lines are in `listed_callers`, which the report has just shown, they are only
        named.
        """
        top_sites = sites.leading(finding.sites, SHOWN_NOTE_SITES)
        text = finding.summary
        if finding.kind != "grew":
            text += _limit_sentence(self._report, finding)
        section: Section = [Headline("NOTE", "yellow", text), *self._holders(finding)]
        if any(not site.caller or site.caller not in listed_callers for site in top_sites):
            places = sites.source_lines_of(
                top_sites, what=lambda site: sites.what_of(site, self._verbose)
            )
            section.append(SourceLines("Allocated", places))
        elif names := dict.fromkeys(
            sites.place_name(each.caller) for each in top_sites if each.caller
        ):
            section.append(Paragraph(" and ".join(names), label="Allocated"))
        return [*section, Paragraph(finding.advice)]
