"""Describes `report --explain`: each account, its evidence, and the rule that decided it."""

from collections import defaultdict
from collections.abc import Iterator

from memwhy.model.naming import name_with_pid
from memwhy.model.recording import Recording
from memwhy.model.report import Report, ReportedAccount
from memwhy.render.parts import Headline, Paragraph, Section
from memwhy.units import format_rate, format_size


def _line(account: ReportedAccount, recording: Recording) -> Paragraph:
    name = f"{account.kind} ({account.owner})" if account.owner else account.kind
    text = f"{name}: {account.state}, as {account.rule}."
    if rate := account.bytes_per_second:
        pace = (
            f"{format_size(rate)} a step"
            if recording.in_steps
            else format_rate(rate, recording.duration_s)
        )
        text += f" It gains {pace}: {account.evidence}."
    return Paragraph(text, label=format_size(account.bytes))


def sections(report: Report, recording: Recording) -> Iterator[Section]:
    """Yield a section for each process that has accounts in the report."""
    by_process = defaultdict(list)
    for account in report.accounts:
        by_process[recording.processes[account.process]].append(account)
    for process, accounts in by_process.items():
        total = format_size(sum(account.bytes for account in accounts))
        title = Headline(
            "ACCOUNTS", "cyan", f"{name_with_pid(process)}: {total} as its work ended."
        )
        yield [title, *(_line(account, recording) for account in accounts)]
