"""Predicts a larger run's peak, line by line.

Each large line's bytes at the peak are fitted to a power law across the small runs, and the rest of
the memory to another. The forecast is their sum. One fit of the total would miss a line that is
small now but grows fastest.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from memwhy.comparison.sites import name_line
from memwhy.diagnose.accounting.sites import report_sites
from memwhy.diagnose.report.request import rounded
from memwhy.errors import MemwhyError
from memwhy.forecast.laws import Estimate, Points, estimate
from memwhy.forecast.runs import PeakByLine, SmallRun
from memwhy.model.forecast import Forecast, ForecastSite, MeasuredRun, Scale
from memwhy.model.report import ReportedSite
from memwhy.units import MIB, format_size

# A line with less of every run's peak than this is fitted with the rest, as sampling blurs it.
LEAST_LINE_SHARE = 0.02
# Two runs of one job differ by this much.
NOISE_SHARE, NOISE_BYTES = 0.02, MIB / 2
# The peak and its lines are read at slightly different moments, which adds error to the remainder.
LEFT_OVER_SHARE = 0.005
# The runs must differ by the first factor, and the target must lie within the second factor of
# them. Closer runs, or a farther target, multiply the errors past any use.
LEAST_SPREAD, MOST_REACH = 1.2, 1000
# Past this factor between the range's ends, even the simplest laws say too little.
MOST_RANGE = 3
# A range that steeper laws widen by this factor is worth another run.
WIDE_RANGE = 1.25
MOST_SITES = 10


@dataclass(frozen=True)
class _Fitted:
    """The estimates at the target: one for each large line, and one for all other memory."""

    lines: list[tuple[ForecastSite, Estimate]]
    rest: Estimate

    @property
    def sums(self) -> tuple[int, int, int]:
        """The total's estimate, and the bottom and top of its range, in bytes."""
        parts = [self.rest, *(each for _, each in self.lines)]
        value, low, high = np.sum([(each.value, each.low, each.high) for each in parts], axis=0)
        return round(value), round(low), round(high)

    @property
    def simple_high(self) -> float:
        """The top of the total's range, by the simplest laws that fit."""
        return self.rest.simple_high + sum(each.simple_high for _, each in self.lines)

    @property
    def request_bytes(self) -> int:
        """The memory to request, which is the top of the range.

        Where steep laws put that out of all proportion, nobody could ask for it. The request then
        goes by the simple laws, and the summary asks for another run.
        """
        high = self.sums[2]
        is_within_reach = high <= MOST_RANGE * self.simple_high
        return rounded(high if is_within_reach else round(self.simple_high)) or 0


def _no_law(what: str, points: Points) -> MemwhyError:
    held = ", ".join(f"{format_size(y)} at {x:g}" for x, y in zip(points.x, points.y, strict=True))
    return MemwhyError(
        f"{what} follows no law across these runs ({held}). Check that only the one thing differs "
        "between them, or record larger runs, whose peaks come in the same phase."
    )


def _site(peak: PeakByLine, line: Hashable) -> ReportedSite | None:
    return next(iter(report_sites(peak.lines.get(line, ()))), None)


def fit(
    peaks: Sequence[PeakByLine], values: Sequence[float], target: float, scale: Scale
) -> _Fitted:
    """Fit the peaks of runs whose ranks or sizes are `values`, and extrapolate to `target`.

    Raises `MemwhyError` if some part follows no law.
    """
    x, totals = np.array(values, float), np.array([peak.total_bytes for peak in peaks])
    rest, rest_error, lines = totals, LEFT_OVER_SHARE * totals + NOISE_BYTES, []
    for line in dict.fromkeys(line for peak in peaks for line in peak.lines):
        sizes = np.array([peak.line_bytes(line) for peak in peaks])
        if (sizes < LEAST_LINE_SHARE * totals).all():
            continue
        sites = [_site(peak, line) for peak in peaks]
        sampling = np.array([site.error_bytes or 0 if site else 0 for site in sites])
        points = Points(x, sizes, NOISE_SHARE * sizes + NOISE_BYTES + sampling)
        *_, site = filter(None, sites)
        found = estimate(points, target, scale == "ranks")
        if found is None:
            raise _no_law(name_line(site), points)
        site = replace(site, bytes=round(found.value), error_bytes=None, block_bytes=None)
        measured = tuple(map(round, sizes.tolist()))
        lines.append(
            (ForecastSite(**vars(site), exponent=found.power, measured_bytes=measured), found)
        )
        rest, rest_error = rest - sizes, rest_error + sampling
    lines.sort(key=lambda each: -each[1].value)
    # Each rank brings its own code and buffers. Small arrays grow as the large ones do.
    power = 1 if scale == "ranks" else next((e.power for _, e in lines if e.power > 0), None)
    points = Points(x, rest.clip(0), rest_error + NOISE_SHARE * rest.clip(0))
    found = estimate(points, target, scale == "ranks", power)
    if found is None:
        raise _no_law("the memory that no large line holds", points)
    if found.power and power is None and len(set(values)) < 3:
        raise MemwhyError(
            "no traced line grows with the size, so two runs cannot tell how memory does. Record "
            "a third size."
        )
    return _Fitted(lines, found)


