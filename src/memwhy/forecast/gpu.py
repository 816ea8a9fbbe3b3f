"""Predicts how much of one GPU a larger run needs, and the largest size that fits on it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from memwhy.errors import MemwhyError
from memwhy.forecast.predict import MOST_REACH, checked_order, fit, forecast_of
from memwhy.forecast.runs import PeakByLine, SmallRun
from memwhy.model.forecast import Forecast
from memwhy.units import format_size


def _largest_size(peaks: Sequence[PeakByLine], values: Sequence[float], total_bytes: int) -> int:
    """Return the largest whole size that fits in `total_bytes`, or 0.

    Each size is judged by the top of the range of the simplest law that fits the runs.
    """
    sizes = range(1, int(MOST_REACH * max(values)) + 1)
    return bisect_right(
        sizes, float(total_bytes), key=lambda x: fit(peaks, values, x, "size").simple_high
    )


def predict_gpu(runs: Sequence[SmallRun], target: float | None) -> Forecast:
    """Return the GPU forecast for size `target` or, if None, for the largest size that fits."""
    values, runs = checked_order(runs, "size", target or runs[0].size or 1)
    peaks, total_bytes = [run.gpu_peak() for run in runs], runs[-1].gpu_total_bytes
    largest = _largest_size(peaks, values, total_bytes) if total_bytes else None
    if not (size := target or largest):
        why = "no size fits on it" if total_bytes else "the driver did not give the GPU's size"
        raise MemwhyError(f"{why}. Give --size to see what one size would need.")
    forecast = forecast_of(runs, values, peaks, "size", size, "one process's need of its GPU")
    summary = forecast.summary
    if total_bytes:
        summary += f" The largest size that fits in its {format_size(total_bytes)} is {largest:,}."
    return replace(
        forecast, summary=summary, memory="gpu", gpu_bytes=total_bytes, largest_size=largest
    )
