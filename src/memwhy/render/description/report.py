"""Describes a whole report: chooses what to show, and puts the sections in order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from memwhy.diagnose.accounting.spikes import MIN_SPIKE_BYTES, spike_of
from memwhy.diagnose.series.phases import working_life
from memwhy.model.naming import name_processes, name_with_pid
from memwhy.model.recording import Recording
from memwhy.model.report import Finding, Report
from memwhy.render.description import accounts, fleet, gpus, pasted, peak, thread, variables
from memwhy.render.description.findings import FindingDescriber
from memwhy.render.parts import Headline, Paragraph, Part, Section
from memwhy.units import count_of

SHOWN_PROBLEMS, SHOWN_NOTES, SHOWN_FLEETS, SHOWN_LEFTOVERS, SHOWN_PINNED_USERS = 4, 3, 3, 6, 2
SHOWN_RUNS = 3
MOST_FINDINGS = 40  # even with --verbose
FLEET_SIZE = 3  # a group of at least this many processes gets a row on its cost
LEAST_NOTE_SHARE = 0.05  # of the job's peak, for a note to be shown without --verbose
# A peak is shown beside a leak if it exceeds the job's final size by this share.
LEAST_PASSING_SHARE = 0.1
CRASHES = {6: "SIGABRT", 7: "SIGBUS", 9: "SIGKILL", 11: "SIGSEGV"}  # as Linux numbers them
_FOLLOW = "To go on recording a daemon, use `memwhy run --follow`."
_PINNED = "cuda-pinned"


@dataclass(frozen=True)
class Description:
    """A report's sections, grouped so that the terminal and the page can each order them."""

    answers: list[Section]  # the problems, or else the verdict
    notes: list[Section] = field(default_factory=list)
    blind_spots: list[Section] = field(default_factory=list)
    accounts: list[Section] = field(default_factory=list)
    context: Section = field(default_factory=list)  # groups, GPUs, limits, and how processes ended
    lesser: list[Section] = field(default_factory=list)  # findings that need --verbose
    closing: Section = field(default_factory=list)  # where the recording is

    def sections(self, has_closing: bool = True) -> list[Section]:
        """Return the sections in the terminal's order. `lesser` findings are only counted."""
        more = f"`memwhy report --verbose` shows {count_of(len(self.lesser), 'more finding')}."
        closing: Section = [Paragraph(more, 0, "dim")] if self.lesser else []
        if has_closing:
            closing += self.closing
        return [
            *self.answers,
            *self.notes,
            *self.blind_spots,
            *self.accounts,
            self.context,
            closing,
        ]


def _is_worth_a_note(finding: Finding, report: Report, recording: Recording) -> bool:
    """True if the note is shown without `--verbose`."""
    return (
        recording.mode == "pasted"  # text is usually pasted because a process grew
        or finding.kind in ("leak", "grew", "gpu-hoarding", "gpu-cache", "uncollected")
        or (finding.growth_bytes or 0) >= LEAST_NOTE_SHARE * (report.peak_bytes or 0)
    )


def _verdict(report: Report) -> Headline:
    colour = "green" if report.verdict == "healthy" and not report.ending.summary else "yellow"
    return Headline(report.verdict.upper(), colour, report.summary)


def _peak(report: Report, recording: Recording, verbose: bool) -> Iterator[Part]:
    """Yield the full account of the peak, as a job with no problem gets it."""
    if report.peak_bytes and recording.mode != "pasted":
        yield peak.peak_line(report, recording)
        yield from peak.made_by(report, verbose)
        yield from peak.made_of(report, recording, verbose)
        yield from variables.alive(report, recording)
        yield from variables.stages(report)
    yield from peak.uneven_ranks(report, recording)


def _has_transient_peak(report: Report, recording: Recording) -> bool:
    """True if the peak has known lines and came and went, so that growth does not explain it."""
    if not peak.shown_sites(report):
        return False
    time_s = report.peak_seconds or 0
    spikes = filter(None, map(spike_of, recording.processes.values()))
    if any(spike.start_s <= time_s <= spike.end_s for spike in spikes):
        return True
    lives = (working_life(host.job.total) for host in recording.hosts)
    ended_bytes = float(sum(life.low[-1] for life in lives if len(life)))
    least_bytes = max(MIN_SPIKE_BYTES, LEAST_PASSING_SHARE * ended_bytes)
    return (report.peak_bytes or 0) - ended_bytes >= least_bytes


def _peak_beside_problem(
    report: Report, recording: Recording, verbose: bool, notes: Sequence[Finding]
) -> Iterator[Part]:
    """Yield as much about the peak as helps beside a problem.

    That is what was in memory if the job died at a limit, or else how a runtime's memory divides,
    or else what made a peak that the problem did not.
    """
    death = next((each for each in report.findings if each.kind == "out-of-memory"), None)
    if not report.peak_bytes or recording.mode == "pasted":
        return
    if death and death.memory != "gpu":
        yield peak.peak_line(report, recording, shows_room=False)
        callers = {None, *(site.caller for site in death.sites)}
        if verbose or any(site.caller not in callers for site in peak.shown_sites(report)):
            yield from peak.made_by(report, verbose)
        yield from peak.made_of(report, recording, verbose)
        yield from variables.alive(report, recording)
    elif verbose:
        yield from _peak(report, recording, verbose)
    elif any(part.kind == "runtime" for part in report.peak_parts):
        yield peak.peak_line(report, recording, shows_room=False)
        yield from peak.made_of(report, recording, verbose)
    elif all(each.kind != "spike" for each in notes) and _has_transient_peak(report, recording):
        yield peak.peak_line(report, recording, shows_room=False)
        yield from peak.made_by(report, verbose)


