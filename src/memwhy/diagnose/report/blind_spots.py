"""Turns the gaps in a recording into blind spots: what could not be seen, and how to see it.

A gap is a short code that the recorder stores with a process or a host, such as "untraced:static".
The tables here give each code its summary and its advice.
"""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from memwhy.diagnose.accounting.job import Job
from memwhy.diagnose.findings.next_steps import way_to_stacks
from memwhy.diagnose.report.elsewhere import unseen_parts
from memwhy.model.naming import name_processes
from memwhy.model.recording import Process
from memwhy.model.report import BlindSpot
from memwhy.units import format_time

# A blind spot names at most this many errors, files or hosts.
SHOWN_NAMES = 3
_UNTRACED = "Measured, but with no stacks"
# These only wait for their container, and are never traced.
_CONTAINER_PARENTS = ("Apptainer runtime parent", "Singularity runtime parent")
# For any other "untraced:" gap, whose suffix is an error code.
_NO_TABLE = (
    f"{_UNTRACED}, as the tracer could not make its table ({{code}})",
    "Check the free space in /dev/shm and /tmp, `ulimit -f`, `-n` and `-v`, and whether the "
    "process changes user or root folder.",
)
_PROCESS_GAPS = {
    "untraced:static": (
        f"{_UNTRACED}, as a statically linked program cannot load the tracer",
        "Link it dynamically to get lines.",
    ),
    "untraced:environment": (
        f"{_UNTRACED}, as LD_PRELOAD was removed from their environment, or MEMWHY_TABLES was",
        "Have the parent pass on both, and install memwhy where their user can read it.",
    ),
    "untraced:contained": (
        f"{_UNTRACED}, as LD_PRELOAD was removed, or MEMWHY_TABLES was, on the way into their "
        "container",
        "Pass both variables into the container, or run memwhy inside it.",
    ),
    "untraced:refused": (
        f"{_UNTRACED}, as the loader did not take the tracer",
        "Check whether the program is setuid, is 32-bit, or runs where memwhy's files are hidden.",
    ),
    "untraced:hidden": (
        f"{_UNTRACED}, as their container hides the folder for the tracer's tables",
        "Share the host's /dev/shm and /tmp with the container, or run memwhy inside it.",
    ),
    "untraced:musl": (
        f"{_UNTRACED}, as the tracer needs glibc and this program uses musl",
        "Build it against glibc to get lines.",
    ),
    "untraced:nested": (
        f"{_UNTRACED}, as another memwhy traces them",
        "Read the inner memwhy's report.",
    ),
    "untraced:unseen": (
        "Ended before it could be examined, and did not report to the tracer",
        "It may be statically linked, or have changed its user or environment at once. A longer "
        "run would show.",
    ),
    "coarse-kernel": (
        "Peaks between two readings were missed, and pages shared after a fork may count in each "
        "process, as this kernel gives only totals, like gVisor",
        "Growth is still measured. For exact peaks, record once on an ordinary Linux kernel.",
    ),
    "other-user": (
        "No stacks were recorded after a change to another user, who could not go on writing them",
        "Start memwhy as that user, as with `User=` in a systemd unit.",
    ),
    "denied": (
        "Only totals could be read, as the kernel guards the process's details",
        "It is setuid, or is another user's: run memwhy as that user, or with sudo.",
    ),
    "python-unsupported": (
        "Native stacks only, as this Python is a debug build or laid out in a way that memwhy "
        "does not know",
        "For Python lines, use CPython 3.7 or later, or a free-threaded build of 3.14 or later.",
    ),
    "sandboxed": (
        "No stacks were recorded once a seccomp filter was in force, as the tracer then makes no "
        "system call of its own",
        "To get lines, run it once with its sandbox switched off.",
    ),
    "stacks-lost": (
        "Some memory has no stack, as the program has more distinct stacks than the tracer's "
        "table holds",
        "It is counted as traced with no line. Record a smaller part of the job to get its lines.",
    ),
    "samples-lost": (
        "Some samples or their frames were lost, so sites may be missing or incomplete",
        "The tracer's table was full or could not grow: check the free space in /dev/shm and /tmp.",
    ),
    "sparse": (
        "Sampled more sparsely than usual, as the tracer's table filled up",
        "Totals stay unbiased, but small sites have larger errors: see `error_bytes`.",
    ),
}
_HOST_GAPS = {
    "unfinished": (
        "The recording has no end, as its recorder was killed or could no longer write",
        "This report covers only what was written. Check the disk's free space, and record again.",
    ),
    "live": (
        "The recording has no end yet, as the job is still running",
        "This report covers the run up to now; run it again later for more.",
    ),
    "readings-stop": (
        "The readings stop before the job's end, as the disk was full or the recorder stalled",
        "Check the disk's free space and quota, and record again.",
    ),
    "readings-missing": (
        "Part of the run has no readings, as the disk was full or the recorder stalled",
        "Check the disk's free space, and whether the job's whole cgroup was frozen.",
    ),
    "damaged": (
        "Part of the recording is damaged or cut off, and was skipped",
        "If it was copied, copy the whole folder again.",
    ),
    "empty-recorder": (
        "One of the run's recorders wrote nothing",
        "Check the disk's free space and quota on each host.",
    ),
    "readings-failed": (
        "{failures} failed and went unrecorded",
        "Check `ulimit -n` and `ulimit -v`. If they are generous, this is a bug in memwhy: "
        "record with `MEMWHY_DEBUG=1`, and report it with the recording's .log file.",
    ),
    "gpu-failed": (
        "Some GPU readings are missing, as the driver failed, hung or lost a GPU",
        "Check that `nvidia-smi` works, and look for Xid errors in `dmesg`.",
    ),
    "write-failed": (
        "Some writes to the recording failed",
        "Check the disk's free space and quota, and `ulimit -f`.",
    ),
    "over-size": (
        "The recording outgrew `--max-size`, as facts about processes and stacks are never dropped",
        "Its readings were made as coarse as they can be. Give a larger `--max-size`.",
    ),
    "no-workspace": (
        "No stacks were recorded, as neither /dev/shm nor /tmp could be written to",
        "Set TMPDIR to a writable folder on a local disk.",
    ),
    "few-descriptors": (
        "Some processes were missed, as the recorder ran out of file descriptors",
        "Raise `ulimit -n`.",
    ),
    "symbols-failed": (
        "Some native functions and packages could not be named",
        "The helper that names them failed or was killed, perhaps for want of memory.",
    ),
}


