"""Compares the peaks of two runs, by kind of memory and by line."""

from collections import Counter

from memwhy.comparison.groups import changes_of
from memwhy.comparison.side import Side
from memwhy.comparison.sites import held_at_peak, name_line, site_changes
from memwhy.model.comparison import PeakChange
from memwhy.units import format_size

# A line is named as the cause from this share of the change on.
CAUSE_SHARE = 0.25


def _parts(side: Side) -> Counter[str]:
    parts = Counter[str]()
    for part in side.report.peak_parts:
        parts[" ".join(filter(None, [part.name, part.kind]))] += part.bytes
    return parts


def peak_change(before: Side, after: Side) -> PeakChange | None:
    """Return the change in the job's peak, or None unless both runs have one."""
    old, new = before.report.peak_bytes, after.report.peak_bytes
    if not (old and new):
        return None
    parts = _parts(before), _parts(after)
    sites = site_changes(held_at_peak(before, after), is_lower=new < old)
    return PeakChange(old, new, changes_of(*parts) if all(parts) else {}, sites)


def cause_of(peak: PeakChange) -> str:
    """Return a sentence, with a space before it, on the line that raised the peak, or ""."""
    rise_bytes = peak.after_bytes - peak.before_bytes
    if not (peak.sites and peak.sites[0].bytes >= CAUSE_SHARE * rise_bytes > 0):
        return ""
    site = peak.sites[0]
    return f" At the peak, {name_line(site)} holds {format_size(site.bytes)} more."