def _leftovers_and_crashes(report: Report, recording: Recording) -> Iterator[Part]:
    """Yield the processes that were left running, and any crashes that are not yet reported."""
    processes = recording.processes.values()
    if left := [process for process in processes if process.is_left_running]:
        names = ", ".join(map(name_with_pid, left[:SHOWN_LEFTOVERS]))
        more = f" and {len(left) - SHOWN_LEFTOVERS:,} more" if len(left) > SHOWN_LEFTOVERS else ""
        yield Paragraph(f"Left running: {names}{more}. {_FOLLOW}", 0)
    reported_ids = {id_ for finding in report.findings for id_ in finding.victims}
    reported_ids |= {p.id for p in processes if p.is_root and p.signal == report.ending.signal}
    for number, name in CRASHES.items():
        if killed := [p for p in processes if p.signal == number and p.id not in reported_ids]:
            yield Paragraph(f"Ended by {name}: {name_processes(killed, with_pid=True)}.", 0)


def _context(report: Report, recording: Recording) -> Iterator[Part]:
    """Yield the background facts: large groups, GPUs, pinned memory, limits and crashes."""
    fleets = [group for group in report.groups if group.size >= FLEET_SIZE and group.pss_bytes]
    if fleets and report.verdict == "healthy":
        yield from (fleet.group_table(fleet.by_cost(fleets)[:SHOWN_FLEETS]), "")
    yield from gpus.share_parts(report, recording)
    yield from fleet.gpu_parts(report, only_ours=True)
    for process in [each for each in report.processes if _PINNED in each.memory][
        :SHOWN_PINNED_USERS
    ]:
        yield Paragraph(f"{process.label} holds {fleet.kinds_phrase(process.memory)}.", 0)
    explanations = {limit.source: limit.explanation for limit in report.limits if limit.explanation}
    yield from (Paragraph(text, 0) for text in explanations.values())
    yield from _leftovers_and_crashes(report, recording)


def _closing(recording: Recording) -> Paragraph:
    others = recording.other_runs
    count = count_of(len(others), "earlier run")
    also = f". The folder also holds {count}: {', '.join(others[-SHOWN_RUNS:])}." if others else ""
    return Paragraph(f"Recorded in {recording.path}{also}", 0, "dim")


def describe(report: Report, recording: Recording, verbose: bool = False) -> Description:
    """Return the description of a report. `verbose` shows every finding, up to `MOST_FINDINGS`."""
    findings = report.findings[:MOST_FINDINGS]
    problems = [each for each in findings if each.severity == "problem"]
    notes = [each for each in findings if each.severity == "note"]
    if not verbose:
        problems = problems[:SHOWN_PROBLEMS]
        notes = [each for each in notes if _is_worth_a_note(each, report, recording)][:SHOWN_NOTES]
    describer = FindingDescriber(report, recording, verbose)
    has_peak = not problems and recording.mode != "ps"
    peak_callers = {site.caller for site in peak.shown_sites(report)} if has_peak else set()
    note_sections = [describer.note(each, peak_callers) for each in notes]
    if recording.mode == "ps":
        answers = [*fleet.sections(report), *map(describer.problem, problems)]
    elif problems:
        first = describer.problem(problems[0], report.ending.summary or "")
        first += ["", *_peak_beside_problem(report, recording, verbose, notes)]
        answers = [
            [*first, *peak.request(report, recording)],
            *map(describer.problem, problems[1:]),
        ]
    else:
        first = [_verdict(report), ""]
        # A note that the verdict rests on is already in the headline, so only its body follows.
        if decisive := next((each for each in notes if each.summary in report.summary), None):
            del note_sections[notes.index(decisive)]
            first += [*describer.note(decisive)[1:], ""]
        answers = [[*first, *_peak(report, recording, verbose), *peak.request(report, recording)]]
    if recording.mode == "pasted" and (not problems or recording.pasted.deaths):
        least_processes = 2 if problems else 1
        answers += pasted.sections(report, recording.pasted.measure, least_processes)
    answers += thread.sections(report.thread)
    is_recorded = recording.mode not in ("ps", "pasted")
    return Description(
        answers=answers,
        notes=note_sections,
        blind_spots=[
            [Headline("BLIND SPOT", "magenta", spot.summary), Paragraph(spot.advice)]
            for spot in report.blind_spots
        ],
        accounts=list(accounts.sections(report, recording)),
        context=list(_context(report, recording)) if is_recorded else [],
        lesser=[
            describer.problem(each) if each.severity == "problem" else describer.note(each)
            for each in findings
            if not any(each is shown for shown in problems + notes)
        ],
        closing=[_closing(recording)] if is_recorded else [],
    )
