"""The whole report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from memwhy.diagnose.accounting.spikes import LEAST_SPIKE_BYTES, spike_of
from memwhy.diagnose.series.phases import working_life
from memwhy.model.naming import name_processes, name_with_pid
from memwhy.model.recording import Recording
from memwhy.model.report import Finding, Report
from memwhy.render.description import accounts, fleet, gpus, peak, snapshot, thread, variables
from memwhy.render.description.findings import FindingDescriber
from memwhy.render.parts import Headline, Paragraph, Part, Section
from memwhy.units import count_of

SHOWN_PROBLEMS, SHOWN_NOTES, SHOWN_FLEETS, SHOWN_LEFTOVERS, SHOWN_PINNERS = 4, 3, 3, 6, 2
MOST_FINDINGS = 40  # even with --verbose
FLEET_SIZE = 3
LEAST_NOTE_SHARE = 0.05  # of the job's peak
LEAST_PASSING_SHARE = 0.1  # by which a peak exceeds the job's last size, to be told beside a leak
CRASHES = {6: "SIGABRT", 7: "SIGBUS", 9: "SIGKILL", 11: "SIGSEGV"}  # as Linux numbers them
_FOLLOW = "To go on recording a daemon, use `memwhy run --follow`."
_PINNED = "cuda-pinned"


@dataclass(frozen=True)
class Description:
    answers: list[Section]  # the problems, or else the verdict
    notes: list[Section] = field(default_factory=list)
    blind_spots: list[Section] = field(default_factory=list)
    accounts: list[Section] = field(default_factory=list)
    context: Section = field(default_factory=list)
    lesser: list[Section] = field(default_factory=list)  # findings that would crowd a screen
    closing: Section = field(default_factory=list)  # where the recording is

    def sections(self, has_closing: bool = True) -> list[Section]:
        """In the order of the text."""
        more = f"`memwhy report --verbose` shows {count_of(len(self.lesser), 'more finding')}."
        closing = [Paragraph(more, 0, "dim")] * bool(self.lesser) + self.closing * has_closing
        return [
            *self.answers,
            *self.notes,
            *self.blind_spots,
            *self.accounts,
            self.context,
            closing,
        ]


def _is_worth_a_note(finding: Finding, report: Report, recording: Recording) -> bool:
    return (
        recording.mode == "pasted"  # it is usually there because someone saw one process grow
        or finding.kind in ("leak", "grew", "gpu-hoarding", "gpu-cache", "uncollected")
        or (finding.growth_bytes or 0) >= LEAST_NOTE_SHARE * (report.peak_bytes or 0)
    )


def _verdict(report: Report) -> Headline:
    colour = "green" if report.verdict == "healthy" and not report.ending.summary else "yellow"
    return Headline(report.verdict.upper(), colour, report.summary)


def _peak(report: Report, recording: Recording, verbose: bool) -> Iterator[Part]:
    if report.peak_bytes and recording.mode != "pasted":
        yield peak.when(report, recording)
        yield from peak.made_by(report, verbose)
        yield from peak.made_of(report, recording, verbose)
        yield from variables.alive(report, recording)
        yield from variables.stages(report)
    yield from peak.uneven_ranks(report, recording)


def _has_passing_peak(report: Report, recording: Recording) -> bool:
    """Whether the job's peak has lines, and came and went, so that growth does not explain it."""
    if not peak.shown_sites(report):
        return False
    time_s = report.peak_seconds or 0
    spikes = filter(None, map(spike_of, recording.processes.values()))
    if any(spike.start_s <= time_s <= spike.end_s for spike in spikes):
        return True
    lives = (working_life(host.job.total) for host in recording.hosts)
    ended_bytes = float(sum(life.low[-1] for life in lives if len(life)))
    least_bytes = max(LEAST_SPIKE_BYTES, LEAST_PASSING_SHARE * ended_bytes)
    return (report.peak_bytes or 0) - ended_bytes >= least_bytes


