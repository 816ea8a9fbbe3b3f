"""Whether growth is a problem, is harmless, or is not yet settled. Every kind is judged here."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from memwhy.diagnose.accounting import limits
from memwhy.diagnose.accounting.growth import Growth
from memwhy.diagnose.accounting.job import ENOUGH_STEPS, Job
from memwhy.diagnose.accounting.lifetimes import MAJOR_LIFE_SHARE, died
from memwhy.diagnose.findings.growth.common import largest_sites
from memwhy.diagnose.findings.next_steps import UNSETTLED, longer_run
from memwhy.diagnose.series.floor import LEAST_STEPS
from memwhy.diagnose.series.trend import WINDOWS, Shape
from memwhy.model.report import Finding
from memwhy.units import MIB

# How far ahead evidence carries, in times the growth's own length. Growth matters if within that
# it would double the job or reach a limit. An even pace from a known cause carries far. Any other
# carries so little that it must have added a quarter to the job already.
FAR_REACH, NEAR_REACH = 100, 5
# Any process settles by about this much.
LEAST_PROJECTED_BYTES = 2 * MIB
# Growth must have lasted this long, or the shorter time if that is most of the process's life.
LASTING_S, LASTING_MOST_OF_LIFE_S = 8, 5


def _has_lasted(job: Job, growth: Growth) -> bool:
    trend, process = growth.trend, growth.process
    life_s = trend.end_s + trend.idle_s - process.start_s
    is_most_of_life = trend.lasted_s >= MAJOR_LIFE_SHARE * life_s
    if process.in_steps:
        return trend.lasted_s >= min(ENOUGH_STEPS, MAJOR_LIFE_SHARE * life_s)
    if job.has_enough_steps and job.steps_during(trend) >= ENOUGH_STEPS * (1 - is_most_of_life / 2):
        return True
    is_long = trend.lasted_s >= (LASTING_MOST_OF_LIFE_S if is_most_of_life else LASTING_S)
    return is_long and (trend.lasted_s >= WINDOWS[-1] * job.host_of(process).end_s or died(process))


def _is_last_stage(job: Job, growth: Growth) -> bool:
    """A job that takes more to write its results, and then ends well, has shown its peak."""
    trend, process = growth.trend, growth.process
    worked_s = trend.end_s - (job.working_time(process).start_s - process.start_s)
    is_sudden = trend.shape is Shape.UNEVEN and trend.lasted_s < WINDOWS[-1] * worked_s
    is_brief = trend.lasted_s < min(LASTING_MOST_OF_LIFE_S / 2, worked_s / LEAST_STEPS)
    return job.has_succeeded(process) and (is_sudden or is_brief)


def _ahead_bytes(job: Job, growth: Growth, surely: bool) -> float:
    """What it will add, as far as the evidence carries and the job is allowed to run."""
    trend = growth.trend
    far_s = FAR_REACH * trend.lasted_s * (not growth.is_slack and not job.recording.in_steps)
    far_s = min(far_s, job.time_left_s(growth.process, trend.end_s))
    far_pace = trend.sure_pace if surely else trend.pace
    return max(NEAR_REACH * trend.lasted_s * trend.pace, far_s * far_pace)


def _job_bytes(job: Job, growths: Sequence[Growth]) -> float:
    if gpus := {growth.gpu for growth in growths if growth.gpu}:
        return sum(sum(held.peak for held in gpu.held.values()) or gpu.used.peak for gpu in gpus)
    sizes = (
        job.peaks[host].size_bytes or 0 for host in {growth.process.host for growth in growths}
    )
    return sum(sizes) or sum(growth.trend.level for growth in growths)


def _matters(job: Job, growths: Sequence[Growth], room_bytes: float, *, surely: bool) -> bool:
    """`surely` looks ahead at the low end of the rate, and not at its estimate."""
    added_bytes = sum(growth.trend.total_growth for growth in growths)
    ahead_bytes = sum(_ahead_bytes(job, growth, surely) for growth in growths)
    size_bytes = _job_bytes(job, growths)
    if NEAR_REACH * added_bytes >= size_bytes:
        return True
    # The user's own line in a small worker is no housekeeping, however large the other processes.
    if all(any(site.caller for site in largest_sites(growth)[:1]) for growth in growths):
        own_bytes = sum(growth.process.peak_rss_bytes for growth in growths)
        size_bytes = min(size_bytes, NEAR_REACH * own_bytes)
    return added_bytes >= LEAST_PROJECTED_BYTES and ahead_bytes >= min(size_bytes, room_bytes)


def _with_ceiling(growths: Sequence[Growth], finding: Finding, room_bytes: float) -> Finding | None:
    """A known ceiling is a problem only if a limit comes first."""
    to_come = [
        g.trend.still_to_come
        if g.ceiling_bytes is None or finding.kind != "filling-reserve"
        else g.ceiling_bytes - g.process.rss.at(g.trend.end_s)
        for g in growths
    ]
    left_bytes = sum(filter(None, to_come))
    if None in to_come:
        return None
    if left_bytes >= room_bytes:
        return replace(finding, severity="problem")
    return replace(finding, limit=None, seconds_to_limit=None)


def _unsettled(job: Job, finding: Finding, why: str, advice: str) -> Finding:
    summary = f"{finding.summary.removesuffix('.')}, {why}."
    return replace(finding, kind=UNSETTLED, summary=summary, advice=advice.format(longer_run(job)))


def _doubt(job: Job, growth: Growth) -> tuple[str, str] | None:
    """Why this growth is not surely going on, and what would settle it."""
    trend = growth.trend
    if trend.shape is Shape.SLOWING:
        return (
            "at a pace that slows but shows no ceiling",
            "A cache that fills would stop, and a leak would not: {} to see which.",
        )
    if not _has_lasted(job, growth):
        return (
            f"but only for the last {job.length(trend.lasted_s)}",
            "That may be a new stage of the job, or the start of a leak: {} to see which.",
        )
    if trend.shape is Shape.UNEVEN:
        return "and has not levelled off", "A job in stages does so too: {} to be sure."
    has_waited = trend.onset_s - growth.process.start_s > trend.lasted_s / 4
    if trend.idle_s > trend.lasted_s / 4 and not (trend.steps or has_waited or job.steps):
        return (
            f"for as long as it works, and has been idle for {job.length(trend.idle_s)}",
            "Idle time proves nothing, and loading looks the same. Give it more work while you "
            "record, and see whether it grows again.",
        )
    return None


def judge(
    job: Job,
    growths: Sequence[Growth],
    finding: Finding,
    doubt: tuple[str, str] | None = None,
    heap: str | None = None,
) -> Iterator[Finding]:
    """The finding with its severity and its time to a limit, or nothing if there is nothing to
    tell. `doubt` is the caller's own, and `heap` the runtime's heap in which the growth is."""
    rate, room_bytes = sum(growth.trend.rate for growth in growths), float("inf")
    pace = sum(growth.trend.pace for growth in growths)
    if reached := limits.nearest(job.ceilings, growths, heap or finding.memory):
        room_bytes = reached[1] * rate
        seconds = None if job.recording.in_steps or pace <= 0 else room_bytes / pace
        if (finding.ceiling_bytes or room_bytes) >= room_bytes:  # else it stops before the limit
            finding = replace(finding, limit=reached[0].limit.id, seconds_to_limit=seconds)
    if bounded := _with_ceiling(growths, finding, room_bytes):
        is_filling = not all(_is_last_stage(job, growth) for growth in growths)
        if is_filling and (bounded.severity == "problem" or finding.kind == "filling-reserve"):
            yield bounded
        return
    going_on = [
        growth
        for growth in growths
        if not _is_last_stage(job, growth) and growth.trend.still_to_come is None
        if not growth.trend.idle_s or _has_lasted(job, growth)
    ]
    if not (going_on and _matters(job, going_on, room_bytes, surely=True)):
        steady = [g for g in going_on if g.trend.shape is Shape.GROWING and _has_lasted(job, g)]
        if steady and _matters(job, steady, room_bytes, surely=False):
            advice = "An allocator that takes more room looks like a slow leak: {} to see which."
            yield _unsettled(job, finding, "but too unevenly to be sure that it goes on", advice)
        elif steady:
            yield replace(finding, advice="At this pace it does no harm for a long time.")
        return
    # Whatever it is, there is no time to find out if it has less room left than it just took.
    paced = [growth.trend for growth in going_on if growth.trend.shape is not Shape.UNEVEN]
    is_urgent = room_bytes <= sum(t.pace * t.lasted_s for t in paced if not t.idle_s)
    doubts = [doubt or _doubt(job, growth) for growth in going_on]
    if is_urgent or None in doubts:
        yield replace(finding, severity="problem")
    else:
        yield _unsettled(job, finding, *next(filter(None, doubts)))