def _first_few(names: Sequence[str]) -> str:
    """Return a list such as "a, b, c and 2 more"."""
    more = f" and {len(names) - SHOWN_NAMES:,} more" if len(names) > SHOWN_NAMES else ""
    return ", ".join(names[:SHOWN_NAMES]) + more


def _gaps(job: Job, process: Process) -> list[str]:
    """Return the process's gaps, with "untraced:unseen" if it has no stacks for no known reason."""
    if " ".join(process.command).startswith(_CONTAINER_PARENTS):
        return []
    is_unexplained = not process.traced and not any(
        gap.startswith("untraced:") for gap in process.gaps
    )
    was_missed = is_unexplained and job.recording.trace and process.is_root and not process.signal
    has_workspace = "no-workspace" not in job.host_of(process).gaps
    gaps = [gap for gap in process.gaps if not (gap == "untraced:static" and process.profile)]
    if was_missed and has_workspace and process.has_ended:
        gaps.append("untraced:unseen")
    return gaps


def _failed_readings_phrase(job: Job) -> str:
    """Return a phrase that counts the recorder's failed readings, and names the commonest
    errors."""
    counts: Counter[str] = Counter()
    for failure in (failure for host in job.hosts.values() for failure in host.failures):
        counts[f"{failure.error} in {failure.step}"] += failure.count
    if not counts:
        return "Some readings"
    commonest = ", ".join(kind for kind, _ in counts.most_common(SHOWN_NAMES))
    return f"{counts.total():,} of the recorder's readings ({commonest})"


def _changed_sources(job: Job) -> Iterator[BlindSpot]:
    """Yield a blind spot if source files were edited after the job had loaded them."""
    callers = (site.caller for process in job.processes for site in process.sites.sites)
    files = sorted(
        {
            posixpath.basename(caller.file or "")
            for caller in callers
            if caller and caller.is_outdated
        }
    )
    if files:
        yield BlindSpot(
            "Lines are shown without their text where a file changed after the job started: "
            f"{_first_few(files)}.",
            "Their numbers are those of the version that the job loaded.",
        )


def _partial_period(job: Job) -> Iterator[BlindSpot]:
    """Yield a blind spot if `--since` or `--until` left out part of the run."""
    if period := job.recording.period:
        start = f"{format_time(period.since_s)} after its start" if period.since_s else "its start"
        yield BlindSpot(
            f"Only {format_time(period.until_s - period.since_s)} of the run's "
            f"{format_time(period.run_s)} were judged, from {start}.",
            "Leave out `--since` and `--until` to judge all of it.",
        )


def _host_gaps(job: Job) -> Iterator[BlindSpot]:
    hosts = defaultdict(list)
    for host in job.hosts.values():
        for gap in host.gaps:
            hosts["live" if gap == "unfinished" and host.is_live else gap].append(host.name)
    for gap, names in hosts.items():
        if gap in _HOST_GAPS:
            where = f" (on {_first_few(names)})" if len(job.hosts) > 1 else ""
            summary = _HOST_GAPS[gap][0].format(failures=_failed_readings_phrase(job))
            yield BlindSpot(f"{summary}{where}.", _HOST_GAPS[gap][1])


def _tracer_not_used(job: Job) -> Iterator[BlindSpot]:
    """Yield a blind spot if the job was only watched, or was run with `--no-trace`."""
    if job.recording.mode == "watch" and job.processes:
        largest = max(job.processes, key=lambda process: process.peak_rss_bytes)
        yield BlindSpot(
            "No stacks were recorded, as the job was already running, and neither were files "
            "that it left in /dev/shm.",
            f"To get lines and libraries, {way_to_stacks(job, largest)}.",
        )
    elif job.recording.mode == "run" and not job.recording.trace:
        yield BlindSpot(
            "No stacks were recorded, because of `--no-trace`.",
            "Record without `--no-trace` to get lines and libraries.",
        )


def _process_gaps(job: Job) -> Iterator[BlindSpot]:
    processes = defaultdict(list)
    for process in job.processes:
        for gap in _gaps(job, process):
            processes[gap].append(process)
    for gap, affected in processes.items():
        texts = _PROCESS_GAPS.get(gap, _NO_TABLE if gap.startswith("untraced:") else None)
        if texts:
            summary = texts[0].format(code=gap.partition(":")[2])
            yield BlindSpot(f"{summary}: {name_processes(affected)}.", texts[1])


def blind_spots_of(job: Job) -> Iterator[BlindSpot]:
    """Yield the blind spots that come from how the job was recorded."""
    yield from unseen_parts(job)
    yield from _changed_sources(job)
    yield from _partial_period(job)
    yield from _host_gaps(job)
    yield from _tracer_not_used(job)
    yield from _process_gaps(job)