def _beside_a_problem(
    report: Report, recording: Recording, verbose: bool, notes: Sequence[Finding]
) -> Iterator[Part]:
    """What was in memory when the job died at a limit, or else what made a peak that the problem
    did not, and how a runtime's memory divides."""
    death = next((each for each in report.findings if each.kind == "out-of-memory"), None)
    if not report.peak_bytes or recording.mode == "pasted":
        return
    if death and death.memory != "gpu":
        yield peak.when(report, recording, has_room=False)
        callers = {None, *(site.caller for site in death.sites)}
        if verbose or any(site.caller not in callers for site in peak.shown_sites(report)):
            yield from peak.made_by(report, verbose)
        yield from peak.made_of(report, recording, verbose)
        yield from variables.alive(report, recording)
    elif verbose:
        yield from _peak(report, recording, verbose)
    elif any(part.kind == "runtime" for part in report.peak_parts):
        yield peak.when(report, recording, has_room=False)
        yield from peak.made_of(report, recording, verbose)
    elif all(each.kind != "spike" for each in notes) and _has_passing_peak(report, recording):
        yield peak.when(report, recording, has_room=False)
        yield from peak.made_by(report, verbose)


def _ends(report: Report, recording: Recording) -> Iterator[Part]:
    processes = recording.processes.values()
    if left := [process for process in processes if process.is_left_running]:
        names = ", ".join(map(name_with_pid, left[:SHOWN_LEFTOVERS]))
        more = f" and {len(left) - SHOWN_LEFTOVERS:,} more" * (len(left) > SHOWN_LEFTOVERS)
        yield Paragraph(f"Left running: {names}{more}. {_FOLLOW}", 0)
    told = {id_ for finding in report.findings for id_ in finding.victims}
    told |= {p.id for p in processes if p.is_root and p.signal == report.ending.signal}
    for number, name in CRASHES.items():
        if killed := [p for p in processes if p.signal == number and p.id not in told]:
            yield Paragraph(f"Ended by {name}: {name_processes(killed, with_pid=True)}.", 0)


def _context(report: Report, recording: Recording) -> Iterator[Part]:
    fleets = [group for group in report.groups if group.size >= FLEET_SIZE and group.pss_bytes]
    if fleets and report.verdict == "healthy":
        yield from (fleet.group_table(fleet.by_cost(fleets)[:SHOWN_FLEETS]), "")
    yield from gpus.share_parts(report, recording)
    yield from fleet.gpu_parts(report, only_ours=True)
    for process in [each for each in report.processes if _PINNED in each.memory][:SHOWN_PINNERS]:
        yield Paragraph(f"{process.label} holds {fleet.kinds_phrase(process.memory)}.", 0)
    explanations = {limit.source: limit.explanation for limit in report.limits if limit.explanation}
    yield from (Paragraph(text, 0) for text in explanations.values())
    yield from _ends(report, recording)


def _closing(recording: Recording) -> Paragraph:
    others = recording.other_runs
    count = count_of(len(others), "earlier run")
    also = f". The folder also holds {count}: {', '.join(others[-3:])}." * bool(others)
    return Paragraph(f"Recorded in {recording.path}{also}", 0, "dim")


def describe(report: Report, recording: Recording, verbose: bool = False) -> Description:
    findings = report.findings[:MOST_FINDINGS]
    problems = [each for each in findings if each.severity == "problem"]
    notes = [each for each in findings if each.severity == "note"]
    if not verbose:
        problems = problems[:SHOWN_PROBLEMS]
        notes = [each for each in notes if _is_worth_a_note(each, report, recording)][:SHOWN_NOTES]
    describer = FindingDescriber(report, recording, verbose)
    has_peak = not problems and recording.mode != "ps"
    seen = {site.caller for site in peak.shown_sites(report)} if has_peak else set()
    told = [describer.note(each, seen) for each in notes]
    if recording.mode == "ps":
        answers = [*fleet.sections(report), *map(describer.problem, problems)]
    elif problems:
        first = describer.problem(problems[0], report.ending.summary or "")
        first += ["", *_beside_a_problem(report, recording, verbose, notes)]
        answers = [
            [*first, *peak.request(report, recording)],
            *map(describer.problem, problems[1:]),
        ]
    else:
        first = [_verdict(report), ""]
        # A note that the verdict rests on has had its say in the headline.
        if decisive := next((each for each in notes if each.summary in report.summary), None):
            del told[notes.index(decisive)]
            first += [*describer.note(decisive)[1:], ""]
        answers = [[*first, *_peak(report, recording, verbose), *peak.request(report, recording)]]
    if recording.mode == "pasted" and (not problems or recording.pasted.deaths):
        answers += snapshot.sections(report, recording.pasted.measure, least=1 + bool(problems))
    answers += thread.sections(report.thread)
    is_recorded = recording.mode not in ("ps", "pasted")
    return Description(
        answers=answers,
        notes=told,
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