def _values(runs: Sequence[SmallRun], scale: Scale, target: float) -> list[float]:
    """Return each run's ranks or size. Raises `MemwhyError` if they cannot support a forecast."""
    counts = [run.rank_count for run in runs]
    if scale == "ranks" and not all(counts):
        source = runs[counts.index(0)].source
        raise MemwhyError(f"{source!r} has no ranks. For a job without them, use --size.")
    if scale == "size" and len(set(counts)) > 1:
        raise MemwhyError("these runs differ in their ranks as well as their size. Vary only one.")
    values = [
        count if scale == "ranks" else run.size or 0
        for run, count in zip(runs, counts, strict=True)
    ]
    if max(values) < LEAST_SPREAD * min(values):
        raise MemwhyError(
            f"these runs are too alike in {scale} ({min(values):g} to {max(values):g}). Give two "
            "or more, one about twice as large as another."
        )
    if not min(values) / MOST_REACH <= target <= max(values) * MOST_REACH:
        raise MemwhyError(
            f"{target:g} is over {MOST_REACH:,} times away from these runs. Record nearer ones."
        )
    return values


def checked_order(
    runs: Sequence[SmallRun], scale: Scale, target: float
) -> tuple[list[float], list[SmallRun]]:
    """Check the runs, and return their ranks or sizes, smallest first, and the runs likewise."""
    for run in runs:
        run.check()
    ordered = sorted(zip(_values(runs, scale, target), runs, strict=True), key=lambda each: each[0])
    return [value for value, _ in ordered], [run for _, run in ordered]


def forecast_of(
    runs: Sequence[SmallRun],
    values: Sequence[float],
    peaks: Sequence[PeakByLine],
    scale: Scale,
    target: float,
    subject: str = "the job",
) -> Forecast:
    """Fit the runs' `peaks`, and put the result in words. `subject` names what will peak."""
    job = fit(peaks, values, target, scale)
    if not (job.rest.power or any(each.power for _, each in job.lines)):
        raise MemwhyError(
            f"memory does not change between these runs, so they do not show how it will with the "
            f"{scale}. Record larger ones."
        )
    peak_bytes, low, high = job.sums
    at = f"At {target:g} ranks" if scale == "ranks" else f"At a size of {target:g}"
    if job.simple_high > MOST_RANGE * low:
        raise MemwhyError(
            f"{at.lower()} the peak could be anything from {format_size(low)} to "
            f"{format_size(high)}. Record another run, as large as you can."
        )
    least, most = rounded(low) or 0, rounded(high) or 0
    span = f"{format_size(low)} to {format_size(high)}"
    summary = f"{at} {subject} will peak at about {format_size(peak_bytes)} ({span})."
    if high > WIDE_RANGE * job.simple_high:
        another = "a third run" if len(set(values)) == 2 else "a larger run"
        summary = (
            f"{at} {subject} will peak at {span}: about {format_size(peak_bytes)} by the simplest "
            f"law, but these runs also fit steeper ones. Record {another} to narrow that."
        )
    return Forecast(
        summary=summary,
        scale=scale,
        value=target,
        peak_bytes=peak_bytes,
        peak_interval=(low, high),
        request_bytes=job.request_bytes,
        request_interval=(least, most),
        request_per_rank_bytes=None,
        sites=tuple(site for site, _ in job.lines[:MOST_SITES]),
        other_bytes=peak_bytes - sum(site.bytes for site, _ in job.lines[:MOST_SITES]),
        runs=tuple(
            MeasuredRun(run.source, value, round(peak.total_bytes))
            for run, value, peak in zip(runs, values, peaks, strict=True)
        ),
    )


def predict(runs: Sequence[SmallRun], scale: Scale, target: float) -> Forecast:
    """Return the forecast for `target` ranks, or for a problem of size `target`."""
    values, runs = checked_order(runs, scale, target)
    forecast = forecast_of(runs, values, [run.job_peak() for run in runs], scale, target)
    if not runs[0].ranks:
        return forecast
    largest = fit([run.largest_ranks_peak() for run in runs], values, target, scale)
    return replace(forecast, request_per_rank_bytes=largest.request_bytes)
