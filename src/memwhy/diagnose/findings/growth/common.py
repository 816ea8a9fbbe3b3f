"""Phrases and figures that the findings about growth share."""

from collections.abc import Sequence
from dataclasses import replace

from memwhy import runtimes
from memwhy.diagnose.accounting.attribution import Stretch, site_gains
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.accounts.account import Account, Doubt
from memwhy.diagnose.accounts.walks import merged
from memwhy.diagnose.judge import JudgedCause
from memwhy.diagnose.series.floor import MINOR_SHARE
from memwhy.diagnose.series.rate import Rate
from memwhy.model.naming import name_processes
from memwhy.model.report import Finding, ReportedSite
from memwhy.units import MIB, format_rate, format_size

# Processes "each gain" the mean rate if the fastest is within this factor of the slowest.
SIMILAR_RATE_FACTOR = 1.25
# Every program grows a little, and has some garbage. Less than this is not worth a note.
NOTABLE_BYTES = 8 * MIB


def pace_phrase(job: Job, rate: float, what: str) -> str:
    """Return a rate such as "2 MiB/s of heap". It is per step for a series that has no times."""
    if job.recording.in_steps:
        return f"{format_size(rate)}{f' of {what}' if what else ''} a step"
    return format_rate(rate, job.recording.duration_s, of=what)


def gain_phrase(job: Job, accounts: Sequence[Account], what: str) -> str:
    """Return a clause such as "rank 0 gains 2 MiB/s of heap", or "ranks 0-1 each gain ..."."""
    names = name_processes([account.process for account in accounts], with_pid=True)
    rates = [account.rate.mid for account in accounts]
    if len({account.process for account in accounts}) == 1:
        share = sum(account.share for account in accounts)
        part = f" ({share:.0%} of its growth)" if 1 - share > MINOR_SHARE else ""
        return f"{names} gains {pace_phrase(job, sum(rates), what)}{part}"
    if max(rates) > SIMILAR_RATE_FACTOR * min(rates):
        return f"{names} gain {pace_phrase(job, sum(rates), what)} between them"
    return f"{names} each gain {pace_phrase(job, sum(rates) / len(rates), what)}"


def doubt_phrase(job: Job, doubt: Doubt, rate: Rate) -> str:
    """Return a clause such as "but only for the last 4 s", to follow a sentence on the growth."""
    return doubt.reason.format(lasted=job.length(rate.lasted_s), idle=job.length(rate.idle_s))


def size_phrase(sizes: Sequence[float]) -> str:
    """Return the mean of the sizes, as "40 MiB" for one and "40 MiB each" for several."""
    return format_size(sum(sizes) / len(sizes)) + (" each" if len(sizes) > 1 else "")


def makers_of(account: Account, kind: str, count: float) -> tuple[ReportedSite, ...]:
    """Return the lines that created processes or segments while the account grew.

    `kind` is "spawn" or "segment". The account's growth is divided evenly over `count` of them.
    """
    stretch = Stretch.of(account.rate)
    made = (
        (process, site_gains(process.makers, process.makers.columns(kind), stretch).sites)
        for process in (account.process, *account.members)
    )
    return report_sites(made, account.rate.growth / max(1.0, count))


def growth_finding(
    job: Job, cause: JudgedCause, *, kind: str, summary: str, advice: str, memory: str | None = None
) -> Finding:
    """Return a finding with these words, and with the cause's severity, rates, sites and
    holders."""
    accounts = cause.accounts
    rates = [account.rate for account in accounts]
    rate, steps = sum(each.mid for each in rates), [job.steps_during(each) for each in rates]
    per_step = sum(each.growth / (count or 1) for each, count in zip(rates, steps, strict=True))
    # Processes that run in step have correlated errors, so these add linearly.
    error = sum(each.error for each in rates)
    return Finding(
        severity=cause.decision.severity,
        kind=kind,
        memory=memory or accounts[0].memory,
        processes=tuple({p.id: p for each in accounts for p in (each.process, *each.members)}),
        began_seconds=min(each.onset_s for each in rates),
        carried_seconds=max(each.carried_s for each in accounts) or None,
        growth_bytes=round(sum(each.growth for each in rates)),
        bytes_per_second=rate,
        rate_interval=(max(0.0, rate - error), rate + error),
        bytes_per_step=per_step if all(steps) else None,
        summary=summary,
        advice=advice,
        sites=report_sites(
            (each.process, runtimes.with_callers(each.process, each.sites)) for each in accounts
        ),
        holders=merged([(account.holders, account.rate.mid) for account in accounts]),
    )


def with_unexplained(finding: Finding, cause: JudgedCause) -> Finding:
    """Return the finding with `unexplained_bytes`: the growth that no site accounts for."""
    rest_bytes = (each.rate.growth - sum(each.sites.values()) for each in cause.accounts)
    return replace(finding, unexplained_bytes=round(sum(max(0.0, each) for each in rest_bytes)))
