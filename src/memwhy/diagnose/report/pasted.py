"""What pasted text can and cannot show."""

from collections.abc import Iterator

from memwhy.diagnose.accounting.job import ENOUGH_S, ENOUGH_STEPS, Job
from memwhy.diagnose.findings.next_steps import way_to_stacks
from memwhy.model.report import BlindSpot
from memwhy.units import count_of, format_time


def too_little(job: Job) -> str:
    (host,) = job.hosts.values()
    if not (job.processes or job.gpus or len(host.usage)):
        count = sum(len({**each.pip, **each.conda}) for each in host.environments)
        return f"This lists {count_of(count, 'package')}, and no memory. Use `memwhy compare`."
    if job.is_one_look:
        return "One snapshot shows how much is used, but not whether it grows."
    span = "" if job.recording.in_steps else f" over {format_time(job.recording.duration_s)}"
    return (
        f"{count_of(job.points, 'sample')}{span} are too few to judge: take {ENOUGH_STEPS} or "
        f"more, over at least {ENOUGH_S} s."
    )


def blind_spots(job: Job) -> Iterator[BlindSpot]:
    if job.recording.mode != "pasted" or not job.processes:
        return
    largest = max(job.processes, key=lambda process: process.peak_rss_bytes)
    summary = "Pasted text has no stacks."
    if "rss-only" in largest.gaps:
        summary = (
            "RSS does not tell the heap from mapped files or shared memory, and a sum of RSS "
            "counts a shared page in every process that maps it."
        )
    yield BlindSpot(summary, f"For true costs and for lines, {way_to_stacks(job, largest)}.")
