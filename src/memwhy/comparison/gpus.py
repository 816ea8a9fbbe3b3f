"""Compares the GPU peaks of two runs: by tensors, cache and the rest, and by line."""

from collections import Counter

from memwhy.comparison.groups import changes_of
from memwhy.comparison.shifts import CHANGED_SHARE, LEAST_PEAK_BYTES
from memwhy.comparison.side import Side
from memwhy.comparison.sites import held_at_gpu_peaks, site_changes
from memwhy.model.comparison import PeakChange
from memwhy.model.report import Report


def _parts(report: Report) -> Counter[str]:
    parts = Counter[str]()
    for share in report.gpu_shares:
        sizes = {
            "tensors": share.tensor_bytes,
            "cache": share.cache_bytes,
            "other": share.other_bytes,
        }
        parts.update({name: size for name, size in sizes.items() if size is not None})
    return parts


def gpu_peak_change(before: Side, after: Side) -> PeakChange | None:
    """Return the change in the sum of each process's own GPU peak.

    Returns None unless both runs have the same kinds of GPU figures.
    """
    old, new = _parts(before.report), _parts(after.report)
    if not (old and old.keys() == new.keys()):
        return None
    sites = site_changes(held_at_gpu_peaks(before, after), is_lower=new.total() < old.total())
    return PeakChange(old.total(), new.total(), changes_of(old, new), sites)


def is_notable(peak: PeakChange) -> bool:
    """Whether a GPU peak has moved enough to decide a verdict."""
    change_bytes = abs(peak.after_bytes - peak.before_bytes)
    return change_bytes >= max(LEAST_PEAK_BYTES, CHANGED_SHARE * peak.before_bytes)


def most_on_one_gpu(report: Report) -> int | None:
    """Return the most bytes that the job took of one GPU, with each process at its own peak."""
    sizes = {
        (gpu.uuid, id_): size for gpu in report.gpus for id_, size in gpu.processes.items() if size
    }
    for share in report.gpu_shares:
        key = share.gpu or share.label, share.process
        sizes[key] = max(sizes.get(key, 0), share.known_bytes)
    totals = Counter[str]()
    for (gpu, _), size in sizes.items():
        totals[gpu] += size
    return max(totals.values(), default=None)
