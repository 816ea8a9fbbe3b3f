"""Writes the summary for pasted text that is too short to show whether memory grows.

One snapshot or a few samples cannot be judged, but their figures can still be explained.
"""

from dataclasses import replace

from memwhy.diagnose.accounting.job import ENOUGH_S, ENOUGH_STEPS, Job
from memwhy.model.pasted import SHARE_WHOLE_BYTES
from memwhy.model.recording import Process
from memwhy.runtimes.jvm.counters import GAUGE, counters_of
from memwhy.units import count_of, format_size, format_time

SHOWN_CATEGORIES = 6
_KILLED_CODE = "137"  # a container's exit code after SIGKILL
_SIGKILL_HINT = (
    " That is a SIGKILL, which a failed liveness probe also gives. The node's `dmesg` would "
    "show a kill for memory."
)


def _tasks_without_limit(job: Job) -> str:
    """Return a sentence on a scheduler's job of several tasks whose limit the text omits, or ""."""
    for id_, tasks in job.recording.pasted.tasks.items():
        label, largest = job.recording.processes[id_].label, format_size(tasks.largest_bytes)
        if tasks.count is None:
            return (
                f"The largest task of {label} peaked at {largest}; `NTasks` would say of how many. "
            )
        most = format_size(tasks.count * tasks.largest_bytes)
        return (
            f"{label} took up to {most}: the largest of its {tasks.count:,} tasks took {largest}. "
        )
    return ""


def _nearest_to_limit(job: Job) -> str:
    """Return a sentence on the container or the job that is nearest to its own limit, or ""."""
    processes, states = job.recording.processes, job.recording.pasted.states
    limits = {each.limit.process: each.limit for each in job.ceilings if each.limit.process}
    sized = [processes[id_] for id_ in limits if processes[id_].peak_rss_bytes]
    if not sized:
        return _tasks_without_limit(job)
    process = max(sized, key=lambda each: each.peak_rss_bytes / limits[each.id].value)
    size_bytes, limit_bytes = process.peak_rss_bytes, limits[process.id].value
    verb = "peaked at" if job.recording.pasted.measure == "peak" or job.points > 1 else "uses"
    state = f" ({states[process.id]})" if process.id in states else ""
    share = size_bytes / limit_bytes
    use = f"{format_size(size_bytes)} of its {format_size(limit_bytes)} limit ({share:.0%})"
    tasks = job.recording.pasted.tasks.get(process.id)
    if tasks is None:
        return f"{process.label}{state} {verb} {use}. "
    if tasks.count is None:
        return (
            f"The largest task of {process.label}{state} peaked at {format_size(size_bytes)}. The "
            f"text does not say how many tasks shared its {format_size(limit_bytes)} limit: add "
            "`NTasks,NNodes` to `sacct -o`. "
        )
    return (
        f"{process.label}{state} took up to {use}: MaxRSS, {format_size(tasks.largest_bytes)}, is "
        f"only the largest of {tasks.count:,} tasks that shared that limit. "
    )


def _total_by_pss(job: Job) -> str:
    """Return a sentence on the processes' total, if the text has the PSS of each, or else ""."""
    sized = [process for process in job.processes if len(process.memory)]
    if len(sized) < 2 or not all(len(process.detail) for process in sized):
        return ""
    total_bytes = sum(process.detail.pss.peak for process in sized)
    return f"{len(sized):,} processes hold {format_size(total_bytes)}, by the sum of their PSS. "


def _by_category(job: Job) -> str:
    """Return a sentence on the largest labelled sizes, such as the JVM's categories, or ""."""
    pasted = job.recording.pasted
    largest = sorted(pasted.categories.items(), key=lambda each: -each[1])[:SHOWN_CATEGORIES]
    listed = ", ".join(f"{name} {format_size(size_bytes)}" for name, size_bytes in largest)
    if pasted.measure != "committed":
        return f"By label, the largest sizes are: {listed}. " if listed else ""
    total = format_size(max(process.peak_rss_bytes for process in job.processes))
    return f"The JVM has committed {total}{': ' if listed else ''}{listed}. "


def _without_sizes(job: Job) -> str:
    """Return the summary of a text that has no sizes of processes."""
    states = job.recording.pasted.states
    if taken_bytes := job.recording.pasted.preallocated_bytes:
        return (
            f"TensorFlow set aside up to {format_size(taken_bytes)} of a GPU, as it does whatever "
            "it needs, and no refusal shows. With `TF_FORCE_GPU_ALLOW_GROWTH=true` it takes memory "
            "only as it is used."
        )
    if not states:
        return "No death for want of memory shows, and no sizes do."
    id_ = next(
        (id_ for id_, state in states.items() if state.endswith(_KILLED_CODE)), next(iter(states))
    )
    hint = _SIGKILL_HINT if states[id_].endswith(_KILLED_CODE) else ""
    return f"{job.recording.processes[id_].label} shows `{states[id_]}`, and no sizes.{hint}"


def with_percentages(job: Job, process: Process) -> Process:
    """Return the process with `jstat -gcutil`'s percentages, if any, in place of its heap's sizes.

    The percentages are scaled as if the heap held `SHARE_WHOLE_BYTES`.
    """
    shares = job.recording.pasted.shares.get(process.id)
    return process if shares is None else replace(process, gauges={GAUGE: shares})


def _too_few_collections(job: Job) -> str:
    """Return the summary of a GC log or `jstat` output that is too short to judge."""
    process = max(job.processes, key=lambda each: len(counters_of(each)))
    old = counters_of(with_percentages(job, process)).old_used
    last_bytes = old.at(job.recording.duration_s)
    is_share = job.recording.pasted.measure == "share"
    held = f"{last_bytes / SHARE_WHOLE_BYTES:.0%}" if is_share else format_size(last_bytes)
    if job.recording.pasted.has_old_collections is not None:
        count = count_of(len(old), "collection")
        return (
            f"The last of {count} left {held}, and they are too few to judge. Give more of the log."
        )
    return (
        f"The old generation's use is {held}, and too few of its collections show in "
        f"{count_of(len(old), 'sample')} to judge. Let `jstat -gc -t PID 10s` run over several."
    )


def summary_of_too_little(job: Job) -> str:
    """Return the summary of a text that is too short to judge: what it shows, and what it lacks."""
    (host,) = job.hosts.values()
    if not (job.processes or job.gpus or len(host.usage)):
        count = sum(len({**each.pip, **each.conda}) for each in host.environments)
        return f"This lists {count_of(count, 'package')}, and no memory. Use `memwhy compare`."
    if job.recording.pasted.measure in ("heap", "share"):
        return _too_few_collections(job)
    if not (job.points or job.gpus or len(host.usage)):
        return _without_sizes(job)
    if job.is_one_look:
        what = "A peak" if job.recording.pasted.measure == "peak" else "One snapshot"
        figures = _by_category(job) or _nearest_to_limit(job) or _total_by_pss(job)
        return f"{figures}{what} shows how much is used, but not whether it grows."
    span = "" if job.recording.in_steps else f" over {format_time(job.recording.duration_s)}"
    return (
        f"{_nearest_to_limit(job)}{count_of(job.points, 'sample')}{span} are too few to judge: "
        f"take {ENOUGH_STEPS} or more, over at least {ENOUGH_S} s."
    )
