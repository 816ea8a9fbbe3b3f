"""Builds the `filling-reserve` finding: growth toward a known bound, such as a cache's size."""

from collections.abc import Iterator
from dataclasses import replace

from memwhy import runtimes
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.accounts.account import Cap
from memwhy.diagnose.decide import severity_of
from memwhy.diagnose.findings.growth.common import gain_phrase, growth_finding, size_phrase
from memwhy.diagnose.judge import JudgedCause
from memwhy.model.naming import name_processes
from memwhy.model.report import Finding
from memwhy.units import format_size

_FILLS = "{gain} by filling {what}, and will stop at {ceiling}."
_GROWS_TO = "{names} will grow to about {each}{apart}, as "
# Templates of the summary and the advice, by what sets the bound.
_TEMPLATES = {
    Cap.BUFFER: (
        _FILLS,
        "This is no leak: plan for the buffer's full size, or allocate a smaller one.",
    ),
    Cap.SEGMENT: (
        _FILLS,
        "This is no leak: the segment has a fixed size, and its pages count only once.",
    ),
    Cap.CAPACITY: (_GROWS_TO + "`{name}` fills to {its_limit} of {entries} entries.", ""),
    Cap.SETTING: (
        _GROWS_TO + "it fills its `{name}` of {size}.",
        "This is no leak: it fills what it was given. To use less, lower `{name}`.",
    ),
    Cap.ALLOWED: (
        _GROWS_TO + "`{name}` takes the {size} that `--allow` gives it.",
        "This rests on your word. Growth beyond that size is judged like any other.",
    ),
}


def bounded_finding(job: Job, cause: JudgedCause) -> Finding:
    """Return the finding, with the size at which the growth will stop."""
    accounts, first = cause.accounts, cause.accounts[0]
    bounds = [(each, each.bound) for each in accounts if each.bound]
    ceilings = [
        (account.size if account.cuda else account.process.rss).at(account.rate.end_s)
        + bound.room_bytes
        for account, bound in bounds
    ]
    bound = bounds[0][1]
    is_inferred = any(holder.is_capacity_inferred for holder in first.holders)
    unnamed = (
        "a shared segment" if bound.cap is Cap.SEGMENT else "a buffer that was allocated earlier"
    )
    fields = {
        "gain": gain_phrase(job, accounts, "memory"),
        "names": name_processes([each.process for each in accounts], with_pid=True),
        "what": bound.name or unnamed,
        "ceiling": format_size(sum(ceilings)),
        "each": size_phrase(ceilings)
        + (f" of tensors on {first.cuda.label}" if first.cuda else ""),
        "apart": ", leaving other growth aside" if first.share < 1 and first.holders else "",
        "its_limit": "what seems to be its limit" if is_inferred else "its limit",
        "name": bound.name,
        "entries": f"{bound.value:,.0f}",
        "size": format_size(bound.value),
    }
    templates = _TEMPLATES[bound.cap]
    if known_segment := runtimes.segment(bound.name):
        fields["what"], templates = known_segment.words, (templates[0], known_segment.cure)
    summary, advice = (text.format_map(fields) for text in templates)
    finding = growth_finding(job, cause, kind="filling-reserve", summary=summary, advice=advice)
    return replace(finding, ceiling_bytes=round(sum(ceilings)))


def full_segments(job: Job) -> Iterator[Finding]:
    """Yield a note for each shared segment of a known runtime that has already filled."""
    for segment in (segment for host in job.hosts.values() for segment in host.segments):
        known_segment = runtimes.segment(segment.name)
        if (
            known_segment
            and segment.resident_bytes >= known_segment.full_share * segment.size_bytes > 0
        ):
            yield Finding(
                severity=severity_of("filling-reserve"),
                kind="filling-reserve",
                memory="shared",
                processes=segment.processes,
                growth_bytes=segment.resident_bytes,
                ceiling_bytes=segment.size_bytes,
                summary=f"{known_segment.words} has filled {format_size(segment.resident_bytes)} "
                f"of its {format_size(segment.size_bytes)}.",
                advice=known_segment.cure,
            )
