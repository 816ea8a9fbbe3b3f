"""Builds the `gpu-cache` finding: a framework's cache grows, and its live tensors do not."""

from memwhy.device import PYTORCH
from memwhy.diagnose.accounting.attribution import Stretch
from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings.gpu.gpu_cures import EXPANDABLE, has_expandable_segments
from memwhy.diagnose.findings.growth.common import gain_phrase, growth_finding
from memwhy.diagnose.judge import JudgedCause
from memwhy.diagnose.series.floor import is_majority
from memwhy.model.report import Finding
from memwhy.units import format_size

_SAME_SHAPES = "Pad or bucket the inputs to a few sizes, or run the largest first."


def cache_finding(job: Job, cause: JudgedCause) -> Finding:
    """Return the finding. The cure depends on whether each step's own peak grows with the cache."""
    first = cause.accounts[0]
    share = first.cuda
    assert share
    framework, step_peaks = share.device.framework, share.usage.most
    gain = gain_phrase(job, cause.accounts, f"{framework}'s cache")
    summary = (
        f"{gain} on {share.label}, and keeps no more tensors. It has reserved "
        f"{format_size(share.reserved.peak)}, for {format_size(step_peaks.peak)} of tensors "
        "at most."
    )
    if is_majority(Stretch.of(first.rate).gain(step_peaks), first.rate.growth):
        advice = "Each step needs more than the one before, and the cache only follows that."
        if has_expandable_segments(first.process):
            advice += " With `expandable_segments` set, it is as small as it can be."
        advice += " To need less, limit the size of the inputs."
    elif framework == PYTORCH and not has_expandable_segments(first.process):
        advice = f"New tensors do not fit the cached blocks. Set `{EXPANDABLE}`. {_SAME_SHAPES}"
    else:
        advice = f"New tensors do not fit the cached blocks. {_SAME_SHAPES}"
    return growth_finding(job, cause, kind="gpu-cache", summary=summary, advice=advice)
